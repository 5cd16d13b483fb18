"""Defines the client's errors, which are the same over both protocols."""

import re

# Triton 2.51 says this while a model is being reloaded.
_NOT_LOADED = re.compile(
    r"^Request for unknown model: .*(no available versions|not at ready state)|^Server is stopping"
)


class ClientError(Exception):
    """Every error of the client derives from this class."""


class InvalidRequest(ClientError, ValueError):
    """A value is bad. `field` names it as the caller did, and is empty if no single field is at fault."""

    def __init__(self, field: str, cause: str) -> None:
        super().__init__(field, cause)
        self.field, self.cause = field, cause

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.field else self.cause


class Unavailable(ClientError):
    """The server cannot be reached, or its queue is full. The request may be sent again."""


class RequestTimeout(ClientError, TimeoutError):
    """The answer was not complete in time, and the request has been cancelled."""


class ServerError(ClientError):
    """The server failed, or is not a specserve server."""


def from_message(message: str) -> ClientError:
    """Streams carry no status codes, so the server starts each message with its kind."""
    if _NOT_LOADED.search(message):
        return Unavailable(message)
    label, _, cause = message.partition(": ")
    if label == "invalid request":
        field, _, rest = cause.partition(": ")
        return InvalidRequest(field, rest) if rest and " " not in field else InvalidRequest("", cause)
    kinds = {"unavailable": Unavailable, "timeout": RequestTimeout, "server error": ServerError}
    return kinds[label](cause) if label in kinds else ServerError(message)
