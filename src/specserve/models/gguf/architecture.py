"""From GGUF's keys and tensors to transformers' config.json and names."""

import re
from collections import Counter
from math import prod
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize

from specserve.models.ggml import CODINGS
from specserve.models.gguf.header import Metadata, Tensor

# By architecture, which is also the model_type: whether the converter interleaves the rows of Q and K.
_INTERLEAVES = {"llama": True, "qwen2": False, "qwen3": False, "smollm3": True}
_FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_ROPE_DIVISORS = "rope_freqs.weight"
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
# With these values, these keys change nothing.
_IDLE = {
    **dict.fromkeys(["expert_count", "expert_used_count", "pooling_type"], 0),
    **dict.fromkeys(["attention.layer_norm_epsilon", "vocab_size"], ...),
    **dict.fromkeys(["rope.scaling.finetuned", "rope.scaling.original_context_length"], ...),
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
}


def read_config(metadata: Metadata, tensors: dict[str, Tensor]) -> dict[str, Any]:
    family = _family(metadata)

    def size(key: str, *default: int) -> int:
        if not 0 < (value := int(metadata.read(f"{family}.{key}", int, *default))) < 2**31:
            raise ValueError(f"{family}.{key} should be a positive size, not {value}")
        return value

    layers, width, heads = size("block_count"), size("embedding_length"), size("attention.head_count")
    head_dim = size("attention.key_length", width // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        if size(key, head_dim) != head_dim:
            raise ValueError(f"{family}.{key} differs from a head's size, {head_dim}, which is not supported")
    for name in ("token_embd.weight", "blk.0.attn_q.weight"):
        if name not in tensors or len(tensors[name].shape) != 2:
            raise ValueError(f"it lacks the matrix {name}")
    if head_dim % 2 or heads * head_dim != tensors["blk.0.attn_q.weight"].shape[0]:
        raise ValueError(f"blk.0.attn_q.weight does not hold {heads} heads of an even size, {head_dim}")
    config = {
        "model_type": family,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": size("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": size("context_length"),
        "rms_norm_eps": _positive(metadata, f"{family}.attention.layer_norm_rms_epsilon"),
        "rope_theta": _positive(metadata, f"{family}.rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(metadata, family, tensors.get(_ROPE_DIVISORS), head_dim),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        **_precision(tensors),
    }
    if window := metadata.read(f"{family}.attention.sliding_window", int, 0):
        # The file does not say which layers have the window, so the context ends with it.
        config["max_position_embeddings"] = min(window, config["max_position_embeddings"])
    if family == "smollm3" and (key := f"{family}.attention.rope_pattern") in metadata:
        config["no_rope_layers"] = list(map(int, metadata.read_list(key, bool, layers)))
    metadata.refuse_unread(f"{family}.", _IDLE)
    return config


def index_tensors(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
    """Where and how each weight is stored, by transformers' name for it."""
    entries = {}
    for name, tensor in tensors.items():
        if name == _ROPE_DIVISORS:
            continue
        is_interleaved = _INTERLEAVES[config["model_type"]] and re.search(r"\.attn_[qk]\.", name)
        if is_interleaved and tensor.shape[0] % config["head_dim"]:
            raise ValueError(f"the tensor {name} does not hold whole heads")
        entries[_rename(name)] = {
            "offset": tensor.offset,
            "size": tensor.size,
            "format": _format(name, tensor),
            "shape": tensor.shape,
            "head_dim": config["head_dim"] if is_interleaved else 0,
            "file": str(tensor.path),
        }
    return entries


def _family(metadata: Metadata) -> str:
    family: str = metadata.read("general.architecture", str)
    kind = "mmproj" if family == "clip" else metadata.read("general.type", str, "model")
    if kind != "model":
        known = {"mmproj": "a multimodal projector (mmproj)", "adapter": "a LoRA adapter"}
        raise ValueError(f"it holds {known.get(kind, f'{kind!r:.60}')}, not a language model")
    if family not in _INTERLEAVES:
        raise ValueError(
            f"architecture {family!r:.60} is not supported; these are: {', '.join(_INTERLEAVES)}"
        )
    return family


def _positive(metadata: Metadata, key: str, *default: float) -> float:
    if not 0 < (value := float(metadata.read(key, float, *default))) < np.inf:
        raise ValueError(f"{key} should be a positive number, not {value}")
    return value


def _rope_scaling(metadata: Metadata, family: str, stored: Tensor | None, head_dim: int) -> dict[str, Any]:
    """As in llama.cpp, a factor without a type is linear, and a factor of 0 is none."""
    kind = metadata.read(f"{family}.rope.scaling.type", str, "linear")
    if kind not in ("none", "linear"):
        raise ValueError(f"{family}.rope.scaling.type {kind!r:.60} is not supported; only linear is")
    keys = [f"{family}.rope.{key}" for key in ("scaling.factor", "scale_linear")]
    factors = [_positive(metadata, key) for key in keys if metadata.read(key, float, 0) and kind == "linear"]
    divisors = np.full(head_dim // 2, [*factors, 1.0][0])
    if stored:
        if (stored.type.name, stored.shape) != ("F32", divisors.shape):
            raise ValueError(f"{_ROPE_DIVISORS} should hold {len(divisors)} values of type F32")
        divisors *= np.fromfile(stored.path, np.float32, len(divisors), offset=stored.offset)
        if not (divisors > 0).all():
            raise ValueError(f"{_ROPE_DIVISORS} should hold positive numbers")
    return {"rope_type": "divided", "divisors": divisors.tolist()}


def _precision(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Beside quantised weights, the dtype is bfloat16, in whose range every family's activations stay."""
    matrices = [tensor for tensor in tensors.values() if len(tensor.shape) == 2]
    counts = Counter[str]()
    for matrix in matrices:
        counts[matrix.type.name] += prod(matrix.shape)
    if counts.keys() <= _FLOATS.keys():
        return {"dtype": _FLOATS[counts.most_common()[0][0]]}
    kept = CODINGS.keys() | _FLOATS.keys()  # The other types are widened to float32.
    held = sum(each.size if each.type.name in kept else 4 * prod(each.shape) for each in matrices)
    return {"dtype": "bfloat16", "gguf_bits": 8 * held / counts.total()}


def _rename(name: str) -> str:
    if found := re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name):
        layer, part, kind = found.groups()
        if own := (_IN_LAYER if layer else _OUTER).get(part):
            return f"model.layers.{layer}.{own}.{kind}" if layer else f"{own}.{kind}"
    raise ValueError(f"the tensor {name!r:.80} is not supported")


def _format(name: str, tensor: Tensor) -> str:
    try:
        dequantize(np.zeros(GGML_QUANT_SIZES[tensor.type][1], np.uint8), tensor.type)
    except NotImplementedError:
        raise ValueError(
            f"the tensor {name!r:.80} is of type {tensor.type.name}, which the gguf package cannot decode"
        ) from None
    return _FLOATS.get(tensor.type.name, tensor.type.name)
