"""Plans a whole test from the locust file's options, or from the file that `specserve loadtest` hands it."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, dataclass
from typing import Self

from specserve_client.load import BadSetting
from specserve_client.load.figures import Target
from specserve_client.load.options import (
    add_traffic_options,
    items,
    limit,
    number,
    read_inputs,
    read_traffic,
    whole,
)
from specserve_client.load.prompts import Prompt
from specserve_client.load.step import Load
from specserve_client.load.traffic import Traffic

_STEP_SECONDS = 60.0


@dataclass(frozen=True)
class Plan:
    traffic: Traffic
    loads: list[Load]
    timeout: float

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        values = json.loads(text)
        loads = [Load(**load) for load in values["loads"]]
        return cls(Traffic.from_json(values["traffic"]), loads, values["timeout"])


def add_options(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--ttft", default="5s", metavar="TIME", help="the target time to first token (default: 5s)")
    add("--tpot", default="200ms", metavar="TIME", help="the target time per output token (default: 200ms)")
    add("--steps", default="", metavar="N,N", help="user counts, one after another")
    add("--rate", default="", metavar="R,R", help="arrivals a second in place of users; several make steps")
    add("--step-time", default="", metavar="SECONDS", help=f"each step's window (default: {_STEP_SECONDS:g})")
    add("--inputs", default="", metavar="K=V,...", help="sets speculation, num_draft_tokens or workload")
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
        sizes = [(0, number("--rate", text)) for text in items("--rate", options.rate)]
    elif options.steps:
        sizes = [(whole("--steps", text), 0.0) for text in items("--steps", options.steps)]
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
