"""Takes requests into memory, within a limit for each and a limit for all."""

import asyncio
import zlib
from contextlib import AbstractContextManager

from aiohttp import web
from aiohttp.http import HttpProcessingError

from specserve.core.config import MAX_REQUEST_BYTES
from specserve.core.errors import InvalidRequest, SpecserveError, Unavailable

STALL_SECONDS = 60  # A body has this long to arrive, and a client to take any of its answer.

_FREE_BYTES = 128 * 2**10  # A request's first bytes are free, so large ones never crowd out the usual ones.
_SHARED_BYTES = 32 * 2**20
_GZIP_OR_DEFLATE = zlib.MAX_WBITS | 32


class TooLarge(InvalidRequest):
    def __init__(self) -> None:
        super().__init__("body", f"a request holds at most {MAX_REQUEST_BYTES} bytes")


class TooSlow(InvalidRequest):
    pass


class Budget:
    """Counts the bytes that a process's open requests may hold together."""

    def __init__(self) -> None:
        self.left = _SHARED_BYTES


class Share(AbstractContextManager["Share"]):
    def __init__(self, budget: Budget) -> None:
        self.taken = 0
        self._budget = budget

    def grow_to(self, size: int) -> None:
        more = max(0, size - _FREE_BYTES - self.taken)
        if more > self._budget.left:
            raise Unavailable("too many large requests are open")
        self._budget.left -= more
        self.taken += more

    def release(self) -> None:
        self._budget.left += self.taken
        self.taken = 0

    def __exit__(self, *_: object) -> None:
        self.release()


def status_of(error: SpecserveError) -> int:
    return {TooLarge: 413, TooSlow: 408, Unavailable: 503}.get(type(error), 400)


async def read_body(request: web.Request, share: Share) -> bytes:
    """Reads and decompresses the body, whatever its content type."""
    if (request.content_length or 0) > MAX_REQUEST_BYTES:
        raise TooLarge
    body = bytearray()
    try:
        async with asyncio.timeout(STALL_SECONDS):
            async for chunk in request.content.iter_any():
                body += chunk
                _admit(len(body), share)
    except TimeoutError:
        raise TooSlow("body", f"did not arrive within {STALL_SECONDS} s") from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise InvalidRequest("body", "is cut short, or its chunks are broken") from None
    encoding = request.headers.get("Content-Encoding", "identity").lower()
    if encoding == "identity":
        return bytes(body)
    if encoding not in ("gzip", "deflate"):
        raise InvalidRequest("Content-Encoding", f"should be gzip or deflate, not {encoding:.40}")
    try:
        plain = zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(body, MAX_REQUEST_BYTES + 1)
    except zlib.error as error:
        raise InvalidRequest("body", f"not {encoding} data: {error}") from None
    _admit(len(plain), share)
    return plain


def _admit(size: int, share: Share) -> None:
    if size > MAX_REQUEST_BYTES:
        raise TooLarge
    share.grow_to(size)
