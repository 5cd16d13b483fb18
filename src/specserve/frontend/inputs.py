"""Validates a request as a client writes it. The fields are Triton's inputs."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from specserve.core.errors import InvalidRequest, explain, invalid_request
from specserve.core.json_size import check_keys, check_structure
from specserve.core.options import ClientOptions, Sampling
from specserve.core.runtime import Guide

MAX_SALT_LENGTH = 128
MAX_MESSAGES = 4096  # A chat template holds the GIL while it runs.

# The client and the gateway put this prefix before the user's own salt, to tell one client from another.
_AUTOMATIC_SALT = re.compile(r"\Aauto-[0-9a-f]{32,64}:")

# NVIDIA's clients send these inputs, which are not served. Only the value that asks for nothing is accepted.
NEUTRAL: dict[str, Any] = {
    "beam_width": 1,
    "decoder_text_input": "",
    "length_penalty": 1.0,
    "num_return_sequences": 1,
    "prompt_table_extra_id": 0,
    "prompt_vocab_size": 0,
    "return_context_logits": False,
    "return_generation_logits": False,
    "use_draft_logits": False,
}
_WEIGHTS = {"embedding_bias_words": "embedding_bias_weights", "logit_bias_ids": "logit_bias_weights"}
# As in vLLM and llama.cpp, -1 stands for fresh randomness, no limit, and the rest of the context.
_MINUS_ONE = {"seed": None, "top_k": 0, "max_tokens": 2**31 - 1}


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid")

    role: Literal["system", "user", "assistant"]
    content: str

    @model_validator(mode="before")
    @classmethod
    def _check_size(cls, values: Any) -> Any:
        if isinstance(values, dict):
            if len(values) > 8:  # Each unknown key would otherwise get an error of its own.
                raise ValueError("should have only role and content")
            check_keys(values)
        return values


_CONVERSATION = TypeAdapter[list[_Message]](Annotated[list[_Message], Field(min_length=1, fail_fast=True)])


class Inputs(ClientOptions):
    """Adds the inputs that only the wire has."""

    text_input: str
    conversation: bool = False  # With it, `text_input` is a JSON list of messages.
    stream: bool = False
    describe: bool = False
    return_perf_metrics: bool = False
    min_length: int | None = None  # `parse_inputs` moves it to `min_tokens`.
    # NVIDIA's clients send these. Any value is met, as nothing is padded and counts are always returned.
    pad_id: int = 0
    return_num_input_tokens: bool = True
    return_num_output_tokens: bool = True

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if (length := len(self.own_salt)) > MAX_SALT_LENGTH:
            cause = f"should have at most {MAX_SALT_LENGTH} characters, not {length}"
            raise InvalidRequest("cache_salt", cause)
        if self.min_tokens > self.max_tokens:
            raise InvalidRequest("min_tokens", f"{self.min_tokens} is above max_tokens ({self.max_tokens})")
        for keys, weights in _WEIGHTS.items():
            if len(getattr(self, keys)) != len(getattr(self, weights)):
                raise InvalidRequest(weights, f"should have one weight for each of {keys} that is not empty")
        kind, guide = self.guided_decoding_guide_type, self.guided_decoding_guide
        if (kind in ("", "json")) == bool(guide):
            needs = "is required by" if not guide else "needs json_schema, regex or ebnf_grammar as"
            raise InvalidRequest("guided_decoding_guide", f"{needs} guided_decoding_guide_type")
        if self.conversation and not self.exclude_input_in_output:
            raise InvalidRequest("exclude_input_in_output", "must be true for a conversation")
        return self

    @property
    def guide(self) -> Guide | None:
        kind = self.guided_decoding_guide_type
        return Guide(kind, self.guided_decoding_guide) if kind else None

    @property
    def own_salt(self) -> str:
        return _AUTOMATIC_SALT.sub("", self.cache_salt)

    @property
    def wants_log_probs(self) -> bool:
        return self.return_log_probs or self.top_log_probs is not None

    def messages(self) -> list[dict[str, str]]:
        check_structure("text_input", self.text_input)
        try:
            messages = _CONVERSATION.validate_json(self.text_input)
        except ValidationError as error:
            cause = explain(error.errors()[0], _Message.model_fields)
            raise InvalidRequest("text_input", f"not a conversation: {cause}") from None
        if (count := len(messages)) > MAX_MESSAGES:
            raise InvalidRequest("text_input", f"should have at most {MAX_MESSAGES} messages, not {count}")
        return [message.model_dump() for message in messages]

    @property
    def sampling(self) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in Sampling.model_fields})


def parse_inputs(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> Inputs:
    """Strings may come as UTF-8 bytes."""
    served = dict(defaults)
    for name, value in values.items():
        value = _decode(name, value)
        if name in NEUTRAL:
            if value != NEUTRAL[name]:
                raise InvalidRequest(name, f"not served; only {NEUTRAL[name]!r} is accepted")
        elif name in _MINUS_ONE and value == -1:
            served[name] = _MINUS_ONE[name]
        else:
            served[name] = value
    if "min_length" in served:
        alias = served.pop("min_length")
        if served.setdefault("min_tokens", alias) != alias:
            raise InvalidRequest("min_length", "is another name for min_tokens, and they differ")
    try:
        return Inputs.model_validate(served)
    except ValidationError as error:
        raise invalid_request(error.errors()[0], Inputs.model_fields) from None


def _decode(name: str, value: Any) -> Any:
    if isinstance(value, list):  # NVIDIA's examples send [""] for an empty list.
        return [_decode(name, item) for item in value if item not in ("", b"")]
    try:
        if isinstance(value, str):
            value.encode()  # This raises on a lone surrogate, which the tokenizer cannot take.
        return value.decode() if isinstance(value, bytes) else value
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise InvalidRequest(name, f"not UTF-8 text, at byte {error.start}") from None
