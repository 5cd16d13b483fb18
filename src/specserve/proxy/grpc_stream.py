"""Passes gRPC messages between a client and Triton. Requests are checked, and responses pass as bytes."""

import asyncio
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc.aio import ServicerContext, StreamStreamCall
from tritonclient.grpc import service_pb2

from specserve.core.errors import InvalidRequest, SpecserveError, Unavailable
from specserve.proxy.checks import MAX_ID_LENGTH, check_message
from specserve.proxy.intake import STALL_SECONDS, Budget, Share
from specserve.proxy.ticket import Ticket
from specserve.triton.wire import SPARE_PLACES, TICKET_PARAMETER, decode_error, encode_error

_FINAL = "triton_final_response"
_STRICT = ("triton_grpc_error", "true")  # With this header, an error ends the whole stream with its code.


class Stream:
    """A client's stream, and ours to Triton. It may carry many requests, which share a ticket."""

    def __init__(
        self, client: ServicerContext, triton: StreamStreamCall, ticket: Ticket, budget: Budget, places: int
    ) -> None:
        self._client, self._triton, self._ticket, self._budget = client, triton, ticket, budget
        self._is_strict = _STRICT in map(tuple, client.invocation_metadata())
        self._room = asyncio.Semaphore(places + SPARE_PLACES)  # Further requests wait unread.
        self._shares: list[Share] = []  # one for each unanswered request
        self._writing = asyncio.Lock()
        self._failure: SpecserveError | None = None  # After it, nothing more passes in either direction.

    async def relay(self) -> None:
        forwarding = asyncio.create_task(self._forward_requests())
        try:
            async for message in self._triton:
                self._note(service_pb2.ModelStreamInferResponse.FromString(message))
                await self._send(message)
                if self._failure and not self._shares:
                    await self._triton.done_writing()  # The client may keep its side open for ever.
        finally:
            forwarding.cancel()
            while self._shares:
                self._shares.pop().release()
        if self._failure:
            raise self._failure

    async def _forward_requests(self) -> None:
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # `relay` hears of it too.
            try:
                while not self._failure and await self._forward_next():
                    pass
            finally:
                await self._triton.done_writing()

    async def _forward_next(self) -> bool:
        """Returns whether the client may send more."""
        await self._room.acquire()
        message = await self._client.read()
        if message is grpc.aio.EOF or self._failure:
            return False
        share, request_id = Share(self._budget), ""
        try:
            request = decode(service_pb2.ModelInferRequest, message)
            request_id = request.id[:MAX_ID_LENGTH]
            message = admit(request, share, self._ticket)
        except SpecserveError as error:
            self._room.release()
            await self._refuse(request_id, error)
        else:
            self._shares.append(share)
            await self._triton.write(message)
        return True

    def _note(self, response: service_pb2.ModelStreamInferResponse) -> None:
        if self._shares and (response.error_message or response.infer_response.parameters[_FINAL].bool_param):
            # Ids need not be unique, so which request has ended is unknown. The smallest is a safe guess.
            self._shares.sort(key=lambda share: -share.taken)
            self._shares.pop().release()
            self._room.release()
        if response.error_message and self._is_strict and not self._failure:
            self._fail(decode_error(response.error_message))

    async def _refuse(self, request_id: str, error: SpecserveError) -> None:
        if self._is_strict:
            return self._fail(error)
        response = service_pb2.ModelStreamInferResponse(error_message=encode_error(error))
        response.infer_response.id = request_id
        response.infer_response.parameters[_FINAL].bool_param = True
        await self._send(response.SerializeToString())

    async def _send(self, message: bytes) -> None:
        async with self._writing:
            if not self._failure and not await write(self._client, message):
                self._fail(Unavailable(f"the client has left, or took no data for {STALL_SECONDS} s"))

    def _fail(self, error: SpecserveError) -> None:
        self._failure = error
        self._ticket.cancel()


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
        raise InvalidRequest(f"request: not a {kind.__name__}") from None


def admit(request: service_pb2.ModelInferRequest, share: Share, ticket: Ticket) -> bytes:
    """The message for Triton."""
    check_message(request)
    request.DiscardUnknownFields()
    request.parameters[TICKET_PARAMETER].string_param = ticket.name
    message: bytes = request.SerializeToString()
    share.grow_to(len(message))
    return message
