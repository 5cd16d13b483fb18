"""Medusa, EAGLE and EAGLE-3 in the engine. Random heads are seldom right, so wide trees do the accepting."""

import json
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from random_heads import METHODS, RandomHeads
from specserve import LLM, ConfigError, SamplingParams
from specserve.core import host
from specserve.core.config import parse_config
from specserve.core.draft import ROOT
from specserve.core.runtime import Sampling
from specserve.engine.load import load_engine
from specserve.engine.plan import make_plan
from specserve.models.drafts.recognise import recognising
from support import (
    BACKENDS,
    EVERY_TOKEN,
    NGRAM,
    VOCAB,
    add_request,
    assert_greedy_like_reference,
    drafted_by,
    fit_of_tokens_2_and_3,
    reference,
    settings_for,
    words,
)

EAGLES = METHODS[1:]
WIDE = {"num_speculative_tokens": 3, "max_tree_nodes": 40}
CHOICES = [[0], [1], [3], [0, 0], [3, 0], [3, 2], [3, 2, 1]]
PROMPTS = [np.random.default_rng(size).integers(VOCAB, size=size).tolist() for size in (1, 17, 63, 130)]


def choices_for(method, choices=CHOICES):
    return {f"{method.removesuffix('3')}_choices": choices}


def all_ids(results):
    return [result.outputs[0].token_ids for result in results]


class Watched:
    """An engine, with each draft that it verifies noted as a set of branches beside the text before it."""

    def __init__(self, target, entries, backend="numba", **settings):
        values = {"model": str(target), "speculative_config": entries, "max_num_batched_tokens": 16}
        self.engine = load_engine(parse_config(values | settings_for(backend) | settings))
        self.drafts = []
        propose = self.engine._speculator.propose

        def watch(*arguments):
            proposals = propose(*arguments)
            for sequence, proposal in proposals.items():
                branches = {ROOT: ()}
                for node, parent in enumerate(proposal.draft.parents):
                    branches[node] = (*branches[parent], proposal.draft.tokens[node])
                if proposal.draft:
                    self.drafts.append((list(sequence.tokens), set(branches.values()) - {()}))
            return proposals

        self.engine._speculator.propose = watch

    def add(self, name, prompt, **fields):
        return add_request(self.engine, id=name, prompt=prompt, **fields)

    def finish(self):
        while not self.engine.is_idle:
            self.engine.step()


def expected_tree(heads, text, choices):
    def branch(ranks):
        above = branch(ranks[:-1]) if ranks[:-1] else ()
        return (*above, int(heads.ids[np.argsort(-heads.logits(text, above))[ranks[-1]]]))

    return set(map(branch, choices))


@pytest.fixture(scope="module")
def llm(deep, deep_heads):
    entries = [NGRAM, drafted_by(deep), *(heads.entry(**WIDE) for heads in deep_heads.values())]
    with LLM(deep, entries, max_num_batched_tokens=16, max_num_seqs=8, num_threads=1) as llm:
        yield llm


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shape", ["chosen by cost", "chain", "fixed", "wide"])
def test_no_tree_changes_the_text(deep, deep_heads, backend, shape):
    shapes = {"chosen by cost": {}, "chain": {"num_speculative_tokens": 4}, "wide": WIDE}
    entries = [heads.entry(**shapes.get(shape, choices_for(name))) for name, heads in deep_heads.items()]
    with LLM(deep, entries, max_num_batched_tokens=48, **settings_for(backend)) as llm:
        prompts, count = list(map(words, PROMPTS)), 40 if backend == "numba" else 12
        plain = all_ids(llm.generate(prompts, SamplingParams(max_tokens=count, speculation="off")))
        for prompt, output in zip(PROMPTS, plain, strict=True):
            assert_greedy_like_reference(deep, prompt, output)
        for method in METHODS:
            results = llm.generate(prompts, SamplingParams(max_tokens=count, speculation=method))
            assert all_ids(results) == plain
            assert all(result.total_draft_tokens > 0 for result in results)
            assert sum(result.total_accepted_draft_tokens for result in results) > 0 or shape != "wide"


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", METHODS)
def test_every_draft_is_what_a_fresh_head_makes_of_the_committed_text(deep, deep_heads, backend, method):
    """So the target's states follow accepted paths, and outlast a shut gate."""
    heads, choices = deep_heads[method], [*([rank] for rank in range(10)), [0, 0], [3, 2], [3, 2, 1]]
    entry = heads.entry(quantization="none", disable_by_batch_size=2, **choices_for(method, choices))
    watched = Watched(deep, entry, backend)
    events = watched.add("a", PROMPTS[1] * 2, max_tokens=60, methods=[method], overrides=True)
    while len(events) < 10:
        watched.engine.step()
    for name in "bc":
        watched.add(name, [1], max_tokens=25)
    watched.finish()
    assert (events[-1].gate_reason, events[-1].counts.accepted > 0) == ("load", True)
    assert max(np.diff([len(text) for text, _ in watched.drafts])) > 20  # it sat out, and came back
    for text, branches in watched.drafts[:-3]:  # the last are cut short
        assert branches == expected_tree(heads, text, choices)


@pytest.mark.parametrize("method", METHODS)
def test_max_tree_nodes_takes_the_best_nodes_of_the_dynamic_tree(deep, deep_heads, method):
    heads = deep_heads[method]
    watched = Watched(deep, heads.entry(quantization="none", num_speculative_tokens=3, max_tree_nodes=60))
    watched.add("a", PROMPTS[1], max_tokens=47, methods=[method], overrides=True)  # to a block's last slot
    watched.finish()
    assert {len(branches) for text, branches in watched.drafts if len(text) < 62} == {60}

    text, branches = watched.drafts[5]
    scores, level = {(): 0.0}, [()]
    for _ in range(3):  # EAGLE-2: the ten best of a level get their ten best children
        found = {}
        for parent in level:
            top = torch.tensor(heads.logits(text, parent)).log_softmax(0).topk(10)
            for value, at in zip(top.values.tolist(), top.indices, strict=True):
                found[*parent, int(heads.ids[at])] = scores[parent] + value
        scores, level = scores | found, sorted(found, key=found.get)[-10:]
    assert branches == set(sorted(scores, key=scores.get)[-61:-1])


def test_without_a_fixed_depth_max_tree_nodes_is_a_limit(deep, deep_heads):
    sizes = []
    for limit in ({}, {"max_tree_nodes": 3}):
        watched = Watched(deep, deep_heads["eagle"].entry(**limit))
        watched.engine._speculator._throughput.rate = lambda load: 0  # time costs nothing
        watched.add("a", PROMPTS[1], max_tokens=20, methods=["eagle"], overrides=True)
        watched.finish()
        sizes.append(max(len(branches) for _, branches in watched.drafts))
    assert sizes[0] > sizes[1] == 3


@pytest.mark.parametrize("method", ["eagle", "draft_model"])
def test_sampling_fits_the_enumerated_probabilities(tmp_path, tiny, tiny_draft, method):
    """A drawn chain under rejection; and a pruned tree under shared noise, from a good drafter."""
    entry = (
        RandomHeads(tmp_path, method, tiny).entry()
        if method == "eagle"
        else drafted_by(tiny_draft, max_tree_nodes=3)
    )
    options = {"temperature": 0.8, "top_k": 3, "max_tokens": 4, "speculation": method, "num_draft_tokens": 2}
    params = [SamplingParams(**options)] * 500
    with LLM(tiny, entry, max_num_seqs=8, num_threads=1) as llm:
        results = llm.generate([words(EVERY_TOKEN)] * len(params), params)
    assert sum(result.total_draft_tokens for result in results) >= len(params)
    assert sum(result.total_accepted_draft_tokens for result in results) > 0
    assert fit_of_tokens_2_and_3(tiny, all_ids(results)) > 1e-6


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5},
        {"temperature": 0.9, "seed": 0, "top_p": 0.95},
        {"temperature": 1.5, "seed": 7, "min_p": 0.1, "presence_penalty": 1.0},
    ],
)
def test_all_methods_in_one_batch_give_one_text(llm, options):
    methods = ["off", "auto", "ngram", "draft_model", *METHODS]
    params = [SamplingParams(**options, max_tokens=60, speculation=method) for method in methods]
    results = dict(zip(methods, llm.generate([words(PROMPTS[1])] * len(params), params), strict=True))
    assert all_ids(results.values()) == all_ids([results["off"]]) * len(methods)
    is_hot = "temperature" in options
    assert results["medusa"].gate_reason == ("temperature" if is_hot else "")
    assert [results[method].total_accepted_draft_tokens > 0 for method in METHODS] == [not is_hot, True, True]


@pytest.mark.parametrize("method", METHODS)
def test_auto_uses_heads(deep, deep_heads, method):
    with LLM(deep, deep_heads[method].entry(**WIDE), num_threads=1) as llm:
        (result,) = llm.generate("t1", SamplingParams(max_tokens=9))
    assert (result.draft_method, result.total_draft_tokens > 0) == (method, True)


@pytest.mark.parametrize("method", METHODS)
def test_a_slot_keeps_nothing_of_the_last_request(llm, method):
    params = SamplingParams(max_tokens=60, speculation=method)
    first, _, again = (llm.generate(words(PROMPTS[n]), params)[0] for n in (2, 3, 2))
    assert first == again
    assert first.total_accepted_draft_tokens > 0


@pytest.mark.parametrize("method", METHODS)
def test_an_answer_ends_inside_an_accepted_run_as_it_would_plainly(deep, deep_heads, method):
    watched = Watched(deep, deep_heads[method].entry(**WIDE))

    def run(**fields):
        events = watched.add("a", PROMPTS[1], methods=[method], overrides=True, **fields)
        watched.finish()
        return events, [token for event in events for token in event.token_ids]

    events, whole = run(max_tokens=60)
    ends = np.cumsum([len(event.token_ids) for event in events])
    accepted = [at for at in range(60) if at + 1 not in ends]
    at = next(at for at in accepted if whole.index(whole[at]) == at)
    for fields, reason in (
        ({"max_tokens": at + 1}, "length"),
        ({"max_tokens": 60, "stop_ids": [whole[at]]}, "stop"),
    ):
        events, ids = run(**fields)
        assert (ids, events[-1].finish_reason) == (whole[: at + 1], reason)


def test_trees_do_not_overflow_the_context_or_the_cache(deep, deep_heads):
    entries = [heads.entry(**WIDE) for heads in deep_heads.values()]
    settings = {"model": str(deep), "speculative_config": entries, "max_model_len": 128, "num_threads": 1}
    plan = make_plan(parse_config(settings))
    with LLM(**settings, kv_cache_memory_bytes=2 * plan.cache_bytes // plan.target.options.num_blocks) as llm:
        for size, method in product((110, 125, 126, 127), METHODS):
            each = [SamplingParams(speculation=name) for name in ("off", method)]
            plain, result = llm.generate([words(token % 10 for token in PROMPTS[3][:size])] * 2, each)
            assert (result.outputs, len(plain.outputs[0].token_ids)) == (plain.outputs, 128 - size)
            assert (result.total_draft_tokens > 0) == (size < 126)


@pytest.mark.parametrize("method", EAGLES)
def test_a_head_with_a_shorter_window(deep, deep_heads, method):
    with LLM(deep, deep_heads[method].entry(max_model_len=40, **WIDE), num_threads=1) as llm:
        (result,) = llm.generate(words(PROMPTS[1]), SamplingParams(max_tokens=50, speculation=method))
    assert_greedy_like_reference(deep, PROMPTS[1], result.outputs[0].token_ids)
    assert (result.gate_reason, result.total_draft_tokens > 0) == ("context", True)


@pytest.mark.parametrize("method", METHODS)
def test_a_broken_head_fails_no_request(tmp_path, deep, method):
    heads = RandomHeads(tmp_path, method, deep)
    heads.tensors["1.0.linear.weight" if method == "medusa" else "fc.weight"][:] = torch.nan
    heads.save()
    watched = Watched(deep, heads.entry(quantization="none", **WIDE))
    events = watched.add("a", PROMPTS[1], max_tokens=9, methods=[method], sampling=Sampling())
    watched.finish()
    assert_greedy_like_reference(deep, PROMPTS[1], [token for event in events for token in event.token_ids])


def test_medusa_inside_the_targets_checkpoint_reaches_as_far_as_its_heads(tmp_path, deep, deep_heads):
    model = shutil.copytree(deep, tmp_path / "joint")
    tensors = {f"medusa_head.{name}": tensor for name, tensor in deep_heads["medusa"].tensors.items()}
    save_file(load_file(deep / "model.safetensors") | tensors, model / "model.safetensors")
    watched = Watched(model, {"method": "medusa", "quantization": "none"})
    watched.add("a", PROMPTS[1], max_tokens=9, methods=["medusa"], num_draft_tokens=8)
    watched.finish()
    text, branches = watched.drafts[0]
    assert branches == expected_tree(deep_heads["medusa"], text, [[0] * depth for depth in range(1, 6)])

    def config(**keys):
        return parse_config({"model": str(model), "speculative_config": {"method": "medusa", **keys}})

    with pytest.raises(ConfigError, match="the heads reach a depth of 5"):
        watched.engine.update_policy(config(num_speculative_tokens=6).policy)
    with pytest.raises(ConfigError, match="5 Medusa heads, too few for a tree of depth 6"):
        make_plan(config(num_speculative_tokens=6))
    with pytest.raises(ConfigError, match="have 1 layers; set medusa_num_layers"):
        make_plan(config(medusa_num_layers=2))


def test_the_memory_plan_counts_heads_their_caches_and_the_states(deep, deep_heads, monkeypatch):
    def plan(*methods):
        entries = [deep_heads[method].entry() for method in methods] or NGRAM
        values = {"model": str(deep), "speculative_config": entries, "max_num_seqs": 1, "max_model_len": 64}
        return make_plan(parse_config(values))

    state, head_cache, plain = 72 * 4, 2 * 24 * 2, plan().cache_bytes
    assert plan("medusa").cache_bytes - plain == 64 * state
    assert plan(*METHODS).cache_bytes - plain == 64 * (4 * state + 2 * (head_cache + state))

    weights = 4 * reference(str(deep)).num_parameters() + 5 * 72 * (73 + VOCAB) * 17 // 16  # in int8 blocks
    needed = 3 * 2**28 + weights + plan("medusa").cache_bytes
    monkeypatch.setattr(host, "available_memory", lambda: needed)
    plan("medusa")
    monkeypatch.setattr(host, "available_memory", lambda: needed - 1)
    with pytest.raises(ConfigError, match="too little memory"):
        plan("medusa")


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("method", ["medusa", "eagle", "eagle3"])
def test_heads_are_recognised_as_a_drafter_and_refused_in_a_models_place(tmp_path, deep, method, stored):
    heads = RandomHeads(tmp_path / "heads", method, deep, stored)
    assert recognising(lambda method_of: method_of(str(heads.folder), None)) == method
    for arguments in [deep, drafted_by(heads.folder)], [heads.folder]:
        with pytest.raises(ConfigError, match="holds draft heads") as caught:
            LLM(*arguments)
        assert str(caught.value).endswith(json.dumps(heads.entry()))
