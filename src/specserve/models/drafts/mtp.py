"""The head for multi-token prediction inside a Qwen3.5: EAGLE's loop, with a layer of the target's kind."""

from dataclasses import replace

from specserve.core.errors import ConfigError
from specserve.models.decoder import EMBEDDING, LM_HEAD, decoder_layer, embedding, linear, lm_head, rms_norm
from specserve.models.graph import Concat, Graph, Recurrent, TargetState
from specserve.models.network import MTP_PREFIX, Network, Weights, arrange_weights, stored_weights
from specserve.models.spec import ModelSpec

_BORROWED = (EMBEDDING, LM_HEAD)


def mtp(spec: ModelSpec, target_layers: int) -> Graph:
    hidden = spec.hidden_size
    token = rms_norm(spec, "mtp.pre_fc_norm_embedding", embedding(spec, "model.embed_tokens"))
    state = rms_norm(spec, "mtp.pre_fc_norm_hidden", Recurrent(hidden, TargetState(hidden, target_layers)))
    x = decoder_layer(spec, 0, "mtp.layers.0", linear("mtp.fc", Concat(2 * hidden, (token, state)), hidden))
    output = rms_norm(spec, "mtp.norm", x)
    return Graph(lm_head(output, spec.vocab_size), carry=output)


def open_mtp(target: Network) -> Network:
    if (count := target.spec.num_mtp_layers) != 1:
        raise ConfigError(f"method mtp needs a model with one MTP layer, and {target.name!r} states {count}")
    stored = {
        name: each for name, each in stored_weights(target.checkpoint).items() if name.startswith(MTP_PREFIX)
    }
    if not stored:
        raise ConfigError(f"{target.name!r} states an MTP head, but was saved without it")
    spec = replace(target.spec, layers=(replace(target.spec.layers[-1], delta=None),))
    graph = mtp(spec, len(target.spec.layers))
    own = arrange_weights(target.checkpoint, spec, graph, stored, _BORROWED)

    def weights() -> Weights:
        return {**own, **{name: target.weights()[name] for name in _BORROWED}}

    return Network(target.checkpoint, spec, graph, weights, _BORROWED)
