"""The side of a locust test that sends requests: each worker process, or the only process."""

import json
import logging
import os
import time
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import gevent.event

from specserve_client import Client, ClientError
from specserve_client.load import BadSetting
from specserve_client.load.figures import Figures, Sample, Target
from specserve_client.load.prompts import Prompt
from specserve_client.load.step import Load, Share, Step
from specserve_client.load.traffic import Traffic

ORDER, REPLY = "specserve_order", "specserve_reply"  # Each of these messages of locust's holds JSON.

log = logging.getLogger("specserve")


class Worker:
    """An order names one of `connect`, `run` and `close`, and gets one reply."""

    def __init__(self, environment: Any) -> None:
        self.step: Step | None = None
        self.changed = gevent.event.Event()
        self._environment = environment
        self._client: Client | None = None
        environment.runner.register_message(
            ORDER, lambda msg, **_: gevent.spawn(self._obey, *json.loads(msg.data))
        )

    def stopping(self, **_: object) -> None:
        """A worker that is stopped by a signal still hands in its requests."""
        if self.step:
            self._obey("close", {"is_last": True})

    def _obey(self, name: str, arguments: Figures) -> None:
        orders: dict[str, Any] = {"connect": self._connect, "run": self._run, "close": self._close}
        try:
            reply = orders[name](**arguments)
        except ClientError as error:
            reply = {"error": str(error)}
        except Exception:  # The master would otherwise wait for ever.
            log.exception("the order %s failed", name)
            reply = {"error": "the test failed"}
        if reply is not None:
            self._environment.runner.send_message(REPLY, json.dumps([name, reply]))

    def _connect(self, hosts: list[str], timeout: float, target: list[float], traffic: Figures) -> Figures:
        host, first_host = hosts
        if os.environ.get("SPECSERVE_API_KEY") and host != first_host:  # The web page has no login.
            raise BadSetting(f"SPECSERVE_API_KEY is sent only to {first_host}, the --host at the start")
        traffic["prompts"] = [Prompt(**each) for each in traffic["prompts"]]
        traffic["temperatures"] = {float(text): weight for text, weight in traffic["temperatures"].items()}
        self._traffic, self._target = Traffic(**traffic), Target(*target)
        self._protocol = "HTTP" if host.startswith(("http://", "https://")) else "gRPC"
        if self._client:
            self._client.close()
        # All users share a channel: under gevent each channel takes a thread, from a pool of ten.
        self._client = Client(host, timeout=timeout)
        self._client.info(timeout=min(timeout, 10))
        return {}

    def _run(self, load: Figures, share: tuple[list[int], int]) -> Figures | None:
        assert self._client
        step = self.step = Step(self._client, self._traffic, Load(**load), self._record, Share(*share))
        self.changed.set()
        self.changed = gevent.event.Event()
        while self.step is step and not step.done.wait(1):
            pass
        return {} if self.step is step else None

    def _close(self, is_last: bool) -> Figures | None:
        step, self.step = self.step, None
        if not (step and self._client):
            return None
        step.stop()
        deadline = time.monotonic() + is_last * (self._environment.stop_timeout or 0)
        while not step.is_idle and time.monotonic() < deadline:
            gevent.sleep(0.05)
        reply = {"result": asdict(step.close(self._target)), "has_tokens": step.has_tokens}
        if not is_last:
            with suppress(ClientError):  # When this returns, the step's requests are gone.
                self._client.generate("Hello", max_tokens=1, speculation="off")
        return reply

    def _record(self, sample: Sample) -> None:
        self._environment.events.request.fire(
            request_type=self._protocol,
            name=sample.task,
            response_time=sample.total_ms,
            response_length=sample.output_tokens,
            exception=ClientError(sample.error) if sample.error else None,
        )
        if sample.error:
            return
        # These go straight into rows of their own, so that locust's totals and charts count only requests.
        acceptance = [100 * sample.accepted_draft_tokens / sample.draft_tokens] if sample.draft_tokens else []
        rows: dict[tuple[str, str], list[Any]] = {
            ("time to first token", "ms"): [sample.ttft_ms],
            ("time per output token", "ms"): [sample.tpot_ms] if sample.decode_tokens else [],
            ("gap between chunks", "ms"): sample.gaps_ms,
            ("acceptance", "%"): acceptance,
            ("goodput", "count"): [sample.total_ms] * sample.meets(self._target),
            ("output tokens", "count"): [None] * sample.output_tokens,
        }
        for (name, unit), values in rows.items():
            for value in values:
                self._environment.runner.stats.get(name, unit).log(value, 0)
