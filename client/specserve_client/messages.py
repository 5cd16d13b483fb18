"""Converts options to the server's tensors, and its tensors to responses."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from numbers import Integral, Real
from operator import attrgetter
from typing import Any, Required, TypedDict, get_args

from specserve_client.errors import InvalidRequest
from specserve_client.inputs import InputOptions

MODEL = "spec_decode"


class Message(TypedDict, total=False):
    role: Required[str]  # The role is system, developer, user, assistant or tool.
    content: str | None
    name: str
    reasoning: str
    tool_calls: Sequence[Mapping[str, Any]]  # They have OpenAI's shape.
    tool_call_id: str


Prompt = str | Sequence[int] | Sequence[Message]  # Messages are a conversation for the model's chat template.


class Options(InputOptions, total=False):
    """Adds three shorthands to the server's inputs. An option of None leaves the server's default."""

    logit_bias: Mapping[int, float] | None
    json_schema: str | Mapping[str, Any] | None
    regex: str | None


_GUIDE = ("guided_decoding_guide_type", "guided_decoding_guide")
_SHORTHANDS = {"logit_bias": ("logit_bias_ids", "logit_bias_weights"), "json_schema": _GUIDE, "regex": _GUIDE}
_DECLARED = {name: get_args(hint)[1] for name, hint in InputOptions.__annotations__.items()}
LISTS = {name for name, datatype in _DECLARED.items() if datatype.endswith("[]")} | {"input_ids"}
DATATYPES = {name: datatype.removesuffix("[]") for name, datatype in _DECLARED.items()}
DATATYPES |= dict.fromkeys(["conversation", "stream", "describe", "tokenize"], "BOOL")
DATATYPES |= {"text_input": "BYTES", "input_ids": "INT32"}
_JSON = ("tools", "tool_choice", "chat_template_kwargs")
_RANGES = {"INT32": range(-(2**31), 2**31), "UINT64": range(2**64)}

Tensors = Mapping[str, list[Any]]  # Tensors are flat lists by name, in both directions.


def expand_shorthands(options: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each shorthand with its two inputs, writes JSON as text, and drops what is None."""
    values = {name: value for name, value in options.items() if value is not None}
    for name in values.keys() & _JSON:
        values[name] = values[name] if isinstance(values[name], str) else to_json(name, values[name])
    for name, (first, second) in _SHORTHANDS.items():
        if (value := values.pop(name, None)) is None:
            continue
        if given := values.keys() & {first, second}:
            other = "another guide" if first in _GUIDE else min(given)
            raise InvalidRequest(name, f"cannot be given with {other}")
        if first in _GUIDE:
            values |= {first: name, second: to_json(name, value) if isinstance(value, Mapping) else value}
        elif isinstance(value, Mapping):
            values |= {first: list(value), second: list(value.values())}
        else:
            raise InvalidRequest(name, f"should map token ids to numbers, not {value!r:.60}")
    return values


def callers_name(field: str, options: Mapping[str, Any]) -> str:
    """Returns the shorthand in `options` that the input `field` came from, or else `field` itself."""
    used = (name for name in _SHORTHANDS if options.get(name) is not None)
    return next((name for name in used if field.partition("[")[0] in _SHORTHANDS[name]), field)


def _prompt_inputs(prompt: Prompt) -> dict[str, Any]:
    if not isinstance(prompt, list | tuple):
        return {"text_input": prompt}
    if prompt and isinstance(prompt[0], Integral):
        return {"input_ids": prompt}
    return {"text_input": to_json("text_input", prompt), "conversation": True}


def to_tensors(prompt: Prompt, options: Options) -> dict[str, list[Any]]:
    """Checks only that each value fits its tensor, which would wrap or cut it. The server does the rest."""
    if unknown := set(options) - set(Options.__annotations__):
        raise InvalidRequest(min(unknown), "unknown option")
    values = expand_shorthands(options)
    if values.get("seed") == -1:  # vLLM and llama.cpp take -1 for no seed, and the tensor cannot hold it.
        del values["seed"]
    lists = {
        name: value if name in LISTS and isinstance(value, list | tuple) else [value]
        for name, value in (values | _prompt_inputs(prompt)).items()
    }
    return {name: [_fit(name, item, options) for item in items] for name, items in lists.items() if items}


def to_json(name: str, value: Any) -> str:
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
class ToolCall:
    """In a stream, only a call's first piece has its `id` and `name`, and `arguments` comes in pieces."""

    index: int
    id: str
    name: str
    arguments: str  # It is a JSON object, as text.


def join_calls(pieces: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    calls = [list(group) for _, group in groupby(pieces, lambda piece: piece.index)]
    return tuple(replace(call[0], arguments="".join(piece.arguments for piece in call)) for call in calls)


def to_message(text: str, reasoning: str, calls: Iterable[ToolCall]) -> Message:
    shaped = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in calls
    ]
    return Message(role="assistant", content=text, reasoning=reasoning, tool_calls=shaped)


def join_parts(chunks: Sequence[Any]) -> dict[str, Any]:
    """Joins the fields that are new in each chunk, here and on the server."""
    texts = {name: "".join(getattr(chunk, name) for chunk in chunks) for name in ("text", "reasoning")}
    lists = {
        name: tuple(item for chunk in chunks for item in getattr(chunk, name))
        for name in ("token_ids", "log_probs", "top_log_probs", "prompt_log_probs", "tool_calls")
    }
    return {**texts, **lists, "tool_calls": join_calls(lists["tool_calls"])}


@dataclass(frozen=True)
class Response:
    """Holds a whole answer or one chunk. A chunk's counts are totals so far, and all else in it is new."""

    text: str
    token_ids: tuple[int, ...]
    log_probs: tuple[float, ...]  # It is empty without `return_log_probs`.
    finish_reason: str  # It is "stop", "length" or "tool_calls", and empty before the last chunk.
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
    prompt_log_probs: tuple[dict[str, Any], ...] = ()
    reasoning: str = ""
    num_reasoning_tokens: int = 0
    tool_calls: tuple[ToolCall, ...] = ()
    stop_word: str = ""  # This stop string ended the answer.
    sequence_index: int = 0

    @property
    def message(self) -> Message:
        """This is the answer as the next message of its conversation."""
        return to_message(self.text, self.reasoning, self.tool_calls)

    @property
    def tokens_per_pass(self) -> float:
        return self.num_output_tokens / self.num_target_passes

    @property
    def acceptance_rate(self) -> float | None:
        """The rate is None if nothing was drafted."""
        return self.total_accepted_draft_tokens / self.total_draft_tokens if self.total_draft_tokens else None

    @staticmethod
    def join(chunks: Iterable["Response"]) -> "Response":
        """Joins one or more chunks of one answer into one response."""
        parts = list(chunks)
        if len({part.sequence_index for part in parts}) > 1:
            raise ValueError("these chunks are of several answers; use join_all")
        return replace(parts[-1], **join_parts(parts))

    @staticmethod
    def join_all(chunks: Iterable["Response"]) -> list["Response"]:
        """Joins the chunks of a stream into a response for each `sequence_index`, in order."""
        index = attrgetter("sequence_index")
        return [Response.join(own) for _, own in groupby(sorted(chunks, key=index), index)]


def to_response(outputs: Tensors) -> Response:
    renamed = {
        "text": outputs["text_output"][0],
        "token_ids": tuple(outputs["output_ids"]),
        "log_probs": tuple(outputs.get("output_log_probs", ())),
        "top_log_probs": tuple(json.loads(outputs.get("output_top_log_probs", ["[]"])[0])),
        "prompt_log_probs": tuple(json.loads(outputs.get("output_prompt_log_probs", ["[]"])[0])),
        "tool_calls": tuple(ToolCall(**call) for call in json.loads(outputs.get("tool_calls", ["[]"])[0])),
    }
    return Response(
        **{name: outputs[name][0] for name in Response.__annotations__ if name in outputs} | renamed
    )


@dataclass(frozen=True)
class Tokens:
    """Holds a prompt as the model reads it."""

    ids: list[int]
    pieces: list[str]  # These are the vocabulary's names for the ids.
    text: str  # It spells out special tokens.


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
    checkpoint: str = ""  # `model` is the served name, and this is the hub name or path that was loaded.
    revision: str | None = None
    drafters: dict[str, dict[str, Any]] = field(default_factory=dict)  # the settings of each of `methods`
