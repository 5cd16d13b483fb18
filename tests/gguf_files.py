"""GGUF files for the tests: ones that llama.cpp's own tools made, and ones written on the spot.

To make the former again, with `llama-quantize` and `llama-gguf-split` on the PATH:

    python tests/gguf_files.py LLAMA_CPP_FOLDER
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np
import sentencepiece
import torch

from families import add_mtp, save_family
from support import ROOT, edit_json, save_tiny

FOLDER = Path(__file__).parent / "gguf_fixtures"
PIECES = FOLDER / "tokenizer.model"
_SHAPE = {"vocab_size": 384, "hidden_size": 256, "num_attention_heads": 8, "intermediate_size": 64}
_ROPE = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# By family: llama-quantize's type, and config.json's keys. The llama is split in two.
CONVERTED = {
    "llama": ("Q4_K_M", {"attention_bias": True, "mlp_bias": True, "rope_scaling": _ROPE}),
    "qwen2": ("Q5_K_M", {"num_hidden_layers": 1, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    "qwen3": ("Q3_K_M", {"num_hidden_layers": 1, "head_dim": 64, "tie_word_embeddings": True}),
    "smollm3": ("Q4_0", {"no_rope_layers": [0, 1], "pad_token_id": None}),
}
_SMALL = {"vocab_size": 380, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 32}
_SQUARE = {"head_dim": 16, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
_EXPERTS = {"num_experts": 5, "moe_intermediate_size": 32}
_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1, 1.2, 2],
    "long_factor": [2, 5, 9],
}
# These are converted to BF16. Their changes keep to what a GGUF file can say.
LOSSLESS = {
    "gemma3": {"query_pre_attn_scalar": 20, "num_hidden_layers": 6, "layer_types": None},
    "phi3": {
        "original_max_position_embeddings": 48,
        "partial_rotary_factor": 0.75,
        "rope_parameters": _LONGROPE,
    },
    "ministral3": {},
    "qwen3_moe": _EXPERTS,
    "qwen3_5": _SQUARE,
    "qwen3_5_moe": _SQUARE | _EXPERTS,
}
# The converter knows a byte-level tokenizer only by its hash, so it is given the tests' SentencePiece.
_WITH_PIECES = (
    "import convert_hf_to_gguf; from conversion.base import TextModel as T; "
    "T._set_vocab_gpt2 = T._set_vocab_sentencepiece; convert_hf_to_gguf.main()"
)


def save_lossless(folder, family):
    save_family(folder, family, torch.bfloat16, eos_token_id=2, **_SMALL | LOSSLESS[family])
    if family.startswith("qwen3_5"):
        add_mtp(folder)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    shutil.copy(PIECES, folder)
    return folder


def converted(family):
    return min(FOLDER.glob(f"{family}-Q*.gguf"))


def save_original(folder, family):
    """Its embedding has more rows than its tokenizer has tokens."""
    save_tiny(folder, torch.bfloat16, family=family, eos_token_id=2, **_SHAPE | CONVERTED[family][1])
    for path in folder.glob("tokenizer*"):
        path.unlink()
    shutil.copy(PIECES, folder)
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, top_k=20, top_p=0.95)
    return folder


def write_gguf(path, keys=None, tensors=None, family="llama", **options):
    """A model of one layer, in floats. A key or a tensor that is given as None is left out."""
    usual = {
        **{f"{family}.{key}": 32 for key in ("embedding_length", "feed_forward_length")},
        **{f"{family}.block_count": 1, f"{family}.context_length": 512, f"{family}.attention.head_count": 2},
        f"{family}.attention.layer_norm_rms_epsilon": 1e-5,
        **{"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.merges": ["a b"]},
        "tokenizer.ggml.tokens": ["!", "a", "b", "ab", "<|end|>", "<|eot|>", "<|endoftext|>", "[PAD7]"],
        "tokenizer.ggml.token_type": [1, 1, 1, 1, 3, 3, 3, 5],
    } | (keys or {})
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (len(usual["tokenizer.ggml.tokens"]), 32)}
    shapes |= dict.fromkeys(["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], (32,))
    shapes |= {f"blk.0.{name}": (32, 32) for name in matrices}
    random = np.random.default_rng(0)
    stored = {f"{name}.weight": random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    writer = gguf.GGUFWriter(path, family, **options)
    for key, value in usual.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, value in (stored | (tensors or {})).items():
        if value is not None:
            data, kind = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _convert(llama_cpp, work):
    def run(*command):
        subprocess.run(list(map(str, command)), check=True)

    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    with PIECES.open("wb") as file:  # These are Llama 2's settings.
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter((ROOT / "tests/support.py").read_text(encoding="utf-8").splitlines()),
            **{"model_writer": file, "model_type": "bpe", "vocab_size": 380, "character_coverage": 0.98},
            **{"byte_fallback": True, "split_digits": True, "allow_whitespace_only_pieces": True},
            **{"normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        )
    for family, (kind, _) in CONVERTED.items():
        floats, quantized = work / f"{family}.gguf", work / f"{family}-{kind}.gguf"
        original = save_original(work / family, family)
        run(sys.executable, llama_cpp / "convert_hf_to_gguf.py", original, "--outfile", floats)
        run("llama-quantize", floats, quantized, kind)
        if family == "llama":
            run("llama-gguf-split", "--split-max-tensors", 20, quantized, FOLDER / quantized.stem)
        else:
            shutil.copy(quantized, FOLDER)


def _convert_lossless(llama_cpp, work):
    for family, kind in [*((family, "BF16") for family in LOSSLESS), ("qwen3_5_moe", "Q8_0")]:
        flags = "--outtype", kind.lower(), "--outfile", FOLDER / f"{family}-{kind}.gguf"
        original = save_lossless(work / f"{family}-{kind}", family)
        subprocess.run([sys.executable, "-c", _WITH_PIECES, original, *flags], check=True, cwd=llama_cpp)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        _convert(Path(sys.argv[1]), Path(scratch))
        _convert_lossless(Path(sys.argv[1]), Path(scratch))
