"""Each family against transformers on tiny random models."""

import json
from itertools import pairwise

import numpy as np
import pytest

from families import FAMILIES, NEWER, save_family
from specserve import LLM, ConfigError, SamplingParams
from specserve.backends.base import Segment
from specserve.core.config import parse_config
from specserve.engine.load import load_engine
from support import (
    BACKENDS,
    EVERY_TOKEN,
    add_request,
    assert_greedy_like_reference,
    drafted_by,
    edit_json,
    network_of,
    open_model,
    reference_logits,
    save_tiny,
    words,
)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tmp_path, family, backend):
    """The text comes in uneven parts, into a state that another text has used."""
    folder, text = save_family(tmp_path, family), EVERY_TOKEN * 3
    model, cuts = open_model(folder, backend), [0, 1, 3, 80, 81, len(text)]
    model.forward([Segment(text[::-1][:9], 0, [0], 0, state=1)])
    parts = [Segment(text[a:b], a, [3, 1, 2], b - a, state=1) for a, b in pairwise(cuts)]
    logits = np.concatenate([model.forward([part]) for part in parts])
    np.testing.assert_allclose(logits, reference_logits(folder, text), atol=3e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", NEWER)
def test_a_tree_in_a_batch_and_its_accepted_path_are_as_text(tmp_path, family, backend):
    folder, text, other = save_family(tmp_path, family), EVERY_TOKEN + EVERY_TOKEN[:5], EVERY_TOKEN[::-1][:30]
    model, blocks = open_model(folder, backend), [4, 1]
    tree = Segment([text[-1], 5, 6, 7, 8, 9], len(text) - 1, blocks, 6, [-1, -1, 1, 0, 2], state=2)
    model.forward([Segment(text[:-1], 0, blocks, 0, state=2)])
    rows = [*model.forward([Segment([*other, 3], 0, [0], 0, [-1], state=1), tree])]
    model.move_slots(blocks, [len(text) + node for node in (1, 2, 4)], len(text))
    model.advance([[], [1, 2, 4]])
    last = Segment([11], len(text) + 3, blocks, 1, state=2), Segment([4], len(other), [0], 1, state=1)
    rows += [*model.forward(last)]
    branches = [], [5], [6], [6, 7], [5, 8], [6, 7, 9], [6, 7, 9, 11]
    for row, whole in zip(rows, [*(text + branch for branch in branches), [*other, 4]], strict=True):
        alone = model.forward([Segment(whole, 0, [7, 8], 1)])[0]
        np.testing.assert_allclose(row, alone, rtol=0, atol=0 if backend == "numba" else 3e-4)


@pytest.mark.parametrize("packed", ["int8", "int4"])
def test_rounded_experts_stay_close_and_keep_their_bits_in_any_batch(tmp_path, packed):
    folder = save_family(
        tmp_path, "qwen3_moe", hidden_size=96, moe_intermediate_size=64, num_experts_per_tok=5
    )
    model, exact = open_model(folder, "numba", packed=packed), reference_logits(folder, EVERY_TOKEN)
    together = model.forward([Segment(EVERY_TOKEN, 0, [3], len(EVERY_TOKEN))])
    apart = [model.forward([Segment([token], at, [2], 1)])[0] for at, token in enumerate(EVERY_TOKEN)]
    assert np.array_equal(together, apart)
    assert 0 < np.linalg.norm(together - exact) < {"int8": 0.1, "int4": 0.5}[packed] * np.linalg.norm(exact)


@pytest.mark.parametrize("family", NEWER)
def test_no_batch_draft_preemption_or_prefix_changes_a_bit(tmp_path, tiny_draft, family):
    folder = save_family(tmp_path, family)
    prompts = [[*EVERY_TOKEN, *EVERY_TOKEN[:20], last] for last in range(3)]
    drafter = drafted_by(tiny_draft, num_speculative_tokens=2, max_tree_nodes=40)
    values = {"model": str(folder), "speculative_config": drafter, "num_threads": 1, "max_model_len": 192}
    engine = load_engine(parse_config(values | {"max_num_batched_tokens": 24}))

    def run(prompts, **fields):
        asked = {"max_tokens": 70, "return_log_probs": True, "cache_salt": None, **fields}
        streams = [add_request(engine, id=str(at), prompt=each, **asked) for at, each in enumerate(prompts)]
        while not engine.is_idle:
            engine.step()
        pairs = [
            [pair for n in events for pair in zip(n.token_ids, n.log_probs, strict=True)]
            for events in streams
        ]
        return pairs, streams[0][-1]

    plain = [run([prompt])[0][0] for prompt in prompts]
    assert_greedy_like_reference(folder, prompts[0], [token for token, _ in plain[0]])
    for num_cached in (0, 64):
        found, last = run(prompts, methods=["draft_model"], overrides=True, cache_salt="")
        assert (found, last.num_cached_tokens) == (plain, num_cached)
        assert 0 < last.counts.accepted < last.counts.drafted
    streams = [
        add_request(engine, id=str(at), prompt=prompts[at], max_tokens=70, return_log_probs=True)
        for at in (0, 1)
    ]
    while len(streams[1]) < 30:
        engine.step()
    engine._scheduler._preempt(engine._scheduler.running[1])
    while not engine.is_idle:
        engine.step()
    assert [(*event.token_ids, *event.log_probs) for event in streams[1]] == plain[1]


@pytest.mark.parametrize("family", [name for name in FAMILIES if "qwen3_5" not in name and "," not in name])
def test_as_target_and_as_draft(tmp_path, family):
    target, draft = (save_family(tmp_path / str(n), family, noise=n) for n in (0, 0.05))
    each = [SamplingParams(max_tokens=40, num_draft_tokens=length) for length in (0, 4)]
    with LLM(target, drafted_by(draft)) as llm:
        plain, drafted = llm.generate([words(EVERY_TOKEN)] * 2, each)
    assert_greedy_like_reference(target, EVERY_TOKEN, plain.outputs[0].token_ids)
    assert (drafted.outputs, drafted.total_accepted_draft_tokens > 10) == (plain.outputs, True)


def test_longrope_is_short_unless_a_longer_context_is_asked_for(tmp_path):
    folder, short = save_family(tmp_path, "phi3, LongRoPE"), EVERY_TOKEN[:20]
    with LLM(folder) as llm:
        (answer,) = llm.generate(words(short), SamplingParams(max_tokens=99))[0].outputs
    assert len(short + answer.token_ids) == 48
    assert_greedy_like_reference(folder, short, answer.token_ids)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("window", [1, 2, 70])
def test_a_tree_far_beyond_the_window_sees_what_its_text_would(tmp_path, window, backend):
    folder = save_tiny(tmp_path, family="mistral", sliding_window=window)
    model, text, blocks = open_model(folder, backend), EVERY_TOKEN * 4, [4, 1, 6, 3]
    model.forward([Segment(text[:100], 0, blocks, 0)])
    nodes, parents = [5, 6, 7, 8, 9], [-1, -1, 1, 0, 2]
    logits = model.forward([Segment([*text[100:], *nodes], 100, blocks, 6, parents), Segment([1], 0, [0], 0)])
    for row, branch in zip(logits, ([], [5], [6], [6, 7], [5, 8], [6, 7, 9]), strict=True):
        np.testing.assert_allclose(row, reference_logits(folder, text + branch)[-1], atol=2e-4)
        if backend == "numba":
            assert np.array_equal(row, model.forward([Segment(text + branch, 0, [7, 8, 9, 10], 1)])[0])


@pytest.mark.parametrize("family", [name for name in FAMILIES if "window" in name])
def test_without_layer_types_the_same_layers_have_a_window(tmp_path, family):
    folder = save_family(tmp_path, family)
    stated = network_of(folder).spec
    edit_json(folder / "config.json", layer_types=None)
    assert (network_of(folder).spec, stated.max_positions) == (stated, 512)


def test_thinking_can_be_switched_off(tiny):
    template = (
        "{{ messages[0].content }}{% if enable_thinking is defined and not enable_thinking %} t9{% endif %}"
    )
    for setting, prompt in (({}, [1]), ({"enable_thinking": False}, [1, 9])):
        with LLM(tiny, chat_template=template, **setting) as llm:
            assert llm.generate("t1", SamplingParams(max_tokens=1), chat=True)[0].prompt_token_ids == prompt


@pytest.mark.parametrize("keys", [{}, {"use_sliding_window": None, "layer_types": None}])
def test_qwen2s_unused_window_is_none(tmp_path, keys):
    """Its published configurations have one, beside use_sliding_window: false."""
    path = save_tiny(tmp_path, family="qwen2") / "config.json"
    config = json.loads(path.read_bytes()) | {"sliding_window": 70} | keys
    path.write_text(json.dumps(config), encoding="utf-8")
    assert not any(layer.attention.window for layer in network_of(tmp_path).spec.layers)


def test_smollm3s_absent_keys_default_as_in_transformers(tmp_path):
    path = (
        save_tiny(tmp_path, **FAMILIES["smollm3"], num_attention_heads=12, num_key_value_heads=4)
        / "config.json"
    )
    absent = {"no_rope_layers", "no_rope_layer_interval", "rope_parameters", "layer_types"}
    absent |= {"tie_word_embeddings", "num_key_value_heads", "use_sliding_window"}
    kept = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in absent}
    path.write_text(json.dumps(kept), encoding="utf-8")
    logits = open_model(tmp_path, "numba").forward([Segment(EVERY_TOKEN, 0, [3], len(EVERY_TOKEN))])
    np.testing.assert_allclose(logits, reference_logits(tmp_path, EVERY_TOKEN), atol=2e-4)


@pytest.mark.parametrize(("family", "flags"), [("smollm3", [1]), ("smollm3", "10"), ("llama", [1, 0])])
def test_no_rope_layers_that_cannot_be_followed_are_refused(tmp_path, family, flags):
    edit_json(save_tiny(tmp_path, family=family, pad_token_id=None) / "config.json", no_rope_layers=flags)
    with pytest.raises(ConfigError, match="no_rope_layers"):
        LLM(tmp_path)
