"""Scores an OpenAI server on the single-call cases of the Berkeley Function Calling Leaderboard (BFCL).

    .venv/bin/python benchmarks/tool_calls.py DATA [http://127.0.0.1:9000/v1] [--cases 100]

DATA is berkeley-function-call-leaderboard/bfcl_eval/data in github.com/ShishirPatil/gorilla. Without a URL,
the cases are printed as a file of prompts, for `specserve bench` and scripts/peers to time.
"""

import argparse
import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jsonschema  # type: ignore[import-untyped]
from openai import OpenAI

CATEGORY = "BFCL_v4_simple_python.json"
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
JSON_TYPES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
# The last pattern is a call written as bare JSON.
MARKUP = re.compile(r'</?tool_call>|\[TOOL_CALLS]|<\|python_tag\|>|"name":\s*"[^"]*",\s*"(argum|param)')
TAGGED = re.compile(r"<tool_call>\s*(\{.*?)</tool_call>", re.DOTALL)
LEFT_OUT = ""  # Among the accepted values of an argument, this one makes it optional.

Json = dict[str, Any]


@dataclass(frozen=True)
class Case:
    id: str
    messages: list[Json]
    function: Json  # as OpenAI's API takes it
    answer: dict[str, list[Any]]  # the accepted values of each argument


def to_schema(declared: Json) -> Json:
    """BFCL names types as Python does."""
    schema: Json = declared | {"type": JSON_TYPES.get(declared["type"], declared["type"])}
    if "items" in schema:
        schema["items"] = to_schema(schema["items"])
    if "properties" in schema:
        schema["properties"] = {name: to_property(each) for name, each in schema["properties"].items()}
    return schema


def to_property(declared: Json) -> Json:
    schema = to_schema(declared)
    if declared["type"] == "float":
        schema |= {"format": "float", "description": schema["description"] + " This is a float type value."}
    return schema


def to_function(declared: Json) -> Json:
    """The function that BFCL sends to an OpenAI server, with the hints that it adds to descriptions."""
    return {
        "name": declared["name"].replace(".", "_"),
        "description": declared["description"] + " Note that the provided function is in Python 3 syntax.",
        "parameters": to_schema(declared["parameters"]),
    }


def read_rows(path: Path) -> dict[str, Json]:
    return {row["id"]: row for row in map(json.loads, path.read_text(encoding="utf-8").splitlines())}


def read_cases(folder: Path) -> list[Case]:
    answers = read_rows(folder / "possible_answer" / CATEGORY)
    cases = []
    for key, row in read_rows(folder / CATEGORY).items():
        (answer,) = answers[key]["ground_truth"][0].values()
        cases.append(Case(key, row["question"][0], to_function(row["function"][0]), answer))
    return cases


def fold(text: str) -> str:
    return re.sub(r"[-_ ,./*^]", "", text).lower().replace("'", '"')


def matches(value: Any, wanted: Any) -> bool:
    """In `wanted`, each key of an object has a list of accepted values."""
    if isinstance(value, dict) and isinstance(wanted, dict):
        return all(LEFT_OUT in wanted[key] for key in wanted.keys() - value.keys()) and all(
            any(matches(given, each) for each in wanted.get(key, ())) for key, given in value.items()
        )
    if isinstance(value, list) and isinstance(wanted, list):
        return len(value) == len(wanted) and all(map(matches, value, wanted))
    if isinstance(value, str) and isinstance(wanted, str):
        return fold(value) == fold(wanted)
    return bool(value == wanted or (value == [] and wanted == LEFT_OUT))


def spells_numbers_right(value: Any, schema: Json, accepted: list[Any]) -> bool:
    """Unlike JSON Schema, BFCL refuses 1.0 for an integer, and 1 in a list of floats that must be given."""
    if schema["type"] == "array" and LEFT_OUT not in accepted:
        kind = {"integer": int, "number": float}.get(schema["items"]["type"], object)
        return all(isinstance(each, kind) for each in value)
    return schema["type"] != "integer" or isinstance(value, int)


def judge(case: Case, reply: Json) -> str:
    """Right is what BFCL's checker accepts, provided that nothing in the reply is malformed."""
    schema = case.function["parameters"]
    try:
        calls = [json.loads(call["arguments"]) for call in reply["calls"]]
    except ValueError:
        return "malformed"
    if (
        MARKUP.search(reply["content"])
        or any(call["name"] != case.function["name"] for call in reply["calls"])
        or not all(map(jsonschema.Draft202012Validator(schema).is_valid, calls))
    ):
        return "malformed"
    if not calls:
        return "no call"
    if len(calls) > 1 or not matches(calls[0], case.answer):
        return "wrong"
    spelled = (
        spells_numbers_right(value, schema["properties"][name], case.answer[name])
        for name, value in calls[0].items()
    )
    return "right" if all(spelled) else "wrong"


def from_text(reply: Json) -> Json:
    """Reads the calls that a server has left in the text, so that not only its parser is judged."""
    try:
        found = [json.loads(text) for text in TAGGED.findall(reply["content"])]
        calls = [{"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in found]
    except (ValueError, KeyError):
        return reply
    return reply | {"content": TAGGED.sub("", reply["content"]), "calls": reply["calls"] + calls}


def request(case: Case) -> Json:
    tools = [{"type": "function", "function": case.function}]
    return {"messages": case.messages, "tools": tools, "temperature": 0, "max_tokens": 256}


def score(client: OpenAI, case: Case) -> str:
    model = client.models.list().data[0].id
    message = (
        client.chat.completions.create(model=model, **request(case), extra_body=NO_THINKING)
        .choices[0]
        .message
    )
    calls = [call.function.to_dict() for call in message.tool_calls or () if call.type == "function"]
    verdict = judge(case, reply := {"content": message.content or "", "calls": calls})
    if verdict == "malformed" and judge(case, from_text(reply)) == "right":
        verdict = "right, but left in the text"
    print(f"{case.id}: {verdict}", flush=True)
    return verdict


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("url", nargs="?", help="the server's base URL, with /v1")
    parser.add_argument("--cases", type=int, default=100, help="how many, evenly spread over the data")
    every = read_cases((options := parser.parse_args()).data)
    cases = [every[number * len(every) // options.cases] for number in range(options.cases)]
    if not options.url:
        return print(
            *(json.dumps({"id": each.id, **request(each), **NO_THINKING}) for each in cases), sep="\n"
        )
    with ThreadPoolExecutor(4) as pool:
        print(Counter(pool.map(partial(score, OpenAI(base_url=options.url, api_key="none")), cases)))


if __name__ == "__main__":
    main()
