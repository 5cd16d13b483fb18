"""Scores an OpenAI server on single calls, with the Berkeley Function Calling Leaderboard's own checker.

    python3 -m venv bfcl && bfcl/bin/pip install bfcl-eval==2026.3.23 jsonschema soundfile
    bfcl/bin/python benchmarks/tool_calls.py [http://127.0.0.1:9000/v1] [--cases 100]

Without a URL, the cases are printed as a file of prompts, for `specserve bench` and scripts/peers to time.
"""

import argparse
import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jsonschema
from bfcl_eval.constants.enums import Language, ModelStyle
from bfcl_eval.constants.type_mappings import GORILLA_TO_OPENAPI
from bfcl_eval.eval_checker.ast_eval.ast_checker import ast_checker
from bfcl_eval.model_handler.utils import convert_to_tool
from bfcl_eval.utils import load_dataset_entry, load_ground_truth_entry
from openai import OpenAI

CATEGORY = "simple_python"
LIKE = "gpt-4.1-2025-04-14-FC"  # The checker asks which model answered, to know how it spells names.
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
MARKUP = re.compile(r'</?tool_call>|\[TOOL_CALLS]|<\|python_tag\|>|"name":\s*"[^"]*",\s*"(argum|param)')
TAGGED = re.compile(r"<tool_call>\s*(\{.*?)</tool_call>", re.DOTALL)


def request(case: dict[str, Any]) -> dict[str, Any]:
    tools = convert_to_tool(case["function"], GORILLA_TO_OPENAPI, ModelStyle.OPENAI_COMPLETIONS)
    return {"messages": case["question"][0], "tools": tools, "temperature": 0, "max_tokens": 256}


def score(client: OpenAI, case: dict[str, Any]) -> str:
    """Calls that a server has left in the text are read too, so that not only its parser is judged."""
    asked, model = request(case), client.models.list().data[0].id
    reply = client.chat.completions.create(model=model, **asked, extra_body=NO_THINKING).choices[0].message
    text, function = reply.content or "", asked["tools"][0]["function"]
    try:
        calls = [{n.function.name: json.loads(n.function.arguments)} for n in reply.tool_calls or ()]
        calls += [{n["name"]: n["arguments"]} for n in map(json.loads, TAGGED.findall(text))]
        for call in calls:
            jsonschema.validate(call[function["name"]], function["parameters"])
    except (ValueError, KeyError, jsonschema.ValidationError):
        return "malformed"
    if MARKUP.search(TAGGED.sub("", text)):
        return "malformed"
    checked = ast_checker(case["function"], calls, case["ground_truth"], Language.PYTHON, CATEGORY, LIKE)
    verdict = "right" if checked["valid"] else "wrong" if calls else "no call"
    return verdict + ", but left in the text" * bool(TAGGED.search(text))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url", nargs="?", help="the server's base URL, with /v1")
    parser.add_argument("--cases", type=int, default=100, help="how many, evenly spread over the data")
    options, answers = parser.parse_args(), {n["id"]: n for n in load_ground_truth_entry(CATEGORY)}
    every = [case | answers[case["id"]] for case in load_dataset_entry(CATEGORY)]
    cases = [every[number * len(every) // options.cases] for number in range(options.cases)]
    if options.url:
        with ThreadPoolExecutor(4) as pool:
            print(Counter(pool.map(partial(score, OpenAI(base_url=options.url, api_key="none")), cases)))
    else:
        print(*(json.dumps({"id": each["id"], **request(each), **NO_THINKING}) for each in cases), sep="\n")
