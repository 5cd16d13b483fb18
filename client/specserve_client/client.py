"""Provides the client and its streams."""

import json
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing
from typing import Any, Self, Unpack

from specserve_client import messages
from specserve_client.errors import ClientError, InvalidRequest, RequestTimeout, Unavailable
from specserve_client.grpc_transport import GrpcCall, GrpcTransport
from specserve_client.http_transport import HttpCall, HttpTransport
from specserve_client.messages import Options, Prompt, Response, ServerInfo, Tensors, Tokens


class _Exchange:
    """Gives a call a deadline, and lets any thread cancel it."""

    def __init__(self, call: GrpcCall | HttpCall, timeout: float | None) -> None:
        self.is_cancelled = False
        self._call = call
        self._timeout = timeout
        self._is_late = False
        self._timer = threading.Timer(timeout or 0, self._expire)
        self._timer.daemon = True
        if timeout is not None:
            self._timer.start()

    def __iter__(self) -> Iterator[Tensors]:
        """The reader leaves at the last response, so running out of responses is an error."""
        failure: ClientError = Unavailable("the server ended the stream before the answer was complete")
        try:
            for outputs in self._call:
                if self.is_cancelled:
                    break
                yield outputs
        except ClientError as error:
            failure = error
        if self._is_late:
            raise RequestTimeout(f"the answer was not complete after {self._timeout:g} s")
        if not self.is_cancelled:
            raise failure

    def close(self) -> None:
        self.is_cancelled = True
        self._timer.cancel()
        self._call.cancel()

    def _expire(self) -> None:
        self._is_late = True
        self._call.cancel()


class Stream(AbstractContextManager["Stream"]):
    """Yields an answer's chunks. Leaving its `with` block, or dropping it, cancels the rest."""

    def __init__(self, exchange: _Exchange, options: Options) -> None:
        self._exchange, self._options = exchange, options
        self._outputs = iter(exchange)
        self._unfinished = options.get("num_return_sequences") or 1

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Response:
        try:
            chunk = messages.to_response(next(self._outputs))
        except BaseException as error:
            self.cancel()
            if isinstance(error, InvalidRequest):
                raise InvalidRequest(messages.callers_name(error.field, self._options), error.cause) from None
            raise
        self._unfinished -= bool(chunk.finish_reason)
        if not self._unfinished:
            self._outputs = iter(())
            self.cancel()  # This frees the timer and the connection.
        return chunk

    def cancel(self) -> None:
        """Stops the server's work, and ends the iteration without an error. Any thread may call it."""
        self._exchange.close()

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def __del__(self) -> None:
        self.cancel()


class Client(AbstractContextManager["Client"]):
    """`url` is HOST:PORT for gRPC, or http://HOST:PORT for HTTP. Threads may share a client.

    `timeout` is the default limit, in seconds, on a whole request. None is no limit.
    `api_key` defaults to the variable SPECSERVE_API_KEY.
    Requests without a `cache_salt` share cached prefixes only with this client's others.
    """

    def __init__(
        self, url: str = "127.0.0.1:8001", *, timeout: float | None = None, api_key: str | None = None
    ) -> None:
        key = os.environ.get("SPECSERVE_API_KEY", "") if api_key is None else api_key
        if not (key.isascii() and key.isprintable()):
            raise InvalidRequest("api_key", "should be printable ASCII")
        headers = {"authorization": f"Bearer {key}"} if key else {}
        is_http = url.startswith(("http://", "https://"))
        self._transport = (
            HttpTransport(url, headers) if is_http else GrpcTransport(url.removeprefix("grpc://"), headers)
        )
        self._timeout = timeout
        self._salt = f"auto-{secrets.token_hex(16)}:"  # A server with `cache_scope: server` drops this form.

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Response:
        """Returns the whole answer. It is streamed underneath, so that a timeout stops the server's work."""
        check_single(options)
        return self.generate_all(prompt, timeout=timeout, **options)[0]

    def generate_all(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[Response]:
        """Returns each of the `num_return_sequences` answers."""
        with self.stream(prompt, timeout=timeout, **options) as stream:
            return Response.join_all(stream)

    def stream(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Stream:
        """Sends the request at once. The server's errors are raised while iterating."""
        options["cache_salt"] = options.get("cache_salt") or self._salt
        return Stream(
            self._send({**messages.to_tensors(prompt, options), "stream": [True]}, timeout), options
        )

    def tokenize(self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]) -> Tokens:
        return Tokens(**self._ask({**messages.to_tensors(prompt, options), "tokenize": [True]}, timeout))

    def detokenize(self, ids: Sequence[int], *, timeout: float | None = None) -> str:
        return self.tokenize(list(ids), timeout=timeout).text if len(ids) else ""

    def info(self, *, timeout: float | None = None) -> ServerInfo:
        described = self._ask({"text_input": [""], "describe": [True]}, timeout)
        return ServerInfo(
            **{name: described[name] for name in ServerInfo.__annotations__ if name in described}
        )

    def close(self) -> None:
        self._transport.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, inputs: Tensors, timeout: float | None) -> Any:
        """Sends a request whose one response is JSON."""
        with closing(self._send(inputs, timeout)) as exchange:
            return json.loads(next(iter(exchange))["text_output"][0])

    def _send(self, inputs: Tensors, timeout: float | None) -> _Exchange:
        timeout = self._timeout if timeout is None else timeout
        if timeout is not None and not 0 < timeout < threading.TIMEOUT_MAX:
            raise InvalidRequest("timeout", f"should be a number of seconds above 0, not {timeout}")
        return _Exchange(self._transport.send(inputs, timeout), timeout)


def check_single(options: Options) -> None:
    if options.get("num_return_sequences") not in (None, 1):
        raise InvalidRequest("num_return_sequences", "generate returns one answer; call generate_all")
