"""`specserve loadtest` from its runs on: figures, verdict and page."""

import re

import pytest

from specserve.bench.output import heading
from specserve.cli import loadtest
from specserve.cli.main import main
from specserve.loadtest import page, report, run
from specserve.loadtest.run import Run, schedule
from specserve.loadtest.verdict import configuration_line, judge
from specserve_client import ServerInfo
from specserve_client.load.figures import Result, Sample, Target, goodput
from specserve_client.load.options import Limit
from specserve_client.load.step import Load

ARMS = {"off": {"speculation": "off"}, "auto": {"speculation": "auto"}}
TPOTS = [Limit(0.7, True), Limit(500, False)]
DRAFTS = {"draft_tokens": 8, "accepted_draft_tokens": 4}


def results(auto_ms, tpots=TPOTS, rates=False, rounds=2, noise=0.0, limit=8, **auto):
    """`auto_ms` is auto's time per token by load, or None if gated. Off's is 90 ms, plus 10 a user."""
    loads = [Load(rate=size) if rates else Load(users=size) for size in auto_ms]
    runs = []
    for slot in schedule(loads, ARMS, rounds, Load(users=1)):
        size = slot.load.users or slot.load.rate
        own = auto_ms[size] if slot.arm == "auto" else None
        extra = DRAFTS | auto if own else {"gate_reason": "load" if slot.arm == "auto" else "requested"}
        each = own * (1 + noise * (-1) ** slot.round) if own else 90 + 10 * size
        sample = Sample("1", "chat", 0, 0, 10 * each, each, [each] * 9, 10, 9, 10, **{"error": ""} | extra)
        seconds = 10 / size if rates else each / 10 / size
        runs.append(Run(slot, Result(seconds, 100 / seconds, [sample] * 10)))
    summary = report.summarise(runs, loads, list(ARMS), Limit(5000, False), tpots)
    return summary | {"verdict": judge(summary, "auto", 0.05, {"ngram": {"disable_by_batch_size": limit}})}


def test_arms_take_turns_on_the_same_traffic():
    slots = schedule([Load(users=2), Load(users=4)], ARMS, 2, baseline=Load(users=1))
    assert " ".join(f"{slot.arm}{slot.load.users}" for slot in slots) == (
        "off1 off2 auto2 auto4 off4 off1 auto2 off2 off4 auto4"
    )
    assert [slot.load.seed for slot in slots] == ["0/0"] * 5 + ["0/1"] * 5
    assert all(slot.load.inputs == ARMS[slot.arm] for slot in slots)


def test_several_targets_are_scored_on_the_same_samples():
    found = results({2: 60, 4: 80})
    assert [target["tpot_ms"] for target in found["targets"].values()] == [70, 500]
    two, four = (load["arms"]["auto"] for load in found["loads"])
    assert two["goodput"]["0.7x"]["goodput_per_s"] == pytest.approx(2 / 0.6)
    assert (four["goodput"]["0.7x"]["met_share"], four["goodput"]["500ms"]["met_share"]) == (0, 1)
    assert four["goodput"]["500ms"]["ratio"] == pytest.approx(130 / 80) == four["gain"]


@pytest.mark.parametrize(
    ("auto_ms", "outcome", "setting", "words"),
    [
        ({1: 50, 2: 80, 4: 160, 8: 300}, "fail", "disable_by_batch_size: 2", "At 4 users it loses"),
        ({1: 50, 4: 100, 8: 175}, "pass", "", "up to 4 users. At 8 users it neither pays nor loses"),
        ({1: 50, 8: 150, 16: None}, "pass", "", "At 16 users the server hardly drafts"),
        ({1: 50, 2: 60}, "pass", "", "Try higher loads"),
        ({1: 120, 2: 150}, "fail", "enabled: false", "switch it off"),
        ({4: 160, 8: 300}, "fail", "disable_by_batch_size: 3", "At 4 users it loses"),
        ({8: 100, 16: 400}, "fail", "", "below that already"),
        ({1: 120, 2: 60}, "fail", "", "may be noise"),
        ({1: 102}, "pass", "", "neither pays nor loses"),
        ({1: None, 2: None}, "none", "", "no request of auto drafted, because of load (40)"),
    ],
)
def test_the_verdict(auto_ms, outcome, setting, words):
    verdict = results(auto_ms)["verdict"]
    assert (verdict["outcome"], configuration_line(verdict)) == (outcome, setting)
    assert words in verdict["text"][-1]


@pytest.mark.parametrize(("auto_ms", "outcome"), [(110, "pass"), (122, "pass"), (160, "none")])
def test_a_difference_inside_its_range_gives_no_advice(auto_ms, outcome):
    verdict = results({4: auto_ms}, rounds=3, noise=0.2)["verdict"]
    assert (verdict["outcome"], verdict["by_load"], verdict["configuration"]) == (
        outcome,
        {"4 users": "even"},
        {},
    )
    assert "single round" in results({4: auto_ms}, rounds=1)["verdict"]["text"][-1]


def test_at_an_arrival_rate_the_limit_is_the_number_decoding():
    verdict = results({4: 80, 8: 600}, rates=True)["verdict"]
    assert verdict["by_load"] == {"4 requests/s": "pays", "8 requests/s": "loses"}
    assert configuration_line(verdict) == "disable_by_batch_size: 3"  # 4 a second, each for 0.72 s


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"tpots": [Limit(1, False)]}, "hardly any request met"),
        ({"error": "ServerError: no"}, "every request of auto failed: ServerError: no (20)"),
        ({"error": "Unavailable: no gRPC server answers"}, "out of order"),
    ],
)
def test_a_test_that_proves_nothing_has_no_verdict(changes, words):
    verdict = results({1: 50}, **changes)["verdict"]
    assert verdict["outcome"] == "none"
    assert words in verdict["text"][0]


def test_the_page_stands_alone_and_keeps_text_as_text():
    server = ServerInfo("1", "<script>m</script>", "native", "cpu", 99, ["ngram"], ["interactive"])
    found = results({1: 50, 2: None}, error="ServerError: <script>")
    html = page.render(
        heading(1, server, {"prompts": "<script>", "mix": {"<script>": 1}}) | found | {"warnings": []}
    )
    assert "<script" not in html
    assert "&lt;script&gt;m" in html
    assert re.findall(r'(?:src|href)="(.{8})', html) == ["#verdict", *["data:ima"] * 3]
    assert "load (20)" in html


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arm=off", "off is always run"),
        ("--arm=speculation=ngram", "--arm: should be NAME"),
        ("--arm=a:num_draft_tokens=x", "--arm: num_draft_tokens: should be a whole number"),
        ("--users=1,1", "listed twice"),
        ("--requests=1,2", "one for each of the 4 loads"),
        ("--requests=1 --seconds=5", "goes with neither"),
        ("--tolerance=5", "a share below 1"),
        ("--plot=goodput.txt", "should end in .png"),
        ("--html=missing/report.html", "--html: cannot write"),
        ("--html=loadtest.json", "different files"),
    ],
)
def test_a_bad_flag_is_one_line(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(loadtest, "Client")  # it must not come to that
    assert main(["loadtest", *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_missing_extra_says_how_to_install_it(monkeypatch, capsys):
    monkeypatch.setattr(run, "find_spec", lambda name: None)
    assert main(["loadtest"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert re.search(r"run: .*(setup.sh'? loadtest|pip install locust matplotlib)$", line)


def test_batch_requests_meet_no_target_for_the_others():
    late, batch = (Sample("1", task, 0, 0, ttft_ms=9.0, error="") for task in ("chat", "batch"))
    shares = [
        goodput([Result(1, 1, samples)], Target(1, 1))["met_share"] for samples in ([late, batch], [batch])
    ]
    assert shares == [0, 1]
