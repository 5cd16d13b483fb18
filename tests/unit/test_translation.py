"""What the body of each API asks of the client."""

import json
import re

import pytest

from specserve.core.errors import InvalidRequest
from specserve.gateway.anthropic import MessagesBody
from specserve.gateway.bodies import CompletionBody
from specserve.gateway.chat import ChatBody
from specserve.gateway.responses import ResponsesBody
from specserve.gateway.tokens import DetokenizeBody, TokenizeBody

HI = {"role": "user", "content": "Hi"}
LEAST = {
    ChatBody: {"messages": [HI]},
    CompletionBody: {"prompt": "a"},
    ResponsesBody: {"input": "a"},
    MessagesBody: {"messages": [HI], "max_tokens": 9},
}
SCHEMA = {
    "type": "object",
    "required": [],
    "properties": {"z": {"default": None, "enum": [None, []]}, "a": {"examples": []}},
    "default": None,
}
CALLS = [
    {"id": f"c{n}", "type": "function", "function": {"name": "f", "arguments": '{"z": "é"}'}} for n in (0, 1)
]
HISTORY = [
    {"role": "system", "content": "Be brief."},
    HI,
    {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": CALLS},
    {"role": "tool", "content": "1", "tool_call_id": "c0"},
    {"role": "tool", "content": "", "tool_call_id": "c1"},
    {"role": "user", "content": "And?"},
]


def parse(kind, **fields):
    return kind.parse(json.dumps(LEAST.get(kind, {}) | fields).encode())


@pytest.mark.parametrize(
    ("kind", "tool", "choice"),
    [
        (
            ChatBody,
            {"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": None}},
            {"type": "function", "function": {"name": "f"}},
        ),
        (
            ResponsesBody,
            {"type": "function", "name": "f", "parameters": SCHEMA, "strict": None},
            {"type": "function", "name": "f"},
        ),
        (
            MessagesBody,
            {"name": "f", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}},
            {"type": "tool", "name": "f"},
        ),
    ],
)
def test_a_tools_schema_passes_whole(kind, tool, choice):
    options = parse(kind, tools=[tool], tool_choice=choice).options()
    expected = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
    assert json.dumps(options["tools"]) == json.dumps(expected)
    assert options["tool_choice"] == {"type": "function", "function": {"name": "f"}}


def test_a_chats_history_as_frameworks_send_it_back():
    notes = dict.fromkeys(["parsed", "refusal", "audio", "function_call", "thinking_blocks"])
    notes |= {"annotations": [], "images": [], "provider_specific_fields": {"refusal": None}}
    calls = [
        call | {"index": n, "function": call["function"] | {"parsed_arguments": {"z": "é"}}}
        for n, call in enumerate(CALLS)
    ]
    cached = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    messages = [
        {"role": "system", "content": cached},
        HI | {"cache_control": {"type": "ephemeral"}},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": calls} | notes,
        HISTORY[3],
        HISTORY[4] | {"content": None},
        HISTORY[5],
    ]
    assert parse(ChatBody, messages=messages).prompts == [HISTORY]
    refused = {"role": "assistant", "content": None, "refusal": "No.", "name": "bo", "parsed": {"a": 1}}
    assert parse(ChatBody, messages=[refused]).prompts == [
        [{"role": "assistant", "content": "No.", "name": "bo"}]
    ]


def test_items_become_messages():
    done = {"id": "x", "status": "completed"}
    items = [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        done | {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]},
        done
        | {"role": "assistant", "content": [{"type": "output_text", "text": "Wait.", "annotations": []}]},
        *(done | {"type": "function_call", "call_id": call["id"]} | call["function"] for call in CALLS),
        {"type": "function_call_output", "call_id": "c0", "output": [{"type": "input_text", "text": "1"}]},
        {"type": "function_call_output", "call_id": "c1", "output": ""},
        HISTORY[5],
    ]
    assert parse(ResponsesBody, instructions="Be brief.", input=items).prompts == [HISTORY]


def test_blocks_become_messages():
    said = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "text", "text": "Wait.", "citations": None},
        *({"type": "tool_use", "id": call["id"], "name": "f", "input": {"z": "é"}} for call in CALLS),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "c0", "content": [{"type": "text", "text": "1"}]},
        {"type": "tool_result", "tool_use_id": "c1"},
        {"type": "text", "text": "And?"},
    ]
    messages = [HI, {"role": "assistant", "content": said}, {"role": "user", "content": results}]
    body = parse(MessagesBody, system=[{"type": "text", "text": "Be brief."}], messages=messages)
    assert (body.prompts, body.options()["continue_final_message"]) == ([HISTORY], None)
    results[0]["is_error"] = True
    assert parse(MessagesBody, messages=messages).prompts[0][2]["content"] == "Error: 1"


@pytest.mark.parametrize(
    ("kind", "fields", "expected"),
    [
        (MessagesBody, {}, {"reasoning_effort": "none", "max_tokens": 9}),
        (
            MessagesBody,
            {"thinking": {"type": "enabled", "budget_tokens": 7}},
            {"reasoning_effort": "medium", "thinking_token_budget": 7},
        ),
        (MessagesBody, {"messages": [HI, HI | {"role": "assistant"}]}, {"continue_final_message": True}),
        (
            MessagesBody,
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}, "stop_sequences": ["x"]},
            {"tool_choice": "required", "parallel_tool_calls": False, "stop_words": ["x"]},
        ),
        (
            MessagesBody,
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
            {"json_schema": json.dumps(SCHEMA)},
        ),
        (
            ResponsesBody,
            {"reasoning": {"effort": "low", "summary": "auto"}, "text": {"format": {"type": "json_object"}}},
            {"reasoning_effort": "low", "guided_decoding_guide_type": "json", "max_tokens": -1},
        ),
        (
            ChatBody,
            {"chat_template_kwargs": {"a": None}, "n": 3, "stop_token_ids": [5], "thinking_token_budget": -1},
            {"chat_template_kwargs": {"a": None}, "num_return_sequences": 3, "stop_token_ids": [5]}
            | {"thinking_token_budget": None},
        ),
        (ChatBody, {"guided_json": SCHEMA}, {"json_schema": json.dumps(SCHEMA)}),
        (
            ChatBody,
            {"structured_outputs": {"json": SCHEMA, "regex": None}},
            {"json_schema": json.dumps(SCHEMA)},
        ),
        (ChatBody, {"structured_outputs": {"json_object": True}}, {"guided_decoding_guide_type": "json"}),
        (ChatBody, {"structured_outputs": {"grammar": "g"}}, {"guided_decoding_guide": "g"}),
        (ChatBody, {"separate_reasoning": False}, {"separate_reasoning": False}),
        (ChatBody, {"structured_outputs": {"regex": "a", "disable_any_whitespace": True}}, {"regex": "a"}),
        (
            MessagesBody,
            {"messages": [HI, {"role": "assistant", "content": []}]},
            {"continue_final_message": None},
        ),
        (CompletionBody, {"add_special_tokens": False}, {"add_special_tokens": False}),
        (CompletionBody, {"add_special_tokens": True, "prompt": [1]}, {"add_special_tokens": None}),
        (CompletionBody, {"logprobs": 1}, {"prompt_log_probs": None, "exclude_input_in_output": True}),
        (
            CompletionBody,
            {"logprobs": 0, "echo": True},
            {"prompt_log_probs": 0, "top_log_probs": 0, "exclude_input_in_output": False},
        ),
    ],
)
def test_fields_become_options(kind, fields, expected):
    options = parse(kind, **fields).options()
    assert {name: options[name] for name in expected} == expected


def test_a_choice_stays_text():
    regex = parse(ChatBody, guided_choice=["a|b", "c++\n"]).options()["regex"]
    assert [text for text in ("a|b", "c++\n", "a", "cc\n") if re.fullmatch(regex, text)] == ["a|b", "c++\n"]


@pytest.mark.parametrize(
    ("prompt", "count"), [("a", 1), ([1] * 5000, 1), (["a", "b"], 2), ([[1], [2, 3], [4]], 3)]
)
def test_prompts(prompt, count):
    assert parse(CompletionBody, prompt=prompt).prompts == ([prompt] if count == 1 else prompt)


@pytest.mark.parametrize("kind", LEAST)
def test_fields_that_change_nothing_are_accepted(kind):
    idle = {"use_beam_search": False, "length_penalty": 1, "skip_special_tokens": True, "vllm_xargs": {}}
    idle |= {"priority": 3, "request_id": "r", "store": True, "service_tier": "flex", "prompt_logprobs": None}
    assert parse(kind, **idle).options() == parse(kind).options()


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (
            ChatBody,
            {"messages": said({"type": "input_audio"})},
            "messages[0].content: only text parts are served, not 'input_audio'",
        ),
        (ChatBody, {"messages": [{"role": "user"}]}, "messages[0].content: is required"),
        (ChatBody, {"messages": [HI | {"audio": {"id": "a"}}]}, "messages[0].audio: not served"),
        (ChatBody, {"tools": [{"type": "custom"}]}, "tools[0].type: 'custom' is not served"),
        (ChatBody, {"tools": [{"function": {}}]}, "tools[0].function.name: is required"),
        (ChatBody, {"tool_choice": {"type": "allowed_tools"}}, "tool_choice: should be none"),
        (ChatBody, {"use_beam_search": True}, "use_beam_search: not served; only false is accepted"),
        (ChatBody, {"truncate_prompt_tokens": 5}, "truncate_prompt_tokens: not served"),
        (ChatBody, {"chat_template": "{{ 1 }}"}, "chat_template: not served"),
        (ChatBody, {"guided_choice": []}, "guided_choice: should hold"),
        (
            ChatBody,
            {"guided_json": {}, "guided_regex": "a"},
            "guided_regex: cannot be given with guided_json",
        ),
        (CompletionBody, {"prompt": [1, "a"]}, "prompt: should be a text"),
        (CompletionBody, {"prompt": [True]}, "prompt: should be a text"),
        (CompletionBody, {"prompt": [[1], []]}, "prompt: should be a text"),
        (CompletionBody, {"n": 2, "best_of": 3}, "best_of: not served"),
        (ResponsesBody, {"previous_response_id": "r"}, "previous_response_id: not served; nothing is stored"),
        (ResponsesBody, {"tools": [{"type": "web_search"}]}, "tools[0].type: 'web_search' is not served"),
        (ResponsesBody, {"input": [{"type": "item_reference"}]}, "input[0].type: 'item_reference' is not"),
        (ResponsesBody, {"input": said({"type": "input_image"})}, "input[0].content: only text parts"),
        (
            ResponsesBody,
            {"include": ["message.output_text.logprobs"]},
            "include: message.output_text.logprobs",
        ),
        (MessagesBody, {"messages": said({"type": "image"})}, "messages[0].content[0].type: 'image' is not"),
        (MessagesBody, {"tools": [{"type": "bash_20250124"}]}, "tools[0].type: 'bash_20250124' is not"),
        (
            MessagesBody,
            {"output_config": {"format": {"schema": SCHEMA}}},
            "output_config.format: schema goes only",
        ),
        (MessagesBody, {"max_tokens": None}, "max_tokens: is required"),
        (TokenizeBody, {"prompt": "a", "messages": [HI]}, "prompt: should be given, or else messages"),
        (DetokenizeBody, {"tokens": [1, "2"]}, "tokens[1]: "),
    ],
)
def test_what_is_not_served_is_named(kind, fields, message):
    with pytest.raises(InvalidRequest, match=f"^{re.escape(message)}"):
        parse(kind, **fields)


def test_a_prefill_cannot_go_with_a_schema():
    config = {"format": {"type": "json_schema", "schema": SCHEMA}}
    with pytest.raises(InvalidRequest, match=r"^output_config.format: cannot go with a last message"):
        parse(
            MessagesBody, messages=[HI, {"role": "assistant", "content": "{"}], output_config=config
        ).options()
