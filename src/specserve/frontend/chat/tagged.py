"""Arguments in tags, as Qwen3.5 writes them: a string is plain text, and any other value is JSON.

    <function=weather>
    <parameter=city>
    Paris
    </parameter>
    </function>

The grammar and the reader both follow from a tool's `Parameter`s, and the reader gives JSON.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from specserve.core.errors import InvalidRequest
from specserve.core.runtime import ToolSchema

_CLOSE, _END = "\n</parameter>", "</function>"
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # The template writes earlier calls with these.
_KINDS = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_COMBINED = ("$ref", "allOf", "anyOf", "oneOf")
_ANNOTATIONS = {"type", "title", "description", "default", "examples"}
_MOST_BRANCHES = 128
TEXT_RULE = f"tagged_text[lazy]: TEXT {json.dumps(_CLOSE)}"


class Parameter(NamedTuple):
    name: str
    is_required: bool
    words: tuple[str, ...] | None  # It may be one of these strings, or with None any string.
    kinds: frozenset[str]  # JSON's names for what else it may be
    schema: ToolSchema | None  # The grammar has this for those, unless any text is allowed anyway.


def parameters_of(tool: ToolSchema) -> list[Parameter]:
    root = json.loads(tool.text)
    properties, required = root.get("properties") or {}, root.get("required") or []
    is_plain = isinstance(properties, dict) and isinstance(required, list) and not root.keys() & _COMBINED
    if not is_plain or any(mark in tool.text for mark in ('"$ref": "#"', '"$ref": "#/properties')):
        raise _refusal(tool, "should be a plain list of properties, with references only to $defs")
    found, definitions = [], {key: root[key] for key in ("$defs", "definitions") if key in root}
    for name, schema in (dict.fromkeys(map(str, required), True) | properties).items():
        if ">" in name or "\n" in name:
            raise _refusal(tool, f"cannot have the name {name!r:.60}")
        texts, others = _sort_branches(schema, root, tool, count())
        is_free = any("enum" not in each for each in texts)
        if not tool.is_lenient and any(each.keys() - _ANNOTATIONS - {"enum"} for each in texts):
            raise _refusal(tool, f'cannot limit the string {name!r:.60}, as "strict" asks')
        words = None if is_free else tuple(word for each in texts for word in each["enum"])
        own = (
            tool._replace(text=json.dumps({"anyOf": others, **definitions}))
            if others and not is_free
            else None
        )
        kinds = frozenset(kind for each in others for kind in _kinds(each))
        if schema is not False:
            found.append(Parameter(name, name in required, words, kinds, own))
    return found


def rule(parameters: list[Parameter], numbers: Iterator[int]) -> str:
    """The Lark for a call's arguments. `numbers` gives each of their schemas' place among the request's."""
    parts = []
    for each in parameters:
        spelt = [
            *(each.words or ()),
            *(word for word, own in _PYTHONS.items() if _kind_of(own) in each.kinds),
        ]
        values = [*map(_literal, spelt), *([f"@tool_{next(numbers)}"] if each.schema else [])]
        value = "tagged_text" if each.words is None else f"({' | '.join(values)}) {_literal(_CLOSE)}"
        opening = _literal(f"\n<parameter={each.name}>\n")
        parts.append(f"({opening} {value}){'' if each.is_required else '?'}")
    return " ".join([*parts, _literal(f"\n{_END}")])


class TaggedArguments:
    """Turns one call's arguments into JSON. A plain string streams, and any other value comes whole."""

    def __init__(self, parameters: list[Parameter]) -> None:
        self.is_open = True
        self._by_tag = {f"<parameter={each.name}>\n": each for each in parameters}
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
        if not (found := self._by_tag.get(tag)):
            return ""
        before, self._current, self._held, self._separator = self._separator, found, "", ", "
        return f"{before}{_literal(found.name)}: " + '"' * (not found.kinds)


def _sort_branches(
    schema: Any, root: Any, tool: ToolSchema, visits: Iterator[int]
) -> tuple[list[Any], list[Any]]:
    """Returns the schemas of the strings that a value may be, and those of all else."""
    schema = schema if isinstance(schema, dict) else {}
    if next(visits) > _MOST_BRANCHES:  # References may form a loop, or multiply.
        raise _refusal(tool, f"may have at most {_MOST_BRANCHES} alternatives each")
    branches = (
        schema.get("anyOf")
        or schema.get("oneOf")
        or (isinstance(every := schema.get("allOf"), list) and len(every) == 1 and every)
    )
    if isinstance(place := schema.get("$ref"), str):
        with suppress(LookupError, TypeError, ValueError):
            _, section, name = place.split("/")
            branches = [root[section][name]]
    if isinstance(branches, list) and not schema.keys() & {"type", "enum", "const"}:
        sorted_out = [_sort_branches(each, root, tool, visits) for each in branches]
        return [n for texts, _ in sorted_out for n in texts], [n for _, others in sorted_out for n in others]
    if isinstance(listed := [schema["const"]] if "const" in schema else schema.get("enum"), list):
        words, rest = ([each for each in listed if isinstance(each, str) == kind] for kind in (True, False))
        return [{"enum": words}] * bool(words), [{"enum": rest}] * bool(rest)
    kinds = _kinds(schema)
    other = schema | {"type": sorted(kinds - {"string"})}
    return [schema] * ("string" in kinds), [other] * bool(kinds - {"string"})


def _kinds(schema: dict[str, Any]) -> set[str]:
    if "enum" in schema:
        return {_KINDS[type(each)] for each in schema["enum"]}
    usual = (
        ["object"]
        if "properties" in schema
        else ["array"]
        if "items" in schema
        else [*_KINDS.values(), "string"]
    )
    stated = schema.get("type", usual)
    return set(map(str, stated if isinstance(stated, list) else [stated]))


def _kind_of(text: str) -> str:
    """JSON's name for the value that the text spells, which is "string" if it spells none."""
    with suppress(ValueError, RecursionError):
        return _KINDS.get(type(json.loads(text, parse_constant=str)), "string")
    return "string"


def _as_json(text: str, parameter: Parameter) -> str:
    if text in (parameter.words or ()):
        return _literal(text)
    kind = _kind_of(value := _PYTHONS.get(text, text))
    fits = kind in parameter.kinds or (kind == "integer" and "number" in parameter.kinds)
    return value if fits or parameter.words is not None else _literal(text)


def _escaped(text: str) -> str:
    return _literal(text)[1:-1]


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refusal(tool: ToolSchema, cause: str) -> InvalidRequest:
    return InvalidRequest(
        "tools", f"this model writes arguments in tags, so the parameters of {tool.name!r} {cause}"
    )
