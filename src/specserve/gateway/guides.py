"""Translates the many ways to ask for a format to the client's one guide."""

import json
import string
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from specserve.gateway.fields import Items, Json, Object
from specserve_client import Options

_MAX_CHOICE_CHARACTERS = 65536
# Python's `re.escape` writes escapes that Rust's syntax does not have.
_ESCAPES = {ord(each): f"\\x{ord(each):02x}" for each in string.punctuation + "\t\n\r"}


def _check_choices(choices: list[str]) -> list[str]:
    if not 0 < sum(map(len, choices)) <= _MAX_CHOICE_CHARACTERS:
        raise ValueError(f"should hold from 1 to {_MAX_CHOICE_CHARACTERS} characters in all")
    return choices


Choices = Annotated[Items[str], AfterValidator(_check_choices)]


class Schema(Object):
    name: str = ""
    description: str = ""
    strict: bool = True  # The schema is enforced with either value.
    definition: Json = Field(default={}, alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, and only with that")
        return self

    def guide(self) -> Options:
        if self.json_schema:
            return guide("json", self.json_schema.definition)
        return guide("json_object", self.type == "json_object")


class FlatFormat(Schema):
    """The Responses API and Anthropic's write the schema beside the type."""

    type: Literal["text", "json_object", "json_schema"] = "text"

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.definition and self.type != "json_schema":
            raise ValueError("schema goes only with the type json_schema")
        return self

    def guide(self) -> Options:
        if self.type == "json_schema":
            return guide("json", self.definition)
        return guide("json_object", self.type == "json_object")


class StructuredOutputs(Object):
    IGNORED = ("disable_any_whitespace",)  # JSON has no free white space either way.
    NEUTRAL = {
        "disable_additional_properties": False,
        "whitespace_pattern": None,
        "structural_tag": None,
    }

    schema_: Any = Field(default=None, alias="json")
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool = False

    def guides(self) -> dict[str, Options]:
        return {kind: guide(kind, value) for kind, value in self.model_dump(by_alias=True).items()}


def guide(kind: str, value: Any) -> Options:
    """`kind` is a key of vLLM's `structured_outputs`. The result is empty if the value asks for nothing."""
    if value is None or value is False:
        return {}
    match kind:
        case "json":
            return {"json_schema": value if isinstance(value, str) else json.dumps(value)}
        case "regex":
            return {"regex": value}
        case "choice":
            return {"regex": "|".join(each.translate(_ESCAPES) for each in value)}
        case "grammar":
            return {"guided_decoding_guide_type": "ebnf_grammar", "guided_decoding_guide": value}
    return {"guided_decoding_guide_type": "json"}
