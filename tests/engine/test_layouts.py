"""The newer families as they are published: beside a vision tower, in older spellings, and as GGUF."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from families import save_family
from gguf_files import FOLDER, LOSSLESS, save_lossless
from specserve import ConfigError
from specserve.backends.base import Segment
from specserve.backends.torch.parameters import Parameters
from specserve.models.checkpoint import Checkpoint
from specserve.models.drafts.mtp import open_mtp
from specserve.models.gguf.header import Metadata
from specserve.models.gguf.keys import Keys
from specserve.models.gguf.rope import rope_keys
from specserve.models.graph import Param
from specserve.models.network import open_network
from specserve.models.rope import read_rope
from specserve.models.tokenizer import Tokenizer
from support import EVERY_TOKEN, edit_json, load_network, network_of, reference_logits

TEXT = EVERY_TOKEN * 2
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 72}
WRAPPERS = {
    "gemma3": ("gemma3", _TOWER),
    "ministral3": ("mistral3", _TOWER),
    "mistral": ("mistral3", _TOWER),
    "qwen3_5": ("qwen3_5", _QWEN_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN_TOWER),
}


def logits(model, backend="numba"):
    return load_network(network_of(model), backend).forward([Segment(TEXT, 0, [3, 1], len(TEXT))])


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_model_that_sees_images_serves_its_text_model(tmp_path, family):
    text_model = transformers.AutoModelForCausalLM.from_pretrained(save_family(tmp_path / "text", family))
    (kind, tower), own = WRAPPERS[family], text_model.config
    keys = {
        "text_config": own.to_dict() | {"eos_token_id": 7},
        "tie_word_embeddings": own.tie_word_embeddings,
    }
    config = transformers.AutoConfig.for_model(kind, vision_config=dict(tower), **keys)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text_model.model.state_dict())
    whole.lm_head.load_state_dict(text_model.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    np.testing.assert_allclose(logits(tmp_path), reference_logits(tmp_path / "text", TEXT), atol=3e-4)
    assert Checkpoint.open(str(tmp_path)).eos_ids() == (7,)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "t3 {{ messages[0].content }}"}')
    for file in (tmp_path / "text").glob("tokenizer*"):
        shutil.copy(file, tmp_path)
    assert Tokenizer(Checkpoint.open(str(tmp_path))).encode_chat("t4") == [3, 4]
    if family.startswith("qwen3_5"):  # A fine-tune of the text model keeps the longer names.
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).save_pretrained(tmp_path / "tuned")
        assert np.array_equal(logits(tmp_path / "tuned"), logits(tmp_path))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_weights_that_are_stored_less_one_are_not_rounded_again(tmp_path, family):
    checkpoint = Checkpoint.open(str(save_family(tmp_path, family, torch.bfloat16)))
    stored = load_file(tmp_path / "model.safetensors")["model.norm.weight"].float() + 1
    network = open_network(checkpoint, "bfloat16")
    parameters = Parameters(network.weights(), torch.device("cpu"), torch.bfloat16)
    assert torch.equal(parameters.tensor(Param("model.norm.weight", (72,))), stored)
    assert np.isfinite(
        load_network(network, "torch", "bfloat16").forward([Segment(TEXT, 0, [3, 1], 1)])
    ).all()


@pytest.mark.parametrize(
    ("stated", "factor"), [({"attn_factor": 0.87825}, 1), ({"attention_factor": 1.5}, 1.5)]
)
def test_yarns_factor_is_stated_whole_or_as_vllms_multiplier(stated, factor):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64} | stated
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 64}
    keys["yarn_attn_factor"] = max(stated.values())
    converted = rope_keys(Keys(Metadata({f"qwen3.rope.scaling.{n}": keys[n] for n in keys}), "qwen3"), {}, 8)
    for config in ({"rope_scaling": scaling}, converted):
        assert read_rope(config, 8).factor == pytest.approx(factor, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "gemma3",
            {"layer_types": None, "sliding_window_pattern": 2, "rope_parameters": None, "rope_theta": 9000.0}
            | {"rope_local_base_freq": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        (
            "phi3, LongRoPE",
            {"rope_parameters": None, "partial_rotary_factor": 0.5}
            | {"rope_scaling": {"type": "su", "short_factor": [1, 1.2, 2], "long_factor": [2, 5, 9]}},
        ),
        ("qwen3_moe", {"num_local_experts": None, "num_experts": 7}),
        (
            "qwen3_5",
            {
                "layer_types": None,
                "full_attention_interval": 2,
                "attn_output_gate": True,
                "mlp_only_layers": [],
            }
            | {
                "rope_parameters": {
                    "rope_type": "default",
                    "mrope_interleaved": True,
                    "mrope_section": [1, 1, 1],
                }
            },
        ),
    ],
)
def test_other_spellings_give_the_same_model(tmp_path, family, changes):
    saved = network_of(save_family(tmp_path, family)).spec
    edit_json(tmp_path / "config.json", **changes)
    assert network_of(tmp_path).spec == saved


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_experts_load_one_by_one_and_fused(tmp_path, family):
    apart = save_family(tmp_path / "apart", family)
    fused = save_family(tmp_path / "fused", family, save={"save_original_format": False})
    names = [" ".join(load_file(folder / "model.safetensors")) for folder in (apart, fused)]
    assert ("experts.6.up_proj" in names[0], "experts.gate_up_proj" in names[1]) == (True, True)
    assert np.array_equal(logits(apart), logits(fused))
    tensors = load_file(file := apart / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "1.mlp.experts.6.up" not in name}, file)
    with pytest.raises(ConfigError, match=r"lacks the tensor model\.layers\.1\.mlp\.experts\.6\.up_proj"):
        logits(apart)


@pytest.mark.parametrize("family", LOSSLESS)
def test_llama_cpps_conversion_is_its_original(tmp_path, family):
    original, file = save_lossless(tmp_path, family), FOLDER / f"{family}-BF16.gguf"
    expected = reference_logits(original, TEXT)
    for backend in ("numba", "torch"):
        found = logits(file, backend)
        np.testing.assert_allclose(found, expected[:, : found.shape[1]], atol=1e-3)
    if family.startswith("qwen3_5"):
        heads = []
        for network in map(network_of, (original, file)):
            target = load_network(network, "numba", aux=(len(network.spec.layers),))
            target.forward([Segment(TEXT[:20], 0, [0], 0)])
            head = load_network(open_mtp(network), "numba", target=target)
            heads.append(head.forward([Segment(TEXT[1:21], 0, [0], 20)]))
        np.testing.assert_allclose(*heads, atol=1e-3)


def test_quantised_experts_and_delta_layers_run_in_their_bits():
    file = FOLDER / "qwen3_5_moe-Q8_0.gguf"
    ours, exact = logits(file), logits(file, "torch")
    assert all(each.coding for name, each in network_of(file).weights().items() if ".experts." in name)
    assert 0 < np.median(np.abs(ours - exact)) < 0.05 * exact.std()


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3", {"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters"),
        (
            "phi3, LongRoPE",
            {"rope_parameters": {"rope_type": "longrope", "short_factor": [1]}},
            "short_factor",
        ),
        ("qwen3_moe", {"num_experts_per_tok": 8}, "num_experts_per_tok"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "linear_num_key_heads"),
        ("qwen3_5", {"layer_types": ["sliding_attention"] * 3}, "layer_types"),
        (
            "qwen3_5",
            {"model_type": "gemma4", "architectures": ["Gemma4ForConditionalGeneration"]},
            "Qwen3_5Moe",
        ),
    ],
)
def test_what_cannot_be_followed_is_refused_before_the_weights(tmp_path, family, changes, cause):
    edit_json(save_family(tmp_path, family) / "config.json", **changes)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=cause):
        network_of(tmp_path)
