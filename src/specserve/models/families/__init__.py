"""The model families that are served, and how config.json becomes a spec and a graph.

To add a family:

1. Write MODEL_TYPE.py here, named after config.json's model_type, with a subclass of `Llama`, like
   smollm3.py. Override `attention` or `mlp`, which return the classes of models/spec.py. In `defaults`, give
   each key whose default in transformers differs from Llama's, and each of `UNSUPPORTED_KEYS` that it reads.
2. Add it to `FAMILIES`. The class's name is the architecture's, less ForCausalLM.
3. Add `save_tiny`'s arguments to `FAMILIES` in tests/families.py. tests/engine/test_families.py then compares
   a tiny random model with transformers on every backend. To test `defaults`, delete those keys from its
   config.json, as the SmolLM3 test does.
4. List it in the README and docs/models.md. To load it from GGUF too, add it to models/gguf/architecture.py.

If its layers are arranged otherwise, also override `graph`, as gemma3_text.py does. If its tensors are fused
or stored otherwise, override `source`, as phi3.py does. A difference inside attention needs a field in
`Attention`, and code in each backend. A new op is declared in models/graph.py. It gets a `case` in
backends/torch/ops.py, and in backends/cpu/ops a file like norm.py and a line in `LOWER`.
"""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from specserve.core.errors import ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.models.drafts.recognise import refuse_heads
from specserve.models.families.llama import Llama
from specserve.models.quantized import read_method
from specserve.models.spec import ModelSpec

# A family's class, by config.json's model_type, which is also the name of its module here.
FAMILIES = {
    "gemma3_text": "Gemma3",
    "llama": "Llama",
    "ministral3": "Ministral3",
    "mistral": "Mistral",
    "phi3": "Phi3",
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_5_text": "Qwen3_5",
    "qwen3_5_moe_text": "Qwen3_5Moe",
    "qwen3_moe": "Qwen3Moe",
    "smollm3": "SmolLM3",
}
# These models also see images. Each has the usual family of its text_config, and whether it is usually tied.
_MULTIMODAL = {
    "gemma3": ("gemma3_text", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
}
# transformers, vLLM or TensorRT-LLM change the layers by these keys, unless they have these values.
UNSUPPORTED_KEYS: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["attention_chunk_size", "attention_multiplier", "query_pre_attn_scalar"], ()),
    **dict.fromkeys(["attn_logit_softcapping", "clip_qkv", "final_logit_softcapping"], ()),
    **dict.fromkeys(["embedding_multiplier", "logit_scale", "logits_scaling", "residual_multiplier"], (1,)),
    **dict.fromkeys(["num_experts", "num_local_experts", "parallel_attn_mlp_res", "rope_interleaved"], (0,)),
    **dict.fromkeys(["no_rope_layers", "per_layer_config"], ([], {})),
    "is_causal": (True,),
    "use_bidirectional_attention": (False,),
    "transformers_weights": ("model.safetensors", "model.safetensors.index.json"),
}


def family_class(model_type: str) -> type[Llama]:
    found: type[Llama] = getattr(import_module(f"{__name__}.{model_type}"), FAMILIES[model_type])
    return found


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    """The spec of a whole model."""
    refuse_heads(checkpoint)
    return spec_from(checkpoint, checkpoint.read_json("config.json"))


def spec_from(checkpoint: Checkpoint, config: dict[str, Any]) -> ModelSpec:
    try:
        config = _text_config(config)
        model_type = _model_type(config)
        family = family_class(model_type)(config | {"model_type": model_type})
        spec = family.spec()
    except KeyError as error:
        raise ConfigError(f"model {checkpoint.name!r}: config.json lacks {error}") from None
    except (ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ConfigError(f"model {checkpoint.name!r}: {error}") from None
    unread = {key: value for key, value in config.items() if key not in family.defaults}
    refuse_keys(checkpoint.name, unread, UNSUPPORTED_KEYS)
    method = read_method(checkpoint)
    return replace(spec, quantized_bits=method.bits if method else config.get("gguf_bits", 0))


def refuse_keys(model: str, config: Mapping[str, Any], idle_values: Mapping[str, tuple[Any, ...]]) -> None:
    """A key of `idle_values` may be absent, null, or one of its values there."""
    for key, idle in idle_values.items():
        if config.get(key) not in (None, *idle):
            raise ConfigError(f"model {model!r}: {key} {config[key]!r:.60} is not supported")


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    if config.get("model_type") not in _MULTIMODAL:
        return config
    model_type, is_tied = _MULTIMODAL[config["model_type"]]
    own = config.get("text_config") or config | {"model_type": model_type}
    outer = {
        key: config[key]
        for key in ("dtype", "torch_dtype", "tie_word_embeddings")
        if config.get(key) is not None
    }
    return {"model_type": model_type, "tie_word_embeddings": is_tied, **own, **outer, "architectures": None}


def _model_type(config: dict[str, Any]) -> str:
    """Both names must be known. Where they differ, transformers goes by model_type."""
    served = f"these are: {', '.join(FAMILIES.values())}"
    architecture = (config.get("architectures") or [config["model_type"]])[0]
    named = architecture.lower().removesuffix("forcausallm")
    known = {name.lower(): model_type for model_type, name in FAMILIES.items()}
    if named not in known and named not in FAMILIES:
        raise ValueError(f"architecture {architecture} is not supported; {served}")
    model_type: str = config.get("model_type") or known.get(named, named)
    if model_type not in FAMILIES:
        raise ValueError(f"model_type {model_type} is not supported; {served}")
    return model_type
