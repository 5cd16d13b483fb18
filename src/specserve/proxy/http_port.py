"""Serves Triton's HTTP and metrics ports."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

from aiohttp import ClientError, ClientResponse, ClientSession, ClientTimeout, UnixConnector, web
from aiohttp.typedefs import Handler

from specserve.core.errors import InvalidRequest, SpecserveError, Unavailable
from specserve.proxy import checks
from specserve.proxy.access import NO_KEY, has_key, web_page_refusal
from specserve.proxy.intake import STALL_SECONDS, Budget, Share, read_body, status_of
from specserve.proxy.ticket import Ticket
from specserve.triton.wire import encode_error

_NAME = "{model:[A-Za-z0-9_-]{1,80}}"
_MODEL = f"/v2/models/{_NAME}{{version:(?:/versions/[0-9]{{1,9}})?}}"
_JSON_LENGTH = "Inference-Header-Content-Length"
_ANSWER_HEADERS = ("Content-Type", "Content-Length", "Content-Encoding", _JSON_LENGTH)


class HttpPort:
    """Only the route is the client's own: headers and bodies are written here."""

    def __init__(self, socket: Path, api_key: str) -> None:
        self._api_key = api_key
        self._triton = ClientSession(
            "http://triton",
            # An idle connection would keep Triton 2.51 from stopping.
            connector=UnixConnector(str(socket), limit=0, force_close=True),
            timeout=ClientTimeout(),
            auto_decompress=False,
            skip_auto_headers=["Accept-Encoding"],
        )

    def metrics(self) -> web.Application:
        app = self._application()
        app.router.add_get("/metrics{slash:/?}", self._ask, allow_head=False)
        return app

    def inference(
        self, budget: Budget, context: checks.Context, cancelled: Path, allow_model_control: bool
    ) -> web.Application:
        async def infer(request: web.Request) -> web.StreamResponse:
            with Share(budget) as share:
                return await self._infer(request, share, Ticket(cancelled), context)

        app = self._application()
        app.router.add_post(_MODEL + "/{route:infer|generate|generate_stream}", infer)
        for path in ("/v2", "/v2/health/{state:live|ready}", _MODEL + "{part:(?:/ready|/config|/stats)?}"):
            app.router.add_get(path, self._ask, allow_head=False)
        app.router.add_post("/v2/repository/index", self._ask)
        if allow_model_control:
            app.router.add_post(f"/v2/repository/models/{_NAME}/{{action:load|unload}}", self._control)
        return app

    def _application(self) -> web.Application:
        app = web.Application(middlewares=[self._guard])
        app.on_cleanup.append(lambda _: self._triton.close())
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        is_open = request.path.rstrip("/") in ("/v2/health/live", "/v2/health/ready", "/metrics")
        if not (is_open or has_key(request.headers.get("Authorization", ""), self._api_key)):
            return _error(401, InvalidRequest("api_key", NO_KEY))
        if not self._api_key and (refusal := web_page_refusal(request)):
            return _error(403, refusal)
        try:
            return await handler(request)
        except SpecserveError as error:
            return _error(status_of(error), error)
        except web.HTTPException as error:
            return _error(error.status, InvalidRequest(f"{request.method} {request.path:.100}", "not served"))

    async def _ask(self, request: web.Request) -> web.StreamResponse:
        return await self._forward(request, None, {})

    async def _control(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, Share(Budget()))
        return await self._forward(request, checks.rewrite_control(body), {})

    async def _infer(
        self, request: web.Request, share: Share, ticket: Ticket, context: checks.Context
    ) -> web.StreamResponse:
        headers = {"Content-Type": "application/json"}  # Triton 2.51 parses a form's body on its stack.
        checks.check_model(request.match_info["model"])
        body = await read_body(request, share)
        if request.match_info["route"] == "infer":
            body, length = checks.rewrite_infer(body, request.headers.get(_JSON_LENGTH), ticket.name, context)
            headers[_JSON_LENGTH] = str(length)
            if (encoding := request.headers.get("Accept-Encoding")) in ("gzip", "deflate"):
                headers["Accept-Encoding"] = encoding
        else:
            body = checks.rewrite_generate(body, ticket.name, context)
        return await ticket.run(self._forward(request, body, headers))

    async def _forward(
        self, request: web.Request, body: bytes | None, headers: Mapping[str, str]
    ) -> web.StreamResponse:
        try:
            answer = await self._triton.request(request.method, request.path, data=body, headers=headers)
        except ClientError:
            raise Unavailable("Triton has stopped") from None
        async with answer:
            return await _relay(answer, request)


async def _relay(answer: ClientResponse, request: web.Request) -> web.StreamResponse:
    headers = {name: answer.headers[name] for name in _ANSWER_HEADERS if name in answer.headers}
    response = web.StreamResponse(status=answer.status, headers=headers)
    try:
        await response.prepare(request)
        async for chunk in answer.content.iter_any():
            async with asyncio.timeout(STALL_SECONDS):
                await response.write(chunk)
    except (TimeoutError, ConnectionError, ClientError):
        if request.transport:
            request.transport.abort()  # This cancels the handler, and so the ticket.
        while not answer.content.exception() and await answer.content.readany():
            pass
    return response


def _error(status: int, error: Exception) -> web.Response:
    return web.json_response({"error": encode_error(error)}, status=status)
