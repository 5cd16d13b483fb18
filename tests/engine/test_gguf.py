"""GGUF models, against the checkpoints that they were converted from."""

import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from huggingface_hub import constants
from tokenizers import Regex, normalizers, pre_tokenizers

from gguf_files import CONVERTED, FOLDER, PIECES, converted, save_original, write_gguf
from random_heads import RandomHeads
from specserve import LLM, ConfigError, SamplingParams
from specserve.backends.base import Segment
from specserve.models.checkpoint import Checkpoint
from specserve.models.drafts.head import fingerprint
from specserve.models.tokenizer import Tokenizer
from support import EVERY_TOKEN, ROOT, drafted_by, load_network, network_of, specserve_in_process

TEXTS = [
    *(
        "x =  12",
        "a\n\n1. b",
        "In 2024, 1234567 isn't 3.14159; I'LL see",
        "       seven\t\t \n \n",
        "",
        "\r\n",
    ),
    *("camelCase HTTPServer a/b;\n/c", "cafe\u0301 café 鬱 🦜 ½ Ⅷ ٣٤", "self.process = config"),
]
_TAIL = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}" + _TAIL
# These are as in the models' tokenizer.json.
PATTERNS = {
    "llama-bpe": _LLAMA3,
    "smaug-bpe": _LLAMA3,
    "qwen2": _LLAMA3.replace("{1,3}", ""),
    "tekken": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}"
    + _TAIL.replace("n]*", "n/]*"),
}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {family: save_original(tmp_path_factory.mktemp(family), family) for family in CONVERTED}


def opened(path):
    return Checkpoint.open(str(path))


def refusal(path):
    with pytest.raises(ConfigError) as caught:
        opened(path)
    assert Path(path).name in str(caught.value)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("family", CONVERTED)
def test_a_converted_model_is_its_original_with_the_files_values(originals, family):
    network = network_of(converted(family))
    model = transformers.AutoModelForCausalLM.from_pretrained(originals[family], dtype=torch.float32)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 2)
    stored = {
        each.name: each for path in FOLDER.glob(f"{family}-*") for each in gguf.GGUFReader(path).tensors
    }
    for name, parameter in model.named_parameters():
        weight, theirs = network.weights()[name], stored[names.get_name(name, (".weight", ".bias"))]
        values, decoded = weight.dequantize(), gguf.dequantize(theirs.data, theirs.tensor_type)
        assert weight.format == theirs.tensor_type.name.replace("F32", "float32")
        np.testing.assert_array_equal(np.sort(values, axis=0), np.sort(decoded, axis=0))
        np.testing.assert_array_equal(weight.take(np.array([5, 2])).dequantize(), values[[5, 2]])
        # Rows in the wrong order would be off by 1.4.
        assert np.linalg.norm(values - parameter.data.numpy()) < 0.2 * np.linalg.norm(values), name
        parameter.data = torch.tensor(values)
    logits = load_network(network, "torch").forward([Segment(EVERY_TOKEN, 0, [3], len(EVERY_TOKEN))])
    np.testing.assert_allclose(logits, model(torch.tensor([EVERY_TOKEN])).logits[0].detach(), atol=2e-3)
    assert 4 < network.spec.quantized_bits < 7 or (family == "qwen3" and network.spec.quantized_bits > 12)
    assert network.checkpoint.sampling_defaults() == {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    assert fingerprint(network.checkpoint) == fingerprint(opened(originals[family]))


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_kernels_run_a_mixed_file_and_say_what_they_widen(family, caplog):
    network, whole = network_of(converted(family)), [Segment(EVERY_TOKEN, 0, [3], len(EVERY_TOKEN))]
    ours, exact = (load_network(network, backend).forward(whole) for backend in ("numba", "torch"))
    assert 0 < np.linalg.norm(ours - exact) < 0.1 * np.linalg.norm(exact)  # The inputs are rounded.
    each = [SamplingParams(temperature=0, max_tokens=24, num_draft_tokens=length) for length in (0, 1, 3, 7)]
    with LLM(converted(family), drafted_by(converted(family))) as llm:
        plain, *drafted = llm.generate(["import os"] * 4, each)
        assert llm.generate("import os", each[0])[0].outputs == plain.outputs
    assert all(each.outputs == plain.outputs and each.total_accepted_draft_tokens for each in drafted)
    assert bool(re.search(r"Q3_K, so \d+ matrices are widened to float32", caplog.text)) == (
        family == "qwen3"
    )


@pytest.mark.parametrize("key", [{"quantization": "int8"}, {"activation_dtype": "bfloat16"}])
def test_a_quantised_target_is_not_rounded_again(key):
    with pytest.raises(ConfigError, match=f"{min(key)}: .* already quantised"):
        LLM(converted("llama"), **key)


@pytest.mark.parametrize("is_target", [True, False])
def test_as_target_and_as_draft_beside_its_original(originals, is_target):
    target, draft = (converted("qwen2"), originals["qwen2"])[:: 1 if is_target else -1]
    each = [SamplingParams(temperature=0, max_tokens=24, num_draft_tokens=length) for length in (0, 3)]
    with LLM(target, drafted_by(draft), backend="torch") as llm:
        plain, drafted = llm.generate(["import os"] * 2, each)
    assert (drafted.outputs, drafted.total_accepted_draft_tokens > 3) == (plain.outputs, True)


@pytest.mark.parametrize("method", ["medusa", "eagle"])
def test_as_target_with_heads(tmp_path, originals, method):
    heads = RandomHeads(tmp_path, method, originals["llama"], True, num_attention_heads=4).folder
    each = [SamplingParams(temperature=0, max_tokens=8, num_draft_tokens=length) for length in (0, 2)]
    with LLM(converted("llama"), {"method": method, "model": str(heads)}, backend="torch") as llm:
        plain, drafted = llm.generate(["import os"] * 2, each)
    assert (drafted.outputs, drafted.total_draft_tokens > 0) == (plain.outputs, True)


@pytest.mark.parametrize(("kind", "dtype"), [("F32", "float32"), ("F16", "float16"), ("BF16", "bfloat16")])
def test_floats_are_plain_weights(tmp_path, kind, dtype):
    values, kind = np.arange(32 * 512, dtype=np.float32).reshape(512, 32) % 7, gguf.GGMLQuantizationType[kind]
    tensors = {"token_embd.weight": (gguf.quantize(values, kind), kind)}
    network = network_of(write_gguf(tmp_path / "a.gguf", tensors=tensors))
    weight = network.weights()["lm_head.weight"]
    assert (weight.format, weight.decode, weight.read().dtype.name) == (dtype, None, dtype)
    assert (network.spec.dtype, network.spec.quantized_bits) == (dtype, 0)
    np.testing.assert_array_equal(weight.read().astype(np.float32), values)
    assert str(tmp_path / "a.gguf") not in Path("/proc/self/maps").read_text(encoding="utf-8")


def test_a_sliding_window_is_the_context(tmp_path):
    path = write_gguf(tmp_path / "a.gguf", {"llama.attention.sliding_window": 80})
    assert network_of(path).spec.max_positions == 80


def test_sentencepiece_ids():
    tokenizer = Tokenizer(opened(converted("llama")))
    pieces = sentencepiece.SentencePieceProcessor(str(PIECES))
    for text in [*TEXTS, *(ROOT / "README.md").read_text(encoding="utf-8").split("\n\n")]:
        assert tokenizer.encode(text) == [1, *pieces.encode(text)]
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize(
    ("scheme", "ids"), [(None, [1, 5, 2, 5]), ("first", [1, 5, 2, 4]), ("never", [1, 4, 2, 4])]
)
def test_where_sentencepiece_adds_a_space(tmp_path, scheme, ids):
    keys = {"model": "llama", "tokens": ["<unk>", "<s>", "</s>", "▁", "a", "▁a"], "scores": [-1000.0] * 6}
    keys |= {"token_type": [2, 3, 3, 1, 1, 1], "bos_token_id": 1, "metaspace.prepend_scheme": scheme}
    path = write_gguf(tmp_path / "a.gguf", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    assert Tokenizer(opened(path)).encode("a</s>a") == ids


def test_an_older_file_of_mistrals_gets_no_space_after_a_control_token(tmp_path):
    keys = {"model": "llama", "tokens": ["<unk>", "<s>", "[INST]", "▁", "a", "▁a"], "scores": [0.0] * 6}
    keys = {f"tokenizer.ggml.{key}": n for key, n in (keys | {"token_type": [2, 3, 3, 1, 1, 1]}).items()}
    assert Tokenizer(opened(write_gguf(tmp_path / "a.gguf", keys))).encode("[INST] a") == [1, 2, 5]


def test_a_file_from_ollamas_converter(tmp_path):
    keys = {"add_padding_token": False, "eos_token_ids": [4, 5], "token_type": [1, 1, 1, 1, 3, 3, 4, 4]}
    keys["tokens"] = ["!", "a", "b", "ab", "<|end|>", "<|eot|>", "[PAD0]", "[PAD1]"]
    checkpoint = opened(write_gguf(tmp_path / "blob", {f"tokenizer.ggml.{k}": n for k, n in keys.items()}))
    assert (len(Tokenizer(checkpoint).tokens), sorted(checkpoint.eos_ids())) == (6, [4, 5])


@pytest.mark.parametrize("name", ["gpt-2", "smollm", *PATTERNS])
def test_byte_level_ids(tmp_path, name):
    """The merges are learnt from unsplit text, so that a wrong split changes the ids."""
    original = tokenizers.Tokenizer(tokenizers.models.BPE())
    original.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=to_bytes.alphabet(), show_progress=False)
    original.train_from_iterator([text[at : at + 4] for text in TEXTS for at in range(len(text))], trainer)
    model = json.loads(original.to_str())["model"]
    vocabulary, merges = model["vocab"] | {"Ġconfig": len(model["vocab"])}, list(map(tuple, model["merges"]))
    ignores_merges = name in PATTERNS and name != "qwen2"
    original.model = tokenizers.models.BPE(vocabulary, merges, ignore_merges=ignores_merges)
    steps = [pre_tokenizers.Digits(True)] * (name == "smollm") + [pre_tokenizers.ByteLevel(False)]
    if name in PATTERNS:
        steps = [pre_tokenizers.Split(Regex(PATTERNS[name]), "isolated"), to_bytes]
    original.pre_tokenizer = pre_tokenizers.Sequence(steps)
    original.normalizer = normalizers.Sequence([normalizers.NFC()] * (name == "qwen2"))
    original.add_special_tokens(["<|go|>"])
    original.add_tokens(["<think>"])
    tokens = [original.id_to_token(index) for index in range(original.get_vocab_size())]
    keys = {"pre": name, "tokens": [*tokens, f"[PAD{len(tokens)}]"], "merges": list(map(" ".join, merges))}
    keys |= {"token_type": [1] * len(vocabulary) + [3, 4, 5], "bos_token_id": len(vocabulary)}
    keys |= {"padding_token_id": vocabulary["e"]}
    path = write_gguf(tmp_path / "a.gguf", {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    tokenizer, bos = Tokenizer(opened(path)), [len(vocabulary)] * (name in ("llama-bpe", "tekken"))
    assert tokenizer.tokens == dict(enumerate(tokens))
    for text in [*TEXTS, " <|go|> a<think>\n"]:
        assert tokenizer.encode(text) == bos + original.encode(text).ids
    assert tokenizer.decode(tokenizer.encode("<|go|><think> 鬱")) == "<think> 鬱"


def test_the_template_and_every_end_of_an_answer(tmp_path):
    template = "{{ bos_token }}{% for m in messages %}{{ m.content }}<|eot|>{% endfor %}"
    keys = {"tokenizer.chat_template": template} | {f"tokenizer.ggml.{n}_token_id": 4 for n in ("bos", "eos")}
    checkpoint = opened(write_gguf(tmp_path / "a.gguf", keys))
    assert Tokenizer(checkpoint).encode_chat("ab") == [4, 3, 5]
    assert (sorted(checkpoint.eos_ids()), checkpoint.sampling_defaults()) == ([4, 5, 6], {})


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"family": "gemma4"}, "architecture 'gemma4'"),
        ({"family": "clip"}, "mmproj"),
        ({"keys": {"general.type": "adapter"}}, "LoRA"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ({"keys": {"llama.expert_count": 8}}, "llama.expert_count"),
        ({"keys": {"llama.attention.causal": False}}, "llama.attention.causal"),
        ({"keys": {"llama.rope.scaling.type": "dynamic"}}, "dynamic"),
        ({"keys": {"llama.rope.dimension_count": 8}}, "llama.rope.dimension_count"),
        ({"keys": {"llama.feed_forward_length": [32]}}, "llama.feed_forward_length"),
        ({"keys": {"llama.block_count": None}}, "llama.block_count"),
        ({"keys": {"tokenizer.ggml.pre": "falcon"}}, "'falcon'"),
        ({"keys": {"tokenizer.ggml.pre": None}}, "tokenizer.ggml.pre"),
        ({"keys": {"tokenizer.ggml.model": "t5"}}, "'t5'"),
        ({"keys": {"tokenizer.ggml.merges": ["b a"]}}, "merge"),
        ({"keys": {"tokenizer.ggml.normalizer.lowercase": True}}, "lowercase"),
        ({"keys": {"general.sampling.mirostat": 2}}, "mirostat"),
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(2, np.float32)}}, "blk.0.attn_sinks.weight"),
        ({"tensors": {"output.weight": np.ones((8, 32), np.int8)}}, "I8"),
        ({"tensors": {"output.weight": (np.ones((8, 32), np.int8), 200)}}, "type 200"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(tmp_path, changes, cause):
    assert cause in refusal(write_gguf(tmp_path / "a.gguf", **changes)).partition("a.gguf")[2]


@pytest.mark.parametrize(("name", "cause"), [("~no-such-user/a", "home directory"), ("a" * 300, "too long")])
def test_a_name_that_is_no_path(name, cause):
    with pytest.raises(ConfigError, match=cause):
        Checkpoint.open(name)


def test_a_damaged_file(tmp_path):
    path = write_gguf(tmp_path / "a.gguf")
    whole = path.read_bytes()
    damaged = {
        b"": "empty",
        b"version https://git-lfs.github.com/spec/v1\n": "Git LFS",
        bytes(99): "not a GGUF",
    }
    for content, cause in (damaged | {whole[:size]: "cut short" for size in (9, 100, 700, -1)}).items():
        path.write_bytes(content)
        assert cause in refusal(path)


def test_random_damage_to_the_header_is_refused_or_harmless(tmp_path):
    whole, chance = write_gguf(tmp_path / "a.gguf").read_bytes(), random.Random(0)
    end, refused = gguf.GGUFReader(tmp_path / "a.gguf").data_offset, 0
    for number in range(300):
        content = bytearray(whole)
        content[chance.randrange(end)] ^= chance.choice([1 << chance.randrange(8), 255])
        (path := tmp_path / f"{number}.gguf").write_bytes(content)
        try:
            network_of(path).weights()
        except ConfigError as error:
            refused += path.name in str(error) and "\n" not in str(error)
    assert refused > 250


def test_the_ways_to_name_a_split_file(tmp_path):
    first, second = (Path(shutil.copy(path, tmp_path)) for path in sorted(FOLDER.glob("llama-*")))
    write_gguf(tmp_path / "mmproj-a.gguf", family="clip")
    assert opened(first).folder == opened(second).folder == opened(tmp_path).folder
    (link := tmp_path / "link").symlink_to(first.name)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}', encoding="utf-8")
    assert opened(link).folder == opened(tmp_path).folder == opened(first).folder
    assert "should be named NAME-00001-of-00002.gguf" in refusal(
        shutil.copy(first, tmp_path / "renamed.gguf")
    )
    assert re.search(f"several .*{first.name}.*renamed.gguf", refusal(tmp_path))
    second.unlink()
    assert f"lacks its part {second.name}" in refusal(first)
    assert "is not a file" in refusal("absent.gguf")


def test_a_split_file_in_a_folder_of_its_own_and_in_capitals(tmp_path):
    (tmp_path / "Q4_K_M").mkdir()
    for path in FOLDER.glob("llama-*"):
        shutil.copy(path, tmp_path / "Q4_K_M" / path.with_suffix(".GGUF").name)
    assert network_of(tmp_path).spec == network_of(converted("llama")).spec


def test_a_file_that_changes_is_described_again(tmp_path):
    before = network_of(path := write_gguf(tmp_path / "blob"))
    write_gguf(path, {"llama.context_length": 99, "general.name": "a longer header"})
    assert network_of(path).spec.max_positions == 99
    with pytest.raises(ConfigError, match="blob has changed"):
        before.weights()["lm_head.weight"].read()


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(path := write_gguf(tmp_path / "a.gguf")))
    assert "set HF_ASSETS_CACHE" in refusal(path)


def test_no_start_loads_torch_and_a_later_one_reads_no_header(tmp_path):
    program = f"""
import sys
from specserve.models.checkpoint import Checkpoint
Checkpoint.open({str(write_gguf(tmp_path / "a.gguf"))!r})
print(*sorted({{"torch", "numba", "gguf"}} & set(sys.modules)))
"""
    assert [subprocess.check_output([sys.executable, "-c", program]) for _ in "12"] == [b"gguf\n", b"\n"]


@pytest.mark.parametrize(
    ("command", "user"),
    [
        (["build", "--config=gpu.yaml"], "TensorRT-LLM"),
        (["train", "medusa", "--joint", "--model=someone/tiny:Q8_0", "--out=out"], "--joint"),
    ],
)
def test_commands_that_cannot_use_it_say_so_before_a_download(tmp_path, command, user):
    (tmp_path / "gpu.yaml").write_text("model: someone/tiny:Q8_0\nruntime: tensorrt_llm\n", encoding="utf-8")
    assert f"is GGUF, which {user} cannot use" in specserve_in_process(*command, cwd=tmp_path).stderr
