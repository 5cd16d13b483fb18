"""Decides what is sent, and when. A seed fixes both; the requests themselves carry none."""

import itertools
import random
import secrets
from bisect import bisect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

from specserve_client.load.prompts import Prompt
from specserve_client.messages import Message, Options

BUILT_IN = Path(__file__).with_name("traffic.jsonl")
BUILT_IN_MIX = "chat=5,summarization=2,rag=2,batch=1"
BATCH = "batch"  # This task's requests are sent with this workload, and have no latency target.
# These options leave the model's distribution as it is, whatever sampling defaults its checkpoint has.
NEUTRAL: Options = {
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
}

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Traffic:
    prompts: list[Prompt]
    mix: dict[str, float]  # It gives each task a weight.
    temperatures: dict[float, float]  # It gives each temperature a weight.
    max_tokens: int
    chat: bool = True
    prefix: bool = True
    forces_temperatures: bool = False  # Otherwise they are only for prompts that have none.


class Request(NamedTuple):
    prompt: Prompt
    task: str
    content: str | list[Message]
    options: Options


class RequestSequence:
    """An endless list of requests, in which even a short stretch is close to the mix."""

    def __init__(self, traffic: Traffic, seed: str) -> None:
        self._traffic = traffic
        rng = random.Random(seed)
        self._prompts = {}  # endless, by task
        for task in traffic.mix:
            # Any prompt will do as batch work, in a file that marks none as such.
            prompts = [each for each in traffic.prompts if each.task == task] or traffic.prompts
            self._prompts[task] = itertools.cycle(rng.sample(prompts, len(prompts)))
        self._tasks = _evenly(traffic.mix, rng.random(), stride=(5**0.5 - 1) / 2)
        self._temperatures = _evenly(traffic.temperatures, rng.random(), stride=2**0.5 - 1)
        self._drawn: list[tuple[Prompt, str, float]] = []

    def __getitem__(self, index: int) -> Request:
        while len(self._drawn) <= index:
            task = next(self._tasks)
            self._drawn.append((next(self._prompts[task]), task, next(self._temperatures)))
        prompt, task, temperature = self._drawn[index]
        traffic = self._traffic
        usual: Options = {**NEUTRAL, "chat": traffic.chat, "max_tokens": traffic.max_tokens}
        drawn: Options = {"temperature": temperature}
        options = prompt.request(usual | drawn, drawn if traffic.forces_temperatures else {})
        if task == BATCH:
            options["workload"] = BATCH
        return Request(prompt, task, _numbered(prompt.content) if traffic.prefix else prompt.content, options)


def _numbered(content: str | list[Message]) -> str | list[Message]:
    """The number varies the answer, so it is never seeded. In a conversation, the last question gets it."""
    number = f"[{secrets.randbelow(10**6):06}] "
    if isinstance(content, str):
        return number + content
    last = max((at for at, each in enumerate(content) if each["role"] == "user"), default=0)
    asked: Message = {**content[last], "content": number + (content[last]["content"] or "")}
    return [*content[:last], asked, *content[last + 1 :]]


def arrivals(rate: float, count: int, seed: str) -> Iterator[float]:
    """Arrivals are Poisson, but every `count / rate` seconds hold `count`. The first such span ends at 0."""
    rng, span = random.Random(seed), count / rate
    for number in itertools.count(-1):
        yield from sorted((number + rng.random()) * span for _ in range(count))


def _evenly(weights: Mapping[_Key, float], start: float, stride: float) -> Iterator[_Key]:
    """An irrational stride round a circle follows the weights more closely than random draws do."""
    keys, edges = list(weights), list(itertools.accumulate(weights.values()))
    for number in itertools.count():
        yield keys[bisect(edges[:-1], (start + number * stride) % 1 * edges[-1])]
