"""A whole test: from the locust file's options, or pickled for it by `specserve loadtest`."""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import NamedTuple

from specserve_client.load import BadSetting
from specserve_client.load.figures import Target
from specserve_client.load.options import (
    add_flag,
    add_traffic_options,
    limit,
    listed,
    number,
    read_inputs,
    read_traffic,
    whole,
)
from specserve_client.load.prompts import Prompt
from specserve_client.load.step import Load
from specserve_client.load.traffic import Traffic

_STEP_SECONDS = 60.0


class Plan(NamedTuple):
    traffic: Traffic
    loads: list[Load]
    timeout: float


def add_options(parser: ArgumentParser) -> None:
    add = partial(add_flag, parser)
    add("--ttft TIME", "the target for time to first token", "5s")
    add("--tpot TIME", "the target for time per output token", "200ms")
    add("--steps N,N", "user counts, one after another", "")
    add("--rate R,R", "arrivals a second in place of users; several make steps", "")
    add("--step-time SECONDS", f"each step's window (default: {_STEP_SECONDS:g})", "")
    add("--inputs K=V,...", "speculation, num_draft_tokens or workload, for all requests", "")
    add_traffic_options(parser)


def read_target(options: Namespace) -> Target:
    ttft, tpot = limit("--ttft", options.ttft), limit("--tpot", options.tpot)
    if ttft.is_relative or tpot.is_relative:
        raise BadSetting("--ttft and --tpot: give ms or s; only `specserve loadtest` measures multiples")
    return Target(ttft.value, tpot.value)


def read_plan(options: Namespace, prompts: list[Prompt], is_built_in: bool) -> Plan:
    users = options.num_users or 1
    if sum([users > 1, bool(options.steps), bool(options.rate)]) > 1:
        raise BadSetting("--users, --steps and --rate each set the load, so give only one")
    if options.requests and (options.rate or options.step_time):
        raise BadSetting("--requests goes with neither --rate nor --step-time")
    requests = whole("--requests", options.requests) if options.requests else None
    seconds = number("--step-time", options.step_time) if options.step_time else None
    if options.rate:
        sizes = [(0, rate) for rate in listed(number, "--rate", options.rate)]
    elif options.steps:
        sizes = [(count, 0.0) for count in listed(whole, "--steps", options.steps)]
    else:
        sizes = [(users if seconds or requests else 0, 0.0)]
    if (options.steps or len(sizes) > 1) and not requests:
        seconds = seconds or _STEP_SECONDS
    inputs = read_inputs("--inputs", options.inputs)
    return Plan(
        read_traffic(options, prompts, is_built_in),
        [Load(count, rate, seconds, requests, inputs, options.traffic_seed) for count, rate in sizes],
        number("--timeout", options.timeout),
    )
