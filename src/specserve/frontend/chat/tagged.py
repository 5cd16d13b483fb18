"""Arguments in tags, as Qwen3.5 writes them: a string is plain text, and any other value is JSON.

    <function=weather>
    <parameter=city>
    Paris
    </parameter>
    </function>

The grammar and the reader both follow from a tool's `Parameter`s, and the reader gives JSON.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from specserve.frontend.chat.parameters import KINDS, PYTHONS, Parameter

_CLOSE, _END = "\n</parameter>", "</function>"
_OPENING = re.compile(r"<parameter=([^>\n]*)>\n")
TEXT_RULE = f"tagged_text[lazy]: TEXT {json.dumps(_CLOSE)}"


def rule(parameters: list[Parameter], numbers: Iterator[int]) -> str:
    """The Lark for a call's arguments. `numbers` gives each of their schemas' place among the request's."""
    parts = []
    for each in parameters:
        spelt = [word for word in (*(each.words or ()), *each.pythons) if _CLOSE not in word]
        values = [*map(_lexeme, spelt), *([f"@tool_{next(numbers)}"] if each.schema else [])]
        value = "tagged_text" if each.words is None else f"({' | '.join(values)}) {_lexeme(_CLOSE)}"
        if each.name is None:
            parts.append(rf"(/\n<parameter=[^>\n]+>\n/ {value})*")
        else:
            opening = _lexeme(f"\n<parameter={each.name}>\n")
            parts.append(f"({opening} {value}){'' if each.is_required else '?'}")
    return " ".join([*parts, _lexeme(f"\n{_END}")])


class TaggedArguments:
    """Turns one call's arguments into JSON. A plain string streams, and any other value comes whole."""

    def __init__(self, parameters: list[Parameter]) -> None:
        self.is_open = True
        self._by_name = {each.name: each for each in parameters}
        self._current: Parameter | None = None
        self._held, self._separator = "", "{"

    def push(self, character: str) -> str:
        self._held += character
        if not (current := self._current):
            return self._between()
        if self._held.endswith(_CLOSE):
            text, self._held, self._current = self._held.removesuffix(_CLOSE), "", None
            return _as_json(text, current) if current.kinds else _escaped(text) + '"'
        safe = len(self._held) - max(
            size for size in range(len(_CLOSE)) if self._held.endswith(_CLOSE[:size])
        )
        if current.kinds:
            return ""
        text, self._held = self._held[:safe], self._held[safe:]
        return _escaped(text)

    def _between(self) -> str:
        if (tag := self._held.lstrip()) == _END:
            self.is_open = False
            return "{}" if self._separator == "{" else "}"
        opening = _OPENING.fullmatch(tag)
        if not (opening and (found := self._by_name.get(opening[1], self._by_name.get(None)))):
            return ""
        before, self._current, self._held, self._separator = self._separator, found, "", ", "
        return f"{before}{_literal(opening[1])}: " + '"' * (not found.kinds)


def _kind_of(text: str) -> str:
    """JSON's name for the value that the text spells, which is "string" if it spells none."""
    with suppress(ValueError, RecursionError):
        return KINDS.get(type(json.loads(text, parse_constant=int)), "string")  # NaN is no JSON, and no int.
    return "string"


def _as_json(text: str, parameter: Parameter) -> str:
    if text in (parameter.words or ()):
        return _literal(text)
    if text in parameter.pythons:
        return json.dumps(PYTHONS[text])
    return text if _kind_of(text) in parameter.kinds or parameter.words is not None else _literal(text)


def _escaped(text: str) -> str:
    return _literal(text)[1:-1]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _lexeme(text: str) -> str:
    return _literal(text).replace("\x7f", r"\u007f")  # JSON may leave this character bare, and Lark may not.
