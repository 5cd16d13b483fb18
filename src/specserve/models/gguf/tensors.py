"""From GGUF's tensors to transformers' names."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize

from specserve.models.gguf.header import Tensor
from specserve.models.gguf.rope import ROPE_TENSORS

FLOATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
_INTERLEAVED = ("llama", "ministral3", "smollm3")  # The converter interleaves the rows of their Q and K.
_PARTS = ("gate", "up", "down")
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in _PARTS},
    **{"ffn_gate_inp": "mlp.gate", "ffn_gate_inp_shexp": "mlp.shared_expert_gate"},
    **{f"ffn_{part}_exps": f"mlp.experts.{part}_proj" for part in (*_PARTS, "gate_up")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PARTS},
    **{"attn_qkv": "linear_attn.in_proj_qkv", "attn_gate": "linear_attn.in_proj_z"},
    **{"ssm_beta": "linear_attn.in_proj_b", "ssm_alpha": "linear_attn.in_proj_a"},
    **{"ssm_conv1d": "linear_attn.conv1d", "ssm_norm": "linear_attn.norm", "ssm_out": "linear_attn.out_proj"},
}
_BY_FAMILY = {
    "gemma3_text": {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"},
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
}
# These names have no ending in transformers.
_BARE = {
    **{"ssm_a": "linear_attn.A", "ssm_dt.bias": "linear_attn.dt_bias"},
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
}
_MTP = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}


def index_tensors(config: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, dict[str, Any]]:
    """Where and how each weight is stored, by transformers' name for it."""
    entries = {}
    for name, tensor in (part for each in tensors.items() for part in _split(config, *each)):
        is_interleaved = config["model_type"] in _INTERLEAVED and re.search(r"\.attn_[qk]\.", name)
        if is_interleaved and tensor.shape[0] % config["head_dim"]:
            raise ValueError(f"the tensor {name} does not hold whole heads")
        if (own := _rename(config, name)) in entries:
            raise ValueError(f"the tensor {name} is stored twice, under two names")
        entries[own] = {
            "offset": tensor.offset,
            "size": tensor.size,
            "format": _format(name, tensor),
            "shape": (1, tensor.shape[-1]) if "ffn_gate_inp_shexp" in name else tensor.shape,
            "head_dim": config["head_dim"] if is_interleaved else 0,
            "file": str(tensor.path),
        }
    return entries


def _split(config: dict[str, Any], name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Newer converters join two pairs of a gated delta layer's matrices."""
    heads = config.get("linear_num_value_heads", 0)
    for joined, parts, tail in (
        ("attn_qkv_gate", ("attn_qkv", "attn_gate"), heads * config.get("linear_value_head_dim", 0)),
        ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha"), heads),
    ):
        if f".{joined}." in name and 0 < tail < tensor.shape[0]:
            offset, row_bytes = tensor.offset, tensor.size // tensor.shape[0]
            for part, rows in zip(parts, (tensor.shape[0] - tail, tail), strict=True):
                own = tensor._replace(shape=(rows, *tensor.shape[1:]), offset=offset, size=rows * row_bytes)
                yield name.replace(joined, part), own
                offset += own.size
            return
    if name not in ROPE_TENSORS:
        yield name, tensor


def _rename(config: dict[str, Any], name: str) -> str:
    if found := re.fullmatch(r"(?:blk\.(\d+)\.)?(nextn\.)?((\w+)(\.weight|\.bias|))", name):
        layer, is_mtp, whole, part, ending = found.groups()
        names = _MTP if is_mtp else _IN_LAYER | _BY_FAMILY.get(config["model_type"], {}) if layer else _OUTER
        beyond = int(layer or 0) - config["num_hidden_layers"] if config.get("mtp_num_hidden_layers") else -1
        start = (
            "mtp."
            if is_mtp
            else ""
            if not layer
            else f"model.layers.{layer}."
            if beyond < 0
            else f"mtp.layers.{beyond}."
        )
        if own := _BARE.get(whole) or (part in names and names[part] + ending):
            return start + own
    raise ValueError(f"the tensor {name!r:.80} is not supported")


def _format(name: str, tensor: Tensor) -> str:
    try:
        dequantize(np.zeros(GGML_QUANT_SIZES[tensor.type][1], np.uint8), tensor.type)
    except NotImplementedError:
        raise ValueError(
            f"the tensor {name!r:.80} is of type {tensor.type.name}, which the gguf package cannot decode"
        ) from None
    return FLOATS.get(tensor.type.name, tensor.type.name)
