"""A LoRA adapter's folder as the model, against PEFT running it unmerged."""

import shutil

import numpy as np
import pytest

from families import save_adapter, save_family
from specserve import LLM, ConfigError, SamplingParams
from specserve.backends.base import Segment
from specserve.models.checkpoint import Checkpoint
from support import EVERY_TOKEN, edit_json, open_model, reference_logits, save_tiny, words

ADAPTERS = {
    "all linear layers": ("qwen3", {"target_modules": "all-linear"}),
    "patterns and rsLoRA": (
        "qwen2",
        {"target_modules": ["q_proj", "up_proj"], "use_rslora": True}
        | {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.up_proj": 3}},
    ),
    "DoRA": ("mistral", {"target_modules": ["v_proj", "down_proj"], "use_dora": True}),
    "the embedding, and layers saved whole": (
        "mistral",
        {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head", "norm"]},
    ),
    "one of a tied pair": ("gemma3", {"target_modules": ["lm_head"]}),
    "fused projections": ("phi3", {"target_modules": ["qkv_proj", "gate_up_proj"]}),
    "gated delta layers": ("qwen3_5", {"target_modules": ["in_proj_qkv", "q_proj"]}),
}


def logits(model):
    return open_model(model, "numba").forward([Segment(EVERY_TOKEN, 0, [3], len(EVERY_TOKEN))])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ADAPTERS)
def test_the_merged_model_is_the_adapted_one(tmp_path, name):
    base = save_family(tmp_path / "base", ADAPTERS[name][0])
    expected = save_adapter(tmp_path / "lora", base, **ADAPTERS[name][1])
    assert np.abs(expected - reference_logits(base, EVERY_TOKEN)).max() > 0.1
    np.testing.assert_allclose(logits(tmp_path / "lora"), expected, atol=5e-4)
    # Triton's models are given the folder that the launcher found.
    np.testing.assert_allclose(logits(Checkpoint.open(str(tmp_path / "lora")).folder), expected, atol=5e-4)


def test_a_model_beside_the_adapter_is_its_base(tmp_path, tiny):
    expected = save_adapter(
        folder := shutil.copytree(tiny, tmp_path / "both"), tiny, target_modules=["v_proj"]
    )
    edit_json(folder / "adapter_config.json", base_model_name_or_path="./gone")
    np.testing.assert_allclose(logits(folder), expected, atol=5e-4)


def test_the_adapters_own_tokenizer_goes_first(tmp_path, tiny):
    save_adapter(tmp_path / "lora", tiny, target_modules=["v_proj"])
    for first in (1, 48):
        with LLM(tmp_path / "lora") as llm:
            assert llm.generate(words([1]), SamplingParams(max_tokens=1))[0].prompt_token_ids == [first]
        other = save_tiny(tmp_path / "other", vocabulary={f"t{49 - n}": n for n in range(50)})
        for file in other.glob("tokenizer*"):
            shutil.copy(file, tmp_path / "lora")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3' is not supported"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"use_dora": True}, "do not agree with use_dora"),
        ({"lora_alpha": "x"}, "lora_alpha"),
        ({"base_model_name_or_path": None}, "base_model_name_or_path .* should name a whole model"),
        ({"base_model_name_or_path": "./gone"}, "base_model_name_or_path .* is not a folder"),
        ({"base_model_name_or_path": "lora"}, "should name a whole model"),
        ({"base_model_name_or_path": "narrow"}, "does not fit its base model at model.layers.0"),
        ({"base_model_name_or_path": "rounded"}, "merged only into floats"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, tiny, monkeypatch, changes, cause):
    monkeypatch.chdir(tmp_path)
    save_adapter("lora", tiny, target_modules=["v_proj"])
    save_tiny(tmp_path / "narrow", hidden_size=60)
    edit_json(save_tiny(tmp_path / "rounded") / "config.json", quantization_config={"quant_method": "fp8"})
    edit_json(tmp_path / "lora/adapter_config.json", **changes)
    with pytest.raises(ConfigError, match=cause):
        logits("lora")
