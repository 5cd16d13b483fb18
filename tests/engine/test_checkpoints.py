"""A checkpoint means what it says: each tensor, and each key that changes the maths, is used or refused."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from random_heads import METHODS, RandomHeads
from specserve import LLM, ConfigError, SamplingParams
from specserve.backends.base import Segment
from specserve.core.config import parse_config
from specserve.engine.plan import make_plan
from specserve.models.checkpoint import Checkpoint
from specserve.models.families import read_spec
from specserve.models.graph import TargetState
from specserve.training.target import Target
from support import (
    BACKENDS,
    EVERY_TOKEN,
    SMALL,
    VOCAB,
    drafted_by,
    edit_json,
    open_model,
    reference_logits,
    save_tiny,
)

EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture
def model(tmp_path, tiny):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def small(tmp_path):
    """Links to the real 135M."""
    checkpoint = Checkpoint.open(SMALL)
    checkpoint.weight_files()
    for file in checkpoint.folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    return tmp_path


def edit_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    path.unlink()
    save_file(tensors, path, metadata={"format": "pt"})


def logits(folder, backend="numba"):
    return open_model(folder, backend).forward([Segment(EVERY_TOKEN, 0, [3], len(EVERY_TOKEN))])


@pytest.mark.real
def test_a_merged_fine_tune_answers_with_its_own_output_layer(small):
    tokenizer = transformers.AutoTokenizer.from_pretrained(small)
    pair = tokenizer.encode(" banana plum")

    def swap(tensors):
        tensors[OUTPUT] = tensors[EMBEDDING].clone()
        tensors[OUTPUT][pair] = tensors[EMBEDDING][pair[::-1]]

    edit_tensors(small, swap)
    with LLM(small) as llm:
        (result,) = llm.generate("Name one fruit.", SamplingParams(max_tokens=12), chat=True)
    prompt, (answer,) = result.prompt_token_ids, result.outputs
    theirs = transformers.AutoModelForCausalLM.from_pretrained(small, dtype=torch.float32)
    with torch.no_grad():
        scores = theirs(torch.tensor([prompt + answer.token_ids])).logits[0, len(prompt) - 1 : -1]
    assert answer.token_ids == scores.argmax(-1).tolist()
    assert ("plum" in answer.text, "banana" in answer.text) == (True, False)


TIED = {
    "another output layer": lambda tensors: tensors.update({OUTPUT: tensors[EMBEDDING].flip(0)}),
    "an equal one": lambda tensors: tensors.update({OUTPUT: tensors[EMBEDDING].clone()}),
    "only the output layer": lambda tensors: tensors.update({OUTPUT: tensors.pop(EMBEDDING)}),
}


@pytest.mark.parametrize("stored", TIED)
def test_a_tied_model_reads_as_in_transformers(tmp_path, stored):
    edit_tensors(save_tiny(tmp_path, tie_word_embeddings=True), TIED[stored])
    expected = reference_logits(tmp_path, EVERY_TOKEN)
    for backend in BACKENDS:
        np.testing.assert_allclose(logits(tmp_path, backend), expected, atol=2e-4)
    target = Target(str(tmp_path), torch.device("cpu"))
    target.load()
    assert (target.output_layer.data_ptr() == target.embedding.data_ptr()) == (
        stored != "another output layer"
    )
    states, _ = target.states(torch.tensor([EVERY_TOKEN]))
    np.testing.assert_allclose(states[0] @ target.output_layer.T, expected, atol=2e-4)


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "model.layers.0.mlp.up_proj.lora_A.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
    ],
)
def test_a_tensor_with_no_use_is_refused_by_name(tiny, model, name):
    edit_tensors(model, lambda tensors: tensors.update({name: torch.ones(72)}))
    for start in (
        lambda: LLM(model),
        lambda: LLM(model, backend="torch"),
        lambda: LLM(tiny, drafted_by(model)),
        Target(str(model), torch.device("cpu")).load,
    ):
        with pytest.raises(ConfigError, match=f"holds the tensor {name},"):
            start()


def test_what_changes_nothing_loads(tiny, model):
    table = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    edit_tensors(model, lambda tensors: tensors.update(table))
    idle = {"rope_interleaved": False, "logit_scale": 1.0, "pretraining_tp": 2, "clip_qkv": None}
    edit_json(model / "config.json", **idle, auto_map={"AutoModel": "embedder.Model"}, attention_dropout=0.1)
    assert np.array_equal(logits(model), logits(tiny))


def test_files_that_disagree_are_refused(model):
    (model / "model.safetensors").rename(model / "a.safetensors")
    save_file({"model.norm.weight": torch.zeros(72)}, model / "b.safetensors")
    index = {"weight_map": {EMBEDDING: "a.safetensors", "model.norm.weight": "b.safetensors"}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index), encoding="utf-8")
    with pytest.raises(ConfigError, match=r"a second, different model\.norm\.weight"):
        logits(model)
    shutil.copy(model / "a.safetensors", model / "model.safetensors")  # which goes before stale shards
    np.testing.assert_allclose(logits(model), reference_logits(model, EVERY_TOKEN), atol=2e-4)
    (model / "adapter_config.json").write_bytes(b"{}")
    with pytest.raises(ConfigError, match=r"adapter_config\.json"):
        logits(model)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "granite"),
        ("is_causal", False),
        ("logit_scale", 0.5),
        ("final_logit_softcapping", 30.0),
        ("attention_chunk_size", 16),
        ("rope_interleaved", True),
        ("partial_rotary_factor", 0.5),
        ("quantization_config", {"quant_method": "bitsandbytes"}),
        ("transformers_weights", "other.safetensors"),
        ("per_layer_config", {"1": {"rms_norm_eps": 0.1}}),
        ("layer_types", ["full_attention", "linear_attention"]),
        ("rope_parameters", {"full_attention": {"rope_type": "default", "rope_theta": 5e5}}),
        ("rope_scaling", {"factor": 4.0}),
    ],
)
def test_a_key_that_changes_the_maths_is_refused_by_name(model, key, value):
    edit_json(model / "config.json", **{key: value})
    with pytest.raises(ConfigError, match=key):
        make_plan(parse_config({"model": str(model)}))


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": LLAMA3},
        {
            "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 256},
            "original_max_position_embeddings": 32,
        },
        {"model_type": "mistral", "sliding_window": None},
    ],
)
def test_keys_in_unusual_places_read_as_in_transformers(model, changes):
    edit_json(model / "config.json", **changes)
    np.testing.assert_allclose(logits(model), reference_logits(model, EVERY_TOKEN), atol=2e-4)


def test_a_llamas_window_is_its_context_and_a_heads_slides(tmp_path, model, deep):
    edit_json(model / "config.json", sliding_window=80)
    assert read_spec(Checkpoint.open(str(model))).max_positions == 80
    for is_used, window in ((True, 80), (False, None)):
        heads = RandomHeads(tmp_path / "heads", "eagle3", deep, sliding_window=80, use_sliding_window=is_used)
        assert heads.open(deep).spec.layers[0].attention.window == window


@pytest.mark.parametrize(
    "config",
    [
        {"parallel_drafting": True},
        {"fc_norm": True},
        {"logit_scale": 2.0},
        {"attention_bias": True},  # without its tensors
        {"mlp_bias": True},
        {LAYER_IDS: [2, 4, 8]},
        {LAYER_IDS: [4, 2, 5]},
        {LAYER_IDS: "2,4,5"},
        {"eagle_config": {LAYER_IDS: [1, 2, 6]}},
        {"eagle_config": {"use_mtp_layernorm": True}},
        {"eagle_config": {"use_aux_hidden_state": False}},
    ],
    ids=str,
)
def test_another_kind_of_eagle3_is_refused_by_name(tmp_path, deep, config):
    heads = RandomHeads(tmp_path, "eagle3", deep)
    edit_json(tmp_path / "config.json", **config)
    with pytest.raises(ConfigError, match=next(iter(config.get("eagle_config", config)))):
        heads.open(deep)


@pytest.mark.parametrize("ids", [[2, 4, 5], [1, 3, 4]])
def test_the_usual_layers_are_known_in_either_count(tmp_path, deep, ids):
    nested = {LAYER_IDS: ids, "use_aux_hidden_state": True, "use_mtp_layernorm": False}
    heads = RandomHeads(tmp_path, "eagle3", deep, eagle_config=nested, norm_before_residual=False)
    assert sorted(op.layer for op in heads.open(deep).network(VOCAB).graph.find(TargetState)) == [2, 4, 5]


def test_stated_layers_reach_the_engine_even_in_a_shallow_target(tmp_path, tiny):
    heads = RandomHeads(tmp_path, "eagle3", tiny, **{LAYER_IDS: [0, 1]})
    plan = make_plan(parse_config({"model": str(tiny), "speculative_config": heads.entry()}))
    assert plan.target.options.aux_layers == (0, 1)


@pytest.mark.parametrize("method", METHODS)
def test_a_heads_tensor_with_no_use_is_refused_by_name(tmp_path, deep, method):
    heads = RandomHeads(tmp_path, method, deep)
    name = {"medusa": "3.1.linear.weight", "eagle": "norm.weight", "eagle3": "fc_norm.0.weight"}[method]
    heads.tensors[name] = torch.ones(72)
    heads.save()
    with pytest.raises(ConfigError, match=f"holds the tensor {name},"):
        heads.open(deep)


def test_an_eagles_own_output_layer_and_order_of_tokens_are_used(tmp_path, deep):
    heads = RandomHeads(tmp_path, "eagle", deep)
    backwards = torch.arange(VOCAB).flip(0)
    heads.tensors |= {OUTPUT: torch.ones(VOCAB, 72), "d2t": backwards - torch.arange(VOCAB)}
    heads.save()
    stored = heads.open(deep)
    assert (stored.network(VOCAB).weights()[OUTPUT].read() == 1).all()
    assert stored.vocabulary(VOCAB).tolist() == backwards.tolist()


@pytest.mark.real
def test_a_chat_ends_at_an_eos_that_only_the_tokenizer_names(small):
    for file in ("config.json", "generation_config.json"):
        edit_json(small / file, eos_token_id=0)
    assert Checkpoint.open(str(small)).eos_ids() == (0, 2)
    with LLM(small) as llm:
        (answer,) = llm.generate("Name one fruit.", SamplingParams(max_tokens=60), chat=True)[0].outputs
    assert (answer.finish_reason, answer.token_ids.index(2)) == ("stop", len(answer.token_ids) - 1)


def test_a_turn_may_end_at_a_token_that_is_not_marked_special(model):
    added = {"id": 7, "content": "<|end|>", "special": False, "normalized": False}
    added |= dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
    words = {f"t{n}": n for n in range(VOCAB) if n != 7} | {"<|end|>": 7}
    vocabulary = {"type": "WordLevel", "vocab": words, "unk_token": "t0"}
    edit_json(model / "tokenizer.json", added_tokens=[added], model=vocabulary)
    template = "{% for message in messages %}{{ message.content }}<|end|>{% endfor %}"
    assert Checkpoint.open(str(model)).eos_ids(template) == (7,)


def test_every_source_of_eos_counts(model):
    def special(index):
        return {str(index): {"content": f"t{index}", "special": True}}

    def template(end):
        return "{% for message in messages %}t1 {{ message.content }} " + end + " {% endfor %}"

    checkpoint = Checkpoint.open(str(model))
    assert checkpoint.eos_ids() == ()
    edit_json(model / "generation_config.json", eos_token_id=[3, 4, VOCAB])  # the last cannot be generated
    edit_json(model / "config.json", eos_token_id=5)
    added = special(1) | special(18) | special(19)
    edit_json(model / "tokenizer_config.json", eos_token="t6", added_tokens_decoder=added)
    (model / "special_tokens_map.json").write_bytes(b'{"eos_token": {"content": "t7"}}')
    (model / "chat_template.jinja").write_text(template("t18"), encoding="utf-8")
    assert checkpoint.eos_ids() == (3, 4, 5, 6, 7, 18)
    assert checkpoint.eos_ids(template("t19")) == (3, 4, 5, 6, 7, 19)
    assert checkpoint.eos_ids(template("t20")) == (3, 4, 5, 6, 7)  # an ordinary word ends nothing
    left_open = template("{% if not loop.last %}t19{% endif %}").replace("t1 ", "")
    assert checkpoint.eos_ids(left_open) == (3, 4, 5, 6, 7, 19)
    edit_json(model / "config.json", eos_token_id=2)  # transformers' default, and here an ordinary word
    assert checkpoint.eos_ids() == (3, 4, 6, 7, 18)
    edit_json(model / "config.json", eos_token_id="t5")
    with pytest.raises(ConfigError, match=r"config\.json: eos_token_id"):
        checkpoint.eos_ids()


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.95}, {"temperature": 0.6, "top_p": 0.95}),
        ({"do_sample": True, "top_k": -1, "min_p": None}, {"temperature": 1.0, "top_k": 0}),
        ({"do_sample": False, "temperature": 0.6, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"temperature": 0.6, "top_k": 20, "typical_p": 0.5}, {"top_k": 20}),
        ({"num_beams": 1, "suppress_tokens": [], "max_new_tokens": 2048, "length_penalty": 2.0}, {}),
    ],
)
def test_sampling_defaults_read_as_in_transformers(model, stated, expected):
    checkpoint = Checkpoint.open(str(model))
    edit_json(model / "generation_config.json", **stated)
    assert checkpoint.sampling_defaults() == expected
    (model / "generation_config.json").unlink()
    edit_json(model / "config.json", **stated)
    assert checkpoint.sampling_defaults() == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("top_p", 1.5),
        ("temperature", -1),
        ("top_k", "many"),
        ("do_sample", "no"),
        ("suppress_tokens", [3]),
        ("no_repeat_ngram_size", 3),
        ("typical_p", 0.9),
        ("num_beams", 4),
    ],
)
def test_a_default_that_cannot_be_kept_stops_the_start(model, key, value):
    edit_json(model / "generation_config.json", **{"do_sample": True, key: value})
    with pytest.raises(ConfigError, match=re.escape(f"generation_config.json: {key}")):
        make_plan(parse_config({"model": str(model)}))
