"""This is the locust file. Importing it lets gevent patch the process, so no other module imports it."""

# locust comes first, so that the client is made of patched sockets and threads.
import locust  # isort: skip

import json
import logging
import os
import pickle
from argparse import SUPPRESS, Namespace
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any, cast

import gevent.event
import grpc.experimental.gevent
from locust.env import Environment
from locust.runners import LocalRunner

from specserve_client import Client, ClientError
from specserve_client.load import BadSetting
from specserve_client.load.figures import Figures, Sample, goodput, show_step, summarise
from specserve_client.load.options import add_flag
from specserve_client.load.plan import add_options, read_plan, read_target
from specserve_client.load.prompts import FORMATS, load_prompts
from specserve_client.load.step import Step
from specserve_client.load.traffic import BUILT_IN

FORMAT_VERSION = 1
_DEFAULT_HOST = "127.0.0.1:8001"
_SPAWN_RATE = 100  # Locust warns of a higher one.

log = logging.getLogger("specserve")
_events: Any = locust.events  # Its hooks have no types.

grpc.experimental.gevent.init_gevent()  # Otherwise a user that waits for a chunk blocks all the others.


class StreamingUser(locust.User):
    """Streams over gRPC if the host is HOST:PORT, and over HTTP if it is http://HOST:PORT."""

    host = _DEFAULT_HOST
    driver: "Driver"

    @locust.task
    def stream(self) -> None:
        step = self.driver.step
        if step is not None and step is not getattr(self, "_last_step", None):
            self._last_step = step
            step.run_user()
        else:
            self.driver.changed.wait(0.5)


class Driver:
    """The driver takes the users through a test's steps, and keeps the figures."""

    def __init__(self, environment: Environment, runner: LocalRunner) -> None:
        self.step: Step | None = None
        self.changed = gevent.event.Event()
        self._environment, self._runner = environment, runner
        self._options = cast(Namespace, environment.parsed_options)
        # Paths are read once, from the command line: the web page must not be able to name files.
        self._prompts_file, self._plan_file = self._options.prompts, self._options.plan
        self._figures_file = self._options.figures
        self._first_host = environment.host or _DEFAULT_HOST
        self._greenlet: Any = None
        self._client: Client | None = None
        self._steps: list[Figures] = []

    def start(self, **_: object) -> None:
        self._environment.process_exit_code = None
        self._greenlet = gevent.spawn(self._run)

    def stopping(self, **_: object) -> None:
        if self._greenlet not in (None, gevent.getcurrent()):
            self._greenlet.kill()
        if self.step:
            self.step.stop()

    def stopped(self, **_: object) -> None:
        if self.step:
            self._close(self.step)
        if self._client:
            self._client.close()
            self._client = None

    def _run(self) -> None:
        try:
            self._run_steps()
        except (ClientError, OSError) as error:
            self._fail(str(error))
        except Exception:  # The users would otherwise wait for ever.
            self._fail("the test failed", exc_info=True)
        self._runner.quit() if self._options.headless else self._runner.stop()

    def _fail(self, message: str, exc_info: bool = False) -> None:
        log.error(message, exc_info=exc_info)
        self._environment.process_exit_code = 1

    def _run_steps(self) -> None:
        self._target = read_target(self._options)
        if self._plan_file:
            plan = pickle.loads(self._plan_file.read_bytes())
        else:
            prompts = load_prompts(self._prompts_file or BUILT_IN)
            plan = read_plan(self._options, prompts, is_built_in=not self._prompts_file)
        self._steps = []
        self._write_figures()
        host = self._environment.host or _DEFAULT_HOST
        if os.environ.get("SPECSERVE_API_KEY") and host != self._first_host:  # The web page has no login.
            raise BadSetting(f"SPECSERVE_API_KEY is sent only to {self._first_host}, the --host at the start")
        self._protocol = "HTTP" if host.startswith(("http://", "https://")) else "gRPC"
        # All users share a channel: under gevent each channel takes a thread, from a pool of ten.
        client = self._client = Client(host, timeout=plan.timeout)
        client.info(timeout=min(plan.timeout, 10))
        for load in plan.loads:
            if load.users or load.rate:
                self._runner.start(load.users or 1, _SPAWN_RATE)
                assert self._runner.spawning_greenlet is not None
                self._runner.spawning_greenlet.join()
            if self._steps:
                with suppress(ClientError):  # When this returns, the last step's requests are gone.
                    client.generate("Hello", max_tokens=1, speculation="off")
            step = self.step = Step(client, plan.traffic, load, self._record)
            self.changed.set()
            self.changed = gevent.event.Event()
            step.done.wait()
            self._close(step)

    def _record(self, sample: Sample) -> None:
        _events.request.fire(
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
                self._runner.stats.get(name, unit).log(value, 0)

    def _close(self, step: Step) -> None:
        self.step = None
        result = step.close(self._target)
        figures = {**summarise([result]), **goodput([result], self._target)}
        self._steps.append({"load": asdict(step.load), **figures})
        if self._plan_file:
            print(json.dumps(asdict(result)), flush=True)
            return
        log.info("%s: %s", step.load.label, show_step(figures))
        self._write_figures()
        if len(self._steps) == 1 and not step.has_tokens:
            self._fail("no token came from the server")

    def _write_figures(self) -> None:
        if self._figures_file:
            target = self._target._asdict()
            figures = {"format_version": FORMAT_VERSION, "target": target, "steps": self._steps}
            try:
                self._figures_file.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")
            except OSError as error:
                raise BadSetting(f"--figures: cannot write {self._figures_file}: {error.strerror}") from None


def _add_options(parser: Any) -> None:
    add_options(parser)
    add = partial(add_flag, parser, include_in_web_ui=False)
    add("--prompts FILE", f"{FORMATS} (default: built-in)")
    add("--figures FILE", "write each step's figures as JSON")
    add("--plan FILE", SUPPRESS)  # `specserve loadtest` passes it, and reads each step's samples from stdout.


def _install(environment: Environment, runner: object, **_: object) -> None:
    if not isinstance(runner, LocalRunner):
        raise SystemExit("this locust file runs in one process, without --master, --worker or --processes")
    driver = StreamingUser.driver = Driver(environment, runner)
    _events.test_start.add_listener(driver.start)
    _events.test_stopping.add_listener(driver.stopping)
    _events.test_stop.add_listener(driver.stopped)


_events.init_command_line_parser.add_listener(_add_options)
_events.init.add_listener(_install)
