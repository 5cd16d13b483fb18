"""The load generator's traffic and arithmetic, on a clock that only the scripted server moves."""

import itertools
import pickle
import subprocess
import sys
import threading
from argparse import ArgumentParser
from collections import Counter

import pytest

from specserve_client import Response, Unavailable
from specserve_client.load import BadSetting, plan
from specserve_client.load.figures import UNFINISHED, Sample, Target, goodput, summarise
from specserve_client.load.prompts import Prompt, load_prompts
from specserve_client.load.step import Load, Share, Step, merge
from specserve_client.load.traffic import BUILT_IN, RequestSequence, Traffic, arrivals
from support import wait_for

TRAFFIC = Traffic([Prompt(str(n), "chat", f"p{n}") for n in range(9)], {"chat": 1}, {0.0: 1}, max_tokens=13)
TARGET = Target(ttft_ms=2000, tpot_ms=600)


def read_plan(*flags, users=1):
    plan.add_options(parser := ArgumentParser())
    options = parser.parse_args(flags)
    options.num_users = users
    plan.read_target(options)
    return plan.read_plan(options, load_prompts(BUILT_IN), is_built_in=True)


class Scripted:
    """A client and its stream. An answer is 13 tokens in 7 s: one after 1 s, then four in each 2 s."""

    def __init__(self, before_chunk=lambda step, request, chunk: None):
        self.now, self.sent, self._before_chunk = 0.0, [], before_chunk

    def step(self, load, share=None):
        self._step = Step(self, TRAFFIC, load, share=share)
        self._step._now = lambda: self.now
        return self._step

    def stream(self, text, **options):
        self.sent.append((text, options))
        return self

    def __iter__(self):
        request = len(self.sent) - 1
        for number, size in enumerate([1, 4, 4, 4]):
            self.now += 2 if number else 1
            self._before_chunk(self._step, request, number)
            reason, drafts = "length" if number == 3 else "", (6 * number, 3 * number)
            yield Response("", (0,) * size, (), reason, "ngram", "", 5, 1 + 4 * number, 1 + number, *drafts)

    def cancel(self, *_):
        pass

    __exit__ = cancel

    def __enter__(self):
        return self


def play(client, load, target=TARGET):
    step = client.step(load)
    step.run_user()
    return step.close(target)


@pytest.mark.parametrize(("window", "requests"), [(3, 1), (10, 2), (20, 3)])
def test_a_short_window_does_not_bias_the_rates(window, requests):
    result = play(Scripted(), Load(users=1, seconds=window))
    figures = summarise([result])
    assert figures["requests"] == requests
    assert goodput([result], TARGET)["goodput_per_s"] == pytest.approx(1 / 7)
    assert figures["tokens_per_s"] == pytest.approx(13 / 7)
    assert [figures[name]["p95"] for name in ("ttft_ms", "tpot_ms", "gap_ms", "total_ms")] == [
        1e3,
        500,
        2e3,
        7e3,
    ]
    assert (figures["acceptance_rate"], figures["tokens_per_pass"]) == (0.5, 13 / 4)
    assert (
        goodput([result], Target(999, 600))["met_share"]
        == goodput([result], Target(2e3, 499))["met_share"]
        == 0
    )


@pytest.mark.parametrize("load", [Load(users=2, requests=2), Load(users=2, seconds=20)])
def test_workers_send_different_requests_and_their_rates_add_up(load):
    def stop_once_done(step, *_):
        if step.done.is_set():  # It goes on sending, since the other worker may not be done.
            step.stop()

    results, clients = [], [Scripted(stop_once_done) for _ in range(2)]
    for number, client in enumerate(clients):
        (step := client.step(load, Share([number], 2))).run_user()
        results.append(step.close(TARGET))
    assert not set.intersection(*({sample.prompt for sample in each.samples} for each in results))
    merged = merge(results, load)
    assert (goodput([merged], TARGET)["goodput_per_s"], merged.tokens_per_s) == pytest.approx((2 / 7, 26 / 7))


def test_an_error_is_a_miss_and_takes_its_time():
    def fail_once(step, request, chunk):
        if (request, chunk) == (0, 3):
            raise Unavailable("the queue is full")

    result = play(Scripted(fail_once), Load(users=1, requests=2))
    assert goodput([result], TARGET) == {"goodput_per_s": 1 / 14, "met_share": 0.5, "judged": 2}
    assert summarise([result])["errors"] == {"Unavailable: the queue is full": 1}


@pytest.mark.parametrize(("stall", "met_share", "left_out"), [(0, 1, 1), (60, 0.5, 0)])
def test_a_request_that_is_open_at_a_stop_is_a_miss_once_it_is_late(stall, met_share, left_out):
    def kill(step, request, chunk):
        if (request, chunk) == (1, 2):
            client.now += stall
            raise KeyboardInterrupt  # as locust kills a user

    step = (client := Scripted(kill)).step(Load())
    with pytest.raises(KeyboardInterrupt):
        step.run_user()
    result = step.close(TARGET)
    assert (goodput([result], TARGET)["met_share"], result.left_out) == (met_share, left_out)
    assert summarise([result])["errors"] == ({UNFINISHED: 1} if stall else {})
    assert result.seconds == (72 if stall else 7)


def test_users_start_apart_and_keep_up_the_load_until_the_last_scored_answer():
    release = threading.Event()

    def hold(step, request, chunk):
        if request == 1:  # the first user's scored request
            release.wait()
        elif request == 5:  # the second user has gone on without it
            release.set()
            step.done.wait()

    step = (client := Scripted(hold)).step(Load(users=2, seconds=1))
    users = [threading.Thread(target=step.run_user, daemon=True) for _ in range(2)]
    users[0].start()
    wait_for(lambda: client.now == 8)
    users[1].start()
    assert step.done.wait(10)
    assert [options["max_tokens"] for _, options in client.sent] == [1, 13, 7, 13, 13, 13]
    assert len(step.close(TARGET).samples) == 2


def test_only_the_traffic_is_seeded_and_no_prompt_is_sent_twice():
    traffic = read_plan().traffic
    first, again, other = ([RequestSequence(traffic, seed)[n] for n in range(40)] for seed in "001")
    assert [each.options for each in first] == [each.options for each in again]
    assert (
        [each.prompt for each in first] == [each.prompt for each in again] != [each.prompt for each in other]
    )
    assert not any("seed" in each.options for each in first)
    assert all(each.content.endswith(each.prompt.content) for each in first)
    assert len({each.content for each in first + again}) >= 79  # six random digits may meet once
    bare = RequestSequence(read_plan("--no-prefix").traffic, "0")[0]
    assert bare.content == bare.prompt.content


def test_a_short_stretch_is_close_to_the_mix():
    script = RequestSequence(read_plan().traffic, "0")
    requests = [script[n] for n in range(20)]
    tasks = Counter(each.task for each in requests)
    assert tasks == pytest.approx({"chat": 10, "summarization": 4, "rag": 4, "batch": 2}, abs=1)
    assert Counter(each.options["temperature"] for each in requests) == pytest.approx({0: 15, 0.7: 5}, abs=1)
    assert all(
        each.options.get("workload") == ("batch" if each.task == "batch" else None) for each in requests
    )
    slow = {"prompt": "1", "temperature": 0, "start_s": 0, "ttft_ms": 9e9, "error": ""}
    assert Sample(task="batch", **slow).meets(TARGET)
    assert not Sample(task="chat", **slow).meets(TARGET)


def test_arrivals_are_irregular_but_keep_the_rate_in_every_window():
    times = list(itertools.islice(arrivals(0.5, 10, "0"), 40))
    assert times == sorted(times) == list(itertools.islice(arrivals(0.5, 10, "0"), 40))
    assert Counter(time // 20 for time in times) == {-1: 10, 0: 10, 1: 10, 2: 10}
    assert len({round(b - a, 3) for a, b in itertools.pairwise(times)}) > 30


def test_options_become_steps():
    def loads(*flags, users=1):
        made = read_plan(*flags, users=users)
        assert pickle.loads(pickle.dumps(made)) == made
        return [(each.users, each.rate, each.seconds, each.requests) for each in made.loads]

    assert loads(users=5) == [(0, 0, None, None)]
    assert loads("--requests=3", users=5) == [(5, 0, None, 3)]
    assert loads("--steps=1, 4") == [(1, 0, 60, None), (4, 0, 60, None)]
    assert loads("--rate=2") == [(0, 2, None, None)]
    assert loads("--rate=1,2", "--step-time=9") == [(0, 1, 9, None), (0, 2, 9, None)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mix=chat,poems", "no prompt has the task 'poems'; there are chat"),
        ("--mix=chat=0", "every weight is 0"),
        ("--temperatures=nan", "--temperatures: should be a number from 0"),
        ("--tpot=50", "needs a number and a unit"),
        ("--tpot=2x", "only `specserve loadtest`"),
        ("--inputs=seed=1", "--inputs: takes speculation="),
        ("--steps=1 --rate=1", "give only one"),
        ("--requests=1 --rate=1", "goes with neither"),
        ("--steps=0", "--steps: should be a whole number above 0"),
    ],
)
def test_a_bad_option_names_the_cause(flags, message):
    with pytest.raises(BadSetting, match=message):
        read_plan(*flags.split())


def test_only_the_locust_file_loads_gevent():
    program = """
import socket, sys, specserve_client, specserve_client.load.plan, specserve.cli.loadtest
print(sorted({"locust", "gevent", "matplotlib"} & set(sys.modules)), socket.socket.__module__)
"""
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"[] socket"
