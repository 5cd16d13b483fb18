"""Holds the bodies of vLLM's routes for tokens."""

from typing import Annotated, Self

from pydantic import Field, StrictInt, model_validator

from specserve.core.errors import InvalidRequest
from specserve.gateway.chat import Chat, ChatBody, ChatMessage
from specserve.gateway.fields import Items, Object
from specserve_client import Options
from specserve_client.messages import Prompt


class TokenizeBody(ChatBody):
    """It has a text, or else a chat whose prompt is to be tokenised."""

    NEUTRAL = {key: value for key, value in Chat.NEUTRAL.items() if key != "add_special_tokens"}

    prompt: str | None = None
    messages: Items[ChatMessage] = []
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise InvalidRequest("prompt", "should be given, or else messages, and not both")
        return self

    @property
    def prompts(self) -> list[Prompt]:
        return super().prompts if self.prompt is None else [self.prompt]

    @property
    def field_names(self) -> dict[str, str]:
        return super().field_names | ({} if self.prompt is None else {"text_input": "prompt"})

    def prompt_options(self) -> Options:
        return {**super().prompt_options(), "add_special_tokens": self.add_special_tokens}


class DetokenizeBody(Object):
    UNBOUNDED = ("tokens",)

    model: str = ""
    tokens: Annotated[list[StrictInt], Field(fail_fast=True)]

    @property
    def field_names(self) -> dict[str, str]:
        return {"input_ids": "tokens"}
