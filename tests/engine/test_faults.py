"""Whatever happens to the others, a request gets the text that it gets alone and without speculation."""

import random
import string
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from random_heads import METHODS, RandomHeads
from specserve import LLM, ConfigError, InvalidRequest, SamplingParams, Unavailable
from specserve.backends.blocks import BlockPool
from specserve.core import grammar
from specserve.core.config import parse_config
from specserve.core.runtime import Guide, Request, Sampling, StepEvent
from specserve.engine import scheduler
from specserve.engine.load import load_engine
from specserve.engine.runtime import NativeRuntime
from support import NGRAM, VOCAB, add_request, drafted_by, edit_json, save_tiny, wait_for

ALL = ("ngram", "draft_model", *METHODS)
EOS = VOCAB - 1
SHARED = list(range(35)) * 2  # a prefix of more than a block


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """A tiny target with every drafter. Its tokens are letters and pairs, so that a regex applies."""
    pairs = [(first, second) for first in "abcd" for second in "abcdef"]
    tokens = [*string.ascii_lowercase, *map("".join, pairs)]
    tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, pairs))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    target, draft = (save_tiny(tmp_path_factory.mktemp("m"), noise=n, num_hidden_layers=7) for n in (0, 0.1))
    for folder in (target, draft):
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    heads = [
        RandomHeads(tmp_path_factory.mktemp(name), name, target).entry(max_tree_nodes=12) for name in METHODS
    ]
    entries = [NGRAM, drafted_by(draft), *heads]
    return {
        "model": str(target),
        "speculative_config": entries,
        "num_threads": 1,
        "max_num_batched_tokens": 24,
    }


def random_request(rng, name):
    def ids(most):
        return rng.choices(range(VOCAB), k=rng.randint(1, most))

    def maybe(**options):
        return {key: value for key, value in options.items() if rng.random() < 0.25}

    sampling = maybe(
        top_k=5, top_p=0.8, min_p=0.1, min_tokens=rng.randint(1, 30), temperature=rng.random() * 2
    )
    sampling |= maybe(repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.2)
    return {
        "id": name,
        "prompt": rng.choice([[], [], SHARED]) + ids(20) * rng.randint(1, 4),
        "max_tokens": rng.choice([1, 2, 9, 40, 150]),
        "sampling": Sampling(seed=rng.getrandbits(64), **sampling),
        "stop_ids": (EOS,),
        **maybe(
            bad_words=[ids(2) for _ in range(20)],
            logit_bias={EOS: -3, rng.randrange(VOCAB): 2},
            guide=Guide("regex", rng.choice(["([a-f]{2,5}xy)+z", "abc[a-m]{20,70}", "(ab|cd|zq)+"])),
            return_log_probs=True,
        ),
    }


def outcome(events):
    """What the client is told, but for how it was cut into steps."""
    steps = [event for event in events if isinstance(event, StepEvent)]
    end = events[-1].finish_reason if isinstance(events[-1], StepEvent) else str(events[-1])
    if isinstance(events[-1], InvalidRequest):
        return end
    return [t for step in steps for t in step.token_ids], [p for step in steps for p in step.log_probs], end


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_random_traffic_on_a_tiny_cache(settings, monkeypatch, seed):
    monkeypatch.setattr(scheduler, "_FIRST_TOKENS", 8)  # so that short answers outgrow their blocks
    monkeypatch.setattr(scheduler, "_HEADROOM", 8)
    monkeypatch.setattr(grammar, "PATIENCE_SECONDS", 60)  # so that a step waits for every mask
    rng, engine = random.Random(seed), load_engine(parse_config(settings | {"max_num_seqs": 5}))
    solo, preempt, preempted = (
        load_engine(parse_config(settings | {"enable_prefix_caching": False})),
        engine._scheduler._preempt,
        [],
    )
    pool = engine._scheduler.pool = BlockPool(7)
    engine._scheduler._preempt = lambda sequence: preempted.append(sequence) or preempt(sequence)
    started = []

    def is_enough():
        """Drafts' lengths follow the machine's speed, so no seed is sure to preempt both classes soon."""
        classes = {sequence.request.is_background for sequence in preempted}
        return len(started) >= 60 and classes == {False, True}

    while not (is_enough() and engine.is_idle):
        assert len(started) < 600
        if not is_enough() and (engine.is_idle or rng.random() < 0.1):
            fields = random_request(rng, str(len(started)))
            methods = rng.sample(ALL, rng.choice([0, 1, 1, 1, 5]))
            drafting = {"methods": methods, "num_draft_tokens": rng.choice([None, 1, 3]), "overrides": True}
            drafting |= {
                "is_background": rng.random() < 0.3,
                "prediction": fields["prompt"] * rng.randint(0, 1),
            }
            started.append((fields, add_request(engine, **fields, **drafting)))
            wait_for(lambda: engine._attend_guides() or not engine._aside)
        engine.step()
        if rng.random() < 0.03:
            engine.cancel(rng.choice(started[-5:])[0]["id"])
        held = {block for sequence in engine._scheduler.running for block in sequence.block_table}
        assert sorted([*held, *pool._empty, *pool._unused]) == list(range(7))

    finished = [(fields, events) for fields, events in started if events[-1] is not None]
    for fields, events in finished:
        alone = add_request(solo, **fields)
        while not solo.is_idle:
            solo.step()
        assert outcome(events) == outcome(alone), fields
    drafted = {event.method for _, events in finished for event in events if isinstance(event, StepEvent)}
    assert (0.5 < len(finished) / len(started) < 1, drafted) == (True, {"", *ALL})
    assert any(getattr(events[-1], "num_cached_tokens", 0) for _, events in finished)
    assert not any(getattr(drafter, "_cursors", None) for drafter in engine._speculator.drafters.values())


@pytest.mark.parametrize("method", ALL[1:])
@pytest.mark.parametrize("fault", ["raises", "is not finite"])
def test_a_failing_drafter_falls_back_and_says_so(settings, method, fault):
    engine = load_engine(parse_config(settings))
    drafter = engine._speculator.drafters[method]
    model = drafter._model
    forward, calls = model.forward, []

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == 5 and fault == "raises":
            raise MemoryError
        return forward(*arguments) * np.float32(np.nan if len(calls) == 5 else 1)

    def run(**fields):
        events = add_request(engine, id="a", prompt=[1, 2, 3], max_tokens=30, num_draft_tokens=3, **fields)
        while not engine.is_idle:
            engine.step()
        return events

    model.forward = failing
    plain, hit, later = run(), run(methods=[method]), run(methods=[method])
    assert outcome(plain) == outcome(hit) == outcome(later)
    assert (hit[-1].gate_reason, later[-1].gate_reason) == ("fault", "")
    assert later[-1].counts.drafted > hit[-1].counts.drafted > 0


def test_a_request_that_cannot_be_admitted_fails_and_does_not_hang(tiny):
    engine = load_engine(parse_config({"model": str(tiny)}))
    engine._scheduler._allocate = lambda _: 1 / 0
    with closing(NativeRuntime(engine, 9)) as runtime, pytest.raises(Exception, match="step failed"):
        list(runtime.submit(Request(id="a", prompt=[1], max_tokens=4)))


def test_a_failed_step_spares_waiting_requests_and_a_dead_loop_fails_all(tiny):
    engine = load_engine(parse_config({"model": str(tiny), "max_num_seqs": 1}))
    deaths, forward = [], engine._runner._model.forward
    runtime = NativeRuntime(engine, 9, on_death=lambda: deaths.append(True))

    def submit(name):
        return runtime.submit(Request(id=name, prompt=[1], max_tokens=400))

    def fail_once(segments):
        engine._runner._model.forward = forward
        raise RuntimeError("boom")

    engine._runner._model.forward = fail_once
    doomed, waiting = submit("a"), submit("b")
    with pytest.raises(Exception, match="step failed: boom"):
        list(doomed)
    assert (len(list(waiting)), deaths) == (400, [])

    engine.step = lambda: None
    streams = [submit("c"), submit("d")]
    engine.cancel = lambda name: 1 / 0
    runtime.cancel("c")
    for stream in streams:
        with pytest.raises(Unavailable, match="the engine has died"):
            list(stream)
    wait_for(lambda: deaths)
    with pytest.raises(Unavailable):
        submit("e")


def test_loading_a_checkpoint_runs_none_of_its_code(tmp_path):
    folder, mark = save_tiny(tmp_path / "model"), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w')", encoding="utf-8")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"})
    edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.C", "own.C"]})
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}", encoding="utf-8")
    with LLM(folder) as llm:
        assert llm.generate("t1", SamplingParams(max_tokens=2))[0].outputs[0].finish_reason == "length"
        with pytest.raises(InvalidRequest, match="unsafe"):
            llm.generate("t1", chat=True)

    class Opens:
        def __reduce__(self):
            return open, (str(mark), "w")

    (folder / "model.safetensors").unlink()
    torch.save({"model.norm.weight": Opens()}, folder / "pytorch_model.bin")
    with pytest.raises(ConfigError, match=r"cannot read pytorch_model\.bin"):
        LLM(folder)
    assert not mark.exists()
