"""The controller's parts, each alone and with a fake clock."""

import itertools

import numpy as np
import pytest

from specserve.core.config import parse_config
from specserve.core.runtime import Request, Sampling
from specserve.policy.acceptance import Acceptance
from specserve.policy.budget import Budget, Offer, estimate_gain, spare_rows
from specserve.policy.controller import Controller
from specserve.policy.cost import PassCost
from specserve.policy.health import Pass
from support import FakeClock

CPU = {1: 0.110, 4: 0.115, 6: 0.127, 7: 0.170, 12: 0.245, 18: 0.365}
GPU = {1: 0.0100, 64: 0.0106, 128: 0.0130, 256: 0.0230}
GOOD, SLOW = Pass(4, 3, 1.0, 0.5), Pass(4, 1, 1.0, 2.0)


def request(temperature=0.0, **fields):
    return Request(id="", prompt=[0], max_tokens=9, sampling=Sampling(temperature=temperature), **fields)


def policy(ngram=None, **settings):
    return parse_config(
        {"model": "m", "speculative_config": {"method": "ngram", **(ngram or {})}, **settings}
    ).policy


def controller(ngram=None, **settings):
    return Controller(policy(ngram, **settings), FakeClock())


def feed(control, outcome, count, who=None):
    """Passes of a tenth of a second. `outcome` maps the depth allowed to a pass. Returns those depths."""
    who, depths = who or request(), []
    for _ in range(count):
        control.clock.now += 0.1
        depths.append(depth := control.limits(who, "ngram").depth)
        if depth:
            control.record(who, "ngram", outcome(depth) if callable(outcome) else outcome)
    return depths


def stages(depths):
    return [depth for depth, _ in itertools.groupby(depths)]


def test_a_step_in_the_curve_does_not_make_later_rows_look_free():
    assert PassCost({1: 89, 6: 119, 8: 135, 12: 313, 18: 330})(64) > 1000


def test_pass_cost_interpolates_extrapolates_and_drops_a_spike():
    cost = PassCost({1: 1.0, 2: 9.0, 4: 2.0, 8: 4.0})
    assert [cost(rows) for rows in (1, 2, 3, 6, 16, 10000)] == pytest.approx([1, 2, 2, 3, 8, 5000])


def test_pass_cost_follows_the_host_and_shrugs_off_a_stall():
    cost, truth = PassCost(CPU), {1: 0.200, 4: 0.200, 6: 0.205, 12: 0.250}  # memory has become slower
    for _, (rows, seconds) in itertools.product(range(150), truth.items()):
        cost.observe(rows, seconds)
    assert {rows: cost(rows) for rows in truth} == pytest.approx(truth, rel=0.04)
    cost.observe(4, 60.0)
    assert cost(4) < 0.22


@pytest.mark.parametrize("timings", [CPU, GPU])
def test_rows_are_allotted_as_well_as_by_trying_every_way(timings):
    rng, cost = np.random.default_rng(0), PassCost(timings)
    for _ in range(50):
        chains = [np.cumprod(rng.random(4) ** 0.3).tolist() for _ in range(3)]
        budget = Budget(cost, 3, rate := rng.uniform(3, 9) / cost(3))
        offers = [Offer(key % 2, chain) for key, chain in enumerate(chains)]
        worth = {
            counts: sum(sum(chain[:n]) for chain, n in zip(chains, counts, strict=True))
            - rate * cost(4 + sum(counts))
            for counts in itertools.product(range(5), repeat=3)
        }
        assert budget.allot(offers) == np.add(max(worth, key=worth.get), [0, 1, 0]).tolist()


def test_the_gain_falls_with_load_and_sooner_on_a_cpu():
    def gains(timings, level):
        return [estimate_gain(PassCost(timings), PassCost(level), 0.75, load, 15)[0] for load in (1, 4, 12)]

    one, four, twelve = gains(CPU, {1: 0.005, 12: 0.02})
    assert (one > 2, 1.1 < four < 1.4, twelve) == (True, True, 1)
    assert min(gains(GPU, {1: 0.0005, 12: 0.0006})) > 2


def test_background_work_gets_the_cheap_rows_and_always_one():
    assert [spare_rows(PassCost(CPU), rows, 99) for rows in (1, 6)] == [4, 1]
    assert spare_rows(PassCost(GPU), 8, 64) == 64


def test_acceptance_corrects_a_drafter_and_forgets():
    acceptance = Acceptance(now=0)
    for at in range(600):
        acceptance.observe(0.9, True, at % 3 == 0)
    assert (acceptance.chance(0.9), acceptance.optimistic) == pytest.approx((1 / 3, 0.38), abs=0.03)
    assert acceptance.chance(0.2) < 0.1  # it is taken to be as overconfident where nothing was seen yet
    acceptance.age(now=900)
    assert (acceptance.chance(0.9), acceptance.optimistic) == pytest.approx(
        (0.9, Acceptance(0).optimistic), abs=0.01
    )


def gate_states(control, loads):
    states = []
    for load in loads:
        control.clock.now += 0.1
        control.note_load(load)
        states.append(control.limits(request(overrides=True), "ngram").reason)
    return states


@pytest.mark.parametrize("limit", [1, 2, 8])
def test_a_trickle_over_the_limit_does_not_flap_the_gate_and_a_calm_reopens_it(limit):
    control = controller({"disable_by_batch_size": limit})
    states = gate_states(control, [limit] * 5 + ([limit + 1] + [limit] * 20) * 30 + [limit] * 40)
    assert stages(states) == ["", "load", ""]


def test_the_gate_opens_at_once_well_under_the_limit():
    assert gate_states(controller(), [8, 9, 8, 7, 6, 8]) == ["", "load", "load", "load", "", ""]


def test_the_window_rolls():
    control = controller(health={"window": 20})
    feed(control, Pass(4, 4, 1.0, 1.0), 30)
    feed(control, Pass(4, 2, 1.0, 1.0), 10)
    feed(control, Pass(0, 0, 1.0, 0.0), 5)
    feed(control, Pass(4, 0, 1.0, 1.0), 5)
    control.clock.now += 7
    ((lane, figures),) = control.lanes()
    assert lane == ("ngram", "interactive", "greedy")
    assert vars(figures) == pytest.approx(
        {
            "acceptance_rate": 20 / 60,
            "first_token_acceptance": 10 / 15,
            "tokens_per_pass": 35 / 15,
            "draft_length": 3,
            "draft_length_limit": 64,
            "speculation_gain": 40 / 35,
            "speculation_healthy": True,
            "speculation_window_passes": 20,
            "speculation_window_age_seconds": 7,
        }
    )


def test_losing_drafts_are_shortened_stopped_probed_and_come_back():
    control = controller({"num_speculative_tokens": 8})
    depths = feed(control, lambda depth: Pass(depth, 0, 1.0, 0.2 * depth), 3000)
    assert stages(depths)[:8] == [8, 4, 2, 1, 0, 1, 0, 1]
    assert 0.9 < depths[400:].count(0) / 2600 < 0.95
    assert control.limits(request(), "ngram").reason == "health"
    assert not control.lanes()[0].figures.speculation_healthy

    depths = feed(control, lambda depth: Pass(depth, depth, 1.0, 0.2 * depth), 1500)
    assert stages(depths)[-4:] == [1, 2, 4, 8]
    assert control.limits(request(), "ngram").reason == ""
    assert control.lanes()[0].figures.speculation_healthy


def test_drafts_that_lose_only_when_long_stay_short_and_on():
    control = controller({"num_speculative_tokens": 8})
    depths = feed(control, lambda depth: Pass(depth, 1, 1.0, 0.2 * depth), 3000)
    assert (set(depths), depths.count(4) > 2000) == ({8, 4}, True)


@pytest.mark.parametrize("enforce", [False, True])
def test_low_acceptance_that_pays_is_only_a_warning_unless_enforced(enforce):
    control, turns = controller(health={"enforce": enforce}), itertools.cycle([1, 0])
    depths = feed(control, lambda depth: Pass(min(depth, 2), next(turns), 1.0, 0.1), 500)
    assert (0 in depths, control.lanes()[0].figures.speculation_healthy) == (enforce, False)


@pytest.mark.parametrize(
    "other", [{"temperature": 0.9}, {"workload": "rag"}, {"overrides": True}, {"num_draft_tokens": 9}]
)
def test_other_traffic_cannot_switch_a_class_off(other):
    control = controller(workloads={"rag": {}})
    for _ in range(600):
        feed(control, SLOW, 2, request(**other))
        assert feed(control, Pass(1, 1, 1.0, 0.9), 1) == [15]


def test_naming_the_method_overrides_health_but_not_the_operator():
    control = controller()
    feed(control, SLOW, 400)
    assert (
        control.limits(request(), "ngram").depth,
        control.limits(request(overrides=True), "ngram")[:2],
    ) == (0, (15, 1))
    for changes in (
        {"speculation": "off"},
        {"ngram": {"enabled": False}},
        {"workloads": {"interactive": {"enabled": False}}},
    ):
        control.update_policy(policy(**changes))
        assert control.limits(request(overrides=True), "ngram").reason == "operator"
    control.update_policy(policy({"num_speculative_tokens": 3}))  # the old verdict was about other drafts
    assert feed(control, GOOD, 1) == [3]


def test_reading_prompts_counts_against_the_gain():
    control = controller()
    control.charge(request(), "ngram", 25.0)
    feed(control, GOOD, 10)
    assert control.lanes()[0].figures.speculation_gain == pytest.approx(1)


def test_a_probe_is_not_failed_by_a_long_prompt():
    control = controller()
    feed(control, SLOW, 400)
    control.charge(request(), "ngram", 100.0)
    assert feed(control, Pass(1, 1, 1.0, 0.1), 400)[-80:] == [1] * 80


def test_a_cleared_window_is_still_reported():
    control = controller()
    feed(control, SLOW, 400)
    control.update_policy(policy({"enabled": False}))
    ((_, figures),) = control.lanes()
    assert (figures.speculation_healthy, figures.speculation_gain, figures.speculation_window_passes) == (
        True,
        None,
        0,
    )
