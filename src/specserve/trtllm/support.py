"""Lists the options that TensorRT-LLM supports. Any other is refused by name, or decodes without drafts."""

from specserve.core.methods import HEADS
from specserve.core.runtime import Capabilities, MethodSupport

# A round restarts a seed's random state, and top-p cuts differently in a request with drafts.
_SAMPLED = frozenset({"temperature", "top_k", "prediction"})
_GREEDY = _SAMPLED | {"top_p", "seed"}
# An engine with heads drops these without an error. A round would restart them, or refuse them.
_WITHOUT_DRAFTS = {"repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens"}
_WITHOUT_DRAFTS |= {"bad_words", "logit_bias", "return_log_probs"}
# A guide masks one token of a step and learns of one, and it starts anew with each call.
_WITHOUT_DRAFTS |= {"guide"}

DRAFTING = dict.fromkeys(["ngram", "draft_model"], MethodSupport(_GREEDY, _SAMPLED))
DRAFTING |= dict.fromkeys(HEADS, MethodSupport(_GREEDY, has_own_engine=True))


def capabilities(max_model_len: int, vocab_size: int) -> Capabilities:
    return Capabilities(max_model_len, vocab_size, _GREEDY | _WITHOUT_DRAFTS, DRAFTING)
