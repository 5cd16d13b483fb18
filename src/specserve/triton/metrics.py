"""Publishes specserve's metrics on Triton's own /metrics. docs/operations.md explains each.

Counts are gathered in Python and handed over when a request ends, and once a second. Each update is a call to
Triton's process, and two at once crash Triton 2.51, so all are made under one lock.

What the proxy, the gateway or `ensemble` refuses never reaches `spec_decode`, and so is not counted. A lane's
series for requests start with its first request, which Prometheus's `rate` therefore misses.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import triton_python_backend_utils as pb_utils

from specserve.core.config import Config
from specserve.core.errors import InvalidRequest, Unavailable
from specserve.core.runtime import DraftCounts, Lane, Status
from specserve.frontend.generation import Chunk, Generation
from specserve.triton.metrics_lock import MetricsLock

_DRAFTS, _DRAFTED, _ACCEPTED = (
    f"spec_decode_num_{n}_total" for n in ("drafts", "draft_tokens", "accepted_tokens")
)
_BY_POSITION = "spec_decode_num_accepted_tokens_per_pos_total"
_FIRST_TOKEN, _PER_TOKEN = "time_to_first_token_seconds", "time_per_output_token_seconds"
_BUCKETS = {
    _FIRST_TOKEN: [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160],
    _PER_TOKEN: [0.001, 0.002, 0.004, 0.007, 0.01, 0.015, 0.025, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5],
}
_HELP = {
    _DRAFTS: "Target passes that verified a draft",
    _DRAFTED: "Drafted tokens; a tree counts its depth",
    _ACCEPTED: "Drafted tokens that were emitted",
    _BY_POSITION: "Drafted tokens that were emitted, by their position in the draft from 0",
    "gate_decisions_total": "Requests by the reason for which drafts were withheld, or none",
    "generation_tokens_total": "Output tokens",
    "requests_finished_total": "Requests by outcome",
    _FIRST_TOKEN: "From a request's arrival to its first token",
    _PER_TOKEN: "A request's mean time for each token after its first response",
    "acceptance_rate": "Accepted over drafted tokens, in the rolling window",
    "first_token_acceptance": "Share of drafts whose first token was accepted, in the rolling window",
    "tokens_per_pass": "Tokens from a pass that verified a draft, in the rolling window",
    "draft_length": "Mean draft length, empty drafts included, in the rolling window",
    "draft_length_limit": "The longest draft that health allows; 0 while the class is switched off",
    "speculation_gain": "Throughput over plain decoding's, in the rolling window",
    "speculation_healthy": "0 if first-token acceptance is under the threshold, or drafts are limited",
    "speculation_window_passes": "Passes in the rolling window",
    "speculation_window_age_seconds": "Time since the window's latest pass",
    "requests_running": "Requests that the engines are working on",
    "requests_waiting": "Requests in the queue",
    "config_reload_successful": "0 while the configuration file holds a change that was refused",
}

_Labels = tuple[tuple[str, str], ...]


def _labels(lane: Lane, **more: object) -> _Labels:
    return tuple((name, str(value)) for name, value in (lane._asdict() | more).items())


class Metrics:
    def __init__(self) -> None:
        self._lock = threading.Lock()  # It is held for every call to Triton.
        self._pending_lock = threading.Lock()
        self._pending: Counter[tuple[str, _Labels]] = Counter()
        self._families: dict[str, Any] = {}
        self._series: dict[tuple[str, _Labels], Any] = {}
        self._is_closed = False
        self._metrics_lock = MetricsLock()
        # Updates wait here until this instance has the metrics lock.
        self._held: deque[tuple[str, _Labels, float]] = deque(maxlen=100_000)

    def watch(self, generation: Generation, arrived: float) -> Iterator[Chunk]:
        """Counts what the client is told. The counters have it all before the last response is sent."""
        request, before, outcome = generation.request, DraftCounts(), "cancelled"
        own = _labels(request.lane(generation.decision.label))
        first: Chunk | None = None
        for chunk in generation:
            self._count_pass(chunk, before, own, request.lane(chunk.method))
            before = chunk.counts
            if first is None:
                first, first_at = chunk, time.monotonic()
                self._update(_FIRST_TOKEN, own, first_at - arrived)
            if chunk.finish_reason:
                if later := chunk.num_output_tokens - first.num_output_tokens:
                    self._update(_PER_TOKEN, own, (time.monotonic() - first_at) / later)
                self._update("gate_decisions_total", (*own, ("reason", chunk.gate_reason or "none")), 1)
                self.count_end(outcome := "length" if chunk.finish_reason == "length" else "stop")
            yield chunk
        if outcome == "cancelled":
            self.count_end(outcome)

    def count_end(self, outcome: str) -> None:
        self._flush()
        self._update("requests_finished_total", (("outcome", outcome),), 1)

    def count_failure(self, error: Exception) -> None:
        outcomes: dict[type[Exception], str] = {InvalidRequest: "invalid", Unavailable: "unavailable"}
        self.count_end(outcomes.get(type(error), "error"))

    def declare(self, config: Config) -> None:
        """Starts counters at 0, since Prometheus sees no rise in a series' first sample."""
        for outcome in ("stop", "length", "cancelled", "invalid", "unavailable", "error"):
            self._update("requests_finished_total", (("outcome", outcome),), 0)
        for workload, settings in config.workloads.items():
            for method in config.drafters if settings.methods is None else settings.methods:
                for lane in (Lane(method, workload, "greedy"), Lane(method, workload, "sampled")):
                    for name in (_DRAFTS, _DRAFTED, _ACCEPTED):
                        self._update(name, _labels(lane), 0)
                    self._update(_BY_POSITION, _labels(lane, position=0), 0)

    def show_status(self, status: Status) -> None:
        self._flush()
        self._update("requests_running", (), status.running)
        self._update("requests_waiting", (), status.waiting)
        for lane, figures in status.lanes:
            for name, value in asdict(figures).items():
                self._update(name, _labels(lane), float("nan") if value is None else value)

    def show_reload(self, is_successful: bool) -> None:
        self._update("config_reload_successful", (), is_successful)

    def close_if_replaced(self) -> None:
        """Deletes the metrics if a newer instance of the model is waiting to publish its own."""
        with self._lock:
            is_outdated = self._metrics_lock.is_wanted()
        if is_outdated:
            self.close()

    def close(self) -> None:
        """A series must go before its family, and both before the stub."""
        with self._lock:
            self._is_closed = True
            self._series.clear()
            self._families.clear()
            self._metrics_lock.release()

    def _count_pass(self, chunk: Chunk, before: DraftCounts, own: _Labels, lane: Lane) -> None:
        with self._pending_lock:
            self._pending["generation_tokens_total", own] += len(chunk.token_ids)
            if drafted := chunk.counts.drafted - before.drafted:
                labels, accepted = _labels(lane), chunk.counts.accepted - before.accepted
                for name, count in (_DRAFTS, 1), (_DRAFTED, drafted), (_ACCEPTED, accepted):
                    self._pending[name, labels] += count
                for at in range(accepted):
                    self._pending[_BY_POSITION, (*labels, ("position", str(at)))] += 1

    def _flush(self) -> None:
        # The lock is held throughout, or a request could end while another thread still holds its counts.
        with self._lock:
            with self._pending_lock:
                pending, self._pending = self._pending, Counter()
            for (name, labels), count in pending.items():
                self._send(name, labels, count)

    def _update(self, name: str, labels: _Labels, value: float) -> None:
        with self._lock:
            self._send(name, labels, value)

    def _send(self, name: str, labels: _Labels, value: float) -> None:
        self._held.append((name, labels, value))
        while self._held and not self._is_closed and self._metrics_lock.acquire():
            self._publish(*self._held.popleft())

    def _publish(self, name: str, labels: _Labels, value: float) -> None:
        kind = "HISTOGRAM" if name in _BUCKETS else "COUNTER" if name.endswith("_total") else "GAUGE"
        if name not in self._families:
            self._families[name] = pb_utils.MetricFamily(
                name=f"specserve_{name}", description=_HELP[name], kind=getattr(pb_utils.MetricFamily, kind)
            )
        if (name, labels) not in self._series:
            buckets = {"buckets": _BUCKETS[name]} if name in _BUCKETS else {}
            self._series[name, labels] = self._families[name].Metric(labels=dict(labels), **buckets)
        action = {"HISTOGRAM": "observe", "COUNTER": "increment", "GAUGE": "set"}[kind]
        getattr(self._series[name, labels], action)(float(value))
