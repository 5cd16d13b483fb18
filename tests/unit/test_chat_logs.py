"""Requests and conversations come out of a prompt file as they went to the server, however it was saved."""

import csv
import io
import json
import random

import pytest

from specserve import ConfigError
from specserve.bench.prompts import Prompt, read_prompts
from specserve_client.load.traffic import RequestSequence, Traffic

FUNCTION = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLED = {"name": "weather", "arguments": '{"city": "Köln"}'}
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": 'Is it "wet",\nin Köln?'},
    {"role": "assistant", "content": "", "tool_calls": [{"id": "", "type": "function", "function": CALLED}]},
    {"role": "tool", "content": "rain"},
]
ANSWER = {"role": "assistant", "content": "Yes."}
REQUEST = {"messages": HISTORY, "tools": TOOLS, "temperature": 0.7}
SHARE_GPT = [
    {"from": "human", "value": HISTORY[1]["content"]},
    {"from": "function_call", "value": json.dumps(CALLED)},
    {"from": "observation", "value": "rain"},
    {"from": "gpt", "value": "Yes."},
]
IN_PARTS = [
    each | {"content": [{"type": "text", "text": each["content"]}], "refusal": None} for each in HISTORY
]
RECORDS = {
    "request": {"id": "a", "model": "gpt", "stream": True, "stop": None, **REQUEST},
    "fine-tuning": {"id": "a", **REQUEST, "messages": [*HISTORY, ANSWER | {"weight": 1}]},
    "parts": {"id": "a", **REQUEST, "messages": IN_PARTS},
    "batch": {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": REQUEST},
    "log": {"id": "a", "request": REQUEST, "response": {"choices": []}},
    "ShareGPT": {"id": "a", "conversations": SHARE_GPT, "system": "Be brief.", "temperature": "0,7"}
    | {"tools": json.dumps([FUNCTION])},
}


@pytest.fixture
def read(tmp_path):
    def read(content, name="log.txt"):
        (tmp_path / name).write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
        return read_prompts(tmp_path / name)

    return read


def table(records, delimiter):
    writer = csv.DictWriter(file := io.StringIO(), list(records[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(
        {k: json.dumps(v) if isinstance(v, list) else v for k, v in each.items()} for each in records
    )
    return file.getvalue()


@pytest.mark.parametrize("kind", RECORDS)
def test_every_form_gives_the_same_request(read, kind):
    records = [RECORDS[kind]] * 2
    texts = [
        "\ufeff" + "\r\n".join(map(json.dumps, records)),
        json.dumps(records, indent=2, ensure_ascii=False),
    ]
    texts += [table(records, delimiter) for delimiter in ",;\t" if kind not in ("batch", "log")]
    for text in texts:
        assert read(text) == [Prompt("a", "prompts", HISTORY, {"tools": TOOLS, "temperature": 0.7})] * 2


def test_a_lone_question_is_the_same_prompt_as_its_text(read):
    question = {"role": "user", "content": "One"}
    forms = ["One", [question, ANSWER], [[question]], {"conversation": [question]}, {"prompt": ["One"]}]
    forms += ["\n".join(map(json.dumps, [question, ANSWER]))]
    assert [read(each) for each in forms] == [[Prompt("1", "prompts", "One")]] * len(forms)
    (with_system,) = read("system,prompt\nBe brief.,One")
    assert with_system.content == [HISTORY[0], question]


def test_an_export_with_a_record_for_each_message_gives_its_conversations(read):
    turns = [(1, "user", "One"), (2, "system", "Be brief."), (1, "assistant", "Yes."), (2, "user", "Two")]
    for key in ("content", "text"):
        records = [dict(zip(("conversation_id", "role", key), each, strict=True)) for each in turns]
        for text in (records, "\n".join(map(json.dumps, records)), table(records, ",")):
            assert [each.content for each in read(text)] == [
                "One",
                [HISTORY[0], {"role": "user", "content": "Two"}],
            ]
    assert len(read([{"role": "user", "text": "One"}] * 2)) == 2


ONE = {"role": "user", "content": "One"}


@pytest.mark.parametrize(
    ("saved", "content", "options"),
    [
        ('"prompt"\n"One"', "One", {}),
        ("sep=;\nprompt;top_p\nOne;1", "One", {"top_p": 1}),
        ("System Prompt,Prompt,Max Tokens\nBe brief.,One,9", [HISTORY[0], ONE], {"max_tokens": 9}),
        ('prompt,stop\n" a:\n ","\n"', " a:\n ", {"stop_words": "\n"}),
        ({"prompt": "One", "stop": "True", "prediction": "[yes]"}, "One", {"stop_words": "True"}),
        ({"url": "/v1/completions", "body": {"prompt": "One"}}, "One", {"chat": False}),
        ({"text_input": "One", "parameters": {"temperature": 0.9}}, "One", {"temperature": 0.9}),
        (
            {"prompt": "One", "options": {"num_predict": 9}, "format": {}},
            "One",
            {"max_tokens": 9, "json_schema": {}},
        ),
        ({"text": "One", "params": {"lang": "en"}}, "One", {}),
        ({"request": json.dumps({"prompt": "One"}), "system": "billing"}, "One", {}),
        ({"prompt": [HISTORY[0], ONE], "system": "Be brief."}, [HISTORY[0], ONE], {}),
        ({"prompt": "One", "history": [["One", "Yes."]]}, [ONE, ANSWER, ONE], {}),
        (
            {"messages": [{"role": "tool", "content": {"text": 1}}]},
            [{"role": "tool", "content": '{"text": 1}'}],
            {},
        ),
        (
            {"prompt": "One", "functions": [FUNCTION], "function_call": "none"},
            "One",
            {"tools": TOOLS, "tool_choice": "none"},
        ),
    ],
)
def test_no_part_of_a_request_is_lost_or_added(read, saved, content, options):
    assert [
        (each.content, each.options) for each in read(saved, "p.csv" if isinstance(saved, str) else "p.json")
    ] == [(content, options)]


def test_options_that_change_the_answer_are_replayed(read):
    body = {"prompt": "One", "max_completion_tokens": 9, "top_p": 1, "stop": "\n", "logit_bias": {"5": -1}}
    body["response_format"] = {"type": "json_schema", "json_schema": {"name": "n", "schema": {}}}
    (prompt,) = read({"custom_id": "a", "url": "/v1/completions", "body": body})
    assert prompt.options == {
        **{"max_tokens": 9, "top_p": 1, "stop_words": "\n", "json_schema": {}, "chat": False},
        **{"logit_bias_ids": [5], "logit_bias_weights": [-1]},
    }
    assert [prompt.request({"max_tokens": most}, {})["max_tokens"] for most in (4, 96)] == [4, 9]
    assert [prompt.request({"top_p": 0.1}, forced)["top_p"] for forced in ({}, {"top_p": 0.5})] == [1, 0.5]


def test_a_conversation_without_a_question_is_left_out_and_counted(read, caplog):
    records = [{"conversations": each} for each in ([], SHARE_GPT[-1:], SHARE_GPT[:1])]
    assert [each.id for each in read(records)] == ["3"]
    assert "2 of its conversations ask for nothing" in caplog.text


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"custom_id": "a", "url": "/v1/embeddings", "body": {"input": "a"}}, "a request to /v1/embeddings"),
        ({"custom_id": "a", "response": {"body": {}}}, "a batch's results"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "not a part of type 'image_url'",
        ),
        ({"messages": [{"role": "Alice", "content": "a"}]}, "role should be .* not 'alice'"),
        ({"messages": ["a"]}, "should be an object with a role"),
        ({"messages": "[{'role': 'user'}]"}, "messages: is not valid JSON"),
        ({"prompt": "a", "temperature": "warm"}, "temperature: should be a number, not 'warm'"),
        ({"prompt": "a", "max_tokens": "1,024"}, "max_tokens: should be a whole number"),
        ({"prompt": "a", "tools": ["weather"]}, "tools: should be a list of objects"),
        ({"prompt": "a", "response_format": {"type": "grammar"}}, "response_format: should be"),
    ],
)
def test_a_refusal_names_the_line_and_the_cause(read, record, message):
    with pytest.raises(ConfigError, match=f":2: .*{message}"):
        read('{"prompt": "a"}\n' + json.dumps(record))


def test_any_damage_to_a_record_gives_prompts_or_one_line(read):
    rng = random.Random(0)

    def damaged(value):
        if rng.random() < 0.06:
            return rng.choice([None, 1, 1e999, True, "", "[", "x", [], {}, [[]], [1], {"body": {}}, [{}]])
        if isinstance(value, dict):
            return {key: damaged(item) for key, item in value.items()}
        return list(map(damaged, value)) if isinstance(value, list) else value

    for _ in range(1500):
        try:
            outcome = all(each.content for each in read([damaged(rng.choice(list(RECORDS.values())))]))
        except ConfigError as error:
            outcome = len(str(error).splitlines()) == 1
        assert outcome


@pytest.mark.parametrize(("forces", "temperature"), [(False, 0.7), (True, 0.2)])
def test_a_load_test_replays_them_too(read, forces, temperature):
    traffic = Traffic(read(REQUEST), {"prompts": 1}, {0.2: 1}, 8, forces_temperatures=forces)
    request = RequestSequence(traffic, "0")[0]
    assert (request.options["temperature"], request.options["tools"]) == (temperature, TOOLS)
    assert [each == sent for each, sent in zip(HISTORY, request.content, strict=True)] == [
        True,
        False,
        True,
        True,
    ]
    assert request.content[1]["content"].endswith("] " + HISTORY[1]["content"])
