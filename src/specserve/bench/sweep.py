"""Methods at other draft lengths and temperatures, and the settings that follow from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from rich.table import Table

from specserve.bench import report
from specserve.bench.report import PLAIN, Figures
from specserve.bench.run import Run
from specserve_client import Options

_MARGIN = 1.03  # A smaller lead may be noise.


class Variant(NamedTuple):
    method: str
    num_draft_tokens: int | None  # None means the run's usual length.
    temperature: float

    @property
    def inputs(self) -> Options:
        inputs: Options = {"speculation": self.method, "temperature": self.temperature}
        return {**inputs, "num_draft_tokens": self.num_draft_tokens} if self.num_draft_tokens else inputs


def variants(
    methods: Sequence[str], usual: float, lengths: Sequence[int], temperatures: Sequence[float]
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


def summarise(runs: Sequence[Run], variants: Mapping[str, Variant], is_seeded: bool) -> list[Figures]:
    rows = []
    for temperature in sorted({variant.temperature for variant in variants.values()}):
        names = {
            name: PLAIN if variant.method == PLAIN else name
            for name, variant in variants.items()
            if variant.temperature == temperature
        }
        group = [replace(run, method=names[run.method]) for run in runs if run.method in names]
        figures = report.by_method(group)
        changed = report.differences(group) if is_seeded or not temperature else None
        for name in sorted(names, key=lambda name: (variants[name].method != PLAIN, variants[name].method)):
            own = names[name]
            differences = changed and [each for each in changed if each["method"] == own]
            row = {**variants[name]._asdict(), **figures[own], "differences": differences}
            rows.append(row | {"runs": [report.record(run) for run in group if run.method == own]})
    return rows


def recommend(rows: Sequence[Figures], usual: float) -> Figures:
    at_usual = [row for row in rows if row["temperature"] == usual]
    paying = [row for row in at_usual if _gain(row) >= _MARGIN]
    if not paying:
        if any(map(_gain, at_usual)):
            return _advice(PLAIN, "Recommended for these prompts: off, since no method was clearly faster.")
        return _advice(None, "No recommendation: nothing was drafted.")
    # `auto` and the server's own length need no setting, so they win a near tie.
    fastest = max(map(_gain, paying))
    best = max(
        (row for row in paying if _gain(row) * _MARGIN >= fastest),
        key=lambda row: (row["num_draft_tokens"] is None, row["method"] == "auto", _gain(row)),
    )
    curves: dict[str, list[Figures]] = {}
    for row in rows:
        if row["method"] != PLAIN and row["num_draft_tokens"] is None:
            curves.setdefault(row["method"], []).append(row)
    limits = {method: _max_temperature(curve) for method, curve in curves.items() if len(curve) > 1}
    length = best["num_draft_tokens"]
    setting = f" with num_speculative_tokens: {length}" if length else ""
    lines = [f"Recommended for these prompts: {best['method']}{setting} ({_gain(best):.2f}x)."]
    for method, limit in limits.items():
        if limit is None:
            lines.append(f"{method} did not pay at temperature {curves[method][0]['temperature']:g}.")
        else:
            note = " (it paid at all that were tried)" if limit > curves[method][-1]["temperature"] else ""
            lines.append(f"{method}: max_temperature: {limit:g}{note}")
    if not limits:
        lines.append("To get max_temperature too, add --temperatures 0.5,1,1.5.")
    return _advice(best["method"], "\n".join(lines), length, limits)


def _advice(
    method: str | None, text: str, length: int | None = None, limits: Figures | None = None
) -> Figures:
    return {"method": method, "num_speculative_tokens": length, "max_temperature": limits or {}, "text": text}


def table(rows: Sequence[Figures]) -> Table:
    shown = report.new_table(
        "method", "temperature", "draft length", "tokens/s", "speed-up", "tokens per pass", "accepted", "gate"
    )
    for row in rows:
        length = "-" if row["method"] == PLAIN else str(row["num_draft_tokens"] or "its own")
        gate = ", ".join(row["gate_reasons"])
        shown.add_row(row["method"], f"{row['temperature']:g}", length, *report.speed_cells(row), gate)
    return shown


def _gain(row: Figures) -> float:
    """The gain is 0 without drafts, where a speed-up is only noise."""
    return 0.0 if row["acceptance_rate"] is None else row["speedup"] or 0.0


def _max_temperature(curve: Sequence[Figures]) -> float | None:
    """Drafting should stop where the speed-up first falls through 1. None means that it starts no higher."""
    paid = None
    for row in curve:
        if _gain(row) <= 1:
            if paid is not None and _gain(row):
                share = (_gain(paid) - 1) / (_gain(paid) - _gain(row))
                crossing = paid["temperature"] + share * (row["temperature"] - paid["temperature"])
                return max(math.floor(round(100 * crossing, 6)) / 100, _just_above(paid))
            break
        paid = row
    return None if paid is None else _just_above(paid)


def _just_above(row: Figures) -> float:
    return round(float(row["temperature"]) + 0.01, 6)
