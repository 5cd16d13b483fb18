"""Holds what the bodies of all routes are made of."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    model_validator,
)

from specserve.core.errors import InvalidRequest, invalid_request
from specserve.core.json_size import check_keys, check_structure

Json = dict[str, Any]

_MAX_ENTRIES = 1024
_Item = TypeVar("_Item")

Items = Annotated[list[_Item], Field(fail_fast=True)]


class Object(BaseModel):
    """Three tables deal with the keys that are known, but have no field."""

    model_config = ConfigDict(extra="forbid")

    IGNORED: ClassVar[tuple[str, ...]] = ()  # No value of these can change the answer.
    NEUTRAL: ClassVar[Mapping[str, Any]] = {}  # These are served only at the value that asks for nothing.
    REFUSED: ClassVar[Mapping[str, str]] = {}  # These are not served, and the text says what to do.
    UNBOUNDED: ClassVar[tuple[str, ...]] = ()  # These fields may hold any number of entries.

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, values: Any) -> Any:
        """Clients write what they leave out as null or as an empty list.

        Sizes are checked here, since a million bad entries would each get an error, while all streams wait.
        """
        if not isinstance(values, dict):
            return values
        for key, value in [("", values), *values.items()]:
            if isinstance(value, dict):
                check_keys(value)
            if isinstance(value, list | dict) and len(value) > _MAX_ENTRIES and key not in cls.UNBOUNDED:
                raise InvalidRequest(key[:80], f"should have at most {_MAX_ENTRIES} entries")
        return {key: value for key, value in values.items() if cls._asks_for_something(key, value)}

    @classmethod
    def _asks_for_something(cls, key: str, value: Any) -> bool:
        if value == [] and (field := cls.model_fields.get(key)):
            return field.is_required() or key in ("choice", "guided_choice")  # No answer would be allowed.
        if value in (None, []) or key in cls.IGNORED:
            return False
        if key in cls.REFUSED:
            raise InvalidRequest(key, f"not served; {cls.REFUSED[key]}")
        if key in cls.NEUTRAL and value != cls.NEUTRAL[key]:
            raise InvalidRequest(key, f"not served; only {json.dumps(cls.NEUTRAL[key])} is accepted")
        return key not in cls.NEUTRAL

    @classmethod
    def parse(cls, data: bytes) -> Self:
        check_structure("", data)
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise invalid_request(error.errors()[0], cls.model_fields) from None


def by_type(kinds: Mapping[str, type[Object]], default: str = "") -> PlainValidator:
    """Reads an object as the class for its `type`. Any other type is refused by name."""

    def read(value: Any) -> Object:
        if not isinstance(value, dict):
            raise ValueError(f"should be an object, not {value!r:.60}")
        kind = value.get("type") or default
        if not isinstance(kind, str) or kind not in kinds:
            raise InvalidRequest("type", f"{kind!r:.60} is not served; only {', '.join(kinds)}")
        return kinds[kind].model_validate({key: item for key, item in value.items() if key != "type"})

    return PlainValidator(read)


def join_parts(content: Any, separator: str = "\n") -> Any:
    """Every API writes a part of text as an object with `text`, and OpenAI's a refusal with `refusal`."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else part
        text = part.get("refusal" if kind == "refusal" else "text") if isinstance(part, dict) else None
        if not isinstance(text, str):
            raise ValueError(f"only text parts are served, not {kind!r:.60}")
        texts.append(text)
    return separator.join(texts)


Text = Annotated[str, BeforeValidator(lambda content: join_parts(content))]
