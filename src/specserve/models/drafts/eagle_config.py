"""What the config.json of an EAGLE or EAGLE-3 head says about its maths, in each trainer's spelling."""

from dataclasses import replace
from typing import Any

from specserve.core.errors import ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.models.families import FAMILIES, family_class, refuse_keys, spec_from
from specserve.models.network import Network
from specserve.models.quantized import refuse_quantized
from specserve.models.spec import ModelSpec

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
# These keys change the authors' forward pass, unless they have these values.
_VARIANTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["fc_norm", "norm_before_fc", "norm_before_residual", "norm_output"], (False,)),
    **dict.fromkeys(["parallel_drafting", "use_mtp_layernorm"], (False,)),
    "parallel_draft_step": (1,),
}
_ON_ONLY_IN_EAGLE3 = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")


def eagle_spec(method: str, source: Checkpoint, target: Network) -> ModelSpec:
    config, is_third, spec = source.read_json("config.json"), method == "eagle3", target.spec
    if "specserve" not in config and ("draft_vocab_size" in config) != is_third:
        raise ConfigError(
            f"{source.name!r} is no EAGLE-3 head, having no draft_vocab_size; try method eagle"
            if is_third
            else f"{source.name!r} is an EAGLE-3 head: use method eagle3, which only the native runtime has"
        )
    idle = _VARIANTS | dict.fromkeys(_ON_ONLY_IN_EAGLE3, (is_third,))
    for section in _sections(source):
        refuse_keys(source.name, section, idle if is_third else idle | {_LAYER_IDS: ([],)})
    refuse_quantized(source, "EAGLE heads load only as floats")
    # As in the authors' loader, the names do not matter.
    own = spec_from(source, config | {"architectures": ["llama"], "model_type": "llama"})
    width = (config.get("target_hidden_size") if is_third else None) or own.hidden_size
    if (width, len(own.layers)) != (spec.hidden_size, 1):
        raise ConfigError(
            f"{source.name!r} is no EAGLE head for {target.name!r}: it has {len(own.layers)} layers of width "
            f"{width}, not one of width {spec.hidden_size}"
        )
    if own.vocab_size != spec.vocab_size:
        raise ConfigError(
            f"the heads {source.name!r} are for a vocabulary of {own.vocab_size}, "
            f"and {target.name!r} has one of {spec.vocab_size}"
        )
    # The window is read as the named family reads it, and the authors' heads for Qwen2 state qkv_bias.
    named = family_class(str(config["model_type"]) if config.get("model_type") in FAMILIES else "llama")
    (layer,), window = own.layers, named({"sliding_window": None} | config).window(0)
    qkv_bias = bool(config.get("qkv_bias", layer.attention.qkv_bias))
    layer = replace(layer, attention=replace(layer.attention, qkv_bias=qkv_bias, window=window))
    # The authors' code goes on past max_position_embeddings, which they leave at 2,048.
    return replace(own, layers=(layer,), max_position_embeddings=spec.max_positions)


def aux_layers(method: str, num_layers: int, source: Checkpoint | None = None) -> tuple[int, ...]:
    """Which of the target's `Graph.hidden_states` a head reads."""
    if method != "eagle3":
        return (num_layers,)
    usual = 2, num_layers // 2, num_layers - 3
    if source and (stated := _stated_layers(source, num_layers, usual)):
        return stated
    if num_layers < 7:
        raise ConfigError(
            f"eagle3 reads three layers of a model with 7 or more, and this one has {num_layers}"
        )
    return usual


def _stated_layers(source: Checkpoint, num_layers: int, usual: tuple[int, ...]) -> tuple[int, ...]:
    """At the top level, id i is the state that enters layer i, as in vLLM.

    In eagle_config, some trainers mean that and others the state that leaves layer i. Only the usual three
    layers can be recognised under either reading.
    """
    config, nested = _sections(source)
    ids, subject = config.get(_LAYER_IDS), f"model {source.name!r}: {_LAYER_IDS}"
    if not ids:
        if nested.get(_LAYER_IDS) not in (None, [], list(usual), [layer - 1 for layer in usual]):
            raise ConfigError(
                f"{subject} {nested[_LAYER_IDS]!r:.60} in eagle_config may count layers' inputs or their "
                "outputs; give the layers whose inputs the head reads, at the top level of config.json"
            )
        return ()
    if not isinstance(ids, list) or ids != [layer for layer in range(num_layers) if layer in ids]:
        raise ConfigError(f"{subject} {ids!r:.60} should list layers from 0 to {num_layers - 1}, in order")
    return tuple(map(int, ids))


def _sections(source: Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    """The top level, and eagle_config."""
    config = source.read_json("config.json")
    nested = config.get("eagle_config") or {}
    if not isinstance(nested, dict):
        raise ConfigError(f"model {source.name!r}: eagle_config should be a JSON object")
    return config, nested
