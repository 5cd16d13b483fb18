"""Speaks HTTP, on Triton's /generate_stream route, which tritonclient.http does not cover."""

import contextlib
import json
import socket
from collections.abc import Iterator
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from specserve_client.errors import InvalidRequest, ServerError, Unavailable, from_message
from specserve_client.messages import LISTS, MODEL, Tensors


class HttpTransport:
    """Opens a connection for each request, since dropping it is how HTTP cancels."""

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        self._url = url
        self._headers = {"Content-Type": "application/json", **headers}

    def send(self, inputs: Tensors, timeout: float | None) -> "HttpCall":
        body = json.dumps({name: values if name in LISTS else values[0] for name, values in inputs.items()})
        try:
            url = urlsplit(self._url)
            connection = (HTTPSConnection if url.scheme == "https" else HTTPConnection)(
                url.netloc, timeout=timeout
            )
            path = f"{url.path.rstrip('/')}/v2/models/{MODEL}/generate_stream"
            connection.request("POST", path, body, self._headers)
        except (OSError, HTTPException, ValueError) as error:
            raise Unavailable(f"no HTTP server answers at {self._url}: {error}") from None
        connection.sock.settimeout(None)  # From here on the stream keeps the deadline.
        return HttpCall(connection, self._url)

    def close(self) -> None:
        """No connection outlives its request."""


class HttpCall:
    def __init__(self, connection: HTTPConnection, url: str) -> None:
        self._connection = connection
        self._socket = connection.sock
        self._url = url

    def __iter__(self) -> Iterator[Tensors]:
        try:
            with contextlib.closing(self._connection), self._connection.getresponse() as response:
                for line in response if response.status == 200 else [response.read()]:
                    if response.status != 200 or line.startswith(b"data:"):
                        yield self._parse(line.removeprefix(b"data:"), response.status)
        except (OSError, HTTPException) as error:
            raise Unavailable(f"the connection to {self._url} broke: {error!r:.100}") from None

    def cancel(self) -> None:
        with contextlib.suppress(OSError):  # The socket may be closed already.
            self._socket.shutdown(socket.SHUT_RDWR)

    def _parse(self, data: bytes, status: int) -> Tensors:
        try:
            event: dict[str, Any] = json.loads(data)
        except ValueError:
            cause = f"{self._url} answered with status {status} and no JSON"
            kind = Unavailable if status in (502, 503) else ServerError
            raise InvalidRequest("", cause) if status == 413 else kind(cause) from None
        if "error" in event or status != 200:  # After a stream's first event, an error has the status 200.
            raise from_message(str(event.get("error", event)))
        # Triton writes a tensor of one element as a scalar.
        return {name: value if isinstance(value, list) else [value] for name, value in event.items()}
