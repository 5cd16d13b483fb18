"""From runs to figures, as JSON and as tables. docs/tuning.md defines each figure and the format."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from specserve.bench.output import table_console
from specserve.bench.ranges import Rate, Ratio, compare
from specserve.bench.run import Run
from specserve.core.errors import SpecserveError
from specserve_client.load.figures import percentiles, ratio, show

FORMAT_VERSION = 1
PLAIN, TRANSFORMERS = "off", "transformers"
_MOST_NOISE = 0.1

Figures = dict[str, Any]


def summarise(runs: Sequence[Run], baseline: str = PLAIN) -> Figures:
    tasks = dict.fromkeys(run.prompt.task for run in runs)
    return {
        "overall": by_method(runs, baseline),
        "tasks": {
            task: by_method([run for run in runs if run.prompt.task == task], baseline) for task in tasks
        },
        "differences": differences(runs, baseline),
        "runs": [record(run) for run in runs],
    }


def show_runs(runs: Sequence[Run]) -> None:
    """A benchmark script ends with this. Other ids than plain decoding's end it with an error."""
    table_console(120).print(task_table(summary := summarise(runs)))
    if summary["differences"]:
        raise SpecserveError(f"speculation changed the ids: {summary['differences']}")


def overall_table(summary: Figures) -> Table:
    latencies = ("first token, s\np50 / p99", "per token, ms\np50 / p99")
    table = new_table("method", "tokens/s", "speed-up (range)", "tokens\nper pass", "accepted", *latencies)
    for method, figures in summary["overall"].items():
        ttft = " / ".join(show(value, "{:.2f}") for value in figures["time_to_first_token_s"].values())
        tpot = " / ".join(show(value, "{:.1f}") for value in figures["time_per_token_ms"].values())
        table.add_row(method, *speed_cells(figures), ttft, tpot)
    return table


def speedup(figures: Figures) -> Ratio:
    return Ratio(figures["speedup"], figures["speedup_range"])


def show_speedup(figures: Figures) -> str:
    """Without drafts, a method of the server's is plain decoding, and its ratio only the machine's noise."""
    if figures["role"] == "baseline":
        return "1.00x"
    return "no drafts" if _is_idle(figures) else str(speedup(figures))


def noise_warning(overall: Mapping[str, Figures]) -> str:
    for method, figures in overall.items():
        if _is_idle(figures) and abs((figures["speedup"] or 1) - 1) > _MOST_NOISE:
            cause = f"{method} drafted nothing and yet ran at {speedup(figures)} of off"
            return f"Warning: {cause}, so the machine's speed moved during the run."
    return ""


def _is_idle(figures: Figures) -> bool:
    return bool(figures["role"] == "method" and figures["acceptance_rate"] is None)


def speed_cells(figures: Figures) -> list[str]:
    return [
        show(figures["decode_tokens_per_s"], "{:.1f}"),
        show_speedup(figures),
        show(figures["tokens_per_pass"], "{:.2f}"),
        show(figures["acceptance_rate"], "{:.0%}"),
    ]


def task_table(summary: Figures) -> Table:
    others = [method for method in summary["overall"] if method not in (PLAIN, TRANSFORMERS)]
    table = new_table(
        "task", f"{PLAIN}\ntokens/s", *(f"{method}\nspeed-up (range)\ntokens per pass" for method in others)
    )
    for task, methods in summary["tasks"].items():
        cells = [f"{show_speedup(methods[each])}\n{methods[each]['tokens_per_pass']:.2f}" for each in others]
        name = Text(task)  # A task's name may look like rich's markup.
        table.add_row(name, show(methods[PLAIN]["decode_tokens_per_s"], "{:.1f}"), *cells)
    return table


def by_method(runs: Sequence[Run], baseline: str = PLAIN) -> dict[str, Figures]:
    methods = sorted(
        {run.method for run in runs},
        key=lambda name: (name != PLAIN, name == TRANSFORMERS, name == "auto", name),
    )
    plain, found = [run for run in runs if run.method == baseline], {}
    for method in methods:
        own = [run for run in runs if run.method == method]
        is_ours = any(run.timing.answer.draft_method for run in own)  # Another program's answers name none.
        figures = found[method] = _figures(own)
        figures["role"] = "baseline" if method == baseline else "method" if is_ours else "peer"
        figures["speedup"], figures["speedup_range"] = compare(map(decoding, own), map(decoding, plain))
    return found


def decoding(run: Run) -> Rate:
    return run.timing.decode_tokens, run.timing.decode_seconds


def whole_request(run: Run) -> Rate:
    return run.timing.answer.num_output_tokens, run.timing.first_token_seconds + run.timing.decode_seconds


def _figures(runs: Sequence[Run]) -> Figures:
    timings = [run.timing for run in runs]
    answers = [timing.answer for timing in timings]
    tokens = sum(answer.num_output_tokens for answer in answers)
    drafted = sum(answer.total_draft_tokens for answer in answers)
    decode_seconds = sum(t.decode_seconds for t in timings)
    tpots = (1e3 * t.decode_seconds / t.decode_tokens for t in timings if t.decode_tokens)
    return {
        "requests": len(runs),
        "output_tokens": tokens,
        "decode_tokens_per_s": ratio(sum(t.decode_tokens for t in timings), decode_seconds),
        "tokens_per_pass": ratio(tokens, sum(answer.num_target_passes for answer in answers)),
        "acceptance_rate": ratio(sum(answer.total_accepted_draft_tokens for answer in answers), drafted),
        "time_to_first_token_s": percentiles((t.first_token_seconds for t in timings), (50, 99)),
        "time_per_token_ms": percentiles(tpots, (50, 99)),
        "total_s": sum(t.first_token_seconds + t.decode_seconds for t in timings),
        "gate_reasons": sorted({answer.gate_reason for answer in answers} - {"", "requested"}),
    }


def differences(runs: Sequence[Run], baseline: str = PLAIN) -> list[Figures] | None:
    """Each entry says where a run's ids first differ from the baseline's first round."""
    if not (runs := [run for run in runs if run.timing.is_repeatable]):
        return None
    plain = {run.prompt: run.timing.answer.token_ids for run in reversed(runs) if run.method == baseline}
    found = []
    for run in runs:
        pairs = enumerate(zip_longest(plain[run.prompt], run.timing.answer.token_ids))
        at = next((at for at, (expected, actual) in pairs if expected != actual), None)
        if at is not None:
            found.append({"prompt": run.prompt.id, "method": run.method, "round": run.round, "position": at})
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
        "decode_tokens": timing.decode_tokens,
        "target_passes": answer.num_target_passes,
        "draft_tokens": answer.total_draft_tokens,
        "accepted_draft_tokens": answer.total_accepted_draft_tokens,
        "first_token_s": timing.first_token_seconds,
        "decode_s": timing.decode_seconds,
    }


def new_table(first: str, *figures: str, rows: Iterable[Sequence[str]] = ()) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for header in figures:
        table.add_column(header, justify="right")
    for row in rows:
        table.add_row(*row)
    return table
