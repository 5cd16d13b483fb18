"""Runs one load, from its first request to its result.

An answer may take as long as the window that measures it, so counting the answers that end inside would lose
the slow ones. Instead a request is scored if it *starts* inside, and is followed to its end, while unscored
requests before and after keep up the load. The threads here are greenlets under locust.
"""

import itertools
import math
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from specserve_client.client import Client, Stream
from specserve_client.errors import ClientError
from specserve_client.load.figures import UNFINISHED, Result, Sample, Target, all_samples
from specserve_client.load.traffic import Request, RequestSequence, Traffic, arrivals
from specserve_client.messages import Options

_PAUSE_AFTER_ERROR = 0.5  # Without these seconds, a user would hammer a server that refuses at once.
_RATE_LEAD_IN = 0.25  # a share of the window


@dataclass(frozen=True)
class Load:
    """With neither `seconds` nor `requests`, a load lasts until it is stopped."""

    users: int = 0  # Each sends a request when its last has ended. 0 means however many locust runs.
    rate: float = 0.0  # arrivals a second, in place of users
    seconds: float | None = None
    requests: int | None = None  # the exact number from each user
    inputs: Options = field(default_factory=Options)
    seed: str = "0"

    @property
    def label(self) -> str:
        if self.rate:
            return f"{self.rate:g} requests/s"
        return f"{self.users} user{'s' * (self.users != 1)}" if self.users else "Whole test"


class Share(NamedTuple):
    """One process's part of a load. Without a set number of users, each process counts as one."""

    users: Sequence[int]
    total: int


class Step:
    def __init__(
        self,
        client: Client,
        traffic: Traffic,
        load: Load,
        on_sample: Callable[[Sample], object] = id,
        share: Share | None = None,
    ) -> None:
        self.load, self._share = load, share or Share(range(load.users or 1), load.users or 1)
        self.done = threading.Event()  # It is set when every scored request has ended.
        self.has_tokens = False
        self._client, self._traffic, self._on_sample = client, traffic, on_sample
        self._requests = RequestSequence(traffic, load.seed)
        self._began = time.perf_counter()
        self._stopping = threading.Event()
        self._users, self._finished = itertools.count(), itertools.count(1)
        self._shared_indices = itertools.count(self._share.users[0], self._share.total)
        self._user_times: list[list[float]] = []  # when each user came and left
        self._streams: set[Stream] = set()
        self._samples: list[Sample] = []
        self._window = (0.0, math.inf)  # Tokens that come between these times are counted.
        self._window_tokens = 0

    @property
    def is_idle(self) -> bool:
        return all(left < math.inf for _, left in self._user_times)

    def run_user(self) -> None:
        """Each user calls this once. With a rate, the first user makes all the arrivals."""
        place, own = next(self._users), self._share.users
        if place >= len(own) and (self.load.rate or self.load.users):
            return  # Locust's page has added this user to a step whose load is set.
        self._user_times.append(times := [self._now(), math.inf])
        try:
            if self.load.rate:
                self._open_loop()
            else:
                self._closed_loop(own[place % len(own)])
        finally:
            times[1] = self._now()

    def stop(self) -> None:
        """Open requests go on, but no new one is sent."""
        self._stopping.set()

    def close(self, target: Target) -> Result:
        """Cancels what is open. That includes scored requests only if the step was cut short."""
        self.stop()
        now = self._now()
        for sample in self._samples:
            sample.total_ms = sample.total_ms or _ms(now - sample.start_s)
        most = self._traffic.max_tokens
        kept = [each for each in self._samples if each.error != UNFINISHED or each.is_late(target, most)]
        opened, closed = self._window
        seconds = max(min(now, closed) - opened, 1e-9)
        tokens_per_s = self._window_tokens / seconds
        if self.load.rate:
            seconds *= len(kept) / max(len(self._samples), 1)
        elif not self.load.requests and kept:
            # Little's law: users are never idle, so these requests took up this much of all users' time.
            users = sum(min(left, now) - came for came, left in self._user_times) / now
            pauses = _PAUSE_AFTER_ERROR * sum(each.error not in ("", UNFINISHED) for each in kept)
            seconds = (sum(each.total_ms for each in kept) / 1e3 + pauses) / users
            if self.done.is_set():
                tokens_per_s = sum(each.output_tokens for each in kept) / seconds
        for stream in list(self._streams):
            stream.cancel()
        return Result(seconds, tokens_per_s, kept, len(self._samples) - len(kept))

    def _closed_loop(self, user: int) -> None:
        load = self.load
        indices = itertools.count(user, load.users) if load.users else self._shared_indices
        if load.seconds and load.users > 1:
            # Users that start together would stay in step, and their prompts would never hold up an answer.
            self._send(self._requests[user], max_tokens=1 + self._traffic.max_tokens * user // load.users)
            next(indices)
        for index in itertools.islice(indices, load.requests):
            if self._stopping.is_set():
                return
            self._send(self._requests[index], is_scored=True)
            if self._now() >= (load.seconds or math.inf):
                break
        if load.users and next(self._finished) == len(self._share.users):
            self.done.set()
        is_alone = len(self._share.users) == self._share.total  # Other processes' answers may be open still.
        while load.seconds and not ((is_alone and self.done.is_set()) or self._stopping.is_set()):
            self._send(self._requests[next(indices)])

    def _open_loop(self) -> None:
        rate, seconds = self.load.rate, self.load.seconds
        count = max(1, round(rate * seconds)) if seconds else 100
        span = count / rate if seconds else math.inf
        lead_in = _RATE_LEAD_IN * span if seconds else 0.0
        self._window = (lead_in, lead_in + span)
        scored: list[threading.Thread] = []

        def finish() -> None:
            for thread in scored:
                thread.join()
            self.done.set()

        times = (at for at in arrivals(rate, count, self.load.seed) if at >= -lead_in)
        ending = None
        for index, at in enumerate(times):
            if at >= span and not ending:
                ending = threading.Timer(lead_in + span - self._now(), finish)
                ending.daemon = True
                ending.start()
            if self._stopping.wait(max(lead_in + at - self._now(), 0)):
                break
            if index % self._share.total not in self._share.users:
                continue
            is_scored = 0 <= at < span
            thread = threading.Thread(target=self._send, args=(self._requests[index], is_scored), daemon=True)
            thread.start()
            if is_scored:
                scored.append(thread)
        for thread in scored:  # Locust's --stop-timeout bounds this wait.
            thread.join()

    def _send(self, request: Request, is_scored: bool = False, max_tokens: int | None = None) -> None:
        options: Options = {**self.load.inputs, **request.options}
        # In a shared scope, the server would draft from its own earlier answer to the same prompt.
        options.setdefault("cache_salt", uuid.uuid4().hex)
        options["max_tokens"] = max_tokens or options["max_tokens"]
        sample = Sample(request.prompt.id, request.task, options["temperature"] or 0.0, self._now())
        if is_scored:
            self._samples.append(sample)
        try:
            with self._client.stream(request.content, **options) as stream:
                self._streams.add(stream)
                try:
                    if is_scored or not self._stopping.is_set():
                        self._read(stream, sample)
                finally:
                    self._streams.discard(stream)
        except ClientError as error:
            sample.error = f"{type(error).__name__}: {error}"
        finally:
            sample.total_ms = sample.total_ms or _ms(self._now() - sample.start_s)
        if is_scored and sample.error != UNFINISHED:
            self._on_sample(sample)
        if sample.error and not self.load.rate:
            self._stopping.wait(_PAUSE_AFTER_ERROR)

    def _read(self, stream: Stream, sample: Sample) -> None:
        last = sample.start_s
        for chunk in stream:
            now, tokens = self._now(), len(chunk.token_ids)
            if sample.ttft_ms is None:
                sample.ttft_ms = _ms(now - last)
            else:
                sample.gaps_ms.append(_ms(now - last))
                sample.decode_tokens += tokens
            last, self.has_tokens = now, True
            if self._window[0] <= now < self._window[1]:
                self._window_tokens += tokens
            sample.output_tokens, sample.target_passes = chunk.num_output_tokens, chunk.num_target_passes
            sample.draft_tokens = chunk.total_draft_tokens
            sample.accepted_draft_tokens = chunk.total_accepted_draft_tokens
            sample.gate_reason = chunk.gate_reason or sample.gate_reason
            if chunk.finish_reason:
                sample.error = ""

    def _now(self) -> float:
        return time.perf_counter() - self._began


def merge(results: Sequence[Result], load: Load) -> Result:
    """Joins the processes' results, so that their rates add up. Fixed work ends with its last answer."""
    samples, seconds = all_samples(results), max(each.seconds for each in results)
    tokens_per_s = sum(
        each.tokens_per_s * (each.seconds / seconds if load.requests else 1) for each in results
    )
    if samples and not load.requests:
        seconds = len(samples) / sum(len(each.samples) / each.seconds for each in results if each.samples)
    return Result(seconds, tokens_per_s, samples, sum(each.left_out for each in results))


def _ms(seconds: float) -> float:
    return round(1e3 * seconds, 3)
