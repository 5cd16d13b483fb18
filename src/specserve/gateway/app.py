"""Serves the routes of OpenAI's API."""

import asyncio
import hmac
import json
import secrets
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler

from specserve.core import errors
from specserve.core.words import has_more_words
from specserve.gateway.bodies import Body, ChatBody, CompletionBody
from specserve.gateway.cors import Cors
from specserve.gateway.replies import Json, Replies, describe_error, error_body
from specserve.proxy.access import NO_KEY, has_key, web_page_refusal
from specserve.proxy.intake import STALL_SECONDS, Budget, Share, read_body, status_of
from specserve.triton.wire import OVERFLOW_REQUESTS
from specserve_client import AsyncClient, AsyncStream, ClientError, InvalidRequest, Response, ServerInfo
from specserve_client.messages import Prompt

_INFO_SECONDS = 10
_HEALTH_SECONDS = 0.3  # If the server is too busy to answer by then, its last answer stands.


class Gateway:
    def __init__(self, client: AsyncClient, api_key: str, allowed_origins: Iterable[str] = ()) -> None:
        self._client = client
        self._api_key = api_key
        self._cors = Cors(allowed_origins)
        self._info: ServerInfo | None = None  # It is None while the server fails to give it.
        self._asking: asyncio.Task[ServerInfo] | None = None
        self._started = int(time.time())
        self._budget = Budget()
        self._in_flight = 0
        self._entry_lock = asyncio.Lock()
        self._secret = secrets.token_bytes()  # With it, no client of Triton's ports can work out a salt.

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.on_response_prepare.append(self._cors.label)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/v1/models/{name:.+}", self._models)
        app.router.add_post("/v1/completions", partial(self._admit, CompletionBody))
        app.router.add_post("/v1/chat/completions", partial(self._admit, ChatBody))
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (preflight := self._cors.preflight(request)) is not None:
            return preflight
        if request.path != "/health" and not has_key(request.headers.get("Authorization", ""), self._api_key):
            return _error(401, NO_KEY, code="invalid_api_key")
        if not self._api_key and not self._cors.allows(request) and (refusal := web_page_refusal(request)):
            return _error(403, str(refusal))
        try:
            return await handler(request)
        except errors.InvalidRequest as error:
            return _error(status_of(error), str(error), None if error.field in ("", "body") else error.field)
        except errors.SpecserveError as error:
            return _error(status_of(error), str(error))
        except web.HTTPException as error:
            return _error(error.status, f"{request.method} {request.path:.100}: {error.reason}")
        except ClientError as error:
            return _error(*describe_error(error, None))

    async def _health(self, request: web.Request) -> web.Response:
        asking = self._ask()
        await asyncio.wait([asking], timeout=_HEALTH_SECONDS if self._info else None)
        if asking.done():
            asking.result()
        return web.Response()

    async def _models(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name")
        served = (await self._describe(name)).model
        if name and name != served:
            return _unknown_model(name, served)
        model = {"id": served, "object": "model", "created": self._started, "owned_by": "specserve"}
        return web.json_response(model if name else {"object": "list", "data": [model]})

    async def _admit(self, kind: type[Body], request: web.Request) -> web.StreamResponse:
        """Counts the request before it is parsed, and before it gets the client's thread."""
        with Share(self._budget) as share:
            data = await read_body(request, share)
            info = self._info or await self._describe(None)
            if self._in_flight >= info.max_in_flight + OVERFLOW_REQUESTS:
                raise errors.Unavailable(f"the queue is full, with {self._in_flight} requests open")
            self._in_flight += 1
            try:
                async with self._entry_lock:  # Requests enter one by one, so that open streams run between.
                    await asyncio.sleep(0)
                return await self._complete(request, kind.parse(data))
            finally:
                self._in_flight -= 1

    async def _complete(self, request: web.Request, body: Body) -> web.StreamResponse:
        if body.model != (info := await self._describe(body.model)).model:
            return _unknown_model(body.model, info.model)
        options = body.options()
        options["cache_salt"] = self._salt(request, body)
        try:
            _check_length(body.text, info)
            if not body.stream:
                answer = await self._client.generate(body.text, **options)
                response = web.json_response(Replies(body).whole(answer))
                with _dropping_if_stalled(request):
                    async with asyncio.timeout(STALL_SECONDS):
                        await response.prepare(request)
                        await response.write_eof()
                return response
            async with self._client.stream(body.text, **options) as stream:
                first = await anext(stream)  # The headers wait for this, so that a refusal has its status.
                return await _stream(request, body, first, stream)
        except ClientError as error:
            return _error(*describe_error(error, body))

    def _salt(self, request: web.Request, body: Body) -> str:
        """A header only divides the scope of the address that sent it, so a forged one gains nothing."""
        scope = [self._api_key, request.remote, request.headers.getall("X-Forwarded-For", []), *body.scope]
        digest = hmac.digest(self._secret, json.dumps(scope).encode(), "sha256")
        return f"auto-{digest.hex()}:{body.cache_salt or ''}"

    async def _describe(self, model: str | None) -> ServerInfo:
        """The server is asked again unless it last had this model."""
        return self._info if self._info and self._info.model == model else await asyncio.shield(self._ask())

    def _ask(self) -> asyncio.Task[ServerInfo]:
        """Asks for the server's description. All who wait share one call."""

        def note(task: asyncio.Task[ServerInfo]) -> None:
            self._asking, self._info = None, None if task.cancelled() or task.exception() else task.result()

        if not self._asking:
            self._asking = asyncio.create_task(self._client.info(timeout=_INFO_SECONDS))
            self._asking.add_done_callback(note)
        return self._asking


def _check_length(prompt: Prompt, info: ServerInfo) -> None:
    """Four more processes would copy a long text before the server refused it."""
    # A template may leave out the reasoning in an assistant's message.
    texts = (
        [prompt] if isinstance(prompt, str) else [m["content"] for m in prompt if m["role"] != "assistant"]
    )
    if has_more_words(texts, info.max_prompt_words):
        cause = f"{sum(map(len, texts))} characters cannot fit the context of {info.max_model_len}"
        raise InvalidRequest("text_input", f"{cause} (max_model_len)")


def _unknown_model(name: str, served: str) -> web.Response:
    message = f"model: {name[:100]!r} is not served; this server has {served!r}"
    return _error(404, message, "model", "model_not_found")


async def _stream(request: web.Request, body: Body, first: Response, rest: AsyncStream) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    replies = Replies(body)

    async def send(*events: Json | str) -> None:
        texts = (event if isinstance(event, str) else json.dumps(event) for event in events)
        async with asyncio.timeout(STALL_SECONDS):
            await response.write("".join(f"data: {text}\n\n" for text in texts).encode())

    with _dropping_if_stalled(request):
        await response.prepare(request)
        await send(*replies.events(first))
        try:
            async for chunk in rest:
                await send(*replies.events(chunk))
        except ClientError as error:
            await send(error_body(*describe_error(error, body)))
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
