"""Where prompts come from: the user's file, or the target itself."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from typing import Protocol

import numpy as np
import yaml

from specserve.bench.encode import local_encoder
from specserve.bench.prompts import read_prompts
from specserve.core.arrays import Array
from specserve.core.errors import ConfigError, InvalidRequest
from specserve.core.files import read_text
from specserve.training.generate import Job, generate
from specserve.training.target import Target
from specserve_client import ClientError
from specserve_client.load.options import check_raw

_SLOT = re.compile(r"\{(\w+)\}")
_USES_OF_A_TEXT = 3  # A long text costs more to write than its answer does.
_ANSWERS_TO_A_PROMPT = 4  # More answers to one of a file's prompts would teach little.

_Pool = tuple[int, str]  # a set of prompts, and a kind of text


class Encoder:
    """A text becomes the ids that the server would make of it."""

    def __init__(self, target: Target, raw: bool, max_model_len: int | None) -> None:
        if not raw and not target.tokenizer.has_chat_template:
            raise ConfigError(f"model {target.name!r} has no chat template; give --chat-template or --raw")
        self.raw, self._tokenizer = raw, target.tokenizer
        self.window = target.spec.context(target.name, max_model_len or min(target.spec.max_positions, 2048))
        self._encode = target.tokenizer.encode if raw else target.tokenizer.encode_chat

    def __call__(self, texts: Sequence[str]) -> list[Array]:
        def encode(first: int) -> list[Array]:
            return [np.array(self._encode(text), np.int32) for text in texts[first : first + 256]]

        with ThreadPoolExecutor(4) as pool:
            return [ids for part in pool.map(encode, range(0, len(texts), 256)) for ids in part]

    def fits(self, prompt: Array) -> bool:
        return 0 < len(prompt) <= self.window - 8

    def read(self, path: Path) -> dict[bytes, tuple[Array, float | None]]:
        """Returns the file's distinct prompts by their ids, each with its temperature if it has one."""
        prompts, found, encode = read_prompts(path), {}, local_encoder(self._tokenizer, not self.raw)
        check_raw(prompts, self.raw)
        for prompt in prompts:
            try:
                ids = np.array(encode(prompt), np.int32)
            except (InvalidRequest, ClientError) as error:
                raise ConfigError(f"{path}: prompt {prompt.id}: {error}") from None
            if not self.fits(ids):
                raise ConfigError(
                    f"{path}: prompt {prompt.id} has {len(ids)} tokens, which leaves no room for an answer "
                    f"within {self.window} (--max-model-len)"
                )
            found[ids.tobytes()] = ids, prompt.options.get("temperature")
        return found


class Source(Protocol):
    temperatures: dict[bytes, float]  # The prompts of these ids came with their own.

    def take(self, first: int, count: int, seconds: float) -> tuple[list[Array], list[Array]]:
        """Returns up to `count` prompts from `first` on, and the held-out ones if `first` is 0."""


class FilePrompts:
    def __init__(self, encoder: Encoder, path: Path, num_held_out: int) -> None:
        found = encoder.read(path)
        prompts = [ids for ids, _ in found.values()]
        self.temperatures = {key: own for key, (_, own) in found.items() if own is not None}
        if len(prompts) < 2:
            raise ConfigError(f"{path}: needs two different prompts or more, since some are held out")
        random.Random(0).shuffle(prompts)
        split = min(max(len(prompts) // 10, 1), num_held_out)
        self._held_out, self._rest = prompts[:split], prompts[split:]

    def take(self, first: int, count: int, seconds: float) -> tuple[list[Array], list[Array]]:
        end = min(first + count, _ANSWERS_TO_A_PROMPT * len(self._rest))
        prompts = [self._rest[index % len(self._rest)] for index in range(first, end)]
        return prompts, [] if first else self._held_out


class WrittenPrompts:
    """Fills the templates of tasks.yaml. A chat model, left inside the user's turn, writes a request."""

    def __init__(self, target: Target, encoder: Encoder, seed: int, num_held_out: int) -> None:
        self._target, self._encoder, self._seed, self._num_held_out = target, encoder, seed, num_held_out
        self.temperatures: dict[bytes, float] = {}
        recipe = yaml.safe_load(read_text(Path(__file__).with_name("tasks.yaml")))
        self._tasks, self._written = recipe["tasks"], recipe["written"]
        self._words = {name: re.split(r",\s+", words) for name, words in recipe["words"].items()}

    def take(self, first: int, count: int, seconds: float) -> tuple[list[Array], list[Array]]:
        """The two sets are written in the same batches, but share no text."""
        rng, tasks = random.Random(f"{self._seed} {first}"), list(self._tasks.values())
        total = count if first else count + self._num_held_out
        chosen = rng.choices(tasks, [task["share"] for task in tasks], k=total)
        templates = [self._with_words(rng.choice(task["templates"]), rng) for task in chosen]
        sets = (templates[:count], templates[count:])
        slots = Counter((index, name) for index in (0, 1) for name in _SLOT.findall("".join(sets[index])))
        texts = self._write(slots, rng, seconds)

        def fill(index: int) -> list[Array]:
            filled = [_SLOT.sub(lambda slot: texts[index, slot[1]].pop(), each) for each in sets[index]]
            # A prompt that is too long for the window keeps its end, where the template opens the answer.
            fits, end = self._encoder.fits, self._encoder.window // 2
            return [ids if fits(ids) else ids[-end:] for ids in self._encoder(filled) if len(ids)]

        return fill(0), fill(1)

    def _with_words(self, template: str, rng: random.Random) -> str:
        return _SLOT.sub(
            lambda slot: rng.choice(self._words[slot[1]]) if slot[1] in self._words else slot[0], template
        )

    def _write(self, counts: Counter[_Pool], rng: random.Random, seconds: float) -> dict[_Pool, list[str]]:
        """Each pool gets at least its count of texts."""
        tokenizer, room = self._target.tokenizer, self._encoder.window // 2
        begun, jobs = [], []
        for pool, count in counts.items():
            kind = self._written[pool[1]]
            in_turn = kind["as"] == "request" and not self._encoder.raw
            encode = cache(self._open_turn if in_turn else tokenizer.encode)
            uses = _USES_OF_A_TEXT if kind["max_tokens"] > 128 else 1
            for _ in range(0, count, uses):
                opener = self._with_words(rng.choice(kind["openers"]), rng)
                begun.append((pool, opener, uses))
                ids = np.array(encode(opener)[-room:])
                jobs.append(Job(ids, min(kind["max_tokens"], room), kind.get("temperature", 1.0)))
        texts: dict[_Pool, list[str]] = {pool: [] for pool in counts}
        outputs = generate(self._target, jobs, seconds)
        for (pool, opener, uses), job, output in zip(begun, jobs, outputs, strict=True):
            # Without the opener's last token, a tokenizer may drop the space before the first new word.
            before = job.prompt[-1:].tolist()
            text = opener + tokenizer.decode(before + output.tolist()).removeprefix(tokenizer.decode(before))
            whole = re.match(self._written[pool[1]].get("keep", r"(?s).*[.?!]"), text)
            texts[pool] += [(whole[0] if whole else text).strip()] * uses
        for written in texts.values():
            rng.shuffle(written)
        return texts

    def _open_turn(self, opener: str) -> list[int]:
        return self._target.tokenizer.encode_chat(opener)[: -self._suffix_length or None]

    @cached_property
    def _suffix_length(self) -> int:
        """How many tokens the chat template puts after the user's text."""
        ends = [self._target.tokenizer.encode_chat(text)[::-1] for text in "ab"]
        return next((at for at, (one, other) in enumerate(zip(*ends, strict=False)) if one != other), 0)
