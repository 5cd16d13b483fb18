"""The prefix cache saves passes, and changes neither the text nor the drafts."""

import numpy as np
import pytest

from random_heads import METHODS
from specserve.core.config import parse_config
from specserve.engine.load import load_engine
from support import VOCAB, add_request, drafted_by

PREFIX = np.random.default_rng(0).integers(VOCAB, size=256).tolist()
A, B = [1, 2, 3], [4, 5, 6, 7]


@pytest.fixture
def start(deep, deep_heads):
    def start(**settings):
        heads = [each.entry(num_speculative_tokens=3, max_tree_nodes=20) for each in deep_heads.values()]
        settings |= {"model": str(deep), "speculative_config": [drafted_by(deep), *heads], "num_threads": 1}
        return load_engine(parse_config(settings))

    return start


def run(engine, prompt, max_tokens=20, **fields):
    """The ids with their log-probabilities, the draft counts, and how many tokens came from the cache."""
    events = add_request(
        engine, id="a", prompt=prompt, max_tokens=max_tokens, return_log_probs=True, **fields
    )
    while not engine.is_idle:
        engine.step()
    text = [pair for event in events for pair in zip(event.token_ids, event.log_probs, strict=True)]
    return text, events[-1].counts, events[-1].num_cached_tokens


def test_a_request_without_a_scope_neither_finds_nor_leaves_a_prefix(start):
    engine = start()
    assert [run(engine, PREFIX + A, cache_salt=None)[2] for _ in range(2)] == [0, 0]
    assert not engine._scheduler.pool.kept
    assert [run(engine, PREFIX + A, cache_salt=salt)[2] for salt in ("", None, "")] == [0, 0, 256]


@pytest.mark.parametrize("method", ["draft_model", *METHODS])
def test_one_prefix_with_ending_a_then_b_then_a(start, method):
    warm, cold = start(), start(enable_prefix_caching=False)
    cached = []
    for ending in (A, B, A, A[:1]):
        ours, theirs = (
            run(each, PREFIX + ending, methods=[method], num_draft_tokens=3) for each in (warm, cold)
        )
        assert (ours[:2], theirs[2], ours[1].accepted > 0) == (theirs[:2], 0, True)
        cached.append(ours[2])
    assert cached == [0, 192, 256, 256]  # the fourth block's key includes the ending's first token


def test_a_drafter_reads_a_prefix_that_it_has_not_seen(deep):
    exact_copy = drafted_by(deep, quantization="none")
    engine = load_engine(parse_config({"model": str(deep), "speculative_config": [exact_copy]}))
    plain, _, _ = run(engine, PREFIX + A, max_tokens=60)
    text, counts, cached = run(engine, PREFIX + A, max_tokens=60, methods=["draft_model"], num_draft_tokens=3)
    assert (text, cached) == (plain, 256)
    assert counts.accepted == counts.drafted > 20


def test_an_earlier_turn_a_salt_and_an_idle_server(start):
    engine = start()
    first, _, _ = run(engine, A, max_tokens=140, methods=["eagle"])
    turn = [*A, *(token for token, _ in first), *B]
    text, _, cached = run(engine, turn)
    assert (cached, run(engine, turn, cache_salt="other")[::2]) == (128, (text, 0))
    engine.release_cache(prefixes_too=True)
    assert run(engine, turn)[::2] == (text, 0)


def test_an_idle_server_keeps_the_memory_of_its_prefixes_alone(start):
    engine = start()
    first = run(engine, PREFIX + A, methods=["eagle3"], num_draft_tokens=3)
    cache = engine._runner._model._cache
    assert [bool(block.any()) for block in cache._keys[:5]] == [True] * 5
    engine.release_cache(prefixes_too=False)
    assert [bool(block.any()) for block in cache._keys[:5]] == [True] * 4 + [False]
    assert run(engine, PREFIX + A, methods=["eagle3"], num_draft_tokens=3) == (*first[:2], 256)


def test_a_request_that_gives_way_does_not_count_its_own_work_as_cached(start):
    engine = start(max_num_seqs=2)
    add_request(engine, id="oldest", prompt=A, max_tokens=30, is_background=True)
    events = add_request(engine, id="late", prompt=PREFIX + PREFIX[:99], max_tokens=2, is_background=True)
    for _ in range(3):
        engine.step()
    run(engine, B)
    assert events[-1].num_cached_tokens == 0


def test_the_least_recently_used_prefix_goes_first(start):
    engine = start(max_model_len=256, max_num_seqs=1)  # five blocks, of which a request takes three
    prompts = [[first, *PREFIX[:70]] for first in range(4)]
    order = [0, 1, 2, 0, 3, 0, 1]
    assert [run(engine, prompts[at])[2] for at in order] == [0, 0, 0, 64, 0, 64, 0]
