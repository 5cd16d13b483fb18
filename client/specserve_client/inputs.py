"""scripts/generate.py writes this file from core/options.py. Do not edit it."""

from collections.abc import Sequence
from typing import Annotated, TypedDict


class InputOptions(TypedDict, total=False):
    temperature: Annotated[float | None, "FP32"]
    top_k: Annotated[int | None, "INT32"]
    top_p: Annotated[float | None, "FP32"]
    min_p: Annotated[float | None, "FP32"]
    seed: Annotated[int | None, "UINT64"]
    repetition_penalty: Annotated[float | None, "FP32"]
    presence_penalty: Annotated[float | None, "FP32"]
    frequency_penalty: Annotated[float | None, "FP32"]
    min_tokens: Annotated[int | None, "INT32"]
    bad_words: Annotated[str | Sequence[str] | None, "BYTES[]"]
    cache_salt: Annotated[str | None, "BYTES"]
    speculation: Annotated[str | None, "BYTES"]
    workload: Annotated[str | None, "BYTES"]
    num_draft_tokens: Annotated[int | None, "INT32"]
    prediction: Annotated[str | None, "BYTES"]
    return_log_probs: Annotated[bool | None, "BOOL"]
    top_log_probs: Annotated[int | None, "INT32"]
    chat: Annotated[bool | None, "BOOL"]
    max_tokens: Annotated[int | None, "INT32"]
    stop_words: Annotated[str | Sequence[str] | None, "BYTES[]"]
    embedding_bias_words: Annotated[str | Sequence[str] | None, "BYTES[]"]
    embedding_bias_weights: Annotated[Sequence[float] | None, "FP32[]"]
    logit_bias_ids: Annotated[Sequence[int] | None, "INT32[]"]
    logit_bias_weights: Annotated[Sequence[float] | None, "FP32[]"]
    guided_decoding_guide_type: Annotated[str | None, "BYTES"]
    guided_decoding_guide: Annotated[str | None, "BYTES"]
    timeout_seconds: Annotated[float | None, "FP32"]
    end_id: Annotated[int | None, "INT32"]
    exclude_input_in_output: Annotated[bool | None, "BOOL"]
