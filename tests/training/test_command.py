"""`specserve train`, from the command line to the engine, on a tiny model."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from specserve import LLM, SamplingParams
from specserve.cli import serve
from specserve.cli.main import main
from specserve.core.errors import ConfigError
from specserve.core.methods import parse_drafter
from specserve.models.checkpoint import Checkpoint
from specserve.models.network import open_network
from specserve.training.data import _read
from specserve.training.files import exclusive
from specserve_build.heads import read_head
from support import VOCAB, free_ports, port_flags, reference_logits, save_tiny, wait_for, words

pytestmark = pytest.mark.slow

METHODS = ("medusa", "eagle", "eagle3")
MAX_TOKENS, DRAFTED = 24, 40


@pytest.fixture(autouse=True, scope="module")
def _one_thread():
    """Tiny products gain nothing from more. The command also sets a handler, which pytest should not keep."""
    threads, handler = torch.get_num_threads(), signal.getsignal(signal.SIGTERM)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="module")
def home(tmp_path_factory, deep):
    """Prompts, and a model whose weak layers leave its answers regular enough to learn in seconds."""
    home = tmp_path_factory.mktemp("training")
    model = shutil.copytree(deep, home / "model")
    weights = load_file(deep / "model.safetensors")
    weak = {
        name: 0.005 * weights[name]
        for name in weights
        if name.endswith(("o_proj.weight", "down_proj.weight"))
    }
    weak["lm_head.weight"] = 3 * weights["lm_head.weight"]  # and sure of them
    save_file(weights | weak, model / "model.safetensors", {"format": "pt"})
    rng = np.random.default_rng(0)
    prompts = [words(rng.integers(VOCAB, size=rng.integers(1, 9))) for _ in range(200)]
    (home / "prompts.txt").write_text("\r\n\r\n".join(prompts), encoding="utf-8-sig")
    return home


def arguments(home, method, out, *flags, steps=40):
    inputs = [
        "--model",
        home / "model",
        "--raw",
        "--prompts",
        home / "prompts.txt",
        "--max-tokens",
        MAX_TOKENS,
    ]
    sizes = ["--steps", steps, "--num-prompts", 150, "--batch-tokens", 256, "--draft-vocab-size", DRAFTED]
    sizes += ["--learning-rate", 0.05]
    return list(map(str, ["train", method, *inputs, *sizes, "--data", home / "data", "--out", out, *flags]))


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def trained(home):
    for method in METHODS:
        assert main(arguments(home, method, home / method)) == 0
    return home


@pytest.fixture(scope="module")
def tuned(home):
    assert main(arguments(home, "medusa", home / "tuned", "--joint", steps=12)) == 0
    return home / "tuned"


@pytest.mark.parametrize("method", METHODS)
def test_heads_learn(trained, method):
    report = read(trained / method / "report.json")
    first, last = report["training"]["curve"][0], report["held_out"]
    assert last["tokens_per_pass"]["chain"] > first["chain"] + 0.4
    assert last["acceptance_by_position"][0] > 0.35
    assert {path.name for path in (trained / method).iterdir()} == {
        "config.json",
        "model.safetensors",
        "report.json",
        "run.json",
    }


def test_the_engine_accepts_what_training_reported(trained):
    held_out = _read(trained / "data/0.safetensors")
    assert not {each.prompt.tobytes() for each in held_out} & {
        each.prompt.tobytes() for each in _read(trained / "data/1.safetensors")
    }
    chain = [[0] * length for length in range(1, 5)]
    drafters = [
        {
            "method": method,
            "model": str(trained / method),
            "quantization": "none",
            "disable_by_batch_size": 32,
            f"{method.rstrip('3')}_choices": chain,
        }
        for method in METHODS
    ]
    with LLM(trained / "model", drafters, backend="torch", num_threads=1) as llm:
        for method in METHODS:
            options = SamplingParams(max_tokens=MAX_TOKENS, speculation=method, num_draft_tokens=4)
            results = llm.generate([words(each.prompt) for each in held_out], options, use_tqdm=False)
            assert [each.outputs[0].token_ids for each in results] == [
                each.answer.tolist() for each in held_out
            ]
            reported = read(trained / method / "report.json")["held_out"]
            served = reported["answer_tokens"] / sum(each.num_target_passes for each in results)
            assert served == pytest.approx(reported["tokens_per_pass"]["chain"], rel=0.03)


def test_an_eagle_3_head_starts_from_an_eagle_head(trained):
    out = trained / "converted"
    flags = ["--from-eagle", trained / "eagle", "--learning-rate", 1e-6]
    assert main(arguments(trained, "eagle3", out, *flags, steps=1)) == 0
    ours = read(out / "report.json")["held_out"]
    # With 12 features a head cannot single out its own position, so much is lost. The 135M's has a floor.
    noise = read(trained / "eagle3/report.json")["training"]["curve"][0]
    assert ours["tokens_per_pass"]["chain"] > noise["chain"] + 0.15
    held_out = _read(trained / "data/0.safetensors")
    with LLM(trained / "model", {"method": "eagle3", "model": str(out), "disable_by_batch_size": 32}) as llm:
        options = SamplingParams(max_tokens=MAX_TOKENS, num_draft_tokens=4)
        results = llm.generate([words(each.prompt) for each in held_out], options)
    served = ours["answer_tokens"] / sum(each.num_target_passes for each in results)
    assert served == pytest.approx(ours["tokens_per_pass"]["chain"], rel=0.05)


def test_heads_of_a_jointly_tuned_model_are_not_the_originals(tuned, home):
    with pytest.raises(ConfigError, match="has other weights"):
        LLM(home / "model", {"method": "medusa", "model": str(tuned / "medusa")})


def test_build_fills_out_what_is_not_stored(trained):
    target = Checkpoint.open(str(trained / "model"))
    theirs = {name: tensor.numpy() for name, tensor in load_file(trained / "model/model.safetensors").items()}
    medusa, eagle = (
        read_head(
            parse_drafter({"method": method, "model": str(trained / method)}), open_network(target)
        ).tensors
        for method in ("medusa", "eagle")
    )
    assert (eagle["embed_tokens.weight"]() == theirs["model.embed_tokens.weight"]).all()
    assert "d2t" not in {*medusa, *eagle}
    drafted = np.arange(DRAFTED) + load_file(trained / "medusa/model.safetensors")["d2t"].numpy()
    output = medusa["3.1.weight"]()
    assert output.shape == (VOCAB, 72)
    assert (output[drafted] == theirs["lm_head.weight"][drafted]).all()
    assert set((np.random.default_rng(0).normal(size=(500, 72)) @ output.T).argmax(axis=1)) <= set(drafted)


def test_a_killed_run_resumes_to_the_same_heads(trained, tmp_path, capsys):
    command = arguments(trained, "eagle", tmp_path)
    with subprocess.Popen(
        [sys.executable, "-m", "specserve", *command], env=os.environ | {"OMP_NUM_THREADS": "1"}
    ) as run:
        wait_for(lambda: (tmp_path / "checkpoint.pt").exists() or run.poll() is not None, seconds=120)
        run.kill()
    assert main([*command, "--depth", "3"]) == 1
    assert "was begun with --depth 4, not 3" in capsys.readouterr().err
    assert main(command) == 0
    printed = capsys.readouterr()
    assert "resumed after step" in printed.err
    assert "acceptance by position" in printed.out
    assert (tmp_path / "model.safetensors").read_bytes() == (trained / "eagle/model.safetensors").read_bytes()


@pytest.mark.parametrize("method", ["medusa", "eagle", "eagle3"])
def test_a_finished_run_goes_on_from_its_heads(trained, tmp_path, capsys, method):
    shutil.copytree(trained / method, out := tmp_path / "out")
    if method == "eagle":  # A release did not keep this file.
        (out / "run.json").unlink()
    before, heads = read(out / "report.json")["training"], load_file(out / "model.safetensors")
    assert main(arguments(trained, method, out, "--steps", before["steps"] + 1, "--learning-rate", 1e-6)) == 0
    assert f"resumed after step {before['steps']}" in capsys.readouterr().err
    after = read(out / "report.json")["training"]
    assert (after["steps"], after["curve"]) == (before["steps"] + 1, before["curve"])
    torch.testing.assert_close(load_file(out / "model.safetensors"), heads, rtol=0.01, atol=1e-4)


def test_a_tuned_model_goes_on_from_its_checkpoint(home, tuned, tmp_path):
    shutil.copytree(tuned, out := tmp_path / "out")
    assert main(arguments(home, "medusa", out, "--joint", steps=14)) == 0
    before, after = (read(each / "report.json")["training"] for each in (tuned, out))
    assert (after["steps"], after["curve"][:3]) == (14, before["curve"][:3])
    assert read(out / "quality.json")["kl_divergence"] > 0


def test_a_longer_run_replays_more_of_a_chat_log(home, tmp_path):
    template, log = tmp_path / "chat.jinja", tmp_path / "log.jsonl"
    template.write_text("{% for m in messages %}{{ m.content }} t1 {% endfor %}", encoding="utf-8")
    records = [{"system": "t7", "prompt": f"t{n}", "temperature": 0} for n in range(10, 20)]
    log.write_text(json.dumps(records), encoding="utf-8")
    flags = ["--chat-template", template, "--prompts", log, "--max-tokens", 8, "--out", tmp_path / "out"]
    for steps, count in (2, 3), (4, 9):
        command = ["train", "medusa", home / "model", *flags, "--steps", steps, "--num-prompts", count]
        assert main(list(map(str, command))) == 0
        assert read(tmp_path / "out/report.json")["data"]["answers"] == count
    examples = _read(tmp_path / "out/data/2.safetensors")
    assert all(each.prompt.tolist()[:2] == [7, 1] for each in examples)
    with LLM(home / "model", {"method": "off"}) as llm:
        greedy = llm.generate([each.prompt.tolist() for each in examples], SamplingParams(max_tokens=8))
    assert [each.outputs[0].token_ids for each in greedy] == [each.answer.tolist() for each in examples]


def test_a_model_writes_its_own_prompts_within_a_time_budget(home, tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("t1 {{ messages[0].content }} t2 t3", encoding="utf-8")
    flags = ["--model", home / "model", "--chat-template", template, "--max-model-len", 64, "--max-tokens", 8]
    assert (
        main(list(map(str, ["train", "medusa", *flags, "--minutes", 0.01, "--out", tmp_path / "out"]))) == 0
    )
    prompts = [each.prompt.tolist() for each in _read(tmp_path / "out/data/1.safetensors")]
    assert all(prompt[-2:] == [2, 3] for prompt in prompts)
    assert len({token for prompt in prompts for token in prompt}) > 20  # the openers' words are all t0
    assert read(tmp_path / "out/report.json")["data"]["prompts"] == "model-written"


def test_joint_training_reports_how_the_model_changed(home, tuned):
    quality, divergences, agreements, losses = read(tuned / "quality.json"), [], [], []
    held_out = _read(home / "data/0.safetensors")
    for ids, length in held_out:
        theirs, ours = (
            torch.tensor(reference_logits(model, ids[:-1].tolist())[length - 1 :]).log_softmax(1)
            for model in (home / "model", tuned)
        )
        divergences += (theirs.exp() * (theirs - ours)).sum(1).tolist()
        agreements += (theirs.argmax(1) == ours.argmax(1)).tolist()
        losses += (-ours[range(len(ours)), ids[length:].tolist()]).tolist()
    assert 1e-4 < quality["kl_divergence"] == pytest.approx(np.mean(divergences), rel=0.01)
    assert quality["top_1_agreement"] == pytest.approx(np.mean(agreements))
    assert quality["perplexity"]["tuned"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-3)
    assert 0 < len(quality["changed_answers"]) <= quality["prompts"] == len(held_out)
    with LLM(
        tuned, {"method": "medusa", "model": str(tuned / "medusa")}, backend="torch", num_threads=1
    ) as llm:
        changed = quality["changed_answers"][0]
        (result,) = llm.generate(changed["prompt"], SamplingParams(max_tokens=MAX_TOKENS))
    assert result.outputs[0].token_ids == [int(word[1:]) for word in changed["tuned"].split()]


@pytest.fixture(scope="module")
def published(home):
    """The original's backbone, with a head beside it as in the authors' Medusa-2 checkpoints."""
    folder = shutil.copytree(home / "model", home / "published")
    weights = load_file(home / "model/model.safetensors") | {"medusa_head.0.0.linear.bias": torch.zeros(72)}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_the_quality_report_alone(home, tuned, published, tmp_path, capsys):
    (tmp_path / "few.txt").write_text("t1 t2\nt3\n", encoding="utf-8")
    command = [
        "train",
        "quality",
        "--raw",
        "--max-tokens",
        "8",
        "--prompts",
        str(tmp_path / "few.txt"),
        "--model",
    ]
    assert main([*command, str(tuned), "--json", str(tmp_path / "q.json")]) == 0
    assert read(tmp_path / "q.json")["kl_divergence"] > 0
    assert main([*command, str(published)]) == 1
    assert "give --original" in capsys.readouterr().err
    assert main([*command, str(published), "--original", str(home / "model")]) == 0
    assert "answers changed  0 of 2" in capsys.readouterr().out


def test_serve_says_when_a_model_is_not_the_original(home, tuned, published, monkeypatch, capsys):
    def stop(*_):
        raise ConfigError("stopped before Triton")

    monkeypatch.setattr(serve, "launch", stop)
    monkeypatch.setattr(serve.signal, "signal", lambda *_: None)

    def said(model):
        main(["serve", "--model", str(model), *port_flags(free_ports())])
        return capsys.readouterr().err

    assert f"is not the original {home / 'model'}" in said(tuned)
    assert "holds Medusa heads beside its backbone" in said(published)
    assert "original" not in said(home / "model")


def test_refusals_name_the_cause_and_claim_nothing(trained, tiny, tmp_path, capsys):
    (tmp_path / "one.txt").write_text("t1\nt1\n", encoding="utf-8")
    (tmp_path / "long.txt").write_text("t1\n" + "t2 " * 600, encoding="utf-8")
    out, other = tmp_path / "out", save_tiny(tmp_path / "other", noise=0.1, num_hidden_layers=7)
    cases = {
        "holds a finished run": ["--out", trained / "eagle3"],
        "already holds config.json": ["--out", other],
        "already holds": ["--data", other],
        "File exists": ["--out", tmp_path / "one.txt"],
        "must be different folders": ["--data", out],
        "was begun with --max-tokens 24, not 9": ["--max-tokens", 9],
        "was begun with --model of fingerprint": ["--model", other],
        "needs two different prompts": ["--prompts", tmp_path / "one.txt"],
        "prompt 2 has 600 tokens": ["--prompts", tmp_path / "long.txt"],
        "with 7 or more": ["--model", tiny],
        "CUDA devices": ["--device", "cuda:63"],
    }
    for message, flags in cases.items():
        assert main(arguments(trained, "eagle3", out, *flags)) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    with exclusive(out, on_wait=pytest.fail):
        assert main(arguments(trained, "eagle3", out)) == 1
    assert "another run is writing" in capsys.readouterr().err
    assert main(["train", "eagle", "--model", str(tiny), "--out", str(out)]) == 1
    assert "give --chat-template or --raw" in capsys.readouterr().err
    assert not list(out.glob("[!.]*"))


@pytest.mark.parametrize("flags", [["--joint"], ["--minutes", "nan"], ["--minutes", "1"], ["--depth", "0"]])
def test_bad_flags(home, flags, capsys):
    with pytest.raises(SystemExit):
        main(arguments(home, "eagle", home / "never", *flags))
    assert flags[0] in capsys.readouterr().err
