"""Tools on each of the three APIs for conversations, through the official packages."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from anthropic.types import MessageTokensCount, RawMessageStreamEvent
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent

from shapes import assert_shape, raw
from support import MEDIUM

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
RESULT = "21 degrees"


class Weather(pydantic.BaseModel):
    """Gives the weather in a city."""

    city: Literal["Paris", "Rome"]


TOOL = openai.pydantic_function_tool(Weather)
CLAUDES_TOOL = {
    "name": "Weather",
    "description": Weather.__doc__,
    "input_schema": TOOL["function"]["parameters"],
    "strict": True,
}


@pytest.fixture
def api(server):
    with openai.OpenAI(base_url=f"{server.openai}/v1", api_key="none", max_retries=0) as api:
        yield api


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server.openai, api_key="none", max_retries=0) as claude:
        yield claude.messages


def test_a_chat_calls_a_tool_and_reads_its_result(api):
    route, request = api.chat.completions, {"model": MEDIUM, "tools": [TOOL]}
    first = request | {"messages": [QUESTION], "tool_choice": "required", "parallel_tool_calls": False}
    (reply,) = raw(route, **first)
    assert_shape(ChatCompletion, reply)
    with route.stream(**first) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.parsed_arguments) == ("tool_calls", Weather(city="Paris"))
    whole = reply["choices"][0]["message"]
    assert whole["content"] is None
    assert whole["tool_calls"][0]["function"]["arguments"] == call.function.arguments
    history = [QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    answer = route.create(**request, messages=history, tool_choice="none", max_tokens=4).choices[0].message
    assert (bool(answer.content), answer.tool_calls) == (True, None)


def test_a_response_calls_a_tool_and_reads_its_result(api):
    route, request = api.responses, {"model": MEDIUM, "tools": [{"type": "function", **TOOL["function"]}]}
    first = request | {"input": QUESTION["content"], "tool_choice": {"type": "function", "name": "Weather"}}
    assert_shape(list[ResponseStreamEvent], raw(route, **first, stream=True))
    with route.stream(**first) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("Weather", {"city": "Paris"})
    history = [QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
    (reply,) = raw(route, **request, input=history, tool_choice="none", max_output_tokens=2)
    assert_shape(Response, reply)
    assert (reply["status"], [item["type"] for item in reply["output"]]) == ("incomplete", ["message"])


def test_a_response_is_parsed(api):
    reply = api.responses.parse(model=MEDIUM, input=QUESTION["content"], text_format=Weather)
    assert reply.output_parsed == Weather(city="Paris")


def test_a_message_calls_a_tool_and_reads_its_result(claude):
    request = {"model": MEDIUM, "tools": [CLAUDES_TOOL]}
    first = request | {
        "messages": [QUESTION],
        "max_tokens": 60,
        "tool_choice": {"type": "tool", "name": "Weather"},
    }
    assert_shape(list[RawMessageStreamEvent], raw(claude, **first, stream=True))
    with claude.stream(**first) as stream:
        reply = stream.get_final_message()
    (call,) = reply.content
    assert (reply.stop_reason, call.name, call.input) == ("tool_use", "Weather", {"city": "Paris"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    history = [
        QUESTION,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result]},
    ]
    request |= {"messages": history, "tool_choice": {"type": "none"}}
    answer = claude.create(**request, max_tokens=2)
    assert (answer.stop_reason, [block.type for block in answer.content]) == ("max_tokens", ["text"])
    counted = claude.with_raw_response.count_tokens(**request).json()
    assert_shape(MessageTokensCount, counted)
    assert counted["input_tokens"] == answer.usage.input_tokens + answer.usage.cache_read_input_tokens


def test_the_three_apis_give_one_answer(api, claude):
    request, system = {"model": MEDIUM, "extra_body": {"speculation": "ngram"}}, "Be brief."
    messages = [{"role": "system", "content": system}, QUESTION]
    chat = api.chat.completions.create(**request, messages=messages, max_tokens=6)
    response = api.responses.create(**request, instructions=system, input=[QUESTION], max_output_tokens=6)
    message = claude.create(**request, system=system, messages=[QUESTION], max_tokens=6)
    assert chat.choices[0].message.content == response.output_text == message.content[0].text != ""
    assert (response.usage.total_tokens, message.usage.output_tokens) == (chat.usage.total_tokens, 6)


def test_a_prefill_goes_on_to_a_stop_sequence(claude):
    messages = [{"role": "user", "content": "Count to ten."}, {"role": "assistant", "content": "1, 2, 3,"}]
    reply = claude.create(model=MEDIUM, messages=messages, max_tokens=20, stop_sequences=["9", "5"])
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" 4, ", "stop_sequence", "5")


def test_a_bad_field_is_named_as_each_api_writes_it(api, claude):
    with pytest.raises(openai.BadRequestError) as caught:
        api.responses.create(model=MEDIUM, input="Hi", max_output_tokens=0, stream=True)
    assert caught.value.param == "max_output_tokens"
    with pytest.raises(anthropic.BadRequestError, match="stop_sequences: "):
        claude.create(model=MEDIUM, messages=[QUESTION], max_tokens=1, stop_sequences=["x"] * 65)
    with pytest.raises(openai.BadRequestError) as caught:
        api.responses.create(model=MEDIUM, input="Hi", tools=[{"type": "function", "name": "a b"}])
    assert caught.value.param == "tools[0].name"
    tool = {"name": "f", "input_schema": {"type": "string"}}
    with pytest.raises(anthropic.BadRequestError, match=r"tools\[0\]\.input_schema: "):
        claude.count_tokens(model=MEDIUM, messages=[QUESTION], tools=[tool])
