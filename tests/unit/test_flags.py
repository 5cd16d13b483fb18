"""Command lines, as people paste them, up to the configuration that they make."""

import shlex

import pytest

from gguf_files import FOLDER
from specserve import ConfigError
from specserve.cli import settings, vllm
from specserve.cli.flags import make_parser
from specserve.core.config import Config, parse_config
from support import ROOT, specserve_in_process


def parse(line):
    return make_parser().parse_args(shlex.split(line))


def config_of(line):
    vllm.translate(options := parse(f"serve {line}"))
    return settings.read(options).config


def test_every_scalar_key_has_a_flag():
    without = Config.model_fields.keys() - vars(parse("serve")).keys()
    assert without == {"version", "workloads", "health"}


@pytest.mark.parametrize(
    ("line", "keys"),
    [
        ("m", {}),
        ("--model m", {}),
        ("m --no-enable-thinking --default-chat-template-kwargs {}", {"enable_thinking": False}),
        ("m --limit-mm-per-prompt.image 0", {}),
        ("--max-queue 3 m --host=0.0.0.0", {"max_queue": 3, "host": "0.0.0.0"}),
        ("--allow-model-control m", {"allow_model_control": True}),
        ("--speculation off m", {"speculation": False}),
        ("m --no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("m --enable_thinking=False --num_threads 2", {"enable_thinking": False, "num_threads": 2}),
        ("m --dtype half --max-model-len 32K", {"dtype": "float16", "max_model_len": 32768}),
        ("m --max-model-len -1 --max-num-batched-tokens 1.5k", {"max_num_batched_tokens": 1500}),
        ("m --kv-cache-memory-bytes 2G", {"kv_cache_memory_bytes": 2**31}),
        (
            "m -tp 2 --runtime tensorrt_llm --enable-prefix-caching",
            {"tensor_parallel_size": 2, "runtime": "tensorrt_llm"},
        ),
        ("m --device cuda --enforce-eager", {"device": "cuda", "enforce_eager": True}),
        ("m --served-model-name a --revision v1", {"served_model_name": "a", "revision": "v1"}),
        ("m --port 9000", {"openai_port": 9000}),
        ("m --port 8000", {"openai_port": 8000, "http_port": 8010}),
        ("m --port 8001", {"openai_port": 8001, "grpc_port": 8011}),
        ("m --port 8000 --http-port 7", {"openai_port": 8000, "http_port": 7}),
        (
            """m --port 9 --allowed-origins '["https://a.example"]' --allowed-origins '*'""",
            {"openai_port": 9, "allowed_origins": ["https://a.example", "*"]},
        ),
        ("m --chat-template '--{{ messages }}_ '", {"chat_template": "--{{ messages }}_ "}),
        ("""m --default-chat-template-kwargs '{"enable_thinking": false}'""", {"enable_thinking": False}),
        ("""m --override-generation-config '{"temperature": 0}'""", {"default_temperature": 0}),
        (
            """m -sc '{"model": "d"}' --speculative-config.num_speculative_tokens 3""",
            {"speculative_config": {"model": "d", "num_speculative_tokens": 3}},
        ),
        (
            "m --speculative-model [ngram] --ngram-prompt-lookup-max 3",
            {"speculative_config": {"method": "ngram", "prompt_lookup_max": 3}},
        ),
        ("m -pp 1 --generation-config auto -q awq_marlin", {}),
    ],
)
def test_a_line_means_these_keys(line, keys):
    assert config_of(line).model_dump() == parse_config({"model": "m", **keys}).model_dump()


def test_flags_without_an_effect_are_noted_and_leave_the_file_in_force(tmp_path):
    (tmp_path / "c.yaml").write_text("max_queue: 3", encoding="utf-8")
    idle = "--trust-remote-code m --tool-call-parser hermes -O3 --gpu-memory-utilization 0.8 --enforce-eager"
    options = parse(f"serve {idle} --config {tmp_path}/c.yaml")
    config, source, idle_keys = settings.read(options)
    assert options.idle_flags == ["--trust-remote-code", "--tool-call-parser", "-O"]
    assert idle_keys == ["--gpu-memory-utilization", "--enforce-eager"]
    assert (source.flags, config.max_queue) == ({"model": "m"}, 3)


def test_a_chat_template_from_a_file(tmp_path):
    (tmp_path / "t.jinja").write_text("é {{ messages }}\n", encoding="utf-8")
    assert config_of(f"--chat-template {tmp_path}/t.jinja").chat_template == "é {{ messages }}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve a --model b", "not allowed with argument MODEL"),
        ("serve --model a --no-such-flag b", "--no-such-flag is not supported"),
        ("serve --max-model-length 9", "did you mean '--max-model-len'?"),
        ("serve m --max-num-seqs many", "max_num_seqs: should be a valid integer"),
        ("serve m --kv-cache-dtype fp8", "kv_cache_dtype: should be 'auto'"),
        ("serve m --port 8000 --http-port 8000", "http_port and openai_port must differ"),
        ("serve m --served-model-name a b", "under one name, not 2"),
        ("serve m --chat-template missing.jinja", "cannot read missing.jinja"),
        ("serve m --enable-lora", "--enable-lora is not supported: adapters"),
        ("serve m --seed 0", "--seed is not supported: send a seed"),
        ("serve m --generation-config vllm", "--generation-config: 'vllm' is not supported"),
        ("""serve m --override-generation-config '{"top_k": 2}'""", "top_k is not supported here"),
        ("serve m --default-chat-template-kwargs 1", "should be a JSON object"),
        ("serve m -sc [] --spec-tokens 3", "needs one drafter"),
        (
            "serve m --runtime tensorrt_llm --no-enable-prefix-caching",
            "enable_prefix_caching: does not apply",
        ),
        ("train eagle --out o", "one of the arguments MODEL --model is required"),
    ],
)
def test_a_bad_line_is_refused_in_one_line(line, message):
    result = specserve_in_process(*shlex.split(line))
    assert (result.returncode > 0, result.stdout, result.stderr.count("\n")) == (True, "", 1)
    assert message in result.stderr


def test_other_commands_take_a_model_in_either_form():
    for line in "train eagle m --out o", "train medusa --out o --model m", "train quality m", "build m":
        assert parse(line).model == "m"


def test_a_stated_format_must_be_the_checkpoints(tiny):
    models = {"gguf": FOLDER / "qwen2-Q5_K_M.gguf", "awq": ROOT / "tests/quantized_fixtures/awq", "": tiny}
    for stated in "gguf", "awq", "fp8":
        for stored, model in models.items():
            if stated == stored:
                vllm.check_format(stated, str(model), None)
            else:
                with pytest.raises(ConfigError, match=f"is not stored as {stated}"):
                    vllm.check_format(stated, str(model), None)
