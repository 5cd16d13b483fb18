"""What is sent to XGrammar for a guide, and what is refused. tests/gpu/check_xgrammar.py has the real one."""

import json
import re
import string

import jsonschema
import pytest

from harmful_guides import CHAINED_DEFINITIONS
from specserve import InvalidRequest
from specserve.core.runtime import Guide
from specserve.gateway.guides import guide
from specserve.trtllm.guides import screen

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def sent(source):
    if isinstance(source, str):
        return screen(Guide("regex", source)).text
    return json.loads(screen(Guide("json_schema", json.dumps(source))).text)


def an_object(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


# Each schema has values that it allows, and values that it does not.
SCHEMAS = [
    ({"title": "Any"}, [1.5, [{}], None], []),
    ({"type": "object"}, [{}, {"a": [1]}], [[]]),
    (an_object("b", a=STRING, b=True), [{"b": 1}, {"a": "", "b": []}], [{"a": ""}, {"b": 1, "c": 1}]),
    ({"properties": {"title": an_object()}}, [{"title": {}}], [{"title": {"a": 1}}, {"b": 1}]),
    ({"type": "object", "additionalProperties": INTEGER}, [{"a": 1}], [{"a": ""}]),
    ({"type": ["number", "null"], "enum": [1, 2.5, None]}, [1, 2.5, None], [2, True]),
    (INTEGER | {"minimum": -3, "maximum": 125}, [-3, 125], [-4, 126]),
    ({"type": ["integer", "string"], "minimum": 1}, [1, 10**9, ""], [0]),
    ({"type": "array", "items": STRING, "minItems": 1, "maxItems": 2}, [[""]], [[], [1], [""] * 3]),
    (
        {"anyOf": [{"$ref": "#/$defs/a"}, {"const": "é"}], "$defs": {"a": an_object(b=INTEGER)}},
        [{"b": 1}, "é"],
        [{"c": 1}, ""],
    ),
]


@pytest.mark.parametrize(("schema", "allowed", "others"), SCHEMAS)
def test_a_schema_is_sent_with_its_meaning_and_with_closed_objects(schema, allowed, others):
    is_valid = jsonschema.Draft202012Validator(sent(schema)).is_valid
    assert list(filter(is_valid, allowed + others)) == allowed


def test_json_is_sent_as_the_schema_of_an_object_since_the_backends_own_allows_an_array():
    assert screen(Guide("json", "")) == screen(Guide("json_schema", '{"type": "object"}'))


def test_a_schema_is_sent_in_a_form_that_avoids_xgrammars_faults():
    alone = {"anyOf": [{"anyOf": [{"const": 124}]}, {"anyOf": [{"const": 125}]}]}
    assert sent({"enum": [124, 125]}) == sent(INTEGER | {"minimum": 124, "maximum": 125}) == alone
    members = sent(an_object(b=an_object(title=STRING), a=an_object(title=INTEGER)))["properties"]
    assert list(members) == ["b", "a"]
    assert members["a"] | {"properties": {}} != members["b"] | {"properties": {}}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"^yes|no\$$", r"yes|()?no\$"),
        (r"é.+?", r"é[^\n][^\n]*()?"),
        (r"a{2,}\.*", r"aa[a]*()?[\.]*()?"),
        (r"-?\d{1,9}(?:\.\d+)?", r"-?\d{1,9}(?:\.\d\d*()?)?"),
        (r"[\w-]{3,16}", r"[\w-]{3,16}"),
    ],
)
def test_a_regex_is_sent_with_its_loops_and_alternatives_apart(pattern, expected):
    assert sent(pattern) == expected


def test_the_gateways_choices_are_served_whatever_their_punctuation():
    choices = ["a-b", r"\x41", string.punctuation, "1\t2 é\n"]
    pattern = sent(guide("choice", choices)["regex"])
    assert re.findall(pattern.replace("()?", ""), "".join(choices)) == choices
    assert r"\x2d" not in pattern


SYNTAX = ["(?=a)", "(?i)a", "a**", "a{,2}", "a{0}", "a{0,0}", "a$b", "a^", r"\b", r"\W", r"\p{L}", r"\xe9"]
SYNTAX += ["[[:alpha:]]", "[a&&b]", "[^é]", r"[^\w]", r"[\^a]", r"[\d-x]", "\x04"]
REFUSALS = [
    *[(each, "the regex's syntax at") for each in SYNTAX],
    ("a" * 4001, "so long a regex"),
    *[(each, "an empty alternative") for each in ("a|", "|a", "(a|)", "()")],
    ("(a", "an open group"),
    ("a)", "a ) without"),
    ("(((((a)))))", "levels of groups"),
    ("(a+)+", "after a group"),
    ("é+", "after é"),
    *[(each, "in a group, unless it follows") for each in (r"(\d+)", r"\d*(1a*)?", r"\s*(\na*)?")],
    *[(each, "in a group, or with ? or a count") for each in (".{0,9}", "(a.)", "[a-z ]?")],
    *[(each, "a count that is out of order or over") for each in ("a{3,2}", "a{101}")],
    *[(each, "such high counts") for each in ("(a{99}){99}", r"\w{20}", ".*" * 7)],
    *[(each, "over 8 of") for each in (" ?" * 9, " *" * 9, "( |  ){9}")],
    *[
        (STRING | {key: 1}, f"the keyword '{key}'")
        for key in ("pattern", "format", "maxLength", "oneOf", "$id")
    ],
    ({"type": "number", "minimum": 0}, "the keyword 'minimum' for this type"),
    ({"$ref": "#/$defs/a", "maximum": 1, "$defs": {"a": INTEGER}}, "'maximum' beside $ref"),
    ({"anyOf": [STRING], "type": "null"}, "'type' beside anyOf"),
    ({"enum": [1], "minimum": 2}, "'minimum' beside enum"),
    (INTEGER | {"minimum": True}, "such a value of minimum"),
    *[({"type": each}, "such a value of type") for each in ("text", [], [{}], ["null", "text"])],
    *[(INTEGER | each, "minimum and maximum") for each in ({"minimum": 5}, {"minimum": 2, "maximum": 1})],
    (INTEGER | {"minimum": 0, "maximum": 10**30}, "minimum and maximum"),
    *[({"type": "array", "minItems": each}, "minItems or maxItems") for each in (-1, 101)],
    *[({"const": each}, "in this enum or const") for each in ([], "\ud800", 2**64, float("nan"))],
    (STRING | {"const": 1}, "the value 1"),
    *[({key: []}, f"an empty {key}") for key in ("enum", "anyOf")],
    (an_object(a=False), "neither an object nor true"),
    (an_object(**{'a"': STRING}), "the key"),
    (an_object("a"), "required beyond properties"),
    (an_object(a=STRING) | {"additionalProperties": True}, "additionalProperties beside"),
    *[({"$ref": each}, "names no entry") for each in ("#", "#/$defs/a", "other.json")],
    ({"$ref": "#/$defs/a", "$defs": {"a": an_object(a={"$ref": "#/$defs/a"})}}, "a recursive $ref"),
    (CHAINED_DEFINITIONS, "over 16 levels"),
    ({"enum": list(range(2000))}, "so many parts"),
    (an_object(**dict.fromkeys(map(str, range(90)), True)), "so many parts"),
]


@pytest.mark.parametrize(("source", "cause"), REFUSALS, ids=[cause for _, cause in REFUSALS])
def test_any_other_guide_is_refused_with_its_cause(source, cause):
    message = f"^guided_decoding_guide: .*{re.escape(cause)}.* use the native runtime$"
    with pytest.raises(InvalidRequest, match=message):
        sent(source)


@pytest.mark.parametrize("malformed", [Guide("regex", "[z-a]"), Guide("json_schema", "[" * 10**5)], ids=len)
def test_a_malformed_guide_is_refused(malformed):
    with pytest.raises(
        InvalidRequest, match=r"^guided_decoding_guide: the (regex has a bad|schema is not JSON)"
    ):
        screen(malformed)
