"""A Llama of a real model's shape and an EAGLE-3 head for it, which take no download and no room on disk."""

import json
from collections.abc import Mapping
from math import prod
from pathlib import Path
from typing import Any

import tokenizers
import transformers
from local import Local

from specserve.backends.torch.model import TorchModel
from specserve.models.checkpoint import Checkpoint
from specserve.models.network import open_network

_KEYS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {
    "8b": (128256, 4096, 14336, 32, 32, 8),  # Llama-3.1-8B
    "1b": (128256, 2048, 8192, 16, 32, 8),  # Llama-3.2-1B
    "tiny": (512, 64, 128, 8, 4, 2),
}
CONTEXT, DEPTH, NODES = 8192, 6, 31


def save(folder: Path, shape: str) -> None:
    """The weights are holes in their files, which read as zeros."""
    sizes = vocabulary, hidden, inner, _, heads, kv_heads = SHAPES[shape]
    config: dict[str, Any] = dict(zip(_KEYS.split(), sizes, strict=True))
    config |= {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16"}
    config |= {"max_position_embeddings": CONTEXT, "tie_word_embeddings": False, "eos_token_id": None}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    words = tokenizers.models.WordLevel({f"t{number}": number for number in range(vocabulary)}, "t0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    params = open_network(Checkpoint.open(str(folder))).graph.params
    _write(folder, {each.name: each.shape for each in params})

    (head := folder / "eagle3").mkdir()
    trimmed, kv = vocabulary // 4, hidden // heads * kv_heads
    own = config | {"num_hidden_layers": 1, "draft_vocab_size": trimmed}
    (head / "config.json").write_text(json.dumps(own), encoding="utf-8")
    layer: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(["hidden_norm", "input_layernorm", "post_attention_layernorm"], (hidden,)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (kv, 2 * hidden)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, hidden)),
        **{"self_attn.q_proj": (hidden, 2 * hidden), "self_attn.o_proj": (hidden, hidden)},
        "mlp.down_proj": (hidden, inner),
    }
    rest = {"fc.weight": (hidden, 3 * hidden), "norm.weight": (hidden,), "lm_head.weight": (trimmed, hidden)}
    rest |= {f"midlayer.{name}.weight": each for name, each in layer.items()}
    _write(head, rest | {"d2t": (trimmed,)})


def load(folder: Path, device: str, with_head: bool) -> Local:
    """The weights are made random on the device, since a GPU runs faster on zeros."""
    head = {"method": "eagle3", "model": str(folder / "eagle3"), "num_speculative_tokens": DEPTH}
    drafter = head | {"max_tree_nodes": NODES} if with_head else {"method": "off"}
    settings = {"device": device, "backend": "torch", "max_model_len": CONTEXT, "max_num_seqs": 1}
    local = Local(None, model=str(folder), speculative_config=drafter, **settings)
    for model in local.models.values():
        assert isinstance(model, TorchModel)
        for weight in model.parameters.held.values():
            weight.normal_(int(weight.ndim == 1), 0.02)
    return local


def _write(folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
    entries, stop = {}, 0
    for name, shape in shapes.items():
        dtype, size = ("I64", 8) if name == "d2t" else ("BF16", 2)
        offsets = stop, (stop := stop + size * prod(shape))
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + stop)
