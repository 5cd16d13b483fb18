"""The real engine and controller over simulated models, whose passes move a fake clock along a cost curve."""

from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from specserve.backends.blocks import BlockPool
from specserve.core.config import parse_config
from specserve.core.runtime import Capabilities, Request
from specserve.drafters.base import LoadedModel
from specserve.drafters.draft_model import ModelDrafter
from specserve.engine.engine import Engine
from specserve.engine.guides.pool import Guides
from specserve.engine.runner import HostRunner
from specserve.engine.scheduler import Scheduler
from specserve.engine.speculator import Speculator
from specserve.policy import budget
from specserve.policy.controller import Controller
from specserve.policy.cost import PassCost
from support import FakeClock, add_request

CPU = {1: 0.110, 4: 0.115, 6: 0.127, 7: 0.170, 12: 0.245, 18: 0.365}
GPU = {1: 0.0100, 64: 0.0106, 128: 0.0130, 256: 0.0230}
# The target's curve, the drafter's, and how far the drafter's logits are off.
HOSTS = {
    "cpu": (CPU, {1: 0.005, 6: 0.011, 18: 0.030}, 1.0),
    "cpu, a slow drafter": (CPU, {1: 0.045, 6: 0.060, 18: 0.140}, 1.0),
    "cpu, a wrong drafter": (CPU, {1: 0.020, 6: 0.030, 18: 0.070}, 9.0),
    "gpu": (GPU, {1: 0.0010, 256: 0.0020}, 1.0),
}
VOCAB, TEXTS = 16, 5000
_rng = np.random.default_rng(0)
LOGITS, ERRORS = 3 * _rng.normal(size=(2, TEXTS, VOCAB)).astype(np.float32)


class Simulated:
    """Its logits depend on the position, and on which request it is."""

    def __init__(self, clock, timings, error=0.0):
        self.clock, self.cost, self.error, self.passes = clock, PassCost(timings), error, 0

    def forward(self, segments):
        self.clock.now += self.cost(sum(len(segment.tokens) for segment in segments))
        self.passes += 1
        rows = []
        for segment in segments:
            depths = []
            for parent in segment.tree:
                depths.append(1 if parent < 0 else depths[parent] + 1)
            last = segment.end - len(depths) + 211 * segment.block_table[0]
            rows += [(last + depth) % TEXTS for depth in [0, *depths]][len(depths) + 1 - segment.num_logits :]
        return LOGITS[rows] + self.error / 3 * ERRORS[rows]

    def move_slots(self, *_):
        pass

    advance = release_cache = move_slots


class Server:
    def __init__(self, host, believed=None, **drafter):
        target, draft, error = HOSTS[host]
        self.clock, self._ids = FakeClock(), count()
        self.target, self.draft = Simulated(self.clock, target), Simulated(self.clock, draft, error)
        config = parse_config({"speculative_config": {"model": "d", **drafter}})
        loaded = LoadedModel(self.draft, SimpleNamespace(token_ids=None), 4096)
        drafters = {"draft_model": ModelDrafter(config.drafters["draft_model"], loaded)}
        costs = {"target": PassCost(believed or target), "draft_model": PassCost(draft)}
        speculator = Speculator(drafters, Controller(config.policy, self.clock), costs)
        scheduler, limits = Scheduler(999, 32, 64), Capabilities(4096, VOCAB)
        self.engine = Engine(HostRunner(self.target), speculator, scheduler, Guides(None, 32), limits)

    def speed(self, users, tokens=150, methods=("draft_model",), **fields):
        started, self.events = self.clock.now, []
        for _ in range(users):
            request = Request(
                id=str(next(self._ids)), prompt=[1] * 8, max_tokens=tokens, methods=methods, **fields
            )
            self.engine.add(self.engine.prepare(request, self.events.append))
        while not self.engine.is_idle:
            self.engine.step()
        return users * tokens / (self.clock.now - started)

    def gain(self, users, tokens=150, **fields):
        return 1 / self.speed(users, tokens, methods=()) * self.speed(users, tokens, **fields)


@pytest.mark.parametrize(("host", "rows"), [("cpu", 16), ("gpu", 64)])
def test_a_slow_host_reads_a_prompt_in_short_steps_only_while_others_decode(host, rows):
    server = Server(host)
    first = add_request(server.engine, id="first", prompt=[1] * 256, max_tokens=99)
    second = []
    while not second:
        server.engine.step()
        if len(first) == 1:
            assert server.target.passes == 256 // 64
            second = add_request(server.engine, id="second", prompt=[1] * 256, max_tokens=1)
    assert len(first) == 1 + 256 // rows


@pytest.mark.parametrize("host", HOSTS)
def test_the_defaults_never_lose_where_a_fixed_length_does(host):
    server = Server(host)
    gains = [server.gain(users) for users in (1, 2, 4, 8, 16, 1)]
    assert min(gains) > 0.96
    if host in ("cpu", "gpu"):
        assert min(gains[0], gains[-1]) > 2
    if host == "gpu":
        assert gains[3] > 2
        assert (server.gain(2) > 2, server.events[-1].gate_reason) == (True, "")
    else:
        assert Server(host, disable_by_batch_size=99).gain(8, num_draft_tokens=5, overrides=True) < 0.7


@pytest.mark.slow
@pytest.mark.parametrize("host", HOSTS)
def test_dynamic_length_matches_the_best_fixed_one(host):
    fixed = [Server(host).speed(1, 500, num_draft_tokens=n, overrides=True) for n in (1, 2, 3, 4, 5, 7)]
    assert Server(host).speed(1, 500) > 0.97 * max(fixed)


@pytest.mark.parametrize(("row_seconds", "users", "least"), [(0.003, 8, 0.95), (0.06, 1, 1.8)])
def test_a_wrong_timing_at_start_is_corrected(row_seconds, users, least):
    believed = {rows: 0.1 + row_seconds * rows for rows in (*range(1, 9), 12, 18)}
    assert Server("cpu", believed).gain(users, 500) > least


@pytest.mark.parametrize("length", [-1, 3])
def test_the_measured_gain_is_the_real_one(length):
    server = Server("cpu", num_speculative_tokens=length)
    gain = server.gain(1, 1000)
    assert server.engine.status().lanes[0].figures.speculation_gain == pytest.approx(gain, rel=0.03)


def test_health_rescues_a_fixed_length_that_loses():
    server = Server("cpu, a wrong drafter", num_speculative_tokens=8)
    assert (server.gain(1, 100) < 0.6, server.gain(1, 600) < 1, server.gain(1, 2000) > 0.95) == (True,) * 3
    assert server.events[-1].gate_reason == "health"


@pytest.mark.parametrize(("host", "users"), [("gpu", 9), ("cpu", 8)], ids=["over the limit", "cannot pay"])
def test_a_shut_gate_runs_no_drafter(host, users):
    server = Server(host)
    for name in range(users):
        seen = add_request(
            server.engine, id=str(name), prompt=[1] * 7, max_tokens=99, methods=["draft_model"]
        )
    for _ in range(50):
        server.engine.step()
    assert (server.draft.passes, seen[-1].gate_reason) == (0, "load")


def test_a_long_prompt_is_not_read_for_a_short_answer():
    server = Server("cpu")
    for tokens, is_read in ((8, False), (200, True)):
        add_request(server.engine, id="a", prompt=[1] * 2000, max_tokens=tokens, methods=["draft_model"])
        server.speed(0)
        assert (server.draft.passes > 0) == is_read


def test_another_scope_drafts_as_on_a_fresh_server(monkeypatch):
    monkeypatch.setattr(budget, "_PLAIN_PERIOD", 10**9)  # The host is timed whoever is asking.

    def drafts(server, salt):
        server.engine._scheduler.pool = BlockPool(999)  # The simulated text depends on the first block.
        server.speed(1, 60, cache_salt=salt)
        return [event.counts for event in server.events]

    fresh, used = drafts(Server("cpu"), "a"), Server("cpu")
    for error in (9.0, 0.0):
        used.draft.error = error
        for salt in ("b", None):
            drafts(used, salt)
        used.draft.error = 1.0
        assert drafts(used, f"new {error}") == fresh != drafts(used, "b")
