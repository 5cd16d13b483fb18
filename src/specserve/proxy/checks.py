"""Checks an inference request before Triton reads it.

Triton 2.51 allocates by the shape that a client claims, parses JSON by recursion, and wraps an integer that
is too large. So it gets only tensors that fit our models, and only JSON that was written here.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator
from pydantic_core import from_json, to_json
from tritonclient.grpc import service_pb2

from specserve.core.errors import InvalidRequest, did_you_mean, explain, invalid_request
from specserve.core.json_size import check_structure
from specserve.core.words import has_more_words
from specserve.triton.tensors import ENSEMBLE, INPUTS, OUTPUTS, SPEC_DECODE, check_length
from specserve.triton.wire import TICKET_PARAMETER

MAX_ID_LENGTH = 1024  # Every response repeats a request's id.
_SHORT_TEXT = 2**17  # A shorter prompt is cheap to pass on, and its refusal can then give its tokens.

# Triton reads these itself, and stock clients set them.
_PARAMETERS = ("priority", "timeout", "sequence_id", "sequence_start", "sequence_end")
_FLAGS = ("sequence_start", "sequence_end", "binary_data_output", "binary_data", "unload_dependents")
_BYTES_EACH = {"BOOL": 1, "INT32": 4, "UINT64": 8, "FP32": 4}
_VALUES: dict[str, TypeAdapter[Any]] = {
    "STRING": TypeAdapter(str),
    "BOOL": TypeAdapter(bool),
    "INT32": TypeAdapter(Annotated[int, Field(ge=-(2**31), lt=2**31)]),
    "UINT64": TypeAdapter(Annotated[int, Field(ge=0, lt=2**64)]),
    "FP32": TypeAdapter(Annotated[float, Field(ge=-3.4e38, le=3.4e38)]),
}


class Context(NamedTuple):
    """A prompt that plainly cannot fit is refused here, as two more processes would copy it first."""

    tokens: int
    words: int  # No text with more can fit.

    def check(self, inputs: Collection[str], text: str | bytes) -> None:
        """A template may leave out parts of a conversation, and a text that is only counted may be longer."""
        if len(text) > max(_SHORT_TEXT, self.words) and not {"conversation", "tokenize"} & set(inputs):
            text = text if isinstance(text, str) else text.decode(errors="replace")
            if has_more_words([text], self.words):
                cause = f"{len(text)} characters cannot fit the context of {self.tokens} (max_model_len)"
                raise InvalidRequest("text_input", cause)


class _Object(BaseModel):
    model_config = ConfigDict(strict=True)

    parameters: dict[str, bool | int | str] = {}

    @field_validator("parameters")
    @classmethod
    def _check_types(cls, parameters: dict[str, Any]) -> dict[str, Any]:
        for name, value in parameters.items():
            if name in _FLAGS and type(value) is not bool:
                raise ValueError(f"{name} should be true or false")
            is_number = name in ("priority", "timeout") or (name == "sequence_id" and type(value) is not str)
            if is_number and not (type(value) is int and 0 <= value < 2**63):
                raise ValueError(f"{name} should be a whole number from 0")
        return parameters

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate(_parse(body))
        except ValidationError as error:
            raise invalid_request(error.errors()[0]) from None


class _Input(_Object):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None


class _Output(_Object):
    name: str


class _Infer(_Object):
    id: str | None = None
    inputs: list[_Input]
    outputs: list[_Output] | None = None


def check_model(name: str) -> None:
    if name not in (SPEC_DECODE, ENSEMBLE):
        raise InvalidRequest("model", f"{name[:80]!r} takes no requests; call {SPEC_DECODE} or {ENSEMBLE}")


def rewrite_generate(body: bytes, ticket: str, context: Context) -> bytes:
    """Rewrites a /generate body, whose inputs may also stand under `parameters`."""
    given = _parse(body)
    nested = given.pop("parameters", None) or {}
    if not isinstance(nested, dict):
        raise InvalidRequest("parameters", "should be an object")
    if twice := given.keys() & nested.keys():
        raise InvalidRequest(min(twice)[:80], "is given twice")
    values: dict[str, Any] = {}
    for name, value in (given | nested).items():
        _check_names([name], [*INPUTS, *_PARAMETERS], "input")
        if name in INPUTS and value not in (None, []) and (name, value) != ("seed", -1):
            values[name] = _fit(name, value)
            _check_shape(name, [1, len(values[name])])
    _check_present(list(values))
    context.check(values, *values.get("text_input", [""]))
    return to_json(values | {TICKET_PARAMETER: ticket})


def rewrite_infer(body: bytes, header_length: str | None, ticket: str, context: Context) -> tuple[bytes, int]:
    """Returns an /infer body, and the length of its JSON, which binary tensors may follow."""
    if header_length is not None and not re.fullmatch("[0-9]{1,9}", header_length):
        raise InvalidRequest("Inference-Header-Content-Length", "should be a number of bytes")
    start = end = len(body) if header_length is None else int(header_length)
    request = _Infer.parse(body[:start])
    _check_names(request.parameters, [*_PARAMETERS, "binary_data_output"], "input")
    _check_outputs(request.id or "", request.outputs or [], ["binary_data"])
    names = [tensor.name for tensor in request.inputs]
    for tensor in request.inputs:
        count, raw = _check_tensor(tensor, ["binary_data_size"]), b""
        size = tensor.parameters.get("binary_data_size")
        if size is None:
            tensor.data = _fit(tensor.name, tensor.data or [])
            _check_count(tensor.name, len(tensor.data) == count)
        else:
            _check_count(tensor.name, type(size) is int and size >= 0 and tensor.data is None)
            _check_raw(tensor.name, raw := body[end : (end := end + int(size))], count)
        if tensor.name == "text_input":
            context.check(names, tensor.data[0] if tensor.data else raw[4:])
    _check_present(names)
    if end != len(body):
        raise InvalidRequest("body", f"has {len(body)} bytes, and its JSON and tensors take {end}")
    request.parameters[TICKET_PARAMETER] = ticket
    header = request.model_dump_json(exclude_none=True, exclude_defaults=True).encode()
    return header + body[start:], len(header)


def rewrite_control(body: bytes) -> bytes:
    """Rewrites the body of a load or an unload."""
    parameters = _Object.parse(body or b"{}").parameters
    check_control(parameters)
    return to_json({"parameters": parameters})


def check_control(parameters: Iterable[str]) -> None:
    """With a configuration or files of its own, a client could load any code."""
    _check_names(parameters, ["unload_dependents"], "parameter")


def check_message(request: service_pb2.ModelInferRequest, context: Context) -> None:
    check_model(request.model_name)
    _check_names(request.parameters, [*_PARAMETERS, "triton_enable_empty_final_response"], "input")
    _check_outputs(request.id, request.outputs, [])
    raws = request.raw_input_contents
    if len(request.inputs) > len(INPUTS) or len(raws) not in (0, len(request.inputs)):
        raise InvalidRequest("inputs", "should name each input once, and give each its contents")
    names = [tensor.name for tensor in request.inputs]
    for index, tensor in enumerate(request.inputs):
        count = _check_tensor(tensor, [])
        if raws:
            _check_raw(tensor.name, raws[index], count)
        typed = sum(len(values) for _, values in tensor.contents.ListFields())
        _check_count(tensor.name, typed == (0 if raws else count))
        if tensor.name == "text_input":
            context.check(names, raws[index][4:] if raws else b"".join(tensor.contents.bytes_contents))
    _check_present(names)


def _parse(body: bytes) -> dict[str, Any]:
    check_structure("body", body)
    try:
        values = from_json(body)
    except ValueError as error:
        raise InvalidRequest("body", f"not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise InvalidRequest("body", "should be a JSON object")
    return values


def _fit(name: str, value: Any) -> list[Any]:
    adapter = _VALUES[INPUTS[name].dtype]
    try:
        return [adapter.validate_python(item, strict=True) for item in _flatten(value)]
    except ValidationError as error:
        raise InvalidRequest(name, explain(error.errors()[0], ())) from None


def _flatten(value: Any) -> Iterator[Any]:
    for item in value if isinstance(value, list) else [value]:
        yield from _flatten(item) if isinstance(item, list) else [item]


def _check_names(names: Iterable[str], known: Collection[str], kind: str) -> None:
    for name in names:
        if name not in known:
            hint = did_you_mean(name[:80], INPUTS if kind == "input" else known)
            raise InvalidRequest(name[:80], f"unknown {kind}{hint}")


def _check_present(inputs: list[str]) -> None:
    if "text_input" not in inputs and "input_ids" not in inputs:
        raise InvalidRequest("text_input", "is required, unless input_ids is given")
    if len(set(inputs)) < len(inputs):
        raise InvalidRequest(Counter(inputs).most_common(1)[0][0], "is given twice")


def _check_outputs(request_id: str, outputs: Sequence[Any], parameters: Collection[str]) -> None:
    if len(request_id) > MAX_ID_LENGTH:
        raise InvalidRequest("id", f"should have at most {MAX_ID_LENGTH} characters")
    if len(outputs) > len(OUTPUTS):
        raise InvalidRequest("outputs", "should name each output once")
    for output in outputs:
        _check_names([output.name], OUTPUTS, "output")
        _check_names(output.parameters, parameters, "parameter of an output")


def _check_tensor(tensor: Any, parameters: Collection[str]) -> int:
    """Returns how many values it claims."""
    _check_names([tensor.name], INPUTS, "input")
    _check_names(tensor.parameters, parameters, "parameter of an input")
    datatype = INPUTS[tensor.name].dtype.replace("STRING", "BYTES")
    if tensor.datatype != datatype:
        raise InvalidRequest(tensor.name, f"should have the datatype {datatype}, not {tensor.datatype:.20}")
    _check_shape(tensor.name, tensor.shape[:3])
    return int(tensor.shape[1])


def _check_shape(name: str, shape: list[int]) -> None:
    if INPUTS[name].dims == (1,):
        if shape != [1, 1]:
            raise InvalidRequest(name, f"should be one value, of the shape [1, 1], not {shape!s:.60}")
    elif len(shape) != 2 or shape[0] != 1 or shape[1] < 0:
        raise InvalidRequest(name, f"should have the shape [1, n], not {shape!s:.60}")
    else:
        check_length(name, shape[1])


def _check_raw(name: str, raw: bytes, count: int) -> None:
    size = count * _BYTES_EACH.get(INPUTS[name].dtype, 0)
    for _ in range(count if INPUTS[name].dtype == "STRING" else 0):  # A string follows its 4-byte length.
        size += 4 + int.from_bytes(raw[size : size + 4], "little")
    _check_count(name, size == len(raw))


def _check_count(name: str, is_right: bool) -> None:
    if not is_right:
        raise InvalidRequest(name, "its data does not match its shape")
