"""Defines the tensors of `spec_decode` and `ensemble`, and converts them from and to typed values."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from specserve.core.arrays import Array
from specserve.core.config import MAX_REQUEST_BYTES
from specserve.core.errors import InvalidRequest
from specserve.core.options import MAX_PROMPT_IDS, MAX_WORDS, ValueType, value_types
from specserve.frontend.inputs import NEUTRAL, Inputs

if TYPE_CHECKING:  # The proxy needs no tokenizer.
    from specserve.frontend.generation import Chunk

SPEC_DECODE, ENSEMBLE, RELAY, ENGINE = "spec_decode", "ensemble", "relay", "engine"


class Tensor(NamedTuple):
    dtype: str
    dims: tuple[int, ...] = (1,)  # The batch dimension is left out.


def _each(tensor: Tensor, names: str) -> dict[str, Tensor]:
    return dict.fromkeys(names.split(), tensor)


def _input(kind: ValueType) -> Tensor:
    dtype = {bool: "BOOL", int: "INT32", float: "FP32", str: "STRING"}[kind.item]
    return Tensor("UINT64" if kind.is_uint64 else dtype, (-1,) if kind.is_list else (1,))


INPUTS = {
    **{name: _input(kind) for name, kind in value_types(Inputs).items()},
    **{name: _input(ValueType(type(value))) for name, value in NEUTRAL.items()},
    "prompt_table_extra_id": Tensor("UINT64"),
}
OUTPUTS = {
    **_each(Tensor("STRING", (-1,)), "text_output"),
    **_each(Tensor("INT32", (-1,)), "output_ids"),
    **_each(Tensor("STRING"), "finish_reason draft_method gate_reason output_top_log_probs"),
    **_each(Tensor("STRING"), "reasoning tool_calls stop_word output_prompt_log_probs"),
    **_each(Tensor("INT32"), "accepted_prediction_tokens rejected_prediction_tokens num_cached_tokens"),
    **_each(Tensor("INT32"), "num_input_tokens num_output_tokens num_reasoning_tokens num_target_passes"),
    **_each(Tensor("INT32"), "total_draft_tokens total_accepted_draft_tokens batch_index sequence_index"),
    **_each(Tensor("FP32", (-1, -1)), "output_log_probs"),
    **_each(Tensor("FP32", (-1,)), "cum_log_probs"),
    **_each(Tensor("FP32"), "acceptance_rate"),
}


def check_length(name: str, count: int) -> None:
    if count > (limit := MAX_PROMPT_IDS if name == "input_ids" else MAX_WORDS):
        raise InvalidRequest(name, f"should have at most {limit} entries, not {count!s:.20}")


def to_values(arrays: Mapping[str, Array]) -> dict[str, Any]:
    """Triton has checked each name, type and shape against the model's configuration."""
    sizes = {
        name: array.nbytes + (sum(map(len, array.flat)) if array.dtype == object else 0)
        for name, array in arrays.items()
    }
    if sum(sizes.values()) > MAX_REQUEST_BYTES:
        largest = max(sizes, key=sizes.__getitem__)
        raise InvalidRequest(largest, f"a request holds at most {MAX_REQUEST_BYTES} bytes")
    values = {}
    for name, array in arrays.items():
        check_length(name, array.size)
        # Through its shortest decimal form, an fp32 0.7 is 0.7 again and not just under a limit of 0.7.
        items = (
            [float(str(item)) for item in array.flat] if array.dtype == np.float32 else array.ravel().tolist()
        )
        values[name] = items[0] if INPUTS[name].dims == (1,) else items
    return values


def text_array(text: str) -> Array:
    """The array has no batch dimension, as NVIDIA's clients read `text_output` as `array[0].decode()`."""
    return np.array([text.encode()], object)


def to_outputs(chunk: "Chunk", inputs: Inputs) -> dict[str, Any]:
    counts = chunk.counts
    outputs = {
        "text_output": chunk.text,
        "output_ids": chunk.token_ids,
        "finish_reason": chunk.finish_reason,
        "draft_method": chunk.draft_method,
        "gate_reason": chunk.gate_reason,
        "num_input_tokens": chunk.num_input_tokens,
        "num_cached_tokens": chunk.num_cached_tokens,
        "num_output_tokens": chunk.num_output_tokens,
        "num_target_passes": counts.passes,
        "total_draft_tokens": counts.drafted,
        "total_accepted_draft_tokens": counts.accepted,
    }
    # An output costs time in every response, so each of these is there only when it says something.
    optional = {
        "reasoning": chunk.reasoning,
        "num_reasoning_tokens": chunk.num_reasoning_tokens,
        "tool_calls": json.dumps([vars(call) for call in chunk.tool_calls]) if chunk.tool_calls else "",
        "stop_word": chunk.stop_word,
        "output_prompt_log_probs": json.dumps(chunk.prompt_log_probs) if chunk.prompt_log_probs else "",
        "sequence_index": chunk.sequence_index,
    }
    outputs |= {name: value for name, value in optional.items() if value}
    if inputs.prediction:
        outputs["accepted_prediction_tokens"] = chunk.predicted.accepted
        outputs["rejected_prediction_tokens"] = chunk.predicted.drafted - chunk.predicted.accepted
    if inputs.top_log_probs is not None:
        outputs["output_top_log_probs"] = json.dumps(chunk.top_log_probs)
    if inputs.wants_log_probs:
        outputs["output_log_probs"] = [chunk.log_probs]  # The shape is [beam, tokens].
        outputs["cum_log_probs"] = chunk.cum_log_prob
    if inputs.return_perf_metrics:
        outputs["acceptance_rate"] = counts.accepted / max(1, counts.drafted)
    if chunk.finish_reason:  # NVIDIA's clients read these, and take a missing one as 0.
        outputs |= {"batch_index": 0, "sequence_index": chunk.sequence_index}
    return outputs


def to_array(name: str, value: Any) -> Array:
    if isinstance(value, str):
        return text_array(value) if name == "text_output" else text_array(value)[None]
    return np.array([value], np.float32 if OUTPUTS[name].dtype == "FP32" else np.int32, ndmin=2)
