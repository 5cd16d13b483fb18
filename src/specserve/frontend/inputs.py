"""Validates a request as a client writes it. The fields are Triton's inputs."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from specserve.core.errors import InvalidRequest, invalid_request
from specserve.core.options import MAX_PROMPT_IDS, ChatOptions, ClientOptions, Sampling
from specserve.core.runtime import Guide
from specserve.frontend.chat.conversation import Json, parse_messages

MAX_SALT_LENGTH = 128

# The client and the gateway put this prefix before the user's own salt, to tell one client from another.
_AUTOMATIC_SALT = re.compile(r"\Aauto-[0-9a-f]{32,64}:")

# NVIDIA's clients send these inputs, which are not served. Only the value that asks for nothing is accepted.
NEUTRAL: dict[str, Any] = {
    "beam_width": 1,
    "decoder_text_input": "",
    "length_penalty": 1.0,
    "prompt_table_extra_id": 0,
    "prompt_vocab_size": 0,
    "return_context_logits": False,
    "return_generation_logits": False,
    "use_draft_logits": False,
}
_WEIGHTS = {"embedding_bias_words": "embedding_bias_weights", "logit_bias_ids": "logit_bias_weights"}
# As in vLLM and llama.cpp, -1 stands for fresh randomness, no limit, and the rest of the context.
_MINUS_ONE = {"seed": None, "top_k": 0, "max_tokens": 2**31 - 1}


class Inputs(ClientOptions):
    """Adds the inputs that only the wire has."""

    text_input: str = ""
    input_ids: Annotated[tuple[int, ...], Field(max_length=MAX_PROMPT_IDS, fail_fast=True)] = ()
    conversation: bool = False  # With it, `text_input` is a JSON list of messages.
    stream: bool = False
    describe: bool = False
    tokenize: bool = False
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
        if not self.max_tokens and self.prompt_log_probs is None and self.exclude_input_in_output:
            raise InvalidRequest("max_tokens", "should be at least 1, unless the prompt is scored or echoed")
        return self

    @model_validator(mode="after")
    def _check_prompt(self) -> Self:
        if self.input_ids and (self.text_input or self.is_chat):
            raise InvalidRequest("input_ids", "cannot be given with text_input, chat or conversation")
        if self.conversation and not self.exclude_input_in_output:
            raise InvalidRequest("exclude_input_in_output", "must be true for a conversation")
        if self.add_special_tokens and (self.is_chat or self.input_ids):
            raise InvalidRequest("add_special_tokens", "applies only to a raw text")
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequest("continue_final_message", "cannot be given with add_generation_prompt")
        for name, field in ChatOptions.model_fields.items() if not self.is_chat else ():
            if getattr(self, name) != field.default:
                raise InvalidRequest(name, "applies only to a chat or a conversation")
        if self.thinking_token_budget is not None and not self.is_chat:
            raise InvalidRequest("thinking_token_budget", "applies only to a chat or a conversation")
        return self

    @property
    def is_chat(self) -> bool:
        return self.chat or self.conversation

    def messages(self) -> list[Json]:
        text = self.text_input
        return parse_messages(text) if self.conversation else [{"role": "user", "content": text}]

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
