"""The report's plots, from its JSON."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from specserve.bench.report import PLAIN
from specserve_client.load.figures import Figures

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")  # The colour-blind can tell these apart.
_MARKERS = "s^Dv"
_COLUMNS = 3


class Panel(NamedTuple):
    title: str
    unit: str
    value: Callable[[Figures], float | None]  # It is given the figures of one arm at one load.
    by_round: Callable[[Figures], Sequence[float | None]] = lambda _: ()


def goodput(results: Figures) -> Figure:
    def panel(label: str, target: Figures) -> Panel:
        time = f"{target['tpot_ms']:.4g} ms" if target["tpot_ms"] < 10 else f"{target['tpot_ms']:.0f} ms"
        return Panel(
            f"Each token within {f'{label} ({time})' if label.endswith('x') else time}",
            "goodput, requests/s",
            lambda cell: cell["goodput"][label]["goodput_per_s"],
            lambda cell: cell["goodput"][label]["by_round"],
        )

    return _draw(results, [panel(*each) for each in results["targets"].items()], share_scale=True)


def throughput(results: Figures) -> Figure:
    panels = [
        Panel("Throughput", "tokens/s", itemgetter("tokens_per_s"), itemgetter("tokens_per_s_by_round")),
        Panel("Gain over off", "times", itemgetter("gain"), itemgetter("gain_by_round")),
        Panel("Requests that drafted", "%", lambda cell: 100 * cell["drafted_share"]),
    ]
    return _draw(results, panels)


def latency(results: Figures) -> Figure:
    panels = [
        Panel("Time to first token, p95", "ms", lambda cell: cell["ttft_ms"]["p95"]),
        Panel("Time per output token, p95", "ms", lambda cell: cell["tpot_ms"]["p95"]),
        Panel("Gap between chunks, p95", "ms", lambda cell: cell["gap_ms"]["p95"]),
    ]
    return _draw(results, panels)


def _draw(results: Figures, panels: Sequence[Panel], share_scale: bool = False) -> Figure:
    loads = results["loads"]
    sizes = [load["users"] or load["rate"] for load in loads]
    columns, rows = min(len(panels), _COLUMNS) or 1, -(-len(panels) // _COLUMNS) or 1
    figure = Figure(figsize=(max(3.5 * columns, 5), 0.4 + 2.9 * rows), layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes: Any = figure.add_subplot(rows, columns, number)
        for index, arm in enumerate(loads[0]["arms"], -1):
            cells = [load["arms"][arm] for load in loads]
            colour = "#555555" if arm == PLAIN else _COLOURS[index % len(_COLOURS)]
            style = "o--" if arm == PLAIN else _MARKERS[index % len(_MARKERS)] + "-"
            line = list(map(panel.value, cells))
            axes.plot(sizes, line, style, color=colour, label=arm, ms=5, clip_on=False)
            for size, cell in zip(sizes, cells, strict=True):
                if values := [each for each in panel.by_round(cell) if each is not None]:
                    axes.vlines(size, min(values), max(values), color=colour, alpha=0.3, linewidth=4)
        axes.set_xscale("log")
        axes.minorticks_off()
        axes.set_xticks(sizes, [f"{size:g}" for size in sizes])
        axes.set(xlabel="users" if loads[0]["users"] else "arrivals/s", ylabel=panel.unit)
        axes.set_title(panel.title, fontsize=11)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    for axes in figure.axes:
        top = max(0, *(each.dataLim.y1 for each in (figure.axes if share_scale else [axes])))
        axes.set_ylim(0, 1.08 * top or 1)
    if panels:
        entries = figure.axes[0].get_legend_handles_labels()
        figure.legend(*entries, loc="outside upper center", ncols=6, frameon=False)
    return figure
