"""The decoder's layers as ops, with transformers' tensor names. Targets and draft heads are built of them."""

from collections.abc import Callable

from specserve.models import graph
from specserve.models.graph import Graph, Linear, Op, Param
from specserve.models.spec import GatedMLP, ModelSpec

EMBEDDING, FINAL_NORM, LM_HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


def decoder_layer(spec: ModelSpec, layer: int, name: str, x: Op, context: Op | None = None) -> Op:
    """With `context`, the keys and values of committed tokens are made from that, and `x` is the nodes'."""
    read = rms_norm(spec, f"{name}.input_layernorm", x)
    mix = gated_delta if spec.layers[layer].delta else attention
    x = mix(spec, layer, name, graph.Either(x.width, context, read) if context else read, residual=x)
    return mlp(spec, layer, name, rms_norm(spec, f"{name}.post_attention_layernorm", x), residual=x)


def decoder(spec: ModelSpec, define_layer: Callable[..., Op] = decoder_layer, scale: float = 1) -> Graph:
    states = [embedding(spec, "model.embed_tokens", scale)]
    for layer in range(len(spec.layers)):
        states.append(define_layer(spec, layer, f"model.layers.{layer}", states[-1]))
    states[-1] = rms_norm(spec, "model.norm", states[-1])
    return Graph(lm_head(states[-1], spec.vocab_size), tuple(states))


def embedding(spec: ModelSpec, name: str, scale: float = 1) -> Op:
    table = Param(f"{name}.weight", (spec.vocab_size, spec.hidden_size))
    return graph.Embedding(spec.hidden_size, table, scale)


def rms_norm(spec: ModelSpec, name: str, x: Op, residual: Op | None = None) -> Op:
    return graph.RMSNorm(x.width, x, Param(f"{name}.weight", (x.width,)), spec.norm_eps, residual)


def linear(name: str, x: Op, outputs: int, bias: bool = False, residual: Op | None = None) -> Op:
    return graph.MatMul(outputs, x, Linear(name, x.width, outputs, bias), residual)


def attention(spec: ModelSpec, layer: int, name: str, x: Op, residual: Op | None) -> Op:
    own, name = spec.layers[layer].attention, f"{name}.self_attn"
    qkv = tuple(
        Linear(f"{name}.{part}_proj", x.width, heads * own.head_dim, own.qkv_bias)
        for part, heads in zip("qkv", (own.num_heads, own.num_kv_heads, own.num_kv_heads), strict=True)
    )
    norms = tuple(Param(f"{name}.{part}_norm.weight", (own.head_dim,)) for part in "qk" if own.qk_norm)
    index, width = sum(not each.delta for each in spec.layers[:layer]), qkv[0].outputs
    attended: Op = graph.SelfAttention(width, x, own, index, qkv, norms, spec.norm_eps)
    if own.is_gated:
        gate = Linear(f"{name}.gate_proj", x.width, width, own.qkv_bias)
        attended = graph.MatMul(width, x, gate, activation="sigmoid", factor=attended)
    return linear(f"{name}.o_proj", attended, spec.hidden_size, own.output_bias, residual)


def gated_delta(spec: ModelSpec, layer: int, name: str, x: Op, residual: Op | None) -> Op:
    own, name = spec.layers[layer].delta, f"{name}.linear_attn"
    assert own
    heads, width = own.num_value_heads, own.num_value_heads * own.value_dim
    sizes = {"qkv": own.channels, "b": heads, "a": heads, "z": width}
    qkv, beta, decay, gate = (linear(f"{name}.in_proj_{part}", x, size) for part, size in sizes.items())
    shapes = {"conv1d.weight": (own.channels, own.conv_taps), "A": (heads,), "dt_bias": (heads,)}
    conv, rate, bias = (Param(f"{name}.{part}", shape) for part, shape in shapes.items())
    index = sum(bool(each.delta) for each in spec.layers[:layer])
    norm = Param(f"{name}.norm.weight", (own.value_dim,))
    mixed = graph.DeltaRule(width, qkv, beta, decay, gate, own, index, conv, rate, bias, norm, spec.norm_eps)
    return linear(f"{name}.out_proj", mixed, spec.hidden_size, residual=residual)


def mlp(spec: ModelSpec, layer: int, name: str, x: Op, residual: Op | None) -> Op:
    own, name = spec.layers[layer].mlp, f"{name}.mlp"
    if not (routing := own.routing):
        return _dense(own, name, x, residual)
    assert residual
    shared: tuple[Op, ...] = ()
    if routing.shared_size:
        gate = graph.MatMul(1, x, Linear(f"{name}.shared_expert_gate", x.width, 1), activation="sigmoid")
        shared = _dense(GatedMLP(routing.shared_size), f"{name}.shared_expert", x, None), gate
    count, size = routing.num_experts, own.intermediate_size
    scores = linear(f"{name}.gate", x, count)
    gates, ups = (Linear(f"{name}.experts.{part}_proj", x.width, count * size) for part in ("gate", "up"))
    downs = Linear(f"{name}.experts.down_proj", size, count * x.width)
    return graph.Experts(x.width, x, scores, residual, routing, gates, ups, downs, shared)


def _dense(own: GatedMLP, name: str, x: Op, residual: Op | None) -> Op:
    gate, up = (Linear(f"{name}.{n}_proj", x.width, own.intermediate_size, own.bias) for n in ("gate", "up"))
    gated = graph.GatedMatMul(own.intermediate_size, x, gate, up, own.activation)
    return linear(f"{name}.down_proj", gated, x.width, own.bias, residual)


def lm_head(x: Op, vocab_size: int) -> Op:
    return linear("lm_head", graph.Select(x.width, x), vocab_size)
