"""`specserve tune` and `bench` on a chat log, against real Triton. No speed is asserted."""

import json

import pytest
import yaml

from specserve.core.files import load_config
from support import SMALL, specserve

TOOL = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
TURNS = [
    ("system", "Be brief."),
    ("user", "Say red green blue."),
    ("assistant", "red green blue"),
    ("user", "Again."),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
LOG = [
    {"messages": MESSAGES, "task": "<b>chat</b>"},
    {"messages": MESSAGES, "tools": [TOOL], "temperature": 0.5},
]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, LOG)), encoding="utf-8")
    return tmp_path


def test_bench_replays_a_log_and_compares_only_what_repeats(client, server):
    done = specserve("bench", f"--url={server.grpc}", "--prompts=log.jsonl", "--max-tokens=6", "--json=-")
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    lengths = [len(client.tokenize(MESSAGES, tools=tools).ids) for tools in (None, [TOOL])]
    assert {(run["prompt"], run["input_tokens"]) for run in found["runs"]} == set(
        zip("12", lengths, strict=True)
    )
    assert (found["differences"], found["settings"]["temperature"]) == ([], None)
    assert found["server"]["drafters"]["ngram"]["max_temperature"] == 0.7


@pytest.mark.real
def test_tune_writes_a_configuration_and_a_page_and_replaces_no_file(folder):
    with (folder / "log.jsonl").open("a", encoding="utf-8") as file:
        print("\n" + json.dumps({"prompt": "too long " * 400, "id": "long"}), file=file)
    settings = {
        "model": SMALL,
        "max_model_len": 512,
        "max_num_seqs": 2,
        "speculative_config": {"method": "ngram"},
    }
    (folder / "tuned.yaml").write_text(before := yaml.safe_dump(settings), encoding="utf-8")
    done = specserve("tune", "--config=tuned.yaml", "--prompts=log.jsonl", "--max-tokens=12", "--minutes=0.8")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "One user, 2 requests: as configured " in done.stderr
    assert "1 of the prompts were left out, such as prompt long" in done.stdout
    assert (folder / "tuned.yaml").read_text(encoding="utf-8") == before
    written = load_config(folder / "tuned-2.yaml", {})
    assert (written.model, written.max_model_len, written.grpc_port) == (SMALL, 512, 8001)
    html = (folder / "tuned-2.html").read_text(encoding="utf-8")
    assert f"<h1>{done.stdout.partition(chr(10))[0].rstrip('.')}</h1>" in html
    assert ("for greedy requests" in html, "<b>chat" in html) == (True, False)
