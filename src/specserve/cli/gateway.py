"""`specserve gateway`: the OpenAI-compatible API in front of a running server."""

import os
from argparse import Namespace

from aiohttp import web

from specserve.core.config import API_KEY_VARIABLE
from specserve.core.errors import ConfigError, one_line
from specserve.gateway.app import Gateway
from specserve_client import AsyncClient

_EXIT_SECONDS = 2  # for streams to send what they have


def run(options: Namespace) -> int:
    gateway = Gateway(AsyncClient(options.url), options.api_key or os.environ.get(API_KEY_VARIABLE, ""))
    try:
        web.run_app(
            gateway.application(),
            host=options.host,
            port=options.port,
            backlog=1024,
            handler_cancellation=True,  # a client that leaves cancels its request
            shutdown_timeout=_EXIT_SECONDS,
            access_log=None,
            print=None,
        )
    except (OSError, OverflowError) as error:
        raise ConfigError(f"cannot listen on {options.host}:{options.port}: {one_line(error)}") from None
    return 0
