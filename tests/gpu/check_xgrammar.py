"""Tries on the real XGrammar the guides that the TensorRT-LLM runtime passes. It needs no GPU.

XGrammar is no dependency of ours, so this file's name keeps it out of the suite.
"""

import json
import random
import re
from contextlib import suppress
from itertools import product

import jsonschema
import numpy as np
import pytest
import xgrammar

from specserve import InvalidRequest
from specserve.core.runtime import Guide
from specserve.trtllm.guides import screen

WORDS = ["".join(each) for length in (2, 3) for each in product("abc", repeat=length)]
TOKENS = (
    [chr(code) for code in range(1, 128)]
    + list("éöß٣中\u2003🦜")
    + ['", "', '"}', '":', "1,", "10", "]}", *WORDS, ""]
)
EOS = len(TOKENS) - 1
CLOSERS = [TOKENS.index(each) for each in '"]}'] + [EOS]
KEYS = [
    "a",
    "title",
    "description",
    "default",
    "type",
    "größe",
    "",
    "a b",
    "a/b",
    'a"',
    "a\\",
    "\n",
    "#",
    "🦜",
]
VALUES = [*KEYS, 0, -7, 2**53 - 1, 2**64, 0.1, -2.5e-9, 1.0, True, False, None, [1], {"a": 1}]
ATOMS = [*"ab1 -_,\"'/#&é中🦜.^$]}", *(f"\\{each}" for each in "dwsDWSntb.\\^$-[]{}()|*+?/\"' #&_<")]
ATOMS += [r"\x2d", r"\x0a", r"\x5e", r"\x5c", r"\x5d", r"\x61"]
MEMBERS = [*'ab1 -^"[&|~.$é', "a-f", "a-z", "0-9", "z-a", " -~", "+--", r"\t-\r", *ATOMS[18:]]
COUNTS = [""] * 12 + [
    "*",
    "+",
    "?",
    "*?",
    "??",
    "++",
    "{0}",
    "{1}",
    "{3}",
    "{2,}",
    "{0,4}",
    "{2,1}",
    "{1,12}",
]


def random_schema(rng, depth=0):
    def below():
        return random_schema(rng, depth + 1)

    def some(**keywords):
        return {key: value for key, value in keywords.items() if rng.random() < 0.6}

    kind, low = rng.randrange(9 if depth < 3 else 4), rng.choice([0, 1, 5, -3, -130, 95, 1190])
    if kind == 0:
        return {"type": rng.sample(["string", "number", "integer", "boolean", "null", "array", "object"], 2)}
    if kind == 1:
        return {"type": "integer", **some(minimum=low, maximum=low + rng.randrange(-1, 60))}
    if kind == 2:
        return rng.choice([{"enum": rng.sample(VALUES, 2)}, {"const": rng.choice(VALUES)}])
    if kind == 3:
        return rng.choice([True, {}, {"type": "string"}, {"$ref": "#/$defs/a"}])
    if kind == 4:
        return {"anyOf": [below() for _ in range(rng.randrange(4))]}
    if kind == 5:
        return {"type": "array", **some(items=below(), minItems=rng.randrange(3), maxItems=rng.randrange(5))}
    if kind == 6:
        return {"type": "object", **some(additionalProperties=rng.choice([False, below()]))}
    keys = rng.sample(KEYS, rng.randrange(4))
    return {"type": "object", "properties": {key: below() for key in keys}, **some(required=keys[1:])}


def random_regex(rng, depth=0):
    def piece():
        kind = rng.randrange(6 if depth < 3 else 5)
        if kind == 5:
            return f"{rng.choice(['(', '(?:'])}{random_regex(rng, depth + 1)})"
        if kind > 2:
            return f"[{rng.choice(['', '', '^'])}{''.join(rng.sample(MEMBERS, rng.randint(1, 3)))}]"
        return rng.choice(ATOMS)

    lengths = [rng.choice([0, 1, 1, 2, 2, 3, 3]) for _ in range(rng.choice([1, 1, 2]))]
    return "|".join("".join(piece() + rng.choice(COUNTS) for _ in range(each)) for each in lengths)


def random_guides(kind, rng):
    """Yields each guide that passes, with what is sent for it."""
    while True:
        if kind == "regex":
            text = random_regex(rng)
        else:
            root = random_schema(rng)
            text = json.dumps(root if root is True else root | {"$defs": {"a": random_schema(rng, 1)}})
        with suppress(InvalidRequest):
            yield text, screen(Guide(kind, text)).text


def answers(grammar, rng, count=5):
    """Yields the answers that end in time. None may come to a dead end."""
    mask = xgrammar.allocate_token_bitmask(1, len(TOKENS))
    for _ in range(count):
        matcher, text = xgrammar.GrammarMatcher(grammar), ""
        for step in range(300):
            matcher.fill_next_token_bitmask(mask)
            bits = np.unpackbits(mask.numpy().view(np.uint8), bitorder="little")[: len(TOKENS)]
            closers = [each for each in CLOSERS if bits[each]]
            token = rng.choice(
                closers if closers and rng.random() < step / 30 else bits.nonzero()[0].tolist()
            )
            assert matcher.accept_token(token)
            if token == EOS:
                yield text
                break
            text += TOKENS[token]


@pytest.fixture(scope="module")
def compiler():
    return xgrammar.GrammarCompiler(xgrammar.TokenizerInfo(TOKENS, stop_token_ids=[EOS]), max_threads=1)


@pytest.mark.parametrize("kind", ["json_schema", "regex"])
def test_what_passes_compiles_and_gives_only_answers_that_fit(compiler, kind):
    rng, count = random.Random(0), 0
    for _, (text, sent) in zip(range(1000), random_guides(kind, rng), strict=False):
        if kind == "regex":
            for answer in answers(compiler.compile_regex(sent), rng):
                assert re.fullmatch(text, answer), (text, sent, answer)
                count += 1
        else:
            validator = jsonschema.Draft202012Validator(json.loads(text))
            for answer in answers(compiler.compile_json_schema(sent), rng):
                assert validator.is_valid(json.loads(answer)), (text, sent, answer)
                count += 1
    assert count > 4000


def test_objects_that_differ_only_in_a_property_called_title_stay_apart(compiler):
    a, b = ({"properties": {"title": {"const": value}}} for value in (1, 2))
    sent = screen(Guide("json_schema", json.dumps({"properties": {"a": a, "b": b}})))
    grammar = compiler.compile_json_schema(sent.text)
    texts = [json.dumps({"a": {"title": 1}, "b": {"title": value}}) for value in (1, 2)]
    assert [xgrammar.GrammarMatcher(grammar).accept_string(text) for text in texts] == [False, True]


@pytest.mark.parametrize("kind", ["enum", "keys", "regex"])
def test_alternatives_that_start_and_end_alike_are_not_mixed(compiler, kind):
    rng = random.Random(0)
    for _ in range(50):
        chosen = rng.sample(WORDS, 6)
        if kind == "regex":
            grammar, form = compiler.compile_regex(screen(Guide(kind, "|".join(chosen))).text), "%s"
        else:
            schema = {"enum": chosen} if kind == "enum" else {"properties": dict.fromkeys(chosen, True)}
            grammar = compiler.compile_json_schema(screen(Guide("json_schema", json.dumps(schema))).text)
            form = '"%s"' if kind == "enum" else '{"%s": 1}'
        matchers = {word: xgrammar.GrammarMatcher(grammar) for word in WORDS}
        taken = [word for word, each in matchers.items() if each.accept_string(form % word)]
        assert {word for word in taken if matchers[word].accept_token(EOS)} == set(chosen)
