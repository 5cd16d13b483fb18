"""The changes to the drafters that follow from a sweep. Each rests on a difference beyond its range."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from specserve.bench.ranges import Ratio, compare
from specserve.bench.report import PLAIN, Figures, speedup
from specserve.core.methods import HEADS, METHODS, parse_drafter

Drafters = Mapping[str, Figures]  # `ServerInfo.drafters`, or changes to it


def is_valid(drafters: Drafters, method: str, changes: Figures) -> bool:
    with suppress(ValueError, KeyError):
        model = {"model": "any"} if METHODS[method].needs_model else {}
        return bool(parse_drafter({"method": method, **model, **drafters.get(method, {}), **changes}))
    return False


def recommend(
    rows: Sequence[Figures], usual: float | None, drafters: Drafters, hottest: float, is_length_forced: bool
) -> Figures:
    """`rows` are from `sweep.summarise`, and `hottest` is the highest temperature outside its sweep.

    The first three keys say the same as `configuration`.
    """
    drafting = [row for row in rows if row["temperature"] == usual and row["acceptance_rate"] is not None]
    # A request that names a method passes the temperature gate, which the users' requests would not.
    gated = [name for name, entry in drafters.items() if hottest >= entry.get("max_temperature", math.inf)]
    drafting = [row for row in drafting if row["method"] not in gated]
    best, line = _choose([row for row in drafting if _can_be_set(row, drafters)])
    changes: dict[str, Figures] = {name: {} for name in drafters}
    method, length = (best["method"], best["num_draft_tokens"]) if best else (None, None)
    if drafting and all(speedup(row).is_loss() for row in drafting):
        method, line = (
            PLAIN,
            "Recommended for these prompts: off, since every method that drafted was slower.",
        )
        losers = {row["method"] for row in drafting}
        changes |= {name: {"enabled": False} for name in drafters if losers & {name, "auto"}}
    elif best:
        for name in drafters.keys() & (drafters if method == "auto" else {method}):
            changes[name] |= {"num_speculative_tokens": length} if length else {}
        whole = next(
            (row for row in drafting if row["method"] == "auto" and not row["num_draft_tokens"]), None
        )
        if whole and method != "auto" and _over(best, whole).is_gain():
            changes |= {name: {"enabled": False} for name in drafters if name != method}
    lines, limits = [line], {}
    if is_length_forced:
        lines, changes = [line, "That is at a forced length, so it is no reason to change the server."], {}
    if gated:
        lines.append(
            f"At temperature {hottest:g}, only a request that names the method gets drafts from "
            f"{', '.join(gated)}. `specserve tune` tries other limits for such traffic."
        )
    for name, limit, reason in _temperature_limits(rows, drafters):
        lines.append(reason)
        if limit and name in changes and "enabled" not in changes[name]:
            limits[name] = changes[name]["max_temperature"] = limit
    if configuration := {name: own for name, own in changes.items() if own}:
        lines.append("In speculative_config, set")
        for name, own in configuration.items():
            lines += [f"  - method: {name}", *(f"    {key}: {json.dumps(own[key])}" for key in own)]
    return {
        "method": method,
        "num_speculative_tokens": length,
        "max_temperature": limits,
        "configuration": configuration,
        "text": "\n".join(lines),
    }


def _choose(rows: Sequence[Figures]) -> tuple[Figures | None, str]:
    """`auto` and the server's own length need no change, so they stay unless another is clearly faster."""
    if not rows:
        return None, "No recommendation: nothing was drafted under the server's settings."
    if not (paying := [row for row in rows if speedup(row).is_gain()]):
        return None, "No recommendation: no method was clearly faster than off. --repeat narrows the ranges."
    ranked = sorted(
        rows,
        key=lambda row: (
            bool(row["num_draft_tokens"]),
            row not in paying,
            row["method"] != "auto",
            -row["speedup"],
        ),
    )
    best = next(row for row in ranked if not any(_over(other, row).is_gain() for other in paying))
    length = f" at a length of {best['num_draft_tokens']}" if best["num_draft_tokens"] else ""
    return best, f"Recommended for these prompts: {best['method']}{length}, at {speedup(best)}."


def _over(row: Figures, other: Figures) -> Ratio:
    return compare(
        *([(run["decode_tokens"], run["decode_s"]) for run in each["runs"]] for each in (row, other))
    )


def _can_be_set(row: Figures, drafters: Drafters) -> bool:
    """A request may ask for more levels than heads have, but a server with that length would not start."""
    if not (length := row["num_draft_tokens"]):
        return row["speedup"] is not None
    names = list(drafters) if row["method"] == "auto" else [row["method"]]
    was_reached = any(run["draft_tokens"] > (length - 1) * (run["target_passes"] - 1) for run in row["runs"])
    if set(names) & set(HEADS) and (len(names) > 1 or not was_reached):
        return False
    changes = {"num_speculative_tokens": length}
    return row["speedup"] is not None and all(is_valid(drafters, name, changes) for name in names)


def _temperature_limits(
    rows: Sequence[Figures], drafters: Drafters
) -> Iterator[tuple[str, float | None, str]]:
    """A limit falls only below a clear loss, and rises only above a clear gain."""
    for name, entry in drafters.items():
        own = [row for row in rows if row["method"] == name and not row["num_draft_tokens"]]
        curve = [row for row in own if row["temperature"] is not None]
        if not any(row["temperature"] for row in curve) or not is_valid(
            drafters, name, {"max_temperature": 1}
        ):
            continue
        curve, now = [row for row in curve if row["acceptance_rate"] is not None], entry["max_temperature"]
        loss = next((row["temperature"] for row in curve if speedup(row).is_loss()), math.inf)
        gain = max((row["temperature"] for row in curve if speedup(row).is_gain()), default=-1)
        if gain < loss < now and loss:
            yield name, loss, f"{name} loses at temperature {loss:g}."
        elif now <= gain < loss:
            yield name, round(gain + 0.01, 6), f"{name} still pays at temperature {gain:g}."
        else:
            yield name, None, f"{name}: these temperatures give no reason to change max_temperature."
