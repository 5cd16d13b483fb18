"""`specserve build`, with fake executables that take only the recorded flags."""

import fcntl
import json
import shlex
import signal
import subprocess
import sys

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from specserve import ConfigError, SpecserveError
from specserve.cli.main import main
from specserve.core.files import load_config
from specserve.triton.deployment import prepare
from specserve.trtllm.manifest import read_manifest
from specserve_build import build, machine
from specserve_build.heads import read_head
from specserve_build.sources import Source
from standin.machine import medusa_tensors, save_eagle, save_medusa
from support import NGRAM, VOCAB, drafted_by, network_of, reference_logits, save_tiny, wait_for

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def built(machine, **settings):
    config = load_config(machine.configure(**settings), {})
    build(config)
    return config


def engine_config(machine, name):
    return json.loads((machine.engines / name / "config.json").read_bytes())


def tools(machine):
    return [call["tool"] for call in machine.calls()]


@pytest.fixture
def drafters(tmp_path, tiny_draft):
    return [
        NGRAM,
        drafted_by(tiny_draft),
        save_medusa(tmp_path / "m", 72, VOCAB),
        save_eagle(tmp_path / "e", 72, VOCAB),
    ]


@pytest.mark.slow
def test_a_dry_run_prints_the_commands_that_a_build_runs(machine, tiny, drafters):
    machine.configure(model=tiny, speculative_config=drafters, quantization="int8")
    printed = machine.run("build", "--dry-run", STANDIN_GPUS="", PYTHONPATH="")
    assert (printed.returncode, machine.calls(), machine.engines.exists()) == (0, [], False)
    assert machine.run("build").returncode == 0
    commands = [
        shlex.split(line) for line in printed.stdout.splitlines() if line and not line.startswith("#")
    ]
    calls = machine.calls()
    assert [call["tool"] for call in calls[::2]] == ["llama", "llama", "medusa", "eagle"]
    assert [command[2 if command[0] == "python3" else 1 :] for command in commands] == [
        call["arguments"] for call in calls
    ]
    assert ["--use_weight_only" in call["arguments"] for call in calls[::2]] == [True, False, True, True]


def test_a_dry_run_writes_the_repository_that_a_build_writes(in_machine, monkeypatch, tiny, drafters):
    def read(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    path, folder = (
        in_machine.configure(model=tiny, speculative_config=drafters),
        in_machine.folder / "example",
    )
    arguments = ["build", f"--config={path}", f"--repository={folder}", "--gpu-gib", "24", "24"]
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    assert (main(arguments), folder.exists()) == (1, False)
    assert (main([*arguments, "--dry-run"]), in_machine.calls(), in_machine.engines.exists()) == (
        0,
        [],
        False,
    )
    assert main([*arguments, "--dry-run"]) == 1  # It writes over nothing.
    monkeypatch.setenv("STANDIN_GPUS", "24 24")
    build(load_config(path, {}))
    assert read(folder) == read(in_machine.engines / "model_repo") != {}


def test_settings_reach_the_engines(in_machine, monkeypatch, tiny, drafters):
    monkeypatch.setenv("STANDIN_GPUS", "24 24 24")
    drafters[0] = NGRAM | {"num_speculative_tokens": 5}
    drafters[1] |= {"num_speculative_tokens": 7, "draft_tensor_parallel_size": 1}
    drafters[2] |= {"num_speculative_tokens": 5}
    model = save_tiny(in_machine.folder / "even", intermediate_size=100)
    settings = {"tensor_parallel_size": 2, "max_model_len": 200, "max_num_seqs": 12}
    manifest = read_manifest(built(in_machine, model=model, speculative_config=drafters, **settings))
    assert {name: len(engine.gpus) for name, engine in manifest.engines.items()} == {
        "target": 2,
        "draft_model": 1,
        "medusa": 2,
        "eagle": 2,
    }
    target = engine_config(in_machine, "target")["build_config"]
    assert (target["speculative_decoding_mode"], target["max_draft_len"]) == ("draft_tokens_external", 7)
    assert (target["max_seq_len"], target["max_batch_size"], target["gemm_plugin"]) == (200, 12, "float16")
    assert [
        engine_config(in_machine, name)["pretrained_config"]["depth"] for name in ("medusa", "eagle")
    ] == [5, 4]


def test_configured_trees_reach_the_engines(in_machine, tiny, drafters):
    entries = [drafters[2] | {"medusa_choices": [[1, 0], [0], [1]]}, drafters[3] | {"max_tree_nodes": 9}]
    config = built(in_machine, model=tiny, speculative_config=entries)
    converted = [engine_config(in_machine, name)["pretrained_config"] for name in ("medusa", "eagle")]
    assert [(each["depth"], each["max_draft_len"]) for each in converted] == [(2, 3), (4, 9)]
    written = in_machine.engines / "model_repo/tensorrt_llm_medusa/config.pbtxt"
    assert '"{0}, {1}, {1, 0}"' in written.read_text(encoding="utf-8")
    prepare(config)
    entries[0]["medusa_choices"] = [[0], [1], [0, 0]]
    with pytest.raises(ConfigError, match="built with medusa_choices"):
        prepare(load_config(in_machine.configure(model=tiny, speculative_config=entries), {}))


def test_only_what_changed_is_built_again(in_machine, monkeypatch, tmp_path, tiny):
    draft = save_tiny(tmp_path / "draft")
    settings = {"model": tiny, "speculative_config": [drafted_by(draft)]}
    built(in_machine, **settings)
    assert len(tools(in_machine)) == 4
    built(in_machine, **settings, gpu_memory_utilization=0.5, default_temperature=1)
    assert tools(in_machine) == []

    save_tiny(draft, noise=1)
    built(in_machine, **settings)
    assert ["draft_model" in " ".join(call["arguments"]) for call in in_machine.calls()] == [True, True]
    (in_machine.engines / "target/rank0.engine").unlink()
    built(in_machine, **settings)
    assert len(tools(in_machine)) == 2
    monkeypatch.setattr(machine.metadata, "version", lambda name: "1.2.0")
    built(in_machine, **settings)
    assert len(tools(in_machine)) == 4


@pytest.mark.parametrize(
    ("fault", "message", "finished"),
    [
        ("medusa:fail", "medusa: convert exited with code 1", ["draft_model", "target"]),
        ("trtllm-build:fail", "target: compile exited with code 1", []),
        ("llama:nothing", "target: convert did not write config.json", []),
    ],
)
def test_a_failed_build_shows_its_log_and_resumes(
    in_machine, monkeypatch, capsys, tiny, drafters, fault, message, finished
):
    config = load_config(in_machine.configure(model=tiny, speculative_config=drafters), {})
    monkeypatch.setenv("STANDIN_FAULT", fault)
    with pytest.raises(SpecserveError, match=message):
        build(config)
    assert ("out of memory" in capsys.readouterr().err) == fault.endswith("fail")
    assert sorted(path.name for path in in_machine.engines.glob("[!.l]*")) == finished
    with pytest.raises(ConfigError, match="no finished engines"):
        prepare(config)

    monkeypatch.delenv("STANDIN_FAULT")
    in_machine.calls()
    build(config)
    assert len(tools(in_machine)) == 2 * (4 - len(finished))
    assert prepare(config).wrapper[0] == "mpirun"


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_rebuild_leaves_nothing_that_looks_finished(in_machine, tiny, how):
    built(in_machine, model=tiny)
    in_machine.calls()
    config = load_config(in_machine.configure(model=tiny, max_model_len=100), {})
    command = [sys.executable, "-m", "specserve", "build", "--config", in_machine.folder / "config.yaml"]
    environment = in_machine.environment | {"STANDIN_FAULT": "trtllm-build:hang"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        wait_for((in_machine.engines / "target.unfinished/engine/config.json").exists)
        compiler = psutil.Process(in_machine.calls()[-1]["pid"])
        process.send_signal(how)
    assert process.returncode != 0
    assert compiler.is_running() == (how == signal.SIGKILL)
    if how == signal.SIGKILL:
        compiler.kill()
    with pytest.raises(ConfigError, match="no finished engines"):
        prepare(config)
    build(config)
    assert engine_config(in_machine, "target")["build_config"]["max_seq_len"] == 100
    assert not list(in_machine.engines.glob("*.unfinished"))


def test_serve_notices_a_changed_file(in_machine, tiny):
    config = built(in_machine, model=tiny)
    assert prepare(config).wrapper == []  # one engine of one rank needs no MPI
    prepare(load_config(in_machine.configure(model=tiny, default_temperature=1), {}))
    with pytest.raises(
        ConfigError, match="built with max_num_seqs 32, but it is now 4; run `specserve build`"
    ):
        prepare(load_config(in_machine.configure(model=tiny, max_num_seqs=4), {}))


def test_a_build_keeps_out_of_other_builds_and_other_files(in_machine, tiny):
    built(in_machine, model=tiny)
    with (in_machine.engines / ".specserve-lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(ConfigError, match="another build"):
            built(in_machine, model=tiny)
    with pytest.raises(ConfigError, match="holds other files"):
        built(in_machine, model=tiny, engine_dir=in_machine.folder)


REFUSALS = {
    "another vocabulary": lambda f: drafted_by(
        save_tiny(f, vocabulary={f"u{n}": n for n in range(VOCAB)} | {"t0": 0})
    ),
    r"0.linear.weight is \(64, 64\), but .* \(72, 72\)": lambda f: save_medusa(f, 64, VOCAB),
    r"1.weight is \(60, 72\), but .* \(50, 72\)": lambda f: save_medusa(f, 72, 60),
    "3 Medusa heads, too few for a tree of depth 4": lambda f: save_medusa(f, 72, VOCAB, heads=3),
    "have 2 layers; set medusa_num_layers": lambda f: save_medusa(f, 72, VOCAB, layers=2),
    "holds 0 Medusa heads": lambda f: {"method": "medusa"},
    "not one of width 72": lambda f: save_eagle(f, 66, VOCAB),
    "lacks the tensor fc.bias": lambda f: save_eagle(f, 72, VOCAB, bias=True),
    "use method eagle3": lambda f: save_eagle(f, 72, VOCAB, draft_vocab_size=10),
    "draft_tensor_parallel_size: .* cannot be split 4 ways": lambda f: drafted_by(
        save_tiny(f), draft_tensor_parallel_size=4
    ),
    "split over 2 GPUs, but there are 1": lambda f: drafted_by(
        save_tiny(f, intermediate_size=8), draft_tensor_parallel_size=2
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_wrong_drafters_are_refused_before_anything_slow(in_machine, tmp_path, tiny, message):
    with pytest.raises(ConfigError, match=message):
        built(in_machine, model=tiny, speculative_config=REFUSALS[message](tmp_path / "drafter"))
    assert (in_machine.calls(), in_machine.engines.exists()) == ([], False)


@pytest.mark.parametrize(
    ("version", "variables", "message"),
    [
        ("1.3.0", {}, "TensorRT-LLM is 1.3.0"),
        ("1.2.1", {"STANDIN_GPUS": ""}, "finds no GPU"),
        ("1.2.1", {"CUDA_VISIBLE_DEVICES": "1"}, "finds no GPU"),
        ("1.2.1", {"STANDIN_GPUS": "4"}, "do not fit GPU 0.*its own copy of the target"),
        ("1.2.1", {"SPECSERVE_TRTLLM_EXAMPLES": "/nowhere"}, "convert_checkpoint.py is missing"),
    ],
)
def test_a_wrong_machine_is_refused_before_anything_slow(
    in_machine, monkeypatch, tiny, drafters, version, variables, message
):
    monkeypatch.setattr(machine.metadata, "version", lambda name: version)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConfigError, match=message):
        built(in_machine, model=tiny, speculative_config=drafters)
    assert in_machine.calls() == []


def test_llama_3_heads_keep_their_rope_factors(in_machine, tmp_path, drafters):
    model = save_tiny(tmp_path / "llama3", rope_parameters={**LLAMA3, "rope_theta": 5e5})
    built(in_machine, model=model, speculative_config=drafters)
    medusa, eagle = (engine_config(in_machine, name)["pretrained_config"] for name in ("medusa", "eagle"))
    for section in (medusa, eagle, eagle["eagle_net_config"]):
        assert section["rotary_scaling"] == {"type": "llama3", **LLAMA3}
    assert eagle["rotary_base"] == 5e5
    assert engine_config(in_machine, "eagle")["tensors"] == ["fc.weight"]  # no tables made without them


def staged(tmp_path, model, entry):
    config = load_config(None, {"runtime": "tensorrt_llm", "model": str(model), "speculative_config": entry})
    network = network_of(model)
    (tmp_path / "work").mkdir()
    Source(network, read_head(config.speculative_config[0], network)).stage(tmp_path / "work")
    return tmp_path / "work"


@pytest.mark.parametrize("save", [{}, {"max_shard_size": "40KB"}])
def test_a_tied_target_is_untied_and_a_missing_bias_is_zero(tmp_path, save):
    model = save_tiny(tmp_path / "tied", tie_word_embeddings=True, save=save)
    work = staged(tmp_path, model, save_eagle(tmp_path / "e", 72, VOCAB))
    untied = transformers.AutoModelForCausalLM.from_pretrained(work / "model")
    assert "lm_head.weight" in dict(untied.named_parameters())
    assert (reference_logits(work / "model", [1, 2]) == reference_logits(model, [1, 2])).all()
    heads = load_file(work / "heads/model.safetensors")
    assert torch.equal(heads["fc.bias"], torch.zeros(72, dtype=torch.float16))
    assert heads["fc.weight"].all()


def test_medusa_heads_inside_the_targets_checkpoint(tmp_path):
    model = save_tiny(tmp_path / "joint")
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    heads = {f"medusa_head.{name}": tensor for name, tensor in medusa_tensors(72, 0).items()}
    save_file(tensors | heads, model / "model.safetensors")
    written = load_file(
        staged(tmp_path, model, {"method": "medusa", "num_speculative_tokens": 5})
        / "heads/medusa_lm_head.safetensors"
    )
    assert len(written) == 15
    assert torch.equal(written["4.1.weight"], tensors["lm_head.weight"])  # heads that share the output layer
