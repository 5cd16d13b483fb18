"""This is the locust file. Importing it lets gevent patch the process, so no other module imports it."""

# locust comes first, so that the client is made of patched sockets and threads.
import locust  # isort: skip

from argparse import SUPPRESS
from functools import partial
from typing import Any

import grpc.experimental.gevent
from locust.runners import MasterRunner, WorkerRunner

from specserve_client.load.master import DEFAULT_HOST, Master
from specserve_client.load.options import add_flag
from specserve_client.load.plan import add_options
from specserve_client.load.prompts import FORMATS
from specserve_client.load.worker import Worker

_events: Any = locust.events  # Its hooks have no types.


class StreamingUser(locust.User):
    """Streams over gRPC if the host is HOST:PORT, and over HTTP if it is http://HOST:PORT."""

    host = DEFAULT_HOST
    worker: Worker

    @locust.task
    def stream(self) -> None:
        step = self.worker.step
        if step is not None and step is not getattr(self, "_last_step", None):
            self._last_step = step
            step.run_user()
        else:
            self.worker.changed.wait(0.5)


def _add_options(parser: Any) -> None:
    add_options(parser)
    add = partial(add_flag, parser, include_in_web_ui=False)
    add("--prompts FILE", f"{FORMATS} (default: built-in)")
    add("--figures FILE", "write each step's figures as JSON")
    add("--plan FILE", SUPPRESS)  # `specserve loadtest` passes it, and reads each step's samples from stdout.


def _install(environment: Any, runner: object, **_: object) -> None:
    """Without --master or --worker, one process has both sides."""
    if not isinstance(runner, WorkerRunner):
        master = Master(environment)
        _events.test_start.add_listener(master.start)
        _events.test_stopping.add_listener(master.stopping)
    if not isinstance(runner, MasterRunner):
        # Otherwise a user that waits for a chunk blocks all the others. It follows the forks of --processes.
        grpc.experimental.gevent.init_gevent()
        StreamingUser.worker = Worker(environment)
        _events.test_stopping.add_listener(StreamingUser.worker.stopping)


_events.init_command_line_parser.add_listener(_add_options)
_events.init.add_listener(_install)
