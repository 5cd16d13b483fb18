"""Serves the routes of OpenAI's and Anthropic's APIs, behind one set of guards."""

import asyncio
import hmac
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from specserve.core import errors
from specserve.gateway.anthropic import CountTokensBody, MessagesBody, MessagesReplies
from specserve.gateway.bodies import Body, CompletionBody
from specserve.gateway.chat import ChatBody
from specserve.gateway.cors import Cors
from specserve.gateway.errors import Problem
from specserve.gateway.fanout import stream_all
from specserve.gateway.limits import check_generation, check_listing
from specserve.gateway.replies import ChatReplies, CompletionReplies, Replies
from specserve.gateway.responses import ResponsesBody, ResponsesReplies
from specserve.gateway.sending import send_stream, send_whole
from specserve.gateway.tokens import DetokenizeBody, TokenizeBody
from specserve.proxy.access import NO_KEY, has_key, web_page_refusal
from specserve.proxy.intake import Budget, Share, read_body, status_of
from specserve.triton.wire import OVERFLOW_REQUESTS
from specserve_client import AsyncClient, ClientError, ServerInfo

_Reply = web.StreamResponse
_Route = Callable[[web.Request, Any, ServerInfo], Awaitable[_Reply]]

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
        routes: dict[str, tuple[type[Body | DetokenizeBody], _Route]] = {
            "/v1/completions": (CompletionBody, partial(self._generate, CompletionReplies)),
            "/v1/chat/completions": (ChatBody, partial(self._generate, ChatReplies)),
            "/v1/responses": (ResponsesBody, partial(self._generate, ResponsesReplies)),
            "/v1/messages": (MessagesBody, partial(self._generate, MessagesReplies)),
            "/v1/messages/count_tokens": (CountTokensBody, self._count_tokens),
            "/tokenize": (TokenizeBody, self._tokenize),
            "/detokenize": (DetokenizeBody, self._detokenize),
        }
        for path, (kind, route) in routes.items():
            app.router.add_post(path, partial(self._admit, kind, route))
        return app

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> _Reply:
        if (preflight := self._cors.preflight(request)) is not None:
            return preflight
        try:
            self._check_access(request)
            return await handler(request)
        except Problem as error:
            problem = error
        except errors.SpecserveError as error:
            field = error.field if isinstance(error, errors.InvalidRequest) else ""
            problem = Problem(status_of(error), str(error), None if field in ("", "body") else field)
        except web.HTTPException as error:
            problem = Problem(error.status, f"{request.method} {request.path:.100}: {error.reason}")
        except ClientError as error:
            problem = Problem.of(error, {})
        body = problem.for_anthropic() if request.path.startswith("/v1/messages") else problem.for_openai()
        return web.json_response(body, status=problem.status)

    def _check_access(self, request: web.Request) -> None:
        keys = (request.headers.get("Authorization", ""), f"Bearer {request.headers.get('X-Api-Key', '')}")
        if request.path != "/health" and not any(has_key(key, self._api_key) for key in keys):
            raise Problem(401, NO_KEY, code="invalid_api_key")
        if not self._api_key and not self._cors.allows(request) and (refusal := web_page_refusal(request)):
            raise Problem(403, str(refusal))

    async def _health(self, request: web.Request) -> web.Response:
        asking = self._ask()
        await asyncio.wait([asking], timeout=_HEALTH_SECONDS if self._info else None)
        if asking.done():
            asking.result()
        return web.Response()

    async def _models(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name")
        served = (await self._serving(name) if name else await self._describe(None)).model
        model = {"id": served, "object": "model", "created": self._started, "owned_by": "specserve"}
        return web.json_response(model if name else {"object": "list", "data": [model]})

    async def _admit(self, kind: type[Body | DetokenizeBody], route: _Route, request: web.Request) -> _Reply:
        """Counts the request before it is parsed, and before it gets the client's thread."""
        with Share(self._budget) as share:
            data = await read_body(request, share)
            info = self._info or await self._describe(None)
            with self._holding(1, info):
                async with self._entry_lock:  # Requests enter one by one, so that open streams run between.
                    await asyncio.sleep(0)
                body = kind.parse(data)
                info = await self._serving(body.model) if body.model else info
                body.model = info.model
                try:
                    return await route(request, body, info)
                except ClientError as error:
                    raise Problem.of(error, body.field_names) from None

    @contextmanager
    def _holding(self, places: int, info: ServerInfo) -> Iterator[None]:
        if self._in_flight + places > info.max_in_flight + OVERFLOW_REQUESTS:
            raise errors.Unavailable(f"the queue is full, with {self._in_flight} requests open")
        self._in_flight += places
        try:
            yield
        finally:
            self._in_flight -= places

    async def _generate(
        self, make_replies: Callable[[Any], Replies], request: web.Request, body: Body, info: ServerInfo
    ) -> _Reply:
        prompts, options = body.prompts, body.options()
        check_generation(prompts, options, info)
        options["cache_salt"] = self._salt(request, body)
        with self._holding(len(prompts) * body.choices_per_prompt - 1, info), Share(self._budget) as copies:
            if len(prompts) > 1:  # Each prompt is sent with a copy of the options.
                copies.grow_to(len(prompts) * len(json.dumps(options)))
            async with stream_all(self._client, prompts, options) as chunks:
                if body.stream:
                    return await send_stream(request, chunks, make_replies(body), body.field_names)
                answers = [chunk async for chunk in chunks]
            return await send_whole(request, make_replies(body).whole(answers))

    async def _count_tokens(self, request: web.Request, body: CountTokensBody, info: ServerInfo) -> _Reply:
        check_listing(prompt := body.conversation(), info)
        tokens = await self._client.tokenize(prompt, **body.prompt_options())
        return await send_whole(request, {"input_tokens": len(tokens.ids)})

    async def _tokenize(self, request: web.Request, body: TokenizeBody, info: ServerInfo) -> _Reply:
        check_listing(prompt := body.prompts[0], info)
        tokens = await self._client.tokenize(prompt, **body.prompt_options())
        reply = {"count": len(tokens.ids), "max_model_len": info.max_model_len, "tokens": tokens.ids}
        pieces = tokens.pieces if body.return_token_strs else None
        return await send_whole(request, reply | {"token_strs": pieces})

    async def _detokenize(self, request: web.Request, body: DetokenizeBody, info: ServerInfo) -> _Reply:
        check_listing(body.tokens, info)
        return await send_whole(request, {"prompt": await self._client.detokenize(body.tokens)})

    def _salt(self, request: web.Request, body: Body) -> str:
        """A header only divides the scope of the address that sent it, so a forged one gains nothing."""
        scope = [self._api_key, request.remote, request.headers.getall("X-Forwarded-For", []), *body.scope]
        digest = hmac.digest(self._secret, json.dumps(scope).encode(), "sha256")
        return f"auto-{digest.hex()}:{body.cache_salt or ''}"

    async def _serving(self, model: str) -> ServerInfo:
        if model != (info := await self._describe(model)).model:
            message = f"model: {model[:100]!r} is not served; this server has {info.model!r}"
            raise Problem(404, message, "model", "model_not_found")
        return info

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
