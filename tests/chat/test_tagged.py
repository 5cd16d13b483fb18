"""Qwen3.5 writes each argument in tags, and clients get JSON that fits their schema."""

import json

import jsonschema
import pytest

from chat_families import tool
from specserve import InvalidRequest
from specserve.core.runtime import ToolSchema
from specserve.frontend.chat.parameters import parameters_of

TEXT, NULL = {"type": "string"}, {"type": "null"}
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]}
DEFINED = {"$defs": {"Point": POINT, "Unit": {"type": "string", "enum": ["c", "f"]}}}


def call(name="f", **values):
    arguments = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"<tool_call>\n<function={name}>\n{arguments}</function>\n</tool_call>"


def with_one(schema):
    declared = tool("f", a=schema)
    declared["function"]["parameters"] |= DEFINED
    return [declared]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        *(
            (TEXT, text, text)
            for text in ('Zürich "}\\ 東京', "a\n\n</param\n<b>\n", "", "12", "null", " x ")
        ),
        ({"type": "integer"}, "-3", -3),
        ({"type": "number"}, "2.5", 2.5),
        *(({"type": "boolean"}, text, True) for text in ("true", "True")),
        ({"type": "array", "items": TEXT}, '["a", "b\\n"]', ["a", "b\n"]),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
        ({"type": "array", "items": {"$ref": "#/$defs/Point"}}, '[{"x": 1}]', [{"x": 1}]),
        ({"$ref": "#/$defs/Unit"}, "f", "f"),
        *(
            ({"anyOf": [TEXT, NULL]}, *pair)
            for pair in (("None", None), ("null", None), ("7", "7"), ("a", "a"))
        ),
        *(({"enum": ["1", 2]}, *pair) for pair in (("1", "1"), ("2", 2))),
        ({"anyOf": [{"$ref": "#/$defs/Unit"}, NULL]}, "None", None),
        *(({}, *pair) for pair in (("[1]", [1]), ("NaN", "NaN"), ("[NaN]", "[NaN]"), ("plain", "plain"))),
        ({"allOf": [{"$ref": "#/$defs/Point"}, {"maxProperties": 1}]}, '{"x": 1}', {"x": 1}),
        ({"anyOf": [{"const": f"w{number}"} for number in range(130)]}, "w129", "w129"),
        ({"type": "string", "oneOf": [{"const": "a\x7f"}, {"const": "b"}]}, "a\x7f", "a\x7f"),
        ({"type": "number", "minimum": 2}, "3", 3),
    ],
)
def test_a_value_is_read_as_its_schema_says(scripted, schema, text, value):
    tools = with_one(schema)
    (found,) = scripted("tagged").answer(call(a=text), tools=tools).tool_calls
    assert (found.name, json.loads(found.arguments)) == ("f", {"a": value})
    jsonschema.validate(json.loads(found.arguments), tools[0]["function"]["parameters"])


@pytest.mark.parametrize(
    ("parameters", "values"),
    [
        ({"$ref": "#/$defs/Point", **DEFINED}, {"x": 1}),
        ({"properties": {"a": POINT, "b": {"items": {"$ref": "#/properties/a"}}}}, {"b": [{"x": 1}]}),
        ({"properties": {"a": {"items": {"$ref": "#"}}}}, {"a": [{"a": []}]}),
        (POINT | {"required": [], "anyOf": [{"required": ["x"]}, {"required": ["y"]}]}, {"y": 2}),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, {"any name": 1, "b": 2}),
    ],
)
def test_the_schemas_that_zod_and_mcp_servers_write(scripted, parameters, values):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    script = call(**{name: json.dumps(value) for name, value in values.items()})
    assert json.loads(scripted("tagged").answer(script, tools=tools).tool_calls[0].arguments) == values


def test_reasoning_text_and_several_calls_and_a_string_streams(scripted):
    tools = [tool("now"), tool("add", a={"type": "integer"}, note=TEXT, b={"type": "boolean"})]
    tools[1]["function"]["parameters"]["required"] = ["a"]
    calls = call("add", a=1, note="long"), call("now"), call("add", a=2, b="false")
    script = "<think>Hm.</think>\n\nSo.\n\n" + "\n".join(calls)
    answer = scripted("tagged").answer(script, tools=tools)
    assert (answer.reasoning, answer.text, answer.finish_reason) == ("Hm.", "So.", "tool_calls")
    found = [(each.name, json.loads(each.arguments)) for each in answer.tool_calls]
    assert found == [("add", {"a": 1, "note": "long"}), ("now", {}), ("add", {"a": 2, "b": False})]
    pieces = [
        piece.arguments
        for chunk in scripted("tagged").stream(script, tools=tools)
        for piece in chunk.tool_calls
    ]
    assert "|l|o|n|g|" in "|".join(pieces)


@pytest.mark.parametrize(
    ("schema", "script"),
    [
        (TEXT, call()),
        (TEXT, call(a="x", b="y")),
        (TEXT, call("g", a="x")),
        ({"type": "integer"}, call(a="1.5")),
        ({"$ref": "#/$defs/Point"}, call(a="{}")),
        ({"$ref": "#/$defs/Unit"}, call(a="k")),
        ({"const": True}, call(a="False")),
        ({"enum": [1]}, call(a="True")),
        ({"anyOf": [{"type": "integer"}, NULL], "minimum": 5}, call(a="1")),
        ({"type": "string", "anyOf": [{"const": "a"}, {"const": "b"}]}, call(a="c")),
        ({"allOf": [POINT, {"maxProperties": 1}]}, call(a="text")),
        ({"enum": ["x\n</parameter>y", 3]}, call(a="x\n</parameter>y")),
    ],
)
def test_what_no_call_can_be(scripted, schema, script):
    with pytest.raises(PermissionError):
        scripted("tagged").answer(script, tools=with_one(schema))


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"anyOf": [POINT, {}]}, "one list of properties"),
        ({"properties": {"a": {"$ref": "other.json"}}}, "only to parts of themselves"),
        ({"properties": {"a>": TEXT}}, "cannot have the name"),
        ({"properties": {"a": TEXT | {"maxLength": 3}}}, "cannot limit 'a'"),
        ({"properties": {"a": {"anyOf": [TEXT, {"items": TEXT}]}}}, "cannot limit 'a'"),
        *(({"properties": {"a": TEXT | {"enum": odd}}}, "as enum") for odd in (None, "ab")),
        ({"properties": {"a": {"$ref": "#/$defs/b"}}, "$defs": {"b": {"$ref": "#/$defs/b"}}}, "that loop"),
        ({"properties": {"a": {"allOf": [{"anyOf": [{}, {}]}] * 40}}}, "too many"),
    ],
)
def test_a_schema_that_tags_cannot_follow_is_refused(scripted, parameters, cause):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}]
    with pytest.raises(InvalidRequest, match=cause):
        scripted("tagged").answer("", tools=tools)


def test_a_parameter_gets_only_the_definitions_that_it_uses_and_copies_have_a_limit():
    def read(schema):
        root = {"properties": {f"p{n}": schema for n in range(99)}, "$defs": {"b": {"const": "x" * 50_000}}}
        return parameters_of([ToolSchema("f", json.dumps(root), True)])[0]

    assert sum(len(each.schema.text) for each in read({"type": "integer"})) < 9000
    with pytest.raises(InvalidRequest, match="too many"):
        read({"items": {"$ref": "#/$defs/b"}})
