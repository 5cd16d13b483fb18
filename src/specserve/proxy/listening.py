"""Runs an HTTP application on a port, in the same way for the proxy and the gateway."""

import asyncio
import logging
import resource
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError

from specserve.core.errors import ConfigError, one_line
from specserve.core.heap import trim

EXIT_SECONDS = 2  # Streams have this long to send what they have.
_TRIM_SECONDS = 2


@asynccontextmanager
async def listening(app: web.Application, host: str, port: int) -> AsyncIterator[None]:
    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,  # A client that leaves cancels its request.
        auto_decompress=False,  # `read_body` decompresses within the limit.
        shutdown_timeout=EXIT_SECONDS,
        access_log=None,
    )
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=1024).start()
        except (OSError, OverflowError) as error:
            raise ConfigError(f"cannot listen on {host}:{port}: {one_line(error)}") from None
        yield
    finally:
        await runner.cleanup()


async def serve_until_stopped() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # A connection takes two at most.
    stopped = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopped.set)
    while not stopped.is_set():
        trim()
        with suppress(TimeoutError):
            await asyncio.wait_for(stopped.wait(), _TRIM_SECONDS)


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A client that speaks broken HTTP gets a 400, and should not fill the log with tracebacks."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
