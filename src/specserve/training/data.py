"""The target's answers: written in rounds, kept in a folder, and read in batches."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import save

from specserve.core.arrays import Array
from specserve.core.files import write_whole
from specserve.models.loaders import open_weights
from specserve.training.files import check_settings, exclusive
from specserve.training.generate import Job, generate
from specserve.training.prompts import Source
from specserve.training.target import Target

DATA_SETTINGS = "data.json"
_SAMPLED_SHARE, _TEMPERATURE = 0.4, 0.7  # The other answers are greedy.
_WRITING_SHARE = 0.6  # Writing a round's prompts may take this share of the time left.

log = logging.getLogger(__name__)


class Example(NamedTuple):
    tokens: Array  # the prompt, then the answer
    prompt_length: int

    @property
    def prompt(self) -> Array:
        return self.tokens[: self.prompt_length]

    @property
    def answer(self) -> Array:
        return self.tokens[self.prompt_length :]


@dataclass(frozen=True)
class Data:
    examples: list[Example]
    held_out: list[Example]  # Their answers are greedy.
    seconds: float  # the time spent generating


@dataclass(frozen=True)
class Writer:
    target: Target
    window: int
    max_tokens: int

    def answer(
        self, prompts: Sequence[Array], temperatures: Sequence[float] | None = None, seconds: float = math.inf
    ) -> list[Example]:
        jobs = [
            Job(prompt, min(self.max_tokens, self.window - len(prompt)), temperature)
            for prompt, temperature in zip(prompts, temperatures or [0.0] * len(prompts), strict=True)
        ]
        answers = generate(self.target, jobs, seconds)
        return [Example(np.concatenate(pair), len(pair[0])) for pair in zip(prompts, answers, strict=True)]


def num_held_out(target: Target) -> int:
    return 256 if target.on_gpu else 24


def collect(
    folder: Path,
    settings: dict[str, Any],
    writer: Writer,
    source: Source,
    seconds: float,
    num_prompts: int | None,
    seed: int,
    show: Callable[[float, str], None],
    may_grow: bool = False,
) -> Data:
    """Reads the folder, and first completes it if no run has. Runs that share it wait for each other."""
    with exclusive(folder, on_wait=lambda: show(0, f"waiting for another run to fill {folder}")):
        check_settings(folder, DATA_SETTINGS, settings)
        state_file = folder / "state.json"
        state: dict[str, Any] = {"rounds": 0, "prompts": 0, "seconds": 0.0, "complete": False}
        if state_file.exists():
            state = json.loads(state_file.read_bytes())
        if may_grow and (num_prompts > state["prompts"] if num_prompts else seconds > 1.5 * state["seconds"]):
            state["complete"] = False
        # Round 0 is the held-out set.
        rounds = [_read(folder / f"{index}.safetensors") for index in range(state["rounds"])]
        began, rate = time.monotonic() - state["seconds"], 0.0
        seen = {example.prompt.tobytes() for examples in rounds for example in examples}
        end = math.inf if num_prompts else began + seconds
        if state["complete"]:
            log.warning("Using the %d answers in %s as they are.", sum(map(len, rounds[1:])), folder)
        while not state["complete"]:
            started, first = time.monotonic(), state["prompts"]
            torch.manual_seed(seed * 1_000_003 + len(rounds))
            written = sum(len(example.answer) for examples in rounds[1:] for example in examples)
            done = first / num_prompts if num_prompts else (started - began) / seconds
            show(done, f"{first:,} prompts, {written:,} answer tokens")
            # Large rounds fill the batches best, but a kill loses one. The first round measures the rate.
            size, largest = (4096, 49152) if writer.target.on_gpu else (16, 1024)
            if num_prompts or rate:
                affordable = num_prompts - first if num_prompts else rate * (end - started)
                size = int(np.clip(affordable, 1, largest))
            prompts, held_out = source.take(first, size, _WRITING_SHARE * (end - started))
            barred = [example.prompt for example in rounds[0]] if rounds else held_out
            kept, temperatures = _choose(prompts, barred, seen, source.temperatures)
            greedy = [0.0] * len(held_out)
            examples = writer.answer(held_out + kept, greedy + temperatures, end - time.monotonic())
            for part in [examples] if rounds else [examples[: len(held_out)], examples[len(held_out) :]]:
                write_whole(folder / f"{len(rounds)}.safetensors", _pack(part))
                rounds.append(part)
            now = time.monotonic()
            rate = size / (now - started)
            is_enough = first + size >= num_prompts if num_prompts else end - now < (now - started) / 3
            state.update(rounds=len(rounds), prompts=first + size, seconds=now - began)
            state["complete"] = is_enough or not prompts
            write_whole(state_file, json.dumps(state).encode())
    return Data([example for examples in rounds[1:] for example in examples], rounds[0], state["seconds"])


def _choose(
    prompts: Sequence[Array], held_out: Sequence[Array], seen: set[bytes], own: Mapping[bytes, float]
) -> tuple[list[Array], list[float]]:
    """Returns the prompts that are not held out, and a temperature for each."""
    barred = {prompt.tobytes() for prompt in held_out}
    prompts = [prompt for prompt in prompts if prompt.tobytes() not in barred]
    temperatures = []
    for prompt, chance in zip(prompts, torch.rand(len(prompts)).tolist(), strict=True):
        first = own.get(prompt.tobytes(), _TEMPERATURE if chance < _SAMPLED_SHARE else 0.0)
        # A second greedy answer would be the first again.
        temperatures.append(first or _TEMPERATURE * (prompt.tobytes() in seen))
        seen.add(prompt.tobytes())
    return prompts, temperatures


def _pack(examples: Sequence[Example]) -> bytes:
    lengths = np.array([(len(tokens), prompt) for tokens, prompt in examples], np.int32).reshape(-1, 2)
    tokens = np.concatenate([np.zeros(0, np.int32), *(example.tokens for example in examples)])
    return bytes(save({"tokens": tokens, "lengths": lengths}))


def _read(path: Path) -> list[Example]:
    stored = open_weights(str(path.parent), [path])
    lengths, prompt_lengths = stored["lengths"].read().T
    rows = np.split(stored["tokens"].read(), np.cumsum(lengths))[:-1]
    return [Example(*pair) for pair in zip(rows, prompt_lengths.tolist(), strict=True)]


def batches(examples: Sequence[Example], max_tokens: int) -> list[list[Example]]:
    """A batch's examples are alike in prompt length and in answer length, since both are padded."""

    def shape(example: Example) -> tuple[int, int]:
        return int(3 * np.log2(example.prompt_length)), len(example.tokens) // 16

    made: list[list[Example]] = []
    width = 0
    for example in sorted(examples, key=shape):
        width = max(width, len(example.tokens))
        if not made or (len(made[-1]) + 1) * width > max_tokens:
            made.append([])
            width = len(example.tokens)
        made[-1].append(example)
    return made


def endless(examples: Sequence[Example], max_tokens: int, seed: int) -> Iterator[list[Example]]:
    """The seed fixes the order of each epoch."""
    for epoch in count():
        rng = np.random.default_rng([seed, epoch])
        made = batches([examples[index] for index in rng.permutation(len(examples))], max_tokens)
        yield from (made[index] for index in rng.permutation(len(made)))
