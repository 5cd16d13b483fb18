"""Speculation changes no token, and no distribution."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch

from specserve import LLM, SamplingParams
from specserve.core import verify
from specserve.core.sampling import draw
from support import (
    EVERY_TOKEN,
    LOOP,
    NGRAM,
    SMALL,
    VOCAB,
    assert_greedy_like_reference,
    drafted_by,
    fit_of_tokens_2_and_3,
    reference,
    reference_logits,
    words,
)

METHODS = ["ngram", "draft_model", "auto"]
TOPICS = ["rain", "a lighthouse", "prime numbers", "Paris", "bread"]
TASKS = [
    "Tell me about {}.",
    "Write a poem on {}.",
    "List three facts about {}.",
    "Repeat five times: I like {}.",
]


def all_ids(results):
    return [result.outputs[0].token_ids for result in results]


def test_greedy_ids_equal_plain_decodings_and_the_references(small_llm):
    prompts = [task.format(topic) for topic, task in zip(TOPICS * 2, TASKS * 2, strict=False)]

    def run(method):  # four at a time, which keeps the load gate open
        params = SamplingParams(max_tokens=24, speculation=method)
        return [
            result
            for at in range(0, len(prompts), 4)
            for result in small_llm.generate(prompts[at : at + 4], params, chat=True)
        ]

    plain = run("off")
    for result in plain:
        assert result.total_draft_tokens == 0
        assert_greedy_like_reference(SMALL, result.prompt_token_ids, result.outputs[0].token_ids)
    for method in METHODS:
        results = run(method)
        assert all_ids(results) == all_ids(plain)
        assert (
            0
            < sum(r.total_accepted_draft_tokens for r in results)
            < sum(r.total_draft_tokens for r in results)
        )


@pytest.mark.parametrize(("backend", "length"), [*(("numba", n) for n in (None, 1, 3, 8, 64)), ("torch", 3)])
def test_any_draft_length_gives_the_references_ids(tiny, tiny_draft, backend, length):
    llm = LLM(tiny, [NGRAM, drafted_by(tiny_draft)], backend=backend, max_num_batched_tokens=16)
    prompts = [words(np.random.default_rng(size).integers(VOCAB, size=size)) for size in (1, 17, 63, 64, 130)]
    for method in METHODS:
        results = llm.generate(
            prompts, SamplingParams(max_tokens=80, speculation=method, num_draft_tokens=length)
        )
        assert sum(result.total_draft_tokens for result in results) > 0 or (method, length) == ("ngram", None)
        for result in results:
            assert len(result.outputs[0].token_ids) == 80
            assert_greedy_like_reference(tiny, result.prompt_token_ids, result.outputs[0].token_ids)


@pytest.mark.parametrize("bits", ["int8", "int4"])
def test_a_quantised_target_is_exact_against_its_own_plain_decoding(tiny, tiny_draft, bits):
    rounded, whole = (
        LLM(tiny, [NGRAM, drafted_by(tiny_draft, quantization=bits)], quantization=each)
        for each in (bits, "none")
    )
    prompts = [words(np.random.default_rng(size).integers(VOCAB, size=size)) for size in (1, 17, 130)]

    def run(llm, method):
        params = SamplingParams(max_tokens=60, speculation=method, num_draft_tokens=4, return_log_probs=True)
        results = llm.generate(prompts, params)
        assert any(result.total_accepted_draft_tokens for result in results) == (method != "off")
        return [(result.outputs[0].token_ids, result.outputs[0].log_probs) for result in results]

    assert run(whole, "off") != run(rounded, "off") == run(rounded, "draft_model") == run(rounded, "auto")


def fit(llm, tiny, method, seeded=False, runs=3000):
    options = {"temperature": 0.8, "top_k": 3, "max_tokens": 4, "speculation": method, "num_draft_tokens": 2}
    params = [SamplingParams(**options, seed=run if seeded else None) for run in range(runs)]
    results = llm.generate([words(EVERY_TOKEN)] * runs, params)
    assert sum(result.total_draft_tokens for result in results) >= (0 if method == "off" else 2 * runs)
    return fit_of_tokens_2_and_3(tiny, all_ids(results))


@pytest.mark.parametrize(
    ("method", "seeded"), [("draft_model", False), ("off", False), ("ngram", False), ("draft_model", True)]
)
@pytest.mark.slow
def test_sampling_fits_the_enumerated_probabilities(tiny_llm, tiny, method, seeded):
    assert fit(tiny_llm, tiny, method, seeded) > 1e-6


@pytest.mark.slow
def test_sampling_fits_while_requests_compete_for_rows(tiny, tiny_draft):
    """Lengths are dynamic here, and three requests share the few cheap rows."""
    params = SamplingParams(temperature=0.8, top_k=3, max_tokens=5, speculation="draft_model")
    with LLM(tiny, drafted_by(tiny_draft), max_num_seqs=3) as llm:
        results = llm.generate([words(EVERY_TOKEN)] * 2000, params)
    assert len({result.total_draft_tokens for result in results}) > 1
    assert fit_of_tokens_2_and_3(tiny, all_ids(results)) > 1e-6


@pytest.mark.slow
def test_a_wrong_rule_fails_the_same_test(tiny_llm, tiny, monkeypatch):
    def resamples_from_the_target(logits, draft, sampler):
        tokens = []
        for token, draft_probs in zip(draft.tokens, draft.probs, strict=True):
            if sampler.rng.random() * draft_probs[token] >= sampler.probs(logits[len(tokens)], tokens)[token]:
                break
            tokens.append(token)
        last = draw(sampler.probs(logits[len(tokens)], tokens), sampler.rng)
        return verify.Verdict([*tokens, last], list(range(len(tokens))))

    monkeypatch.setattr(verify, "by_rejection", resamples_from_the_target)
    assert fit(tiny_llm, tiny, "draft_model") < 1e-6


@pytest.mark.parametrize("seed", [0, 7])
def test_a_seed_gives_one_text_with_any_method_and_load(small_llm, seed):
    options = {"temperature": 0.9, "top_p": 0.95, "max_tokens": 20}
    (alone,) = all_ids(small_llm.generate(LOOP[:60], SamplingParams(**options, seed=seed, speculation="off")))
    for method, length in itertools.product(METHODS, [None, 4]):
        own = SamplingParams(**options, seed=seed, speculation=method, num_draft_tokens=length)
        others = [SamplingParams(**options)] * (7 if length else 0)
        result, *_ = small_llm.generate([LOOP[:60], *["Once upon"] * len(others)], [own, *others])
        assert result.outputs[0].token_ids == alone
        assert result.total_draft_tokens > 0


@pytest.mark.slow
def test_other_seeds_and_no_seed_give_other_texts(tiny_llm, tiny):
    params = [
        SamplingParams(temperature=0.9, max_tokens=30, seed=seed) for seed in (0, 7, 2**64 - 1, None, None)
    ]
    assert len({tuple(ids) for ids in all_ids(tiny_llm.generate(["t1"] * 5, params))}) == 5

    program = f"""
from specserve import LLM, SamplingParams
params = [SamplingParams(temperature=0.9, seed=seed) for seed in (0, None)]
for result in LLM({str(tiny)!r}).generate(["t1"] * 2, params):
    print(result.outputs[0].text)
"""
    first, second = (subprocess.check_output([sys.executable, "-c", program]).splitlines() for _ in range(2))
    assert first[0] == second[0]
    assert first[1] != second[1]


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5},
        {"presence_penalty": 1.0, "frequency_penalty": 0.5},
        {"temperature": 0.9, "seed": 3, "min_p": 0.3, "frequency_penalty": 1.0},
    ],
)
def test_options_reach_every_draft_position(tiny_llm, options):
    def run(method, **changes):
        params = SamplingParams(
            **{**options, **changes}, max_tokens=60, speculation=method, num_draft_tokens=5
        )
        return tiny_llm.generate(words([4, 5, 6]), params)

    plain = all_ids(run("off"))
    assert plain != all_ids(run("off", repetition_penalty=1, presence_penalty=0, frequency_penalty=0))
    for method in METHODS:
        assert all_ids(results := run(method)) == plain
        assert results[0].total_draft_tokens > 0


def test_repetition_penalty_is_transformers(tiny_llm, tiny):
    expected = reference(str(tiny)).generate(
        torch.tensor([[4, 5, 6]]), max_new_tokens=40, do_sample=False, repetition_penalty=1.5
    )
    results = tiny_llm.generate(words([4, 5, 6]), SamplingParams(max_tokens=40, repetition_penalty=1.5))
    assert all_ids(results) == expected[:, 3:].tolist()


def test_log_probs_are_the_targets_for_every_kind_of_token(tiny_llm, tiny):
    params = SamplingParams(
        max_tokens=40, return_log_probs=True, speculation="draft_model", num_draft_tokens=2
    )
    (result,) = tiny_llm.generate(words([4, 5, 6]), params)
    ids = result.outputs[0].token_ids
    expected = torch.tensor(reference_logits(tiny, [4, 5, 6, *ids])[2:-1]).log_softmax(-1)[range(40), ids]
    np.testing.assert_allclose(result.outputs[0].log_probs, expected, atol=1e-3)
    assert 0 < result.total_accepted_draft_tokens < result.total_draft_tokens
