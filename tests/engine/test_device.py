"""The step on a device, against the host's. With a GPU, each test runs there too."""

from collections import defaultdict
from itertools import count

import numpy as np
import pytest
import torch

from chat_families import PLAIN
from chat_families import save_family as save_bytes
from families import add_mtp, save_family
from make_drafters import FIXTURES
from random_heads import RandomHeads
from specserve import InvalidRequest, SpecserveError
from specserve.backends.cuda import graphs
from specserve.core import grammar
from specserve.core.config import parse_config
from specserve.core.runtime import Guide, Sampling, StepEvent, Thinking
from specserve.engine import load
from specserve.engine.plan import make_plan
from standin.device import RULES, QuickNet, WatchedDevice
from support import (
    EVERY_TOKEN,
    NGRAM,
    add_request,
    drafted_by,
    fit_of_tokens_2_and_3,
    save_tiny,
    settings_for,
)

DEVICES = ["torch", *["cuda"] * torch.cuda.is_available()]
EXACT = {"quantization": "none"}
WIDE = {"num_speculative_tokens": 3, "max_tree_nodes": 30}
CHOICES = [[0], [2], [0, 0], [0, 3], [2, 1], [2, 1, 0], [0, 0, 0], [0, 0, 0, 0]]
OPTIONS = [
    {},
    {"sampling": Sampling(temperature=0.9, seed=2**64 - 3), "return_log_probs": True},
    {"sampling": Sampling(temperature=1.3, seed=1, top_k=7, top_p=0.8), "stop_ids": [7]},
    {"sampling": Sampling(temperature=0.7, seed=2, min_p=0.2, min_tokens=9), "stop_ids": range(12)},
    {"sampling": Sampling(temperature=1e300, seed=3, top_k=2), "logit_bias": {4: 1e6, 5: 1e6}},
    {"sampling": Sampling(temperature=1e-300, seed=4, repetition_penalty=1.4), "logit_bias": {3: -2}},
    {"sampling": Sampling(presence_penalty=0.4, frequency_penalty=0.3), "bad_words": [[9], [30, 8], [4, 4]]},
    {
        "thinking": Thinking(1, 2, True, 5),
        "return_log_probs": True,
        "top_log_probs": 3,
        "prompt_log_probs": 2,
    },
]
_IDS = count()


def engine_on(backend, model, drafters, **settings):
    """On a CPU, the torch backend is held to a GPU's rules."""
    values = {"model": str(model), "speculative_config": drafters, "max_model_len": 256}
    config = parse_config(values | settings_for(backend) | settings)
    plan = make_plan(config)
    if backend == "torch":
        plan.backend.machine = WatchedDevice(), QuickNet
    return load.assemble(config, plan, load.load_models(plan))


def run(engine, requests, method=None, may_fail=False, **usual):
    """Each request's events. A step may wait twice, and but for log-probabilities fetch 1 KB for each."""
    usual = {"prompt": EVERY_TOKEN, "max_tokens": 20, "cache_salt": None} | usual
    usual |= {"methods": method.split("+"), "overrides": True} if method else {}
    streams = [add_request(engine, id=str(next(_IDS)), **usual | each) for each in requests]
    device = getattr(engine._runner, "_device", None)
    while not engine.is_idle:
        if not isinstance(device, WatchedDevice):
            engine.step()
            continue
        waits, device.fetched_bytes, device.stages, RULES.broken = device.num_waits, 0, [], []
        count = len(engine._sequences)
        with RULES:
            engine.step()
        assert (device.num_waits - waits <= 2, RULES.broken) == (True, [])
        assert device.stages.count("_grow") <= (1 if method else len(requests))
        if not any("return_log_probs" in each for each in requests):
            assert device.fetched_bytes < 1000 * max(count, 1)
    assert may_fail or not any(events[-1].gate_reason == "fault" for events in streams)
    return streams


def ids(streams):
    return [[token for event in events for token in event.token_ids] for events in streams]


def accepted(streams):
    return sum(events[-1].counts.accepted for events in streams)


@pytest.fixture(scope="module")
def drafters(tmp_path_factory, deep):
    folder = tmp_path_factory.mktemp("drafters")
    heads = [RandomHeads(folder / name, name, deep).entry(**EXACT) for name in ("medusa", "eagle", "eagle3")]
    blocks = [
        {"method": n[:6], "model": str(FIXTURES / n), **EXACT} for n in ("dflash-zlab", "dspark-deepspec")
    ]
    near = save_tiny(folder / "near", noise=0.05, num_hidden_layers=8)
    return {each["method"]: each for each in (NGRAM, drafted_by(near, **EXACT), *heads, *blocks)}


@pytest.fixture(scope="module")
def oracle(deep):
    return run(engine_on("numba", deep, {"method": "off"}), OPTIONS)


@pytest.fixture(scope="module", params=DEVICES)
def engine(request, deep, drafters):
    return engine_on(request.param, deep, [*drafters.values()])


@pytest.mark.parametrize(
    "method", [None, "ngram", "ngram+draft_model", "medusa", "eagle", "eagle3", "dflash", "dspark"]
)
def test_every_method_and_option_gives_the_hosts_tokens(engine, oracle, method):
    found = run(engine, OPTIONS, method)
    assert (ids(found), accepted(found) > 0) == (ids(oracle), bool(method))
    for ours, theirs in zip(found, oracle, strict=True):
        for name in ("log_probs", "top_log_probs", "prompt_log_probs"):
            both = ([each for event in events for each in getattr(event, name)] for events in (ours, theirs))
            np.testing.assert_allclose(*both, atol=2e-3)


def test_a_request_alone_and_several_drafters_in_one_step(engine, oracle, drafters):
    assert ids(run(engine, OPTIONS[:1], "ngram+eagle3")) == ids(oracle[:1])
    mixed = [
        each | {"methods": [name], "overrides": True}
        for each, name in zip(OPTIONS[2:], [*drafters][1:], strict=False)
    ]
    assert ids(run(engine, mixed[:-1])) == ids(oracle[2:-1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("method", "shape"),
    [
        *((name, WIDE) for name in ("draft_model", "medusa", "eagle3", "dflash", "dspark")),
        ("draft_model", {"num_speculative_tokens": 5}),
        ("eagle", {"eagle_choices": CHOICES}),
        ("medusa", {"medusa_choices": CHOICES}),
    ],
)
def test_a_fixed_shape_grows_the_hosts_tree(deep, drafters, device, method, shape, monkeypatch):
    trees, requests = {}, [{}, {"prompt": EVERY_TOKEN[:9], "logit_bias": {3: 2}}]
    requests += [{"sampling": Sampling(temperature=0.8, seed=5)}] * (method != "medusa")
    for backend in ("numba", device):
        engine, found = engine_on(backend, deep, drafters[method] | shape), defaultdict(set)
        execute = engine._runner.execute

        def spy(batch, meanwhile, execute=execute, found=found):
            for job in batch:
                branches = []
                for token, parent in zip(job.draft.tokens, job.draft.parents, strict=True):
                    branches.append((*(branches[parent] if parent >= 0 else ()), token))
                found[job.sampler.options.seed, job.segment.end - len(branches), len(job.request.prompt)] = {
                    *branches
                }
            return execute(batch, meanwhile)

        monkeypatch.setattr(engine._runner, "execute", spy)
        run(engine, requests, method, max_tokens=12, cache_salt=None)
        trees[backend] = {key: each for key, each in found.items() if each}
    assert len(trees[device]) > 3
    assert trees[device] == trees["numba"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [{"num_speculative_tokens": 2}, WIDE], ids=["rejection", "matching"])
def test_unseeded_answers_have_the_targets_distribution(tiny, tiny_draft, device, shape):
    engine = engine_on(device, tiny, drafted_by(tiny_draft, disable_by_batch_size=32, **shape))
    sampling = Sampling(temperature=0.8, top_k=3)
    found = run(engine, [{"sampling": sampling, "max_tokens": 4}] * 600, "draft_model")
    assert 0 < accepted(found) < sum(events[-1].counts.drafted for events in found)
    assert fit_of_tokens_2_and_3(tiny, ids(found)) > 1e-6


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5", "gemma3"])
def test_experts_states_windows_and_mtp(tmp_path, device, family):
    folder, entries = save_family(tmp_path / "own", family), [NGRAM]
    if family == "qwen3_5":
        add_mtp(folder)
    entries.append(({"method": "mtp"} if family == "qwen3_5" else drafted_by(folder)) | WIDE)
    expected = run(engine_on("numba", folder, {"method": "off"}), OPTIONS[:3])
    found = run(engine_on(device, folder, entries), OPTIONS[:3], entries[1]["method"])
    assert (ids(found), accepted(found) > 0) == (ids(expected), True)


@pytest.mark.parametrize("device", DEVICES)
def test_guides_and_a_draft_through_text(tmp_path, device, monkeypatch):
    monkeypatch.setattr(grammar, "PATIENCE_SECONDS", 5)
    fetch = grammar.Grammar.fetch
    folder, prompt = save_bytes(tmp_path, PLAIN), list(range(64, 90))
    usual = {"prompt": prompt, "draft_prompt": prompt, "max_tokens": 30, "stop_ids": [256]}
    guide = {"guide": Guide("regex", r"ab[a-h]{2,6}-key-[0-9]{9}"), "logit_bias": {256: 2}}
    requests = [
        guide,
        guide | {"sampling": Sampling(temperature=0.9, seed=1)},
        {"logit_bias": dict.fromkeys(prompt, 30)},
    ]
    host = engine_on("numba", folder, {"method": "off"})
    expected = ids(run(host, requests, **usual))
    host.close()
    for through_text in (False, True):
        engine = engine_on(device, folder, [NGRAM, drafted_by(folder, use_heterogeneous_vocab=through_text)])
        found = run(engine, requests, "ngram+draft_model", **usual)
        assert ids(found) == expected
        assert all(
            2 * events[-1].counts.accepted > len(own) for events, own in zip(found, expected, strict=True)
        )
        monkeypatch.setattr(
            grammar.Grammar, "fetch", lambda self, branch: len(branch) < 2 and fetch(self, branch)
        )
        assert ids(run(engine, requests, "ngram+draft_model", **usual)) == expected  # Deeper masks come late.
        monkeypatch.setattr(grammar.Grammar, "fetch", fetch)
        engine.close()


@pytest.mark.parametrize("device", DEVICES)
def test_a_dead_end_or_broken_logits_harm_no_other_request(tiny, tiny_draft, device):
    engine = engine_on(device, tiny, drafted_by(tiny_draft))
    requests = [{"bad_words": [[token] for token in range(50)]}, {"prompt": [1, 2]}]
    (dead_end,), healthy = run(engine, requests, "draft_model", may_fail=True)
    assert isinstance(dead_end, InvalidRequest)
    for held in engine._speculator.drafters["draft_model"]._model.parameters.held.values():
        held.fill_(torch.nan)
    (found,) = run(engine, requests[1:], "draft_model", may_fail=True)
    assert (ids([found]), found[-1].gate_reason) == (ids([healthy]), "fault")
    next(iter(engine._runner._model.parameters.held.values()))[49] = torch.nan  # This is the embedding.
    (broken,), found = run(engine, [{"prompt": [49]}, {"prompt": [1, 2], "max_tokens": 1}], may_fail=True)
    assert (type(broken), ids([found])[0]) == (SpecserveError, ids([healthy])[0][:1])


@pytest.mark.parametrize("device", DEVICES)
def test_the_longest_draft_of_a_large_vocabulary_fetches_as_little(tmp_path, device):
    folder = save_tiny(tmp_path, vocab_size=9000, vocabulary={f"t{n}": n for n in range(9000)})
    engine = engine_on(device, folder, drafted_by(folder, num_speculative_tokens=64))
    for sampling in (Sampling(), Sampling(temperature=0.9, top_p=0.9)):
        (events,) = run(engine, [{"sampling": sampling}], "draft_model", prompt=[1], max_tokens=70)
        assert max(len(event.token_ids) for event in events) > 40


def test_requests_are_admitted_during_a_pass_and_give_way_only_between_passes(tiny, monkeypatch):
    requests = [{"prompt": [number] * 20, "max_tokens": 400} for number in range(2)]
    expected = ids(run(engine_on("numba", tiny, {"method": "off"}, max_model_len=448), requests))
    drafter = drafted_by(tiny, num_speculative_tokens=20)
    engine, seen = engine_on("torch", tiny, drafter, max_model_len=448), []
    scheduler, device = engine._scheduler, engine._runner._device
    scheduler.pool = type(scheduler.pool)(11)
    for name in ("_allocate", "_preempt"):

        def spy(sequence, name=name, method=getattr(scheduler, name)):  # noqa: B008
            seen.append((name, device._is_busy))
            return method(sequence)

        monkeypatch.setattr(scheduler, name, spy)
    first = add_request(engine, id="a", methods=["draft_model"], **requests[0])
    engine.step()
    assert ids([*run(engine, requests[1:], "draft_model"), first]) == expected[::-1]
    assert seen[:3] == [("_allocate", False), ("_allocate", True), ("_preempt", False)]


def test_events_are_sent_while_the_next_pass_runs(tiny):
    engine, times = engine_on("torch", tiny, {"method": "off"}), []
    device = engine._runner._device
    add_request(engine, id="a", prompt=[1], max_tokens=5)
    sequence = engine._sequences["a"]
    sequence.sink = lambda event: times.append((isinstance(event, StepEvent), device._is_busy))
    while not engine.is_idle:
        engine.step()
    assert times == [(True, is_busy) for is_busy in (False, True, True, True, False)]


def test_a_graph_that_cannot_be_captured_or_kept_changes_no_token(tiny, tiny_draft, monkeypatch, caplog):
    requests = [{}, {"prompt": [1, 2], "max_tokens": 9}]
    expected = ids(run(engine_on("numba", tiny, {"method": "off"}), requests))
    monkeypatch.setattr(graphs, "_MOST_GRAPHS", 3)
    engine = engine_on("torch", tiny, drafted_by(tiny_draft))
    device, tried = engine._runner._device, []
    before = set(device._graphs)
    assert ids(run(engine, requests, "draft_model")) == expected
    assert len(device._graphs) == 3
    assert set(device._graphs) != before

    def fail(stage, tensors, constants):
        tried.append((stage, constants, *[(name, each.shape) for name, each in tensors.items()]))
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(device, "_capture", fail)
    assert ids(run(engine, requests, "draft_model")) == expected
    assert 1 < len(tried) == len(set(tried))
    assert caplog.text.count("could not be captured") == 1
