"""A tiny random model of each family, and of each variant that changes the maths."""

from copy import deepcopy

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import EVERY_TOKEN, edit_json, save_tiny

WINDOW = {"use_sliding_window": True, "sliding_window": 3}
_YARN = {"rope_type": "yarn", "rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": 64}
_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1, 1.2, 2],
    "long_factor": [2, 5, 9],
}
_LOCAL_AND_GLOBAL = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 9000.0},
}
_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_DELTA = {
    **{"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    **{"head_dim": 24, "linear_num_key_heads": 2, "linear_num_value_heads": 6},
    **{"linear_key_head_dim": 11, "linear_value_head_dim": 70},
}
NEWER = {
    "gemma3": {
        **{"family": "gemma3_text", "head_dim": 20, "query_pre_attn_scalar": 9, "sliding_window": 21},
        **{"layer_types": ["sliding_attention", "full_attention"], "rope_parameters": _LOCAL_AND_GLOBAL},
    },
    "phi3": {"family": "phi3", "sliding_window": 33, "pad_token_id": None, "partial_rotary_factor": 0.5},
    "ministral3": {
        **{"family": "ministral3", "head_dim": 20},
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.6, "llama_4_scaling_beta": 0.5},
    },
    "qwen3_moe": {"family": "qwen3_moe", **_EXPERTS, "norm_topk_prob": True},
    "qwen3_5": {"family": "qwen3_5_text", **_DELTA},
    "qwen3_5_moe": {
        "family": "qwen3_5_moe_text",
        **_DELTA,
        **_EXPERTS,
        "shared_expert_intermediate_size": 19,
    },
}
FAMILIES = {
    "llama, YaRN": {"rope_parameters": _YARN | {"beta_fast": 4, "truncate": False}},
    "mistral": {"family": "mistral", "sliding_window": None, "head_dim": 20},
    "mistral, a window": {"family": "mistral", "sliding_window": 21},
    "qwen2": {"family": "qwen2", "tie_word_embeddings": True},
    "qwen2, a window in one layer": {"family": "qwen2", **WINDOW, "max_window_layers": 1},
    "qwen3": {"family": "qwen3", "head_dim": 80},
    "qwen3, biases": {"family": "qwen3", "head_dim": 10, "attention_bias": True},
    "smollm3": {"family": "smollm3", "num_hidden_layers": 5, "pad_token_id": None},
    "smollm3, no RoPE first": {"family": "smollm3", "no_rope_layers": [0, 1], "pad_token_id": None},
    "smollm3, a window": {"family": "smollm3", **WINDOW, "no_rope_layers": [0, 1], "pad_token_id": None},
    **NEWER,
    "phi3, LongRoPE": {"family": "phi3", "pad_token_id": None, "original_max_position_embeddings": 48}
    | {"rope_parameters": _LONGROPE},
    "qwen3_moe, a dense layer": {"family": "qwen3_moe", **_EXPERTS, "mlp_only_layers": [0]},
    "qwen3_5, biases": NEWER["qwen3_5"] | {"attention_bias": True, "linear_conv_kernel_dim": 2},
}


def save_family(folder, name, *arguments, **changes):
    return save_tiny(folder, *arguments, **deepcopy(FAMILIES[name] | changes))


def add_mtp(folder):
    """Gives a Qwen3.5 a random head under the published names, and returns that head's modules."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, experts_implementation="eager"
    ).model
    norm, hidden = type(model.norm), config.hidden_size
    head = torch.nn.ModuleDict(
        {name: norm(hidden) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    )
    head["fc"] = torch.nn.Linear(2 * hidden, hidden, bias=False)
    head["layers"] = torch.nn.ModuleList([model.layers[config.layer_types.index("full_attention")]])
    random = torch.Generator().manual_seed(4)
    for weight in head.parameters():
        weight.data = (0.2 * torch.randn(weight.shape, generator=random)).bfloat16().float()
    save_mtp(folder, head)
    return head


def save_mtp(folder, head):
    tensors = {f"mtp.{name}": weight for name, weight in head.state_dict().items()}
    save_file(
        load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"}
    )
    edit_json(folder / "config.json", mtp_num_hidden_layers=1)


def save_adapter(folder, base, **keys):
    """Returns the adapted model's logits."""
    import peft  # It takes seconds, and few tests need it.

    model = transformers.AutoModelForCausalLM.from_pretrained(base, experts_implementation="eager")
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **keys))
    random = torch.Generator().manual_seed(5)
    with torch.no_grad():
        for weight in (each for each in model.parameters() if each.requires_grad):
            weight += 0.1 * torch.randn(weight.shape, generator=random)
        model.save_pretrained(folder)
        return model.eval()(torch.tensor([EVERY_TOKEN])).logits[0].numpy()
