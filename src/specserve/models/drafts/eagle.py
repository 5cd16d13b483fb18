"""EAGLE and EAGLE-3: one decoder layer, whose slot t pairs the target's states at t with token t + 1."""

from collections.abc import Sequence
from functools import partial

from specserve.models.decoder import LM_HEAD, attention, embedding, linear, lm_head, mlp, rms_norm
from specserve.models.drafts.eagle_config import aux_layers, eagle_spec
from specserve.models.drafts.head import EMBEDDING, DraftHead, open_source, read_token_ids
from specserve.models.graph import Concat, Graph, Op, Recurrent, TargetState
from specserve.models.loaders import open_weights
from specserve.models.network import Network
from specserve.models.spec import ModelSpec


def eagle(spec: ModelSpec, states: Sequence[Op], vocab_size: int, fc_bias: bool = True) -> Graph:
    hidden = spec.hidden_size
    joined = Concat(2 * hidden, (embedding(spec, "embed_tokens"), Recurrent(hidden, *states)))
    x: Op = linear("fc", joined, hidden, fc_bias)
    x = attention(spec, 0, "layers.0", x, residual=x)
    x = mlp(spec, 0, "layers.0", rms_norm(spec, "layers.0.post_attention_layernorm", x), residual=x)
    return Graph(lm_head(x, vocab_size), carry=x)


def eagle3(spec: ModelSpec, states: Sequence[Op], vocab_size: int) -> Graph:
    hidden, joined = spec.hidden_size, Concat(sum(state.width for state in states), tuple(states))
    x: Op = Recurrent(hidden, linear("fc", joined, hidden))
    token = rms_norm(spec, "midlayer.input_layernorm", embedding(spec, "embed_tokens"))
    both = Concat(2 * hidden, (token, rms_norm(spec, "midlayer.hidden_norm", x)))
    x = attention(spec, 0, "midlayer", both, residual=x)
    x = mlp(spec, 0, "midlayer", rms_norm(spec, "midlayer.post_attention_layernorm", x), residual=x)
    return Graph(lm_head(rms_norm(spec, "norm", x), vocab_size), carry=x)


def target_states(method: str, target: ModelSpec, layers: Sequence[int] = ()) -> list[Op]:
    return [TargetState(target.hidden_size, n) for n in layers or aux_layers(method, len(target.layers))]


def open_eagle(method: str, model: str, target: Network, revision: str | None = None) -> DraftHead:
    source = open_source(method, model, revision, target)
    config, spec = source.read_json("config.json"), eagle_spec(method, source, target)
    files = source.weight_files()
    stored = open_weights(source.name, files)
    ids = read_token_ids(source.name, config, stored, spec.vocab_size)
    states = target_states(method, target.spec, aux_layers(method, len(target.spec.layers), source))
    if method == "eagle3":
        define = partial(eagle3, spec, states)
    else:
        define = partial(eagle, spec, states, fc_bias=bool(config.get("bias", True)))
    # A published EAGLE-3 always has an output layer, and a head of another width cannot use the target's.
    optional = [EMBEDDING] if method == "eagle3" and "specserve" not in config else [EMBEDDING, LM_HEAD]
    head = DraftHead(source, files, stored, ids, target, spec, define, [LM_HEAD])
    return head.checked(optional if spec.hidden_size == target.spec.hidden_size else [])
