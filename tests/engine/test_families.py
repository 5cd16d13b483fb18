"""Each family against transformers on tiny random models."""

import json

import numpy as np
import pytest

from specserve import LLM, ConfigError, SamplingParams
from specserve.backends.base import Segment
from support import (
    BACKENDS,
    EVERY_TOKEN,
    assert_greedy_like_reference,
    drafted_by,
    edit_json,
    network_of,
    open_model,
    reference_logits,
    save_tiny,
    words,
)

WINDOW = {"use_sliding_window": True, "sliding_window": 3}
FAMILIES = {
    "mistral": {"family": "mistral", "sliding_window": None, "head_dim": 20},
    "mistral, a window": {"family": "mistral", "sliding_window": 21},
    "qwen2, a window in one layer": {"family": "qwen2", **WINDOW, "max_window_layers": 1},
    "smollm3, a window": {"family": "smollm3", **WINDOW, "no_rope_layers": [0, 1], "pad_token_id": None},
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True},
    "qwen3": {"family": "qwen3", "head_dim": 80},
    "qwen3, biases": {"family": "qwen3", "head_dim": 10, "attention_bias": True},
    "smollm3": {"family": "smollm3", "num_hidden_layers": 5, "pad_token_id": None},
    "smollm3, no RoPE first": {"family": "smollm3", "no_rope_layers": [0, 1], "pad_token_id": None},
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tmp_path, family, backend):
    folder = save_tiny(tmp_path, **FAMILIES[family])
    logits = open_model(folder, backend).forward([Segment(EVERY_TOKEN, 0, [3], len(EVERY_TOKEN))])
    np.testing.assert_allclose(logits, reference_logits(folder, EVERY_TOKEN), atol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_as_target_and_as_draft(tmp_path, family):
    target, draft = (save_tiny(tmp_path / str(n), noise=n, **FAMILIES[family]) for n in (0, 0.1))
    each = [SamplingParams(max_tokens=40, num_draft_tokens=length) for length in (0, 4)]
    with LLM(target, drafted_by(draft)) as llm:
        plain, drafted = llm.generate([words(EVERY_TOKEN)] * 2, each)
    assert_greedy_like_reference(target, EVERY_TOKEN, plain.outputs[0].token_ids)
    assert (drafted.outputs, drafted.total_accepted_draft_tokens > 10) == (plain.outputs, True)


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
    folder = save_tiny(tmp_path, **FAMILIES[family])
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
