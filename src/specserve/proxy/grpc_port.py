"""Decides which of Triton's gRPC methods are served, and to whom."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import grpc
from grpc.aio import AioRpcError, ServicerContext
from tritonclient.grpc import service_pb2

from specserve.core.config import MAX_REQUEST_BYTES, Config
from specserve.core.errors import InvalidRequest, SpecserveError, Unavailable
from specserve.proxy import checks
from specserve.proxy.access import NO_KEY, has_key
from specserve.proxy.grpc_stream import Stream, admit, decode, write
from specserve.proxy.intake import STALL_SECONDS, Budget, Share
from specserve.proxy.ticket import Ticket
from specserve.triton.wire import encode_error

_SERVICE = "/inference.GRPCInferenceService/"
_HEALTH = ("/grpc.health.v1.Health/Check", f"{_SERVICE}ServerLive", f"{_SERVICE}ServerReady")
_READ_ONLY = {"ServerMetadata", "RepositoryIndex"}
_READ_ONLY |= {"ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics"}
_CONTROL = {
    "RepositoryModelLoad": service_pb2.RepositoryModelLoadRequest,
    "RepositoryModelUnload": service_pb2.RepositoryModelUnloadRequest,
}
_MAX_QUERY_BYTES = 1024
_CODES = {InvalidRequest: grpc.StatusCode.INVALID_ARGUMENT, Unavailable: grpc.StatusCode.UNAVAILABLE}

# A local socket needs no pings to measure its bandwidth.
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.http2.bdp_probe", 0)]
SERVER_OPTIONS = [
    # This is a little over the limit, so that `spec_decode` can name the input that is just too long.
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES + 2**16),
    ("grpc.so_reuseport", 0),
    ("grpc.http.tarpit", 0),  # gRPC would hold back its refusal of a large message for up to a second.
]


class GrpcPort(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(
        self,
        address: str,
        config: Config,
        api_key: str,
        budget: Budget,
        context: checks.Context,
        cancelled: Path,
    ) -> None:
        self._triton = grpc.aio.insecure_channel(address, options=_CHANNEL_OPTIONS)
        self._config, self._api_key, self._budget, self._cancelled = config, api_key, budget, cancelled
        self._context = context

    def service(self, call: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler:
        """Every method is handled as a stream, so that a refusal comes before any message is read."""
        path, name = call.method, call.method.removeprefix(_SERVICE)
        handler: Callable[[ServicerContext], Awaitable[None]]
        if name == "ModelStreamInfer":
            handler = self._stream
        elif name == "ModelInfer":
            handler = self._infer
        elif path in _HEALTH or name in _READ_ONLY or (name in _CONTROL and self._config.allow_model_control):
            handler = partial(self._ask, path)
        else:
            handler = partial(_refuse, name)

        async def guarded(_: object, context: ServicerContext) -> None:
            authorization = dict(call.invocation_metadata).get("authorization", "")
            if not (path in _HEALTH or has_key(authorization, self._api_key)):
                refusal = InvalidRequest("api_key", NO_KEY)
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, encode_error(refusal))
            try:
                return await handler(context)
            except AioRpcError as error:
                code, cause = error.code(), error.details()
            except SpecserveError as error:
                code, cause = _CODES.get(type(error), grpc.StatusCode.INTERNAL), encode_error(error)
            await context.abort(code, cause)  # gRPC keeps this exception, so it must not lead to the request.

        return grpc.stream_stream_rpc_method_handler(guarded)

    async def _ask(self, path: str, context: ServicerContext) -> None:
        query = b"" if path in _HEALTH else await _read(context)  # Without the key, nothing is read.
        if kind := _CONTROL.get(path.removeprefix(_SERVICE)):
            checks.check_control(decode(kind, query).parameters)
        if len(query) > _MAX_QUERY_BYTES:
            raise InvalidRequest("request", f"should have at most {_MAX_QUERY_BYTES} bytes")
        await write(context, await self._triton.unary_unary(path)(query))

    async def _infer(self, context: ServicerContext) -> None:
        async def call(message: bytes) -> bytes:
            return bytes(await self._triton.unary_unary(f"{_SERVICE}ModelInfer")(message))

        ticket, kind = Ticket(self._cancelled), service_pb2.ModelInferRequest
        with Share(self._budget) as share:
            message = admit(decode(kind, await _read(context)), share, ticket, self._context)
            await write(context, await ticket.run(call(message)))

    async def _stream(self, context: ServicerContext) -> None:
        ticket, max_in_flight = Ticket(self._cancelled), self._config.max_num_seqs + self._config.max_queue
        triton = self._triton.stream_stream(f"{_SERVICE}ModelStreamInfer")
        await ticket.run(Stream(context, triton, ticket, self._budget, self._context, max_in_flight).relay())


async def _read(context: ServicerContext) -> bytes:
    try:
        return bytes(await asyncio.wait_for(context.read(), STALL_SECONDS) or b"")
    except TimeoutError:
        raise InvalidRequest("request", f"did not arrive within {STALL_SECONDS} s") from None


async def _refuse(name: str, context: ServicerContext) -> None:
    refusal = InvalidRequest(name[:80], "not served")
    await context.abort(grpc.StatusCode.PERMISSION_DENIED, encode_error(refusal))
