"""The shipped rules and dashboard on a real Prometheus that scrapes a real server, and the server's log."""

import json
import math
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from contextlib import suppress

import pytest
import yaml

from support import EVERY_TOKEN, LOOP, NGRAM, ROOT, free_ports, wait_for, words
from wire import events, generate, grpc_stream, post

MONITORING = ROOT / "deploy/monitoring"
DASHBOARD = json.loads((MONITORING / "grafana/dashboards/specserve.json").read_text(encoding="utf-8"))


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


class Prometheus:
    def __init__(self, address):
        self.address = address

    def get(self, route, **parameters):
        url = f"http://{self.address}/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
        return json.loads(fetch(url))["data"]

    def numbers(self, query):
        values = (float(series["value"][1]) for series in self.get("query", query=query)["result"])
        return [value for value in values if math.isfinite(value)]

    def is_scraping(self):
        with suppress(OSError):
            return self.numbers("up") == [1]


@pytest.fixture(scope="module")
def prometheus(real_server, tmp_path_factory):
    """With the shipped files but for the address and the pace, once it has seen ordinary traffic."""
    if not shutil.which("prometheus"):
        pytest.skip("needs prometheus on PATH; see .ci/tools.sh")
    folder = shutil.copytree(MONITORING / "prometheus", tmp_path_factory.mktemp("prometheus") / "files")
    config = yaml.safe_load((folder / "prometheus.yml").read_bytes())
    config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [real_server.metrics]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config), encoding="utf-8")
    served = Prometheus(f"127.0.0.1:{free_ports()[0]}")
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--log.level=warn"]
    process = subprocess.Popen(["prometheus", *flags, f"--web.listen-address={served.address}"], cwd=folder)

    def send_traffic():
        for method in ("auto", "ngram", "off"):
            assert generate(real_server, text_input=LOOP, max_tokens=6, speculation=method)["status"] == 200
        assert generate(real_server, text_input="")["status"] == 400

    try:
        send_traffic()  # a rate needs a series' value from before it rose
        wait_for(served.is_scraping, seconds=60)
        send_traffic()
        yield served
    finally:
        process.terminate()
        process.wait(30)


def test_every_dashboard_query_returns_numbers(prometheus):
    variables = {variable["name"]: variable for variable in DASHBOARD["templating"]["list"]}
    values = {name: variable["allValue"] for name, variable in variables.items()} | {"__rate_interval": "5m"}
    empty = [
        re.sub(r"\$(\w+)", lambda match: values[match[1]], target["expr"])
        for panel in DASHBOARD["panels"]
        if panel["type"] != "row"
        for target in panel["targets"]
    ]
    assert empty

    def all_have_answered():
        empty[:] = [query for query in empty if not prometheus.numbers(query)]
        return not empty

    with suppress(AssertionError):
        wait_for(all_have_answered)
    assert empty == []
    for variable in variables.values():
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        assert prometheus.get(f"label/{label}/values", **{"match[]": selector})


def test_ordinary_traffic_brings_no_page_nearer(prometheus):
    wait_for(lambda: prometheus.numbers("lane:specserve_first_token_acceptance:rate1d"))
    rules = [rule for group in prometheus.get("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
    pages = [rule for rule in rules if rule.get("labels", {}).get("severity") == "page"]
    assert pages
    # Its condition, and not its state: no page could have fired within these few seconds.
    assert [rule["name"] for rule in pages if prometheus.numbers(rule["query"])] == []
    for name in {name for rule in rules for name in re.findall(r"(?<!:)specserve_\w+", rule["query"])}:
        wait_for(lambda name=name: prometheus.numbers(name))


def test_the_docs_list_exactly_the_metrics_that_are_published(real_server):
    generate(real_server, text_input=LOOP, max_tokens=6, speculation="ngram")
    wait_for(lambda: "specserve_speculation_window_age" in fetch(f"http://{real_server.metrics}/metrics"))
    text = fetch(f"http://{real_server.metrics}/metrics")
    page = (ROOT / "docs/operations.md").read_text(encoding="utf-8")
    listed = re.findall(r"^\| `(specserve_\w+)` \|", page, re.MULTILINE)
    assert sorted(listed) == sorted(re.findall(r"^# TYPE (specserve_\w+)", text, re.MULTILINE))


@pytest.fixture
def verbose(tiny_server):
    return tiny_server


def readings(server, pattern):
    text = fetch(f"http://{server.metrics}/metrics")
    return [float(value) for value in re.findall(rf"^specserve_{pattern}\S* (\S+)$", text, re.MULTILINE)]


def test_prompts_never_reach_the_log(verbose):
    secret, ids = "xyzzy", [41, 42, 43, 44]
    prompt = f"{secret} {words(ids)}"
    good = {"text_input": prompt, "max_tokens": 4, "stop_words": [secret]}
    faults = [
        {"temperature": -1.0},
        {"speculation": secret},
        {"workload": secret},
        {"chat": True},  # this model has no template
        {"text_input": f"{prompt} " * 200},
        {"end_id": 10**6},
    ]
    for model in ("spec_decode", "ensemble"):
        assert generate(verbose, model, **good)["status"] == 200
        for fault in [*faults, {"prompt": prompt}]:
            assert generate(verbose, model, **good | fault)["status"] == 400
        # Triton refuses these by itself, with a status of its own choice.
        for fault in ({"max_tokens": prompt}, {"text_input": [prompt, prompt]}):
            assert "error" in generate(verbose, model, **good | fault)
        assert "error" in post(verbose, f"{model}/infer", good)[1]
    assert events(verbose, **good)[-1]["finish_reason"] == "length"
    for fault in [*faults, {"text_input": prompt.encode() + b"\xff"}]:
        assert isinstance(grpc_stream(verbose, **good | fault)[0], Exception)
    # Nor can a client's mistakes page anyone.
    assert readings(verbose, 'requests_finished_total{outcome="error"') == [0]

    # The log is in order, so it has all that came before this line.
    verbose.config.write_text(f"{verbose.config.read_text()}default_temperature: 0.1\n", encoding="utf-8")
    wait_for(lambda: "Configuration reloaded" in verbose.output)
    assert "Started GRPCInferenceService" in verbose.output  # Triton's own lines are in it
    assert not re.search(rf"{secret}|{words(ids)}|41, ?42, ?43", verbose.output)


def test_a_window_that_a_reload_clears_keeps_no_figures(verbose):
    """Or switching off a losing method would leave its last gain standing, and looking fresh."""
    gauges = "(?:speculation_gain|acceptance_rate|tokens_per_pass)"
    generate(verbose, text_input=words(EVERY_TOKEN), max_tokens=4, speculation="ngram", temperature=0.0)
    wait_for(lambda: len(now := readings(verbose, gauges)) == 3 and all(map(math.isfinite, now)))
    settings = yaml.safe_load(verbose.config.read_bytes()) | {
        "speculative_config": NGRAM | {"enabled": False}
    }
    verbose.config.write_text(yaml.safe_dump(settings), encoding="utf-8")
    wait_for(lambda: all(map(math.isnan, readings(verbose, gauges))), seconds=15)
