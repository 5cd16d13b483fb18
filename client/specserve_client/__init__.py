"""Provides a typed client for specserve, over gRPC or HTTP."""

from specserve_client.aio import AsyncClient, AsyncStream
from specserve_client.client import Client, Stream
from specserve_client.errors import ClientError, InvalidRequest, RequestTimeout, ServerError, Unavailable
from specserve_client.messages import Message, Options, Response, ServerInfo, Tokens, ToolCall

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Client",
    "ClientError",
    "InvalidRequest",
    "Message",
    "Options",
    "RequestTimeout",
    "Response",
    "ServerError",
    "ServerInfo",
    "Stream",
    "Tokens",
    "ToolCall",
    "Unavailable",
]
