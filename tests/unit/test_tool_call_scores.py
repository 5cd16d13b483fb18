"""How benchmarks/tool_calls.py reads and scores a case."""

import json
import runpy

import pytest

from support import ROOT

QUESTION = {
    "id": "case_0",
    "question": [[{"role": "user", "content": "Book a room for two in New York."}]],
    "function": [
        {
            "name": "hotel.book",
            "description": "Books a room.",
            "parameters": {
                "type": "dict",
                "properties": {
                    "city": {"type": "string"},
                    "guests": {"type": "integer"},
                    "budget": {"type": "float", "description": "In dollars."},
                    "near": {"type": "tuple", "items": {"type": "float"}},
                    "room": {"type": "dict", "properties": {"bed": {"type": "any"}}},
                },
                "required": ["city"],
            },
        }
    ],
}
ACCEPTED = {
    "city": ["New York", "NYC"],
    "guests": [2],
    "budget": [90.0, ""],
    "near": [[40.5, -74.0]],
    "room": [{"bed": ["twin", "double"]}, ""],
}
RIGHT = {"city": "NYC", "guests": 2, "near": [40.5, -74.0]}


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "benchmarks/tool_calls.py"))


@pytest.fixture
def case(script, tmp_path):
    answer = {"id": "case_0", "ground_truth": [{"hotel.book": ACCEPTED}]}
    for folder, row in ((tmp_path, QUESTION), (tmp_path / "possible_answer", answer)):
        folder.mkdir(exist_ok=True)
        (folder / script["CATEGORY"]).write_text(json.dumps(row), encoding="utf-8")
    return script["read_cases"](tmp_path)[0]


def call(**changes):
    arguments = {key: value for key, value in (RIGHT | changes).items() if value is not None}
    return {"name": "hotel_book", "arguments": json.dumps(arguments)}


@pytest.mark.parametrize(
    ("content", "calls", "verdict"),
    [
        ("", [call()], "right"),
        ("Booking.", [call(city="new-york", budget=90, room={"bed": "Twin"})], "right"),
        ("", [call(city="Newark")], "wrong"),
        ("", [call(guests=None)], "wrong"),
        ("", [call(guests=2.0)], "wrong"),
        ("", [call(near=[40.5, -74])], "wrong"),
        ("", [call(near=[40.5])], "wrong"),
        ("", [call(room={"bed": "king"})], "wrong"),
        ("", [call(pets=1)], "wrong"),
        ("", [call(), call()], "wrong"),
        ("Which hotel?", [], "no call"),
        ("", [call(city=None)], "malformed"),
        ("", [call(), call(guests="2")], "malformed"),
        ("", [call() | {"name": "book"}], "malformed"),
        ("", [call() | {"arguments": '{"city": "NY'}], "malformed"),
        ("</tool_call>", [call()], "malformed"),
        ('{"name": "hotel_book", "arguments": {}}', [], "malformed"),
    ],
)
def test_verdicts(script, case, content, calls, verdict):
    assert script["judge"](case, {"content": content, "calls": calls}) == verdict


def test_a_call_that_is_left_in_the_text_is_judged_too(script, case):
    for city, verdict in ("NYC", "right"), ("Newark", "wrong"):
        written = json.dumps({"name": "hotel_book", "arguments": RIGHT | {"city": city}})
        reply = {"content": f"<tool_call>\n{written}\n</tool_call>", "calls": []}
        assert script["judge"](case, reply) == "malformed"
        assert script["judge"](case, script["from_text"](reply)) == verdict
