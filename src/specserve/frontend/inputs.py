"""A request as a client writes it. The fields are named after the Triton inputs."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, ValidationError, field_validator

from specserve.core.config import INTERACTIVE, MAX_DRAFT_TOKENS
from specserve.core.errors import InvalidRequest, explain
from specserve.core.runtime import Sampling

MAX_STOP_WORDS = 64
MAX_STOP_LENGTH = 1024

# Inputs that NVIDIA's clients send and that are not served, each with the value that asks for nothing.
NEUTRAL: dict[str, Any] = {
    "bad_words": [],
    "beam_width": 1,
    "decoder_text_input": "",
    "embedding_bias_weights": [],
    "embedding_bias_words": [],
    "guided_decoding_guide": "",
    "guided_decoding_guide_type": "",
    "length_penalty": 1.0,
    "num_return_sequences": 1,
    "prediction": "",
    "prompt_table_extra_id": 0,
    "prompt_vocab_size": 0,
    "return_context_logits": False,
    "return_generation_logits": False,
    "use_draft_logits": False,
}
# Inputs that every value satisfies: there is never any padding, and the counts are always returned.
_ALWAYS_MET = ("pad_id", "return_num_input_tokens", "return_num_output_tokens")

_StopWord = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class Inputs(Sampling):
    text_input: str
    chat: bool = False
    max_tokens: Annotated[int, Field(ge=1)] = 256
    stream: bool = False
    stop_words: Annotated[tuple[_StopWord, ...], Field(max_length=MAX_STOP_WORDS)] = ()
    end_id: Annotated[int, Field(ge=-1)] | None = None  # replaces the model's EOS ids; -1 is none at all
    exclude_input_in_output: bool = True
    return_log_probs: bool = False
    return_perf_metrics: bool = False
    speculation: str = "auto"
    workload: str = INTERACTIVE
    num_draft_tokens: Annotated[int, Field(ge=0, le=MAX_DRAFT_TOKENS)] | None = None

    @field_validator("text_input")
    @classmethod
    def _check_text(cls, text: str) -> str:
        text.encode()  # raises on a lone surrogate, which the tokenizer cannot take
        return text

    @property
    def sampling(self) -> Sampling:
        return Sampling(**{name: getattr(self, name) for name in Sampling.model_fields})


def parse_inputs(values: Mapping[str, Any], default_temperature: float) -> Inputs:
    """Strings may come as UTF-8 bytes."""
    served = {"temperature": default_temperature}
    for name, value in values.items():
        value = _decode(name, value)
        if name in NEUTRAL:
            if value != NEUTRAL[name]:
                raise InvalidRequest(f"{name}: not served; only {NEUTRAL[name]!r} is accepted")
        elif name not in _ALWAYS_MET:
            served[name] = value
    if "min_length" in served:
        alias = served.pop("min_length")
        if served.setdefault("min_tokens", alias) != alias:
            raise InvalidRequest("min_length: is another name for min_tokens, and they differ")
    try:
        inputs = Inputs.model_validate(served)
    except ValidationError as error:
        raise InvalidRequest(explain(error.errors()[0], Inputs.model_fields)) from None
    if inputs.min_tokens > inputs.max_tokens:
        raise InvalidRequest(f"min_tokens: {inputs.min_tokens} is above max_tokens ({inputs.max_tokens})")
    return inputs


def _decode(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_decode(name, item) for item in value if item not in ("", b"")]  # NVIDIA's examples send [""]
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{name}: not UTF-8 text, at byte {error.start}") from None
