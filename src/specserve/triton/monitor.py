"""Follows the configuration file and publishes the runtime's status, once a second."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from specserve.core.files import read_settings
from specserve.core.reload import IGNORED, RELOADED, Reloader, Source
from specserve.core.runtime import Runtime, Status
from specserve.frontend.frontend import Frontend
from specserve.triton.metrics import Metrics
from specserve.triton.watchdog import Watchdog
from specserve.triton.wire import CONFIG_VARIABLE, RunFolder

log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, frontend: Frontend, runtime: Runtime, watchdog: Watchdog, metrics: Metrics) -> None:
        self._frontend, self._runtime, self._watchdog, self._metrics = frontend, runtime, watchdog, metrics
        self._first_config = frontend.config
        self._folder = RunFolder.find()
        source = self._folder.read_source() if self._folder else _own_source()
        self._reloader = source and Reloader(source, frontend.config, frontend.reconfigure)
        metrics.declare(frontend.config)
        metrics.show_status(Status(running=0, waiting=0))
        metrics.show_reload(True)

    def show_status(self) -> None:
        status = self._runtime.status() if self._frontend.has_served else Status(running=0, waiting=0)
        waiting = self._watchdog.in_flight - status.running  # Some have not reached the runtime yet.
        self._metrics.show_status(replace(status, waiting=max(waiting, status.waiting)))

    def follow_file(self) -> None:
        if self._frontend.config is not self._first_config and self._first_config.allow_model_control:
            self._frontend.reconfigure(self._frontend.config)  # A reloaded engine has forgotten the edits.
        if self._reloader and self._reloader.check():
            error = self._reloader.error
            if self._folder and not error:  # The launcher reads this if it has to start Triton again.
                self._folder.write_source(self._reloader.source)
            log.warning("%s", IGNORED + error if error else RELOADED)
            self._metrics.declare(self._frontend.config)
            self._metrics.show_reload(not error)


def _own_source() -> Source | None:
    """Without the launcher, the file that the user edits is the one that the models read."""
    path = os.environ.get(CONFIG_VARIABLE)
    return Source(path=Path(path), values=read_settings(Path(path))[0]) if path else None
