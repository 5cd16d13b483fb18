"""Puts the engines on GPUs, and shares out what is left among their KV caches. The sizes are estimates."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from specserve.core.config import GIB
from specserve.core.errors import ConfigError
from specserve.core.methods import HEADS
from specserve.models.spec import ModelSpec
from specserve.models.weight import FLOAT_BYTES
from specserve_build.machine import Gpu
from specserve_build.recipes import Recipe

_PROCESS_BYTES = GIB  # Each rank has a CUDA context and workspaces of its own.
_QUANTISED_BYTES = {"int8": 1, "int4": 0.5}
_SPARE_TOKENS = 128  # A longest request also caches its tree, and whole blocks.


class Placement(NamedTuple):
    gpus: list[int]
    cache_tokens: int


def place(
    recipes: Sequence[Recipe], specs: Mapping[str, ModelSpec], gpus: Sequence[Gpu], utilization: float
) -> dict[str, Placement]:
    """Each cache gets an absolute size, so the order in which the engines load does not matter."""
    fixed = {recipe.name: _fixed_bytes(recipe, specs[recipe.name]) for recipe in recipes}
    request = {recipe.name: _longest(recipe) * _token_bytes(recipe, specs[recipe.name]) for recipe in recipes}
    free = [gpu.memory * utilization for gpu in gpus]
    cached = [0.0] * len(gpus)  # bytes for one longest request in each of a GPU's engines
    chosen = {}
    for recipe in sorted(recipes, key=lambda recipe: -fixed[recipe.name]):
        if recipe.ranks > len(gpus):
            raise ConfigError(
                f"the {recipe.name} engine is split over {recipe.ranks} GPUs, but there are {len(gpus)}"
            )
        emptiest = sorted(range(len(gpus)), key=lambda gpu: cached[gpu] - free[gpu])
        chosen[recipe.name] = sorted(emptiest[: recipe.ranks])
        for gpu in chosen[recipe.name]:
            free[gpu] -= fixed[recipe.name]
            cached[gpu] += request[recipe.name]

    for gpu, device in enumerate(gpus):
        if cached[gpu] > free[gpu]:
            needs = ", ".join(
                f"{name} {(fixed[name] + request[name]) / GIB:.1f}" for name in chosen if gpu in chosen[name]
            )
            has_heads = any(name in HEADS for name in chosen)
            copies = " (each engine with heads holds its own copy of the target)" if has_heads else ""
            raise ConfigError(
                f"the engines do not fit GPU {gpu}, {device.name}: they need {needs} GiB{copies}, "
                f"and may use {device.memory * utilization / GIB:.1f}; "
                "drop one, quantise, or lower max_model_len"
            )
    placements = {}
    for recipe in recipes:
        requests = min(recipe.max_batch_size, *(free[gpu] / cached[gpu] for gpu in chosen[recipe.name]))
        placements[recipe.name] = Placement(chosen[recipe.name], int(requests * _longest(recipe)))
    return placements


def _longest(recipe: Recipe) -> int:
    return recipe.max_model_len + _SPARE_TOKENS


def _fixed_bytes(recipe: Recipe, spec: ModelSpec) -> float:
    """On each of the engine's GPUs: weights, activations and logits."""
    size, hidden, own = FLOAT_BYTES[recipe.dtype], spec.hidden_size, spec.layers[0].attention
    wide, table = spec.layers[0].mlp.intermediate_size, spec.vocab_size * hidden
    layer = hidden * (2 * (own.num_heads + own.num_kv_heads) * own.head_dim + 3 * wide)
    layers, embeddings, outputs = len(spec.layers) * layer, 1, 1
    if recipe.name == "medusa":
        layers += recipe.depth * recipe.medusa_num_layers * hidden**2
        outputs += recipe.depth
    elif recipe.name == "eagle":  # Each level gets a copy of the head, the embedding and the output layer.
        layers += recipe.depth * (layer + 2 * hidden**2)
        embeddings = outputs = 1 + recipe.depth
    split = layers * _QUANTISED_BYTES.get(recipe.quantization, size) + outputs * table * size
    activations = recipe.max_num_tokens * (6 * hidden + 3 * wide / recipe.ranks) * size
    # In fp32, with the decoder's copies, and for Medusa once more for each head.
    logits = 4 * (3 + recipe.depth) * recipe.max_batch_size * (recipe.max_draft_len + 1) * spec.vocab_size
    return split / recipe.ranks + embeddings * table * size + activations + logits + _PROCESS_BYTES


def _token_bytes(recipe: Recipe, spec: ModelSpec) -> float:
    """On each of the engine's GPUs. Ranks beyond the number of KV heads hold copies."""
    layers, own = len(spec.layers) + (recipe.name == "eagle"), spec.layers[0].attention
    whole = 2 * layers * own.num_kv_heads * own.head_dim * FLOAT_BYTES[recipe.dtype]
    return whole / min(recipe.ranks, own.num_kv_heads)
