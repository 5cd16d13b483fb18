"""The side of a locust test that takes the workers through its steps, and keeps the figures."""

import json
import logging
import pickle
from collections.abc import Mapping
from dataclasses import asdict
from itertools import count, islice
from typing import Any

import gevent.event

from specserve_client import ClientError
from specserve_client.load import BadSetting
from specserve_client.load.figures import Figures, Result, goodput, show_step, summarise
from specserve_client.load.plan import Plan, read_plan, read_target
from specserve_client.load.prompts import load_prompts
from specserve_client.load.step import Load, Share, merge
from specserve_client.load.traffic import BUILT_IN
from specserve_client.load.worker import ORDER, REPLY

FORMAT_VERSION = 1
DEFAULT_HOST = "127.0.0.1:8001"
_SPAWN_RATE = 100  # Locust warns of a higher one.
_LOCAL = "local"  # Locust gives this name to the sender of a message within one process.

log = logging.getLogger("specserve")


class Master:
    def __init__(self, environment: Any) -> None:
        self._environment, self._runner = environment, environment.runner
        options = self._options = environment.parsed_options
        # Paths are read once: the web page must not be able to name files, and locust cannot send a path.
        self._prompts_file, self._plan_file, self._figures_file = (
            options.prompts,
            options.plan,
            options.figures,
        )
        options.prompts = options.plan = options.figures = None
        self._first_host = environment.host or DEFAULT_HOST
        self._greenlet: Any = None
        self._steps: list[Figures] = []
        self._open: tuple[Load, list[str]] | None = None  # the running step, and its workers
        self._replies: dict[tuple[str, str], Figures] = {}  # by order and worker
        self._replied = gevent.event.Event()
        self._runner.register_message(REPLY, self._receive)

    def start(self, **_: object) -> None:
        self._environment.process_exit_code = None
        self._greenlet = gevent.spawn(self._run)

    def stopping(self, **_: object) -> None:
        if self._greenlet not in (None, gevent.getcurrent()):
            self._greenlet.kill()
        try:
            self._close(is_last=True)
        except ClientError as error:
            self._fail(str(error))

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
        self._target, plan, self._steps = read_target(self._options), self._read_plan(), []
        self._write_figures()
        hosts = self._environment.host or DEFAULT_HOST, self._first_host
        test = {
            "hosts": hosts,
            "timeout": plan.timeout,
            "target": self._target,
            "traffic": asdict(plan.traffic),
        }
        self._replies, workers = {}, list(self._user_counts())
        self._ask("connect", dict.fromkeys(workers, test))
        for load in plan.loads:
            shares = self._spawn(load, workers)
            self._replies, self._open = {}, (load, list(shares))
            self._ask("run", {each: {"load": asdict(load), "share": share} for each, share in shares.items()})
            self._close(is_last=load is plan.loads[-1])

    def _read_plan(self) -> Plan:
        if self._plan_file:
            return Plan(*pickle.loads(self._plan_file.read_bytes()))
        prompts = load_prompts(self._prompts_file or BUILT_IN)
        return read_plan(self._options, prompts, is_built_in=not self._prompts_file)

    def _user_counts(self) -> dict[str, int]:
        if not hasattr(self._runner, "clients"):
            return {_LOCAL: self._runner.user_count}
        return {each.id: each.user_count for each in self._runner.clients.all if each.state != "missing"}

    def _spawn(self, load: Load, workers: list[str]) -> dict[str, Share]:
        """Locust deals its users out among the workers, and the load's users follow them."""
        counts = dict.fromkeys(workers, 1)
        if total := load.users or len(workers) * bool(load.rate):
            while _LOCAL not in workers and not self._runner.spawning_completed:  # These are -u's users.
                gevent.sleep(0.05)
            self._runner.start(total, _SPAWN_RATE)
            while sum((counts := self._user_counts()).values()) != total:
                gevent.sleep(0.02)
            if any(counts[late] for late in counts.keys() - set(workers)):
                raise BadSetting(
                    "a worker has joined since the test began; wait for all with --expect-workers"
                )
        numbers, total = count(), sum(counts.values())
        return {each: Share(list(islice(numbers, own)), total) for each, own in counts.items() if own}

    def _ask(self, order: str, arguments: Mapping[str, Figures]) -> list[Figures]:
        for worker, own in arguments.items():
            self._runner.send_message(ORDER, json.dumps([order, own]), worker)
        while waiting := {each for each in arguments if (order, each) not in self._replies}:
            if lost := waiting - self._user_counts().keys():
                raise ClientError(f"the worker {min(lost)} has gone, so the step has no figures")
            self._replied.wait(0.5)
            self._replied.clear()
        replies = [self._replies[order, worker] for worker in arguments]
        if errors := [reply["error"] for reply in replies if "error" in reply]:
            raise ClientError(errors[0])
        return replies

    def _receive(self, msg: Any, **_: object) -> None:
        order, reply = json.loads(msg.data)
        self._replies[order, msg.node_id] = reply
        self._replied.set()

    def _close(self, is_last: bool) -> None:
        if not self._open:
            return
        load, workers = self._open
        try:
            replies = self._ask("close", {each: {"is_last": is_last} for each in workers})
        except ClientError:  # After a kill, by contrast, `stopping` still collects the replies.
            self._open = None
            raise
        self._open, result = None, merge([Result.from_dict(each["result"]) for each in replies], load)
        figures = {**summarise([result]), **goodput([result], self._target)}
        self._steps.append({"load": asdict(load), **figures})
        if self._plan_file:
            print(json.dumps(asdict(result)), flush=True)
            return
        log.info("%s: %s", load.label, show_step(figures))
        self._write_figures()
        if len(self._steps) == 1 and not any(each["has_tokens"] for each in replies):
            self._fail("no token came from the server")

    def _write_figures(self) -> None:
        if self._figures_file:
            target = self._target._asdict()
            figures = {"format_version": FORMAT_VERSION, "target": target, "steps": self._steps}
            try:
                self._figures_file.write_text(json.dumps(figures, indent=1) + "\n", encoding="utf-8")
            except OSError as error:
                raise BadSetting(f"--figures: cannot write {self._figures_file}: {error.strerror}") from None
