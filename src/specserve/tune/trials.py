"""The measurements, within their time: each setting with one user, and then the chosen one under load."""

import math
import random
import sys
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from pathlib import Path
from statistics import mean

from specserve.bench.prompts import Prompt
from specserve.bench.ranges import Ratio, compare
from specserve.bench.report import PLAIN, Figures, decoding, whole_request
from specserve.bench.run import Run, in_turns
from specserve.bench.servers import Served
from specserve.bench.timing import asker, encoder
from specserve.core.errors import ConfigError
from specserve.core.files import write_whole
from specserve.loadtest import report
from specserve.loadtest.run import Run as LoadRun
from specserve.loadtest.run import run_locust, schedule
from specserve.tune.settings import PRESENT, Drafters, Setting, changed, last_to_stop, to_yaml
from specserve_client import Client, InvalidRequest, Options, RequestTimeout
from specserve_client.load.figures import show_counts
from specserve_client.load.options import Limit
from specserve_client.load.plan import Plan
from specserve_client.load.step import Load
from specserve_client.load.traffic import Traffic

_ONE_USERS_SHARE = 0.6  # of the time
_FEWEST_PROMPTS, _MOST_PROMPTS = 4, 200
_USERS, _FEWEST_ROUNDS, _MOST_ROUNDS = (2, 4, 8, 16, 32), 3, 6
_SHORTEST_RUN = 2  # seconds
_GROWTH = 1.6  # Twice the users take about so much longer.
_ARMS: dict[str, Options] = {PLAIN: {"speculation": PLAIN}, "auto": {}}


@dataclass(frozen=True)
class Clock:
    began: float
    end: float

    @property
    def left(self) -> float:
        return self.end - time.monotonic()

    def say(self, text: str) -> None:
        spent, whole = (divmod(round(at - self.began), 60) for at in (time.monotonic(), self.end))
        print("[{}:{:02} of {}:{:02}]".format(*spent, *whole), text, file=sys.stderr, flush=True)


def over(runs: Mapping[str, Sequence[Run]], name: str, other: str) -> Ratio:
    return compare(map(decoding, runs[name]), map(decoding, runs[other]))


@dataclass
class Trials:
    served: Served
    client: Client
    file: Path  # The server follows this.
    drafters: Drafters
    clock: Clock
    usual: Options
    notes: list[str] = field(default_factory=list)  # what the page should say of the measurements

    def fitting(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """A sample in random order, less what the server would refuse. A real log has some of that."""
        encode, room = encoder(self.client, bool(self.usual["chat"])), self.client.info().max_model_len
        kept, refused = [], []
        for prompt in random.Random(0).sample(prompts, min(len(prompts), _MOST_PROMPTS)):
            try:
                if (length := len(encode(prompt))) >= room:
                    raise InvalidRequest("", f"its {length} tokens leave no room in the context of {room}")
                kept.append(prompt)
            except InvalidRequest as error:
                refused.append(f"prompt {prompt.id}: {error}")
        if not kept:
            raise ConfigError(f"the server refuses every prompt, such as {refused[0]}")
        if refused:
            self.notes.append(f"{len(refused)} of the prompts were left out, such as {refused[0]}")
        return kept

    def one_user(self, prompts: list[Prompt], settings: Mapping[str, Setting]) -> dict[str, list[Run]]:
        """Each prompt goes to every setting that is still in the race. `prompts` loses the refused ones."""
        clock, runs = self.clock, {name: list[Run]() for name in (PLAIN, *settings)}
        racing, began, share = set(runs), time.monotonic(), _ONE_USERS_SHARE * clock.left
        for name, setting in settings.items():  # This warms each drafter up.
            self._ask(name, setting, Prompt("", "", "Hello", {"max_tokens": 8}))
        # A server's first real prompt is slow, which would count against `off`.
        with suppress(InvalidRequest, RequestTimeout):
            self._ask(PLAIN, None, replace(prompts[0], options={**prompts[0].options, "max_tokens": 1}))
        for prompt, order in zip(islice(cycle(prompts[:]), _MOST_PROMPTS), in_turns(runs), strict=False):
            done, spent = len(runs[PLAIN]), time.monotonic() - began
            if done >= _FEWEST_PROMPTS and spent + spent / done / 2 > share:
                break
            try:
                names = [name for name in order if name in racing and prompt in prompts]
                found = list(self._ask_each({name: settings.get(name, {}) for name in names}, prompt, done))
            except RequestTimeout:
                break
            except InvalidRequest as error:
                self.notes.append(f"Prompt {prompt.id} was left out: {error}")
                prompts[:] = [each for each in prompts if each != prompt]
                continue
            for run in found:
                runs[run.method].append(run)
            leader = max(racing, key=lambda name: over(runs, name, PLAIN).value or 0)
            if len(runs[PLAIN]) >= _FEWEST_PROMPTS:
                racing -= {
                    name for name in racing - {PLAIN, PRESENT} if over(runs, name, leader).is_loss(0.1)
                }
            ratios = "; ".join(f"{name} {over(runs, name, PLAIN)}" for name in settings if name in racing)
            clock.say(f"One user, {len(runs[PLAIN])} requests: {ratios}")
        if not runs[PLAIN]:
            raise ConfigError(self.notes[-1] if not prompts else "the time ran out at once; raise --minutes")
        return runs

    def under_load(self, prompts: list[Prompt], setting: Setting, plain: Sequence[Run]) -> list[Figures]:
        """Doubles the users while there is time. The load gate is open, to learn where it should shut."""
        config, loads = self.drafters.config, list[Figures]()
        limit = max(each.disable_by_batch_size for each in setting.values())
        opened = changed(last_to_stop(setting), disable_by_batch_size=max(limit, *_USERS))
        self._apply({**setting, **opened} if config.runtime == "native" else setting)
        mix = {task: float(count) for task, count in Counter(each.task for each in prompts).items()}
        traffic = Traffic(
            prompts, mix, {0: 1}, self.usual["max_tokens"] or 0, bool(self.usual["chat"]), False
        )
        one = mean(whole_request(run)[1] for run in plain)
        requests = math.ceil(_SHORTEST_RUN / one)
        a_round, sizes = 2 * requests * one, [users for users in _USERS if users <= config.max_num_seqs]
        if len(sizes) > 1 and _FEWEST_ROUNDS * a_round * (_GROWTH + _GROWTH**2) > self.clock.left:
            a_round, sizes = a_round * _GROWTH**0.5, sizes[1:]  # Four users tell more than two.
        for users in sizes:
            if (affordable := self.clock.left / (a_round * _GROWTH)) < _FEWEST_ROUNDS:
                self.notes.append(f"There was no time for {users} users or more. --minutes gives more.")
                break
            rounds, began = int(min(max(affordable / 4, _FEWEST_ROUNDS), _MOST_ROUNDS)), time.monotonic()
            if not (load := self._load(traffic, Load(users, requests=requests), rounds)):
                break
            loads.append(load)
            a_round, gain = (time.monotonic() - began) / rounds, report.gain(load["arms"]["auto"])
            self.clock.say(f"{users} users: {gain}")
            if gain.is_loss() or (users >= limit and not gain.is_gain()):
                break
        return loads

    def _load(self, traffic: Traffic, load: Load, rounds: int) -> Figures | None:
        """A run that the time cuts short, or that has errors, ends the load. Its whole rounds count."""
        slots, runs = schedule([load], _ARMS, rounds, None), list[LoadRun]()
        plan = Plan(traffic, [slot.load for slot in slots], self.clock.left)
        with closing(run_locust(self.served.grpc, plan, self.clock.left)) as results:
            for slot, result in zip(slots, results, strict=False):
                if errors := Counter(sample.error for sample in result.samples if sample.error):
                    self.notes.append(f"With {load.label}, requests failed: {show_counts(errors)}")
                    break
                runs.append(LoadRun(slot, result))
                self.clock.say(f"{load.label}, {slot.arm}: {result.tokens_per_s:.1f} tokens/s")
        if not (runs := runs[: len(runs) // 2 * 2]):
            return None
        return dict(report.summarise(runs, [load], list(_ARMS), Limit(1, False), [])["loads"][0])

    def _ask_each(self, settings: Mapping[str, Setting], prompt: Prompt, number: int) -> Iterator[Run]:
        """Settings that treat the prompt alike share one run, which saves time and keeps noise out."""
        runs: dict[str, Run] = {}
        for name, setting in settings.items():
            if (effect := self.drafters.effect(setting, prompt.options["temperature"] or 0)) not in runs:
                runs[effect] = self._ask(name, setting, prompt, number)
            yield replace(runs[effect], method=name)

    def _ask(self, name: str, setting: Setting | None, prompt: Prompt, number: int = 0) -> Run:
        if setting:
            self._apply(setting)
        seconds = min(max(self.clock.left, 0.01), self.drafters.config.timeout_seconds)
        inputs: Options = {"speculation": "auto" if setting else PLAIN, "timeout_seconds": seconds}
        return Run(prompt, name, number, asker(self.client, self.usual, inputs)(prompt))

    def _apply(self, setting: Setting) -> None:
        if (content := to_yaml(self.drafters.on_trial(setting)).encode()) != self.file.read_bytes():
            write_whole(self.file, content)
            self.served.await_edit()
