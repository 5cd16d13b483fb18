"""Builds requests for the backend of TensorRT-LLM 1.2, many of whose defaults are wrong here."""

import secrets
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain

import numpy as np

from specserve.core.arrays import Array
from specserve.core.options import Sampling

Tensors = dict[str, Array]

MAX_TOP_K = 1024
_CERTAIN = 1000.0  # This logit takes all of a softmax. An infinity would make it NaN.


def generate(tokens: Array, count: int, streaming: bool) -> Tensors:
    """No `end_id` is ever sent: the backend takes only one, and leaves it out of the output, so that a round
    which drew it would look merely short and the EOS would be sampled away."""
    return {
        "input_ids": tokens[None],
        "input_lengths": _scalar(len(tokens), np.int32),
        "request_output_len": _scalar(count, np.int32),
        "streaming": _scalar(streaming, np.bool_),
        "exclude_input_in_output": _scalar(True, np.bool_),
    }


def sampling(options: Sampling, seed: int | None = None) -> Tensors:
    """A missing `seed` is drawn afresh, as the backend's default is 0 and its state restarts each time."""
    tensors = {}
    if options.temperature == 0:  # The backend would read a temperature of 0 as 1.
        tensors["runtime_top_k"] = _scalar(1, np.int32)
    else:
        tensors["temperature"] = _scalar(options.temperature, np.float32)
        tensors["runtime_top_k"] = _scalar(options.top_k, np.int32)
        tensors["runtime_top_p"] = _scalar(options.top_p, np.float32)  # Without it, top_k 0 is greedy.
        tensors["seed"] = _scalar(secrets.randbits(64) if seed is None else seed, np.uint64)
    if options.is_penalised:
        for name in ("repetition_penalty", "presence_penalty", "frequency_penalty"):
            tensors[name] = _scalar(getattr(options, name), np.float32)
    return tensors


def drafts(draft: Sequence[int], options: Sampling, logits_size: int) -> Tensors:
    """Given ids alone, the backend's sampling favours the drafted token. Given their distribution it is
    exact, and a greedy drafter's distribution has all its mass on the token."""
    tensors: Tensors = {"draft_input_ids": np.array([draft], np.int32)}
    if options.temperature > 0:
        logits = tensors["draft_logits"] = np.zeros((1, len(draft), logits_size), np.float32)
        logits[0, range(len(draft)), draft] = _CERTAIN
    return tensors


def word_list(name: str, words: Sequence[Sequence[int]]) -> Tensors:
    """The tensor has the words' ids end to end, then each word's end offset, filled out with -1."""
    ids, ends = list(chain.from_iterable(words)), list(accumulate(map(len, words)))
    return {name: np.array([[ids, ends + [-1] * (len(ids) - len(ends))]], np.int32)} if ids else {}


def embedding_bias(bias: Mapping[int, float], size: int) -> Tensors:
    """The engine wants a value for each row of its embedding."""
    if not bias:
        return {}
    values = np.zeros((1, size), np.float32)
    values[0, list(bias)] = list(bias.values())
    return {"embedding_bias": values}


def stop() -> Tensors:
    """Cancels the request that has the same id. Triton insists on the required inputs even here."""
    return generate(np.zeros(1, np.int32), 1, streaming=False) | {"stop": _scalar(True, np.bool_)}


def _scalar(value: float, dtype: type[np.generic]) -> Array:
    return np.array([[value]], dtype)
