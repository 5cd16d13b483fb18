"""Defines what crosses between processes: errors, the engine's commands, the launcher's folder and log."""

import os
import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from specserve.core import errors
from specserve.core.config import Policy
from specserve.core.files import write_whole
from specserve.core.reload import Source
from specserve.core.runtime import Capabilities, Request, Status, StepEvent

CONFIG_VARIABLE = "SPECSERVE_CONFIG"  # It names the file that the models read.
NAME_VARIABLE = "SPECSERVE_MODEL_NAME"  # It holds the user's name for the model, where that file has a link.
REVISION_VARIABLE = "SPECSERVE_MODEL_REVISION"  # It holds the revision that the link leads to.
RUN_VARIABLE = "SPECSERVE_RUN"  # It names the `RunFolder`.
# The launcher sets this once it has checked memory. A second check would count what Triton now takes twice.
PLANNED_VARIABLE = "SPECSERVE_PLANNED"
FOLLOW_VARIABLE = "SPECSERVE_FOLLOW_SECONDS"  # `tune` edits its file often, and always at once.

TICKET_PARAMETER = "specserve_ticket"  # The proxy can cancel a request by this parameter's value.
# The proxy, the gateway and the relay pass this many requests over the limit, for `spec_decode` to refuse.
OVERFLOW_REQUESTS = 32

# The launcher picks lines with these marks out of Triton's log.
LOG_MARK, FATAL_MARK = "[specserve] ", "[specserve fatal] "

# In Triton 2.51 a BLS hop loses an error's code, and streams never show it. So the message carries it.
_LABELS = {
    "invalid request": errors.InvalidRequest,
    "unavailable": errors.Unavailable,
    "timeout": errors.DeadlineExceeded,
    "bad setting": errors.ConfigError,
    "server error": errors.SpecserveError,
}


class RunFolder:
    """The processes of one start share this folder. Only their user can enter it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.drain = path / "drain"  # `Watchdog` explains this file and the next folder.
        self.cancelled = path / "cancelled"
        self.http_socket, self.metrics_socket = path / "http", path / "metrics"
        self.grpc_address = f"unix:{path}/grpc:1"  # Triton 2.51 appends its port even to a socket's path.
        self.shm_prefix = f"{path.name}_"
        self._source = path / "source.json"

    @classmethod
    def find(cls) -> "RunFolder | None":
        """Returns None under a Triton that the user starts."""
        return cls(Path(name)) if (name := os.environ.get(RUN_VARIABLE)) else None

    def read_source(self) -> Source | None:
        return Source.model_validate_json(self._source.read_bytes()) if self._source.exists() else None

    def write_source(self, source: Source) -> None:
        write_whole(self._source, source.model_dump_json().encode())


def encode_error(error: Exception) -> str:
    label = next((label for label, kind in _LABELS.items() if isinstance(error, kind)), "server error")
    return f"{label}: {error if isinstance(error, errors.SpecserveError) else errors.one_line(error)}"


def decode_error(message: str) -> errors.SpecserveError:
    found = re.search(f"({'|'.join(_LABELS)}): (.*)", message, re.DOTALL)
    if found and _LABELS[found[1]] is errors.InvalidRequest:
        field, _, cause = found[2].partition(": ")
        return errors.InvalidRequest(field, cause) if cause else errors.InvalidRequest("", field)
    return _LABELS[found[1]](found[2]) if found else errors.SpecserveError(message)


class Command(BaseModel):
    """This is the engine model's input, as JSON."""

    model_config = ConfigDict(extra="forbid")

    action: Literal["submit", "stop", "inspect", "configure"]
    request: Request | None = None
    pipe: str = ""  # The submitter reads the request's outcomes at this path.
    id: str = ""  # It names the request to stop.
    policy: Policy | None = None


class Reply(BaseModel):
    """This is the engine model's output, as JSON. An empty one acknowledges a command."""

    capabilities: Capabilities | None = None
    status: Status | None = None


class Outcome(BaseModel):
    """An outcome is a line of JSON in a request's pipe. An empty one says that the request was cancelled."""

    event: StepEvent | None = None
    error: str = ""

    @property
    def is_last(self) -> bool:
        return not self.event or bool(self.event.finish_reason)
