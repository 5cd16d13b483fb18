"""Tells what kind of drafter a checkpoint is, and draft heads from a whole model."""

import json
from collections.abc import Callable

from specserve.core.config import Config
from specserve.core.errors import ConfigError
from specserve.core.methods import HEADS, MethodOf
from specserve.models.checkpoint import Checkpoint
from specserve.models.gguf.find import is_gguf
from specserve.models.loaders import open_weights

_SPECULATORS = ("eagle3", "dflash", "dspark")


def recognising(parse: Callable[[MethodOf], Config]) -> Config:
    """A model that cannot be opened passes for a draft model, since engines that are built need none."""
    unopened = []

    def method_of(model: str, revision: str | None) -> str:
        try:
            return (not is_gguf(model) and _head_method(Checkpoint.open(model, revision))) or "draft_model"
        except ConfigError as error:
            unopened.append(error)
            return "draft_model"

    try:
        return parse(method_of)
    except ConfigError as error:
        raise [*unopened, error][0] from None  # The guess at its method may be all that is wrong.


def refuse_heads(checkpoint: Checkpoint) -> None:
    if method := _head_method(checkpoint):
        entry = json.dumps({"method": method, "model": checkpoint.name}, ensure_ascii=False)
        raise ConfigError(
            f"model {checkpoint.name!r} holds draft heads, not a whole model; they go in speculative_config "
            f"with their method: {entry}"
        )


def stated_method(checkpoint: Checkpoint) -> str | None:
    """The method that config.json shows, if the checkpoint holds heads."""
    config = checkpoint.read_json("config.json")
    if isinstance(mark := config.get("specserve"), dict) and mark.get("method") in HEADS:
        return str(mark["method"])
    if kind := config.get("speculators_model_type"):
        if kind not in _SPECULATORS:
            raise ConfigError(
                f"model {checkpoint.name!r}: speculators_model_type {kind!r:.40} is not supported; "
                f"these are: {', '.join(_SPECULATORS)}"
            )
        return str(kind)
    architectures = str(config.get("architectures")).lower()
    own = config["dflash_config"] if isinstance(config.get("dflash_config"), dict) else {}
    if "dspark" in architectures or (config | own).get("projector_type") == "dspark":
        return "dspark"
    if "dflash" in architectures or "dflash_config" in config:
        return "dflash"
    if "eagle3" in architectures or "draft_vocab_size" in config:
        return "eagle3"
    # A whole model may have Medusa heads beside its own weights, and then it states its layers.
    is_medusa = "medusa_num_heads" in config or config.get("model_type") == "medusa"
    return "medusa" if is_medusa and "num_attention_heads" not in config else None


def _head_method(checkpoint: Checkpoint) -> str | None:
    if method := stated_method(checkpoint):
        return method
    # The authors' EAGLE calls itself a Llama of one layer, so only its tensors tell.
    is_thin = checkpoint.read_json("config.json").get("num_hidden_layers") == 1
    has_fc = is_thin and "fc.weight" in open_weights(checkpoint.name, checkpoint.weight_files())
    return "eagle" if has_fc else None
