"""Triton's gRPC port. Responses pass as bytes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc.aio import AioRpcError, ServicerContext
from tritonclient.grpc import service_pb2

from specserve.core.config import MAX_REQUEST_BYTES, Config
from specserve.core.errors import InvalidRequest, SpecserveError, Unavailable
from specserve.proxy import checks
from specserve.proxy.access import NO_KEY, has_key
from specserve.proxy.intake import STALL_SECONDS, Budget, Share
from specserve.proxy.ticket import Ticket
from specserve.triton.wire import SPARE_PLACES, TICKET_PARAMETER, decode_error, encode_error

_SERVICE = "/inference.GRPCInferenceService/"
_HEALTH = ("/grpc.health.v1.Health/Check", f"{_SERVICE}ServerLive", f"{_SERVICE}ServerReady")
_READING = (
    "ServerMetadata",
    "ModelReady",
    "ModelMetadata",
    "ModelConfig",
    "ModelStatistics",
    "RepositoryIndex",
)
_CONTROL = {
    "RepositoryModelLoad": service_pb2.RepositoryModelLoadRequest,
    "RepositoryModelUnload": service_pb2.RepositoryModelUnloadRequest,
}
_FINAL = "triton_final_response"
_STRICT = ("triton_grpc_error", "true")  # With this header, an error ends the whole stream with its code.
_MOST_QUESTION_BYTES = 1024
_CODES = {InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT, Unavailable: grpc.StatusCode.UNAVAILABLE}

# A local socket needs no pings to measure its bandwidth.
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
SERVER_OPTIONS = [
    # A little more than the limit, so that `spec_decode` can name the input that is just too long.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES + 2**16),
    ("grpc.so_reuseport", 0),
]


class GrpcPort(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, address: str, config: Config, api_key: str, budget: Budget, cancelled: Path) -> None:
        self._triton = grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)
        self._config, self._api_key, self._budget, self._cancelled = config, api_key, budget, cancelled

    def service(self, call: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
        """Every method is handled as a stream, so that a refusal comes before any message is read."""
        path, name = call.method, call.method.removeprefix(_SERVICE)
        handler: Callable[[ServicerContext], Awaitable[None]]
        if name == "ModelStreamInfer":
            handler = self._stream
        elif name == "ModelInfer":
            handler = self._infer
        elif path in _HEALTH or name in _READING or (name in _CONTROL and self._config.allow_model_control):
            handler = partial(self._ask, path)
        else:
            handler = partial(_refuse, name)

        async def guarded(_: object, context: ServicerContext) -> None:
            authorization = dict(call.invocation_metadata).get("authorization", "")
            if not (path in _HEALTH or has_key(authorization, self._api_key)):
                refusal = InvalidRequest(f"api_key: {NO_KEY}")
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, encode_error(refusal))
            try:
                await handler(context)
            except AioRpcError as error:
                await context.abort(error.code(), error.details())
            except SpecserveError as error:
                await context.abort(_CODES.get(type(error), grpc.StatusCode.INTERNAL), encode_error(error))

        return grpc.stream_stream_rpc_method_handler(guarded)

    async def _ask(self, path: str, context: ServicerContext) -> None:
        question = await context.read() or b""
        if kind := _CONTROL.get(path.removeprefix(_SERVICE)):
            checks.check_control(_decode(kind, question).parameters)
        if len(question) > _MOST_QUESTION_BYTES:
            raise InvalidRequest(f"request: should have at most {_MOST_QUESTION_BYTES} bytes")
        await _write(context, await self._triton.unary_unary(path)(question))

    async def _infer(self, context: ServicerContext) -> None:
        async def call(message: bytes) -> bytes:
            return bytes(await self._triton.unary_unary(f"{_SERVICE}ModelInfer")(message))

        ticket, kind = Ticket(self._cancelled), service_pb2.ModelInferRequest
        with Share(self._budget) as share:
            message = _admit(_decode(kind, await context.read() or b""), share, ticket)
            await _write(context, await ticket.run(call(message)))

    async def _stream(self, context: ServicerContext) -> None:
        ticket = Ticket(self._cancelled)
        stream = _Stream(context, ticket, self._budget, self._config.max_num_seqs + self._config.max_queue)
        call = self._triton.stream_stream(f"{_SERVICE}ModelStreamInfer")
        await ticket.run(stream.relay(call))


class _Stream:
    """A client's stream, and ours to Triton. It may carry many requests, which share a ticket."""

    def __init__(self, client: ServicerContext, ticket: Ticket, budget: Budget, places: int) -> None:
        self._client, self._ticket, self._budget = client, ticket, budget
        self._is_strict = _STRICT in map(tuple, client.invocation_metadata())
        self._room = asyncio.Semaphore(places + SPARE_PLACES)  # Further requests wait unread.
        self._shares: list[Share] = []  # one for each unanswered request
        self._writing = asyncio.Lock()
        self._failure: SpecserveError | None = None  # After it, nothing more passes in either direction.
        self._responses: Any = None

    async def relay(self, call: grpc.aio.StreamStreamMultiCallable) -> None:
        self._responses = call(self._requests())
        try:
            async for message in self._responses:
                self._note(service_pb2.ModelStreamInferResponse.FromString(message))
                await self._send(message)
                if self._failure and not self._shares:
                    break  # The client may keep its side open for ever.
        finally:
            self._responses.cancel()
            while self._shares:
                self._shares.pop().release()
        if self._failure:
            raise self._failure

    def _note(self, response: service_pb2.ModelStreamInferResponse) -> None:
        if self._shares and (response.error_message or response.infer_response.parameters[_FINAL].bool_param):
            # Ids need not be unique, so which request has ended is unknown. The smallest is a safe guess.
            self._shares.sort(key=lambda share: -share.taken)
            self._shares.pop().release()
            self._room.release()
        if response.error_message and self._is_strict and not self._failure:
            self._fail(decode_error(response.error_message))

    async def _requests(self) -> AsyncIterator[bytes]:
        while not self._failure:
            await self._room.acquire()
            if (message := await self._client.read()) is grpc.aio.EOF or self._responses.done():
                return
            share, request_id = Share(self._budget), ""
            try:
                request = _decode(service_pb2.ModelInferRequest, message)
                request_id = request.id[:1024]
                message = _admit(request, share, self._ticket)
            except SpecserveError as error:
                message = request = None
                self._room.release()
                await self._refuse(request_id, error)
                continue
            self._shares.append(share)
            yield message
            message = request = None  # An idle stream should not hold its last request.

    async def _refuse(self, request_id: str, error: SpecserveError) -> None:
        if self._is_strict:
            return self._fail(error)
        response = service_pb2.ModelStreamInferResponse(error_message=encode_error(error))
        response.infer_response.id = request_id
        response.infer_response.parameters[_FINAL].bool_param = True
        await self._send(response.SerializeToString())

    async def _send(self, message: bytes) -> None:
        async with self._writing:
            if not self._failure and not await _write(self._client, message):
                self._fail(Unavailable(f"the client took no data for {STALL_SECONDS} s"))

    def _fail(self, error: SpecserveError) -> None:
        self._failure = error
        self._ticket.cancel()


async def _write(client: ServicerContext, message: bytes) -> bool:
    """Whether the client took it."""
    with suppress(TimeoutError, grpc.aio.BaseError):
        async with asyncio.timeout(STALL_SECONDS):
            await client.write(message)
        return True
    return False


async def _refuse(name: str, context: ServicerContext) -> None:
    await context.abort(
        grpc.StatusCode.PERMISSION_DENIED, encode_error(InvalidRequest(f"{name:.80}: not served"))
    )


def _decode(kind: Any, message: bytes) -> Any:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise InvalidRequest(f"request: not a {kind.__name__}") from None


def _admit(request: service_pb2.ModelInferRequest, share: Share, ticket: Ticket) -> bytes:
    checks.check_message(request)
    request.DiscardUnknownFields()
    request.parameters[TICKET_PARAMETER].string_param = ticket.name
    message: bytes = request.SerializeToString()
    share.grow_to(len(message))
    return message
