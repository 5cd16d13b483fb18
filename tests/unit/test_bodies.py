"""The gateway's request bodies and replies, with no server."""

import json
import random
import re
import time

import pytest

from specserve.core import errors
from specserve.core.config import MAX_REQUEST_BYTES
from specserve.core.json_size import MAX_STRUCTURE_BYTES, check_structure
from specserve.gateway.anthropic import MessagesBody
from specserve.gateway.bodies import CompletionBody
from specserve.gateway.chat import ChatBody
from specserve.gateway.replies import CompletionReplies
from specserve.gateway.responses import ResponsesBody
from specserve.gateway.tokens import TokenizeBody
from specserve_client import InvalidRequest, Response
from specserve_client.messages import to_tensors

HI = {"role": "user", "content": "Hi"}
PART = {"type": "text", "text": "a"}
LONG = 3_900_000


def chat(**fields):
    return json.dumps({"model": "m", "messages": [HI]} | fields, separators=(",", ":")).encode()


def schema(definition):
    return chat(response_format={"type": "json_schema", "json_schema": {"schema": definition}})


def refusal(raw, kind=ChatBody):
    """The gateway's work on a body. Any other error than these two would be a 500."""
    try:
        body = kind.parse(raw)
        for prompt in body.prompts:
            to_tensors(prompt, body.options())
    except (errors.InvalidRequest, InvalidRequest) as error:
        return str(error)
    return ""


LARGE = {
    "a long message": (lambda: chat(messages=[HI | {"content": "a, [b]" * (LONG // 6)}]), ""),
    "quotes": (lambda: chat(messages=[HI | {"content": '"\\' * (LONG // 4)}]), ""),
    "spaces": (lambda: chat() + b" " * LONG, ""),
    "the most messages": (
        lambda: chat(messages=[HI | {"content": [PART | {"text": "a" * 900}] * 4}] * 1024),
        "",
    ),
    "messages": (lambda: chat(messages=[HI] * 120_000), "too many values"),
    "parts": (lambda: chat(messages=[HI | {"content": [PART] * 1000}] * 140), "too many values"),
    "lists": (lambda: schema({"enum": [[]] * 1_300_000}), "too many values"),
    "the most lists": (lambda: schema({"enum": [[[]]] * 26_000}), ""),
    "objects": (lambda: chat(tools=[{}] * 1_300_000), "too many values"),
    "choices": (lambda: chat(guided_choice=["." * 3900] * 1000), "guided_choice: "),
    "a tool": (lambda: chat(tools=[{"function": {"name": "f", "description": "a" * LONG}}]), ""),
    "integers": (lambda: schema({"enum": [10**4000] * 1000}), "too many values"),
    "an integer": (lambda: chat(seed=0).replace(b":0", b":" + b"9" * 100_000), "Invalid JSON"),
    "nesting": (lambda: b"[" * 100_000, "recursion limit"),
    "a key": (lambda: chat(**{"temperature" * (LONG // 11): 1}), "a key should have at most"),
    "an id": (lambda: chat(logit_bias={"9" * LONG: 1}), "a key should have at most"),
    "a number as text": (lambda: chat(seed="9" * LONG), "seed: "),
    "a lone surrogate": (lambda: chat(user="a" * LONG + "\ud800"), "Invalid JSON"),
    "not UTF-8": (lambda: b'"' + b"\xff" * LONG + b'"', "Invalid JSON"),
}


@pytest.mark.parametrize("name", LARGE)
def test_no_body_holds_up_the_streams(name):
    make, cause = LARGE[name]
    raw, seconds = make(), []
    assert len(raw) <= MAX_REQUEST_BYTES
    for _ in range(2):  # a full garbage collection may fall into one
        began = time.thread_time()
        message = refusal(raw)
        seconds.append(time.thread_time() - began)
    assert cause in message if cause else not message
    assert len(message) < 400
    assert min(seconds) < 0.2


def any_value(rng, depth=0):
    if depth < 3 and (chance := rng.random()) < 0.35:
        items = [any_value(rng, depth + 1) for _ in range(rng.randrange(3))]
        keys = ["role", "content", "type", "text", "json_schema", "schema", "include_usage", "7", "-1", ""]
        keys += ["function", "name", "format", "json", "choice", "effort"]
        return items if chance < 0.15 else {rng.choice(keys): item for item in items}
    numbers = [-1, 0, 1, 0.5, 2**31, 2**64, -(2**63), 10**400, 1e308, float("nan"), float("inf")]
    texts = ["", "user", "text", "content", "json_schema", "1", '\\"', "\\", "\ud800", "\0", "🦜", "[{,"]
    texts += ["function", "tool", "assistant", "reasoning", "enabled"]
    return rng.choice([None, True, False, HI, [HI], [PART], *numbers, *texts])


@pytest.mark.parametrize(
    ("kind", "least"),
    [
        (ChatBody, {"messages": [HI]}),
        (CompletionBody, {"prompt": "a"}),
        (ResponsesBody, {"input": "a"}),
        (MessagesBody, {"messages": [HI], "max_tokens": 1}),
        (TokenizeBody, {"prompt": "a"}),
    ],
)
def test_any_body_is_taken_or_refused_in_a_line(kind, least):
    rng, taken = random.Random(0), 0
    for _ in range(2000):
        fields = {name: any_value(rng) for name in rng.sample(sorted(kind.model_fields), rng.randint(1, 2))}
        raw = bytearray(json.dumps({"model": "m"} | least | fields).encode())
        if rng.random() < 0.1:
            raw[rng.randrange(len(raw))] = rng.randrange(256)
        message = refusal(bytes(raw), kind)
        assert re.fullmatch(".{0,400}", message), raw
        taken += not message
    assert taken > 100


def test_only_what_is_outside_strings_counts_as_structure():
    rng = random.Random(0)
    for _ in range(100):
        texts = ["".join(rng.choices('\\"[, a', k=rng.randrange(6))) for _ in range(20)]
        start = json.dumps(texts) + "0" * (MAX_STRUCTURE_BYTES - 3 * len(texts) - 1)
        check_structure("body", start)
        with pytest.raises(ValueError, match="too many values"):
            check_structure("body", start + "0")


def test_sentinels_and_scope():
    def seed(value):
        return ChatBody.model_validate_json(chat(seed=value)).options()["seed"]

    assert list(map(seed, [-1, 2**32 - 1, 0, -2])) == [None, None, 0, 2**64 - 2]
    assert ChatBody.model_validate_json(chat(user="a", prompt_cache_key="b")).scope == ["a", "", "b"]


def test_tokens_of_the_same_bytes_have_keys_of_their_own():
    likeliest = [
        {"id": index, "bytes": list(raw), "logprob": -index}
        for index, raw in enumerate([b"A", b"A", b"\xf0\x9f", b"\xa6"])
    ]
    entry = likeliest[1] | {"text_offset": 0, "top_logprobs": likeliest}
    answer = Response("A", (1,), (-1,), "length", "off", "", 1, 1, 1, 0, 0, top_log_probs=(entry,))
    reply = CompletionReplies(CompletionBody(model="m", prompt="🦜é", logprobs=4)).whole([answer])
    assert reply["choices"][0]["logprobs"] == {
        "tokens": ["A"],
        "token_logprobs": [-1],
        "top_logprobs": [{"token_id:0": 0, "A": -1, "bytes:\\xf0\\x9f": -2, "bytes:\\xa6": -3}],
        "text_offset": [2],
    }
