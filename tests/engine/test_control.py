"""Load, workload classes and the operator's switch, in the real engine on tiny models."""

from collections import deque
from itertools import count, pairwise

import pytest

from specserve import LLM, SamplingParams, Unavailable
from specserve.core.config import parse_config
from specserve.core.runtime import Request, check_room
from specserve.engine.load import load_engine
from support import add_request, drafted_by

PROMPT = [5, 9, 14, 3]
BATCH = {"workload": "batch", "is_background": True}


class Driven:
    def __init__(self, tiny, drafter=None, **settings):
        own = drafted_by(tiny, quantization="none", **drafter or {})  # always right, while its cache is
        self.config = parse_config(
            {"model": str(tiny), "speculative_config": own, "max_num_batched_tokens": 16, **settings}
        )
        self.engine, self._ids = load_engine(self.config), count()
        self.draft_rows = []
        model = self.engine._speculator.drafters["draft_model"]._model
        forward = model.forward
        model.forward = lambda rows: self.draft_rows.append(sum(len(s.tokens) for s in rows)) or forward(rows)

    def add(self, max_tokens, prompt=PROMPT, **fields):
        return add_request(
            self.engine, id=str(next(self._ids)), prompt=prompt, max_tokens=max_tokens, **fields
        )

    def step(self, times=10**6):
        for _ in range(times):
            if self.engine.is_idle:
                break
            self.engine._speculator.controller.clock.now += 1
            self.engine.step()

    def solo(self, max_tokens, prompt=PROMPT):
        events = self.add(max_tokens, prompt)
        self.step()
        return ids_of(events)


def ids_of(events):
    return [token for event in events for token in event.token_ids]


@pytest.mark.parametrize("length", [-1, 3])
def test_load_comes_and_goes_and_the_drafter_recovers(tiny, length):
    driven = Driven(tiny, {"disable_by_batch_size": 2, "num_speculative_tokens": length})
    expected = driven.solo(480)
    long, late = driven.add(480, methods=["draft_model"]), None
    for _ in range(3):
        for _ in range(5):
            driven.add(40)
        driven.step(3)
        driven.draft_rows.clear()
        late = late or driven.add(480, methods=["draft_model"])  # starts while the gate is shut
        driven.step(35)
        assert (driven.draft_rows, long[-1].gate_reason) == ([], "load")
        before = len(long), long[-1].counts
        driven.step(24)
        assert len(long) == before[0] + 24  # catching up holds no stream back
        assert max(driven.draft_rows) <= 16
        assert long[-1].counts.accepted - before[1].accepted > 5
    driven.step()
    assert ids_of(long) == ids_of(late) == expected
    if length == 3:
        assert [0 < each[-1].counts.accepted == each[-1].counts.drafted for each in (long, late)] == [
            True
        ] * 2


def test_one_token_requests_do_not_shut_the_gate(tiny):
    driven = Driven(tiny, {"disable_by_batch_size": 1, "num_speculative_tokens": 2})
    events = driven.add(200, methods=["draft_model"])
    for _ in range(60):
        driven.add(1)
        driven.step(1)
    assert (events[-1].gate_reason, events[-1].counts.accepted) == ("", 2 * 59)


def test_the_operators_switch_reaches_a_running_request(tiny):
    driven = Driven(tiny, {"num_speculative_tokens": 2})
    expected, events = driven.solo(200), driven.add(200, methods=["draft_model"], overrides=True)
    for is_on in (True, False, True):
        driven.engine.update_policy(driven.config.policy.model_copy(update={"speculation": is_on}))
        driven.step(12)
    drafted = [after.counts.drafted > before.counts.drafted for before, after in pairwise(events)]
    assert (drafted, events[-1].gate_reason) == ([True] * 11 + [False] * 12 + [True] * 12, "operator")
    driven.step()
    assert ids_of(events) == expected


def test_batch_work_takes_what_is_left_and_does_not_shut_the_gate(tiny):
    driven = Driven(tiny, {"disable_by_batch_size": 2, "num_speculative_tokens": 4})
    batch = [driven.add(100, **BATCH) for _ in range(12)]
    driven.step(10)
    assert min(map(len, batch)) >= 8  # alone, all run
    own = driven.add(200, methods=["draft_model"])
    driven.step(2)
    before = list(map(len, batch))
    driven.step(20)
    assert (own[-1].gate_reason, own[-1].counts.accepted) == ("", 4 * 21)
    assert [len(events) - was for events, was in zip(batch, before, strict=True)] == [20] + [0] * 11


@pytest.mark.parametrize(
    "limits", [{"max_num_seqs": 3}, {"kv_cache_memory_bytes": 3 * 64 * 384 * 2, "max_model_len": 64}]
)
def test_batch_work_gives_way_and_resumes_with_the_same_text(tiny, limits):
    driven = Driven(tiny, {"num_speculative_tokens": 2}, **limits)
    prompts = [[token] * 3 for token in (1, 2, 3)]
    expected = [driven.solo(60, prompt) for prompt in prompts]
    batch = [driven.add(60, prompt, methods=["draft_model"], **BATCH) for prompt in prompts]
    driven.step(10)
    assert driven.engine.status().running == 3
    urgent = [driven.add(9), driven.add(9)]
    driven.step(1)
    assert (list(map(len, urgent)), driven.engine.status().waiting) == ([1, 1], 2)
    driven.step()
    assert list(map(ids_of, batch)) == expected
    assert all(events[-1].counts.accepted == events[-1].counts.drafted for events in batch)
    assert driven.engine.status().free_blocks == driven.engine.status().total_blocks


@pytest.mark.parametrize("slots", [1, 4])
def test_batch_work_waits_but_is_never_starved(tiny, slots):
    driven = Driven(tiny, max_num_seqs=slots)
    batch = driven.add(20, PROMPT * 5, **BATCH)
    urgent = deque(driven.add(3) for _ in range(200))
    driven.step(3)
    assert (len(urgent[0]), batch) == (3, [])
    driven.step(80)
    assert (batch[-1].finish_reason, urgent[-1]) == ("length", [])


def test_batch_work_cannot_fill_the_queue():
    check_room(Request(id="", prompt=PROMPT, max_tokens=1), in_flight=7, max_in_flight=8)
    with pytest.raises(Unavailable, match="queue"):
        check_room(Request(id="", prompt=PROMPT, max_tokens=1, **BATCH), in_flight=6, max_in_flight=8)


def test_batch_work_drafts_only_while_it_is_alone(tiny):
    driven = Driven(tiny)
    batch = [
        driven.add(400, methods=["draft_model"], num_draft_tokens=length, **BATCH) for length in (None, 8)
    ]
    driven.step(5)
    before = [events[-1].counts.drafted for events in batch]
    own = driven.add(300, PROMPT * 6, methods=["draft_model"])
    driven.step(12)
    assert (sum(before) > 0, own[-1].gate_reason, own[-1].counts.accepted > 5) == (True, "", True)
    assert ([events[-1].counts.drafted for events in batch], batch[0][-1].gate_reason) == (before, "load")


def test_where_clients_may_not_dictate_a_length_is_only_a_limit(tiny):
    with LLM(tiny, drafted_by(tiny, quantization="none"), allow_request_override=False) as llm:
        (alone,) = llm.generate("t1", SamplingParams(max_tokens=40, num_draft_tokens=1))
        crowd = llm.generate(["t1"] * 8, SamplingParams(max_tokens=200, num_draft_tokens=16))
    assert 10 < alone.total_draft_tokens < alone.num_target_passes
    assert sum(result.total_draft_tokens for result in crowd) < 8 * 100
