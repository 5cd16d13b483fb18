"""The launcher runs this beside Triton: python -m specserve.proxy TOKENS WORDS FOLDER"""

import asyncio
import os
import sys
from pathlib import Path

import grpc

from specserve.core.config import API_KEY_VARIABLE
from specserve.core.errors import ConfigError
from specserve.core.files import load_config
from specserve.proxy.checks import Context
from specserve.proxy.grpc_port import SERVER_OPTIONS, GrpcPort
from specserve.proxy.http_port import HttpPort
from specserve.proxy.intake import Budget
from specserve.proxy.listening import EXIT_SECONDS, listening, serve_until_stopped
from specserve.triton.wire import RunFolder


async def serve(folder: RunFolder, context: Context, api_key: str) -> None:
    config, budget = load_config(folder.config, {}), Budget()
    server = grpc.aio.server(
        handlers=[GrpcPort(folder.grpc_address, config, api_key, budget, context, folder.cancelled)],
        options=SERVER_OPTIONS,
    )
    try:
        server.add_insecure_port(f"{config.host}:{config.grpc_port}")
    except RuntimeError:
        raise ConfigError(f"cannot listen on {config.host}:{config.grpc_port}") from None
    await server.start()
    metrics = HttpPort(folder.metrics_socket, api_key).metrics()
    inference = HttpPort(folder.http_socket, api_key).inference(
        budget, context, folder.cancelled, config.allow_model_control
    )
    # The HTTP port opens last, since it is the one that says that the server is ready.
    async with (
        listening(metrics, config.host, config.metrics_port),
        listening(inference, config.host, config.http_port),
    ):
        await serve_until_stopped()
        await server.stop(EXIT_SECONDS)


if __name__ == "__main__":
    try:
        context, folder = Context(*map(int, sys.argv[1:3])), RunFolder(Path(sys.argv[3]))
        asyncio.run(serve(folder, context, os.environ.get(API_KEY_VARIABLE, "")))
    except ConfigError as error:
        sys.exit(f"specserve serve: error: {error}")
