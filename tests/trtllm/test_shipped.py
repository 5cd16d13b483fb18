"""The shipped GPU configurations: their commands, their memory, and the repositories that they generate."""

import json
import math

import pytest
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from specserve import ConfigError
from specserve.core.files import load_config
from specserve.models.checkpoint import Checkpoint
from specserve.models.decoder import decoder
from specserve.models.families import read_spec
from specserve_build import repository
from specserve_build.machine import Gpu
from specserve_build.memory import place
from specserve_build.recipes import make_recipes
from specserve_build.tree import make_tree, most_parents_in_a_level
from specserve_build.vocabulary import Vocabulary
from standin import CONTRACT, tools
from support import ROOT

# From each model's config.json, since most are too large or too private to fetch in a test.
KEYS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "lmsys/vicuna-7b-v1.3": (4096, 11008, 32, 32, 32, 32000),
    "double7/vicuna-68m": (768, 3072, 2, 12, 12, 32000),
    "meta-llama/Llama-3.1-8B-Instruct": (4096, 14336, 32, 32, 8, 128256),
    "meta-llama/Llama-3.1-70B-Instruct": (8192, 28672, 80, 64, 8, 128256),
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": (2048, 8192, 24, 32, 32, 49152),
    "HuggingFaceTB/SmolLM2-135M-Instruct": (576, 1536, 30, 9, 3, 49152),
}
# The GiB that each file's comment promises, as such cards report them.
FITS = {
    "smollm2-gpu": [[22]],
    "vicuna-7b": [[79], [22] * 3],
    "llama-3.1-8b-lookup": [[22]],
    "llama-3.1-8b-eagle": [[79], [39] * 2],
    "llama-3.1-70b": [[79] * 4],
}


def generate(tmp_path, name, gibibytes):
    config = load_config(ROOT / f"configs/{name}.yaml", {"engine_dir": f"/work/engines/{name}"})
    recipes, specs = make_recipes(config), {}
    for recipe in recipes:
        model = config.drafters["draft_model"].model if recipe.name == "draft_model" else config.model
        values = {"model_type": "llama", **dict(zip(KEYS.split(), SHAPES[model], strict=True))}
        (tmp_path / "config.json").write_text(json.dumps(values), encoding="utf-8")
        specs[recipe.name] = read_spec(Checkpoint(model, tmp_path))
    placements = place(
        recipes, specs, [Gpu("GPU", 9.0, size << 30) for size in gibibytes], config.gpu_memory_utilization
    )
    return recipes, specs, placements


@pytest.mark.parametrize(("name", "gibibytes"), [(name, sizes) for name in FITS for sizes in FITS[name]])
def test_it_fits_and_agrees_with_nvidias_interface(tmp_path, name, gibibytes):
    recipes, specs, placements = generate(tmp_path, name, gibibytes)
    used = [0] * len(gibibytes)
    for recipe in recipes:
        tools.parser(recipe.converter.parent.name).parse_args(recipe.convert_command()[2:])
        tools.parser("trtllm-build").parse_args(recipe.build_command()[1:])
        spec, (gpus, tokens) = specs[recipe.name], placements[recipe.name]
        assert tokens >= recipe.max_model_len + recipe.max_draft_len
        graph = decoder(spec)
        held = 2 * (sum(param.size for param in graph.params) + tokens * 2 * math.prod(graph.kv_shape))
        for gpu in gpus:
            used[gpu] += held / len(gpus) / 2**30
    assert all(share < 0.9 * size for share, size in zip(used, gibibytes, strict=True))

    for path, text in repository.files(recipes, placements, Vocabulary([""], "{}", [0])).items():
        if path.endswith(".pbtxt"):
            model = text_format.Parse(text, model_config_pb2.ModelConfig())
            if model.backend == "tensorrtllm":
                check_against_the_contract(model)


def check_against_the_contract(model):
    for side, declared in (("inputs", model.input), ("outputs", model.output)):
        for tensor in declared:
            found = {"data_type": model_config_pb2.DataType.Name(tensor.data_type), "dims": list(tensor.dims)}
            if side == "inputs":
                found |= {"optional": tensor.optional} | (
                    {"allow_ragged_batch": True} if tensor.allow_ragged_batch else {}
                )
            assert (
                found | ({"reshape": []} if tensor.HasField("reshape") else {}) == CONTRACT[side][tensor.name]
            )
    assert {name for name, entry in CONTRACT["inputs"].items() if not entry["optional"]} <= {
        t.name for t in model.input
    }
    assert set(CONTRACT["required_parameters"]) <= set(model.parameters) <= set(CONTRACT["parameters"])
    for key in set(model.parameters) & set(CONTRACT["parameter_choices"]):
        assert model.parameters[key].string_value in CONTRACT["parameter_choices"][key]
    assert model.model_transaction_policy.decoupled


def test_four_vicuna_engines_do_not_fit_one_small_gpu(tmp_path):
    with pytest.raises(ConfigError, match="do not fit GPU 0"):
        generate(tmp_path, "vicuna-7b", [39])


@pytest.mark.parametrize("depth", range(1, 11))
def test_a_tree_has_its_depth_and_every_ancestor(depth):
    tree = make_tree(depth)
    assert (max(map(len, tree)), len(tree)) == (depth, 10 if depth == 1 else 63)
    assert all(node[:-1] in tree for node in tree if len(node) > 1)
    assert most_parents_in_a_level(tree) <= 10
