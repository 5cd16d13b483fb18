"""Each family's calls are read as its models write them, and no other call can be written."""

import json

import pytest

from chat_families import FAMILIES, save_family, tool, written
from specserve import InvalidRequest

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = [tool("get", city=TEXT), tool("forget", count=NUMBER), tool("now")]
AWKWARD = {"city": 'Zürich "}]{ \\ </tool_call 東京'}
every_family = pytest.mark.parametrize("family", FAMILIES)


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]


def two_calls(family):
    first, second = written(family, "get", AWKWARD), written(family, "forget", {"count": 2})
    if family in ("smollm2", "mistral"):
        comma = ", " if family == "mistral" else ",\n"
        return first[: first.rindex("]")] + comma + second[second.index("{") :]
    return first + ("" if family == "ministral" else "\n") + second


@every_family
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_is_read(scripted, family, choice):
    for name, arguments in ("get", AWKWARD), ("forget", {"count": -3}), ("now", {}):
        chunks = scripted(family).stream(written(family, name, arguments), tools=TOOLS, tool_choice=choice)
        first, *rest = [piece for chunk in chunks for piece in chunk.tool_calls]
        assert (first.name, first.id[:5]) == (name, "call_")
        assert {(piece.index, piece.id, piece.name) for piece in rest} == {(0, "", "")}
        assert json.loads("".join(piece.arguments for piece in [first, *rest])) == arguments
        assert ("".join(chunk.text for chunk in chunks), chunks[-1].finish_reason) == ("", "tool_calls")


@every_family
def test_text_may_come_before_a_call_or_alone(scripted, family):
    model, tag = scripted(family), "<|python_tag|>" * (family == "llama")
    answer = model.answer(f"Let me see.\n\n{tag}{written(family, 'now', {})}", tools=TOOLS)
    assert (answer.text, calls_of(answer)) == ("Let me see.", [("now", {})])
    for text in ("Use <tool or {this}. ", '{"name": "Ann"}', '{"name": "ge', "<tool_cal", " \n", ""):
        answer = model.answer(text, tools=TOOLS)
        assert (answer.text, answer.tool_calls, answer.finish_reason) == (text, (), "stop")


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"llama"}))
def test_parallel_calls(scripted, family):
    answer = scripted(family).answer(two_calls(family), tools=TOOLS)
    assert calls_of(answer) == [("get", AWKWARD), ("forget", {"count": 2})]
    assert [call.index for call in answer.tool_calls] == [0, 1]
    assert len({call.id for call in answer.tool_calls}) == 2
    with pytest.raises(PermissionError):
        scripted(family).answer(two_calls(family), tools=TOOLS, parallel_tool_calls=False)
    twice = two_calls(family).replace("forget", "get").replace('"count": 2', '"city": ""')
    assert len(scripted(family).answer(twice, tools=TOOLS).tool_calls) == 2
    with pytest.raises(PermissionError):
        scripted(family).answer(twice, tools=TOOLS, tool_choice={"function": {"name": "get"}})


@every_family
def test_what_no_answer_can_be(scripted, family):
    named = {"type": "function", "function": {"name": "now"}}
    call = written(family, "get", {"city": "Oslo"})
    cases = [
        (written(family, "get", {"city": 1}), "auto"),
        (written(family, "get", {}), "auto"),
        (written(family, "get", {"city": "Oslo", "more": 1}), "auto"),
        (written(family, "now", {"more": 1}), "auto"),
        (written(family, "other", {}), "required" if family == "llama" else "auto"),
        (call[: call.index("Oslo")], "auto"),
        (f"{call} Done.", "auto"),
        ("Hello.", "required"),
        ("", "required"),
        (call, named),
    ]
    for script, choice in cases:
        with pytest.raises(PermissionError):
            scripted(family).answer(script, tools=TOOLS, tool_choice=choice)
    answer = scripted(family).answer(written(family, "now", {}), tools=TOOLS, tool_choice=named)
    assert calls_of(answer) == [("now", {})]


def test_a_model_that_calls_nothing_answers_in_words(scripted):
    answer = scripted("smollm2").answer("<tool_call>[]</tool_call>\nIt is late.", tools=TOOLS)
    assert (answer.text, answer.tool_calls, answer.finish_reason) == ("It is late.", (), "stop")
    with pytest.raises(PermissionError):
        scripted("smollm2").answer("<tool_call>[]</tool_call>", tools=TOOLS)


@every_family
def test_a_stop_string_cuts_no_call_and_a_cut_call_says_so(scripted, family):
    script = written(family, "get", {"city": "Oslo"})
    answer = scripted(family).answer(script, tools=TOOLS, stop_words=["Oslo", "\n", "{"])
    assert (calls_of(answer), answer.finish_reason) == ([("get", {"city": "Oslo"})], "tool_calls")
    length = len(scripted(family).tokenizer.encode(script[: script.index("lo")]))
    answer = scripted(family).answer(script, tools=TOOLS, max_tokens=length)
    assert (answer.tool_calls[0].arguments, answer.finish_reason) == ('{"city": "Os', "length")


@pytest.mark.parametrize(
    ("family", "start"), [("qwen", ""), ("qwen", "\n"), ("qwen", "<think>Hm.</think>\n\n"), ("smollm2", "\n")]
)
def test_with_tools_a_guide_is_for_the_text(scripted, family, start):
    model, options = scripted(family), {"tools": TOOLS, "regex": "yes|no <tool_.all> here"}
    tagged = "no <tool_call> here" if family == "smollm2" else "no <tool_ball> here"
    for text in ("yes", tagged):
        assert model.answer(start + text, **options).text == text
    answer = model.answer(start + written(family, "now", {}), **options)
    assert (answer.text, calls_of(answer)) == ("", [("now", {})])
    with pytest.raises(PermissionError):
        model.answer(f"{start}maybe", **options)


def test_bare_calls_cannot_be_told_from_a_guided_answer(scripted):
    with pytest.raises(InvalidRequest, match="tool_choice: this model's calls are plain JSON"):
        scripted("llama").answer("yes", tools=TOOLS, regex="yes")


def test_arguments_may_hold_escapes(scripted):
    script = written("qwen", "get", {"city": "Zürich"}).replace("ü", "\\u00fc")
    assert calls_of(scripted("qwen").answer(script, tools=TOOLS)) == [("get", {"city": "Zürich"})]


def test_with_the_choice_none_no_tool_is_shown_and_no_call_opens(scripted):
    model = scripted("qwen")
    model.answer("Hello.", tools=TOOLS, tool_choice="none")
    assert model.generation.request.prompt == model.prompt()["ids"] != model.prompt(tools=TOOLS)["ids"]
    assert model.generation.request.bad_words == ((model.tokenizer.added_ids["<tool_call>"],),)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "array", "items": NUMBER, "uniqueItems": True}, [2, 1]),
        ({"type": "string", "format": "path"}, "/a"),
        ({"type": "string", "pattern": "^(?!a).*$"}, "b"),
        ({"type": "object", "propertyNames": TEXT, "additionalProperties": NUMBER}, {"b": 1}),
        ({"type": "object", "properties": {"pattern": TEXT}, "required": None}, {"pattern": "b"}),
        ({"oneOf": [TEXT, {"enum": ["b"]}]}, "c"),
    ],
)
def test_a_schema_that_cannot_be_enforced_in_full_is_refused_if_it_is_strict(scripted, schema, value):
    model, tools = scripted("qwen"), [tool("f", a=schema)]
    assert calls_of(model.answer(written("qwen", "f", {"a": value}), tools=tools)) == [("f", {"a": value})]
    with pytest.raises(PermissionError):
        model.answer(written("qwen", "f", {"a": True}), tools=tools)
    tools[0]["function"]["strict"] = True
    with pytest.raises(InvalidRequest, match="tools: the parameters of 'f' cannot be enforced in full"):
        model.answer("", tools=tools)


def test_each_tool_has_its_own_definitions(scripted):
    tools = [tool(name, a={"$ref": "#/$defs/A"}) for name in ("text", "number")]
    for each, schema in zip(tools, (TEXT, NUMBER), strict=True):
        each["function"]["parameters"]["$defs"] = {"A": schema}
    assert scripted("qwen").answer(written("qwen", "number", {"a": 1}), tools=tools).tool_calls
    with pytest.raises(PermissionError):
        scripted("qwen").answer(written("qwen", "text", {"a": 1}), tools=tools)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": "[{"}, "tools: "),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type: "),
        ({"tools": [tool('a"b')]}, r"tools\[0\].function.name: "),
        ({"tools": [tool("a"), tool("a")]}, "tools: 'a' is given twice"),
        ({"tools": [tool(f"t{number}") for number in range(257)]}, "tools: should have at most 256"),
        ({"tools": [{"function": {"name": "a", "parameters": TEXT}}]}, "parameters: should be the schema of"),
        ({"tools": [tool("a", b={"$ref": "other.json"})]}, "tools: the parameters of 'a' cannot be enforced"),
        ({"tool_choice": "required"}, "tool_choice: requires a call, and there are no tools"),
        ({"tools": TOOLS, "tool_choice": "get"}, "tool_choice: should be auto, none, required or an object"),
        (
            {"tools": TOOLS, "tool_choice": {"function": {"name": "gett"}}},
            "tool_choice: 'gett' is not in.*get",
        ),
        ({"tools": TOOLS, "end_id": -1}, "end_id: an answer with a guide or tools needs an EOS"),
    ],
)
def test_bad_tools_are_refused_by_name(scripted, options, message):
    with pytest.raises(InvalidRequest, match=message):
        scripted("qwen").answer("", **options)


def test_a_model_of_no_known_format_refuses_tools(scripted):
    with pytest.raises(InvalidRequest, match=r"tools: .* has no known format for tool calls; .*Llama 3"):
        scripted("plain").answer("", tools=TOOLS)
    assert scripted("plain").answer("Hello.", tools=[]).text == "Hello."


def test_html_that_is_an_added_token_as_in_gemma_may_be_written_beside_tools(tmp_path, scripted):
    path = save_family(tmp_path, FAMILIES["gemma"]._replace(added=["<b>"])) / "tokenizer.json"
    stored = json.loads(path.read_bytes())
    stored["model"]["vocab"] |= {each["content"]: each["id"] for each in stored["added_tokens"]}
    path.write_text(json.dumps(stored), encoding="utf-8")
    assert type(scripted("gemma"))(tmp_path).answer("a <b>c", tools=[tool("now")]).text == "a <b>c"
