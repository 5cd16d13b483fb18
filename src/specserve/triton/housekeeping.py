"""What `spec_decode` does once a second: follow the configuration file, and publish the runtime's status."""

import logging
import os
import threading
from contextlib import suppress
from pathlib import Path

from specserve.core.errors import SpecserveError
from specserve.core.files import read_settings
from specserve.core.reload import Reloader, Source
from specserve.core.runtime import Runtime, Status
from specserve.frontend.frontend import Frontend
from specserve.triton.metrics import Metrics
from specserve.triton.wire import CONFIG_VARIABLE, SOURCE_VARIABLE

_PERIOD_SECONDS = 1.0

log = logging.getLogger(__name__)


class Housekeeper:
    def __init__(self, frontend: Frontend, runtime: Runtime, metrics: Metrics) -> None:
        self._frontend, self._runtime, self._metrics = frontend, runtime, metrics
        self._first_config = frontend.config
        source = _find_source()
        self._reloader = source and Reloader(source, frontend.config, frontend.reconfigure)
        metrics.declare(frontend.config)
        metrics.show_status(Status(running=0, waiting=0))
        metrics.show_reload(True)

    def run(self, closing: threading.Event) -> None:
        while not closing.wait(_PERIOD_SECONDS):
            for job in (self._metrics.make_way, self._follow_file, self._show_status):
                try:
                    with suppress(SpecserveError):  # the engine is not loaded yet, or no longer
                        job()
                except Exception:
                    log.exception("the metrics or the configuration could not be updated")

    def _show_status(self) -> None:
        if self._frontend.has_served:
            self._metrics.show_status(self._runtime.status())

    def _follow_file(self) -> None:
        if self._frontend.config is not self._first_config and self._first_config.allow_model_control:
            self._frontend.reconfigure(self._frontend.config)  # a reloaded engine has forgotten the edits
        if self._reloader and self._reloader.check():
            error = self._reloader.error
            log.warning(
                "%s", f"The configuration change is ignored: {error}" if error else "Configuration reloaded."
            )
            self._metrics.declare(self._frontend.config)
            self._metrics.show_reload(not error)


def _find_source() -> Source | None:
    """The launcher says which file the user wrote, if any. Under another Triton it is the models' own."""
    if SOURCE_VARIABLE in os.environ:
        note = os.environ[SOURCE_VARIABLE]
        return Source.model_validate_json(Path(note).read_bytes()) if note else None
    path = os.environ.get(CONFIG_VARIABLE)
    return Source(path=Path(path), values=read_settings(Path(path))[0]) if path else None
