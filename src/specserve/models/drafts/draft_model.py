"""A whole model as a drafter. Unless it drafts through text, each id must mean the same to the target."""

from specserve.core.errors import ConfigError
from specserve.core.methods import DrafterConfig
from specserve.models.checkpoint import Checkpoint
from specserve.models.drafts.recognise import refuse_heads
from specserve.models.network import Network, open_network
from specserve.models.tokenizer import Tokenizer
from specserve.models.vocabulary import Vocabulary


def open_draft_model(entry: DrafterConfig, target: Tokenizer, size: int) -> Network:
    """The `size` ids in use are checked first, since no architecture would make up for wrong ones."""
    name, checkpoint = str(entry.model), _open_checkpoint(entry)
    own = Tokenizer(checkpoint)
    if (index := first_difference(target, own, size)) is not None:
        raise ConfigError(
            f"draft model {name!r} has another vocabulary than {target.name!r}: id {index} is "
            f"{own.tokens.get(index)!r} there and {target.tokens.get(index)!r} in the target. On the native "
            "runtime, `use_heterogeneous_vocab: true` in its entry lets it draft through text. Or use "
            "a method that needs no draft model: prompt lookup (ngram), EAGLE or Medusa"
        )
    network = _open_network(checkpoint)
    if (rows := network.spec.vocab_size) < size:
        raise ConfigError(f"draft model {name!r} has a vocabulary of {rows} rows, and the target uses {size}")
    return network


def open_foreign_model(entry: DrafterConfig, target: Tokenizer) -> Network:
    checkpoint = _open_checkpoint(entry)
    for tokenizer in (target, Tokenizer(checkpoint)):
        Vocabulary(tokenizer, 0)  # It refuses a tokenizer whose bytes are unknown.
    return _open_network(checkpoint)


def first_difference(target: Tokenizer, draft: Tokenizer, size: int) -> int | None:
    return next((index for index in range(size) if target.tokens.get(index) != draft.tokens.get(index)), None)


def _open_network(checkpoint: Checkpoint) -> Network:
    network = open_network(checkpoint)
    if any(
        layer.delta for layer in network.spec.layers
    ):  # Its state cannot follow a tree over several passes.
        raise ConfigError(
            f"draft model {checkpoint.name!r} has gated delta layers, which only a target may have; "
            "Qwen3.5 drafts with method mtp"
        )
    return network


def _open_checkpoint(entry: DrafterConfig) -> Checkpoint:
    refuse_heads(checkpoint := Checkpoint.open(str(entry.model), entry.revision))  # Heads have no tokenizer.
    return checkpoint
