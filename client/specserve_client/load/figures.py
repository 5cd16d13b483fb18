"""Computes figures from samples. docs/loadtest.md defines each one."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from specserve_client.load.traffic import BATCH

Figures = dict[str, Any]
UNFINISHED = "unfinished, and already late, when the test was stopped"


class Target(NamedTuple):
    ttft_ms: float
    tpot_ms: float


@dataclass
class Sample:
    """A sample is one request, and is filled in as its chunks come."""

    prompt: str  # It is the prompt's id, as texts are never stored.
    task: str
    temperature: float
    start_s: float  # It counts from the start of the step.
    total_ms: float = 0.0
    ttft_ms: float | None = None
    gaps_ms: list[float] = field(default_factory=list)
    output_tokens: int = 0
    decode_tokens: int = 0  # Only the tokens after the first chunk count.
    target_passes: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    gate_reason: str = ""
    error: str = UNFINISHED

    @property
    def tpot_ms(self) -> float | None:
        """The time is per token, not per chunk, since with speculation a chunk holds several."""
        return sum(self.gaps_ms) / self.decode_tokens if self.decode_tokens else None

    def meets(self, target: Target) -> bool:
        if self.error or self.ttft_ms is None:
            return False
        return self.task == BATCH or (
            self.ttft_ms <= target.ttft_ms and (self.tpot_ms or 0) <= target.tpot_ms
        )

    def is_late(self, target: Target, max_tokens: int) -> bool:
        """Returns whether an unfinished request would miss the target even if all the rest came at once."""
        waited = self.total_ms if self.ttft_ms is None else self.ttft_ms
        return self.task != BATCH and (
            waited > target.ttft_ms or self.total_ms - waited > target.tpot_ms * (max_tokens - 1)
        )


@dataclass(frozen=True)
class Result:
    """Holds one step's scored requests."""

    seconds: float  # The samples stand for this much of the whole load's time.
    tokens_per_s: float
    samples: list[Sample]
    left_out: int = 0  # These requests were unfinished at a stop, and not yet late.

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        converted = {"samples": [Sample(**sample) for sample in values["samples"]]}
        return cls(**{**values, **converted})


def goodput(results: Sequence[Result], target: Target) -> Figures:
    """Batch requests have no targets. Beside others they count only as errors, or any target would be met."""
    samples = [sample for result in results for sample in result.samples]
    is_mixed = any(sample.task != BATCH for sample in samples)
    met = [each.meets(target) for each in samples if each.task != BATCH or each.error or not is_mixed]
    return {
        "judged": len(met),
        "goodput_per_s": ratio(sum(met), sum(result.seconds for result in results)) or 0.0,
        "met_share": ratio(sum(met), len(met)) or 0.0,
    }


def summarise(results: Sequence[Result]) -> Figures:
    """Returns the figures that need no target, pooled over the results."""
    samples = [sample for result in results for sample in result.samples]
    answered = [sample for sample in samples if not sample.error]
    drafted = [sample for sample in samples if sample.draft_tokens]
    seconds = sum(result.seconds for result in results)
    tokens = sum(sample.output_tokens for sample in samples)
    accepted = sum(sample.accepted_draft_tokens for sample in samples)
    plain = [sample for sample in samples if not sample.draft_tokens]
    reasons = [sample.gate_reason or ("error" if sample.error else "no_proposal") for sample in plain]
    return {
        "requests": len(samples),
        "errors": dict(Counter(sample.error for sample in samples if sample.error)),
        "left_out": sum(result.left_out for result in results),
        "seconds": seconds,
        "output_tokens": tokens,
        "tokens_per_s": ratio(sum(result.tokens_per_s * result.seconds for result in results), seconds)
        or 0.0,
        "mean_decoding": ratio(sum(sum(sample.gaps_ms) for sample in samples) / 1e3, seconds) or 0.0,
        "ttft_ms": _percentiles(sample.ttft_ms for sample in samples),
        "tpot_ms": _percentiles(sample.tpot_ms for sample in answered),
        "gap_ms": _percentiles(gap for sample in samples for gap in sample.gaps_ms),
        "total_ms": _percentiles(sample.total_ms for sample in answered),
        "tokens_per_pass": ratio(tokens, sum(sample.target_passes for sample in samples)),
        "acceptance_rate": ratio(accepted, sum(sample.draft_tokens for sample in drafted)),
        "drafted_share": ratio(len(drafted), len(samples)) or 0.0,
        "not_drafted": dict(Counter(reasons)),
        "partly_gated": dict(Counter(sample.gate_reason for sample in drafted if sample.gate_reason)),
    }


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def show(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def show_percentiles(values: Mapping[str, float | None]) -> str:
    return " / ".join(show(value, "{:.1f}" if (value or 0) < 100 else "{:.0f}") for value in values.values())


def show_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count})" for name, count in Counter(counts).most_common()) or "-"


def _percentiles(values: Iterable[float | None]) -> dict[str, float | None]:
    known = [value for value in values if value is not None]
    return {f"p{rank}": float(np.percentile(known, rank)) if known else None for rank in (50, 95, 99)}
