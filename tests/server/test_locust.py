"""The locust file and `specserve loadtest`, against real Triton."""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from support import LOOP, ROOT, free_ports, specserve, wait_for


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop.txt").write_text(LOOP, encoding="utf-8")
    (tmp_path / "short.txt").write_text("One, two,", encoding="utf-8")
    return tmp_path


@contextmanager
def locust(host, flags):
    command = [sys.executable, "-m", "locust", "-f", ROOT / "client/locustfile.py", "--host", host]
    with subprocess.Popen(
        [*command, "--figures=figures.json", "--only-summary", *flags.split()],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        encoding="utf-8",
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def headless(host, flags):
    with locust(host, f"--headless {flags}") as process:
        log = process.communicate(timeout=100)[1]
    assert "Traceback" not in log
    return process.returncode, log


def read(path):
    return json.loads(path.read_bytes())


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_all_users_run_at_once_and_open_streams_do_not_hold_up_the_end(server, folder, protocol):
    """The server has ten places, so only a refusal shows that more than ten were sent together."""
    host = server.grpc if protocol == "grpc" else f"http://{server.http}"
    (folder / "endless.txt").write_text("1, 2, 3,", encoding="utf-8")
    flags = "-u 12 -r 100 -t 3 --prompts=endless.txt --raw --no-prefix --temperatures=0 --max-tokens=500"
    code, log = headless(host, flags + " --ttft=999s")
    (step,) = read(folder / "figures.json")["steps"]
    assert step["left_out"] >= 10, log
    assert step["errors"]
    assert all("queue" in error for error in step["errors"])
    assert (code, step["goodput_per_s"]) == (1, 0)


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_it_fails_when_the_server_is_down(scheme):
    code, log = headless(f"{scheme}127.0.0.1:{free_ports()[0]}", "-u 2")  # with no time limit
    assert code == 1
    assert "server answers at" in log


def test_the_web_page_runs_steps_and_then_a_rate(server, folder):
    port, opener = free_ports()[0], build_opener(ProxyHandler({}))

    def call(path, **form):
        with suppress(OSError):
            data = urlencode(form).encode() or None
            return json.load(opener.open(f"http://127.0.0.1:{port}/{path}", data, timeout=30))

    def swarm(counts, **form):
        (figures := folder / "figures.json").unlink(missing_ok=True)
        assert call("swarm", user_count=1, spawn_rate=1, **form)["success"]
        wait_for(lambda: figures.exists() and figures.read_bytes().count(b'"met_share"') == len(counts))
        steps = read(figures)["steps"]
        assert [(step["requests"], step["met_share"]) for step in steps] == [(each, 1) for each in counts]
        return steps

    def table(protocol):
        """Once a test over this protocol has stopped. Locust keeps its answer for a while."""
        stats = call("stats/requests")
        rows = {(row["method"], row["name"]): row["num_requests"] for row in stats["stats"]}
        return stats["state"] == "stopped" and any(method == protocol for method, _ in rows) and rows

    flags = f"--web-host=127.0.0.1 --web-port={port} --prompts=short.txt --raw --no-prefix --max-tokens=3"
    with locust(server.grpc, flags + " --ttft=99s --tpot=99s --temperatures=0"):
        wait_for(lambda: call("stats/requests"))
        steps = swarm([1, 3], steps="1,3", requests="1", mix="batch", prompts="ignored.txt")
        assert steps[1]["not_drafted"] == {"workload": 3}
        wait_for(lambda: table("gRPC"))
        swarm([2], rate="4", step_time="0.5", steps="", requests="", mix="", host=f"http://{server.http}")
        rows = wait_for(lambda: table("HTTP"))
    assert rows["HTTP", "prompts"] == rows["count", "goodput"] == rows["ms", "time to first token"] == 2
    assert (rows["count", "output tokens"], rows["", "Aggregated"]) == (6, 2)


def test_loadtest_counts_tokens_and_not_chunks(server, folder):
    flags = "--prompts=loop.txt --raw --no-prefix --temperatures=0 --max-tokens=20 --users=5 --requests=2"
    flags += " --repeat=1 --arm=ngram --ttft=99s --tpot=99s,0.001ms --tolerance=0.99 --plot=goodput.png"
    result = specserve("loadtest", "--url", server.grpc, *flags.split())
    assert result.returncode == 0, result.stdout + result.stderr
    results = read(folder / "loadtest.json")
    off, on = results["loads"][0]["arms"].values()
    assert [(arm["requests"], arm["output_tokens"]) for arm in (off, on)] == [(10, 200)] * 2
    assert (off["drafted_share"], on["drafted_share"]) == (0, 1)
    assert [each["met_share"] for each in on["goodput"].values()] == [1, 0]
    plain, drafted = (run["samples"][0] for run in results["runs"])
    assert plain["decode_tokens"] == drafted["decode_tokens"] == len(plain["gaps_ms"]) == 19
    assert len(drafted["gaps_ms"]) < 15
    assert (results["format_version"], results["verdict"]["outcome"]) == (1, "pass")
    assert results["verdict"]["text"][0] in (folder / "loadtest.html").read_text(encoding="utf-8")
    assert (folder / "goodput.png").read_bytes().startswith(b"\x89PNG")


def test_traffic_that_the_gate_turns_away_gets_no_verdict(server, folder):
    flags = "--prompts=short.txt --raw --temperatures=1.5 --max-tokens=3 --users=2 --seconds=0.1 --repeat=1"
    result = specserve("loadtest", "--url", f"http://{server.http}", *flags.split())
    assert result.returncode == 3, result.stderr
    assert "No verdict: no request of auto drafted, because of temperature" in result.stdout
    runs = read(folder / "loadtest.json")["runs"]
    assert [(run["arm"], run["users"]) for run in runs] == [("off", 1), ("off", 2), ("auto", 2)]


@pytest.mark.parametrize(
    ("flags", "requests"),
    [
        ("--steps=1,3 --requests=2", [2, 6]),
        ("--rate=5 --step-time=1", [5]),
        ("-u 3 -r 9 -t 4 --stop-timeout=60", None),
    ],
)
def test_workers_share_one_load_and_the_master_has_its_figures(server, folder, flags, requests):
    usual = "--prompts=short.txt --raw --max-tokens=3 --ttft=99s --tpot=99s"
    usual += " --processes=2 --master-bind-host=127.0.0.1"
    port = free_ports()[0]
    code, log = headless(server.grpc, f"{usual} --master-bind-port={port} --master-port={port} {flags}")
    steps = read(folder / "figures.json")["steps"]
    assert (code, log.count("2 workers connected")) == (0, 1), log
    assert [each["requests"] for each in steps] == (requests or [max(steps[0]["requests"], 3)])
    assert all(
        (each["met_share"], each["left_out"], each["output_tokens"]) == (1, 0, 3 * each["requests"])
        for each in steps
    )
