"""Translates what the bodies of all APIs share, and a completion's body, to the client's options."""

from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, Field, PlainValidator, create_model, model_validator

from specserve.core.errors import InvalidRequest
from specserve.core.options import CommonOptions, value_types
from specserve.gateway.fields import Object, join_parts
from specserve.gateway.guides import Choices, ResponseFormat, StructuredOutputs, guide
from specserve_client import Options
from specserve_client.messages import Prompt

_FRESH_SEEDS = (-1, 2**32 - 1)  # llama.cpp's clients also send -1 as an unsigned number.
_GUIDE_OPTIONS = ("json_schema", "regex", "guided_decoding_guide", "guided_decoding_guide_type")

# These are vLLM's fields that are not served, each with the value at which vLLM does nothing.
_VLLM_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens"], True),
    **dict.fromkeys(["use_beam_search", "watermarking", "include_stop_str_in_output"], False),
    **dict.fromkeys(["return_tokens_as_token_ids", "return_token_ids", "return_token_offsets"], False),
    **dict.fromkeys(["return_prompt_text", "return_weight_versions", "enable_response_messages"], False),
    **dict.fromkeys(["truncate_prompt_tokens", "allowed_token_ids", "logprob_token_ids"], None),
    **{name: {} for name in ("vllm_xargs", "kv_transfer_params", "ec_transfer_params")},
    "repetition_detection": None,
    "length_penalty": 1.0,
    "routed_experts_prompt_start": 0,
}
_VLLM_IGNORED: tuple[str, ...] = (
    *("priority", "request_id", "session_id", "stream_interval", "guided_decoding_backend"),
    *("truncation_side", "media_io_kwargs", "mm_processor_kwargs", "mm_payload", "return_mm_kwargs"),
)
_OPENAI_IGNORED = ("metadata", "store", "service_tier", "prompt_cache_options", "prompt_cache_retention")

# These fields are passed on under their own names, and the server checks their ranges.
_COMMON: dict[str, Any] = {
    name: ((list[item] if is_list else item) | None, None)  # type: ignore[valid-type]
    for name, (item, is_list, _) in value_types(CommonOptions).items()
}


class _Prediction(Object):
    type: Literal["content"]
    content: Annotated[str, BeforeValidator(lambda content: join_parts(content, ""))]


class _StreamOptions(Object):
    IGNORED = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Object, create_model("_Common", **_COMMON)):  # type: ignore[misc]
    """Every API takes these fields, as its own or as extras."""

    IGNORED = (*_VLLM_IGNORED, *_OPENAI_IGNORED)
    NEUTRAL = _VLLM_NEUTRAL
    REFUSED = {"prompt_logprobs": "use echo and logprobs in /v1/completions"}

    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    stop: Annotated[list[str], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = []
    stop_token_ids: list[int] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    prediction: _Prediction | None = None
    ignore_eos: bool = False
    timeout_seconds: float | None = None
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    @model_validator(mode="after")
    def _check_guides(self) -> Self:
        first, *others = self._given_guides() or [""]
        if others:
            raise InvalidRequest(others[0], f"cannot be given with {first}")
        return self

    @property
    def scope(self) -> list[str]:
        """These fields tell apart the users who share a key and an address."""
        return [self.user, self.safety_identifier, self.prompt_cache_key]

    @property
    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    @property
    def choices_per_prompt(self) -> int:
        return 1

    @property
    def field_names(self) -> dict[str, str]:
        """Maps the names in the client's errors to this body's fields, where they differ."""
        names = {"stop_words": "stop", "end_id": "ignore_eos", "num_return_sequences": "n"}
        return names | {option: name for name in self._given_guides() for option in _GUIDE_OPTIONS}

    def options(self) -> Options:
        options = cast(Options, self.model_dump(include={*_COMMON, "timeout_seconds", "stop_token_ids"}))
        if self.top_p == 0:  # OpenAI allows 0, which leaves only the best token.
            options["top_p"], options["top_k"] = None, 1
        options["stop_words"] = self.stop
        options["seed"] = None if self.seed is None or self.seed in _FRESH_SEEDS else self.seed % 2**64
        options["logit_bias"] = self.logit_bias
        options["end_id"] = -1 if self.ignore_eos else None
        options["prediction"] = self.prediction.content if self.prediction else None
        options["num_return_sequences"] = self.choices_per_prompt
        for given in self._given_guides().values():
            options |= given
        return options

    def guides(self) -> dict[str, Options]:
        """Maps each field that can ask for a format to the options that it stands for."""
        guides = {"response_format": self.response_format.guide()}
        for kind, options in self.structured_outputs.guides().items():
            guides[f"structured_outputs.{kind}"] = options
            guides[f"guided_{kind}"] = guide(kind, getattr(self, f"guided_{kind}", None))
        return guides

    def _given_guides(self) -> dict[str, Options]:
        return {name: options for name, options in self.guides().items() if options}


def _list_prompts(prompt: Any) -> list[Prompt]:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) == {int})

    if is_prompt(prompt):
        return [prompt]
    if prompt and isinstance(prompt, list) and all(map(is_prompt, prompt)):
        return prompt
    raise ValueError("should be a text, a list of token ids, or a list of those")


class CompletionBody(Body):
    NEUTRAL = {**Body.NEUTRAL, "suffix": "", "prompt_embeds": None}
    UNBOUNDED = ("prompt",)

    prompt: Annotated[list[Any], PlainValidator(_list_prompts)]
    n: Annotated[int, Field(ge=1)] = 1
    best_of: int = 1
    max_tokens: int = 16
    logprobs: Annotated[int | None, BeforeValidator(lambda count: None if count is False else count)] = None
    echo: bool = False
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of not in (1, self.n):
            raise InvalidRequest("best_of", "not served; only 1 or the value of n is accepted")
        return self

    @property
    def prompts(self) -> list[Prompt]:
        return self.prompt

    @property
    def choices_per_prompt(self) -> int:
        return self.n

    @property
    def field_names(self) -> dict[str, str]:
        names = dict.fromkeys(["top_log_probs", "return_log_probs", "prompt_log_probs"], "logprobs")
        names |= {"text_input": "prompt", "input_ids": "prompt", "exclude_input_in_output": "echo"}
        return super().field_names | names

    def options(self) -> Options:
        return {
            **super().options(),
            "max_tokens": self.max_tokens,
            "top_log_probs": self.logprobs,
            "prompt_log_probs": self.logprobs if self.echo else None,
            "exclude_input_in_output": not self.echo,
            "add_special_tokens": None if self.add_special_tokens else False,  # True would refuse ids.
        }
