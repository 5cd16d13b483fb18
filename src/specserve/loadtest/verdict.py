"""Whether one arm is safe to use, up to which load it pays, and the configuration that follows."""

import json
from collections import Counter
from collections.abc import Sequence

from specserve.bench.advice import Drafters
from specserve.bench.report import PLAIN
from specserve.loadtest.report import gain, goodput_ratio
from specserve_client.load.figures import Figures, show_counts

# Where fewer requests than this drafted, or met a target, a ratio says nothing about speculation.
_MIN_SHARE = 0.1
_FEW_REQUESTS = 20  # With fewer, a single miss moves goodput by more than the usual tolerance.


def judge(summary: Figures, arm: str, tolerance: float, drafters: Drafters) -> Figures:
    loads = summary["loads"]
    verdict: Figures = {"arm": arm, "outcome": "none", "losses": [], "by_load": {}, "peaks": {}}
    if reason := _why_none(loads, arm):
        return verdict | {"pays_up_to": None, "configuration": {}, "text": [f"No verdict: {reason}."]}

    failures, doubts = [], []
    for load in loads:
        ours, plain = load["arms"][arm], load["arms"][PLAIN]
        judged = [label for label, each in plain["goodput"].items() if each["met_share"] >= _MIN_SHARE]
        verdict["by_load"][load["label"]] = _state(ours, judged, tolerance)
        for label in judged:
            found = goodput_ratio(ours, label)
            if found.value is None or found.value >= 1 - tolerance:
                continue
            fact = (
                f"{arm} has {found} the goodput of off at {load['label']}, with the {label} "
                f"target ({_met(ours, label)} requests met it, against {_met(plain, label)})"
            )
            if found.range and not found.is_loss(tolerance):
                doubts.append(f"No verdict: {fact}, which may be noise. Raise --repeat.")
            else:
                failures.append(f"Fail: {fact}.")
                verdict["losses"].append({"load": load["label"], "target": label, "ratio": found.value})
    verdict["outcome"] = "fail" if failures else "none" if doubts else "pass"
    passed = f"Pass: wherever off meets a target, {arm} has at least {1 - tolerance:g}x its goodput."
    lines = failures or doubts or [passed]
    for label in summary["targets"]:
        peaks = verdict["peaks"][label] = {
            name: max(cell["goodput"][label]["goodput_per_s"] for cell in _cells(loads, name))
            for name in (arm, PLAIN)
        }
        lines.append(
            f"Peak goodput with the {label} target: {peaks[arm]:.3f} requests/s, "
            f"against off's {peaks[PLAIN]:.3f}."
        )
    fewest = min(cell["requests"] for cell in _cells(loads, arm, PLAIN))
    if fewest < _FEW_REQUESTS:
        lines.append(f"Some figures rest on few requests ({fewest}); a longer test gives steadier ones.")
    pays_up_to, configuration, advice = _advise(loads, arm, list(verdict["by_load"].values()), drafters)
    return verdict | {"pays_up_to": pays_up_to, "configuration": configuration, "text": [*lines, advice]}


def _state(cell: Figures, targets: Sequence[str], tolerance: float) -> str:
    """A load is "even" whenever its differences lie within their ranges, however large they are."""
    if cell["drafted_share"] < _MIN_SHARE:
        return "no_drafts"
    ratios = [gain(cell), *(goodput_ratio(cell, label) for label in targets)]
    if any(each.is_loss(tolerance) for each in ratios):
        return "loses"
    return "pays" if any(each.is_gain(tolerance) for each in ratios) else "even"


def _met(cell: Figures, label: str) -> str:
    figures = cell["goodput"][label]
    return f"{round(figures['met_share'] * figures['judged'])} of {figures['judged']}"


def _cells(loads: Sequence[Figures], *arms: str) -> list[Figures]:
    return [load["arms"][arm] for load in loads for arm in arms]


def _why_none(loads: Sequence[Figures], arm: str) -> str:
    cells = _cells(loads, arm)
    for name in (PLAIN, arm):
        errors = sum((Counter(cell["errors"]) for cell in _cells(loads, name)), Counter[str]())
        # A full queue is only a miss. A server that is away, or fails off, spoils the comparison.
        kinds = ("Unavailable", "ServerError") if name == PLAIN else "Unavailable"
        if lost := [error for error in errors if error.startswith(kinds) and "queue" not in error]:
            return f"the server was out of order for part of the test. {lost[0]}"
        if errors.total() == sum(cell["requests"] for cell in _cells(loads, name)):
            return f"every request of {name} failed: {show_counts(errors)}"
    if all(cell["drafted_share"] < _MIN_SHARE for cell in cells):
        reasons = sum((Counter(cell["not_drafted"]) for cell in cells), Counter[str]())
        amount = "hardly any" if any(cell["drafted_share"] for cell in cells) else "no"
        return f"{amount} request of {arm} drafted, because of {show_counts(reasons)}"
    shares = [each["met_share"] for cell in _cells(loads, PLAIN, arm) for each in cell["goodput"].values()]
    if not shares:
        return "one user's plain decoding gave no time to take a multiple of"
    if max(shares) < _MIN_SHARE:
        return "hardly any request met the latency targets, with speculation or without"
    return ""


def _advise(
    loads: Sequence[Figures], arm: str, states: Sequence[str], drafters: Drafters
) -> tuple[str | None, Figures, str]:
    """Only a loss is a reason to lower the server's limit, and no load above that limit was drafted for."""
    lost = states.index("loses") if "loses" in states else len(states)
    last = max((index for index in range(lost) if states[index] == "pays"), default=-1)
    label = loads[last]["label"] if last >= 0 else None
    text = f"Speculation pays up to {label}. " if label else ""
    if lost == len(loads):
        if len(loads[0]["arms"][arm]["gain_by_round"]) < 2:
            return None, {}, "No advice: a single round gives no range. Raise --repeat."
        if last == lost - 1:
            return label, {}, f"Speculation still pays at {label}. Try higher loads to find where it stops."
        beyond = (
            "the server hardly drafts" if states[last + 1] == "no_drafts" else "it neither pays nor loses"
        )
        return (
            label,
            {},
            f"{text}At {loads[last + 1]['label']} {beyond}. There is no reason to change anything.",
        )
    text += f"At {loads[lost]['label']} it loses"
    if "pays" in states[lost:]:
        return label, {}, f"{text}, but it pays at a higher load, which may be noise: run for longer."
    sizes = [load["users"] or max(1, round(load["arms"][arm]["mean_decoding"])) for load in loads]
    if not (limit := sizes[lost - 1] if lost else sizes[0] - 1):
        return label, {"enabled": False}, f"{text}, and it pays at none of these loads, so switch it off."
    if drafters and all(entry["disable_by_batch_size"] <= limit for entry in drafters.values()):
        return label, {}, f"{text}, although disable_by_batch_size is below that already."
    return label, {"disable_by_batch_size": limit}, f"{text}."


def configuration_line(verdict: Figures) -> str:
    """The line goes in each entry of `speculative_config`. It is empty if nothing should change."""
    return "".join(f"{key}: {json.dumps(value)}" for key, value in verdict["configuration"].items())
