"""The order of the runs, and the locust process that makes them."""

import json
import os
import pickle
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from specserve.bench.report import PLAIN
from specserve.core.errors import ConfigError, SpecserveError
from specserve_client import Options
from specserve_client.load.figures import Result
from specserve_client.load.plan import Plan
from specserve_client.load.step import Load


class Slot(NamedTuple):
    arm: str
    round: int
    load: Load


class Run(NamedTuple):
    slot: Slot
    result: Result


def check_extra() -> None:
    if missing := [name for name in ("locust", "matplotlib") if find_spec(name) is None]:
        setup = Path(__file__).parents[3] / "scripts/setup.sh"
        is_set_up = setup.exists() and Path(sys.prefix).resolve() == (setup.parents[1] / ".venv").resolve()
        pip = [sys.executable, "-m", "pip", "install", *missing]
        command = [str(setup), "loadtest"] if is_set_up else pip
        raise ConfigError(f"needs the loadtest extra ({', '.join(missing)}); run: {shlex.join(command)}")


def schedule(
    loads: Sequence[Load], arms: Mapping[str, Options], rounds: int, baseline: Load | None
) -> list[Slot]:
    """Arms follow each other at one load and take turns at going first, so that drift affects them alike."""
    slots, names = [], list(arms)
    for number in range(rounds):
        turns = [(PLAIN, baseline)] if baseline and baseline not in loads else []
        for index, load in enumerate(loads):
            first = (number + index) % len(names)
            turns += [(name, load) for name in names[first:] + names[:first]]
        for name, load in turns:
            slots.append(Slot(name, number, replace(load, inputs=arms[name], seed=f"{load.seed}/{number}")))
    return slots


def run_locust(url: str, plan: Plan, seconds: float | None = None) -> Generator[Result, None, None]:
    """Locust gets a process of its own, since gevent patches whatever process imports it.

    After `seconds` it is ended, and the runs that are left have no results.
    """
    with tempfile.TemporaryDirectory(prefix="specserve-loadtest-") as folder:
        Path(folder, "plan").write_bytes(pickle.dumps(plan))
        # Locust splits a path at its commas, and reads settings from its working folder. So it gets a copy.
        locustfile = files("specserve_client.load").joinpath("users.py").read_bytes()
        Path(folder, "locustfile.py").write_bytes(locustfile)
        environment = {name: value for name, value in os.environ.items() if not name.startswith("LOCUST_")}
        command = [sys.executable, "-m", "locust", "--headless", "--only-summary", "--plan=plan"]
        log = Path(folder, "log")
        with subprocess.Popen(
            [*command, f"--host={url}", "--loglevel=ERROR", f"--logfile={log}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=environment,
        ) as locust:
            assert locust.stdout is not None
            left, last_line = len(plan.loads), b""
            began, timer = time.monotonic(), threading.Timer(seconds or 0, locust.kill)
            if seconds is not None:
                timer.start()
            try:
                for line in locust.stdout:
                    if line.startswith(b'{"seconds"'):
                        left -= 1
                        yield Result.from_dict(json.loads(line))
                    else:
                        last_line = line.strip() or last_line
            finally:
                timer.cancel()
                locust.kill()
        if left and (seconds is None or time.monotonic() < began + seconds):
            logged = log.read_bytes().splitlines() if log.exists() else []
            cause = (logged[-1] if logged else last_line).decode(errors="replace")
            raise SpecserveError(f"locust ended with {left} runs to go: {cause}")
