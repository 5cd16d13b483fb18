"""Checkpoints that load, and those that are refused with the reason."""

import json
import os

import numpy as np
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from specserve import LLM, ConfigError, InvalidRequest, SamplingParams
from specserve.core import host
from specserve.core.config import GIB, parse_config
from specserve.engine.plan import make_plan
from specserve.models.checkpoint import Checkpoint
from support import SMALL, VOCAB, drafted_by, edit_json, save_tiny, words

PROMPT = words([5, 9, 14, 3])


def ids(llm, prompt=PROMPT, **params):
    return llm.generate(prompt, SamplingParams(**{"max_tokens": 24} | params))[0].outputs[0].token_ids


def linked_copy(name, folder):
    folder.mkdir()
    checkpoint = Checkpoint.open(name)
    checkpoint.weight_files()
    for file in checkpoint.folder.iterdir():
        (folder / file.name).symlink_to(file)
    return folder


@pytest.mark.parametrize(("shards", "is_zip"), [(1, True), (2, True), (1, False)])
def test_bin_files_give_the_same_ids(tmp_path, shards, is_zip):
    folder = save_tiny(tmp_path, dtype=torch.bfloat16)
    expected = ids(LLM(folder))
    tensors = load_file(folder / "model.safetensors")
    files = {
        name: f"part-{index % 2}.bin" if shards > 1 else "pytorch_model.bin"
        for index, name in enumerate(tensors)
    }
    for file in set(files.values()):
        shard = {name: tensors[name] for name in tensors if files[name] == file}
        torch.save(shard, folder / file, _use_new_zipfile_serialization=is_zip)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(
            json.dumps({"weight_map": files}), encoding="utf-8"
        )
    (folder / "model.safetensors").unlink()
    llm = LLM(folder)
    assert not [each for each in psutil.Process().memory_maps() if each.path.endswith(".bin")]
    assert ids(llm) == expected


def test_a_bin_file_cannot_run_code(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = save_tiny(tmp_path)
    (folder / "model.safetensors").unlink()
    torch.save({"weight": MakesFolder()}, folder / "pytorch_model.bin")
    with pytest.raises(ConfigError, match=r"cannot read pytorch_model\.bin"):
        LLM(folder)
    assert not (tmp_path / "ran").exists()


def test_any_of_several_eos_ids_ends_the_answer(tmp_path, tiny_llm):
    plain = ids(tiny_llm)
    unused = min(set(range(VOCAB)) - set(plain))
    folder = save_tiny(tmp_path, eos_token_id=[unused, plain[5]])
    (answer,) = LLM(folder).generate(PROMPT)[0].outputs
    assert (answer.token_ids, answer.finish_reason) == (plain[: plain.index(plain[5]) + 1], "stop")
    assert answer.text == " " + words(answer.token_ids[:-1])


def test_dtype_rounds_the_weights_as_saving_them_would(tmp_path, tiny):
    def log_probs(llm):
        return (
            llm.generate(PROMPT, SamplingParams(max_tokens=8, return_log_probs=True))[0].outputs[0].log_probs
        )

    rounded = log_probs(LLM(tiny, dtype="bfloat16"))
    assert rounded == log_probs(LLM(save_tiny(tmp_path, dtype=torch.bfloat16)))
    assert rounded != log_probs(LLM(tiny))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["GPTNeoXForCausalLM"]}, "architecture GPTNeoXForCausalLM is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope scaling dynamic"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 100}, r"gate_proj.weight is \(101, 72\), but config.json implies \(100, 72\)"),
        ({"hidden_size": None}, "config.json lacks 'hidden_size'"),
    ],
)
def test_a_wrong_config_is_refused_by_name(tmp_path, changes, message):
    edit_json(save_tiny(tmp_path) / "config.json", **changes)
    with pytest.raises(ConfigError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "cut short"])
def test_a_damaged_folder_is_refused_in_one_line(tmp_path, file, damage):
    path = save_tiny(tmp_path) / file
    path.unlink() if damage == "missing" else path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ConfigError, match=file.split(".")[0]) as caught:
        LLM(tmp_path)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("padded_one", ["target", "draft"])
def test_a_padded_embedding_works(tmp_path, small_llm, padded_one):
    padded = linked_copy(SMALL, tmp_path / "padded")
    tensors = load_file(padded / "model.safetensors")
    embedding = tensors["model.embed_tokens.weight"]
    tensors["model.embed_tokens.weight"] = torch.cat(
        [embedding, 3 * embedding[200:328]]
    )  # rows that would win
    (padded / "model.safetensors").unlink()
    save_file(tensors, padded / "model.safetensors")
    edit_json(padded / "config.json", vocab_size=49280)

    target, draft = (padded, SMALL) if padded_one == "target" else (SMALL, padded)
    with LLM(target, drafted_by(draft)) as llm:
        for options in ({}, {"temperature": 0.8, "seed": 1}):
            (result,) = llm.generate("The capital of France", SamplingParams(max_tokens=24, **options))
            assert result.outputs[0].token_ids == ids(
                small_llm, "The capital of France", speculation="off", **options
            )
            assert result.total_accepted_draft_tokens > 0
        assert max(ids(llm, "The capital of France", temperature=0.8)) < 49152


def test_two_swapped_ids_are_refused(tmp_path, tiny):
    swapped = save_tiny(tmp_path, vocabulary={f"t{n}": n for n in range(VOCAB)} | {"t30": 31, "t31": 30})
    with pytest.raises(
        ConfigError, match=r"id 30 is 't31' there and 't30' in the target.*lookup.*EAGLE or Medusa"
    ):
        LLM(tiny, drafted_by(swapped))


def test_a_foreign_vocabulary_is_refused_with_advice():
    with pytest.raises(ConfigError, match=r"distilgpt2.* another vocabulary.*lookup.*EAGLE or Medusa"):
        LLM(SMALL, drafted_by("distilbert/distilgpt2"))


def test_a_token_that_the_embedding_lacks_is_the_requests_error(tmp_path):
    llm = LLM(save_tiny(tmp_path, vocab_size=VOCAB - 1))
    with pytest.raises(InvalidRequest, match="text_input: id 49 is outside"):
        ids(llm, "t49")
    assert len(ids(llm)) == 24


def test_chat_needs_a_template_and_one_can_be_configured(tiny, tiny_llm):
    with pytest.raises(InvalidRequest, match="chat_template"):
        tiny_llm.generate("t4", chat=True)
    llm = LLM(tiny, chat_template="t1 {{ messages[0].content }} t2")
    assert llm.generate("t4", SamplingParams(max_tokens=1), chat=True)[0].prompt_token_ids == [1, 4, 2]
    for wrong in ("template.jinja", "{% for %}"):
        with pytest.raises(ConfigError, match="chat_template"):
            LLM(tiny, chat_template=wrong)


def test_the_cache_stays_within_its_budget():
    plan = make_plan(parse_config({"model": SMALL, "kv_cache_memory_bytes": "30MiB"}))
    bytes_per_token = 30 * 3 * 64 * 2 * 4
    assert plan.target.options.max_positions == 640 == plan.cache_bytes // bytes_per_token
    with pytest.raises(ConfigError, match=f"one request of 1024 tokens takes {1024 * bytes_per_token}"):
        make_plan(parse_config({"model": SMALL, "kv_cache_memory_bytes": "30MiB", "max_model_len": 1024}))


def test_too_little_memory_is_found_before_loading(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: GIB // 2)
    with pytest.raises(ConfigError, match=r"too little memory: .* 0\.5 GiB is available"):
        LLM(SMALL)


@pytest.mark.parametrize(("has_it", "message"), [(False, "AVX-512 BF16"), (True, "set dtype: bfloat16")])
def test_bf16_activations_are_refused_before_loading(monkeypatch, tiny, has_it, message):
    monkeypatch.setattr("specserve.backends.cpu.simd.HAS_BF16_DOT", has_it)
    with pytest.raises(ConfigError, match=message):
        make_plan(parse_config({"model": str(tiny), "activation_dtype": "bfloat16"}))


def test_a_containers_limits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_bytes(b"50000 100000\n")
    (tmp_path / "memory.max").write_bytes(b"1000\n")
    assert (host.usable_cores(), host.available_memory()) == (1, 1000)
    (tmp_path / "memory.max").write_bytes(b"max\n")
    assert host.available_memory() > 1000


def test_logits_that_are_not_finite_are_an_error_and_no_token(tmp_path):
    tensors = load_file(save_tiny(tmp_path) / "model.safetensors")
    tensors["model.embed_tokens.weight"][7] = np.nan
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "next")
    (tmp_path / "next").replace(tmp_path / "model.safetensors")
    with pytest.raises(Exception, match="not finite"):
        ids(LLM(tmp_path), "t1 t7")


def test_a_draft_model_that_is_not_finite_fails_no_request(tmp_path, tiny, tiny_llm):
    tensors = {
        name: tensor.clone() for name, tensor in load_file(save_tiny(tmp_path) / "model.safetensors").items()
    }
    tensors["model.norm.weight"][0] = np.nan
    save_file(tensors, tmp_path / "model.safetensors")
    llm = LLM(tiny, drafted_by(tmp_path))
    for options in ({}, {"temperature": 0.7, "seed": 1}):
        assert ids(llm, **options) == ids(tiny_llm, **options)


def test_the_launchers_budget_is_not_checked_twice(monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 2 * GIB)
    first = make_plan(parse_config({"model": SMALL}))
    monkeypatch.setattr(host, "available_memory", lambda: 3 * GIB // 2)  # Triton has started
    passed_on = parse_config({"model": SMALL, "kv_cache_memory_bytes": first.cache_bytes})
    assert make_plan(passed_on, check_memory=False) == first
