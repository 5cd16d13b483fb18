"""Requests that could harm a server or its other clients, for soak.py. The server is on the default ports."""

import asyncio
import gzip
import json
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple

import aiohttp
import grpc
from tritonclient.grpc import service_pb2

HTTP, GRPC, METRICS, OPENAI = (f"127.0.0.1:{port}" for port in (8000, 8001, 8002, 9000))
GENERATE, INFER = f"{HTTP}/v2/models/spec_decode/generate", f"{HTTP}/v2/models/ensemble/infer"
CHAT, COMPLETE = f"{OPENAI}/v1/chat/completions", f"{OPENAI}/v1/completions"
RESPONSES, MESSAGES = f"{OPENAI}/v1/responses", f"{OPENAI}/v1/messages"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
REFUSED = {"400", "403", "404", "405", "413", "invalid request", "RESOURCE_EXHAUSTED"}
BUSY = {"503", "unavailable"}


Send = Callable[[], Awaitable[list[str]]]  # It gives an outcome for each request.


class Harm(NamedTuple):
    name: str
    send: Send
    right: set[str]
    at_once: int = 1
    is_too_large: bool = False  # and so to be refused within a second


class Result(NamedTuple):
    name: str
    outcomes: Counter[str]
    slowest_seconds: float
    is_right: bool
    is_too_large: bool


async def post(url: str, body: bytes, headers: dict[str, str] = FORM) -> list[str]:
    session = aiohttp.ClientSession(headers=headers)
    async with session, session.post(f"http://{url}", data=BytesIO(body)) as response:
        text = await response.text()  # /generate gives every error as 400.
    return [next((kind for kind in ("unavailable", "timeout") if f"{kind}: " in text), str(response.status))]


def message(text: str, max_tokens: int, model: str = "spec_decode") -> bytes:
    add = partial((request := service_pb2.ModelInferRequest(model_name=model)).inputs.add, shape=[1, 1])
    add(name="text_input", datatype="BYTES", contents={"bytes_contents": [text.encode()]})
    add(name="max_tokens", datatype="INT32", contents={"int_contents": [max_tokens]})
    return bytes(request.SerializeToString())


def _streams(channel: grpc.aio.Channel) -> grpc.aio.StreamStreamMultiCallable:
    parse = service_pb2.ModelStreamInferResponse.FromString
    return channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer", None, parse)


async def pipeline(*requests: bytes) -> list[str]:
    async with grpc.aio.insecure_channel(GRPC) as channel:
        try:
            errors = [each.error_message async for each in _streams(channel)(iter(requests))]
            return [n.removeprefix("in ensemble 'ensemble', ").partition(":")[0] or "200" for n in errors]
        except grpc.aio.AioRpcError as error:
            return [error.code().name]


async def open_and_cancel(count: int, seconds: float) -> list[str]:
    async with grpc.aio.insecure_channel(GRPC) as channel:
        for _ in range(count):
            call = _streams(channel)()
            await call.write(message("Once upon a time " * 40, 4000))
            await asyncio.sleep(seconds / count)
            call.cancel()
    return ["cancelled"] * count


def tool(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def harms(model: str) -> Iterator[Harm]:
    def to(url: str, **fields: Any) -> Send:
        named = {"model": model} if url.startswith(OPENAI) else {}
        return partial(post, url, json.dumps(named | fields).encode())

    def chat(content: str, turns: int = 1, **fields: Any) -> Send:
        return to(CHAT, messages=[{"role": "user", "content": content}] * turns, **fields)

    def guided(kind: str, guide: str, **fields: Any) -> Send:
        return greet(guided_decoding_guide_type=kind, guided_decoding_guide=guide, **fields)

    def large(name: str, send: Send, at_once: int = 1) -> Harm:
        return Harm(name, send, REFUSED | (BUSY if at_once > 1 else set()), at_once, is_too_large=True)

    greet = partial(to, GENERATE, text_input="Hi")
    for megabytes in (5, 50):
        text = "x" * megabytes * 10**6
        for url in (GENERATE, INFER, COMPLETE, f"{METRICS}/metrics"):
            yield large(f"{megabytes} MB to {url.partition('/')[2]}", to(url, text_input=text))
        yield large(f"{megabytes} MB over gRPC", partial(pipeline, message(text, 1)))
    bomb = gzip.compress(bytes(10**8))
    yield large("a gzip bomb", partial(post, GENERATE, bomb, {"Content-Encoding": "gzip"}))
    for url in (GENERATE, INFER, CHAT):
        route = url.rpartition("/")[2]
        yield large(f"deep JSON to {route}", partial(post, url, b"[" * 4_000_000))
        yield large(f"a million lists to {route}", to(url, inputs=[[]] * 1_000_000))
    words = "word 1 " * 90_000
    yield large("long prompts over HTTP", to(GENERATE, text_input=words), 40)
    yield large("long prompts over gRPC", partial(pipeline, message(words, 1)), 40)
    yield large("long chats", chat(words), 40)
    yield large("chats of 3.9 MB", chat("word 1 " * 550, turns=1000), 4)
    lists = {"stop_words": ["x" * 10_240] * 64, "bad_words": ["x"] * 10_240}
    for name, value in {**lists, "cache_salt": "x" * 1280, "prediction": words}.items():
        yield large(f"{name} past its limit", greet(**{name: value}))
    turns = json.dumps([{"role": "user", "content": ""}] * 40_960)
    yield large("messages past their limit", to(GENERATE, text_input=turns, conversation=True))
    yield large("a guide past its limit", guided("regex", "a" * 655_360))
    yield large("ids past their limit", to(GENERATE, input_ids=[1] * 1_310_720))
    yield large("ids past the context", to(COMPLETE, prompt=[1] * 131_072), 8)
    yield large("tools past their limit", chat("Hi", tools=[tool(f"t{n}", {}) for n in range(2560)]))
    yield large("long tools", chat("Hi", tools=[tool("t", {"description": words[:500_000]})]), 8)
    yield large("long texts to tokenise", to(f"{OPENAI}/tokenize", prompt=words * 6), 4)
    yield large("too many scores", to(COMPLETE, prompt=[1] * 1000, echo=True, logprobs=5, n=64))
    for url in (RESPONSES, MESSAGES):
        yield large(f"5 MB to {url.partition('/')[2]}", to(url, input="x" * 5_000_000))

    chain: dict[str, Any] = {f"{n}": {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(1300)}
    chain["1300"] = {}
    schema = json.dumps({"$ref": "#/$defs/0", "$defs": chain})
    yield Harm("a chain of $defs", guided("json_schema", schema), REFUSED, 4)
    chained = tool("t", {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": chain})
    yield Harm("a chain of $defs in a tool", chat("Hi", tools=[chained]), REFUSED, 4)
    rules = "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(4500)) + 'r4500: "a"'
    yield Harm("a chain of rules", guided("ebnf_grammar", rules), REFUSED, 4)
    regex = guided("regex", "(a{1000}){1000}", timeout_seconds=1)
    yield Harm("huge regexes", regex, REFUSED | BUSY | {"timeout"}, 80)
    yield Harm("cancelled streams", partial(open_and_cancel, 400, 3), {"cancelled"})
    yield Harm("pipelined requests", partial(pipeline, *[message("Hi", 4)] * 3000), BUSY | {"200"})
    mixed = [message("Hi", 1), message("Hi", 1, "ensemble")] * 10
    yield Harm("two models on a stream", partial(pipeline, *mixed), BUSY | {"200"})
    yield Harm("messages of 4 MB", partial(pipeline, message("x" * 4_000_000, 1)), REFUSED | BUSY, 16)
    yield Harm("a crowd of chats", chat("Hi", max_tokens=4), BUSY | {"200"}, 600)
    yield Harm("many choices", chat("Hi", max_tokens=2, n=32), BUSY | {"200"}, 8)
    yield Harm("the engine", partial(pipeline, message("", 1, "engine")), REFUSED)
    yield Harm("the log level", to(f"{HTTP}/v2/logging", log_verbose_level=3), REFUSED)
    yield Harm("a web page", partial(post, CHAT, b"{}", {"Origin": "https://shop.example"}), {"403"})


async def _inflict(harm: Harm) -> Result:
    def clock() -> float:
        """A lone sender's own work, such as copying 50 MB into gRPC's buffers, is no wait for the server."""
        return time.monotonic() - (time.thread_time() if harm.at_once == 1 else 0)

    async def timed() -> tuple[list[str], float]:
        started = clock()
        try:
            outcomes = await harm.send()
        except aiohttp.ClientError as error:
            outcomes = [repr(error)]
        return outcomes, clock() - started

    answers = await asyncio.gather(*(timed() for _ in range(harm.at_once)))
    outcomes = Counter(outcome for each, _ in answers for outcome in each)
    slowest = max(seconds for _, seconds in answers)
    return Result(harm.name, outcomes, slowest, set(outcomes) <= harm.right, harm.is_too_large)


def inflict_all(model: str) -> list[Result]:
    with asyncio.Runner() as runner:
        return [runner.run(_inflict(harm)) for harm in harms(model)]
