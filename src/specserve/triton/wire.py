"""What crosses a process boundary as text: errors, the engine's commands, and lines for the launcher."""

import re
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from specserve.core.config import Policy
from specserve.core.errors import (
    ConfigError,
    DeadlineExceeded,
    InvalidRequest,
    SpecserveError,
    Unavailable,
    one_line,
)
from specserve.core.runtime import Capabilities, Request, Status, StepEvent

CONFIG_VARIABLE = "SPECSERVE_CONFIG"  # names the file that the models read
SOURCE_VARIABLE = "SPECSERVE_SOURCE"  # names a `reload.Source` as JSON, if the user wrote another file
NAME_VARIABLE = "SPECSERVE_MODEL_NAME"  # the model as the user named it, where that file has a link to it
DRAIN_VARIABLE = "SPECSERVE_DRAIN"  # names the file of `warden.Warden`
# Set by the launcher, which has checked memory. A second check would count what Triton now takes twice.
PLANNED_VARIABLE = "SPECSERVE_PLANNED"

# The launcher picks lines with these marks out of Triton's log.
LOG_MARK, FATAL_MARK = "[specserve] ", "[specserve fatal] "

# A BLS hop loses an error's code, and /generate and gRPC streams never show it. So the message carries it.
_LABELS = {
    "invalid request": InvalidRequest,
    "unavailable": Unavailable,
    "timeout": DeadlineExceeded,
    "bad setting": ConfigError,
    "server error": SpecserveError,
}


def encode_error(error: Exception) -> str:
    label = next((label for label, kind in _LABELS.items() if isinstance(error, kind)), "server error")
    return f"{label}: {error if isinstance(error, SpecserveError) else one_line(error)}"


def decode_error(message: str) -> SpecserveError:
    found = re.search(f"({'|'.join(_LABELS)}): (.*)", message, re.DOTALL)
    return _LABELS[found[1]](found[2]) if found else SpecserveError(message)


class Command(BaseModel):
    """The engine model's input, as JSON."""

    model_config = ConfigDict(extra="forbid")

    action: Literal["submit", "poll", "stop", "inspect", "configure"]
    request: Request | None = None  # to submit
    id: str = ""  # to poll or stop
    policy: Policy | None = None  # to configure


class Reply(BaseModel):
    """The engine model's output, as JSON. An empty one acknowledges a command."""

    events: list[StepEvent] = Field(default_factory=list)  # since the last poll
    is_last: bool = False
    error: str = ""  # that ended the request, after those events
    capabilities: Capabilities | None = None
    status: Status | None = None
