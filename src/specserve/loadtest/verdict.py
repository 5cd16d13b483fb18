"""Whether one arm is safe to use, up to which load it pays, and the configuration that follows."""

from collections import Counter
from collections.abc import Sequence

from specserve.bench.report import PLAIN
from specserve_client.load.figures import Figures, show_counts

# Where fewer requests than this drafted, or met a target, a ratio says nothing about speculation.
_MIN_SHARE = 0.1
_FEW_REQUESTS = 20  # With fewer, a single miss moves goodput by more than the usual tolerance.


def judge(summary: Figures, arm: str, tolerance: float) -> Figures:
    loads = summary["loads"]
    verdict: Figures = {"arm": arm, "outcome": "none", "losses": [], "by_load": {}, "peaks": {}}
    if reason := _why_none(loads, arm):
        return verdict | {"pays_up_to": None, "configuration": {}, "text": [f"No verdict: {reason}."]}

    lines = []
    for load in loads:
        ours, plain = load["arms"][arm], load["arms"][PLAIN]
        lost = [
            label
            for label, each in ours["goodput"].items()
            if plain["goodput"][label]["met_share"] >= _MIN_SHARE and each["ratio"] < 1 - tolerance
        ]
        verdict["by_load"][load["label"]] = _state(ours, bool(lost), tolerance)
        for label in lost:
            ratio = ours["goodput"][label]["ratio"]
            verdict["losses"].append({"load": load["label"], "target": label, "ratio": ratio})
            lines.append(
                f"Fail: {arm} has {ratio:.2f}x the goodput of off at {load['label']}, with the {label} "
                f"target ({_met(ours, label)} requests met it, against {_met(plain, label)})."
            )
    verdict["outcome"] = "fail" if lines else "pass"
    if not lines:
        lines.append(f"Pass: wherever off meets a target, {arm} has at least {1 - tolerance:g}x its goodput.")
    for label in summary["targets"]:
        peaks = verdict["peaks"][label] = {
            name: max(cell["goodput"][label]["goodput_per_s"] for cell in _cells(loads, name))
            for name in (arm, PLAIN)
        }
        times = f" ({peaks[arm] / peaks[PLAIN]:.2f}x)" if peaks[PLAIN] else ""
        lines.append(
            f"Peak goodput with the {label} target: {peaks[arm]:.3f} requests/s, "
            f"against off's {peaks[PLAIN]:.3f}{times}."
        )
    fewest = min(cell["requests"] for cell in _cells(loads, arm, PLAIN))
    if fewest < _FEW_REQUESTS:
        lines.append(f"Some figures rest on few requests ({fewest}); a longer test gives steadier ones.")
    pays_up_to, configuration, advice = _advise(loads, arm, list(verdict["by_load"].values()))
    return verdict | {"pays_up_to": pays_up_to, "configuration": configuration, "text": [*lines, advice]}


def _state(cell: Figures, has_lost_goodput: bool, tolerance: float) -> str:
    if cell["drafted_share"] < _MIN_SHARE:
        return "no_drafts"
    gain = 1.0 if cell["gain"] is None else cell["gain"]
    if has_lost_goodput or gain < 1 - tolerance:
        return "loses"
    meets_more = any(
        each["met_share"] >= _MIN_SHARE and (each["ratio"] is None or each["ratio"] > 1 + tolerance)
        for each in cell["goodput"].values()
    )
    return "pays" if meets_more or gain > 1 + tolerance else "even"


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


def _advise(loads: Sequence[Figures], arm: str, states: Sequence[str]) -> tuple[str | None, Figures, str]:
    first_loss = states.index("loses") if "loses" in states else len(states)
    paying = [index for index in range(first_loss) if states[index] == "pays"]
    if not paying:
        if first_loss == len(states):
            return None, {}, "Speculation neither pays nor loses on this traffic."
        if later := [load["label"] for load, state in zip(loads, states, strict=True) if state == "pays"]:
            lost = loads[first_loss]["label"]
            return None, {}, f"It loses at {lost} but pays at {later[0]}, which may be noise: run for longer."
        return None, {"enabled": False}, "Speculation pays at none of these loads, so switch it off."
    last = loads[paying[-1]]
    size = last["users"] or max(1, round(last["arms"][arm]["mean_decoding"]))
    if last is loads[-1]:
        # The server's limit may be higher already, and these results give no reason to lower it.
        advice = f"Speculation still pays at {last['label']}. Try higher loads to find where it stops."
    else:
        beyond = {
            "loses": "it loses",
            "even": "it only breaks even",
            "no_drafts": "the server hardly drafts, so whether a higher limit would pay was not measured",
        }[states[paying[-1] + 1]]
        advice = f"Speculation pays up to {last['label']}. At {loads[paying[-1] + 1]['label']} {beyond}."
    return last["label"], {"disable_by_batch_size": size, "is_lower_bound": last is loads[-1]}, advice


def configuration_line(verdict: Figures) -> str:
    """The line goes in each entry of `speculative_config`. It is empty if nothing should change."""
    settings = verdict["configuration"]
    if "enabled" in settings:
        return "enabled: false"
    if not settings:
        return ""
    note = "  # or more" if settings["is_lower_bound"] else ""
    return f"disable_by_batch_size: {settings['disable_by_batch_size']}{note}"
