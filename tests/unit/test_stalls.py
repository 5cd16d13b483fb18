"""The gateway drops a client that stops sending or reading. A stand-in behind it answers without end."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace

from aiohttp.test_utils import TestServer

from specserve.bench.timing import from_steps
from specserve.gateway import app, sending
from specserve.proxy import intake

CHUNK = replace(from_steps(1, [(0, [1])]).answer, text="x" * 65536)
BODY = json.dumps({"model": "m", "prompt": "a", "stream": True}).encode()
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % len(BODY)


class Endless:
    def __init__(self):
        self.sent, self.left = 0, asyncio.Event()

    async def info(self, timeout):
        return SimpleNamespace(model="m", max_in_flight=1, max_model_len=8, max_prompt_words=8)

    @asynccontextmanager
    async def stream(self, *_, **__):
        async def chunks():
            while True:
                self.sent += 1
                yield CHUNK

        yield chunks()
        self.left.set()


def after_sending(data, monkeypatch, wait):
    async def run():
        behind = Endless()
        async with TestServer(app.Gateway(behind, "").application()) as server:
            reader, writer = await asyncio.open_connection(server.host, server.port)
            writer.write(data)
            try:
                return behind, await asyncio.wait_for(wait(behind, reader), 20)
            finally:
                writer.transport.abort()

    for module in (sending, intake):
        monkeypatch.setattr(module, "STALL_SECONDS", 0.2)
    return asyncio.run(run())


def test_a_body_that_never_arrives(monkeypatch):
    behind, status = after_sending(HEAD + BODY[:5], monkeypatch, lambda _, reader: reader.readline())
    assert (status.split()[1], behind.sent) == (b"408", 0)


def test_a_stream_that_is_never_read(monkeypatch):
    behind, _ = after_sending(HEAD + BODY, monkeypatch, lambda behind, _: behind.left.wait())
    assert 1 < behind.sent < 1000  # what the sockets' buffers hold
