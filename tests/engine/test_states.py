"""Recurrent states in the engine: who has one, and which prefixes can be resumed."""

import numpy as np
import pytest

from families import save_family
from specserve import LLM, ConfigError
from specserve.backends.cpu.backend import CpuBackend
from specserve.core.config import parse_config
from specserve.engine.load import load_engine
from specserve.engine.plan import make_plan
from support import VOCAB, add_request, drafted_by

SYSTEM, *TAILS = np.random.default_rng(0).integers(VOCAB, size=(4, 200)).tolist()


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    folder = save_family(tmp_path_factory.mktemp("hybrid"), "qwen3_5")
    return {"model": str(folder), "num_threads": 1, "max_num_batched_tokens": 50}


def run(engine, *prompts, salt=""):
    """Each answer with its log-probabilities, and each one's cached tokens."""
    fields = {"max_tokens": 4, "return_log_probs": True, "cache_salt": salt}
    streams = [add_request(engine, id=str(at), prompt=each, **fields) for at, each in enumerate(prompts)]
    while not engine.is_idle:
        engine.step()
    answers = [[(event.token_ids, event.log_probs) for event in events] for events in streams]
    return answers, [events[-1].num_cached_tokens for events in streams]


def test_a_prefix_is_resumed_from_its_last_checkpoint(values):
    engine = load_engine(parse_config(values))
    first, second, third = (SYSTEM[:140] + tail for tail in TAILS)
    # The second finds the shared blocks without a state, and leaves one there for the third.
    prompts = {0: first, 1: second, 2: third, 3: [*third, 1, 2], 4: [*third[:300], *TAILS[0][:30]]}
    found = [run(engine, prompt) for prompt in prompts.values()]
    assert [cached for _, (cached,) in found] == [0, 0, 128, 320, 256]
    assert [answers for answers, _ in found] == [run(engine, each, salt=None)[0] for each in prompts.values()]
    assert run(engine, first, salt="another")[1] == [0]
    engine.release_cache(prefixes_too=False)
    assert run(engine, first) == (found[0][0], [320])
    engine.release_cache(prefixes_too=True)
    assert run(engine, first) == found[0]


@pytest.mark.parametrize("count", [1, 2, 3])
def test_requests_wait_for_a_state_and_checkpoints_give_way(values, count):
    engine, prompts = load_engine(parse_config(values)), [SYSTEM + tail[:9] for tail in TAILS] * 2
    expected, states = run(engine, *prompts, salt=None)[0], engine._scheduler._states
    states.pool = type(states.pool)(count)
    answers, cached = run(engine, *prompts)
    assert (answers, states.pool.num_free, any(cached)) == (expected, count, count > 1)


def test_the_states_come_out_of_the_caches_budget(values):
    state, block = 4 * 2 * (6 * 11 * 70 + 3 * (2 * 2 * 11 + 6 * 70)), 64 * 4 * 2 * 2 * 24
    config = values | {"max_model_len": 128, "kv_cache_memory_bytes": 3 * state + 8 * block}
    plan = make_plan(parse_config(config))
    options = plan.target.options
    assert plan.cache_bytes == options.num_states * state + options.num_blocks * block
    assert (options.num_states > 1, plan.cache_bytes <= config["kv_cache_memory_bytes"]) == (True, True)
    with pytest.raises(ConfigError, match=f"one request of 128 tokens takes {state + 2 * block}"):
        make_plan(parse_config(config | {"kv_cache_memory_bytes": state}))


def test_a_long_context_leaves_other_requests_their_states(values, monkeypatch, caplog):
    monkeypatch.setattr(CpuBackend, "default_cache_bytes", lambda *_: 200_000)
    options = make_plan(parse_config(values | {"max_model_len": 512})).target.options
    assert (options.max_positions, options.num_states) == (512, 2)
    assert "states for only 2 requests" in caplog.text


def test_a_draft_model_with_a_state_is_refused(values, tiny):
    with pytest.raises(ConfigError, match="gated delta layers, which only a target may have"):
        LLM(tiny, drafted_by(values["model"]))
