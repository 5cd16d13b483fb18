"""The gate's rules that need only the request. The runtime applies `load` and `context` as it decodes."""

from typing import NamedTuple

from specserve.core.config import Config, DrafterConfig
from specserve.core.errors import InvalidRequest


class Decision(NamedTuple):
    methods: tuple[str, ...]
    reason: str  # why a method was withheld; empty if none was

    @property
    def label(self) -> str:
        return "+".join(self.methods) or "off"


def decide(config: Config, speculation: str, num_draft_tokens: int | None, temperature: float) -> Decision:
    loaded = config.drafters
    if speculation not in ("auto", "off", *loaded):
        choices = ", ".join(["auto", "off", *loaded])
        raise InvalidRequest(f"speculation: {speculation[:40]!r} is not loaded; this server has {choices}")
    if speculation == "off" or num_draft_tokens == 0:
        return Decision((), "requested")
    if not loaded:
        return Decision((), "operator")
    named = speculation != "auto"
    overrides = named and config.allow_request_override
    candidates = [speculation] if named else loaded
    reasons = {method: _withhold(loaded[method], temperature, overrides) for method in candidates}
    allowed = tuple(method for method, reason in reasons.items() if not reason)
    return Decision(allowed, next(filter(None, reasons.values()), ""))


def _withhold(drafter: DrafterConfig, temperature: float, overrides: bool) -> str:
    if not drafter.enabled:
        return "operator"
    if temperature >= drafter.max_temperature and not overrides:
        return "temperature"
    return ""
