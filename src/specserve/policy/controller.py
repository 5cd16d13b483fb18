"""The gate's rules that change while a request decodes: the operator's switch, load and health.

Whoever runs the step loop has one controller, and tells it the load and what each draft came to.
"""

import threading
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import NamedTuple

from specserve.core.config import Policy
from specserve.core.errors import ConfigError
from specserve.core.methods import DYNAMIC, Choices
from specserve.core.runtime import Lane, LaneStatus, Request
from specserve.policy.acceptance import MOST_SCOPES, Acceptance
from specserve.policy.health import Health, Pass

_LONGEST_DYNAMIC = 15
_CALM_SECONDS = 5  # A shut gate opens once the load has been within the limit for so long.

Clock = Callable[[], float]


class DraftLimits(NamedTuple):
    depth: int  # This is the deepest draft, and 0 if the method is withheld.
    min_depth: int = 0  # So many levels are drafted whatever they cost.
    is_fixed: bool = False  # If so, `min_depth` is `depth`, and no measurement shapes the draft.
    reason: str = ""  # why it is withheld, or cut short
    max_nodes: int | None = None  # With `is_fixed`, the draft is a tree of so many, and without this a chain.
    choices: Choices = ()  # a fixed tree, which `depth` may cut short

    def within(self, room: int) -> "DraftLimits":
        return self._replace(depth=min(self.depth, room), min_depth=min(self.min_depth, room))


class LoadGate:
    """Shuts above the limit. It opens a quarter below, or after a calm, so that it cannot flap."""

    def __init__(self) -> None:
        self._is_open = True
        self._calm_since: float | None = None

    def update(self, load: int, limit: int, now: float) -> bool:
        """Whether it is open."""
        if load > limit:
            self._is_open, self._calm_since = False, None
        elif not self._is_open:
            self._calm_since = now if self._calm_since is None else self._calm_since
            self._is_open = load <= limit - max(1, limit // 4) or now - self._calm_since >= _CALM_SECONDS
        return self._is_open


class Controller:
    """Safe to call from any thread."""

    def __init__(
        self, policy: Policy, clock: Clock = time.perf_counter, max_depths: Mapping[str, int] | None = None
    ) -> None:
        """`max_depths` has the methods that can draft only so far."""
        self._max_depths = max_depths or {}
        self.policy = policy
        self.clock = clock
        self._lock = threading.Lock()
        self._gates = {method: LoadGate() for method in policy.drafters}
        self._load = 0
        self._health: dict[Lane, Health] = {}
        self._acceptance = lru_cache(MOST_SCOPES)(lambda *key: Acceptance(clock()))

    def update_policy(self, policy: Policy) -> None:
        """A verdict that was reached under other settings no longer holds, so its window starts afresh."""
        with self._lock:
            if set(policy.drafters) != set(self._gates):
                raise ConfigError(
                    f"speculative_config: the loaded methods are {', '.join(self._gates) or 'none'}"
                )
            for method, most in self._max_depths.items():
                if policy.drafters[method].length > most:
                    raise ConfigError(f"{method} num_speculative_tokens: the heads reach a depth of {most}")
            old, self.policy = self.policy, policy
            self._gates |= {
                method: LoadGate()
                for method, entry in policy.drafters.items()
                if entry != old.drafters[method]
            }
            for lane in self._health:
                if (policy.health, policy.drafters[lane.method]) != (old.health, old.drafters[lane.method]):
                    self._health[lane] = Health(policy.health, self.clock())

    def note_load(self, load: int) -> None:
        with self._lock:
            now = self.clock()
            self._load = load
            for method in self._gates:
                self._is_open(method, now)

    def limits(self, request: Request, method: str) -> DraftLimits:
        with self._lock:
            if not self.policy.is_enabled(method, request.workload):
                return DraftLimits(0, reason="operator")
            if not self._is_open(method, self.clock()):
                return DraftLimits(0, reason="load")
            entry = self.policy.drafters[method]
            length = request.num_draft_tokens or entry.length
            depth = _LONGEST_DYNAMIC if length == DYNAMIC else length
            depth = min(depth, self._max_depths.get(method, depth), entry.max_tree_nodes or depth)
            depth = min(depth, request.most_draft_tokens or depth)
            depth = min(depth, entry.length) if entry.choices else depth
            limit = depth if request.overrides else min(depth, self._of(request, method).limit(self.clock()))
            least = int(request.overrides) if length == DYNAMIC else limit
            reason = "health" if limit < depth else ""
            return DraftLimits(limit, least, length != DYNAMIC, reason, entry.max_tree_nodes, entry.choices)

    def acceptance(self, request: Request, method: str) -> Acceptance:
        """Each cache scope has its own, so that no client's drafts are judged by another's text.

        Seeded requests are apart, since shared noise is accepted at another rate than free draws.
        """
        lane = request.lane(method)
        is_seeded = lane.sampling == "sampled" and request.sampling.seed is not None
        with self._lock:
            acceptance = self._acceptance(request.cache_salt, lane, is_seeded)
            acceptance.age(self.clock())
            return acceptance

    def charge(self, request: Request, method: str, seconds: float) -> None:
        if not request.is_dictated:
            with self._lock:
                self._of(request, method).charge(seconds)

    def record(self, request: Request, method: str, one: Pass) -> None:
        with self._lock:
            self._of(request, method).record(self.clock(), one, is_evidence=not request.is_dictated)

    def lanes(self) -> tuple[LaneStatus, ...]:
        with self._lock:
            now = self.clock()
            return tuple(LaneStatus(lane, health.figures(now)) for lane, health in self._health.items())

    def _is_open(self, method: str, now: float) -> bool:
        return self._gates[method].update(self._load, self.policy.drafters[method].disable_by_batch_size, now)

    def _of(self, request: Request, method: str) -> Health:
        lane = request.lane(method)
        if lane not in self._health:
            self._health[lane] = Health(self.policy.health, self.clock())
        return self._health[lane]
