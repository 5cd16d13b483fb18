"""The commands, run as a user runs them."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest

from gguf_files import converted
from specserve import SamplingParams
from specserve.triton.install import find_install
from specserve_client import Client, Unavailable
from support import (
    EVERY_TOKEN,
    LOOP,
    ROOT,
    SMALL,
    Served,
    edit_json,
    free_ports,
    is_gone,
    port_flags,
    save_tiny,
    specserve,
    specserve_in_process,
    traces_of,
    wait_for,
    words,
)


def test_the_printed_curl_line_streams_an_answer(server):
    output = subprocess.check_output(server.curl_line[0], shell=True, env={**os.environ, "no_proxy": "*"})
    events = [json.loads(line.removeprefix(b"data: ")) for line in output.splitlines() if line]
    assert len(events) > 1
    assert events[-1]["finish_reason"]
    assert events[-1]["total_accepted_draft_tokens"] > 0
    assert "cuda" not in server.output.lower()


def test_it_listens_on_loopback_only(server):
    sockets = [
        one for each in psutil.Process(server.process.pid).children(True) for one in each.net_connections()
    ]
    listening = [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN]
    assert [address.removeprefix("::ffff:") for address in listening] == ["127.0.0.1"] * 4


def test_generate(server):
    result = specserve("generate", "What is the capital of France?", "--url", server.grpc)
    assert "Paris" in result.stdout
    assert re.fullmatch(r"\[ngram\+draft_model: \d\.\d\d tokens per pass, [\d.]+ tokens/s\]\n", result.stderr)
    refused = specserve("generate", "Hi", "--url", f"http://{server.http}", "--top-p", "2")
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "top_p" in refused.stderr


def test_bench(server, tmp_path):
    (tmp_path / "prompts.txt").write_text("Say hello three times.\n", encoding="utf-8")
    flags = ["--prompts=prompts.txt", "--max-tokens=8", "--transformers=float32", "--json=out.json"]
    result = specserve_in_process("bench", "--url", server.grpc, *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Every method gave the same ids as off." in result.stdout
    results = json.loads((tmp_path / "out.json").read_bytes())
    assert list(results["overall"]) == ["off", "draft_model", "ngram", "auto", "transformers"]
    assert (results["format_version"], results["differences"]) == (1, [])
    assert results["overall"]["auto"]["tokens_per_pass"] > results["overall"]["off"]["tokens_per_pass"] == 1


def test_bench_sweeps(server, tmp_path):
    (tmp_path / "loop.txt").write_text(LOOP[-76:], encoding="utf-8")
    flags = "--prompts=loop.txt --raw --max-tokens=7 --methods=ngram --draft-lengths=1,5 --temperatures=0.8"
    result = specserve("bench", "--url", server.grpc, *flags.split(), "--seed=1", "--json=-", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    results = json.loads(result.stdout)
    assert (list(results["overall"]), len(results["runs"])) == (["off", "ngram"], 2)
    rows = {(row["method"], row["num_draft_tokens"], row["temperature"]): row for row in results["sweep"]}
    assert [key[1:] for key in rows if key[0] == "ngram"] == [(None, 0), (1, 0), (5, 0), (None, 0.8)]
    assert rows["ngram", 5, 0]["tokens_per_pass"] > rows["ngram", 1, 0]["tokens_per_pass"] > 1
    assert all(row["differences"] == [] for row in rows.values())
    assert results["recommendation"]["text"].splitlines()[0] in result.stderr


@pytest.mark.parametrize(
    ("flags", "settings", "message"),
    [
        (
            ["--model=HuggingFaceTB/no-such-model"],
            "",
            "'HuggingFaceTB/no-such-model' is neither a folder nor a model",
        ),
        (["--model=./missing"], "", "'./missing' is not a folder"),
        (["--model=distilbert/distilgpt2"], "", "architecture GPT2LMHeadModel is not supported"),
        ([], "max_num_seq: 4", "config.yaml:2: max_num_seq: unknown key; did you mean 'max_num_seqs'?"),
        ([], "kv_cache_memory_bytes: 900TB", "too little memory"),
        (["--max-model-len=9000"], "", "max_model_len 9000 is above"),
        (["--speculative-config={method"], "", "--speculative-config/-sc: not valid JSON"),
        (["--device=cuda:99"], "", "device cuda:99"),
        (["--api-key=clé"], "", "the API key should be printable ASCII"),
        (["--no-such-flag"], "", "--no-such-flag"),
    ],
)
def test_a_bad_start_is_one_line(tmp_path, flags, settings, message):
    (tmp_path / "config.yaml").write_text(f"model: {SMALL}\n{settings}", encoding="utf-8")
    run = (
        specserve if "no-such-model" in message else specserve_in_process
    )  # The hub's client may print, too.
    result = run("serve", "--config=config.yaml", *port_flags(free_ports()), *flags, cwd=tmp_path)
    assert result.returncode > 0
    assert (result.stdout, result.stderr.count("\n")) == ("", 1), result.stderr
    assert message in result.stderr


def test_a_taken_port_is_one_line():
    ports = free_ports()
    with socket.create_server(("127.0.0.1", ports[1])):
        result = specserve_in_process("serve", "--model", SMALL, *port_flags(ports))
    assert result.returncode == 1
    assert (
        result.stderr
        == f"specserve serve: error: port {ports[1]} is taken; choose another with --grpc-port\n"
    )


def test_a_failure_inside_triton_is_one_line(tmp_path):
    weights = save_tiny(tmp_path / "broken") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    result = specserve("serve", "--model=broken", *port_flags(free_ports()), cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "model 'broken': cannot read model.safetensors" in result.stderr


def test_nothing_is_left_behind_by_a_crash_or_by_ctrl_c(tmp_path):
    save_tiny(tmp_path / "modèle 鬱", max_position_embeddings=40000)
    edit_json(tmp_path / "modèle 鬱/generation_config.json", do_sample=True)
    with Served(tmp_path, "--model=modèle 鬱") as served, Client(served.grpc, timeout=60) as client:
        assert "defaults (temperature 1) rule out drafting" in served.output
        family = psutil.Process(served.process.pid).children(recursive=True)
        assert len(family) == 6  # Triton, three stubs, the proxy and the cleanup process
        folders = [served.folder]
        assert len(traces_of(folders[0])) > 1
        assert client.info().model == "modèle 鬱"
        served.child("/spec_decode/").kill()
        wait_for(lambda: served.output.count("specserve is ready") == 2, seconds=200)
        family += psutil.Process(served.process.pid).children(recursive=True)
        folders.append(served.folder)
        stream = client.stream("t1", max_tokens=39000, speculation="off")
        next(stream)
        served.process.send_signal(signal.SIGINT)
        with pytest.raises(Unavailable, match="shutting down"):
            list(stream)
        assert served.process.wait(30) == 0
    wait_for(lambda: all(map(is_gone, family)), seconds=5)
    assert [traces_of(folder) for folder in folders] == [[], []]


def test_a_gguf_file_is_served_also_after_a_touch_and_a_crash(tmp_path):
    path = Path(shutil.copy(converted("smollm3"), tmp_path / "modèle 鬱.gguf"))
    with Served(tmp_path, f"--model={path.name}") as served, Client(served.grpc, timeout=60) as client:
        before = client.generate("import os", temperature=0, max_tokens=8).text
        path.touch()
        served.child("/spec_decode/").kill()
        wait_for(lambda: served.output.count("specserve is ready") == 2, seconds=60)
        assert client.generate("import os", temperature=0, max_tokens=8).text == before != ""


def test_model_repo_loads_as_committed(tmp_path, tiny):
    install = find_install()
    install.backends(tmp_path / "backends")
    (tmp_path / "config.yaml").write_text(f"model: {tiny}", encoding="utf-8")
    ports = free_ports()
    command = [install.binary, f"--model-repository={ROOT / 'model_repo'}", "--backend-directory=backends"]
    command += [*port_flags(ports), *(f"--{name}-address=127.0.0.1" for name in ("http", "grpc", "metrics"))]
    environment = {**install.environment(), "SPECSERVE_CONFIG": "config.yaml"}
    with (
        (tmp_path / "log").open("wb") as log,
        subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=log) as triton,
    ):
        try:
            wait_for(
                lambda: b"Started HTTPService" in (tmp_path / "log").read_bytes() or triton.poll(),
                seconds=200,
            )
            with Client(f"127.0.0.1:{ports[1]}") as client:
                assert client.generate("t1", max_tokens=3).num_output_tokens == 3
        finally:
            triton.terminate()


def test_a_wheel_serves_outside_the_checkout(tmp_path, tiny, tiny_llm):
    """The new environment borrows this one's libraries, but not its link to the checkout."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    subprocess.run([*pip, "--python", python, "install", "--no-deps", *tmp_path.glob("*.whl")], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"), encoding="utf-8")
    assert (site / "specserve/bench/prompts.jsonl").exists()
    assert (site / "specserve/loadtest/page.html").exists()
    assert (site / "specserve_client/load/traffic.jsonl").exists()

    (tmp_path / "config.yaml").write_text(f"model: {tiny}\nbackend: torch", encoding="utf-8")
    with (
        Served(tmp_path, "--config=config.yaml", program=[python.with_name("specserve")]) as served,
        Client(served.grpc) as client,
    ):
        answer = client.generate("t1 t2", max_tokens=12)
    assert answer.text == tiny_llm.generate("t1 t2", SamplingParams(max_tokens=12))[0].outputs[0].text


def test_a_rounded_target_is_exact_and_its_benchmark_says_that_it_is_rounded(tmp_path, tiny_server):
    (tmp_path / "prompts.txt").write_text(words(EVERY_TOKEN), encoding="utf-8")
    result = specserve("bench", f"--url={tiny_server.grpc}", "--prompts=prompts.txt", "--raw", cwd=tmp_path)
    assert " on cpu, quantization: int8\n" in result.stdout, result.stderr
    assert "Every method gave the same ids as off." in result.stdout


@pytest.mark.parametrize("scheme", ["", "http://"])
@pytest.mark.parametrize("command", [["bench"], ["loadtest"], ["generate", "Hi"]])
def test_a_url_at_the_openai_port_is_named_as_that(server, tmp_path, command, scheme):
    url = scheme + server.openai.removeprefix("http://")
    result = specserve_in_process(*command, "--url", url, cwd=tmp_path)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert f"--url: {url} serves OpenAI's API" in result.stderr


def test_a_line_for_vllm_serves(tmp_path, tiny):
    (port,), origin = free_ports(1), "https://a.example"
    line = f"--port {port} --served-model-name small --enable-auto-tool-choice --gpu-memory-utilization 0.5"
    with Served(tmp_path, tiny, *line.split(), f'--allowed-origins=["{origin}"]') as served:
        assert "no effect here: --enable-auto-tool-choice, --gpu-memory-utilization." in served.output
        assert "served as small" in served.output
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/v1/models", headers={"Origin": origin})
            response = connection.getresponse()
            assert response.headers["Access-Control-Allow-Origin"] == origin
            assert [model["id"] for model in json.load(response)["data"]] == ["small"]
        (tmp_path / "prompts.txt").write_text("t1 t2", encoding="utf-8")
        flags = ["--prompts=prompts.txt", "--raw", "--max-tokens=4", "--transformers=float32"]
        result = specserve_in_process("bench", "--url", served.grpc, *flags, cwd=tmp_path)
    assert (result.returncode, result.stdout.partition("\n")[0]) == (0, "small on cpu"), result.stderr
