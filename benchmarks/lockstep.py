"""Throughput of several ways to draft, in process, with the engines taking turns step by step.

    .venv/bin/python benchmarks/lockstep.py MODEL PROMPTS --users 1,4,16 --arms auto,3,ngram+3

A shared machine's speed moves by a tenth within seconds, which hides a few percent between whole runs.
Here each arm has its own engine and controller over the same weights, and the one that is furthest behind
takes the next step.

`auto` has the default settings. `3` is a fixed length with the draft model, `ngram+3` has lookups too,
and `ngram+3/2` also sets the load gate, `disable_by_batch_size`, to 2.
"""

import argparse
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from specserve.backends.base import Model, Segment
from specserve.bench.encode import local_encoder
from specserve.bench.prompts import read_prompts
from specserve.core.arrays import Floats
from specserve.core.config import DEFAULT_DRAFT_MODEL, Config, parse_config
from specserve.core.runtime import Request, StepEvent
from specserve.engine import load
from specserve.engine.plan import Plan, make_plan

BLOCKS = 64  # for each arm


class Share:
    """A model's weights, with a range of its cache's blocks."""

    def __init__(self, model: Model, first: int) -> None:
        self._model, self._first = model, first

    def forward(self, segments: Sequence[Segment]) -> Floats:
        return self._model.forward(
            [replace(each, block_table=self._own(each.block_table)) for each in segments]
        )

    def move_slots(self, blocks: Sequence[int], sources: Sequence[int], start: int) -> None:
        self._model.move_slots(self._own(blocks), sources, start)

    def advance(self, paths: Sequence[Sequence[int]]) -> None:
        """The arms cannot share recurrent states, so such a model is not for this benchmark."""

    def copy_state(self, source: int, target: int) -> None:
        raise NotImplementedError

    def release_cache(self, kept: Collection[int]) -> None:
        """The other arms are using it."""

    def _own(self, blocks: Sequence[int]) -> list[int]:
        return [self._first + block for block in blocks]


class Arm:
    def __init__(self, name: str, plan: Plan, target: Model, draft: Model) -> None:
        drafting, _, gate = name.partition("/")
        length = drafting.removeprefix("ngram+")
        is_fixed = length.isdecimal()
        config = configure(plan.target.network.name, **({"disable_by_batch_size": int(gate)} if gate else {}))
        both = ("ngram", "draft_model")
        methods = both if drafting in ("auto", f"ngram+{length}") else both[1:] if is_fixed else (drafting,)
        self.engine = load.assemble(config, plan, {"target": target, "draft_model": draft})
        self.name = name
        self._template = Request(
            id="",
            prompt=[0],
            max_tokens=1,
            stop_ids=plan.target.network.checkpoint.eos_ids(),
            methods=() if name == "off" else methods,
            num_draft_tokens=int(length) if is_fixed else None,
            overrides=drafting not in ("off", "auto"),
        )
        self.seconds = 0.0
        self.answers: list[list[int]] = []

    def send(self, prompts: Sequence[list[int]], max_tokens: int) -> None:
        self.answers = [[] for _ in prompts]
        for number, (prompt, answer) in enumerate(zip(prompts, self.answers, strict=True)):

            def sink(event: object, answer: list[int] = answer) -> None:
                assert isinstance(event, StepEvent), event
                answer += event.token_ids

            changes = {"id": str(number), "prompt": prompt, "max_tokens": max_tokens}
            self.engine.add(self.engine.prepare(self._template.model_copy(update=changes), sink))

    def step(self) -> None:
        started = time.perf_counter()
        self.engine.step()
        self.seconds += time.perf_counter() - started


def configure(model: str, **draft: int) -> Config:
    drafters = [{"method": "ngram", **draft}, {"model": DEFAULT_DRAFT_MODEL, **draft}]
    settings = {"max_model_len": 2048, "enable_prefix_caching": False}  # the prompts come round again
    return parse_config({"model": model, "speculative_config": drafters, **settings})


def race(arms: Sequence[Arm], prompts: Sequence[list[int]], max_tokens: int) -> int:
    """The prompts start together. Returns how many tokens each arm wrote."""
    for arm in arms:
        arm.send(prompts, max_tokens)
    while busy := [arm for arm in arms if not arm.engine.is_idle]:
        min(busy, key=lambda arm: (sum(map(len, arm.answers)), arm.seconds)).step()
    assert all(arm.answers == arms[0].answers for arm in arms), "the ids differ"
    return sum(map(len, arms[0].answers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--users", default="1,2,4,8,16")
    parser.add_argument(
        "--arms", default="auto,ngram+3", help="beside off: auto, a method, or a fixed length"
    )
    parser.add_argument("--requests", type=int, default=4, help="at each load, at least")
    parser.add_argument("--max-tokens", type=int, default=48)
    options = parser.parse_args()
    names, plan = ["off", *options.arms.split(",")], make_plan(configure(options.model))

    def with_blocks(count: int) -> Plan:
        sized = {n: m._replace(options=replace(m.options, num_blocks=count)) for n, m in plan.models.items()}
        return replace(plan, models=sized)

    models = load.load_models(with_blocks(BLOCKS * len(names))).values()
    arms = [
        Arm(name, with_blocks(BLOCKS), *(Share(each, BLOCKS * at) for each in models))
        for at, name in enumerate(names)
    ]
    prompts = cycle(list(map(local_encoder(plan.tokenizer), read_prompts(options.prompts))))
    race(arms, [next(prompts)], 8)  # touches the caches
    for users in map(int, options.users.split(",")):
        for arm in arms:
            arm.seconds = 0
        rounds = range(-(-options.requests // users))
        tokens = sum(race(arms, list(islice(prompts, users)), options.max_tokens) for _ in rounds)
        ratios = ", ".join(f"{arm.name} {arms[0].seconds / arm.seconds:.3f}x" for arm in arms[1:])
        print(f"{users} users: off {tokens / arms[0].seconds:.1f} tokens/s; {ratios}", flush=True)


if __name__ == "__main__":
    main()
