"""Compiles a request's guide, its tools' schemas and the frame around them into one matcher."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLTokenizer, grammar_from

from specserve.core.errors import InvalidRequest
from specserve.engine.guides.schema import close_objects

# JSON goes on one line, as json.dumps writes it. Free whitespace lets a model stall for ever between tokens.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Without this, a model that starts to escape an accented letter must go on to a control character. The
# llguidance that TensorRT-LLM pins refuses the key.
_ESCAPES: Any = {"json_allow_general_unicode_escapes": True}
if not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema("{}", defaults=_ESCAPES)):
    _LAYOUT |= _ESCAPES


class _Part:
    """Each part is compiled alone first, so that an error can name it."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self.matcher, self._grammar = LLMatcher(tokenizer, grammar, log_level=0), grammar
        self.error = self.matcher.get_error()

    def named(self, name: str) -> dict[str, Any]:
        """llguidance takes a grammar as Lark, or as JSON that lists grammars."""
        if self._grammar.lstrip().startswith("{"):
            return {**json.loads(self._grammar)["grammars"][0], "name": name}
        return {"lark_grammar": self._grammar, "name": name}


def compile_answer(
    tokenizer: LLTokenizer, guide: tuple[str, str] | None, tools: Sequence[tuple[str, str, bool]], frame: str
) -> LLMatcher:
    """The arguments are the `Request`'s fields, and have come through JSON."""
    parts = [_tool(tokenizer, *tool).named(f"tool_{index}") for index, tool in enumerate(tools)]
    if guide:
        try:
            part = _guide(tokenizer, *guide)
        except ValueError as error:
            raise InvalidRequest("guided_decoding_guide", str(error)) from None
        if part.error:
            raise InvalidRequest("guided_decoding_guide", part.error)
        if not frame:
            return part.matcher
        parts.append(part.named("guide"))
    return LLMatcher(tokenizer, json.dumps({"grammars": [{"lark_grammar": frame}, *parts]}), log_level=0)


def _guide(tokenizer: LLTokenizer, kind: str, text: str) -> _Part:
    if kind in ("json", "json_schema"):
        return _schema(tokenizer, text or '{"type": "object"}', _LAYOUT)
    return _Part(tokenizer, grammar_from("regex" if kind == "regex" else "gbnf", text))


def _tool(tokenizer: LLTokenizer, name: str, text: str, is_lenient: bool) -> _Part:
    """If lenient, it passes over what cannot be enforced, and reads an overlapping oneOf as anyOf."""
    part = _schema(tokenizer, text, _LAYOUT)
    lenient = _LAYOUT | {"lenient": True, "coerce_one_of": True}
    if part.error and is_lenient:
        part = _schema(tokenizer, text, lenient)
    if part.error and is_lenient:
        part = _schema(tokenizer, json.dumps(json.loads(text, object_hook=_loosen)), lenient)
    if part.error:
        how = "" if is_lenient else ' in full, as "strict" asks'
        raise InvalidRequest("tools", f"the parameters of {name!r} cannot be enforced{how}: {part.error}")
    return part


def _loosen(schema: dict[str, Any]) -> dict[str, Any]:
    """Even when lenient, llguidance refuses a pattern that looks ahead, and null for a list of keys."""
    dropped = {"pattern": str, "required": type(None)}
    return {key: value for key, value in schema.items() if type(value) is not dropped.get(key)}


def _schema(tokenizer: LLTokenizer, text: str, options: Any) -> _Part:
    def from_schema(schema: str) -> _Part:
        return _Part(tokenizer, LLMatcher.grammar_from_json_schema(schema, defaults=options))

    # Where llguidance cannot follow the closed schema, the one that was sent decides.
    with suppress(ValueError, LookupError, RecursionError):
        closed = json.dumps(close_objects(json.loads(text)))
        # Closing could hide that the branches of a oneOf overlap, which llguidance rightly refuses.
        if '"oneOf"' not in closed or not from_schema(text).error:
            part = from_schema(closed)
            if not part.error:
                return part
    return from_schema(text)
