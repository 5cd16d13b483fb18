"""The figures of a run with one user. `auto` is in every run, so ratios are to it."""

import re
from collections.abc import Sequence

from contenders import UNKNOWN_ID
from rich.console import Console
from rich.text import Text

from specserve.bench import report
from specserve.bench.report import Figures
from specserve.bench.run import Run
from specserve.bench.timing import Timing
from specserve.models.decoder import EMBEDDING
from specserve.models.network import Network
from specserve.models.weight import FLOAT_BYTES
from specserve_client.load.figures import show as cell

_SHORT_PROMPT = 200  # tokens
_OWN_COUNTS = {"tokens_per_pass", "acceptance_rate", "target_passes", "draft_tokens", "accepted_draft_tokens"}


def is_ours(name: str) -> bool:
    return name.startswith(("auto", "off"))


def label(name: str, model: str) -> str:
    """A contender is another model if its name has a quantisation that `model`'s lacks."""
    rounding = re.search(r"int[48]|I?Q\d\w*", name, re.IGNORECASE)
    is_other = rounding and rounding[0].lower() not in model.lower()
    return "specserve " * is_ours(name) + name + " (another model)" * bool(is_other)


def of_runs(runs: Sequence[Run]) -> Figures:
    ours = {run.prompt: run.timing.answer.token_ids for run in runs if run.method == "auto"}
    overall = report.by_method(runs, baseline="auto")
    for name, figures in overall.items():
        own = [run for run in runs if run.method == name]
        figures["first_token_s"] = waited = sum(run.timing.first_token_seconds for run in own)
        figures["prefill_tokens_per_s"] = sum(run.timing.answer.num_input_tokens for run in own) / waited
        figures["same_ids"] = sum(_agree(run.timing.answer.token_ids, ours[run.prompt]) for run in own)
        if all(token == UNKNOWN_ID for run in own for token in run.timing.answer.token_ids):
            figures["same_ids"] = None
    tasks = {
        task: report.by_method([run for run in runs if run.prompt.task == task], baseline="auto")
        for task in dict.fromkeys(run.prompt.task for run in runs)
    }
    records = [report.record(run) for run in runs]
    named = [each for group in (overall, *tasks.values()) for each in group.items()]
    for name, figures in [*named, *((each["method"], each) for each in records)]:
        if not is_ours(name):  # a peer's stream does not show its passes
            figures.update(dict.fromkeys(_OWN_COUNTS & set(figures)))
    return {"overall": overall, "tasks": tasks, "runs": records}


def _agree(ids: Sequence[int], ours: Sequence[int]) -> bool:
    return len(ids) == len(ours) and all(a in (b, UNKNOWN_ID) for a, b in zip(ids, ours, strict=True))


def against_limit(measured: Sequence[tuple[Timing, float]], network: Network) -> Figures | None:
    """`measured` has plain requests with the bandwidth at their time. A token reads each weight once."""
    short = [each for each in measured if each[0].answer.num_input_tokens < _SHORT_PROMPT]
    if not (seconds := sum(timing.decode_seconds for timing, _ in short)):
        return None
    read = sum(param.size for param in network.graph.params if param.name != EMBEDDING)
    size = read * (network.spec.quantized_bits / 8 or FLOAT_BYTES[network.spec.dtype])
    return {
        "gb_per_s": [round(bandwidth / 1e9, 1) for _, bandwidth in measured],
        "share_of_limit": sum(timing.decode_tokens * size / bandwidth for timing, bandwidth in short)
        / seconds,
    }


def show(model: str, results: Figures) -> None:
    table = report.new_table(
        "contender",
        "decode\ntokens/s",
        "auto\nover it",
        "prefill\ntokens/s",
        "all\nrequests, s",
        "ids as\nauto's",
    )
    for name, each in results["overall"].items():
        table.add_row(
            Text(label(name, model)),
            cell(each["decode_tokens_per_s"], "{:.1f}"),
            cell(each["speedup"] and 1 / each["speedup"], "{:.2f}x"),
            f"{each['prefill_tokens_per_s']:.1f}",
            f"{each['total_s']:.0f}",
            cell(each["same_ids"], f"{{}} of {each['requests']}"),
        )
    Console().print(table, {name: results[name] for name in ("memory", "prefix")})
