"""What all draft heads share, in their authors' layouts or as `specserve train` stores them.

Ours have the published names, but leave out what would be a copy of the target's: the embedding and the
output layers. Any head may draft from a trimmed vocabulary, whose row i is the target's `i + d2t[i]`.
"""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from specserve.core.arrays import Ints
from specserve.core.errors import ConfigError
from specserve.models import decoder
from specserve.models.checkpoint import Checkpoint
from specserve.models.graph import Graph
from specserve.models.network import Network, Weights, check_weights, open_network
from specserve.models.spec import ModelSpec

FORMAT_VERSION = 1
EMBEDDING = "embed_tokens.weight"
# The first two say which tokens are drafted, and speculators may save the others, which only training reads.
_NOT_WEIGHTS = ("d2t", "t2d", "verifier_lm_head.weight", "verifier_norm.weight")
_TARGETS_NAMES = {EMBEDDING: decoder.EMBEDDING, decoder.LM_HEAD: decoder.LM_HEAD}


@dataclass(frozen=True)
class DraftHead:
    source: Checkpoint
    files: list[Path]
    stored: Weights  # by their published names
    token_ids: Ints  # the target's id for each row of an output layer
    target: Network
    spec: ModelSpec
    define: Callable[[int], Graph]  # It builds the graph for so many rows of an output layer.
    output_names: Collection[str]  # the weights of its output layers

    @property
    def name(self) -> str:
        return self.source.name

    def checked(self, optional: Collection[str]) -> "DraftHead":
        """The `optional` weights may be left to the target."""
        params = self.define(len(self.token_ids)).params
        own = [param for param in params if param.name in self.stored or param.name not in optional]
        stored = {name: weight for name, weight in self.stored.items() if name not in _NOT_WEIGHTS}
        subject = f"the draft head {self.name!r} for {self.target.name!r}"
        return replace(self, stored=check_weights(subject, self.source, own, stored))

    def vocabulary(self, size: int) -> Ints:
        """The ids that it drafts, where the target uses `size` ids."""
        return self.token_ids[self.token_ids < size]

    def is_trimmed(self, size: int) -> bool:
        return not np.array_equal(self.vocabulary(size), np.arange(size))

    def network(self, size: int) -> Network:
        ids = self.vocabulary(size) if self.is_trimmed(size) else None
        has_outputs = all(name in self.stored for name in self.output_names)
        is_whole = ids is None and not has_outputs
        graph = self.define(self.target.spec.vocab_size if is_whole else len(self.vocabulary(size)))
        lacking = {param.name for param in graph.params} - self.stored.keys()

        def weights() -> Weights:
            found = {**self.stored, **{name: self.target.weights()[_TARGETS_NAMES[name]] for name in lacking}}
            rows = np.flatnonzero(self.token_ids < size) if has_outputs else self.vocabulary(size)
            return found | {name: found[name].take(rows) for name in self.output_names if not is_whole}

        borrowed = lacking if is_whole else lacking - set(self.output_names)
        return Network(self.source, self.spec, graph, weights, borrowed, ids)


def fingerprint(target: Checkpoint) -> str:
    """Tells targets of the same shape apart, by a small tensor that any fine-tuning of all weights moves.

    LoRA does not move it, so `specserve train --joint` leaves a digest in the model's configuration.
    """
    norm = open_network(target).weights()[decoder.FINAL_NORM].dequantize()
    mark = target.read_json("config.json").get("specserve")
    tuning = str(mark.get("tuning", "")) if isinstance(mark, dict) else ""
    return hashlib.sha256(norm.astype("<f4").tobytes() + tuning.encode()).hexdigest()[:16]


def open_source(method: str, model: str, revision: str | None, target: Network) -> Checkpoint:
    """Refuses a head that `specserve train` made for another method or target."""
    source = Checkpoint.open(model, revision)
    origin = source.read_json("config.json").get("specserve")
    if origin is None:
        return source
    version = origin.get("format_version") if isinstance(origin, dict) else None
    if version != FORMAT_VERSION:
        raise ConfigError(
            f"the heads {model!r} have format_version {version}, and this specserve reads {FORMAT_VERSION}"
        )
    if origin.get("method") != method:
        raise ConfigError(f"the heads {model!r} are for method {origin.get('method')}, not {method}")
    if origin.get("target_fingerprint") != fingerprint(target.checkpoint):
        raise ConfigError(
            f"the heads {model!r} were trained for {origin.get('target')!r}, and {target.name!r} has other "
            f"weights; `specserve train {method}` makes heads for it"
        )
    return source


def read_token_ids(name: str, config: dict[str, Any], stored: Weights, vocab_size: int) -> Ints:
    size = config.get("draft_vocab_size")
    # With the whole vocabulary, the authors leave d2t as zeros. Their t2d only marks what d2t lists.
    if "d2t" not in stored or (size == vocab_size and not stored["d2t"].read().any()):
        if size not in (None, vocab_size):
            raise ConfigError(f"the draft head {name!r} lacks the tensor d2t")
        return np.arange(vocab_size)
    offsets = stored["d2t"].read()
    if offsets.ndim == 1 and offsets.dtype.kind == "i" and len(offsets):
        ids: Ints = np.arange(len(offsets)) + offsets
        if ids.min() >= 0 and ids.max() < vocab_size and len(np.unique(ids)) == len(ids):
            return ids
    raise ConfigError(
        f"the draft head {name!r}: d2t should hold offsets to distinct ids among the target's {vocab_size}"
    )
