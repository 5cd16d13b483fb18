"""What the config.json of an EAGLE or EAGLE-3 head says about its maths, in each trainer's spelling."""

from dataclasses import replace
from typing import Any, NamedTuple

from specserve.core.errors import ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.models.drafts.layout import head_spec, layer_keys, section
from specserve.models.drafts.recognise import stated_method
from specserve.models.families import refuse_keys
from specserve.models.families.llama import Llama
from specserve.models.network import Network, Weights
from specserve.models.spec import ModelSpec

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_NORMS = ("fc_norm", "norm_before_fc", "norm_before_residual", "norm_output")
# These keys change the authors' forward pass, unless they have these values.
_VARIANTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["parallel_drafting", "use_mtp_layernorm"], (False,)),
    "parallel_draft_step": (1,),
    "target_layer_ids": (),
}
_ON_ONLY_IN_EAGLE3 = ("use_aux_hidden_state", "use_input_layernorm_in_first_layer", "use_last_layernorm")


class Eagle3Form(NamedTuple):
    """The flags have the names of their keys. EAGLE 3.1 sets `fc_norm` and `norm_output`."""

    first_layer: str = "midlayer"
    fc_norm: bool = False  # Each of the target's states is normed.
    norm_before_fc: bool = False  # They are normed as one.
    norm_before_residual: bool = False  # The residual stream starts from the normed state.
    # The next depth reads the normed output, as in vLLM and speculators. SpecForge at a6b6b02 trains it on
    # the output before the norm.
    norm_output: bool = False


AUTHORS_FORM = Eagle3Form()


def eagle3_form(source: Checkpoint, stored: Weights) -> Eagle3Form:
    config, nested = _sections(source)
    flags = {key: bool(nested.get(key, config.get(key))) for key in _NORMS}
    has_layers = any(name.startswith("layers.0.") for name in stored)
    return Eagle3Form("layers.0" if has_layers else "midlayer", **flags)


def eagle_spec(method: str, source: Checkpoint, target: Network) -> ModelSpec:
    config, is_third = layer_keys(source), method == "eagle3"
    if (stated := stated_method(source) or "eagle") != method:
        hint = "try method eagle" if stated == "eagle" else f"use method {stated}"
        raise ConfigError(f"{source.name!r} is no head for method {method}; {hint}")
    idle = _VARIANTS | dict.fromkeys(_ON_ONLY_IN_EAGLE3, (is_third,))
    if not is_third:
        idle |= {_LAYER_IDS: ([],), **dict.fromkeys(_NORMS, (False,))}
    for each in _sections(source):
        refuse_keys(source.name, each, idle)
    # Only speculators goes by the name. The authors' loader reads any head as a Llama.
    is_qwen3 = config.get("model_type") == "qwen3" and "speculators_model_type" in config
    own = head_spec(source, config, "qwen3" if is_qwen3 else "llama", target)
    width = (config.get("target_hidden_size") if is_third else None) or own.hidden_size
    if width != target.spec.hidden_size or (len(own.layers) > 1 and not is_third):
        raise ConfigError(
            f"{source.name!r} is no EAGLE head for {target.name!r}: it has {len(own.layers)} layers of width "
            f"{width}, not one of width {target.spec.hidden_size}"
        )
    layers = []
    for number, layer in enumerate(own.layers):
        # A whole Llama's context would end at its window. The authors' heads for Qwen2 state qkv_bias.
        window = layer.attention.window if is_qwen3 else Llama(config).window(number)
        qkv_bias = bool(config.get("qkv_bias", layer.attention.qkv_bias))
        layers.append(replace(layer, attention=replace(layer.attention, qkv_bias=qkv_bias, window=window)))
    return replace(own, layers=tuple(layers))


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
    return source.read_json("config.json"), section(source, "eagle_config")
