"""Reads the options of the locust file and `specserve loadtest`. All are text, as on locust's page."""

import math
import re
from argparse import ArgumentParser, Namespace, _ActionsContainer
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from specserve_client.load import BadSetting
from specserve_client.load.prompts import Prompt
from specserve_client.load.traffic import BATCH, BUILT_IN_MIX, Traffic
from specserve_client.messages import Options

_Value = TypeVar("_Value")
_TEMPERATURES = "0=3,0.7=1"


class Limit(NamedTuple):
    value: float
    is_relative: bool  # If so, `value` is a multiple of one user's plain decoding; otherwise it is in ms.

    @property
    def label(self) -> str:
        return f"{self.value:g}{'x' if self.is_relative else 'ms'}"


def add_flag(
    parser: _ActionsContainer, usage: str, purpose: str = "", default: Any = None, **more: Any
) -> None:
    """`usage` is a switch such as `--raw`, or a flag and its metavar. A FILE or DIR is read as a `Path`."""
    flag, _, metavar = usage.partition(" ")
    if default not in (None, "") and "default" not in purpose:
        purpose = f"{purpose} (default: {default})" if purpose else f"default: {default}"
    more |= {"metavar": metavar, "default": default} if metavar else {"action": "store_true"}
    if metavar in ("FILE", "DIR"):
        more["type"] = Path
    parser.add_argument(flag, help=purpose or None, **more)


def add_traffic_options(parser: ArgumentParser) -> None:
    add = partial(add_flag, parser)
    add("--mix TASK=W,...", f"weights of the prompts' tasks (default: {BUILT_IN_MIX}, or as in the file)", "")
    weights = f"temperatures and their weights (default: each prompt's own, or else {_TEMPERATURES})"
    add("--temperatures T=W,...", weights, "")
    add("--max-tokens N", "the longest answer", "96")
    add("--requests N", "fixed work: each user sends exactly this many requests", "")
    add("--traffic-seed SEED", "fixes the order of the prompts and the arrival times", "0")
    add("--timeout SECONDS", "an answer that takes longer is an error", "120")
    add("--raw", "send the text without the chat template")
    add("--no-prefix", "put no random number before each prompt")


def read_traffic(options: Namespace, prompts: list[Prompt], is_built_in: bool) -> Traffic:
    counts = Counter(prompt.task for prompt in prompts)
    mix = {task: float(count) for task, count in counts.items()}
    if options.mix or is_built_in:
        mix = _weights("--mix", options.mix or BUILT_IN_MIX)
    if unknown := set(mix) - {*counts, BATCH}:
        raise BadSetting(f"--mix: no prompt has the task {min(unknown)!r}; there are {', '.join(counts)}")
    temperatures: dict[float, float] = {}
    for text, weight in _weights("--temperatures", options.temperatures or _TEMPERATURES).items():
        temperature = number("--temperatures", text, may_be_zero=True)
        temperatures[temperature] = temperatures.get(temperature, 0) + weight
    max_tokens = whole("--max-tokens", options.max_tokens)
    check_raw(prompts, options.raw)
    switches = not options.raw, not options.no_prefix, bool(options.temperatures)
    return Traffic(prompts, mix, temperatures, max_tokens, *switches)


def check_raw(prompts: list[Prompt], is_raw: bool) -> None:
    chats = (each for each in prompts if not isinstance(each.content, str) or "tools" in each.options)
    if is_raw and (chat := next(chats, None)):
        raise BadSetting(f"--raw: prompt {chat.id} has history or tools, which need the chat template")


def read_inputs(flag: str, text: str) -> Options:
    """`text` is, for example, `speculation=draft_model,num_draft_tokens=5`."""
    inputs: Options = {}
    for item in _items(flag, text) if text else []:
        name, _, value = (part.strip() for part in item.partition("="))
        if name == "speculation" and value:
            inputs["speculation"] = value
        elif name == "workload" and value:
            inputs["workload"] = value
        elif name == "num_draft_tokens":
            inputs["num_draft_tokens"] = whole(f"{flag}: {name}", value)
        else:
            raise BadSetting(f"{flag}: takes speculation=, num_draft_tokens= and workload=, not {item!r}")
    return inputs


def limit(flag: str, text: str) -> Limit:
    if not (found := re.fullmatch(r"(.+?)\s*(ms|s|x)", text.strip())):
        raise BadSetting(f"{flag}: needs a number and a unit, as in 80ms or 2s, not {text!r}")
    return Limit(number(flag, found[1]) * (1e3 if found[2] == "s" else 1), found[2] == "x")


def listed(parse: Callable[..., _Value], flag: str, text: str | None, **more: bool) -> list[_Value]:
    return [] if text is None else [parse(flag, item, **more) for item in _items(flag, text)]


def _items(flag: str, text: str) -> list[str]:
    if not (found := [item.strip() for item in text.split(",") if item.strip()]):
        raise BadSetting(f"{flag}: is empty")
    return found


def number(flag: str, text: str, may_be_zero: bool = False) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (0 < value < math.inf or (may_be_zero and value == 0)):
        raise BadSetting(f"{flag}: should be a number {'from' if may_be_zero else 'above'} 0, not {text!r}")
    return value


def whole(flag: str, text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise BadSetting(f"{flag}: should be a whole number above 0, not {text!r}")
    return int(text)


def _weights(flag: str, text: str) -> dict[str, float]:
    weights: dict[str, float] = {}
    for item in _items(flag, text):
        name, has_weight, weight = (part.strip() for part in item.partition("="))
        if name in weights:
            raise BadSetting(f"{flag}: {name} is listed twice")
        weights[name] = number(flag, weight, may_be_zero=True) if has_weight else 1.0
    if not any(weights.values()):
        raise BadSetting(f"{flag}: every weight is 0")
    return {name: weight for name, weight in weights.items() if weight}
