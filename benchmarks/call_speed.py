"""Decode speed of tool calls, on the cases of tool_calls.py. Needs a running server.

    .venv/bin/python benchmarks/call_speed.py DATA [http://127.0.0.1:8080 ...] [--cases 10]

Each URL is a running llama-server with the same weights. It gets the same token ids, and times itself.
"""

import argparse
import json
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast
from urllib.request import Request, urlopen

import numpy as np
from tool_calls import Case, read_cases

from specserve.bench.timing import timed
from specserve_client import Client, Options
from specserve_client.load.traffic import NEUTRAL
from specserve_client.messages import Prompt

MAX_TOKENS = 256
Decoded = tuple[int, float]  # the tokens after the first, and their seconds


def options_of(case: Case) -> Options:
    tools = [{"type": "function", "function": case.function}]
    usual: Options = {**NEUTRAL, "temperature": 0, "max_tokens": MAX_TOKENS, "reasoning_effort": "none"}
    return {**usual, "tools": tools}


def ours(client: Client, answers: dict[str, object], method: str, scope: str, case: Case) -> Decoded:
    """Without a `scope`, a request has one of its own, so no earlier call helps with it."""
    options: Options = {**options_of(case), "speculation": method, "cache_salt": scope or uuid.uuid4().hex}
    timing = timed(partial(client.stream, cast(Prompt, case.messages), **options))
    assert answers.setdefault(case.id, timing.answer.token_ids) == timing.answer.token_ids
    return timing.decode_tokens, timing.decode_seconds


def llama(client: Client, url: str, case: Case) -> Decoded:
    ids = client.tokenize(cast(Prompt, case.messages), **options_of(case)).ids
    body = {"prompt": ids, "n_predict": MAX_TOKENS, "temperature": 0, "top_k": 1, "cache_prompt": False}
    with urlopen(Request(f"{url}/completion", json.dumps(body).encode())) as response:
        timings = json.load(response)["timings"]
    return timings["predicted_n"] - 1, timings["predicted_ms"] / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("urls", nargs="*")
    parser.add_argument("--cases", type=int, default=10, help="how many, evenly spread over the data")
    options = parser.parse_args()
    every, answers = read_cases(options.data), dict[str, object]()
    with Client() as client:
        arms: dict[str, Callable[[Case], Decoded]] = {}
        arms |= {method: partial(ours, client, answers, method, "") for method in ("off", "auto")}
        arms["auto, after other tools' calls"] = partial(ours, client, answers, "auto", uuid.uuid4().hex)
        arms |= {url: partial(llama, client, url) for url in options.urls}
        totals, order = {name: np.zeros(2) for name in arms}, list(arms)
        for number in range(options.cases):
            for name in order:
                totals[name] += arms[name](every[number * len(every) // options.cases])
            order.append(order.pop(0))
    speeds = {name: tokens / seconds for name, (tokens, seconds) in totals.items()}
    for name, speed in speeds.items():
        print(f"{name}: {totals[name][0]:.0f} tokens, {speed:.1f}/s; auto is {speeds['auto'] / speed:.2f}x")


if __name__ == "__main__":
    main()
