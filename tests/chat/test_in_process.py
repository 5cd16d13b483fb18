"""Tools and reasoning on the engine, through `LLM.chat`. Drafts change no id."""

import json
from dataclasses import replace

import jsonschema
import pytest

from chat_families import FAMILIES, tool
from specserve import LLM, InvalidRequest, SamplingParams
from support import NGRAM, drafted_by

ASK = [{"role": "user", "content": "Go."}]
TOOLS = [
    tool("get", city={"type": "string", "maxLength": 6}, unit={"enum": ["C", "F"]}),
    tool(
        "forget",
        ids={"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 99}, "maxItems": 3},
    ),
]
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}


def load(folder):
    return LLM(folder, [NGRAM, drafted_by(folder)], num_threads=1)


@pytest.fixture(scope="module")
def llm(folder_of):
    with load(folder_of("qwen")) as llm:
        yield llm


@pytest.fixture(scope="module")
def ids(scripted):
    return scripted("qwen").tokenizer.added_ids


def with_every_method(llm, params, **options):
    """Returns the answers, which must be the same without drafts and with them."""
    results = [
        llm.chat(ASK, replace(params, speculation=method), **options)[0]
        for method in ("off", "ngram", "draft_model")
    ]
    assert len({str([each.token_ids for each in result.outputs]) for result in results}) == 1
    assert results[-1].total_accepted_draft_tokens > 0
    return results[-1].outputs


@pytest.mark.slow
@pytest.mark.parametrize("family", ["smollm2", "llama", "ministral"])
def test_a_random_models_calls_fit_their_schemas(folder_of, scripted, family):
    end = scripted(family).tokenizer.added_ids[FAMILIES[family].special[0]]
    params = SamplingParams(temperature=1, seed=0, n=6, max_tokens=600, logit_bias={end: 3})
    with load(folder_of(family)) as llm:
        answers = with_every_method(llm, params, tools=TOOLS, tool_choice="required")
    calls = [call for answer in answers if answer.finish_reason == "tool_calls" for call in answer.tool_calls]
    assert {call.name for call in calls} == SCHEMAS.keys()
    for call in calls:
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])


def test_a_call_is_constrained_once_it_opens_and_can_be_sent_back(llm, ids):
    params = SamplingParams(temperature=1, seed=1, n=4, max_tokens=400, logit_bias={ids["<tool_call>"]: 5})
    answers = with_every_method(llm, params, tools=TOOLS, parallel_tool_calls=False, reasoning_effort="none")
    called = [answer for answer in answers if answer.tool_calls]
    assert any(answer.text for answer in called)
    for (call,) in (answer.tool_calls for answer in called):
        jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
    result = {"role": "tool", "tool_call_id": called[0].tool_calls[0].id, "content": "done"}
    (second,) = llm.chat([*ASK, called[0].message, result], SamplingParams(max_tokens=1), tools=TOOLS)
    assert f'{{"name": "{called[0].tool_calls[0].name}", "arguments": ' in second.prompt


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("regex", [None, "[a-f]{9}"])
def test_a_budget_ends_the_reasoning(llm, ids, budget, regex):
    bias = {ids["<think>"]: 9, ids["</think>"]: -20, ids["<|im_end|>"]: -20}
    params = SamplingParams(max_tokens=24, logit_bias=bias, thinking_token_budget=budget, regex=regex)
    (answer,) = with_every_method(llm, params)
    assert (answer.token_ids[0], answer.token_ids.index(ids["</think>"])) == (ids["<think>"], 1 + budget)
    assert answer.token_ids.count(ids["</think>"]) == 1
    assert not regex or (len(answer.text), answer.finish_reason) == (9, "stop")


def test_a_dead_end_names_the_tools(llm):
    with pytest.raises(InvalidRequest, match=r"^tools: no token is left to choose under it .* min_tokens"):
        llm.chat(ASK, SamplingParams(min_tokens=200, bad_words=["<think>"]), tools=TOOLS[:1], **ONE_CALL)


def test_several_conversations_and_an_unknown_option(llm):
    results = llm.chat([ASK, [{"role": "user", "content": "Stop."}]], SamplingParams(max_tokens=1))
    assert ["Stop." in result.prompt for result in results] == [False, True]
    with pytest.raises(InvalidRequest, match=r"tool: unknown option.*tools"):
        llm.chat(ASK, tool=TOOLS)
