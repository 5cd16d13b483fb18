"""Translates OpenAI's request bodies to the client's options."""

import json
from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    create_model,
    model_validator,
)

from specserve.core.errors import InvalidRequest, invalid_request
from specserve.core.json_size import check_keys, check_structure
from specserve.core.options import CommonOptions, value_types
from specserve_client import Message, Options

_MAX_ENTRIES = 1024
_FRESH_SEEDS = (-1, 2**32 - 1)  # llama.cpp's clients also send -1 as an unsigned number.


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, values: Any) -> Any:
        """Clients write what they leave out as null or as an empty list.

        Sizes are checked here, since a million bad entries would each get an error, while all streams wait.
        """
        if not isinstance(values, dict):
            return values
        for key, value in [("", values), *values.items()]:
            if isinstance(value, dict) and key != "schema":
                check_keys(value)
            if isinstance(value, list | dict) and len(value) > _MAX_ENTRIES:
                raise InvalidRequest(key[:80], f"should have at most {_MAX_ENTRIES} entries")
        return {key: value for key, value in values.items() if value not in (None, []) or key == "messages"}


def _join_parts(content: Any, separator: str) -> Any:
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text parts are served")
    return separator.join(part["text"] for part in content)


def _only_prompt(prompt: Any) -> Any:
    if not isinstance(prompt, list):
        return prompt
    if len(prompt) != 1 or not isinstance(prompt[0], str):
        raise ValueError("should be one text; send a request for each, and the engine batches them")
    return prompt[0]


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(lambda content: _join_parts(content, "\n"))]


class _Prediction(_Object):
    type: Literal["content"]
    content: Annotated[str, BeforeValidator(lambda content: _join_parts(content, ""))]


class _Schema(_Object):
    name: str = ""
    description: str = ""
    strict: bool = True  # The schema is enforced with either value.
    definition: dict[str, Any] = Field(default={}, alias="schema")


class _Format(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> "_Format":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, and only with that")
        return self


class _StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


# These fields are passed on under their own names, and the server checks their ranges.
_COMMON: dict[str, Any] = {
    name: ((list[item] if is_list else item) | None, None)  # type: ignore[valid-type]
    for name, (item, is_list, _) in value_types(CommonOptions).items()
}


class Body(_Object, create_model("_Common", **_COMMON)):  # type: ignore[misc]
    model: str
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    max_tokens: int | None = None
    stop: Annotated[list[str], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    response_format: _Format = _Format(type="text")
    guided_regex: str | None = None
    prediction: _Prediction | None = None
    ignore_eos: bool = False
    timeout_seconds: float | None = None
    n: Literal[1] = 1
    # These cannot change an answer.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, str] = {}
    store: Literal[False] = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        check_structure("", data)
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            raise invalid_request(error.errors()[0], cls.model_fields) from None

    @model_validator(mode="after")
    def _check_guides(self) -> "Body":
        if self.guided_regex is not None and self.response_format.type != "text":
            raise InvalidRequest("guided_regex", "cannot be given with response_format")
        return self

    @property
    def scope(self) -> list[str]:
        """These fields tell apart the users who share a key and an address."""
        return [self.user, self.safety_identifier, self.prompt_cache_key]

    @property
    def text(self) -> str | list[Message]:
        raise NotImplementedError

    @property
    def field_names(self) -> dict[str, str]:
        """Maps the names in the client's errors to this body's fields, where they differ."""
        names = {"stop_words": "stop", "end_id": "ignore_eos", "regex": "guided_regex"}
        names |= {"text_input": "prompt", "top_log_probs": "logprobs", "return_log_probs": "logprobs"}
        guides = ["json_schema", "guided_decoding_guide", "guided_decoding_guide_type"]
        return names | dict.fromkeys(guides, "response_format")

    def options(self) -> Options:
        options = cast(Options, self.model_dump(include={*_COMMON, "timeout_seconds"}))
        if self.top_p == 0:  # OpenAI allows 0, which leaves only the best token.
            options["top_p"], options["top_k"] = None, 1
        options["stop_words"] = self.stop
        options["seed"] = None if self.seed is None or self.seed in _FRESH_SEEDS else self.seed % 2**64
        options["logit_bias"] = self.logit_bias
        options["end_id"] = -1 if self.ignore_eos else None
        options["prediction"] = self.prediction.content if self.prediction else None
        options["regex"] = self.guided_regex
        if schema := self.response_format.json_schema:
            options["json_schema"] = json.dumps(schema.definition)
        elif self.response_format.type == "json_object":
            options["guided_decoding_guide_type"] = "json"
        return options


class CompletionBody(Body):
    prompt: Annotated[str, BeforeValidator(_only_prompt)]
    max_tokens: int = 16
    logprobs: Annotated[int | None, BeforeValidator(lambda count: None if count is False else count)] = None
    suffix: Literal[""] = ""
    best_of: Literal[1] = 1
    echo: Literal[False] = False

    @property
    def text(self) -> str:
        return self.prompt

    def options(self) -> Options:
        return {**super().options(), "max_tokens": self.max_tokens, "top_log_probs": self.logprobs}


class ChatBody(Body):
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    modalities: list[Literal["text"]] = ["text"]
    tool_choice: Literal["none", "auto"] = "none"  # Both mean the same, as there are never any tools.
    parallel_tool_calls: bool = False
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @model_validator(mode="after")
    def _check_together(self) -> "ChatBody":
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise InvalidRequest("max_tokens", "is another name for max_completion_tokens, and they differ")
        return self

    @property
    def text(self) -> list[Message]:
        return [
            Message(role="system" if each.role == "developer" else each.role, content=each.content)
            for each in self.messages
        ]

    @property
    def field_names(self) -> dict[str, str]:
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        own = {"text_input": "messages", "chat": "messages", "top_log_probs": "top_logprobs"}
        return super().field_names | own | {"max_tokens": limit}

    def options(self) -> Options:
        limits = (self.max_completion_tokens, self.max_tokens, -1)
        return {
            **super().options(),
            "max_tokens": next(limit for limit in limits if limit is not None),
            "top_log_probs": self.top_logprobs if self.logprobs else None,
        }
