"""An engine is built from what its checkpoint says, or the build is refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from random_heads import RandomHeads
from specserve import ConfigError
from specserve.core.files import load_config
from specserve.models.checkpoint import Checkpoint
from specserve.models.network import open_network
from specserve_build.pipeline import build
from specserve_build.sources import Source
from specserve_build.steps import _STAMP
from standin.machine import save_eagle, save_medusa
from support import VOCAB, reference_logits, save_tiny

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


def saved(folder, change, **config):
    path = save_tiny(folder, **config) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, metadata={"format": "pt"})
    return folder


def with_own_output(tensors):
    tensors[OUTPUT] = tensors[EMBEDDING].flip(0)


@pytest.mark.parametrize("change", [with_own_output, lambda each: each.update({OUTPUT: each.pop(EMBEDDING)})])
def test_the_converter_gets_a_stored_output_layer_untied(tmp_path, change):
    checkpoint = Checkpoint.open(str(saved(tmp_path / "tied", change, tie_word_embeddings=True)))
    Source(open_network(checkpoint)).stage(tmp_path)
    assert json.loads((tmp_path / "model/config.json").read_bytes())["tie_word_embeddings"] is False
    assert (reference_logits(tmp_path / "model", [1, 2]) == reference_logits(checkpoint.folder, [1, 2])).all()


def test_an_engine_built_with_the_tied_layer_is_stale(in_machine, tmp_path):
    model = saved(tmp_path / "tied", with_own_output, tie_word_embeddings=True)
    build(load_config(in_machine.configure(model=model), {}))
    assert json.loads((in_machine.engines / "target" / _STAMP).read_bytes())["output_layer"] == "stored"


def eagle_with_output(folder):
    heads = RandomHeads(folder / "heads", "eagle", save_tiny(folder / "model"), rope_theta=10000.0)
    heads.tensors[OUTPUT] = torch.ones(VOCAB, 72)
    heads.save()
    return {"model": folder / "model", "speculative_config": heads.entry()}


REFUSALS = {
    "holds the tensor lm_head.bias": lambda f: {
        "model": saved(f, lambda tensors: tensors.update({"lm_head.bias": torch.ones(VOCAB)}))
    },
    "has mlp_bias": lambda f: {"model": save_tiny(f, mlp_bias=True)},
    "has attention_bias": lambda f: {
        "model": save_tiny(f, attention_bias=True),
        "speculative_config": save_medusa(f / "heads", 72, VOCAB),
    },
    "their own rope_theta": lambda f: {
        "model": save_tiny(f),
        "speculative_config": save_eagle(f / "heads", 72, VOCAB, rope_theta=5e5),
    },
    "their own qkv_bias": lambda f: {
        "model": save_tiny(f),
        "speculative_config": RandomHeads(f / "heads", "eagle", f, qkv_bias=True).entry(),
    },
    "their own lm_head.weight": eagle_with_output,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_a_converter_would_drop_is_refused_before_anything_slow(in_machine, tmp_path, message):
    with pytest.raises(ConfigError, match=message):
        build(load_config(in_machine.configure(**REFUSALS[message](tmp_path / "source")), {}))
    assert in_machine.calls() == []
