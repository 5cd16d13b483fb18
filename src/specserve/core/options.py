"""Declares each option of a request once. docs/api.md explains them.

An option's class decides which interfaces have it. Triton's tensors and the gateway's fields are derived at
import. After a change, `scripts/generate.py` writes model_repo/, the client's `Options` and `SamplingParams`.

To add an option for sampling:

1. Add a field to `Sampling`, with a default that has no effect.
2. Use it in core/sampling.py. A filter for sampled requests goes in `probs`. A change of logits goes in
   `_adjust`, and must make `changes_logits` true. If it depends on earlier tokens, read `branch` too, and add
   it to `reads_history`. One that only rules tokens out goes in `allowed`.
3. Unless it went in `allowed`, do the same for a device in backends/torch/sampling.py. Add it to `OPTIONS` in
   tests/engine/test_device.py.
4. Run `python scripts/generate.py`, and describe it in docs/api.md.

A key of its name in generation_config.json becomes the checkpoint's default. If checkpoints state one, take
it off the unsupported keys in models/generation.py, and add it to `NEUTRAL` in the client's load/traffic.py.
TensorRT-LLM refuses the option until trtllm/tensors.py sends it and trtllm/support.py lists it.
"""

from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field

from specserve.core.config import INTERACTIVE
from specserve.core.methods import MAX_DRAFT_TOKENS

MAX_TOP_LOG_PROBS = 20
MAX_WORDS = 1024  # No list of words, ids or weights may be longer, except for a prompt's.
MAX_PROMPT_IDS = 2**17

GuideKind = Literal["json", "json_schema", "regex", "ebnf_grammar"]
_StopWord = Annotated[str, Field(min_length=1, max_length=1024)]
_Word = Annotated[str, Field(min_length=1, max_length=128)]
_TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOG_PROBS)]
_Weight = Annotated[float, Field(ge=-1e6, le=1e6)]


class Sampling(BaseModel):
    """The sampler reads these options to choose the next token from the target's logits."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    temperature: Annotated[float, Field(ge=0)] = 0.0
    top_k: Annotated[int, Field(ge=0)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    seed: Annotated[int, Field(ge=0, lt=2**64), "UINT64"] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    presence_penalty: Annotated[float, Field(ge=-100, le=100)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-100, le=100)] = 0.0
    min_tokens: Annotated[int, Field(ge=0)] = 0

    @property
    def is_penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)


class CommonOptions(Sampling):
    """Every interface has these options under these names, the OpenAI gateway included."""

    bad_words: Annotated[tuple[_Word, ...], Field(max_length=MAX_WORDS)] = ()
    cache_salt: str = ""
    speculation: str = "auto"
    workload: str = INTERACTIVE
    num_draft_tokens: Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)] | None = None


class PythonOptions(CommonOptions):
    """`SamplingParams` and the client have these options too. OpenAI's API has its own forms of them."""

    prediction: str = ""
    return_log_probs: bool = False
    top_log_probs: _TopCount | None = None
    prompt_log_probs: _TopCount | None = None
    stop_token_ids: Annotated[tuple[int, ...], Field(max_length=MAX_WORDS)] = ()
    separate_reasoning: bool = True
    thinking_token_budget: Annotated[int, Field(ge=0)] | None = None


class ChatOptions(BaseModel):
    """These options are for the chat template, and the client and `LLM.chat` have them under these names."""

    # The first three are JSON. A template holds the GIL while it runs, and may loop over any variable.
    tools: Annotated[str, Field(max_length=2**19)] = ""
    tool_choice: Annotated[str, Field(max_length=1024)] = ""
    chat_template_kwargs: Annotated[str, Field(max_length=2**14)] = ""
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["", "none", "minimal", "low", "medium", "high", "xhigh", "max"] = ""
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # None is the opposite of `continue_final_message`.


class ClientOptions(ChatOptions, PythonOptions):
    """Only Triton's ports and the client have these options in this form."""

    chat: bool = False
    add_special_tokens: bool | None = None  # None adds them to a raw text, and leaves them to a template.
    max_tokens: Annotated[int, Field(ge=0)] = 256
    num_return_sequences: Annotated[int, Field(ge=1, le=64)] = 1
    stop_words: Annotated[tuple[_StopWord, ...], Field(max_length=64)] = ()
    embedding_bias_words: Annotated[tuple[_Word, ...], Field(max_length=MAX_WORDS)] = ()
    embedding_bias_weights: Annotated[tuple[_Weight, ...], Field(max_length=MAX_WORDS)] = ()
    logit_bias_ids: Annotated[tuple[int, ...], Field(max_length=MAX_WORDS)] = ()
    logit_bias_weights: Annotated[tuple[_Weight, ...], Field(max_length=MAX_WORDS)] = ()
    guided_decoding_guide_type: Literal[GuideKind, ""] = ""
    guided_decoding_guide: Annotated[str, Field(max_length=65536)] = ""
    timeout_seconds: Annotated[float, Field(gt=0)] | None = None
    end_id: Annotated[int, Field(ge=-1)] | None = None  # It replaces the model's EOS ids, and -1 is no EOS.
    exclude_input_in_output: bool = True


class ValueType(NamedTuple):
    item: Any  # This is bool, int, float or str.
    is_list: bool = False
    is_uint64: bool = False


def value_types(options: type[BaseModel]) -> dict[str, ValueType]:
    """Returns each option's type, without its constraints and without None."""
    return {
        name: _value_type(field.annotation, *field.metadata) for name, field in options.model_fields.items()
    }


def _value_type(annotation: Any, *metadata: Any) -> ValueType:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is None:
        return ValueType(annotation, is_uint64="UINT64" in metadata)
    if origin is Literal:
        return ValueType(type(arguments[0]))
    return _value_type(*arguments)._replace(is_list=True) if origin is tuple else _value_type(*arguments)
