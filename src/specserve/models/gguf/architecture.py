"""From GGUF's keys to transformers' config.json."""

from collections import Counter
from math import prod
from typing import Any

from specserve.models.ggml import CODINGS
from specserve.models.gguf.header import Metadata, Tensor
from specserve.models.gguf.keys import Keys
from specserve.models.gguf.rope import rope_keys
from specserve.models.gguf.tensors import FLOATS

# Each of GGUF's architectures is this model_type.
_FAMILIES = {
    **{name: name for name in ("llama", "phi3", "qwen2", "qwen3", "smollm3")},
    **{"gemma3": "gemma3_text", "mistral3": "ministral3", "qwen3moe": "qwen3_moe"},
    **{"qwen35": "qwen3_5_text", "qwen35moe": "qwen3_5_moe_text"},
}
# With these values, these keys change nothing.
_IDLE = {
    **dict.fromkeys(["expert_count", "expert_used_count", "pooling_type"], 0),
    **dict.fromkeys(["attention.layer_norm_epsilon", "vocab_size"], ...),
    **dict.fromkeys(["rope.scaling.finetuned", "rope.scaling.original_context_length"], ...),
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
}
_GEMMA_27B_LAYERS = 62


def read_config(metadata: Metadata, tensors: dict[str, Tensor]) -> dict[str, Any]:
    keys = Keys(metadata, _family(metadata))
    family = _FAMILIES[keys.architecture]
    width, heads = keys.size("embedding_length"), keys.size("attention.head_count")
    head_dim, is_mixture = keys.size("attention.key_length", width // heads), "moe" in family
    if keys.size("attention.value_length", head_dim) != head_dim:
        raise ValueError(
            f"{keys.architecture}.attention.value_length differs from a key's, which is not supported"
        )
    if "token_embd.weight" not in tensors or len(tensors["token_embd.weight"].shape) != 2:
        raise ValueError("it lacks the matrix token_embd.weight")
    if head_dim % 2 or head_dim > max(max(each.shape) for each in tensors.values()):
        raise ValueError(f"its matrices do not hold heads of an even size, {head_dim}")
    config = {
        "model_type": family,
        "is_gguf": True,
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": keys.size("feed_forward_length", *[1] * is_mixture),
        "num_hidden_layers": keys.size("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": keys.size("context_length"),
        "rms_norm_eps": keys.positive("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": any(name.endswith("attn_q.bias") for name in tensors),
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
        **rope_keys(keys, tensors, head_dim),
        **_precision(tensors),
    }
    config |= _window_keys(keys, config)
    config |= _expert_keys(keys) if is_mixture else {}
    config |= _delta_keys(keys, config["num_hidden_layers"]) if family.startswith("qwen3_5") else {}
    if family == "smollm3" and (key := "smollm3.attention.rope_pattern") in metadata:
        config["no_rope_layers"] = list(map(int, metadata.read_list(key, bool, config["num_hidden_layers"])))
    metadata.refuse_unread(f"{keys.architecture}.", _IDLE)
    return config


def _window_keys(keys: Keys, config: dict[str, Any]) -> dict[str, Any]:
    window = keys.read("attention.sliding_window", int, 0) or None
    if keys.architecture == "gemma3":
        # The file lacks this scalar. As in llama.cpp, the 27B is known by its layers.
        is_27b = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
        scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        local = keys.positive("rope.freq_base_swa", 10000.0)
        return {"sliding_window": window, "rope_local_base_freq": local, "query_pre_attn_scalar": scalar}
    if keys.architecture == "phi3":
        return {"sliding_window": window}
    # The file does not say which layers have the window, so the context ends with it.
    return {"max_position_embeddings": min(window, config["max_position_embeddings"])} if window else {}


def _expert_keys(keys: Keys) -> dict[str, Any]:
    """As in llama.cpp, the chosen experts' weights always add up to 1."""
    names = {
        "num_experts": "count",
        "num_experts_per_tok": "used_count",
        "moe_intermediate_size": "feed_forward_length",
    }
    if keys.architecture == "qwen35moe":
        names["shared_expert_intermediate_size"] = "shared_feed_forward_length"
    return {"norm_topk_prob": True, **{ours: keys.size(f"expert_{key}") for ours, key in names.items()}}


def _delta_keys(keys: Keys, blocks: int) -> dict[str, Any]:
    """An MTP head is the file's last block."""
    heads, num_mtp = keys.size("ssm.time_step_rank"), keys.read("nextn_predict_layers", int, 0)
    keys.read("rope.dimension_sections", list, [])  # They matter only to images.
    flags = keys.read("attention.recurrent_layers", list, [])
    return {
        "num_hidden_layers": blocks - num_mtp,
        "mtp_num_hidden_layers": num_mtp,
        "full_attention_interval": keys.size("full_attention_interval", 4),
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in flags],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel"),
        "linear_num_key_heads": keys.size("ssm.group_count"),
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": keys.size("ssm.inner_size") // heads,
    }


def _family(metadata: Metadata) -> str:
    family: str = metadata.read("general.architecture", str)
    kind = "mmproj" if family == "clip" else metadata.read("general.type", str, "model")
    if kind != "model":
        known = {"mmproj": "a multimodal projector (mmproj)", "adapter": "a LoRA adapter"}
        raise ValueError(f"it holds {known.get(kind, f'{kind!r:.60}')}, not a language model")
    if family not in _FAMILIES:
        raise ValueError(f"architecture {family!r:.60} is not supported; these are: {', '.join(_FAMILIES)}")
    return family


def _precision(tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Beside quantised weights, the dtype is bfloat16, in whose range every family's activations stay."""
    matrices = [tensor for tensor in tensors.values() if len(tensor.shape) >= 2]
    counts = Counter[str]()
    for matrix in matrices:
        counts[matrix.type.name] += prod(matrix.shape)
    if counts.keys() <= FLOATS.keys():
        return {"dtype": FLOATS[counts.most_common()[0][0]]}
    kept = CODINGS.keys() | FLOATS.keys()  # The other types are widened to float32.
    held = sum(each.size if each.type.name in kept else 4 * prod(each.shape) for each in matrices)
    return {"dtype": "bfloat16", "gguf_bits": 8 * held / counts.total()}
