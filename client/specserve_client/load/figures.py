"""Computes figures from samples. docs/tuning.md defines each one."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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

    prompt: str  # This is the id; texts are never stored.
    task: str
    temperature: float
    start_s: float  # seconds since the step began
    total_ms: float = 0.0
    ttft_ms: float | None = None
    gaps_ms: list[float] = field(default_factory=list)
    output_tokens: int = 0
    decode_tokens: int = 0  # tokens after the first chunk
    target_passes: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    gate_reason: str = ""
    error: str = UNFINISHED

    @property
    def tpot_ms(self) -> float | None:
        """The time is per token, not per chunk: with speculation a chunk holds several."""
        return sum(self.gaps_ms) / self.decode_tokens if self.decode_tokens else None

    def meets(self, target: Target) -> bool:
        if self.error or self.ttft_ms is None:
            return False
        is_in_time = self.ttft_ms <= target.ttft_ms and (self.tpot_ms or 0) <= target.tpot_ms
        return is_in_time or self.task == BATCH

    def is_late(self, target: Target, max_tokens: int) -> bool:
        """Returns whether an unfinished request would miss the target even if all the rest came at once."""
        waited = self.total_ms if self.ttft_ms is None else self.ttft_ms
        return self.task != BATCH and (
            waited > target.ttft_ms or self.total_ms - waited > target.tpot_ms * (max_tokens - 1)
        )


@dataclass(frozen=True)
class Result:
    """Holds one step's scored requests."""

    seconds: float  # the part of the load's time that the samples stand for
    tokens_per_s: float
    samples: list[Sample]
    left_out: int = 0  # requests that were unfinished at a stop, and not yet late

    @staticmethod
    def from_dict(values: Figures) -> "Result":
        return replace(Result(**values), samples=[Sample(**each) for each in values["samples"]])


def all_samples(results: Iterable[Result]) -> list[Sample]:
    return [sample for result in results for sample in result.samples]


def goodput(results: Sequence[Result], target: Target) -> Figures:
    """Batch requests have no targets. Beside others they count only as errors, or any target would be met."""
    samples = all_samples(results)
    is_mixed = any(sample.task != BATCH for sample in samples)
    met = [each.meets(target) for each in samples if each.task != BATCH or each.error or not is_mixed]
    return {
        "judged": len(met),
        "goodput_per_s": ratio(sum(met), sum(result.seconds for result in results)) or 0.0,
        "met_share": ratio(sum(met), len(met)) or 0.0,
    }


def summarise(results: Sequence[Result]) -> Figures:
    """The figures that need no target are pooled over the results."""
    samples = all_samples(results)
    answered = [sample for sample in samples if not sample.error]
    drafted = [sample for sample in samples if sample.draft_tokens]
    seconds = sum(result.seconds for result in results)
    tokens = sum(sample.output_tokens for sample in samples)
    accepted = sum(sample.accepted_draft_tokens for sample in samples)
    undrafted = [sample for sample in samples if not sample.draft_tokens]
    reasons = [each.gate_reason or ("error" if each.error else "no_proposal") for each in undrafted]
    return {
        "requests": len(samples),
        "errors": dict(Counter(sample.error for sample in samples if sample.error)),
        "left_out": sum(result.left_out for result in results),
        "seconds": seconds,
        "output_tokens": tokens,
        "tokens_per_s": ratio(sum(each.tokens_per_s * each.seconds for each in results), seconds) or 0.0,
        "mean_decoding": ratio(sum(sum(sample.gaps_ms) for sample in samples) / 1e3, seconds) or 0.0,
        "ttft_ms": percentiles(sample.ttft_ms for sample in samples),
        "tpot_ms": percentiles(sample.tpot_ms for sample in answered),
        "gap_ms": percentiles(gap for sample in samples for gap in sample.gaps_ms),
        "total_ms": percentiles(sample.total_ms for sample in answered),
        "tokens_per_pass": ratio(tokens, sum(sample.target_passes for sample in samples)),
        "acceptance_rate": ratio(accepted, sum(sample.draft_tokens for sample in samples)),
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


def show_step(figures: Figures) -> str:
    """`figures` holds what `summarise` and `goodput` give."""
    lines = {
        "goodput": f"{figures['goodput_per_s']:.3g} requests/s; {figures['met_share']:.0%} met the targets",
        "tokens/s": f"{figures['tokens_per_s']:.1f}",
        "time to first token": show_percentiles(figures["ttft_ms"]),
        "time per output token": show_percentiles(figures["tpot_ms"]),
        "gap between chunks": show_percentiles(figures["gap_ms"]),
        "total latency": show_percentiles(figures["total_ms"]),
        "acceptance": show(figures["acceptance_rate"], "{:.0%}"),
        "drafted": f"{figures['drafted_share']:.0%}; the others: {show_counts(figures['not_drafted'])}",
        "errors": show_counts(figures["errors"]),
        "open at the stop, left out": figures["left_out"],
    }
    table = "".join(f"\n  {name:28}{value}" for name, value in lines.items())
    return f"{figures['requests']} requests; times are p50 / p95 / p99 in ms{table}"


def percentiles(values: Iterable[float | None], ranks: Sequence[int] = (50, 95, 99)) -> Figures:
    known = [value for value in values if value is not None]
    return {f"p{rank}": float(np.percentile(known, rank)) if known else None for rank in ranks}
