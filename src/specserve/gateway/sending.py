"""Writes replies to a client, and drops one that has stopped reading."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import contextmanager

from aiohttp import web

from specserve.gateway.errors import Problem
from specserve.gateway.fields import Json
from specserve.gateway.replies import Replies
from specserve.proxy.intake import STALL_SECONDS
from specserve_client import ClientError, Response


async def send_whole(request: web.Request, reply: Json) -> web.StreamResponse:
    response = web.json_response(reply)
    with _dropping_if_stalled(request):
        async with asyncio.timeout(STALL_SECONDS):
            await response.prepare(request)
            await response.write_eof()
    return response


async def send_stream(
    request: web.Request, chunks: AsyncIterator[Response], replies: Replies, field_names: Mapping[str, str]
) -> web.StreamResponse:
    first = await anext(chunks)  # The headers wait for this, so that a refusal has its status.
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def send(events: list[Json], ending: str = "") -> None:
        if text := "".join(map(replies.encode, events)) + ending:
            async with asyncio.timeout(STALL_SECONDS):
                await response.write(text.encode())

    with _dropping_if_stalled(request):
        await response.prepare(request)
        await send(replies.events(first))
        try:
            async for chunk in chunks:
                await send(replies.events(chunk))
        except ClientError as error:
            await send([replies.failure(Problem.of(error, field_names))])
        await send([], replies.ending)
    return response


@contextmanager
def _dropping_if_stalled(request: web.Request) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
