"""EAGLE and EAGLE-3: a decoder layer, whose slot t pairs the target's states at t with token t + 1."""

from collections.abc import Sequence
from functools import partial

from specserve.models.decoder import (
    LM_HEAD,
    attention,
    decoder_layer,
    embedding,
    linear,
    lm_head,
    mlp,
    rms_norm,
)
from specserve.models.drafts.eagle_config import AUTHORS_FORM, Eagle3Form, aux_layers, eagle3_form, eagle_spec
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


def eagle3(spec: ModelSpec, states: Sequence[Op], vocab_size: int, form: Eagle3Form = AUTHORS_FORM) -> Graph:
    hidden, name = spec.hidden_size, form.first_layer
    if form.fc_norm:
        states = [rms_norm(spec, f"fc_norm.{number}", state) for number, state in enumerate(states)]
    joined: Op = Concat(sum(state.width for state in states), tuple(states))
    if form.norm_before_fc:
        joined = rms_norm(spec, "input_norm", joined)
    x: Op = Recurrent(hidden, linear("fc", joined, hidden))
    token = rms_norm(spec, f"{name}.input_layernorm", embedding(spec, "embed_tokens"))
    normed = rms_norm(spec, f"{name}.hidden_norm", x)
    x = attention(
        spec, 0, name, Concat(2 * hidden, (token, normed)), normed if form.norm_before_residual else x
    )
    x = mlp(spec, 0, name, rms_norm(spec, f"{name}.post_attention_layernorm", x), residual=x)
    for layer in range(1, len(spec.layers)):
        x = decoder_layer(spec, layer, f"layers.{layer}", x)
    output = rms_norm(spec, "norm", x)
    return Graph(lm_head(output, vocab_size), carry=output if form.norm_output else x)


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
        define = partial(eagle3, spec, states, form=eagle3_form(source, stored))
    else:
        define = partial(eagle, spec, states, fc_bias=bool(config.get("bias", True)))
    # The authors' EAGLE-3 trains its output layer, and a head of another width cannot use the target's.
    is_trained = method == "eagle3" and not config.keys() & {"specserve", "speculators_model_type"}
    optional = [EMBEDDING] if is_trained else [EMBEDDING, LM_HEAD]
    head = DraftHead(source, files, stored, ids, target, spec, define, [LM_HEAD])
    return head.checked(optional if spec.hidden_size == target.spec.hidden_size else [])
