"""Which setting to keep, and the sentence that says so. Only a difference beyond its range counts."""

from collections.abc import Mapping, Sequence

from specserve.bench.ranges import compare
from specserve.bench.report import PLAIN, Figures, whole_request
from specserve.bench.run import Run
from specserve.loadtest.report import gain
from specserve.tune.settings import PRESENT, Setting, changed, last_to_stop
from specserve.tune.trials import over

Runs = Mapping[str, Sequence[Run]]  # by setting

_WORDS = {2: "two", 4: "four", 8: "eight"}
_LEVEL = 0.1  # A load is called level if its whole range is about so near to 1.


def choose(runs: Runs) -> str:
    """A setting that pays comes before plain decoding, and that before one which may not pay."""
    present = PRESENT if PRESENT in runs else PLAIN
    if not (better := [name for name in runs if _beats(runs, name, present)]):
        return present
    better.sort(key=lambda name: (not _beats(runs, name, PLAIN), name != PLAIN))
    return next(
        (name for name in better if not any(_beats(runs, other, name) for other in better)), better[0]
    )


def _beats(runs: Runs, name: str, other: str) -> bool:
    """Faster decoding counts only if the requests as a whole, prompts included, are not clearly slower."""
    has_drafts = any(run.timing.answer.total_draft_tokens for run in (*runs[name], *runs[other]))
    whole = compare(map(whole_request, runs[name]), map(whole_request, runs[other]))
    return has_drafts and over(runs, name, other).is_gain() and not whole.is_loss()


def gated(setting: Setting, loads: Sequence[Figures]) -> Setting:
    """The load gate comes down below a load that loses, and goes up to one that pays."""
    found = dict(setting)
    for load in (each for each in loads if each["arms"]["auto"]["drafted_share"]):
        users, ratio = load["users"], gain(load["arms"]["auto"])
        is_open = {method: users <= each.disable_by_batch_size for method, each in setting.items()}
        if ratio.is_loss():
            lost = {method: each for method, each in setting.items() if is_open[method]}
            return {**found, **changed(lost, disable_by_batch_size=users // 2)}
        if ratio.is_gain():
            shut = {method: each for method, each in last_to_stop(setting).items() if not is_open[method]}
            found |= changed(shut, disable_by_batch_size=users)
    return found


def headline(runs: Runs, chosen: str, loads: Sequence[Figures], is_changed: bool) -> str:
    if not _beats(runs, chosen, PLAIN):
        if not is_changed:
            return "Change nothing: no setting was clearly faster than the present one on this traffic"
        if chosen == PLAIN:
            return f"Turn it off: it gives {over(runs, PRESENT, PLAIN).value:.2f}x for one user"
        return "Change it: the present settings lose time, and these are level with plain decoding"
    speedup = over(runs, chosen, PLAIN).value or 0
    verb = "Keep it on" if PRESENT in runs and _beats(runs, PRESENT, PLAIN) else "Turn it on"
    verb += ", with new settings" * (verb == "Keep it on" and is_changed)
    return f"{verb}: {speedup:.{1 + (speedup < 1.2)}f}x for one user{_under_load(loads)}"


def _under_load(loads: Sequence[Figures]) -> str:
    said = ""
    for load in loads:
        users, ratio = _WORDS.get(load["users"], load["users"]), gain(load["arms"]["auto"])
        if ratio.is_loss():
            return f", slower from {users}"
        if not ratio.is_gain():
            is_level = ratio.range and all(abs(end - 1) < _LEVEL for end in ratio.range)
            return f", level from {users}" if is_level else f"{said}, no clear gain for {users}"
        said = f", and still {ratio.value:.2f}x for {users}"
    return said
