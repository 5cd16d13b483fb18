"""Whether one method's drafts help one kind of traffic, and what to do while they do not."""

from collections import deque
from operator import add, sub
from typing import NamedTuple

from specserve.core.config import HealthConfig
from specserve.core.methods import MAX_DRAFT_TOKENS
from specserve.core.runtime import HealthFigures

_LOSING = 0.95  # A gain between this and 1 is within the noise of the measurement.
_TRIAL_PASSES = 100  # A length is judged after so many.
_PROBE_PASSES = 25


class Pass(NamedTuple):
    """One request's part in one target pass."""

    drafted: int
    accepted: int
    plain_seconds: float  # what one token would have cost without drafts, at this load
    extra_seconds: float  # what drafting and verifying added


class _Sums(NamedTuple):
    drafts: float = 0
    first_accepted: float = 0
    drafted: float = 0
    accepted: float = 0
    plain_seconds: float = 0  # what the emitted tokens would have taken without drafts
    seconds: float = 0


class _Window:
    def __init__(self) -> None:
        self._entries: deque[_Sums] = deque()
        self.sums = _Sums()

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def gain(self) -> float | None:
        """None while plain decoding has not been timed."""
        plain, spent = self.sums.plain_seconds, self.sums.seconds
        return plain / spent if min(plain, spent) > 1e-9 else None

    def add(self, entry: _Sums, size: int) -> None:
        self._entries.append(entry)
        self.sums = _Sums(*map(add, self.sums, entry))
        while len(self._entries) > size:
            self.sums = _Sums(*map(sub, self.sums, self._entries.popleft()))

    def is_under(self, settings: HealthConfig, passes: int) -> bool:
        """Whether first tokens are accepted too rarely, going by drafts in a quarter of `passes` at least."""
        drafts = self.sums.drafts
        return 4 * drafts >= passes and self.sums.first_accepted < settings.min_acceptance_rate * drafts


class Health:
    """Failing drafts are halved in length, down to none. After a pause, they may grow again."""

    def __init__(self, settings: HealthConfig, now: float) -> None:
        self.settings = settings
        self._limit = MAX_DRAFT_TOKENS
        self._window = _Window()
        self._evidence = _Window()  # It has the passes since the limit last changed.
        self._changed_at = self._recorded_at = now
        self._debt = 0.0

    def limit(self, now: float) -> int:
        """The longest draft allowed now."""
        return self._limit or int(self._has_rested(now))  # A probe is one token long.

    def charge(self, seconds: float) -> None:
        """Time that a drafter spent on a prompt. It counts against the next pass."""
        self._debt += seconds

    def record(self, now: float, one: Pass, is_evidence: bool = True) -> None:
        """A pass whose draft the client dictated is shown, but is no evidence: it must not hurt others."""
        saved, spent = (1 + one.accepted) * one.plain_seconds, one.plain_seconds + one.extra_seconds
        bare = _Sums(one.drafted > 0, one.accepted > 0, one.drafted, one.accepted, saved, spent)
        entry = bare._replace(seconds=spent + self._debt)
        self._debt, self._recorded_at = 0.0, now
        self._window.add(entry, self.settings.window)
        if is_evidence:
            # A short trial of short drafts could never repay the reading of a long prompt.
            self._evidence.add(entry if self._limit == MAX_DRAFT_TOKENS else bare, self.settings.window)
            self._judge(now)

    def figures(self, now: float) -> HealthFigures:
        sums = self._window.sums
        is_under = self._window.is_under(self.settings, min(self.settings.window, _TRIAL_PASSES))
        return HealthFigures(
            acceptance_rate=sums.accepted / sums.drafted if sums.drafts else None,
            first_token_acceptance=sums.first_accepted / sums.drafts if sums.drafts else None,
            tokens_per_pass=1 + sums.accepted / sums.drafts if sums.drafts else None,
            draft_length=sums.drafted / max(1, len(self._window)),
            draft_length_limit=self._limit,
            speculation_gain=self._window.gain,
            speculation_healthy=self._limit == MAX_DRAFT_TOKENS and not is_under,
            speculation_window_passes=len(self._window),
            speculation_window_age_seconds=now - self._recorded_at,
        )

    def _judge(self, now: float) -> None:
        evidence, settings = self._evidence, self.settings
        needed = min(settings.window, _TRIAL_PASSES if self._limit else _PROBE_PASSES)
        if len(evidence) < needed:
            return
        length = min(self._limit, evidence.sums.drafted / max(1, evidence.sums.drafts))
        if (evidence.gain or 1) < _LOSING or (settings.enforce and evidence.is_under(settings, needed)):
            self._change(now, max(1, round(length / 2)) if length > 1 else 0)
        elif not self._limit:
            self._change(now, 1)
        elif self._limit < MAX_DRAFT_TOKENS and self._has_rested(now):
            binds = length > self._limit / 2 and self._limit < 4
            self._change(now, 2 * self._limit if binds else MAX_DRAFT_TOKENS)

    def _change(self, now: float, limit: int) -> None:
        self._limit, self._changed_at, self._evidence = limit, now, _Window()

    def _has_rested(self, now: float) -> bool:
        return now - self._changed_at >= self.settings.probe_seconds
