"""What the config.json of every published head with decoder layers has in common."""

from dataclasses import replace
from typing import Any

from specserve.core.errors import ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.models.families import spec_from
from specserve.models.network import Network
from specserve.models.quantized import refuse_quantized
from specserve.models.spec import ModelSpec


def section(source: Checkpoint, key: str) -> dict[str, Any]:
    nested = source.read_json("config.json").get(key) or {}
    if not isinstance(nested, dict):
        raise ConfigError(f"model {source.name!r}: {key} should be a JSON object")
    return nested


def layer_keys(source: Checkpoint) -> dict[str, Any]:
    """speculators nests the keys of the layers, and the other trainers write them at the top level."""
    return source.read_json("config.json") | section(source, "transformer_layer_config")


def head_spec(source: Checkpoint, config: dict[str, Any], family: str, target: Network) -> ModelSpec:
    """The authors' code goes on past max_position_embeddings, so a head has its target's context."""
    refuse_quantized(source, "draft heads load only as floats")
    own = spec_from(source, config | {"architectures": [family], "model_type": family})
    if own.vocab_size != target.spec.vocab_size:
        raise ConfigError(
            f"the heads {source.name!r} are for a vocabulary of {own.vocab_size}, "
            f"and {target.name!r} has one of {target.spec.vocab_size}"
        )
    return replace(own, max_positions=target.spec.max_positions)
