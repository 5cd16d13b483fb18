"""A whole model as a drafter. A draft is checked by id, so each id must mean the same to the target."""

from specserve.core.errors import ConfigError
from specserve.core.methods import DrafterConfig
from specserve.models.checkpoint import Checkpoint
from specserve.models.drafts.recognise import refuse_heads
from specserve.models.network import Network, open_network
from specserve.models.tokenizer import Tokenizer


def open_draft_model(entry: DrafterConfig, target: Tokenizer, size: int) -> Network:
    """The `size` ids in use are checked first, since no architecture would make up for wrong ones."""
    name = str(entry.model)
    refuse_heads(checkpoint := Checkpoint.open(name, entry.revision))  # Heads have no tokenizer.
    tokens = Tokenizer(checkpoint).tokens
    for index in range(size):
        if (ours := target.tokens.get(index)) != (theirs := tokens.get(index)):
            raise ConfigError(
                f"draft model {name!r} has another vocabulary than {target.name!r}: id {index} is "
                f"{theirs!r} there and {ours!r} in the target. Use a draft model of the same family, or a "
                "method that needs none: prompt lookup (ngram), EAGLE or Medusa"
            )
    network = open_network(checkpoint)
    if (rows := network.spec.vocab_size) < size:
        raise ConfigError(f"draft model {name!r} has a vocabulary of {rows} rows, and the target uses {size}")
    return network
