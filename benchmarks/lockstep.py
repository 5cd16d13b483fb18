"""Throughput of several ways to draft, in process, with the engines taking turns step by step.

    .venv/bin/python benchmarks/lockstep.py MODEL PROMPTS --users 1,4,16 --arms auto,3,ngram+3

A shared machine's speed moves by a tenth within seconds, which hides a few percent between whole runs.
Here each arm has its own engine and controller over the same weights, and the one that is furthest behind
takes the next step.

`auto` has `ngram` and the draft model. `3` is a fixed length with the draft model, `ngram+3` has lookups too,
and `ngram+3/2` also sets the load gate, `disable_by_batch_size`, to 2.
"""

import argparse
import time
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

from local import Local

from specserve.backends.base import blocks_for
from specserve.core.config import DEFAULT_DRAFT_MODEL


class Arm:
    def __init__(self, name: str, local: Local) -> None:
        drafting, _, gate = name.partition("/")
        limit = {"disable_by_batch_size": int(gate)} if gate else {}
        entries = [each.model_copy(update=limit) for each in local.config.speculative_config]
        self.engine = local.engine(speculative_config=entries)
        *lookups, last = drafting.split("+")
        length = int(last) if last.isdecimal() else None
        named = {"off": [], "auto": list(local.config.drafters)}
        methods = named.get(drafting, [*lookups, "draft_model" if length else last])
        self._fields = {"methods": methods, "num_draft_tokens": length, "overrides": drafting not in named}
        self.name, self.seconds, self._local = name, 0.0, local

    def send(self, prompts: Sequence[list[int]], max_tokens: int) -> None:
        sent = self._local.send(self.engine, prompts, max_tokens=max_tokens, **self._fields)
        self.texts = [sequence.tokens for sequence in sent]

    def step(self) -> None:
        started = time.perf_counter()
        self.engine.step()
        self.seconds += time.perf_counter() - started


def race(arms: Sequence[Arm], prompts: Sequence[list[int]], max_tokens: int) -> int:
    """The prompts start together. Returns how many tokens each arm wrote."""
    needed = len(arms) * sum(blocks_for(len(each) + max_tokens + 16) for each in prompts)
    assert needed <= arms[0].engine.status().total_blocks, "the KV cache cannot hold so many arms and users"
    for arm in arms:
        arm.send(prompts, max_tokens)
    while busy := [arm for arm in arms if not arm.engine.is_idle]:
        min(busy, key=lambda arm: (sum(map(len, arm.texts)), arm.seconds)).step()
    assert all(arm.texts == arms[0].texts for arm in arms), "the ids differ"
    return sum(map(len, arms[0].texts)) - sum(map(len, prompts))


if __name__ == "__main__":
    add = (parser := argparse.ArgumentParser(description=__doc__)).add_argument
    add("model")
    add("prompts", type=Path)
    add("--users", default="1,2,4,8,16")
    add("--arms", default="auto,ngram+3", help="beside off: auto, a method, or a fixed length")
    add("--requests", type=int, default=4, help="at each load, at least")
    add("--max-tokens", type=int, default=48)
    options = parser.parse_args()
    drafters = [{"method": "ngram"}, {"model": DEFAULT_DRAFT_MODEL}]
    local = Local(model=options.model, speculative_config=drafters, max_model_len=2048)
    arms = [Arm(name, local) for name in ["off", *options.arms.split(",")]]
    for arm in arms:  # They share the models' caches.
        own, first = arm.engine._scheduler, arms[0].engine._scheduler
        own.pool, own._states = first.pool, first._states
    prompts = cycle(local.read(options.prompts))
    race(arms, [next(prompts)], 8)  # This touches the caches.
    for users in map(int, options.users.split(",")):
        for arm in arms:
            arm.seconds = 0
        rounds = range(-(-options.requests // users))
        tokens = sum(race(arms, list(islice(prompts, users)), options.max_tokens) for _ in rounds)
        ratios = ", ".join(f"{arm.name} {arms[0].seconds / arm.seconds:.3f}x" for arm in arms[1:])
        print(f"{users} users: off {tokens / arms[0].seconds:.1f} tokens/s; {ratios}", flush=True)
