"""Methods at other draft lengths and temperatures, and the settings that follow from them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rich.table import Table

from specserve.bench import report
from specserve.bench.report import PLAIN, Figures
from specserve.bench.run import Run
from specserve_client import Options

_MARGIN = 1.03  # a smaller lead may be noise


class Variant(NamedTuple):
    method: str
    num_draft_tokens: int | None  # None is the run's usual length
    temperature: float

    @property
    def inputs(self) -> Options:
        inputs: Options = {"speculation": self.method, "temperature": self.temperature}
        return {**inputs, "num_draft_tokens": self.num_draft_tokens} if self.num_draft_tokens else inputs


def variants(
    methods: Sequence[str], usual: float, lengths: Sequence[int], temperatures: Sequence[float]
) -> dict[str, Variant]:
    """By name. One setting changes at a time, and each temperature has an `off` of its own."""
    found = {method: Variant(method, None, usual) for method in methods}
    for method in methods:
        for length in lengths if method != PLAIN else []:
            found[f"{method} at length {length}"] = Variant(method, length, usual)
    # Only a named method drafts beyond the server's present max_temperature.
    named = [method for method in methods if method != "auto"]
    for temperature in temperatures:
        for method in (named if len(named) > 1 else methods) if temperature != usual else []:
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
            rows.append(
                {
                    **variants[name]._asdict(),
                    **figures[own],
                    "differences": changed and [each for each in changed if each["method"] == own],
                    "runs": [report.record(run) for run in group if run.method == own],
                }
            )
    return rows


def recommend(rows: Sequence[Figures], usual: float) -> Figures:
    at_usual = [row for row in rows if row["temperature"] == usual]
    paying = [row for row in at_usual if _gain(row) >= _MARGIN]
    if not paying:
        has_drafted = any(_gain(row) for row in at_usual)
        return {
            "method": PLAIN if has_drafted else None,
            "num_speculative_tokens": None,
            "max_temperature": {},
            "text": "Recommended for these prompts: off, since no method was clearly faster."
            if has_drafted
            else "No recommendation: nothing was drafted.",
        }
    # What needs no setting wins a near tie: `auto`, and the server's own length.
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
    lines = [
        f"Recommended for these prompts: {best['method']}"
        + (f" with num_speculative_tokens: {length}" if length else "")
        + f" ({_gain(best):.2f}x)."
    ]
    for method, limit in limits.items():
        if limit is None:
            lines.append(f"{method} did not pay at temperature {curves[method][0]['temperature']:g}.")
        else:
            is_open = limit > curves[method][-1]["temperature"]
            lines.append(
                f"{method}: max_temperature: {limit:g}" + " (it paid at all that were tried)" * is_open
            )
    if not limits:
        lines.append("To get max_temperature too, add --temperatures 0.5,1,1.5.")
    return {
        "method": best["method"],
        "num_speculative_tokens": length,
        "max_temperature": limits,
        "text": "\n".join(lines),
    }


def table(rows: Sequence[Figures]) -> Table:
    shown = report.new_table(
        "method", "temperature", "draft length", "tokens/s", "speed-up", "tokens per pass", "accepted", "gate"
    )
    for row in rows:
        shown.add_row(
            row["method"],
            f"{row['temperature']:g}",
            "-" if row["method"] == PLAIN else str(row["num_draft_tokens"] or "its own"),
            *report.speed_cells(row),
            ", ".join(row["gate_reasons"]),
        )
    return shown


def _gain(row: Figures) -> float:
    """0 without drafts, where a speed-up is only noise."""
    return 0.0 if row["acceptance_rate"] is None else row["speedup"] or 0.0


def _max_temperature(curve: Sequence[Figures]) -> float | None:
    """Where the speed-up first falls through 1, since drafting is allowed only below. None if never above."""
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
