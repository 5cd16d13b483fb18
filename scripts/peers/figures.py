"""The figures of a run with one user. `auto` is in every run, so ratios are to it."""

import re
from collections.abc import Sequence

from contenders import UNKNOWN_ID
from rich.text import Text

from specserve.bench import output, report
from specserve.bench.report import Figures
from specserve.bench.run import Run
from specserve_client.load.figures import show as cell

_OWN_COUNTS = {"tokens_per_pass", "acceptance_rate", "target_passes", "draft_tokens", "accepted_draft_tokens"}


def label(name: str, model: str) -> str:
    """A contender is another model if its name has a quantisation that `model`'s lacks."""
    rounding = re.search(r"int[48]|I?Q\d\w*", name, re.IGNORECASE)
    is_other = rounding and rounding[0].lower() not in model.lower()
    return "specserve " * name.startswith(("auto", "off")) + name + " (another model)" * bool(is_other)


def of_runs(runs: Sequence[Run]) -> Figures:
    found, ours = report.summarise(runs, "auto"), [run.timing.answer for run in runs if run.method == "auto"]
    for name, figures in found["overall"].items():
        answers = [run.timing.answer for run in runs if run.method == name]
        figures["first_token_s"] = sum(run.timing.first_token_seconds for run in runs if run.method == name)
        figures["prefill_tokens_per_s"] = sum(n.num_input_tokens for n in answers) / figures["first_token_s"]
        has_ids = any(token != UNKNOWN_ID for each in answers for token in each.token_ids)
        same = sum(_agree(own.token_ids, each.token_ids) for own, each in zip(answers, ours, strict=True))
        figures["same_ids"] = same if has_ids else None
    named = [each for group in (found["overall"], *found["tasks"].values()) for each in group.items()]
    for name, figures in [*named, *((each["method"], each) for each in found["runs"])]:
        if found["overall"][name]["role"] == "peer":  # Its stream does not show its passes.
            figures.update(dict.fromkeys(_OWN_COUNTS & set(figures)))
    return {key: found[key] for key in ("overall", "tasks", "runs")}


def _agree(ids: Sequence[int], ours: Sequence[int]) -> bool:
    return len(ids) == len(ours) and all(a in (b, UNKNOWN_ID) for a, b in zip(ids, ours, strict=True))


def show(model: str, results: Figures) -> None:
    headers = "decode tokens/s", "auto over it", "prefill tokens/s", "all requests, s", "ids as auto's"
    table = report.new_table("contender", *headers)
    for name, each in results["overall"].items():
        speeds = cell(each["decode_tokens_per_s"], "{:.1f}"), str(report.speedup(each).inverse)
        rest = f"{each['prefill_tokens_per_s']:.1f}", f"{each['total_s']:.0f}"
        table.add_row(
            Text(label(name, model)), *speeds, *rest, cell(each["same_ids"], f"{{}} of {each['requests']}")
        )
    output.table_console(120).print(table, {name: results[name] for name in ("memory", "prefix")})
