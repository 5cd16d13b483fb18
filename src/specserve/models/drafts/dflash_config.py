"""What the config.json of a DFlash or DSpark drafter says about its maths, in each trainer's spelling.

z-lab and SpecForge gather the drafter's own keys under dflash_config. speculators and DeepSpec do not.
"""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from specserve.core.errors import ConfigError, explain
from specserve.core.methods import MAX_DRAFT_TOKENS
from specserve.models.checkpoint import Checkpoint
from specserve.models.drafts.layout import head_spec, layer_keys, section
from specserve.models.drafts.recognise import stated_method
from specserve.models.families import refuse_keys
from specserve.models.network import Network
from specserve.models.spec import ModelSpec

_ARCHITECTURES = ("DFlashDraftModel", "DSparkDraftModel", "Qwen3DSparkModel")
# These keys change the forward pass in vLLM or SpecForge, unless they have these values. They mark
# DFlash2, Domino and attention sinks, among others.
_VARIANTS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(
        ["add_swa_attention_sink_bias", "attention_sink_bias", "shift_label", "use_swa"], (False,)
    ),
    **dict.fromkeys(["is_neox_style", "use_aux_hidden_state"], (True,)),
    **dict.fromkeys(["conv_kernel_size", "swa_window_size"], ()),
    "attention_value_scale": (1,),
    "projector_type": ("dspark",),
}


class Block(BaseModel):
    """A block is the anchor, which is the text's last token, and then masks."""

    model_config = ConfigDict(strict=True)

    block_size: Annotated[int, Field(ge=2, le=MAX_DRAFT_TOKENS)]
    mask_token_id: Annotated[int, Field(ge=0)]
    sample_from_anchor: bool  # If so, each row guesses the next position's token, and otherwise its own.
    markov_rank: Annotated[int, Field(ge=0)] = 0
    markov_head_type: Literal["vanilla"] = "vanilla"
    target_layer_ids: list[int] = []  # These count a layer's output.
    aux_hidden_state_layer_ids: list[int] = []  # These count its input.

    @property
    def depth(self) -> int:
        return self.block_size - (not self.sample_from_anchor)


def read_block(source: Checkpoint) -> Block:
    config = _keys(source)
    # speculators' DSpark guessed each row's own token until it gained this key.
    usual = stated_method(source) == "dspark" and "speculators_model_type" not in config
    try:
        return Block.model_validate({"sample_from_anchor": usual} | config)
    except ValidationError as error:
        raise ConfigError(f"model {source.name!r}: config.json: {explain(error.errors()[0], ())}") from None


def dflash_spec(source: Checkpoint, target: Network) -> ModelSpec:
    """The layers are Qwen3's, whatever the target's family."""
    config, subject = _keys(source), f"model {source.name!r}"
    if (stated := stated_method(source)) not in ("dflash", "dspark"):
        hint = f"use method {stated}" if stated else "leave its method out"
        raise ConfigError(f"{subject} is no DFlash or DSpark drafter; {hint}")
    if "speculators_model_type" not in config:
        known = {"architectures": tuple([name] for name in _ARCHITECTURES), "model_type": ("qwen3",)}
        refuse_keys(source.name, config, known)
    refuse_keys(source.name, config, _VARIANTS)
    own = head_spec(source, config | {"is_causal": None}, "qwen3", target)
    shape = config.get("num_target_layers", len(target.spec.layers)), own.hidden_size
    if shape != (len(target.spec.layers), target.spec.hidden_size):
        raise ConfigError(
            f"{subject} is for a target with {shape[0]} layers of width {shape[1]}, and {target.name!r} has "
            f"{len(target.spec.layers)} of width {target.spec.hidden_size}"
        )
    layers = []
    for layer in own.layers:
        # A sliding layer is causal within the block. As in vLLM, each row has a window of its own.
        usual = bool(layer.attention.window) and not config.get("sliding_window_non_causal")
        is_causal = bool(config.get("is_causal", config.get("causal", usual)))
        layers.append(replace(layer, attention=replace(layer.attention, is_causal=is_causal)))
    return replace(own, layers=tuple(layers))


def layers_read(name: str, block: Block, own: ModelSpec, target: ModelSpec) -> list[int]:
    """Which of the target's `Graph.hidden_states` it reads. z-lab spreads them evenly unless it says."""
    count, last = len(own.layers), len(target.layers) - 1
    spread = (
        [round(1 + n * (last - 3) / (count - 1)) for n in range(count)] if count > 1 else [(last + 1) // 2]
    )
    layers = block.aux_hidden_state_layer_ids or [layer + 1 for layer in block.target_layer_ids or spread]
    # Trainers disagree on whether the last layer's output is normed, so it is refused.
    if not all(0 <= layer <= last for layer in layers):
        key = "aux_hidden_state_layer_ids" if block.aux_hidden_state_layer_ids else "target_layer_ids"
        raise ConfigError(
            f"model {name!r}: {key} should name states that enter the target's {last + 1} layers"
        )
    return layers


def _keys(source: Checkpoint) -> dict[str, Any]:
    keys = layer_keys(source) | section(source, "dflash_config")
    return {key: value for key, value in keys.items() if value is not None or key == "sliding_window"}
