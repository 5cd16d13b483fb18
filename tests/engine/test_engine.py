"""The step, the scheduler and the runtime, with tiny models and scripted drafters."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from specserve import LLM, InvalidRequest, SamplingParams, Unavailable
from specserve.core.config import Policy, parse_config
from specserve.core.draft import Draft
from specserve.core.methods import DrafterConfig, parse_drafter
from specserve.core.runtime import Capabilities, DraftCounts, Request, Sampling
from specserve.core.sampling import Sampler
from specserve.drafters.base import Candidate, Drafter, LoadedModel, Query
from specserve.drafters.draft_model import ModelDrafter
from specserve.engine.engine import Engine
from specserve.engine.guides.pool import Guides
from specserve.engine.load import load_engine
from specserve.engine.runner import HostRunner
from specserve.engine.runtime import NativeRuntime
from specserve.engine.scheduler import Scheduler
from specserve.engine.sequence import Sequence
from specserve.engine.speculator import Speculator
from specserve.policy.controller import Controller
from support import (
    NGRAM,
    VOCAB,
    FixedCost,
    add_request,
    chain,
    drafted_by,
    network_of,
    open_model,
    save_tiny,
    words,
)

PROMPT = [5, 9, 14, 3]


class Scripted(Drafter):
    """Drafts what `script(tokens so far, length)` returns."""

    def __init__(self, script):
        self.script, self.calls = script, []

    def propose(self, queries):
        def below(draft, parent):
            nodes = [node for node, above in enumerate(draft.parents) if above == parent]
            return [Candidate(draft.tokens[node], 0.9, below(draft, node)) for node in nodes]

        return [below(self.script(list(query.request.tokens), query.max_depth), -1) for query in queries]

    def start(self, request, num_computed):
        self.calls.append(("start", request.request.cache_salt))

    def commit(self, request, tokens):
        assert request.tokens[-len(tokens) :] == tokens
        self.calls.append(tokens)

    def finish(self, request):
        self.calls.append("finish")


def scripted_engine(tiny, script=None, blocks=16, max_num_seqs=4, **others):
    """Rows cost nothing, so every candidate is verified."""
    drafters = {name: Scripted(each) for name, each in ({"script": script} | others).items()}
    controller = Controller(Policy(drafters=dict.fromkeys(drafters, DrafterConfig(method="ngram"))))
    speculator = Speculator(drafters, controller, {"target": FixedCost({1: 1, 2: 1})})
    runner = HostRunner(open_model(tiny, "numba", threads=1))
    scheduler, guides = Scheduler(blocks, max_num_seqs, 16), Guides(None, max_num_seqs)
    return Engine(runner, speculator, scheduler, guides, Capabilities(512, VOCAB))


def add(engine, name="a", prompt=PROMPT, **fields):
    return add_request(engine, id=name, prompt=prompt, **fields)


def finish(engine):
    while not engine.is_idle:
        engine.step()


def decode(engine, **fields):
    events = add(engine, **fields)
    finish(engine)
    return ids_of(events), events[-1]


def ids_of(events):
    return [token for event in events for token in event.token_ids]


@pytest.fixture(scope="module")
def truth(tiny):
    return PROMPT + decode(scripted_engine(tiny), max_tokens=500)[0]


@pytest.mark.parametrize(("chance", "length"), [(0.0, 4), (0.5, 2), (0.7, 4), (0.9, 6), (1.0, 5)])
def test_tokens_per_pass_follow_the_formula(tiny, truth, chance, length):
    rng = np.random.default_rng(0)

    def right_by_chance(tokens, count):
        coming = truth[len(tokens) : len(tokens) + count]
        return chain([token if rng.random() < chance else (token + 1) % VOCAB for token in coming])

    engine, tokens, passes = scripted_engine(tiny, right_by_chance), 0, 0
    for _ in range(12):
        ids, last = decode(engine, max_tokens=500, methods=["script"], num_draft_tokens=length)
        assert PROMPT + ids == truth
        assert last.counts.passes + last.counts.accepted == 500
        tokens, passes = tokens + 499, passes + last.counts.passes - 1  # the first pass ends the prefill
    expected = length + 1 if chance == 1 else (1 - chance ** (length + 1)) / (1 - chance)
    assert tokens / passes == pytest.approx(expected, rel=0.04)


def test_a_tree_with_the_right_token_in_the_last_sibling(tiny, truth):
    def tree(tokens, count):
        if count < 6:
            return Draft()
        a, b = truth[len(tokens) : len(tokens) + 2]
        wrong = [(token + shift) % VOCAB for token in (a, b) for shift in (1, 2)]
        return Draft((wrong[0], b, wrong[1], a, wrong[2], b), (-1, 0, -1, -1, 3, 3))

    engine = scripted_engine(tiny, tree)
    engine._speculator._throughput.rate = lambda load: 0  # No step is left without drafts.
    ids, last = decode(engine, max_tokens=205, methods=["script"], num_draft_tokens=6)
    assert PROMPT + ids == truth[:209]
    assert last.counts.drafted == last.counts.accepted == 2 * 66  # A tree counts its depth.


@pytest.mark.parametrize("methods", [["script", "short"], ["short", "script"]])
def test_of_two_free_drafters_the_more_promising_one_wins(tiny, truth, methods):
    def right(most):
        return lambda tokens, count: chain(truth[len(tokens) :][: min(most, count)])

    events = add(engine := scripted_engine(tiny, right(4), short=right(1)), max_tokens=11, methods=methods)
    finish(engine)
    assert [(event.method, len(event.token_ids)) for event in events] == [
        ("", 1),
        ("script", 5),
        ("script", 5),
    ]


def test_a_drafter_hears_of_a_requests_scope_its_tokens_and_its_end(tiny, truth):
    engine = scripted_engine(tiny, lambda tokens, count: chain(truth[len(tokens) :][:2]))
    decode(engine, max_tokens=7, methods=["script"], cache_salt="mine")
    calls = engine._speculator.drafters["script"].calls
    assert calls == [("start", "mine"), truth[4:5], truth[5:8], truth[8:11], "finish"]


@pytest.mark.parametrize("hook", ["start", "commit", "finish"])
def test_a_hook_that_raises_fails_no_request(tiny, truth, hook):
    engine = scripted_engine(tiny, lambda tokens, count: Draft())
    setattr(engine._speculator.drafters["script"], hook, lambda *_: 1 / 0)
    ids, last = decode(engine, max_tokens=7, methods=["script"])
    assert (ids, last.gate_reason) == (truth[4:11], "" if hook == "finish" else "fault")


@pytest.mark.parametrize("token", [-1, VOCAB])
def test_a_draft_outside_the_vocabulary_fails_no_request(tiny, truth, token):
    engine = scripted_engine(tiny, lambda tokens, count: chain([truth[len(tokens)], token]))
    ids, last = decode(engine, max_tokens=7, methods=["script"])
    assert (ids, last.gate_reason) == (truth[4:11], "fault")


def test_a_rejected_eos_ends_nothing(tiny, truth):
    eos = min(set(range(VOCAB)) - set(truth[:24]))
    engine = scripted_engine(tiny, lambda tokens, count: chain([truth[len(tokens)], eos, eos][:count]))
    ids, last = decode(engine, max_tokens=20, stop_ids=[eos], methods=["script"], num_draft_tokens=3)
    assert (PROMPT + ids, last.finish_reason) == (truth[:24], "length")
    assert last.counts.drafted > last.counts.accepted > 0


def test_a_request_that_does_not_fit_waits_its_turn(tiny, truth):
    engine = scripted_engine(tiny, blocks=3)
    first, second, third = (
        add(engine, name, max_tokens=size) for name, size in (("a", 100), ("b", 100), ("c", 9))
    )
    for _ in range(50):
        engine.step()
    assert (len(first), second, third) == (50, [], [])  # the third would fit, but does not overtake
    assert (engine.status().running, engine.status().waiting, engine.status().free_blocks) == (1, 2, 1)
    finish(engine)
    assert ids_of(first) == ids_of(second) == truth[4:104]
    assert ids_of(third) == truth[4:13]
    assert engine.status().free_blocks == 3


def test_a_long_prompt_is_read_in_chunks_between_a_neighbours_tokens(tiny, truth):
    engine = scripted_engine(tiny)
    neighbour = add(engine, max_tokens=50)
    engine.step()
    long = add(engine, "long", truth[:160], max_tokens=5)
    for _ in range(10):
        assert not long
        engine.step()
    assert (len(neighbour), len(long)) == (11, 1)
    finish(engine)
    assert ids_of(long) == truth[160:165]


@pytest.mark.parametrize("steps", [0, 1, 12], ids=["queued", "in prefill", "decoding"])
def test_cancelling_frees_everything(tiny, tiny_draft, truth, steps):
    settings = {
        "model": str(tiny),
        "speculative_config": drafted_by(tiny_draft),
        "max_num_batched_tokens": 16,
    }
    engine = load_engine(parse_config(settings))
    events = add(engine, prompt=truth[:100], max_tokens=300, methods=["draft_model"])
    for _ in range(steps):
        engine.step()
    engine.cancel("a")
    engine.cancel("a")
    assert (events[-1], events.count(None), engine.is_idle) == (None, 1, True)
    assert engine.status().free_blocks == engine.status().total_blocks
    assert not engine._speculator.drafters["draft_model"]._cursors


def test_staggered_requests_each_equal_their_solo_run(tiny_llm):
    kinds = [{}, {"temperature": 1.5, "seed": 1}, {"temperature": 0.7, "seed": 2}, {"speculation": "off"}] * 2
    jobs = [
        (words(range(n, 2 + 6 * n)), SamplingParams(max_tokens=250 + 20 * n, num_draft_tokens=2, **kind))
        for n, kind in enumerate(kinds)
    ]
    solo = [tiny_llm.generate(*job)[0] for job in jobs]

    def staggered(n):
        time.sleep(0.005 * n)
        return tiny_llm.generate(*jobs[n])[0]

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(staggered, range(8)))
    assert [result.outputs for result in together] == [result.outputs for result in solo]
    assert [result.gate_reason for result in together] == ["", "temperature", "", "requested"] * 2
    assert [result.total_accepted_draft_tokens > 0 for result in together] == [True, False, True, False] * 2


@pytest.mark.parametrize("method", ["ngram", "draft_model", "auto"])
def test_a_slot_keeps_nothing_of_the_last_request(tiny, tiny_draft, truth, method):
    llm = LLM(tiny, [NGRAM, drafted_by(tiny_draft)], max_num_seqs=1)
    params = SamplingParams(max_tokens=90, speculation=method, num_draft_tokens=4)
    first, _, again = llm.generate([words(truth[:40] * 2), words(range(45)), words(truth[:40] * 2)], params)
    assert first == again
    assert first.total_accepted_draft_tokens > 0


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "seed": 5}, {"temperature": 0.9}])
def test_the_target_as_its_own_draft_is_always_right(tiny, options):
    """So the drafter's cache, its share of the noise and its probabilities are all the target's."""
    llm = LLM(tiny, drafted_by(tiny, quantization="none"), max_num_batched_tokens=16)
    (result,) = llm.generate(words(range(45)), SamplingParams(max_tokens=101, num_draft_tokens=4, **options))
    assert (result.total_draft_tokens, result.total_accepted_draft_tokens, result.num_target_passes) == (
        80,
        80,
        21,
    )


def test_a_drafter_that_sat_out_some_steps_keeps_no_wrong_guess(tiny):
    def started(tokens):
        request = Request(id="a", prompt=PROMPT, max_tokens=9)
        loaded = LoadedModel(open_model(tiny, "numba"), network_of(tiny), 64)
        drafter = ModelDrafter(parse_drafter({"model": str(tiny)}), loaded)
        drafter.start(sequence := Sequence(request, print, Sampler(request, VOCAB), list(tokens), 64, [0]), 0)
        return drafter, sequence

    def propose(drafter, sequence):
        found = []
        for _ in range(4):
            ((best,),) = drafter.propose(
                [Query(sequence, [tuple(each.token for each in found)], 4, 1, False)]
            )
            found.append(best)
        return found

    drafter, sequence = started(PROMPT)
    right, wrong, *_ = (each.token for each in propose(drafter, sequence))
    for tokens in [right, (wrong + 1) % VOCAB, 7], [8], [9]:
        sequence.tokens += tokens
        drafter.commit(sequence, tokens)
    assert drafter.num_computed(sequence) == len(PROMPT) + 1
    assert propose(drafter, sequence) == propose(*started(sequence.tokens))


def test_a_drafter_with_a_shorter_window(tmp_path, tiny, truth):
    llm = LLM(tiny, drafted_by(save_tiny(tmp_path, max_position_embeddings=64)))
    for start, count, reason in ((40, 20, ""), (40, 60, "context"), (64, 20, "context")):
        (result,) = llm.generate(words(truth[:start]), SamplingParams(max_tokens=count, num_draft_tokens=8))
        assert result.outputs[0].token_ids == truth[start : start + count]
        assert (result.gate_reason, result.total_draft_tokens > 0) == (reason, start < 64)


def test_the_counters_of_drafts_that_are_right_right_wrong_right(tiny, truth):
    def script(tokens, count):
        first, second, third, fourth = truth[len(tokens) : len(tokens) + 4]
        return chain([first, second, (third + 1) % VOCAB, fourth])

    engine = scripted_engine(tiny, script)
    events = add(engine, max_tokens=99, methods=["script"], num_draft_tokens=4)
    for _ in range(21):
        engine.step()
    ((_, figures),) = engine.status().lanes
    assert events[-1].counts == DraftCounts(passes=21, drafted=80, accepted=40)
    assert (figures.acceptance_rate, figures.tokens_per_pass, figures.first_token_acceptance) == (0.5, 3, 1)


def test_the_queue_has_a_bound(tiny, truth):
    release = threading.Event()

    def slow(tokens, count):
        release.wait()
        return Draft()

    runtime = NativeRuntime(scripted_engine(tiny, slow, max_num_seqs=1), max_in_flight=2)
    running = runtime.submit(Request(id="a", prompt=PROMPT, max_tokens=9, methods=["script"]))
    with pytest.raises(InvalidRequest, match="in use"):
        runtime.submit(Request(id="a", prompt=PROMPT, max_tokens=9))
    waiting = runtime.submit(Request(id="b", prompt=PROMPT, max_tokens=9, sampling=Sampling()))
    with pytest.raises(Unavailable, match="queue"):
        runtime.submit(Request(id="c", prompt=PROMPT, max_tokens=9))
    release.set()
    assert ids_of(running) == ids_of(waiting) == truth[4:13]
    runtime.close()
    with pytest.raises(Unavailable, match="shut down"):
        runtime.submit(Request(id="d", prompt=PROMPT, max_tokens=9))
