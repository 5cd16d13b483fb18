"""What `bench` and `loadtest` ask for, and that no fault of printing costs them their results."""

import json
import os
import subprocess
import sys

import pytest

# The commands as they are, with a client and a locust that answer at once.
PROGRAM = """
import json, sys
from contextlib import nullcontext
from specserve.cli import bench, loadtest, main
from specserve_client import Response, ServerInfo
from specserve_client.load.figures import Result, Sample
from specserve_client.load.traffic import RequestSequence

def note(options):
    with open("sent.jsonl", "a", encoding="utf-8") as file:
        print(json.dumps(options), file=file)

class Client(nullcontext):
    def __init__(self, url, timeout):
        super().__init__(self)

    def info(self, timeout=None):
        return ServerInfo("0", "modèle", "tensorrt_llm", "cuda", 64, ["ngram"], [])

    def stream(self, text, **options):
        note(options)
        return nullcontext([Response("a", (1,), (), "length", "ngram", "", 5, 2, 2, 1, 0)] * 2)

    generate = stream

def run_locust(url, plan):
    note(RequestSequence(plan.traffic, "0")[0].options)
    sample = Sample("1", "résumé", 0, 0, 10, 1, [1] * 9, 10, 9, 10, 8, 4, error="")
    return [Result(1, 100, [sample] * 10) for _ in plan.loads]

bench.Client = loadtest.Client = Client
loadtest.run_locust = run_locust
sys.exit(main.main())
"""
FLAGS = {"bench": [], "loadtest": ["--users=1", "--repeat=1", "--temperatures=0"]}
NEUTRAL = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
NEUTRAL |= {"presence_penalty": 0, "frequency_penalty": 0}


@pytest.fixture
def run(tmp_path):
    (tmp_path / "p.csv").write_text('task,prompt\nrésumé,"One\nmore"\nrésumé,Two\n', encoding="utf-8")

    def run(command, out="out.json", **pipes):
        return subprocess.run(
            [sys.executable, "-c", PROGRAM, command, "--prompts=p.csv", f"--json={out}", *FLAGS[command]],
            cwd=tmp_path,
            env={**os.environ, "PYTHONIOENCODING": "ascii"},
            encoding="ascii",
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | pipes,
        )

    return run


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.parametrize("command", FLAGS)
def test_any_text_prints_and_no_default_of_a_checkpoint_applies(run, tmp_path, command):
    done = run(command)
    assert (done.returncode, "mod\\xe8le" in done.stdout) == (0, True), done.stderr
    results = json.loads((tmp_path / "out.json").read_bytes())
    sent = list(map(json.loads, (tmp_path / "sent.jsonl").read_bytes().splitlines()))
    assert all(options.items() >= NEUTRAL.items() for options in sent)
    if command == "bench":
        assert results["tasks"]["résumé"]["off"]["requests"] == 2
        assert len({options["cache_salt"] for options in sent}) == len(sent)


@pytest.mark.parametrize("command", FLAGS)
def test_results_are_written_though_nobody_reads_the_output(run, tmp_path, closed_pipe, command):
    run(command, stdout=closed_pipe, stderr=closed_pipe)
    assert json.loads((tmp_path / "out.json").read_bytes())["runs"]


def test_json_reaches_standard_output_though_the_tables_cannot_be_shown(run, closed_pipe):
    done = run("bench", "-", stderr=closed_pipe)
    assert (done.returncode, len(json.loads(done.stdout)["runs"])) == (0, 4)


@pytest.mark.parametrize("command", FLAGS)
def test_a_full_disk_leaves_the_tables(run, command):
    done = run(command, "/dev/full")
    assert (done.returncode, "mod\\xe8le" in done.stdout) == (1, True)
    assert done.stderr.endswith("error: cannot write /dev/full: No space left on device\n")
