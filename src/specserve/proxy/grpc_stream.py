"""Passes gRPC messages between a client and Triton. Requests are checked, and responses pass as bytes."""

import asyncio
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext, StreamStreamMultiCallable
from tritonclient.grpc import service_pb2

from specserve.core.errors import InvalidRequest, SpecserveError, Unavailable
from specserve.proxy.checks import MAX_ID_LENGTH, Context, check_message
from specserve.proxy.intake import STALL_SECONDS, Budget, Share
from specserve.proxy.ticket import Ticket
from specserve.triton.tensors import ENSEMBLE
from specserve.triton.wire import OVERFLOW_REQUESTS, TICKET_PARAMETER, decode_error, encode_error

_Response = service_pb2.ModelStreamInferResponse
_STRICT = ("triton_grpc_error", "true")  # With this header, an error ends the whole stream with its code.


class Stream:
    """Relays a client's stream. Its requests share a ticket, and each has its own stream to Triton.

    Triton 2.51 can abort if one stream mixes a decoupled model's responses with any others.
    """

    def __init__(
        self,
        client: ServicerContext,
        triton: StreamStreamMultiCallable,
        ticket: Ticket,
        budget: Budget,
        context: Context,
        max_in_flight: int,
    ) -> None:
        self._client, self._triton, self._ticket, self._budget = client, triton, ticket, budget
        self._context = context
        self._is_strict = _STRICT in map(tuple, client.invocation_metadata())
        self._room = asyncio.Semaphore(max_in_flight + OVERFLOW_REQUESTS)  # Further requests wait unread.
        self._tasks = asyncio.TaskGroup()
        self._reading: asyncio.Task[None] | None = None
        self._last_ordered: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()
        self._failure: SpecserveError | None = None  # After a failure, nothing passes in either direction.

    async def relay(self) -> None:
        async with self._tasks:
            self._reading = self._tasks.create_task(self._read_all())
        if self._failure:
            raise self._failure

    async def _read_all(self) -> None:
        while not self._failure and await self._read_next():
            pass

    async def _read_next(self) -> bool:
        """Returns whether the client may send more."""
        await self._room.acquire()
        if (message := await self._client.read()) is grpc.aio.EOF:
            return False
        share, request_id = Share(self._budget), ""
        try:
            request = decode(service_pb2.ModelInferRequest, message)
            request_id = request.id[:MAX_ID_LENGTH]
            message = admit(request, share, self._ticket, self._context)
        except SpecserveError as error:
            message = request = None  # The client may be slow to take the refusal.
            self._room.release()
            await self._refuse(request_id, error.with_traceback(None))
            return True
        is_ordered = request.model_name == ENSEMBLE  # Triton 2.51 answers in order unless decoupled.
        after = self._last_ordered if is_ordered else None
        task = self._tasks.create_task(self._answer(message, share, after))
        self._last_ordered = task if is_ordered else self._last_ordered
        return True

    async def _answer(self, request: bytes, share: Share, after: asyncio.Task[None] | None) -> None:
        try:
            async for message in self._triton(iter([request])):
                if after:
                    await asyncio.wait([after])
                if self._is_strict and (cause := _Response.FromString(message).error_message):
                    self._fail(decode_error(cause))
                await self._send(message)
        except grpc.aio.AioRpcError:
            self._fail(Unavailable("Triton has stopped"))
        finally:
            share.release()
            self._room.release()

    async def _refuse(self, request_id: str, error: SpecserveError) -> None:
        if self._is_strict:
            return self._fail(error)
        response = _Response(error_message=encode_error(error))
        response.infer_response.id = request_id
        response.infer_response.parameters["triton_final_response"].bool_param = True
        await self._send(response.SerializeToString())

    async def _send(self, message: bytes) -> None:
        async with self._writing:
            if not self._failure and not await write(self._client, message):
                self._fail(Unavailable(f"the client has left, or took no data for {STALL_SECONDS} s"))

    def _fail(self, error: SpecserveError) -> None:
        self._failure = self._failure or error
        self._ticket.cancel()
        if self._reading:
            self._reading.cancel()  # The client may keep its side open for ever.


async def write(client: ServicerContext, message: bytes) -> bool:
    """Returns whether the client took it."""
    with suppress(TimeoutError, grpc.aio.BaseError):
        async with asyncio.timeout(STALL_SECONDS):
            await client.write(message)
        return True
    return False


def decode(kind: Any, message: bytes) -> Any:
    try:
        return kind.FromString(message)
    except DecodeError:
        raise InvalidRequest("request", f"not a {kind.__name__}") from None


def admit(request: service_pb2.ModelInferRequest, share: Share, ticket: Ticket, context: Context) -> bytes:
    """Checks the request, and returns the message for Triton."""
    check_message(request, context)
    request.DiscardUnknownFields()
    request.parameters[TICKET_PARAMETER].string_param = ticket.name
    message: bytes = request.SerializeToString()
    share.grow_to(len(message))
    return message
