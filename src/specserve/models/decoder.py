"""The decoder's layers as ops, with transformers' tensor names. Targets and draft heads are built of them."""

from specserve.models import graph
from specserve.models.graph import Graph, Linear, Op, Param
from specserve.models.spec import ModelSpec

EMBEDDING, FINAL_NORM, LM_HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


def decoder(spec: ModelSpec) -> Graph:
    states = [embedding(spec, "model.embed_tokens")]
    for layer in range(len(spec.layers)):
        states.append(decoder_layer(spec, layer, f"model.layers.{layer}", states[-1]))
    states[-1] = rms_norm(spec, "model.norm", states[-1])
    return Graph(lm_head(states[-1], spec.vocab_size), tuple(states))


def decoder_layer(spec: ModelSpec, layer: int, name: str, x: Op, context: Op | None = None) -> Op:
    """With `context`, the keys and values of committed tokens are made from that, and `x` is the nodes'."""
    read = rms_norm(spec, f"{name}.input_layernorm", x)
    x = attention(spec, layer, name, graph.Either(x.width, context, read) if context else read, residual=x)
    return mlp(spec, layer, name, rms_norm(spec, f"{name}.post_attention_layernorm", x), residual=x)


def embedding(spec: ModelSpec, name: str) -> Op:
    return graph.Embedding(spec.hidden_size, Param(f"{name}.weight", (spec.vocab_size, spec.hidden_size)))


def rms_norm(spec: ModelSpec, name: str, x: Op) -> Op:
    return graph.RMSNorm(x.width, x, Param(f"{name}.weight", (x.width,)), spec.norm_eps)


def linear(name: str, x: Op, outputs: int, bias: bool = False, residual: Op | None = None) -> Op:
    return graph.MatMul(outputs, x, Linear(name, x.width, outputs, bias), residual)


def attention(spec: ModelSpec, layer: int, name: str, x: Op, residual: Op | None) -> Op:
    own, name = spec.layers[layer].attention, f"{name}.self_attn"
    qkv = tuple(
        Linear(f"{name}.{part}_proj", x.width, heads * own.head_dim, own.qkv_bias)
        for part, heads in zip("qkv", (own.num_heads, own.num_kv_heads, own.num_kv_heads), strict=True)
    )
    norms = tuple(Param(f"{name}.{part}_norm.weight", (own.head_dim,)) for part in "qk" if own.qk_norm)
    attended = graph.SelfAttention(qkv[0].outputs, x, own, layer, qkv, norms, spec.norm_eps)
    return linear(f"{name}.o_proj", attended, spec.hidden_size, own.output_bias, residual)


def mlp(spec: ModelSpec, layer: int, name: str, x: Op, residual: Op | None) -> Op:
    own, name = spec.layers[layer].mlp, f"{name}.mlp"
    gate, up = (Linear(f"{name}.{n}_proj", x.width, own.intermediate_size, own.bias) for n in ("gate", "up"))
    gated = graph.GatedMatMul(own.intermediate_size, x, gate, up)
    return linear(f"{name}.down_proj", gated, spec.hidden_size, own.bias, residual)


def lm_head(x: Op, vocab_size: int) -> Op:
    return linear("lm_head", graph.Select(x.width, x), vocab_size)
