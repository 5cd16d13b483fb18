"""`specserve gateway`: the OpenAI-compatible API in front of a running server."""

import asyncio
from argparse import Namespace

from specserve.gateway.app import Gateway
from specserve.proxy.access import read_api_key
from specserve.proxy.listening import listening, serve_until_stopped
from specserve_client import AsyncClient


def run(options: Namespace) -> int:
    api_key = read_api_key(options.api_key)

    async def serve() -> None:
        gateway = Gateway(AsyncClient(options.url, api_key=api_key), api_key, options.allowed_origin)
        async with listening(gateway.application(), options.host, options.port):
            await serve_until_stopped()

    asyncio.run(serve())
    return 0
