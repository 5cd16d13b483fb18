"""Converts options to the server's tensors, and its tensors to responses."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, TypedDict, get_args

from specserve_client.errors import InvalidRequest
from specserve_client.inputs import InputOptions

MODEL = "spec_decode"


class Message(TypedDict):
    role: str  # The role is system, user or assistant.
    content: str


Prompt = str | Sequence[Message]  # A list is a conversation for the model's chat template.


class Options(InputOptions, total=False):
    """Adds three shorthands to the server's inputs. An option of None leaves the server's default."""

    logit_bias: Mapping[int, float] | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None


_GUIDE = ("guided_decoding_guide_type", "guided_decoding_guide")
_SHORTHANDS = {"logit_bias": ("logit_bias_ids", "logit_bias_weights"), "json_schema": _GUIDE, "regex": _GUIDE}
_DECLARED = {name: get_args(hint)[1] for name, hint in InputOptions.__annotations__.items()}
LISTS = {name for name, datatype in _DECLARED.items() if datatype.endswith("[]")}
DATATYPES = {name: datatype.removesuffix("[]") for name, datatype in _DECLARED.items()}
DATATYPES |= {"text_input": "BYTES", "conversation": "BOOL", "stream": "BOOL", "describe": "BOOL"}
_RANGES = {"INT32": range(-(2**31), 2**31), "UINT64": range(2**64)}

Tensors = Mapping[str, list[Any]]  # Tensors are flat lists by name, in both directions.


def expand_shorthands(options: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each shorthand with its two inputs, and drops the options that are None."""
    values = {name: value for name, value in options.items() if value is not None}
    for name, (first, second) in _SHORTHANDS.items():
        if (value := values.pop(name, None)) is None:
            continue
        if given := values.keys() & {first, second}:
            other = "another guide" if first in _GUIDE else min(given)
            raise InvalidRequest(name, f"cannot be given with {other}")
        if first in _GUIDE:
            values |= {first: name, second: _to_json(name, value) if isinstance(value, Mapping) else value}
        elif isinstance(value, Mapping):
            values |= {first: list(value), second: list(value.values())}
        else:
            raise InvalidRequest(name, f"should map token ids to numbers, not {value!r:.60}")
    return values


def callers_name(field: str, options: Mapping[str, Any]) -> str:
    """Returns the shorthand in `options` that the input `field` came from, or else `field` itself."""
    used = (name for name in _SHORTHANDS if options.get(name) is not None)
    return next((name for name in used if field.partition("[")[0] in _SHORTHANDS[name]), field)


def to_tensors(prompt: Prompt, options: Options) -> dict[str, list[Any]]:
    """Checks only that each value fits its tensor, which would wrap or cut it. The server does the rest."""
    if unknown := set(options) - set(Options.__annotations__):
        raise InvalidRequest(min(unknown), "unknown option")
    values = expand_shorthands(options)
    if values.get("seed") == -1:  # vLLM and llama.cpp take -1 for no seed, and the tensor cannot hold it.
        del values["seed"]
    if isinstance(prompt, list | tuple):
        prompt, values["conversation"] = _to_json("text_input", prompt), True
    lists = {
        name: value if name in LISTS and isinstance(value, list | tuple) else [value]
        for name, value in (values | {"text_input": prompt}).items()
    }
    return {name: [_fit(name, item, options) for item in items] for name, items in lists.items() if items}


def _to_json(name: str, value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(name, str(error)) from None


def _fit(name: str, value: Any, options: Options) -> Any:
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
    expected = kind.get(datatype, f"a whole number that fits {datatype}")
    raise InvalidRequest(callers_name(name, options), f"should be {expected}, not {value!r:.60}")


@dataclass(frozen=True)
class Response:
    """Holds a whole answer or one chunk, whose text, ids and log-probabilities are new and counts totals."""

    text: str
    token_ids: tuple[int, ...]
    log_probs: tuple[float, ...]  # It is empty without `return_log_probs`.
    finish_reason: str  # It is "stop" or "length", and empty before the last chunk.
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
    top_log_probs: tuple[dict[str, Any], ...] = ()  # With that option each token has an entry, as at OpenAI.

    @property
    def tokens_per_pass(self) -> float:
        return self.num_output_tokens / self.num_target_passes

    @property
    def acceptance_rate(self) -> float | None:
        """The rate is None if nothing was drafted."""
        return self.total_accepted_draft_tokens / self.total_draft_tokens if self.total_draft_tokens else None

    @staticmethod
    def join(chunks: Iterable["Response"]) -> "Response":
        """Joins one or more chunks of a stream into one response."""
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
    methods: list[str]  # These drafters are loaded and enabled.
    workloads: list[str]  # A request may name these classes.
    precision: dict[str, str] = field(default_factory=dict)  # These settings round the target.
    max_in_flight: int = 288  # This many requests may run or wait.
    max_prompt_words: int = 2**31  # No prompt with more words can fit the context.
