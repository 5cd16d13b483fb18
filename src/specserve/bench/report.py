"""From runs to figures, as JSON and as tables. docs/benchmark.md defines each figure and the format."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text

from specserve.bench.run import Run
from specserve_client.load.figures import ratio, show

FORMAT_VERSION = 1
PLAIN, TRANSFORMERS = "off", "transformers"

Figures = dict[str, Any]


def summarise(runs: Sequence[Run], compare_ids: bool) -> Figures:
    tasks = dict.fromkeys(run.prompt.task for run in runs)
    return {
        "overall": by_method(runs),
        "tasks": {task: by_method([run for run in runs if run.prompt.task == task]) for task in tasks},
        "differences": differences(runs) if compare_ids else None,
        "runs": [record(run) for run in runs],
    }


def overall_table(summary: Figures) -> Table:
    table = new_table(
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
            *speed_cells(figures),
            " / ".join(show(value, "{:.2f}") for value in first.values()),
            " / ".join(show(value, "{:.1f}") for value in each.values()),
        )
    return table


def speed_cells(figures: Figures) -> list[str]:
    return [
        show(figures["decode_tokens_per_s"], "{:.1f}"),
        show(figures["speedup"], "{:.2f}x"),
        show(figures["tokens_per_pass"], "{:.2f}"),
        show(figures["acceptance_rate"], "{:.0%}"),
    ]


def task_table(summary: Figures) -> Table:
    others = [method for method in summary["overall"] if method not in (PLAIN, TRANSFORMERS)]
    table = new_table("task", f"{PLAIN}\ntokens/s", *(f"{method}\nspeed-up (per pass)" for method in others))
    for task, methods in summary["tasks"].items():
        cells = [
            f"{show(methods[each]['speedup'], '{:.2f}x')} ({methods[each]['tokens_per_pass']:.2f})"
            for each in others
        ]
        table.add_row(
            Text(task), show(methods[PLAIN]["decode_tokens_per_s"], "{:.1f}"), *cells
        )  # Text: not markup
    return table


def by_method(runs: Sequence[Run], baseline: str = PLAIN) -> dict[str, Figures]:
    methods = sorted(
        {run.method for run in runs},
        key=lambda name: (name != PLAIN, name == TRANSFORMERS, name == "auto", name),
    )
    figures = {method: _figures([run for run in runs if run.method == method]) for method in methods}
    for each in figures.values():
        each["speedup"] = ratio(each["decode_tokens_per_s"], figures[baseline]["decode_tokens_per_s"])
    return figures


def _figures(runs: Sequence[Run]) -> Figures:
    timings = [run.timing for run in runs]
    answers = [timing.answer for timing in timings]
    tokens = sum(answer.num_output_tokens for answer in answers)
    drafted = sum(answer.total_draft_tokens for answer in answers)
    return {
        "requests": len(runs),
        "output_tokens": tokens,
        "decode_tokens_per_s": ratio(
            sum(t.decode_tokens for t in timings), sum(t.decode_seconds for t in timings)
        ),
        "tokens_per_pass": ratio(tokens, sum(answer.num_target_passes for answer in answers)),
        "acceptance_rate": ratio(sum(answer.total_accepted_draft_tokens for answer in answers), drafted),
        "time_to_first_token_s": _percentiles(t.first_token_seconds for t in timings),
        "time_per_token_ms": _percentiles(
            1e3 * t.decode_seconds / t.decode_tokens for t in timings if t.decode_tokens
        ),
        "total_s": sum(t.first_token_seconds + t.decode_seconds for t in timings),
        "gate_reasons": sorted({answer.gate_reason for answer in answers} - {"", "requested"}),
    }


def differences(runs: Sequence[Run]) -> list[Figures]:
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


def record(run: Run) -> Figures:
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


def new_table(first: str, *figures: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in figures:
        table.add_column(header, justify="right")
    return table
