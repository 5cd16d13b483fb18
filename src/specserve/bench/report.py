"""From runs to figures, as JSON and as tables. docs/benchmark.md defines each figure and the format."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from specserve.bench.run import Run

FORMAT_VERSION = 1
PLAIN, TRANSFORMERS = "off", "transformers"

Figures = dict[str, Any]


def summarise(runs: Sequence[Run], compare_ids: bool) -> Figures:
    tasks = dict.fromkeys(run.prompt.task for run in runs)
    return {
        "overall": _by_method(runs),
        "tasks": {task: _by_method([run for run in runs if run.prompt.task == task]) for task in tasks},
        "differences": _differences(runs) if compare_ids else None,
        "runs": [_record(run) for run in runs],
    }


def overall_table(summary: Figures) -> Table:
    table = _table(
        "method",
        "tokens/s",
        "speed-up",
        "tokens\nper pass",
        "accepted",
        "first token, s\np50 / p99",
        "per token, ms\np50 / p99",
    )
    for method, figures in summary["overall"].items():
        first, each = figures["time_to_first_token_s"], figures["time_per_token_ms"]
        table.add_row(
            method,
            _show(figures["decode_tokens_per_s"], "{:.1f}"),
            _show(figures["speedup"], "{:.2f}x"),
            _show(figures["tokens_per_pass"], "{:.2f}"),
            _show(figures["acceptance_rate"], "{:.0%}"),
            " / ".join(_show(value, "{:.2f}") for value in first.values()),
            " / ".join(_show(value, "{:.1f}") for value in each.values()),
        )
    return table


def task_table(summary: Figures) -> Table:
    others = [method for method in summary["overall"] if method not in (PLAIN, TRANSFORMERS)]
    table = _table("task", f"{PLAIN}\ntokens/s", *(f"{method}\nspeed-up (per pass)" for method in others))
    for task, methods in summary["tasks"].items():
        cells = [
            f"{_show(methods[each]['speedup'], '{:.2f}x')} ({methods[each]['tokens_per_pass']:.2f})"
            for each in others
        ]
        table.add_row(
            Text(task), _show(methods[PLAIN]["decode_tokens_per_s"], "{:.1f}"), *cells
        )  # Text: not markup
    return table


def _by_method(runs: Sequence[Run]) -> dict[str, Figures]:
    methods = sorted(
        {run.method for run in runs},
        key=lambda name: (name != PLAIN, name == TRANSFORMERS, name == "auto", name),
    )
    figures = {method: _figures([run for run in runs if run.method == method]) for method in methods}
    for each in figures.values():
        each["speedup"] = _ratio(each["decode_tokens_per_s"], figures[PLAIN]["decode_tokens_per_s"])
    return figures


def _figures(runs: Sequence[Run]) -> Figures:
    timings = [run.timing for run in runs]
    answers = [timing.answer for timing in timings]
    tokens = sum(answer.num_output_tokens for answer in answers)
    drafted = sum(answer.total_draft_tokens for answer in answers)
    return {
        "requests": len(runs),
        "output_tokens": tokens,
        "decode_tokens_per_s": _ratio(
            sum(t.decode_tokens for t in timings), sum(t.decode_seconds for t in timings)
        ),
        "tokens_per_pass": _ratio(tokens, sum(answer.num_target_passes for answer in answers)),
        "acceptance_rate": _ratio(sum(answer.total_accepted_draft_tokens for answer in answers), drafted),
        "time_to_first_token_s": _percentiles(t.first_token_seconds for t in timings),
        "time_per_token_ms": _percentiles(
            1e3 * t.decode_seconds / t.decode_tokens for t in timings if t.decode_tokens
        ),
        "total_s": sum(t.first_token_seconds + t.decode_seconds for t in timings),
        "gate_reasons": sorted({answer.gate_reason for answer in answers} - {"", "requested"}),
    }


def _differences(runs: Sequence[Run]) -> list[Figures]:
    """Where a run's ids first leave those of plain decoding's first round."""
    plain = {run.prompt: run.timing.answer.token_ids for run in reversed(runs) if run.method == PLAIN}
    found = []
    for run in runs:
        pairs = enumerate(zip_longest(plain[run.prompt], run.timing.answer.token_ids))
        position = next((at for at, (expected, actual) in pairs if expected != actual), None)
        if position is not None:
            found.append(
                {"prompt": run.prompt.id, "method": run.method, "round": run.round, "position": position}
            )
    return found


def _record(run: Run) -> Figures:
    timing, answer = run.timing, run.timing.answer
    return {
        "prompt": run.prompt.id,
        "task": run.prompt.task,
        "method": run.method,
        "round": run.round,
        "input_tokens": answer.num_input_tokens,
        "output_tokens": answer.num_output_tokens,
        "target_passes": answer.num_target_passes,
        "draft_tokens": answer.total_draft_tokens,
        "accepted_draft_tokens": answer.total_accepted_draft_tokens,
        "first_token_s": timing.first_token_seconds,
        "decode_s": timing.decode_seconds,
    }


def _percentiles(values: Iterable[float]) -> dict[str, float | None]:
    sample = list(values)
    return {f"p{rank}": float(np.percentile(sample, rank)) if sample else None for rank in (50, 99)}


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None


def _show(value: float | None, form: str) -> str:
    return "-" if value is None else form.format(value)


def _table(first: str, *figures: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in figures:
        table.add_column(header, justify="right")
    return table
