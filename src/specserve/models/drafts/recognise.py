"""Tells draft heads from a whole model, so that heads in a model's place are refused as what they are."""

import json

from specserve.core.errors import ConfigError
from specserve.core.methods import HEADS
from specserve.models.checkpoint import Checkpoint
from specserve.models.loaders import open_weights


def refuse_heads(checkpoint: Checkpoint) -> None:
    if method := _method(checkpoint):
        entry = json.dumps({"method": method, "model": checkpoint.name}, ensure_ascii=False)
        raise ConfigError(
            f"model {checkpoint.name!r} holds draft heads, not a whole model; they go in speculative_config "
            f"with their method: {entry}"
        )


def _method(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.read_json("config.json")
    if isinstance(mark := config.get("specserve"), dict) and mark.get("method") in HEADS:
        return str(mark["method"])
    if "draft_vocab_size" in config:
        return "eagle3"
    # A whole model may have Medusa heads beside its own weights, and then it states its layers.
    is_medusa = "medusa_num_heads" in config or config.get("model_type") == "medusa"
    if is_medusa and "num_attention_heads" not in config:
        return "medusa"
    # The authors' EAGLE calls itself a Llama of one layer, so only its tensors tell.
    is_thin = config.get("num_hidden_layers") == 1
    if is_thin and "fc.weight" in open_weights(checkpoint.name, checkpoint.weight_files()):
        return "eagle"
    return None
