"""What the model is shown of tools, of earlier calls and of a request's variables."""

import json
import random

import pytest

from chat_families import END, FAMILIES, tool, written
from mutation import mutate
from specserve import InvalidRequest

TOOLS = [tool("get", city={"type": "string"})]
every_family = pytest.mark.parametrize("family", FAMILIES)


def user(content):
    return {"role": "user", "content": content}


def history(*cities, result="sunny in"):
    """Its messages have what OpenAI's SDK sends back."""
    calls = [
        {
            "id": f"call_{at}",
            "type": "function",
            "function": {"name": "get", "arguments": json.dumps({"city": city})},
        }
        for at, city in enumerate(cities)
    ]
    return [
        user("Weather?"),
        {"role": "assistant", "content": None, "refusal": None, "annotations": [], "tool_calls": calls},
        *(
            {"role": "tool", "tool_call_id": call["id"], "name": "get", "content": f"{result} {city}"}
            for call, city in zip(calls, cities, strict=True)
        ),
    ]


def without_spaces(text):
    return "".join(text.split())


@every_family
def test_the_model_is_shown_its_tools_its_own_calls_and_their_results(scripted, family):
    text = scripted(family).prompt(history("Zürich"), tools=TOOLS)["text"]
    assert json.dumps(TOOLS[0]) in text
    assert without_spaces(text).count(without_spaces(written(family, "get", {"city": "Zürich"}))) == 1
    assert text.index("Weather?") < text.index('"Zürich"') < text.index("sunny in Zürich")


@every_family
def test_parallel_calls_are_all_shown_even_without_tools(scripted, family):
    text = scripted(family).prompt(history("Oslo", "Lima"))["text"]
    for city in ("Oslo", "Lima"):
        assert text.count(city) == 2
        assert text.index(f'"{city}"') < text.index(f"sunny in {city}")


@every_family
def test_a_call_that_was_cut_short_can_be_sent_back(scripted, family):
    messages = history("Oslo")
    messages[1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Lim'
    assert "Lim" in scripted(family).prompt(messages, tools=TOOLS)["text"]


@pytest.mark.parametrize(("family", "turns"), [("smollm3", 1), ("qwen", 3)])
def test_no_system_message_is_lost(scripted, family, turns):
    first, second, third = ({"role": "system", "content": f"Rule {number}."} for number in range(3))
    text = scripted(family).prompt([first, second, user("?"), third])["text"]
    assert (text.count("Rule"), text.count("system\n")) == (3, turns)


def test_instructions_follow_the_requests_own_system_message(scripted):
    text = scripted("smollm2").prompt([{"role": "developer", "content": "Be brief."}, user("?")], tools=TOOLS)
    assert text["text"].count("<|im_start|>system\n") == 1
    assert "system\nBe brief.\n\n" in text["text"]


@every_family
def test_typed_text_stays_text_in_tools_calls_results_and_variables(scripted, family):
    model = scripted(family)

    def controls(typed):
        tools = [tool("get", **{typed: {"enum": [typed], "description": typed}})]
        messages = history(typed, result=typed)
        messages[1]["reasoning"] = messages[2]["name"] = typed
        prompt = model.prompt(messages, tools=tools, chat_template_kwargs={"note": typed})
        assert typed in prompt["text"]
        return [each for each in prompt["ids"] if each in model.tokenizer.added_ids.values()]

    assert controls("".join(model.tokenizer.added_ids)) == controls("harmless")


def test_variables_reach_the_template(scripted):
    def ending(**options):
        return scripted("qwen").prompt(**options)["text"].rpartition("assistant\n")[2]

    assert ending() == ending(reasoning_effort="high") == ""
    assert ending(chat_template_kwargs={"enable_thinking": False, "note": "Hi"}) == "<think></think>Hi"
    assert ending(reasoning_effort="none") == "<think></think>"
    assert ending(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True}) == ""


def test_the_last_message_may_be_continued(scripted):
    model, messages = scripted("qwen"), [user("Count."), {"role": "assistant", "content": "One,"}]
    assert model.prompt(messages, continue_final_message=True)["text"].endswith("assistant\nOne,")
    assert model.prompt(messages, add_generation_prompt=False)["text"].endswith(f"One,{END}")
    assert model.answer(" two", messages, continue_final_message=True).text == " two"


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        ([user("?")], {"chat_template_kwargs": "[]"}, "chat_template_kwargs: "),
        ([user("?")], {"chat_template_kwargs": {"enable_thinking": "false"}}, "should be true or false"),
        (
            [user("?")],
            {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
            "'chat_template' is no variable",
        ),
        ([user("?")], {"chat_template_kwargs": {"tools": []}}, "'tools' is no variable"),
        (
            [user("?")],
            {"continue_final_message": True, "add_generation_prompt": True},
            "add_generation_prompt",
        ),
        ([user(None)], {}, "content: is required"),
        ([user("?") | {"tool_call_id": "a"}], {}, "tool_call_id: goes only with the role tool"),
        ([{"role": "assistant", "audio": {"id": "a"}}], {}, "audio"),
    ],
)
def test_a_bad_chat_is_refused_by_name(scripted, messages, options, message):
    with pytest.raises(InvalidRequest, match=message):
        scripted("qwen").prompt(messages, **options)


@every_family
def test_any_chat_is_a_prompt_or_is_refused(scripted, family):
    rng, outcomes = random.Random(family), set()
    for _ in range(150):
        chat = {
            "messages": history("Oslo", "Lima"),
            "tools": TOOLS,
            "tool_choice": {"function": {"name": "get"}},
        }
        part = rng.choice(list(chat))
        chat[part] = mutate(chat[part], rng)
        try:
            outcomes.add(bool(scripted(family).prompt(**chat)["ids"]))
        except InvalidRequest:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}
