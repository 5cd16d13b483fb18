"""Methods at other draft lengths and temperatures."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from rich.table import Table

from specserve.bench import report
from specserve.bench.report import PLAIN, Figures
from specserve.bench.run import Run
from specserve_client import Options
from specserve_client.load.figures import show


class Variant(NamedTuple):
    method: str
    num_draft_tokens: int | None  # None means the run's usual length.
    temperature: float | None  # None means each prompt's own.

    @property
    def inputs(self) -> Options:
        inputs: Options = {"speculation": self.method}
        if self.temperature is not None:
            inputs["temperature"] = self.temperature
        return {**inputs, "num_draft_tokens": self.num_draft_tokens} if self.num_draft_tokens else inputs


def variants(
    methods: Sequence[str], usual: float | None, lengths: Sequence[int], temperatures: Sequence[float]
) -> dict[str, Variant]:
    """One setting changes at a time, and each temperature has an `off` of its own."""
    found = {method: Variant(method, None, usual) for method in methods}
    for method, length in product(methods, lengths):
        if method != PLAIN:
            found[f"{method} at length {length}"] = Variant(method, length, usual)
    # Only a named method drafts beyond the server's present max_temperature.
    named = [method for method in methods if method != "auto"]
    for temperature, method in product(temperatures, named if len(named) > 1 else methods):
        if temperature != usual:
            found[f"{method} at temperature {temperature:g}"] = Variant(method, None, temperature)
    return found


def summarise(runs: Sequence[Run], variants: Mapping[str, Variant]) -> list[Figures]:
    rows = []
    for temperature in sorted({each.temperature for each in variants.values()}, key=lambda each: each or 0):
        names = {
            name: PLAIN if variant.method == PLAIN else name
            for name, variant in variants.items()
            if variant.temperature == temperature
        }
        group = [replace(run, method=names[run.method]) for run in runs if run.method in names]
        figures = report.by_method(group)
        changed = report.differences(group)
        for name in sorted(names, key=lambda name: (variants[name].method != PLAIN, variants[name].method)):
            own = names[name]
            differences = changed and [each for each in changed if each["method"] == own]
            row = {**variants[name]._asdict(), **figures[own], "differences": differences}
            rows.append(row | {"runs": [report.record(run) for run in group if run.method == own]})
    return rows


def table(rows: Sequence[Figures]) -> Table:
    shown = report.new_table(
        "method",
        "temperature",
        "draft length",
        "tokens/s",
        "speed-up (range)",
        "tokens per pass",
        "accepted",
        "gate",
    )
    for row in rows:
        length = "-" if row["method"] == PLAIN else str(row["num_draft_tokens"] or "its own")
        gate = ", ".join(row["gate_reasons"])
        shown.add_row(row["method"], show(row["temperature"], "{:g}"), length, *report.speed_cells(row), gate)
    return shown
