"""Starts a server, sends it mixed traffic, and checks every token, every stream's end and its memory.

    .venv/bin/python scripts/soak.py [--requests N] [flags of `specserve serve`, but for the ports]

The first tenth of the traffic runs alone, and sets the peak of memory to compare with. The requests of
harm.py run beside the rest, round after round. It then measures a prompt of 8,000 tokens beside a stream, and
a burst of ten times the slots.
"""

import argparse
import json
import random
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from http.client import HTTPConnection
from itertools import chain, islice, pairwise, product, takewhile
from multiprocessing import get_context
from typing import Any

import harm
import psutil

from specserve.bench.servers import serving
from specserve.engine.runtime import IDLE_SECONDS
from specserve_client import Client, ClientError, InvalidRequest, Response, Unavailable

USERS, SLOTS, QUEUE, HUNG_SECONDS = 6, 8, 32, 300
PROMPTS = "Once upon a time", "red green blue red green blue red", "def add(a, b):", " 🦜鬱 🦜鬱", "1, 2, 3,"
OPTIONS: list[dict[str, Any]] = [
    {},
    {"max_tokens": 24},
    {"temperature": 0.8, "seed": 1, "top_p": 0.9},
    {"temperature": 1.2, "seed": 2, "min_p": 0.1, "top_k": 20},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 3},
    {"stop_words": [" green", ","], "bad_words": ["there"]},
    {"regex": "[a-z ]{3,12}[0-9]"},
    {"json_schema": {"type": "array", "items": {"type": "integer"}}},
    {"logit_bias": {28: -100, 260: 2}, "top_log_probs": 2},
    {"prediction": ", there was a little girl", "workload": "batch"},
]
BAD: list[dict[str, Any]] = [
    {"temperature": -1},
    {"max_tokens": 0},
    {"speculation": "none such"},
    {"regex": "(a", "json_schema": None},
    {"logit_bias": {10**7: 1}},
    {"stop_words": ["x" * 5000]},
]


Jobs = dict[str, tuple[Callable[[], Any], float]]  # Each is followed by its pause.


class Soak:
    def __init__(self) -> None:
        self._clients = [Client(url, timeout=HUNG_SECONDS) for url in (harm.GRPC, f"http://{harm.HTTP}")]
        self._client, info = self._clients[0], self._clients[0].info()
        self.model, self._methods = info.model, ["auto", "auto", "off", *info.methods]
        self._cases = [(prompt, {"max_tokens": 6} | options) for prompt, options in product(PROMPTS, OPTIONS)]
        self._expected = [_text(self._client.generate(p, speculation="off", **own)) for p, own in self._cases]
        self.outcomes = Counter[str]()

    def traffic(self, numbers: range, beside: Jobs, results: dict[str, list[Any]]) -> None:
        """The jobs run over and over meanwhile, and what they return is added to `results`."""

        def repeat(name: str) -> None:
            job, pause = beside[name]
            results[name].append(job())
            while not stop.wait(pause):
                results[name].append(job())

        stop = threading.Event()
        with ThreadPoolExecutor(USERS) as users, ThreadPoolExecutor(len(beside)) as pool:
            running = pool.map(repeat, beside)
            try:
                self.outcomes.update(users.map(self._send, numbers))
            finally:
                stop.set()
        list(running)

    def longest_gap(self) -> float:
        """Between two responses of one healthy stream."""
        with suppress(Unavailable):
            return max(_gaps(self._clients[1].stream(PROMPTS[0], max_tokens=200, end_id=-1)))
        return 0

    def long_prompt(self) -> dict[str, float]:
        with (
            self._client.stream(PROMPTS[0], max_tokens=8000, end_id=-1) as other,
            ThreadPoolExecutor() as pool,
        ):
            first = next(other)
            long = pool.submit(self._client.generate, " red green blue white" * 2000, max_tokens=1)
            gaps = _gaps(chain([first], takewhile(lambda _: not long.done(), other)))
        return {
            "tokens": long.result().num_input_tokens,
            "first_token_s": sum(gaps),
            "longest_gap_s": max(gaps),
        }

    def burst(self) -> Counter[str]:
        ask = partial(self._client.generate, PROMPTS[0], max_tokens=64, end_id=-1)
        expected = _text(ask(speculation="off"))

        def send(_: int) -> str:
            with suppress(Unavailable):
                return "served" if _text(ask()) == expected else "wrong"
            return "refused"

        with ThreadPoolExecutor(10 * SLOTS) as pool:
            return Counter(pool.map(send, range(10 * SLOTS)))

    def _send(self, number: int) -> str:
        while True:
            try:
                return self._try(number, random.Random(number))
            except ClientError as error:  # A stream that hangs ends as a RequestTimeout.
                if not str(error).startswith("the queue is full"):
                    return repr(error)
            time.sleep(0.2)

    def _try(self, number: int, rng: random.Random) -> str:
        client, index = rng.choice(self._clients), rng.randrange(len(self._cases))
        (prompt, options), method = self._cases[index], rng.choice(self._methods)
        if number % 20 == 0:
            with suppress(InvalidRequest):
                client.generate(prompt, **options | {"speculation": method} | rng.choice(BAD))
                return "wrong"
            return "refused"
        if number % 20 == 10:
            with client.stream(prompt, max_tokens=4000, end_id=-1, speculation=method) as stream:
                list(islice(stream, rng.randrange(3)))
            return "abandoned"
        if _text(answer := client.generate(prompt, speculation=method, **options)) != self._expected[index]:
            return "wrong"
        return "right, with drafts" if answer.total_draft_tokens else "right"


def _text(answer: Response) -> tuple[object, ...]:
    return answer.token_ids, answer.text, answer.finish_reason, answer.top_log_probs


def _gaps(responses: Iterable[Response]) -> list[float]:
    return [after - before for before, after in pairwise(time.monotonic() for _ in responses)]


def health_seconds() -> float:
    started = time.monotonic()
    for address, path in ((harm.OPENAI, "/health"), (harm.HTTP, "/v2/health/ready")):
        with closing(HTTPConnection(address)) as connection:
            connection.request("GET", path)
            assert connection.getresponse().status == 200
    return time.monotonic() - started


def memory_mib(server: psutil.Process, delay: float = 0) -> Counter[str]:
    """Of all processes. The system may drop idle pages of files, which would hide a leak in the whole."""
    time.sleep(delay)
    total = Counter[str]()
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.Error):  # A guide's worker may have ended.
            size = process.memory_full_info()
            total.update(whole=size.rss >> 20, anonymous=size.rss - size.shared >> 20, once=size.pss >> 20)
    return total


def measure(soak: Soak, server: psutil.Process, requests: int) -> bool:
    """Prints the figures. Returns whether all was well."""
    tenth, calm, harmed = requests // 10, defaultdict[str, list[Any]](list), defaultdict[str, list[Any]](list)
    jobs: Jobs = {"gap": (soak.longest_gap, 0.05), "health": (health_seconds, 0.1)}
    jobs["memory"] = lambda: memory_mib(server)["once"], 0.2
    idle_mib = partial(memory_mib, server, IDLE_SECONDS + 1)  # The KV cache is given back by then.
    soak.traffic(range(tenth), jobs, calm)
    # The harm has a process of its own, or its work would delay the clocks here.
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
        jobs["harm"] = lambda: apart.submit(harm.inflict_all, soak.model).result(), 30
        soak.traffic(range(tenth, 2 * tenth), jobs, harmed)
        before = idle_mib()  # Pools have grown to their size by now, so more would be a leak.
        soak.traffic(range(2 * tenth, requests), jobs, harmed)
    after, results = idle_mib(), list(chain(*harmed["harm"]))
    seconds, slowest = max((each.slowest_seconds, each.name) for each in results if each.is_too_large)
    limited = {
        "longest_gap_s": (max(harmed["gap"]), 1),
        "slowest_health_s": (max(harmed["health"]), 1),
        f"slowest_refusal_s ({slowest})": (seconds, 1),
        "peak_mib_added": (max(harmed["memory"]) - max(calm["memory"]), 500),
        "idle_growth": (max(after[kind] / before[kind] - 1 for kind in ("whole", "anonymous")), 0.05),
    }
    wrong = {each.name: each.outcomes for each in results if not each.is_right}
    harms = {"requests": sum(each.outcomes.total() for each in results), "wrong": wrong}
    print(json.dumps({"outcomes": soak.outcomes, "harm": harms, "figure and limit": limited}), flush=True)
    print(json.dumps({"burst": (burst := soak.burst()), "long_prompt": soak.long_prompt()}))
    is_right = {*soak.outcomes, *burst} <= {"right", "right, with drafts", "refused", "abandoned", "served"}
    return is_right and not wrong and all(figure < limit for figure, limit in limited.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=10_000)
    options, flags = parser.parse_known_args()
    sizes = f"--max-num-seqs={SLOTS}", f"--max-queue={QUEUE}", "--openai-port=9000"
    with serving([*flags, *sizes], fixed_ports=(8001, 8000, 8002)) as served:
        sys.exit(not measure(Soak(), psutil.Process(served.pid), options.requests))
