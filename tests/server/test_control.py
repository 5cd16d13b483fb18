"""Metrics and configuration changes, under real Triton."""

import re
import urllib.request
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from support import LOOP, Served, wait_for, words
from wire import generate

COUNTERS = "specserve_spec_decode_num_"


def scrape(server, **labels):
    """Each metric, summed over the series that have these labels."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{server.metrics}/metrics") as response:
        text = response.read().decode()
    totals = Counter()
    for name, found, value in re.findall(r"^(specserve_\w+)(\{.*\})? (\S+)$", text, re.MULTILINE):
        if all(f'{key}="{wanted}"' in found for key, wanted in labels.items()):
            totals[name] += float(value)
    return totals


def check_that_responses_add_up(server):
    kinds = [
        {"speculation": "ngram", "num_draft_tokens": 8, "stop_words": [" black"]},  # cuts an accepted run
        {"speculation": "draft_model", "temperature": 0.9},
        {"speculation": "ngram"},
        {"workload": "batch"},
        {},
    ]
    before = scrape(server)
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda kind: generate(server, text_input=LOOP, max_tokens=14, **kind), kinds))
    rise = scrape(server)
    rise.subtract(before)

    def total(output):
        return sum(answer[output] for answer in answers)

    assert rise[COUNTERS + "draft_tokens_total"] == total("total_draft_tokens")
    assert rise[COUNTERS + "accepted_tokens_total"] == total("total_accepted_draft_tokens") > 0
    assert rise[COUNTERS + "accepted_tokens_per_pos_total"] == total("total_accepted_draft_tokens")
    assert rise["specserve_generation_tokens_total"] == total("num_output_tokens")
    assert 3 <= rise[COUNTERS + "drafts_total"] < total("num_target_passes")
    for name in ("gate_decisions_total", "requests_finished_total", "time_to_first_token_seconds_count"):
        assert rise[f"specserve_{name}"] == len(kinds)
    assert scrape(server, reason="workload", workload="batch")["specserve_gate_decisions_total"] >= 1
    wait_for(lambda: scrape(server, method="ngram", sampling="greedy")["specserve_tokens_per_pass"] > 1)


def test_responses_add_up_to_the_counters(real_server):
    check_that_responses_add_up(real_server)


def test_responses_add_up_to_the_counters_on_tensorrt_llm(gpu_topology):
    check_that_responses_add_up(gpu_topology)


def test_edits_to_the_file_apply_and_a_bad_one_is_shown_and_ignored(tmp_path, tiny):
    path = tmp_path / "réglages.yaml"

    def save(more):  # as editors do: another file takes its name
        text = f"model: {tiny}\nspeculative_config: {{method: ngram, num_speculative_tokens: 2}}\n{more}"
        (tmp_path / "new").write_text(text, encoding="utf-8")
        (tmp_path / "new").replace(path)

    def ask(**inputs):
        return generate(server, text_input=words(range(50)), max_tokens=5, **inputs)

    save("")
    with Served(tmp_path, "--config", path.name) as server:
        assert scrape(server)["specserve_config_reload_successful"] == 1
        save("speculation: off")  # before any request
        wait_for(lambda: "Configuration reloaded" in server.output)
        assert (ask(speculation="ngram")["gate_reason"], ask()["total_draft_tokens"]) == ("operator", 0)

        save("workloads: {rag: {max_temperatur: 0.5}}")
        wait_for(lambda: scrape(server)["specserve_config_reload_successful"] == 0)
        wait_for(
            lambda: "ignored: réglages.yaml:3: workloads.rag.max_temperatur: unknown key" in server.output
        )
        assert (ask()["gate_reason"], ask(workload="rag")["status"]) == ("operator", 400)

        save("workloads: {rag: {max_temperature: 0.5}}")
        wait_for(lambda: scrape(server)["specserve_config_reload_successful"] == 1)
        assert ask(workload="rag", temperature=0.5)["gate_reason"] == "temperature"
        assert ask(workload="rag")["total_draft_tokens"] > 0
    assert "Traceback" not in server.output
