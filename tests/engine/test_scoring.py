"""What an evaluation harness asks for: the prompt's log-probabilities, token ids, and several choices."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from chat_families import PLAIN, save_family
from specserve import LLM, InvalidRequest, SamplingParams
from specserve.core.config import parse_config
from specserve.engine.load import load_engine
from specserve.engine.runner import HostRunner
from specserve.engine.runtime import NativeRuntime
from specserve.engine.scheduler import Scheduler
from specserve.frontend.choices import Choices
from specserve.frontend.frontend import Frontend
from specserve.frontend.generation import join
from support import BACKENDS, EVERY_TOKEN, NGRAM, VOCAB, drafted_by, reference_logits, settings_for, words

LONG = np.random.default_rng(0).integers(VOCAB, size=200).tolist()
SCORED = SamplingParams(max_tokens=0, prompt_log_probs=3)


def assert_scored_like_reference(model, result):
    ids, (first, *entries) = result.prompt_token_ids, result.prompt_log_probs
    expected = log_softmax(reference_logits(model, ids)[:-1], axis=1)
    assert (first["id"], first["logprob"]) == (ids[0], None)
    assert [entry["id"] for entry in entries] == ids[1:]
    for entry, row in zip(entries, expected, strict=True):
        assert entry["logprob"] == pytest.approx(row[entry["id"]], abs=1e-4)
        assert [top["id"] for top in entry["top_logprobs"]] == np.argsort(-row)[:3].tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("bytes"), PLAIN)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_prompt_is_scored_as_by_transformers_even_if_it_is_cached(model, backend):
    with LLM(model, [NGRAM], **settings_for(backend)) as llm:
        for prompt in (LONG, LONG, LONG[:1], LONG[:2], LONG[:65]):
            (result,) = llm.generate(prompt, SCORED)
            assert_scored_like_reference(model, result)
            assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([], "length")


@pytest.mark.parametrize("caching", [True, False])
def test_scoring_outlasts_preemption_and_changes_no_answer(model, monkeypatch, caching):
    preempted, grow = set(), Scheduler._grow

    def preempt_in_the_prompt_and_after_it(scheduler, is_early):
        has_grown = grow(scheduler, is_early)
        for sequence in scheduler.running:
            if sequence.num_computed and sequence.is_scoring not in preempted:
                preempted.add(sequence.is_scoring)
                scheduler._preempt(sequence)
        return has_grown

    params = SamplingParams(max_tokens=20, ignore_eos=True)
    with LLM(model, [drafted_by(model)], enable_prefix_caching=caching, num_threads=1) as llm:
        (expected,) = llm.generate(LONG, replace(params, speculation="off"))
        monkeypatch.setattr(Scheduler, "_grow", preempt_in_the_prompt_and_after_it)
        (result,) = llm.generate(LONG, replace(params, prompt_log_probs=3))
    assert preempted == {True, False}
    assert_scored_like_reference(model, result)
    assert result.outputs == expected.outputs


def test_offsets_count_characters_of_the_prompt(model):
    with LLM(model, num_threads=1) as llm:
        (result,) = llm.generate("aé<|im_end|>b", SCORED)
    assert [entry["text_offset"] for entry in result.prompt_log_probs] == [0, 1, 1, 2, 12]


def test_ids_are_the_prompt_that_their_text_is(tiny_llm):
    params = SamplingParams(max_tokens=12)
    (expected,) = tiny_llm.generate(words(EVERY_TOKEN), params)
    for prompts in (EVERY_TOKEN, [EVERY_TOKEN], {"prompt_token_ids": EVERY_TOKEN}, np.array([EVERY_TOKEN])):
        (result,) = tiny_llm.generate(prompts, params)
        assert (result.prompt, result.outputs) == (expected.prompt, expected.outputs)


@pytest.mark.parametrize("method", ["off", "ngram", "draft_model"])
def test_each_choice_is_the_answer_to_its_own_seed(tiny_llm, method):
    params = SamplingParams(temperature=1, seed=5, max_tokens=12, speculation="off")
    alone = tiny_llm.generate([EVERY_TOKEN] * 11, [replace(params, seed=5 + index) for index in range(11)])
    (result,) = tiny_llm.generate(EVERY_TOKEN, replace(params, n=11, speculation=method))
    assert result.outputs == [replace(each.outputs[0], index=index) for index, each in enumerate(alone)]
    assert len({each.text for each in result.outputs}) == 11


def test_choices_wait_for_a_place_and_share_nothing_with_other_clients(model):
    config = parse_config({"model": str(model), "num_threads": 1})
    with closing(NativeRuntime(load_engine(config), max_in_flight=1)) as runtime:
        frontend = Frontend(config, runtime)
        for scores in (None, None, 0):
            values = {
                "input_ids": LONG,
                "num_return_sequences": 4,
                "max_tokens": 9,
                "prompt_log_probs": scores,
            }
            answers = Choices(frontend.start(frontend.parse(values)), 4).read(join)
            assert [answer.num_cached_tokens for answer in answers] == [0, 192, 192, 192]
        assert [len(answer.prompt_log_probs) for answer in answers] == [200] * 4
        with pytest.raises(InvalidRequest, match=r"^prompt_log_probs: this would be 67200 log-prob"):
            frontend.start(frontend.parse(values | {"num_return_sequences": 16, "prompt_log_probs": 20}))


def test_a_pass_holds_the_logits_of_only_so_many_scored_rows(model, monkeypatch):
    rows, execute = [], HostRunner.execute

    def counting(runner, batch, meanwhile):
        rows.append(sum(len(each.scored) for each in batch))
        return execute(runner, batch, meanwhile)

    monkeypatch.setattr(HostRunner, "execute", counting)
    with LLM(model, max_num_batched_tokens=2048, num_threads=1) as llm:
        llm.generate([LONG] * 3, SCORED)
    assert max(rows) == 128


def test_a_stop_id_ends_the_answer(tiny_llm):
    params = SamplingParams(max_tokens=20, speculation="draft_model")
    ids = tiny_llm.generate(EVERY_TOKEN, params)[0].outputs[0].token_ids
    (answer,) = tiny_llm.generate(EVERY_TOKEN, replace(params, stop_token_ids=[ids[9]]))[0].outputs
    assert (answer.token_ids, answer.finish_reason) == (ids[: ids.index(ids[9]) + 1], "stop")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([1, VOCAB], {}, f"input_ids: id {VOCAB} is outside the vocabulary"),
        ([1, -1], {}, "input_ids.*: "),
        ([1] * 512, {}, "input_ids: 512 tokens leave no room"),
        ([1], {"stop_token_ids": [VOCAB]}, f"stop_token_ids: id {VOCAB} is outside"),
        ([1], {"n": 65}, "n: "),
        ([1], {"max_tokens": 0}, "max_tokens: "),
    ],
)
def test_bad_values_are_refused_by_name(tiny_llm, prompt, options, message):
    with pytest.raises(InvalidRequest, match=f"^{message}"):
        tiny_llm.generate(prompt, SamplingParams(**options))
