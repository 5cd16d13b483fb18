"""The same errors over both protocols."""


class ClientError(Exception):
    """The base of them all."""


class InvalidRequest(ClientError, ValueError):
    """A value is bad. The message names the input."""


class Unavailable(ClientError):
    """The server cannot be reached, or its queue is full. The request may be sent again."""


class RequestTimeout(ClientError, TimeoutError):
    """The answer was not complete in time, and the request has been cancelled."""


class ServerError(ClientError):
    """The server failed, or is not a specserve server."""


def from_message(message: str) -> ClientError:
    """Streams carry no status codes, so the server starts each message with its kind."""
    label, _, cause = message.partition(": ")
    kinds = {"invalid request": InvalidRequest, "unavailable": Unavailable, "server error": ServerError}
    return kinds[label](cause) if label in kinds else ServerError(message)
