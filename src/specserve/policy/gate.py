"""The gate's rules that need only the request. The runtime applies the others as it decodes."""

from typing import NamedTuple

from specserve.core.config import HEADS, INTERACTIVE, Config, DrafterConfig
from specserve.core.errors import InvalidRequest
from specserve.core.options import Sampling


class Decision(NamedTuple):
    methods: tuple[str, ...]
    reason: str  # why a method was withheld; empty if none was
    overrides: bool = False

    @property
    def label(self) -> str:
        return "+".join(self.methods) or "off"


class Wishes(NamedTuple):
    """What the gate reads of a request."""

    speculation: str = "auto"
    num_draft_tokens: int | None = None
    sampling: Sampling = Sampling()
    return_log_probs: bool = False
    workload: str = INTERACTIVE
    steers_words: bool = False  # it bans or biases some


def decide(config: Config, wishes: Wishes) -> Decision:
    loaded, speculation = config.drafters, wishes.speculation
    if speculation not in ("auto", "off", *loaded):
        choices = ", ".join(["auto", "off", *loaded])
        raise InvalidRequest("speculation", f"{speculation[:40]!r} is not loaded; this server has {choices}")
    if wishes.workload not in config.workloads:
        choices = ", ".join(config.workloads)
        raise InvalidRequest(
            "workload", f"{wishes.workload[:40]!r} is not a class; this server has {choices}"
        )
    if speculation == "off" or wishes.num_draft_tokens == 0:
        return Decision((), "requested")
    if not loaded:
        return Decision((), "operator")
    overrides = speculation != "auto" and config.allow_request_override
    # A class without methods is judged on them all, which gives the reason why it has none.
    candidates = (
        (config.workloads[wishes.workload].methods or loaded) if speculation == "auto" else [speculation]
    )
    reasons = {
        method: _withhold(config, loaded[method], wishes, overrides)
        for method in candidates
        if method in loaded
    }
    if not reasons:
        return Decision((), "operator")
    allowed = tuple(method for method, reason in reasons.items() if not reason)
    if config.runtime == "tensorrt_llm" and allowed:
        # Heads live in engines of their own, so the first allowed method decides where the request goes.
        allowed = allowed[:1] if allowed[0] in HEADS else tuple(each for each in allowed if each not in HEADS)
    return Decision(allowed, next(filter(None, reasons.values()), ""), overrides)


def _withhold(config: Config, drafter: DrafterConfig, wishes: Wishes, overrides: bool) -> str:
    temperature, workload = wishes.sampling.temperature, config.workloads[wishes.workload]
    if not config.policy.is_enabled(drafter.method, wishes.workload):
        return "operator"
    if workload.methods is not None and drafter.method not in workload.methods and not overrides:
        return "workload"
    if drafter.method == "medusa" and temperature > 0:
        return "temperature"
    if temperature >= (workload.max_temperature or drafter.max_temperature) and not overrides:
        return "temperature"
    if config.runtime == "tensorrt_llm" and not _tensorrt_honours(drafter, wishes):
        return "options"
    return ""


def _tensorrt_honours(drafter: DrafterConfig, wishes: Wishes) -> bool:
    sampling = wishes.sampling
    # Head engines drop these without an error. In a round of drafts they would start afresh, or be refused.
    if sampling.is_penalised or sampling.min_tokens or wishes.return_log_probs or wishes.steers_words:
        return False
    if drafter.method in HEADS:  # always greedy, and always at the depth that was built
        return sampling.temperature == 0 and wishes.num_draft_tokens in (None, drafter.tree_depth)
    # A seed's random state restarts with each round, and top-p cuts differently in a request with drafts.
    return sampling.temperature == 0 or (sampling.seed is None and sampling.top_p == 1)
