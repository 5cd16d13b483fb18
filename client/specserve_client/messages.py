"""What is sent and what comes back."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, TypedDict

from specserve_client.errors import InvalidRequest


class Message(TypedDict):
    role: str  # system, user or assistant
    content: str


Prompt = str | Sequence[Message]  # a text, or a conversation for the model's chat template


class Options(TypedDict, total=False):
    """The server's inputs of the same names. None leaves the server's default."""

    chat: bool | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    stop_words: str | Sequence[str] | None
    bad_words: str | Sequence[str] | None
    embedding_bias_words: Sequence[str] | None
    embedding_bias_weights: Sequence[float] | None
    guided_decoding_guide_type: str | None
    guided_decoding_guide: str | None
    prediction: str | None
    cache_salt: str | None
    top_log_probs: int | None
    timeout_seconds: float | None
    end_id: int | None
    exclude_input_in_output: bool | None
    return_log_probs: bool | None
    speculation: str | None
    num_draft_tokens: int | None
    workload: str | None
    # Shorthands.
    logit_bias: Mapping[int, float] | None  # for logit_bias_ids and logit_bias_weights
    json_schema: str | Mapping[str, Any] | None  # for the two guided_decoding inputs, as is `regex`
    regex: str | None


DATATYPES = {
    **dict.fromkeys(["text_input", "stop_words", "speculation", "workload"], "BYTES"),
    **dict.fromkeys(["chat", "exclude_input_in_output", "return_log_probs", "stream", "describe"], "BOOL"),
    **dict.fromkeys(["max_tokens", "min_tokens", "top_k", "end_id", "num_draft_tokens"], "INT32"),
    **dict.fromkeys(["temperature", "top_p", "min_p"], "FP32"),
    **dict.fromkeys(["repetition_penalty", "presence_penalty", "frequency_penalty"], "FP32"),
    **dict.fromkeys(["bad_words", "embedding_bias_words", "prediction", "cache_salt"], "BYTES"),
    **dict.fromkeys(["guided_decoding_guide_type", "guided_decoding_guide"], "BYTES"),
    **dict.fromkeys(["embedding_bias_weights", "logit_bias_weights", "timeout_seconds"], "FP32"),
    **dict.fromkeys(["logit_bias_ids", "top_log_probs"], "INT32"),
    "conversation": "BOOL",
    "seed": "UINT64",
}
LISTS = {
    *("stop_words", "bad_words", "embedding_bias_words", "embedding_bias_weights"),
    *("logit_bias_ids", "logit_bias_weights"),
}
_RANGES = {"INT32": range(-(2**31), 2**31), "UINT64": range(2**64)}

Tensors = Mapping[str, list[Any]]  # flat lists by name, in both directions


def to_tensors(prompt: Prompt, options: Options) -> dict[str, list[Any]]:
    """Checks only that each value fits its tensor, which would wrap or cut it. The server does the rest."""
    if unknown := set(options) - set(Options.__annotations__):
        raise InvalidRequest(min(unknown), "unknown option")
    values: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if values.get("seed") == -1:  # vLLM's and llama.cpp's way to ask for none, which the tensor cannot hold
        del values["seed"]
    if isinstance(prompt, list | tuple):
        prompt, values["conversation"] = _to_json("text_input", prompt), True
    bias = values.pop("logit_bias", {})
    if not isinstance(bias, Mapping):
        raise InvalidRequest("logit_bias", f"should map token ids to numbers, not {bias!r:.60}")
    values |= {"text_input": prompt, "logit_bias_ids": list(bias), "logit_bias_weights": list(bias.values())}
    for kind in sorted({"json_schema", "regex"} & set(values)):
        if "guided_decoding_guide_type" in values or "guided_decoding_guide" in values:
            raise InvalidRequest(kind, "cannot be given with another guide")
        guide, values["guided_decoding_guide_type"] = values.pop(kind), kind
        values["guided_decoding_guide"] = _to_json(kind, guide) if isinstance(guide, Mapping) else guide
    lists = {
        name: value if name in LISTS and isinstance(value, list | tuple) else [value]
        for name, value in values.items()
    }
    return {name: [_fit(name, item) for item in items] for name, items in lists.items() if items}


def _to_json(name: str, value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(name, str(error)) from None


def _fit(name: str, value: Any) -> Any:
    datatype = DATATYPES[name]
    if datatype == "BYTES" and isinstance(value, str) and value.encode(errors="replace").decode() == value:
        return value
    if datatype == "BOOL" and isinstance(value, bool):
        return value
    if datatype == "FP32" and isinstance(value, Real) and abs(float(value)) <= 3.4e38:
        return float(value)
    if datatype in _RANGES and isinstance(value, Integral) and int(value) in _RANGES[datatype]:
        return int(value)
    kind = {"BYTES": "UTF-8 text", "BOOL": "True or False", "FP32": "a finite number"}
    raise InvalidRequest(
        name, f"should be {kind.get(datatype, f'a whole number that fits {datatype}')}, not {value!r:.60}"
    )


@dataclass(frozen=True)
class Response:
    """A whole answer or one chunk. In a chunk, text, ids and log-probabilities are new; counts are totals."""

    text: str
    token_ids: tuple[int, ...]
    log_probs: tuple[float, ...]  # empty without `return_log_probs`
    finish_reason: str  # "stop" or "length"; empty before the last chunk
    draft_method: str
    gate_reason: str
    num_input_tokens: int
    num_output_tokens: int
    num_target_passes: int
    total_draft_tokens: int
    total_accepted_draft_tokens: int
    num_cached_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    top_log_probs: tuple[dict[str, Any], ...] = ()  # with that option, one entry a token, as in OpenAI's API

    @property
    def tokens_per_pass(self) -> float:
        return self.num_output_tokens / self.num_target_passes

    @property
    def acceptance_rate(self) -> float | None:
        """None if nothing was drafted."""
        return self.total_accepted_draft_tokens / self.total_draft_tokens if self.total_draft_tokens else None

    @staticmethod
    def join(chunks: Iterable["Response"]) -> "Response":
        """One or more chunks of a stream, as one response."""
        parts = list(chunks)
        return replace(
            parts[-1],
            text="".join(part.text for part in parts),
            token_ids=tuple(token for part in parts for token in part.token_ids),
            log_probs=tuple(value for part in parts for value in part.log_probs),
            top_log_probs=tuple(entry for part in parts for entry in part.top_log_probs),
        )


def to_response(outputs: Tensors) -> Response:
    renamed = {
        "text": outputs["text_output"][0],
        "token_ids": tuple(outputs["output_ids"]),
        "log_probs": tuple(outputs.get("output_log_probs", ())),
        "top_log_probs": tuple(json.loads(outputs.get("output_top_log_probs", ["[]"])[0])),
    }
    return Response(
        **renamed, **{name: outputs[name][0] for name in Response.__annotations__ if name in outputs}
    )


@dataclass(frozen=True)
class ServerInfo:
    specserve_version: str
    model: str
    runtime: str
    device: str
    max_model_len: int
    methods: list[str]  # the drafters that are loaded and enabled
    workloads: list[str]  # the classes that a request may name
    precision: dict[str, str] = field(default_factory=dict)  # settings that round the target, if not default
    max_in_flight: int = 288  # requests that may run or wait
