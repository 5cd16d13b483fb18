"""The gateway's guards and streams, through the official packages. A stand-in behind it follows a script."""

import asyncio
import http.client
import json
import threading
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import anthropic
import openai
import pytest
from aiohttp.test_utils import TestServer
from anthropic.types import ErrorResponse, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from shapes import assert_shape, raw
from specserve.core.options import MAX_PROMPT_IDS
from specserve.gateway.app import Gateway
from specserve.triton.wire import OVERFLOW_REQUESTS
from specserve_client import InvalidRequest, RequestTimeout, Response, ServerInfo, Tokens, ToolCall
from support import wait_for

KEY, PAGE = "sk-right", "https://chat.example"
HI = [{"role": "user", "content": "Hi"}]
EMPTY = Response("", (), (), "", "off", "", 20, 9, 1, 0, 0, num_cached_tokens=16, num_reasoning_tokens=2)
SCRIPT = [
    replace(EMPTY, **fields)
    for fields in (
        {},
        {"reasoning": "H"},
        {"reasoning": "m.", "text": "Wa"},
        {"text": "it.", "tool_calls": (ToolCall(0, "c0", "f", ""),)},
        {"tool_calls": (ToolCall(0, "", "", '{"a": 1'),)},
        {"tool_calls": (ToolCall(0, "", "", "}"), ToolCall(1, "c1", "g", '{"b": 2, "c": "x'))},
        {"tool_calls": (ToolCall(1, "", "", '"}'),), "finish_reason": "tool_calls"},
    )
]
CALLS = [("c0", "f", '{"a": 1}'), ("c1", "g", '{"b": 2, "c": "x"}')]
BODIES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": HI},
    "/v1/responses": {"input": HI},
    "/v1/messages": {"messages": HI, "max_tokens": 9},
    "/v1/messages/count_tokens": {"messages": HI},
    "/tokenize": {"messages": HI},
    "/detokenize": {"tokens": [1]},
}
GENERATING = [path for path in BODIES if "token" not in path]


class Scripted:
    """A prompt of "wait" is never answered, and one of "bad" is refused. A step of None never ends."""

    def __init__(self):
        self.script, self.num_open, self.salts = SCRIPT, 0, []

    async def info(self, timeout):
        return ServerInfo("0", "m", "native", "cpu", 64, [], [], max_in_flight=40, max_prompt_words=64)

    async def tokenize(self, prompt, **options):
        return Tokens([1], ["a"], "a")

    async def detokenize(self, ids):
        return "a"

    @asynccontextmanager
    async def stream(self, prompt, **options):
        async def chunks():
            special = {"wait": [None], "bad": [InvalidRequest("text_input", "is bad")]}
            for step in special.get(str(prompt), self.script):
                if step is None:
                    await asyncio.Future()
                if isinstance(step, Exception):
                    raise step
                yield step

        self.prompt = prompt
        self.salts.append(options["cache_salt"])
        self.num_open += 1
        try:
            yield chunks()
        finally:
            self.num_open -= 1


@contextmanager
def serving(key, origins=()):
    loop, behind = asyncio.new_event_loop(), Scripted()
    server = TestServer(Gateway(behind, key, origins).application())
    loop.run_until_complete(server.start_server())
    (thread := threading.Thread(target=loop.run_forever)).start()
    url = str(server.make_url(""))
    try:
        with (
            openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0) as gpt,
            anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0) as claude,
        ):
            yield SimpleNamespace(port=server.port, behind=behind, openai=gpt, anthropic=claude)
    finally:
        asyncio.run_coroutine_threadsafe(server.close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.fixture
def gateway():
    with serving(KEY) as gateway:
        yield gateway


def begin(gateway, path, body, headers=None, method="POST"):
    connection = http.client.HTTPConnection("127.0.0.1", gateway.port, timeout=20)
    connection.request(method, path, json.dumps(body), {"X-Api-Key": KEY} if headers is None else headers)
    return closing(connection)


def ask(*arguments, **options):
    with begin(*arguments, **options) as connection:
        response = connection.getresponse()
        return SimpleNamespace(
            status=response.status, headers=response.headers, text=response.read().decode()
        )


def test_a_chat_with_reasoning_text_and_calls(gateway):
    route, request = gateway.openai.chat.completions, {"model": "m", "messages": HI}
    with route.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, route.create(**request)):
        said = reply.choices[0].message
        assert (said.reasoning, said.content) == ("Hm.", "Wait.")
        assert reply.choices[0].finish_reason == "tool_calls"
        assert [(call.id, call.function.name, call.function.arguments) for call in said.tool_calls] == CALLS
        assert reply.usage.completion_tokens_details.reasoning_tokens == 2
    assert_shape(ChatCompletion, *raw(route, **request))
    assert_shape(list[ChatCompletionChunk], raw(route, **request, stream=True)[:-1])
    for stream in (False, True):
        assert "m." not in str(raw(route, **request, stream=stream, extra_body={"include_reasoning": False}))


def test_a_response_with_reasoning_text_and_calls(gateway):
    route, request = gateway.openai.responses, {"model": "m", "input": "Hi"}
    with route.stream(**request) as stream:
        streamed = stream.get_final_response()
    for reply in (streamed, route.create(**request)):
        thought, _, *calls = reply.output
        assert (thought.content[0].text, reply.output_text, reply.status) == ("Hm.", "Wait.", "completed")
        assert [(call.call_id, call.name, call.arguments) for call in calls] == CALLS
        assert len({item.id for item in reply.output}) == 4
    events = raw(route, **request, stream=True)
    assert_shape(list[ResponseStreamEvent], events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for index, item in enumerate(events[-1]["response"]["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert (own[0]["type"], own[-1]["item"]) == ("response.output_item.added", item)
        text = item.get("arguments") or item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in own) == text


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_message_with_thinking_text_and_calls(gateway, is_cut):
    route, request = gateway.anthropic.messages, {"model": "m", "messages": HI, "max_tokens": 9}
    if is_cut:
        gateway.behind.script = [*SCRIPT[:-1], replace(EMPTY, finish_reason="length")]
    with route.stream(**request) as stream:
        streamed = stream.get_final_message()
    for reply in (streamed, route.create(**request)):
        thought, said, *calls = reply.content
        assert (thought.thinking, thought.signature, said.text) == ("Hm.", "unsigned", "Wait.")
        last = {"b": 2} if is_cut else {"b": 2, "c": "x"}
        assert [(call.id, call.name, call.input) for call in calls] == [
            ("c0", "f", {"a": 1}),
            ("c1", "g", last),
        ]
        assert reply.stop_reason == ("max_tokens" if is_cut else "tool_use")
        usage = reply.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (4, 16, 9)
    assert_shape(anthropic.types.Message, *raw(route, **request))
    assert_shape(list[RawMessageStreamEvent], raw(route, **request, stream=True))


def test_anthropics_tool_runner_goes_on_without_a_thread(gateway):
    @anthropic.beta_tool
    def f(a: int) -> str:
        return f"got {a}"

    call = ToolCall(0, *CALLS[0])
    gateway.behind.script = [replace(EMPTY, tool_calls=(call,), finish_reason="tool_calls")]
    request = {"model": "m", "messages": HI, "max_tokens": 9, "tools": [f], "max_iterations": 2}
    gateway.anthropic.beta.messages.tool_runner(**request).until_done()
    assert gateway.behind.prompt[-1] == {"role": "tool", "content": "got 1", "tool_call_id": "c0"}
    refused = ask(gateway, "/v1/messages", BODIES["/v1/messages"] | {"thread": {"type": "create"}})
    details = json.loads(refused.text)["error"]["details"]
    assert_shape(anthropic.types.ThreadUnsupportedRequestErrorDetails, details)


def test_a_response_that_is_cut_or_empty(gateway):
    gateway.behind.script = [replace(EMPTY, finish_reason="length")]
    *_, last = gateway.openai.responses.create(model="m", input="Hi", stream=True)
    assert last.type == "response.incomplete"
    assert last.response.incomplete_details.reason == "max_output_tokens"
    assert [(item.type, item.status) for item in last.response.output] == [("message", "incomplete")]


def test_a_failure_in_a_stream(gateway):
    gateway.behind.script = [*SCRIPT[:3], RequestTimeout("too late")]
    with pytest.raises(openai.APIError, match="too late"):
        list(gateway.openai.chat.completions.create(model="m", messages=HI, stream=True))
    with pytest.raises(anthropic.APIStatusError, match=r"too late.*timeout_error"):
        list(gateway.anthropic.messages.create(model="m", messages=HI, max_tokens=9, stream=True))
    last = raw(gateway.openai.responses, model="m", input="Hi", stream=True)[-1]
    assert_shape(ResponseStreamEvent, last)
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "too late")


@pytest.mark.parametrize("path", BODIES)
def test_every_route_has_the_guards(gateway, path):
    body = BODIES[path]
    words, ids = " a" * (MAX_PROMPT_IDS + 1), str([1] * (MAX_PROMPT_IDS + 1))
    long = json.loads(json.dumps(body).replace("Hi", words).replace("[1]", ids))
    replies = [
        ask(gateway, path, body, {}),
        ask(gateway, path, body, {"X-Api-Key": "sk-wrong"}),
        ask(gateway, path, body | {"model": "other"}),
        ask(gateway, path, long),
        ask(gateway, path, body | {"user": [[]] * 70_000}),
    ]
    assert [reply.status for reply in replies] == [401, 401, 404, 400, 400]
    assert ("too many to list" if "token" in path else "cannot fit") in replies[3].text
    assert "too many values" in replies[4].text
    if "messages" in path:
        assert_shape(list[ErrorResponse], errors := [json.loads(reply.text) for reply in replies])
        kinds = [error["error"]["type"] for error in errors[1:4]]
        assert kinds == ["authentication_error", "not_found_error", "invalid_request_error"]
    assert gateway.behind.salts == []


@pytest.mark.parametrize("path", BODIES)
def test_every_route_is_counted_and_closed_to_web_pages(path):
    with serving("") as gateway, ExitStack() as stack:
        strangers = [{"Origin": PAGE}, {"Host": "chat.example"}]
        assert [ask(gateway, path, BODIES[path], each).status for each in ({}, *strangers)] == [200, 403, 403]
        for count in (40, OVERFLOW_REQUESTS):
            stack.enter_context(begin(gateway, "/v1/completions", {"prompt": ["wait"] * count}))
        wait_for(lambda: gateway.behind.num_open == 40 + OVERFLOW_REQUESTS)
        assert ask(gateway, path, BODIES[path]).status == 503


@pytest.mark.parametrize("path", GENERATING)
def test_each_client_has_a_scope(gateway, path):
    for address in ("10.0.0.1", "10.0.0.2", "10.0.0.1"):
        ask(gateway, path, BODIES[path], {"X-Api-Key": KEY, "X-Forwarded-For": address})
    first, second, third = gateway.behind.salts
    assert first == third != second


@pytest.mark.parametrize("path", GENERATING)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request(gateway, path, stream):
    gateway.behind.script = [*SCRIPT[:3], None]
    with begin(gateway, path, BODIES[path] | {"stream": stream}):
        wait_for(lambda: gateway.behind.num_open)
    wait_for(lambda: not gateway.behind.num_open, seconds=10)
    assert len(gateway.behind.salts) == 1


def test_a_prompt_that_does_not_fit_can_be_counted(gateway):
    body = {"messages": [{"role": "user", "content": " a" * 99}], "max_tokens": 1}
    assert [ask(gateway, path, body).status for path in ("/v1/messages", "/tokenize")] == [400, 200]


def test_a_list_of_prompts_does_not_multiply_the_limits(gateway):
    scores = {"prompt": ["a" * 7000] * 2, "echo": True, "logprobs": 20}
    refused = ask(gateway, "/v1/completions", scores)
    assert (refused.status, json.loads(refused.text)["error"]["param"]) == (400, "logprobs")
    copies = {"prompt": ["a"] * 40, "prediction": {"type": "content", "content": "a" * 2**20}}
    assert (ask(gateway, "/v1/completions", copies).status, gateway.behind.salts) == (503, [])


def test_anthropics_user_has_a_scope(gateway):
    for user in ("ana", "bo", "ana"):
        gateway.anthropic.messages.create(model="m", messages=HI, max_tokens=9, metadata={"user_id": user})
    first, second, third = gateway.behind.salts
    assert first == third != second


def test_a_list_of_prompts_is_counted_and_cancelled_together(gateway):
    def status(prompts, **more):
        return ask(gateway, "/v1/completions", {"prompt": prompts, **more}).status

    assert (status(["a"] * 41), status(["a"] * 21, n=2), gateway.behind.salts) == (400, 400, [])
    with begin(gateway, "/v1/completions", {"prompt": ["wait"] * 40}):
        wait_for(lambda: gateway.behind.num_open == 40)
        assert (status(["a"] * (OVERFLOW_REQUESTS + 1)), status(["a"] * OVERFLOW_REQUESTS)) == (503, 200)
    wait_for(lambda: not gateway.behind.num_open)
    refused = ask(gateway, "/v1/completions", {"prompt": ["wait", "wait", "bad"]})
    assert (refused.status, json.loads(refused.text)["error"]["param"]) == (400, "prompt[2]")
    wait_for(lambda: not gateway.behind.num_open)
    assert status(["a"] * 40) == 200


@pytest.mark.parametrize("key", ["", KEY])
@pytest.mark.parametrize(
    ("origins", "is_listed"), [([], False), ([f"{PAGE}.org"], False), ([f"{PAGE}/"], True), (["*"], True)]
)
def test_only_a_listed_origin_may_call(key, origins, is_listed):
    page, path = {"Origin": PAGE}, "/v1/completions"
    question = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}
    with serving(key, origins) as gateway:
        preflight = ask(gateway, path, {}, page | question, method="OPTIONS")
        stream = ask(gateway, path, {"prompt": "a", "stream": True}, page | {"X-Api-Key": KEY})
        keyless = ask(gateway, path, {}, page)
    assert preflight.status == (204 if is_listed else 401 if key else 403)
    assert preflight.headers["Access-Control-Allow-Headers"] == ("x-api-key" if is_listed else None)
    assert stream.status == (200 if is_listed or key else 403)
    assert keyless.status == (401 if key else 400 if is_listed else 403)
    for reply in (preflight, stream, keyless):
        assert reply.headers["Access-Control-Allow-Origin"] == (PAGE if is_listed else None)
