"""The peer benchmark, with the one peer that is a dependency."""

import json
import runpy
import subprocess
import sys

import pytest

from support import ROOT, SMALL

ARGUMENTS = [str(ROOT / "benchmarks/story.txt"), "--ids=1", f"--model={SMALL}"]


def peers(*arguments):
    command = [sys.executable, ROOT / "scripts/peers", *ARGUMENTS, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.real
def test_contenders_answer_the_same_prompt_and_the_results_can_be_drawn(tmp_path):
    results, image = tmp_path / "peers.json", tmp_path / "peers.png"
    done = peers(
        r"--only=off|transformers \+ draft", "--transformers=float32", "--max-tokens=12", f"--json={results}"
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(results.read_bytes())
    assert {name: each["same_ids"] for name, each in found["overall"].items()} == {
        "off": 1,
        "auto": 1,
        "transformers + draft": 1,
    }
    assert found["overall"]["transformers + draft"]["tokens_per_pass"] is None
    assert found["server"]["precision"] == {}
    assert len({(run["input_tokens"], run["output_tokens"]) for run in found["runs"]}) == 1
    (bandwidth,), speed = found["memory"]["gb_per_s"], found["overall"]["off"]["decode_tokens_per_s"]
    assert found["memory"]["share_of_limit"] == pytest.approx(speed * 0.269 / bandwidth, rel=0.05)
    assert found["prefix"]["prompt_tokens"] > found["prefix"]["cached_tokens"] >= 1000
    subprocess.run([sys.executable, ROOT / "scripts/peers/plot.py", image, results], check=True)
    assert image.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--gguf=a.gguf"], "--gguf needs --llama-server"),
        (["--draft-gguf=a.gguf"], "--draft-gguf needs --gguf"),
        (["--llama-server=a", "--gguf", "a/F16.gguf", "b/F16.gguf"], "the same name"),
        (["--only=llama"], "matches none"),
        (["--transformers=float32"], "--transformers has no effect"),
        (["--users=8"], "8 users need as many prompts, not 1"),
        (["--repeat=0"], "--repeat"),
        (["--max-tokens=1530"], "of at most 1536"),
    ],
)
def test_what_cannot_be_measured_is_refused(monkeypatch, capsys, flags, cause):
    monkeypatch.setattr(sys, "argv", ["peers", *ARGUMENTS, *flags])
    monkeypatch.syspath_prepend(ROOT / "scripts/peers")
    with pytest.raises(SystemExit, match=r"[12]"):
        runpy.run_path(str(ROOT / "scripts/peers/__main__.py"), run_name="__main__")
    assert cause in capsys.readouterr().err.splitlines()[-1]
