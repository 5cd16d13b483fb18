"""Telling a Medusa-2 model, whose backbone was tuned with its heads, from the model that it began as."""

from specserve.models.checkpoint import WEIGHT_FILES, Checkpoint
from specserve.models.loaders import open_weights


def tuned_from(checkpoint: Checkpoint) -> str | None:
    """Returns the original that `specserve train medusa --joint` recorded."""
    mark = checkpoint.read_json("config.json").get("specserve")
    return str(mark["tuned_from"]) if isinstance(mark, dict) and mark.get("tuned_from") else None


def tuning_notice(checkpoint: Checkpoint) -> str | None:
    measure = "`specserve train quality` measures the difference."
    if original := tuned_from(checkpoint):
        return f"{checkpoint.name} is not the original {original}: it was tuned with Medusa heads. {measure}"
    if _holds_medusa_heads(checkpoint):
        return (
            f"{checkpoint.name} holds Medusa heads beside its backbone. If they were trained together "
            f"(Medusa-2), it is not the original model. {measure}"
        )
    return None


def _holds_medusa_heads(checkpoint: Checkpoint) -> bool:
    """This downloads nothing: beside finished engines, the weights may not be here."""
    names = list(checkpoint.read_json("config.json"))
    for file in WEIGHT_FILES:
        if checkpoint.has(index := f"{file}.index.json"):
            names += checkpoint.read_json(index).get("weight_map", {})
            break
        if checkpoint.has(file):
            names += open_weights(checkpoint.name, [checkpoint.folder / file])
            break
    return any(name.startswith(("medusa_head", "medusa_num_heads")) for name in names)
