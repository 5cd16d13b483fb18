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
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from itertools import islice, pairwise, product, takewhile
from multiprocessing import get_context
from typing import Any

import harm
import psutil

from specserve.bench.servers import serving
from specserve.engine.runtime import IDLE_SECONDS
from specserve_client import Client, ClientError, InvalidRequest, Response, Unavailable

USERS, SLOTS, QUEUE = 6, 8, 32
HUNG_SECONDS, MOST_GROWTH = 300, 0.05
MOST_WAIT_SECONDS, MOST_MORE_MIB = 1, 500  # beside the harmful requests
PROMPTS = [
    "Once upon a time",
    "red green blue red green blue red",
    "def add(a, b):",
    " 🦜鬱 🦜鬱",
    "1, 2, 3,",
]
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


class Soak:
    def __init__(self, server: psutil.Process) -> None:
        self._server = server
        self._clients = [Client(url, timeout=HUNG_SECONDS) for url in (harm.GRPC, f"http://{harm.HTTP}")]
        self._client, info = self._clients[0], self._clients[0].info()
        self.model, self._methods = info.model, ["auto", "auto", "off", *info.methods]
        self._cases = [(prompt, {"max_tokens": 6} | options) for prompt, options in product(PROMPTS, OPTIONS)]
        self._expected = [_text(self._client.generate(p, speculation="off", **own)) for p, own in self._cases]

    def traffic(self, numbers: range) -> Counter[str]:
        with ThreadPoolExecutor(USERS) as pool:
            return Counter(pool.map(self._send_until_taken, numbers))

    def shared_out_mib(self) -> float:
        """Of all processes, with each page counted once."""
        total = 0
        for each in (self._server, *self._server.children(recursive=True)):
            with suppress(psutil.Error):  # A guide's worker may have ended.
                total += each.memory_full_info().pss
        return total / 2**20

    def longest_gap(self) -> float:
        """Between two responses of one healthy stream."""
        with suppress(Unavailable):
            times = [time.monotonic() for _ in self._clients[1].stream(PROMPTS[0], max_tokens=200, end_id=-1)]
            return max(after - before for before, after in pairwise(times))
        return 0

    def resident_mib(self) -> dict[str, int]:
        """Of all processes. The system may drop idle pages of files, which would hide a leak in the whole."""
        time.sleep(IDLE_SECONDS + 1)  # the KV cache, which varies with the load, is given back by then
        sizes = [each.memory_info() for each in (self._server, *self._server.children(recursive=True))]
        return {
            "whole": sum(size.rss for size in sizes) >> 20,
            "anonymous": sum(size.rss - size.shared for size in sizes) >> 20,
        }

    def long_prompt(self) -> dict[str, float]:
        with (
            self._client.stream(PROMPTS[0], max_tokens=8000, end_id=-1) as other,
            ThreadPoolExecutor(1) as pool,
        ):
            times = [time.monotonic() for _ in islice(other, 1)]
            long = pool.submit(self._client.generate, " red green blue white" * 2000, max_tokens=1)
            times += [time.monotonic() for _ in takewhile(lambda _: not long.done(), other)]
            gaps = [after - before for before, after in pairwise(times)]
            return {
                "tokens": long.result().num_input_tokens,
                "first_token_s": sum(gaps),
                "longest_gap_s": max(gaps),
            }

    def burst(self) -> Counter[str]:
        options: dict[str, Any] = {"max_tokens": 64, "end_id": -1}
        expected = _text(self._client.generate(PROMPTS[0], speculation="off", **options))

        def send(_: int) -> str:
            with suppress(Unavailable):
                return (
                    "served" if _text(self._client.generate(PROMPTS[0], **options)) == expected else "wrong"
                )
            return "refused"

        with ThreadPoolExecutor(10 * SLOTS) as pool:
            return Counter(pool.map(send, range(10 * SLOTS)))

    def _send_until_taken(self, number: int) -> str:
        while (outcome := self._send(number)).startswith("Unavailable: the queue is full"):
            time.sleep(0.2)
        return outcome

    def _send(self, number: int) -> str:
        rng = random.Random(number)
        client, index = rng.choice(self._clients), rng.randrange(len(self._cases))
        prompt, options = self._cases[index]
        options = options | {"speculation": rng.choice(self._methods)}
        try:
            if number % 20 == 0:
                with suppress(InvalidRequest):
                    client.generate(prompt, **options | rng.choice(BAD))
                    return "wrong"
                return "refused"
            if number % 20 == 10:
                with client.stream(
                    prompt, max_tokens=4000, end_id=-1, speculation=options["speculation"]
                ) as stream:
                    for _ in range(rng.randrange(3)):
                        next(stream)
                return "abandoned"
            answer = client.generate(prompt, **options)
        except ClientError as error:
            return f"{type(error).__name__}: {error}"  # a stream that hangs ends as a RequestTimeout
        if _text(answer) != self._expected[index]:
            return "wrong"
        return "right, with drafts" if answer.total_draft_tokens else "right"


def _text(answer: Response) -> tuple[object, ...]:
    return answer.token_ids, answer.text, answer.finish_reason, answer.top_log_probs


def health_seconds() -> float:
    started = time.monotonic()
    for address, path in ((harm.OPENAI, "/health"), (harm.HTTP, "/v2/health/ready")):
        with closing(HTTPConnection(address)) as connection:
            connection.request("GET", path)
            assert connection.getresponse().status == 200
    return time.monotonic() - started


@contextmanager
def repeating(**jobs: tuple[Callable[[], Any], float]) -> Iterator[dict[str, list[Any]]]:
    """Runs each job over and over during the block, with its pause, and gathers what it returns."""
    stop, results = threading.Event(), {name: list[Any]() for name in jobs}

    def repeat(name: str) -> None:
        job, pause = jobs[name]
        results[name].append(job())
        while not stop.wait(pause):
            results[name].append(job())

    with ThreadPoolExecutor(len(jobs)) as pool:
        running = pool.map(repeat, jobs)
        try:
            yield results
        finally:
            stop.set()
        list(running)


def judge_harm(calm: dict[str, list[Any]], harmed: dict[str, list[Any]]) -> bool:
    """Prints the figures. Returns whether all was well."""
    results: list[harm.Result] = [result for each in harmed["rounds"] for result in each]
    slowest = max((each for each in results if each.is_too_large), key=lambda each: each.slowest_seconds)
    waits = {
        "longest_gap_s": max(harmed["gap"]),
        "slowest_health_s": max(harmed["health"]),
        "slowest_refusal_s": slowest.slowest_seconds,
    }
    figures = {
        "rounds": len(harmed["rounds"]),
        "requests": sum(each.outcomes.total() for each in results),
        "wrong": {each.name: each.outcomes for each in results if not each.is_right},
        **{name: round(seconds, 2) for name, seconds in waits.items()},
        "slowest_refusal": slowest.name,
        "peak_mib": {"calm": round(max(calm["memory"])), "harmed": round(max(harmed["memory"]))},
    }
    print(json.dumps({"harm": figures}), flush=True)
    is_small = max(harmed["memory"]) - max(calm["memory"]) <= MOST_MORE_MIB
    return is_small and not figures["wrong"] and max(waits.values()) <= MOST_WAIT_SECONDS


def measure(soak: Soak, requests: int) -> bool:
    """Prints the figures. Returns whether all was well."""
    started, warm_up = time.monotonic(), requests // 10
    watching: dict[str, tuple[Callable[[], Any], float]] = {
        "memory": (soak.shared_out_mib, 0.2),
        "gap": (soak.longest_gap, 0.05),
        "health": (health_seconds, 0.1),
    }
    with repeating(**watching) as calm:
        outcomes = soak.traffic(range(warm_up))
    # In a process of its own, or the harm's own work would delay the clocks here.
    with ProcessPoolExecutor(1, get_context("spawn")) as apart:
        watching["rounds"] = (lambda: apart.submit(harm.inflict_all, soak.model).result(), 30)
        with repeating(**watching) as first:
            outcomes += soak.traffic(range(warm_up, 2 * warm_up))
        before = soak.resident_mib()  # Pools have grown to their size by now, so more would be a leak.
        with repeating(**watching) as rest:
            outcomes += soak.traffic(range(2 * warm_up, requests))
    harmed = {name: first[name] + rest[name] for name in watching}
    is_unharmed = judge_harm(calm, harmed)
    after = soak.resident_mib()
    growth = max(after[kind] / before[kind] - 1 for kind in before)
    figures = {"warm_mib": before, "last_mib": after, "seconds": round(time.monotonic() - started)}
    print(json.dumps({"outcomes": outcomes, "growth": round(growth, 4), **figures}), flush=True)
    burst = soak.burst()
    print(json.dumps({"burst": burst, "long_prompt": soak.long_prompt()}))
    is_right = (
        set(outcomes) <= {"right", "right, with drafts", "refused", "abandoned"} and "wrong" not in burst
    )
    return is_right and is_unharmed and growth < MOST_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--requests", type=int, default=10_000)
    options, flags = parser.parse_known_args()
    sizes = f"--max-num-seqs={SLOTS}", f"--max-queue={QUEUE}", "--openai-port=9000"
    with serving([*flags, *sizes], fixed_ports=(8001, 8000, 8002)) as served:
        return 0 if measure(Soak(psutil.Process(served.pid)), options.requests) else 1


if __name__ == "__main__":
    sys.exit(main())
