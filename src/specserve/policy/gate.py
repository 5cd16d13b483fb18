"""Applies the gate's rules that need only the request. The runtime applies the others as it decodes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from specserve.core.config import Config
from specserve.core.errors import InvalidRequest
from specserve.core.methods import DrafterConfig
from specserve.core.runtime import MethodSupport, Request


class Decision(NamedTuple):
    methods: tuple[str, ...]
    reason: str  # It says why a method was withheld, and is empty if none was.
    overrides: bool = False

    @property
    def label(self) -> str:
        return "+".join(self.methods) or "off"


def decide(
    config: Config,
    request: Request,
    drafting: Mapping[str, MethodSupport] | None = None,
    speculation: str = "auto",
    num_draft_tokens: int | None = None,
) -> Decision:
    """`drafting` is from the runtime's `Capabilities`. The last two arguments are the client's inputs."""
    loaded = config.drafters
    if speculation not in ("auto", "off", *loaded):
        choices = ", ".join(["auto", "off", *loaded])
        raise InvalidRequest("speculation", f"{speculation[:40]!r} is not loaded; this server has {choices}")
    if (workload := request.workload) not in config.workloads:
        choices = ", ".join(config.workloads)
        raise InvalidRequest("workload", f"{workload[:40]!r} is not a class; this server has {choices}")
    if speculation == "off" or num_draft_tokens == 0:
        return Decision((), "requested")
    overrides = speculation != "auto" and config.allow_request_override
    # A class without methods is judged on them all, which gives the reason why it has none.
    candidates = (config.workloads[workload].methods or loaded) if speculation == "auto" else [speculation]
    reasons = {}
    for method in (each for each in candidates if each in loaded):
        drafter = loaded[method]
        can_draft = drafting is None or _honours(drafting.get(method), drafter, request, num_draft_tokens)
        reasons[method] = _withhold(config, drafter, request, overrides) or ("" if can_draft else "options")
    if not reasons:
        return Decision((), "operator")
    allowed = [method for method, reason in reasons.items() if not reason]
    # A request runs on one engine, so its first allowed method decides which others can join.
    shared = [method for method in allowed if not (drafting and drafting[method].has_own_engine)]
    allowed = shared if shared[:1] == allowed[:1] else allowed[:1]
    return Decision(tuple(allowed), next(filter(None, reasons.values()), ""), overrides)


def _withhold(config: Config, drafter: DrafterConfig, request: Request, overrides: bool) -> str:
    temperature, workload = request.sampling.temperature, config.workloads[request.workload]
    if not config.policy.is_enabled(drafter.method, request.workload):
        return "operator"
    if workload.methods is not None and drafter.method not in workload.methods and not overrides:
        return "workload"
    limit = math.inf if overrides else workload.max_temperature
    return "" if drafter.drafts_at(temperature, limit) else "temperature"


def _honours(
    support: MethodSupport | None, drafter: DrafterConfig, request: Request, depth: int | None
) -> bool:
    if not support or (support.has_own_engine and depth not in (None, drafter.tree_depth)):
        return False
    return not request.options_outside(support.sampled if request.sampling.temperature else support.greedy)
