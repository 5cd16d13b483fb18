"""EAGLE-3, DFlash and DSpark as their trainers save them, against those trainers' own forward passes."""

import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from make_drafters import BLOCK, FIXTURES, GUESSES, MAKERS, TEXT
from specserve import LLM, ConfigError, SamplingParams
from specserve.backends.base import Segment
from specserve.core.config import parse_config
from specserve.core.runtime import Request
from specserve.core.sampling import Sampler
from specserve.drafters.base import Query
from specserve.engine.load import load_engine
from specserve.engine.plan import make_plan
from specserve.engine.sequence import Sequence
from specserve.models.checkpoint import Checkpoint
from specserve.models.drafts.dflash_config import read_block
from specserve.models.drafts.eagle_config import eagle_spec
from support import (
    BACKENDS,
    EVERY_TOKEN,
    VOCAB,
    add_request,
    assert_greedy_like_reference,
    edit_json,
    fit_of_tokens_2_and_3,
    network_of,
    settings_for,
    words,
)

BLOCKS = ["dflash-zlab", "dspark-specforge"]
WIDE = {"num_speculative_tokens": 3, "max_tree_nodes": 40}


def method_of(name):
    return name.partition("-")[0]


def entry(name, **keys):
    return {"method": method_of(name), "model": str(FIXTURES / name), **keys}


def engine_with(target, drafter, backend="numba", **settings):
    values = {"model": str(target), "speculative_config": drafter, **settings_for(backend), **settings}
    return load_engine(parse_config(values))


def answer(engine, method, prompt=TEXT, **fields):
    events = add_request(engine, id="a", prompt=prompt, methods=[method], overrides=True, **fields)
    while not engine.is_idle:
        engine.step()
    return [token for event in events for token in event.token_ids], events[-1]


def running(text, blocks):
    request = Request(id="a", prompt=text, max_tokens=9)
    return Sequence(request, print, Sampler(request, VOCAB), list(text), 512, blocks)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", MAKERS)
def test_every_depth_is_the_trainers(deep, name, backend):
    """The text arrives by a prefill and by a step, and another request shares each pass."""
    expected = json.loads((FIXTURES / name / "expected.json").read_bytes())
    engine = engine_with(deep, entry(name, quantization="none"), backend)
    drafter, depth = engine._speculator.drafters[method_of(name)], len(expected["log_probs"])
    ours, other = running(TEXT[:-3], [5, 2, 7]), running(TEXT[:9], [1])
    engine._runner._model.forward([Segment(TEXT[:-1], 0, [5, 2, 7], 0), Segment(TEXT[:8], 0, [1], 0)])
    for each in (ours, other):
        each.num_computed = len(each.tokens) - 1
        drafter.start(each, 0)
    while drafter.lag(ours):
        drafter.prefill([ours], 50)
    list(drafter.propose([Query(ours, [()], depth, 1, False)]))
    ours.tokens, ours.num_computed = TEXT, len(TEXT) - 1
    drafter.commit(ours, TEXT[-3:])
    for level, log_probs in enumerate(expected["log_probs"]):
        branch = tuple(GUESSES[:level])
        _, found = drafter.propose([Query(each, [branch], depth, VOCAB, True) for each in (other, ours)])
        chances = {candidate.token: candidate.confidence for candidate in found}
        assert sorted(chances) == expected["ids"]
        np.testing.assert_allclose(
            np.log([chances[token] for token in expected["ids"]]), log_probs, atol=1e-3
        )


@pytest.mark.parametrize("name", MAKERS)
def test_the_method_is_recognised_and_changes_no_token(deep, name):
    method, prompts = method_of(name), [words(TEXT), "t1", words(TEXT[:62])]
    with LLM(deep, {"model": str(FIXTURES / name), **WIDE}, num_threads=1) as llm:
        for options in ({}, {"temperature": 0.9, "seed": 3, "repetition_penalty": 1.3}):
            each = [SamplingParams(max_tokens=30, speculation=how, **options) for how in ("off", "auto")]
            plain, drafted = (llm.generate(prompts, params) for params in each)
            assert [result.outputs for result in drafted] == [result.outputs for result in plain]
            assert {result.draft_method for result in drafted} == {method}
            assert sum(result.total_accepted_draft_tokens for result in drafted) > 0


@pytest.mark.parametrize("name", ["dflash-zlab", "dspark-deepspec"])
def test_sampling_fits_the_enumerated_probabilities(deep, name):
    options = {"temperature": 0.8, "top_k": 3, "max_tokens": 4, "num_draft_tokens": 2}
    params = [SamplingParams(speculation=method_of(name), **options)] * 400
    with LLM(deep, entry(name), max_num_seqs=8, num_threads=1) as llm:
        results = llm.generate([words(EVERY_TOKEN)] * len(params), params)
    assert sum(result.total_draft_tokens for result in results) >= len(params)
    assert fit_of_tokens_2_and_3(deep, [result.outputs[0].token_ids for result in results]) > 1e-6


@pytest.mark.parametrize("name", BLOCKS)
def test_a_cached_prefix_and_an_earlier_request_change_no_draft(deep, name):
    engine = engine_with(deep, entry(name, **WIDE), max_num_batched_tokens=16)
    prompts = [[*TEXT, *TEXT[:20], last] for last in (1, 2, 1)]
    cold, _, warm = (answer(engine, method_of(name), each, max_tokens=60, cache_salt="") for each in prompts)
    assert (warm[0], warm[1].counts, warm[1].num_cached_tokens) == (cold[0], cold[1].counts, 128)
    assert cold[1].counts.accepted > 0


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_stays_within_the_context(deep, name):
    engine = engine_with(deep, entry(name), max_model_len=128)
    for size in range(120, 127):
        ids, last = answer(engine, method_of(name), TEXT[:size], max_tokens=128 - size, num_draft_tokens=9)
        assert_greedy_like_reference(deep, TEXT[:size], ids)
        assert (last.gate_reason, last.counts.drafted > 0) == ("", size < 126)


def test_the_tree_reaches_the_end_of_the_block_and_no_further(deep):
    for name, depth in (("dflash-zlab", BLOCK - 1), ("dspark-deepspec", BLOCK)):
        engine = engine_with(deep, entry(name, num_speculative_tokens=depth))
        events = add_request(engine, id="a", prompt=[1], max_tokens=30, methods=[method_of(name)])
        engine.step(), engine.step()
        assert events[-1].counts.drafted == depth
        with pytest.raises(ConfigError, match=f"drafts at most {depth}"):
            engine_with(deep, entry(name, num_speculative_tokens=depth + 1))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("dflash-zlab", {"architectures": ["DFlash2DraftModel"]}, "DFlash2DraftModel"),
        ("dflash-zlab", {"block_size": None}, "block_size: is required"),
        ("dflash-zlab", {"block_size": 10**6}, "block_size: should be"),
        ("dflash-zlab", {"dflash_config": {"mask_token_id": VOCAB}}, "mask_token_id is beyond"),
        ("dflash-zlab", {"dflash_config": {"mask_token_id": 1, "use_swa": True}}, "use_swa"),
        ("dflash-zlab", {"dflash_config": {"mask_token_id": 1, "projector_type": "domino"}}, "domino"),
        ("dflash-zlab", {"dflash_config": "x"}, "dflash_config should be a JSON object"),
        ("dflash-zlab", {"num_target_layers": 36}, "for a target with 36 layers"),
        ("dflash-zlab", {"vocab_size": 64}, "for a vocabulary of 64"),
        ("dflash-speculators", {"speculators_model_type": "dflash2"}, "'dflash2' is not supported"),
        ("dflash-speculators", {"speculators_model_type": "eagle3"}, "use method eagle3"),
        ("dflash-speculators", {"aux_hidden_state_layer_ids": [2, 8]}, "aux_hidden_state_layer_ids should"),
        ("dspark-deepspec", {"markov_head_type": "rnn"}, "markov_head_type"),
        ("dspark-deepspec", {"markov_rank": 0}, "holds the tensor markov_head"),
        ("dspark-deepspec", {"markov_rank": 8}, r"markov_w1.weight is \(50, 9\)"),
        ("dspark-deepspec", {"model_type": "gemma4"}, "gemma4"),
        ("eagle3-specforge", {"architectures": ["DFlashDraftModel"]}, "use method dflash"),
        ("eagle3-specforge", {"target_layer_ids": [1, 2, 3]}, "target_layer_ids"),
        ("eagle3-specforge-3.1", {"fc_norm": False}, "holds the tensor fc_norm.0.weight"),
    ],
)
def test_what_would_be_ignored_is_refused_by_name(tmp_path, deep, name, changes, cause):
    folder = shutil.copytree(FIXTURES / name, tmp_path / "copy")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ConfigError, match=cause):
        make_plan(parse_config({"model": str(deep), "speculative_config": entry(name, model=str(folder))}))


def test_a_shallow_draft_is_the_start_of_a_deep_one(deep):
    engine = engine_with(deep, entry("dflash-zlab"))
    drafter, sequence, found = engine._speculator.drafters["dflash"], running(TEXT[:9], [1]), []
    engine._runner._model.forward([Segment(TEXT[:8], 0, [1], 0)])
    for depth in (1, BLOCK - 1):
        drafter.start(sequence, 0)
        found += drafter.propose([Query(sequence, [()], depth, VOCAB, True)])
        drafter.finish(sequence)
    assert [each[:2] for each in found[0]] == [each[:2] for each in found[1]]


def test_a_projector_type_tells_dspark_and_a_masks_own_embedding_is_refused(tmp_path, deep):
    folder = shutil.copytree(FIXTURES / "dspark-specforge", tmp_path / "copy")
    own = json.loads((folder / "config.json").read_bytes())["dflash_config"] | {"projector_type": "dspark"}
    edit_json(folder / "config.json", architectures=["DFlashDraftModel"], dflash_config=own)
    assert read_block(Checkpoint.open(str(folder))).sample_from_anchor
    (folder / "mask_embedding.pt").touch()
    with pytest.raises(ConfigError, match=r"mask_embedding\.pt"):
        LLM(deep, {"model": str(folder)})


def test_a_drafter_that_cannot_be_opened_is_the_error_and_not_the_guess_at_its_method(deep):
    with pytest.raises(ConfigError, match="is not a folder"):
        LLM(deep, {"model": "./absent", "eagle_choices": [[0]]})


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3", ["a"]])
@pytest.mark.parametrize(("is_on", "window"), [(True, 8), (False, None)])
def test_an_eagle_heads_window_is_a_llamas_whatever_it_is_called(tmp_path, deep, model_type, is_on, window):
    folder = shutil.copytree(FIXTURES / "eagle3-specforge", tmp_path / "copy")
    edit_json(folder / "config.json", model_type=model_type, sliding_window=8, use_sliding_window=is_on)
    spec = eagle_spec("eagle3", Checkpoint.open(str(folder)), network_of(deep))
    assert spec.layers[0].attention.window == window


def test_a_broken_drafter_fails_no_request(tmp_path, deep):
    folder = shutil.copytree(FIXTURES / "dspark-deepspec", tmp_path / "copy")
    tensors = load_file(folder / "model.safetensors")
    tensors["markov_head.markov_w2.weight"][:] = float("nan")
    save_file(tensors, folder / "model.safetensors")
    engine = engine_with(deep, {"method": "dspark", "model": str(folder), "quantization": "none"})
    ids, last = answer(engine, "dspark", max_tokens=9)
    assert_greedy_like_reference(deep, TEXT, ids)
    assert last.gate_reason == "fault"
