"""Provides the client for asyncio. Each open stream reads on its own thread, so both protocols work alike."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from typing import Self, TypeVar, Unpack

from specserve_client.client import Client, Stream, check_single
from specserve_client.messages import Options, Prompt, Response, ServerInfo, Tokens

_T = TypeVar("_T")


class AsyncStream(AbstractAsyncContextManager["AsyncStream"]):
    """Works like `Stream`. Cancelling the task that reads it cancels the request too."""

    def __init__(self, send: Callable[[], Stream]) -> None:
        # The loop's own pool would not do, since its few threads would all wait on queued requests.
        self._thread = ThreadPoolExecutor(1, "specserve-stream")
        self._sent = self._thread.submit(send)
        self._is_closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Response:
        if self._is_closed:
            raise StopAsyncIteration
        sent, loop = self._sent, asyncio.get_running_loop()
        try:
            if chunk := await loop.run_in_executor(self._thread, lambda: next(sent.result(), None)):
                return chunk
            raise StopAsyncIteration
        except BaseException:
            self.cancel()
            raise

    def cancel(self) -> None:
        self._is_closed = True
        self._sent.add_done_callback(_cancel)
        self._thread.shutdown(wait=False)

    async def __aexit__(self, *_: object) -> None:
        self.cancel()


def _cancel(sent: Future[Stream]) -> None:
    if not sent.exception():
        sent.result().cancel()


def _on_own_thread(call: Callable[[], _T]) -> asyncio.Future[_T]:
    """Long texts queue on the server, and in the loop's own pool `info` would wait behind them."""
    thread = ThreadPoolExecutor(1, "specserve-call")
    future = asyncio.wrap_future(thread.submit(call))
    thread.shutdown(wait=False)
    return future


class AsyncClient(AbstractAsyncContextManager["AsyncClient"]):
    """Works like `Client`. Tasks and event loops may share one."""

    def __init__(
        self, url: str = "127.0.0.1:8001", *, timeout: float | None = None, api_key: str | None = None
    ) -> None:
        self._client = Client(url, timeout=timeout, api_key=api_key)

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Response:
        check_single(options)
        return (await self.generate_all(prompt, timeout=timeout, **options))[0]

    async def generate_all(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[Response]:
        async with self.stream(prompt, timeout=timeout, **options) as stream:
            return Response.join_all([chunk async for chunk in stream])

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncStream:
        """Sends the request at once. Every error is raised while iterating."""
        return AsyncStream(lambda: self._client.stream(prompt, timeout=timeout, **options))

    async def tokenize(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> Tokens:
        return await _on_own_thread(lambda: self._client.tokenize(prompt, timeout=timeout, **options))

    async def detokenize(self, ids: Sequence[int], *, timeout: float | None = None) -> str:
        return await _on_own_thread(lambda: self._client.detokenize(ids, timeout=timeout))

    async def info(self, *, timeout: float | None = None) -> ServerInfo:
        return await asyncio.to_thread(self._client.info, timeout=timeout)

    def close(self) -> None:
        self._client.close()

    async def __aexit__(self, *_: object) -> None:
        self.close()
