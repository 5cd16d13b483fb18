"""The routes."""

import asyncio
import hmac
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from specserve.core.config import MAX_REQUEST_BYTES
from specserve.core.errors import explain
from specserve.gateway.bodies import Body, ChatBody, CompletionBody
from specserve.gateway.replies import Json, Replies, describe_error, error_body
from specserve_client import AsyncClient, AsyncStream, ClientError, InvalidRequest, Response

_STALL_SECONDS = 60  # a client that takes no data for so long is dropped
_INFO_SECONDS = 10


class Gateway:
    def __init__(self, client: AsyncClient, api_key: str) -> None:
        self._client = client
        self._api_key = api_key
        self._model = ""  # as the server last named it
        self._started = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[self._guard])
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        app.router.add_post("/v1/completions", partial(self._complete, CompletionBody))
        app.router.add_post("/v1/chat/completions", partial(self._complete, ChatBody))
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        is_right = hmac.compare_digest(*(each.encode(errors="replace") for each in (key, self._api_key)))
        if self._api_key and request.path != "/health" and not (is_right and scheme.lower() == "bearer"):
            return _error(401, "the API key is missing or wrong", code="invalid_api_key")
        try:
            return await handler(request)
        except web.HTTPRequestEntityTooLarge:
            return _error(413, f"the body is larger than {MAX_REQUEST_BYTES} bytes")
        except web.HTTPException as error:
            return _error(error.status, f"{request.method} {request.path:.100}: {error.reason}")
        except ClientError as error:
            return _failure(error, None)

    async def _health(self, request: web.Request) -> web.Response:
        await self._client.info(timeout=_INFO_SECONDS)
        return web.Response()

    async def _models(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name")
        if not await self._serves(name) and name:
            return self._unknown_model(name)
        model = {"id": self._model, "object": "model", "created": self._started, "owned_by": "specserve"}
        return web.json_response(model if name else {"object": "list", "data": [model]})

    async def _complete(self, kind: type[Body], request: web.Request) -> web.StreamResponse:
        try:
            async with asyncio.timeout(_STALL_SECONDS):
                body = kind.model_validate_json(await request.read())
        except TimeoutError:
            return _error(408, f"the body did not arrive within {_STALL_SECONDS} s")
        except ValidationError as error:
            raise InvalidRequest(explain(error.errors()[0], kind.model_fields)) from None
        if not await self._serves(body.model):
            return self._unknown_model(body.model)
        try:
            if not body.stream:
                answer = await self._client.generate(body.text, **body.options())
                response = web.json_response(Replies(body).whole(answer))
                with _dropping_if_stalled(request):
                    async with asyncio.timeout(_STALL_SECONDS):
                        await response.prepare(request)
                        await response.write_eof()
                return response
            async with self._client.stream(body.text, **body.options()) as stream:
                first = await anext(stream)  # before the headers, so that a refusal has its status
                return await _stream(request, body, first, stream)
        except ClientError as error:
            return _failure(error, body)

    async def _serves(self, name: str | None) -> bool:
        if name != self._model or not name:
            self._model = (await self._client.info(timeout=_INFO_SECONDS)).model
        return name == self._model

    def _unknown_model(self, name: str) -> web.Response:
        message = f"model: {name[:100]!r} is not served; this server has {self._model!r}"
        return _error(404, message, "model", "model_not_found")


async def _stream(request: web.Request, body: Body, first: Response, rest: AsyncStream) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    replies = Replies(body)

    async def send(*events: Json | str) -> None:
        texts = (event if isinstance(event, str) else json.dumps(event) for event in events)
        async with asyncio.timeout(_STALL_SECONDS):
            await response.write("".join(f"data: {text}\n\n" for text in texts).encode())

    with _dropping_if_stalled(request):
        await response.prepare(request)
        await send(*replies.events(first))
        try:
            async for chunk in rest:
                await send(*replies.events(chunk))
        except ClientError as error:
            await send(describe_error(error, body)[1])
        await send("[DONE]")
    return response


@contextmanager
def _dropping_if_stalled(request: web.Request) -> Iterator[None]:
    try:
        yield
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()


def _error(status: int, message: str, param: str | None = None, code: str | None = None) -> web.Response:
    return web.json_response(error_body(status, message, param, code), status=status)


def _failure(error: ClientError, body: Body | None) -> web.Response:
    status, described = describe_error(error, body)
    return web.json_response(described, status=status)
