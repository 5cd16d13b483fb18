"""The page of a tuning run: one file, with no script and nothing to fetch."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from specserve.bench import report
from specserve.bench.ranges import Ratio, compare
from specserve.bench.report import PLAIN, Figures, whole_request
from specserve.loadtest.page import embed, fill
from specserve.loadtest.report import gain
from specserve.tune.verdict import Runs
from specserve_client.load.figures import show

_MOST_TASKS = 20


def render(runs: Runs, chosen: str, loads: Sequence[Figures], **values: Any) -> str:
    figures = report.by_method([run for own in runs.values() for run in own])
    settings = {name: figures[name] for name in runs}
    whole = {
        name: compare(map(whole_request, own), map(whole_request, runs[PLAIN])) for name, own in runs.items()
    }
    drafting = {name: each for name, each in settings.items() if each["acceptance_rate"] is not None}
    by_load = {"1 user": whole[chosen]} | {load["label"]: gain(load["arms"]["auto"]) for load in loads}
    tasks = report.summarise([*runs[PLAIN], *runs[chosen]])["tasks"] if chosen != PLAIN else {}
    decoding = {name: report.speedup(each) for name, each in drafting.items()}
    return fill(
        "tune/page.html",
        **values,
        chosen=chosen,
        settings=settings,
        whole=whole,
        tasks={task: each[chosen] for task, each in list(tasks.items())[:_MOST_TASKS] if chosen in each},
        loads=loads,
        settings_plot=decoding and embed(_bars(decoding, "decoding speed, over off's", chosen)),
        loads_plot=loads and embed(_bars(by_load, "throughput, over off's")),
        show=show,
        show_speedup=report.show_speedup,
        gain=gain,
    )


def _bars(ratios: Mapping[str, Ratio], unit: str, marked: str = "") -> Figure:
    """The figure is narrow, so that a phone shows its text at about the page's size."""
    figure = Figure(figsize=(4.8, 0.9 + 0.5 * len(ratios)), layout="constrained")
    axes, top = figure.add_subplot(), 1.3 * max(1, *(each.value or 0 for each in ratios.values()))
    for place, (name, ratio) in enumerate(ratios.items()):
        axes.barh(place, ratio.value or 0, 0.6, color="#7db8dd" if marked in (name, "") else "#cccccc")
        axes.text(0.02 * top, place, show(ratio.value, "{:.2f}x"), va="center")
        if ratio.range:
            axes.plot(ratio.range, [place] * 2, "|-", color="black")
    axes.axvline(1, color="#555555", linestyle="--")
    axes.set_yticks(
        range(len(ratios)), [name.replace(", ", ",\n").replace(" with", "\nwith") for name in ratios]
    )
    axes.set(xlabel=unit, xlim=(0, top), ylim=(len(ratios) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    return figure
