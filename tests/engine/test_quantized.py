"""AWQ, GPTQ, FP8 and compressed-tensors checkpoints, against the libraries that packed them."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from make_quantized import FOLDER, PROMPT, digest
from quantized import values_of
from specserve import LLM, ConfigError, SamplingParams
from specserve.backends.base import Segment
from support import drafted_by, edit_json, load_network, network_of, specserve_in_process, words

CASES = sorted(path.name for path in FOLDER.iterdir())
WHOLE = [Segment(PROMPT, 0, [3], len(PROMPT))]
LAYER = "model.layers.0.mlp.down_proj."


def expected(case):
    return json.loads((FOLDER / case / "expected.json").read_bytes())


@pytest.fixture
def copy_of(tmp_path, tiny):
    """With a tokenizer, and with changes to the quantization_config."""

    def copy(case, **changes):
        folder = shutil.copytree(FOLDER / case, tmp_path / case)
        for path in tiny.glob("tokenizer*"):
            shutil.copy(path, folder)
        if changes:
            settings = json.loads((folder / "config.json").read_bytes())["quantization_config"]
            edit_json(folder / "config.json", quantization_config=settings | changes)
        return folder

    return copy


@pytest.mark.parametrize("case", CASES)
def test_every_value_is_the_librarys(case):
    network, theirs = network_of(FOLDER / case), expected(case)
    quantized = {name: weight for name, weight in network.weights().items() if weight.decode}
    assert {name: digest(weight.dequantize()) for name, weight in quantized.items()} == theirs["digests"]
    for weight in (each for each in quantized.values() if each.coding):
        layout, order = weight.coding.layout, weight.coding.order
        values = weight.dequantize()[:, slice(None) if order is None else order]
        np.testing.assert_allclose(values_of(weight.coding.unpack(weight.read()), layout), values, atol=1e-7)
    np.testing.assert_allclose(load_network(network, "torch").forward(WHOLE), theirs["logits"], atol=1e-3)


@pytest.mark.parametrize("case", ["awq", "ct_actorder", "fp8_block", "ct_float"])
def test_the_kernels_give_its_logits_and_drafts_change_nothing(copy_of, case):
    folder, theirs = copy_of(case), np.array(expected(case)["logits"])
    ours = load_network(network_of(folder), "numba").forward(WHOLE)
    limit = 1e-4 if "f" in case else 0.05  # Beside integers, the inputs are rounded.
    assert np.linalg.norm(ours - theirs) < limit * np.linalg.norm(theirs)
    each = [SamplingParams(temperature=0, max_tokens=16, num_draft_tokens=length) for length in (0, 3)]
    with LLM(folder, drafted_by(folder)) as llm:
        plain, drafted = llm.generate([words(PROMPT)] * 2, each)
    assert (drafted.outputs, drafted.total_accepted_draft_tokens > 3) == (plain.outputs, True)


def test_a_pattern_may_name_layers_as_a_model_with_a_vision_tower_stores_them(copy_of):
    groups = json.loads((FOLDER / "ct_int/config.json").read_bytes())["quantization_config"]["config_groups"]
    groups["group_1"]["targets"] = [r"re:model\.language_model\.layers\.0\..*q_proj"]
    folder = copy_of("ct_int", config_groups=groups, ignore=[])  # What is stored as floats needs no entry.
    found = load_network(network_of(folder), "torch").forward(WHOLE)
    np.testing.assert_allclose(found, expected("ct_int")["logits"], atol=1e-3)


def test_rounding_that_is_not_applied_is_named(caplog):
    network_of(FOLDER / "ct_float").weights()
    assert "input_activations or kv_cache_scheme is not applied" in caplog.text


@pytest.mark.parametrize(
    ("case", "changes", "cause"),
    [
        ("awq", {"version": "gemv"}, "version 'gemv'"),
        ("awq", {"bits": 8}, "bits 8"),
        ("awq", {"group_size": 64}, r"qzeros is \(1, 16\), but the configuration implies \(2, 16\)"),
        ("awq", {"group_size": "128"}, "group_size should be"),
        ("awq", {"group_size": None}, "lacks 'group_size'"),
        ("awq", {"quant_method": "hqq"}, "quant_method hqq"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"dynamic": {"+:(": {}}}, "quantization_config"),
        ("fp8_block", {"fmt": "e5m2"}, "fmt 'e5m2'"),
        ("fp8_block", {"weight_block_size": [64, 64]}, "weight_scale_inv is"),
        ("ct_int", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("ct_int", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("ct_int", {"config_groups": {"FP8": ["Linear"]}}, "config_groups {'FP8'"),
        ("ct_int", {"ignore": ["re:.*"]}, "lacks the tensor"),
    ],
)
def test_settings_that_cannot_be_followed_are_refused_by_name(copy_of, case, changes, cause):
    with pytest.raises(ConfigError, match=cause):
        network_of(copy_of(case, **changes)).weights()


@pytest.mark.parametrize(
    ("case", "tensor", "value", "cause"),
    [
        ("awq", "scales", None, "lacks the tensor .*scales"),
        ("awq", "scales", torch.inf, "scale that is not finite"),
        ("gptq", "g_idx", 99, "should hold groups from 0 to 3"),
        ("fp8_block", "weight_scale_inv", None, "lacks the tensor .*weight_scale"),
        ("fp8_block", "weight", torch.nan, "holds NaN"),
        ("ct_int", "weight_shape", 7, r"says \(7, 7\)"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(copy_of, case, tensor, value, cause):
    tensors = load_file(path := copy_of(case) / "model.safetensors")
    old = tensors.pop(LAYER + tensor)
    if value is not None:
        tensors[LAYER + tensor] = torch.full(old.shape, value).to(old.dtype)
    save_file(tensors, path)
    with pytest.raises(ConfigError, match=cause):
        load_network(network_of(path.parent), "torch").forward(WHOLE)


def test_joint_training_says_that_it_needs_floats(copy_of, tmp_path):
    flags = "--joint", "--raw", f"--model={copy_of('awq')}", f"--out={tmp_path / 'out'}"
    assert "is quantised (quantization_config)" in specserve_in_process("train", "medusa", *flags).stderr
