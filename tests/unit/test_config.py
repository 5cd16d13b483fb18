import pytest

from specserve import LLM, ConfigError
from specserve.core.config import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL, parse_config
from specserve.core.files import load_config
from specserve.trtllm.manifest import build_settings
from support import ROOT

TENSORRT = "runtime: tensorrt_llm\nspeculative_config: "
MEDUSA = "speculative_config:\n  method: medusa\n  "
CLEAN = """\
model: café/model
max_model_len: 2048
speculative_config:
  - method: ngram
    max_temperature: 0.5
"""


def from_file(tmp_path, content, **overrides):
    path = tmp_path / "config.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_config(path, overrides)


def test_default_models():
    default = parse_config({})
    assert (default.model, list(default.drafters)) == (DEFAULT_MODEL, ["ngram", "suffix", "draft_model"])
    assert default.drafters["draft_model"].model == DEFAULT_DRAFT_MODEL
    assert list(parse_config({"model": "m"}).drafters) == ["ngram", "suffix"]
    assert list(parse_config({"model": "m", "runtime": "tensorrt_llm"}).drafters) == ["ngram"]
    assert list(parse_config({"speculative_config": {"model": "d"}}).drafters) == ["draft_model"]
    assert parse_config({"speculative_config": {"method": "off"}}).drafters == {}


def test_the_shipped_files_load():
    assert load_config(ROOT / "configs/default.yaml", {}).model_dump() == parse_config({}).model_dump()
    assert list(load_config(ROOT / "configs/tiny.yaml", {}).drafters) == ["ngram"]


@pytest.mark.parametrize(
    "entry",
    [
        {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1, "prompt_lookup_max": 4},
        {"method": "draft_model", "model": "d", "num_speculative_tokens": 5, "draft_tensor_parallel_size": 1},
        {"method": "draft_model", "model": "d", "num_speculative_tokens": -1, "disable_by_batch_size": 8},
        {"method": "eagle", "model": "e", "num_speculative_tokens": 6},
        {"method": "medusa", "num_speculative_tokens": 5},
    ],
)
def test_settings_from_vllm_guides(entry):
    (parsed,) = parse_config({"runtime": "tensorrt_llm", "speculative_config": entry}).speculative_config
    assert parsed.model_dump(exclude_unset=True) == entry


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("2048", '"2048"').replace("0.5", "'5e-1'"),
        "---\n" + CLEAN + "chat_template:\n",
        '{"model": "café/model", "max_model_len": 2048,\n'
        ' "speculative_config": {"method": "ngram", "max_temperature": 0.5}}',
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    assert from_file(tmp_path, content).model_dump() == from_file(tmp_path, CLEAN).model_dump()


@pytest.mark.parametrize(
    ("entry", "lengths"),
    [
        ({"model": "ngram"}, (1, 4)),
        ({"model": "[ngram]", "method": "ngram", "prompt_lookup_max": 3}, (1, 3)),
        ({"method": "ngram", "prompt_lookup_min": "6"}, (6, 6)),
        ({"method": "ngram", "prompt_lookup_min": 2}, (2, 4)),  # Stored files have always meant this.
    ],
)
def test_prompt_lookup_as_vllm_spells_it(entry, lengths):
    lookup = parse_config({"speculative_config": entry}).drafters["ngram"]
    assert (lookup.model, lookup.prompt_lookup_min, lookup.prompt_lookup_max) == (None, *lengths)


def test_a_revision_stays_with_its_model(tmp_path):
    text = "model: a\nrevision: 1234567\nspeculative_config: {model: d}"
    overrides = [{}, {"model": "a"}, {"model": "b"}, {"model": "b", "revision": "v2"}]
    configs = [from_file(tmp_path, text, **each) for each in overrides]
    assert [config.revision for config in configs] == ["1234567", "1234567", None, "v2"]
    assert configs[0].drafters["draft_model"].revision is None


def test_engines_are_bound_to_a_revision_and_older_manifests_to_none():
    def settings(draft=None, **keys):
        drafter = {"model": "d", "revision": draft}
        return build_settings(
            parse_config({"runtime": "tensorrt_llm", "speculative_config": drafter, **keys})
        )

    assert not any("revision" in key for key in settings())
    assert settings("v1", revision="v2") == settings() | {"revision": "v2", "draft_model revision": "v1"}


def test_an_unquoted_off_is_a_method_and_flags_win(tmp_path):
    config = from_file(tmp_path, "model: a\nspeculative_config: {method: off}\nhttp_port: 1", model="b")
    assert (config.model, config.drafters, config.http_port) == ("b", {}, 1)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("modle: a", ":1: modle: unknown key; did you mean 'model'?"),
        (
            CLEAN + "    prompt_lookup_mx: 3",
            ":6: speculative_config[0].prompt_lookup_mx: unknown key; did you",
        ),
        (
            "speculative_config:\n  metod: ngram",
            ":2: speculative_config[0].metod: unknown key; did you mean 'method'",
        ),
        (CLEAN + "    model: d", ":4: speculative_config[0]: model does not apply to method ngram"),
        (
            CLEAN + "    num_speculative_tokens: 0",
            ":6: speculative_config[0].num_speculative_tokens: should be -1",
        ),
        (CLEAN + "    prompt_lookup_min: 5\n    prompt_lookup_max: 4", "is above prompt_lookup_max"),
        (CLEAN + "    prompt_lookup_min: five", "prompt_lookup_min: should be a valid integer"),
        (CLEAN + "    revision: v1", "revision does not apply to method ngram"),
        (MEDUSA + "revision: v1", "revision is that of the drafter's own model"),
        ("revision: two words", ":1: revision: "),
        ("served_model_name: [a, b]", ":1: served_model_name: the model is served under one name"),
        ("allowed_origins: [https://a.example]", "so it needs openai_port"),
        ("openai_port: 9\nallowed_origins: [a.example]", ":2: allowed_origins: 'a.example' should be * or"),
        ("openai_port: 8000\nhttp_port: 8000", "http_port and openai_port must differ, and both are 8000"),
        (CLEAN + "  - method: ngram", "method ngram is listed twice"),
        (CLEAN + "  - method: off", "cannot be listed with others"),
        (CLEAN + "  - method: draft_model", ":6: speculative_config[1]: method draft_model needs a model"),
        (CLEAN + "  - method: lookahead", ":6: speculative_config[1].method: should be"),
        (CLEAN + "model: again", ":6: model is set twice"),
        (CLEAN.replace("0.5", "0,5"), ":5: speculative_config[0].max_temperature: should be a valid number"),
        (CLEAN.replace("  - ", "\t- "), ":4: not valid YAML"),
        (CLEAN.encode("cp1252"), ":1: not UTF-8"),
        ("tensor_parallel_size: 2", "tensor_parallel_size: the native runtime"),
        (TENSORRT + "{method: eagle3, model: e}", "cannot run it; use `runtime: native`"),
        (
            TENSORRT + "{method: eagle, model: e, quantization: none}",
            "quantization: applies to method eagle only",
        ),
        (
            TENSORRT + "{method: eagle, model: e, max_model_len: 9}",
            "max_model_len: applies to method eagle only",
        ),
        (TENSORRT + "{model: d, max_tree_nodes: 9}", "max_tree_nodes: applies to method draft_model only"),
        ("speculative_config: {method: eagle3}", "method eagle3 needs a model"),
        ("speculative_config: {method: ngram, max_tree_nodes: 9}", "does not apply to method ngram"),
        (MEDUSA + "eagle_choices: [[0]]", "eagle_choices does not apply to method medusa"),
        (
            MEDUSA + "medusa_choices: [[0], [1, 0]]",
            ":3: speculative_config[0].medusa_choices: [1, 0] lacks its",
        ),
        (MEDUSA + "medusa_choices: [[0], [0]]", "[0] is listed twice"),
        (MEDUSA + "medusa_choices: [[10]]", "[10] should be 1 to 10 ranks from 0 to 9"),
        (MEDUSA + "medusa_choices: [[]]", "[] should be 1 to 10 ranks"),
        (MEDUSA + "medusa_choices: []", "should list 1 to 64 nodes"),
        (MEDUSA + "medusa_choices: [0, 1]", "medusa_choices[0]: should be a"),
        (MEDUSA + "medusa_choices: [[0]]\n  num_speculative_tokens: 2", "depth of the choices, which is 1"),
        (MEDUSA + "medusa_choices: [[0]]\n  max_tree_nodes: 2", "max_tree_nodes does not apply to a tree"),
        (MEDUSA + "max_tree_nodes: 2\n  num_speculative_tokens: 3", "too few for a tree of depth 3"),
        ("speculative_config: {model: d, draft_tensor_parallel_size: 2}", "specserve build"),
        ("quantization: int4\ndevice: cuda", "quantization int4 needs the numba backend"),
        ("quantization: int8\nbackend: torch", "quantization int8 needs the numba backend"),
        ("activation_dtype: bfloat16\ndevice: cuda", "activation_dtype needs the numba backend"),
        ("activation_dtype: bfloat16\nquantization: int8", "activation_dtype: does not apply"),
        ("engine_dir: e", "engine_dir: does not apply to runtime native"),
        ("runtime: tensorrt_llm\nnum_threads: 2", "num_threads: does not apply to runtime tensorrt_llm"),
        ("runtime: tensorrt_llm\nspeculative_config: {method: medusa, num_speculative_tokens: 11}", "depth"),
        ("version: 2", ":1: version: this specserve reads version 1"),
        ("default_temperature: .nan", ":1: default_temperature:"),
        ("device: gpu", ":1: device: should be cpu, cuda"),
        ("http_port: 8001", "must differ"),
        ("- a", "should hold `key: value` lines"),
    ],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(ConfigError) as caught:
        from_file(tmp_path, content)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_llm_refuses_what_it_would_ignore(tiny):
    with pytest.raises(ConfigError, match="http_port: applies to `specserve serve`"):
        LLM(tiny, http_port=9000)
    with pytest.raises(ConfigError, match="swap_space: unknown key"):
        LLM(tiny, swap_space=4)
