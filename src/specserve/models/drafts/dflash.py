"""DFlash and DSpark: a few layers that fill a block of masks in one pass.

A slot of the text holds keys and values made from the target's states there. The block's rows are tree
nodes, which attend to those and to each other. DSpark adds a Markov head: a bias on each row's logits, from
the token before it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from specserve.core.errors import ConfigError
from specserve.models.decoder import LM_HEAD, decoder_layer, embedding, linear, lm_head, rms_norm
from specserve.models.drafts.dflash_config import dflash_spec, layers_read, read_block
from specserve.models.drafts.head import EMBEDDING, DraftHead, open_source, read_token_ids
from specserve.models.graph import Concat, Embedding, Graph, Op, Param, Select, TargetState
from specserve.models.loaders import open_weights
from specserve.models.network import Network, Weights, check_weights
from specserve.models.spec import ModelSpec

_MARKOV_IN, _MARKOV_OUT = "markov_head.markov_w1", "markov_head.markov_w2"
# DSpark's confidence head says only where to cut a chain. A tree needs a chance for every candidate.
_UNREAD = "confidence_head."
_MASK_FILE = "mask_embedding.pt"


def dflash(spec: ModelSpec, states: Sequence[Op], vocab_size: int) -> Graph:
    joined = Concat(sum(state.width for state in states), tuple(states))
    context = rms_norm(spec, "hidden_norm", linear("fc", joined, spec.hidden_size))
    x = embedding(spec, "embed_tokens")
    for layer in range(len(spec.layers)):
        x = decoder_layer(spec, layer, f"layers.{layer}", x, context)
    return Graph(lm_head(rms_norm(spec, "norm", x), vocab_size))


def markov(spec: ModelSpec, rank: int, vocab_size: int) -> Graph:
    previous = Embedding(rank, Param(f"{_MARKOV_IN}.weight", (spec.vocab_size, rank)))
    return Graph(linear(_MARKOV_OUT, Select(rank, previous), vocab_size))


def open_dflash(method: str, model: str, target: Network, size: int, revision: str | None = None) -> Network:
    """The target uses `size` ids. A Markov head is the network's companion."""
    source = open_source(method, model, revision, target)
    spec, block = dflash_spec(source, target), read_block(source)
    if block.mask_token_id >= spec.vocab_size:
        raise ConfigError(f"model {model!r}: mask_token_id is beyond its vocabulary of {spec.vocab_size}")
    if not source.missing([_MASK_FILE]):
        raise ConfigError(
            f"model {model!r}: a mask with an embedding of its own, {_MASK_FILE}, is not supported"
        )
    states = [TargetState(spec.hidden_size, layer) for layer in layers_read(model, block, spec, target.spec)]
    files = source.weight_files()
    # SpecForge's early checkpoints have both of DSpark's heads under logit_head.
    stored = {name.removeprefix("logit_head."): each for name, each in open_weights(model, files).items()}
    ids = read_token_ids(model, source.read_json("config.json"), stored, spec.vocab_size)
    biasing = {name: each for name, each in stored.items() if block.markov_rank and "markov_head." in name}
    own = {name: each for name, each in stored.items() if not (name in biasing or name.startswith(_UNREAD))}
    head = DraftHead(source, files, own, ids, target, spec, partial(dflash, spec, states), [LM_HEAD])
    network = head.checked([EMBEDDING, LM_HEAD]).network(size)
    if not block.markov_rank:
        return network
    define, rows, output = partial(markov, spec, block.markov_rank), np.flatnonzero(ids < size), _MARKOV_OUT
    weights: Weights = check_weights(f"the draft head {model!r}", source, define(len(ids)).params, biasing)
    weights = {**weights, f"{output}.weight": weights[f"{output}.weight"].take(rows)}
    return replace(network, companion=Network(source, spec, define(len(rows)), lambda: weights))
