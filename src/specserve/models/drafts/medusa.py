"""Medusa: a few residual blocks for each depth, all on the target's last hidden state."""

from functools import partial
from itertools import count

from specserve.core.errors import ConfigError
from specserve.models.decoder import LM_HEAD, linear
from specserve.models.drafts.head import DraftHead, open_source, read_token_ids
from specserve.models.families import UNSUPPORTED_KEYS, refuse_keys
from specserve.models.graph import Graph, Linear, MatMul, Op, Select, Stack, TargetState
from specserve.models.loaders import open_weights
from specserve.models.network import MEDUSA_PREFIXES, Network, Weights
from specserve.models.spec import ModelSpec

_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", "model.safetensors", "pytorch_model.bin")


def medusa(target: ModelSpec, num_heads: int, num_layers: int, has_outputs: bool, vocab_size: int) -> Graph:
    """Each row of a pass gets a row of logits from each head."""
    hidden = target.hidden_size
    heads: list[Op] = [Select(hidden, TargetState(hidden, len(target.layers)))] * num_heads
    for layer in range(num_layers):
        blocks = [Linear(f"{head}.{layer}.linear", hidden, hidden, True) for head in range(num_heads)]
        heads = [MatMul(hidden, x, block, x, "silu") for x, block in zip(heads, blocks, strict=True)]
    if has_outputs:
        heads = [linear(f"{head}.{num_layers}", x, vocab_size) for head, x in enumerate(heads)]
        return Graph(Stack(vocab_size, tuple(heads)))
    return Graph(linear("lm_head", Stack(hidden, tuple(heads)), vocab_size))  # It is read once for all heads.


def count_heads(stored: Weights) -> tuple[int, int]:
    """The heads, and the layers of each. The published config.json says 2 heads where there are 5."""
    numbers = [int(name.partition(".")[0]) for name in stored if name.partition(".")[0].isdecimal()]
    return max(numbers, default=-1) + 1, next(n for n in count(1) if f"0.{n}.linear.weight" not in stored)


def open_medusa(
    model: str | None, target: Network, depth: int, num_layers: int | None, revision: str | None = None
) -> DraftHead:
    """With no `model`, the target's checkpoint holds the heads. They must reach `depth`."""
    source = open_source("medusa", model, revision, target) if model else target.checkpoint
    config, files = source.read_json("config.json"), source.weight_files(_FILES)
    refuse_keys(source.name, config if model else {}, UNSUPPORTED_KEYS)
    stored = open_weights(source.name, files)
    if any(name.startswith(MEDUSA_PREFIXES) for name in stored):
        stored = {
            name.partition(".")[2] if name.startswith(MEDUSA_PREFIXES) else name: weight
            for name, weight in stored.items()
            if not name.startswith(("model.", "lm_head."))  # The backbone is checked as a model of its own.
        }
    ids = read_token_ids(source.name, config, stored, target.spec.vocab_size)
    heads, layers = count_heads(stored)
    if not heads:
        raise ConfigError(f"{source.name!r} holds 0 Medusa heads; name a `model` that has some")
    outputs = [f"{head}.{layers}.weight" for head in range(heads)]
    has_outputs = any(name in stored for name in outputs)  # The oldest published heads have none.
    define = partial(medusa, target.spec, heads, layers, has_outputs)
    outputs = outputs if has_outputs else [LM_HEAD]
    head = DraftHead(source, files, stored, ids, target, target.spec, define, outputs).checked([LM_HEAD])
    if depth > heads:
        raise ConfigError(
            f"{source.name!r} holds {heads} Medusa heads, too few for a tree of depth {depth} "
            "(num_speculative_tokens)"
        )
    if num_layers not in (None, layers):
        raise ConfigError(
            f"the Medusa heads of {source.name!r} have {layers} layers; set medusa_num_layers to that"
        )
    return head
