"""Checks the gateway's raw replies against the types that the SDKs publish."""

import json

import pydantic

_OURS = {"speculation", "reasoning"}  # The second is vLLM's.


def assert_shape(kind, reply):
    """The packages' types are generated from the published schemas, but the clients do not apply them."""

    def unknown(value):
        if isinstance(value, list):
            return {key for item in value for key in unknown(item)}
        if isinstance(value, pydantic.BaseModel):
            return set(value.model_extra).union(*(unknown(item) for _, item in value))
        return set()

    assert unknown(pydantic.TypeAdapter(kind).validate_python(reply, strict=True)) <= _OURS


def raw(route, **fields):
    """Returns the JSON of each event that a route of an SDK gets, or else of its one reply."""
    with route.with_streaming_response.create(**fields) as response:
        if not fields.get("stream"):
            return [response.json()]
        lines = [line.removeprefix("data: ") for line in response.iter_lines() if line.startswith("data: ")]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]
