"""From runs to figures by load and arm. docs/tuning.md defines each figure and the format."""

from collections.abc import Sequence
from dataclasses import asdict
from statistics import median

from specserve.bench.ranges import Rate, Ratio, compare
from specserve.bench.report import PLAIN
from specserve.loadtest.run import Run
from specserve_client.load import figures
from specserve_client.load.figures import Figures, Result, Target, ratio
from specserve_client.load.options import Limit
from specserve_client.load.step import Load

FORMAT_VERSION = 1


def summarise(
    runs: Sequence[Run], loads: Sequence[Load], arms: Sequence[str], ttft: Limit, tpots: Sequence[Limit]
) -> Figures:
    baseline = _baseline(runs)
    first_token = _milliseconds(ttft, baseline["ttft_ms"])
    targets = {}
    for tpot in tpots:
        each_token = _milliseconds(tpot, baseline["tpot_ms"])
        if first_token and each_token:  # A relative limit gives no target without a baseline.
            targets[tpot.label] = Target(first_token, each_token)
    rows = []
    for load in loads:
        here = [run for run in runs if run.slot.load.label == load.label]
        results = {arm: [run.result for run in here if run.slot.arm == arm] for arm in arms}  # by round
        cells = {arm: _cell(results[arm], results[PLAIN], targets, bool(load.rate)) for arm in arms}
        rows.append({"label": load.label, **_size(load), "arms": cells})
    return {
        "baseline": baseline,
        "targets": {label: target._asdict() for label, target in targets.items()},
        "loads": rows,
    }


def record(run: Run) -> Figures:
    arm, number, load = run.slot
    return {"arm": arm, "round": number, **_size(load), **asdict(run.result)}


def overview(results: Figures) -> tuple[list[str], list[list[str]]]:
    """The terminal and the page show the same headers and rows."""
    headers = ["load", "arm", "tokens/s", "gain (range)", "drafted", "errors"]
    headers += [f"goodput at {label}\nrequests/s (met)" for label in results["targets"]]
    rows = []
    for load in results["loads"]:
        for arm, cell in load["arms"].items():
            speed = f"{cell['tokens_per_s']:.1f}"
            if arm == PLAIN:
                row = [load["label"], arm, speed, "", ""]
            else:
                row = ["", arm, speed, str(gain(cell)), f"{cell['drafted_share']:.0%}"]
            row.append(f"{sum(cell['errors'].values())} of {cell['requests']}")
            row += map("{goodput_per_s:.3f} ({met_share:.0%})".format_map, cell["goodput"].values())
            rows.append(row)
    return headers, rows


def gain(cell: Figures) -> Ratio:
    return Ratio(cell["gain"], cell["gain_range"])


def goodput_ratio(cell: Figures, target: str) -> Ratio:
    return Ratio(cell["goodput"][target]["ratio"], cell["goodput"][target]["ratio_range"])


def _size(load: Load) -> Figures:
    return {"users": load.users or None, "rate": load.rate or None}


def _baseline(runs: Sequence[Run]) -> dict[str, float | None]:
    alone = [run.result for run in runs if run.slot.arm == PLAIN and run.slot.load.users == 1]
    answered = [sample for sample in figures.all_samples(alone) if not sample.error]
    ttfts = [sample.ttft_ms for sample in answered if sample.ttft_ms is not None]
    tpots = [sample.tpot_ms for sample in answered if sample.tpot_ms is not None]
    return {"ttft_ms": median(ttfts) if ttfts else None, "tpot_ms": median(tpots) if tpots else None}


def _milliseconds(limit: Limit, baseline: float | None) -> float | None:
    return (baseline and baseline * limit.value) if limit.is_relative else limit.value


def _cell(own: list[Result], plain: list[Result], targets: dict[str, Target], has_rate: bool) -> Figures:
    """Requests of one run share the machine's state at its time, so a range comes from the rounds alone."""
    cell, speeds = figures.summarise(own), [[speed(each, has_rate) for each in arm] for arm in (own, plain)]
    cell["tokens_per_s_by_round"] = [result.tokens_per_s for result in own]
    cell["gain"], cell["gain_range"] = compare(*speeds)
    cell["gain_by_round"] = [compare([ours], [theirs]).value for ours, theirs in zip(*speeds, strict=True)]
    cell["goodput"] = {}
    for label, target in targets.items():
        met = [[_met(each, target) for each in arm] for arm in (own, plain)]
        found = cell["goodput"][label] = figures.goodput(own, target)
        found["ratio"], found["ratio_range"] = compare(*met)
        found["by_round"] = [ratio(*each) or 0.0 for each in met[0]]
    return cell


def _met(result: Result, target: Target) -> Rate:
    return figures.goodput([result], target)["goodput_per_s"] * result.seconds, result.seconds


def speed(result: Result, has_rate: bool = False) -> Rate:
    """At a fixed arrival rate the load sets the throughput, so the speed is that of the single answers."""
    if not has_rate:
        return result.tokens_per_s * result.seconds, result.seconds
    return sum(each.output_tokens for each in result.samples), sum(each.total_ms for each in result.samples)
