"""scripts/generate.py writes this file from core/options.py. Do not edit it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DeclaredParams:
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    min_tokens: int | None = None
    bad_words: Sequence[str] | None = None
    cache_salt: str | None = None
    speculation: str = "auto"
    workload: str = "interactive"
    num_draft_tokens: int | None = None
    prediction: str | None = None
    return_log_probs: bool = False
    top_log_probs: int | None = None
    prompt_log_probs: int | None = None
    stop_token_ids: Sequence[int] | None = None
    separate_reasoning: bool = True
    thinking_token_budget: int | None = None
