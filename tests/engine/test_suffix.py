"""Drafts from earlier answers, which stay within their cache scope and their memory."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from specserve import LLM, SamplingParams
from specserve.core.lookup import match_confidence
from specserve.drafters import suffix
from specserve.drafters.base import Query
from specserve.drafters.suffix import History, SuffixDrafter
from specserve.policy import budget
from support import EVERY_TOKEN, NGRAM, drafted_by, fit_of_tokens_2_and_3


def request(prompt, answer=(), salt=""):
    tokens, asked = [*prompt, *answer], SimpleNamespace(prompt=prompt, cache_salt=salt)
    return SimpleNamespace(tokens=tokens, text=np.array(tokens, np.int32), request=asked)


def propose(text, answers=(), depth=2):
    drafter = SuffixDrafter(None, None)
    for answer in answers:
        drafter.finish(request([99], answer))
    return next(drafter.propose([Query(request(text), [()], depth, 4, False)]))


def shape(candidates):
    return {each.token: shape(each.children) for each in candidates}


@pytest.mark.parametrize(
    ("text", "answers", "expected"),
    [
        ([1, 2, 3], [], {}),
        ([1, 2, 3, 4, 2, 5, 1, 2], [], {3: {4: {}}}),
        ([1, 2, 5, 7, 1, 2], [[7, 1, 2, 3, 4]], {3: {4: {}}}),
        ([7, 1, 2, 5, 7, 1, 2], [[1, 2, 3, 4]], {5: {7: {}}}),
        ([8, 8], [], {8: {8: {}}}),
        ([1, 2], [[1, 2, 3], [4, 5]], {3: {}}),
        ([3, 4], [[1, 2, 3], [4, 5], [3, 4, 6]], {6: {}}),
        ([99], [[1, 2]], {}),
    ],
)
def test_the_longest_match_is_followed_to_the_end_of_its_answer(text, answers, expected):
    assert shape(propose(text, answers)) == expected


def test_counts_rank_the_tokens_and_make_them_surer():
    often, once = propose([1, 2], [[1, 2, 3], [1, 2, 3], [1, 2, 3], [1, 2, 4]])
    assert (often.token, once.token, often.confidence) == (3, 4, pytest.approx(3 * once.confidence))
    assert often.confidence > propose([1, 2], [[1, 2, 3]])[0].confidence == pytest.approx(match_confidence(2))


def test_memory_is_bounded_for_each_scope_and_for_all(monkeypatch):
    monkeypatch.setattr(suffix, "SCOPE_TOKENS", 1000)
    monkeypatch.setattr(suffix, "ALL_TOKENS", 5000)
    history = History()
    for number in range(300):
        history.add("steady", [number] * 9)
        history.add(f"once {number}", [1])
        assert history.size <= 5000
    assert history.of("steady")[[0, -2]].tolist() == [200, 299]
    assert [len(history.of(f"once {number}")) for number in (200, 299)] == [0, 2]
    history.add(None, [1])
    assert not len(history.of(None))


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "seed": 3}])
def test_an_earlier_answer_is_drafted_only_within_its_scope(tiny, options):
    params = SamplingParams(max_tokens=61, speculation="suffix", num_draft_tokens=5, **options)
    with LLM(tiny, num_threads=1) as llm:
        first, again, other = (llm.generate([5, 9], replace(params, cache_salt=salt))[0] for salt in "aab")
        (plain,) = llm.generate([5, 9], replace(params, speculation="off"))
    assert first.outputs == again.outputs == plain.outputs
    assert again.num_target_passes <= 13 < first.num_target_passes
    assert other == first


def test_under_auto_another_scope_drafts_as_on_a_fresh_server(tiny, tiny_draft, monkeypatch):
    """The host's timings belong to all, so they stand still here, and no step is spent on renewing them."""
    monkeypatch.setattr(budget, "_PLAIN_PERIOD", 10**6)
    with LLM(tiny, [NGRAM, {"method": "suffix"}, drafted_by(tiny_draft)], num_threads=1) as llm:
        params = (SamplingParams(max_tokens=61, temperature=0.9, seed=3, cache_salt=salt) for salt in "aab")
        first, again, other = (llm.generate([5, 9], each)[0] for each in params)
    assert again.num_target_passes < first.num_target_passes
    assert other == first


@pytest.mark.slow
def test_unseeded_answers_have_the_targets_distribution(tiny):
    params = SamplingParams(temperature=0.8, top_k=3, max_tokens=4)
    with LLM(tiny, max_num_seqs=2, num_threads=1) as llm:
        results = llm.generate([EVERY_TOKEN] * 600, params)
    assert sum(each.total_accepted_draft_tokens for each in results) > 200
    assert fit_of_tokens_2_and_3(tiny, [each.outputs[0].token_ids for each in results]) > 1e-4
