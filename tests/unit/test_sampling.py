import numpy as np
import pytest
import torch
import transformers

from specserve.core.draft import Draft
from specserve.core.lookup import Match, look_up
from specserve.core.options import Sampling
from specserve.core.runtime import Request
from specserve.core.sampling import Sampler, draw
from specserve.core.verify import verify
from support import chain


def sampler(prompt=(0,), vocab_size=4, **options):
    return Sampler(
        Request(id="", prompt=list(prompt), max_tokens=9, sampling=Sampling(**options)), vocab_size
    )


def peaks(*tokens):
    return np.eye(6, dtype=np.float32)[list(tokens)]


class Always:
    def __init__(self, value):
        self.random = lambda: value


@pytest.mark.parametrize("top_k", [0, 1, 40, 5000])
@pytest.mark.parametrize("top_p", [1e-9, 0.5, 0.97, 1.0])
@pytest.mark.parametrize("min_p", [0.0, 0.1])
def test_filters_agree_with_transformers(top_k, top_p, min_p):
    logits = np.random.default_rng(0).normal(scale=2, size=1000).astype(np.float32)
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(0.7),
            transformers.TopKLogitsWarper(top_k or 1000),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    expected = warpers(None, torch.tensor(logits).double()[None])[0].softmax(0)
    probs = sampler(temperature=0.7, top_k=top_k, top_p=top_p, min_p=min_p).probs(logits, [])
    np.testing.assert_allclose(probs, expected, atol=1e-12)


def test_ties_go_to_the_lowest_id():
    logits = np.array([0, 1, 1, 1], np.float32)
    assert sampler().pick(logits, []) == 1
    assert sampler(temperature=1, top_k=2).probs(logits, []).tolist() == [0, 0.5, 0.5, 0]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("temperature", [1e-40, 5e-324])
def test_a_tiny_temperature_is_greedy(temperature):
    assert sampler(temperature=temperature).pick(np.array([1, 3, 2], np.float32), []) == 1


def test_a_huge_temperature_keeps_the_order_for_top_k():
    assert sampler(temperature=3e38, top_k=1).pick(np.array([1, 3, 2], np.float32), []) == 1


def test_presence_and_frequency_count_the_output_and_the_branch_but_not_the_prompt():
    penalised = sampler([0], presence_penalty=1, frequency_penalty=0.25)
    penalised.commit([1, 2])
    assert penalised.scores(np.zeros(4, np.float32), [2]).tolist() == [0, -1.25, -1.5, 0]


@pytest.mark.parametrize("uniform", [0.0, 1 - 2**-53])
def test_a_token_of_weight_zero_is_never_drawn(uniform):
    assert draw(np.array([0, 0.1, 0.2, 0]), Always(uniform)) in (1, 2)


@pytest.mark.parametrize(
    ("draft", "logits", "tokens", "path"),
    [
        (Draft(), peaks(4), [4], []),
        (chain([1, 2]), peaks(1, 2, 3), [1, 2, 3], [0, 1]),
        (chain([1, 5, 3]), peaks(1, 2, 3, 4), [1, 2], [0]),
        (Draft((5, 2, 1, 2), (-1, 0, -1, 2)), peaks(1, 0, 0, 2, 4), [1, 2, 4], [2, 3]),
    ],
)
def test_matching(draft, logits, tokens, path):
    assert verify(logits, draft, sampler()) == (tokens, path)


@pytest.mark.parametrize(("uniform", "tokens"), [(0.0, [0, 0]), (0.62, [0, 1]), (0.63, [1])])
def test_rejection_accepts_under_the_ratio_and_otherwise_draws_from_the_residual(uniform, tokens):
    even = sampler(temperature=1)
    even.rng = Always(uniform)
    draft = chain([0], probs=[np.array([0.8, 0.2])])  # the ratio is 0.5 / 0.8
    assert verify(np.zeros((2, 2), np.float32), draft, even).tokens == tokens


def test_rejection_never_accepts_what_the_target_rules_out():
    top = sampler(temperature=1, top_k=1)
    top.rng = Always(0.0)
    assert verify(peaks(3, 3), chain([0], probs=[np.full(6, 1 / 6)]), top).tokens == [3]


@pytest.mark.parametrize(
    ("tokens", "shortest", "guess", "length"),
    [
        ([1], 1, [], 0),
        ([1, 2, 3], 1, [], 0),
        ([1, 2, 7, 8, 9, 2, 5, 1, 2], 1, [7, 8, 9], 2),  # the longer match beats the later one
        ([2, 7, 0, 2, 5, 6, 1, 2], 1, [5, 6, 1], 1),  # the later of equals
        ([2, 7, 0, 2], 2, [], 0),
        ([4, 4], 1, [4, 4, 4], 1),  # a loop goes on past the end
    ],
)
def test_lookup(tokens, shortest, guess, length):
    assert look_up(tokens, shortest, 4, count=3) == Match(guess, length)


def test_the_longest_ngram_bounds_the_choice_but_not_the_measured_length():
    tokens = [1, 2, 3, 7, 0, 2, 3, 8, 1, 2, 3]
    assert [look_up(tokens, 1, longest, count=1) for longest in (1, 3)] == [Match([8], 2), Match([7], 3)]


def test_noise_that_shaped_a_draft_is_used_however_the_step_ends():
    """Here a step goes on only if the next guess is token 0. Fresh noise after a stop would favour it."""
    logits, picked = np.zeros(4, np.float32), []
    for _ in range(2000):
        unseeded = sampler(temperature=1)
        guess = unseeded.ranking(logits, [3]).argmax()
        if guess != 0:
            unseeded.commit([3])
        assert not unseeded.may_draw_ahead
        picked.append(unseeded.pick(logits, [3] if guess == 0 else []))
    assert np.bincount(picked).tolist() == pytest.approx([500] * 4, abs=110)
