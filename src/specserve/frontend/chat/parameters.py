"""What each of a tool's parameters may be, for a format that writes them one by one, and strings as text."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple
from urllib.parse import unquote

from specserve.core.errors import InvalidRequest
from specserve.core.runtime import ToolSchema

KINDS = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
PYTHONS = {"True": True, "False": False, "None": None}  # The template writes earlier calls with these.
_ALL_KINDS = {*KINDS.values(), "string"}
_COMBINED = ("$ref", "allOf", "anyOf", "oneOf")
_ANNOTATIONS = ("title", "description", "default", "examples", "$defs", "definitions", "$schema")
# References may loop or multiply. So a request has this much work: a character is 1, and an alternative 32.
_MOST_WORK, _ALTERNATIVE, _DEEPEST = 2**21, 32, 32

Schema = dict[str, Any]
Alternative = list[Schema]  # All of these hold, and none of them has a key of `_COMBINED`.


class Parameter(NamedTuple):
    name: str | None  # None stands for any number of parameters, of any names.
    is_required: bool
    words: tuple[str, ...] | None  # It may be one of these strings, or with None any string.
    kinds: frozenset[str]  # These are JSON's names for what else it may be.
    pythons: tuple[str, ...]  # It may be these of `PYTHONS`.
    schema: ToolSchema | None  # The grammar has this for the other kinds, unless any text is allowed anyway.


def parameters_of(tools: Iterable[ToolSchema]) -> list[list[Parameter]]:
    found, work = [], _MOST_WORK
    for tool in tools:
        reader = _Reader(tool, work)
        found.append(reader.parameters())
        work = reader.work
    return found


class _Reader:
    def __init__(self, tool: ToolSchema, work: int) -> None:
        self._tool, self._root, self.work = tool, json.loads(tool.text), work

    def parameters(self) -> list[Parameter]:
        """A lenient tool may have alternatives at its root, and then gets the parameters of them all."""
        roots = self._alternatives(self._root)
        if not roots or (len(roots) > 1 and not self._tool.is_lenient):
            raise self._refusal('should be one list of properties, as "strict" asks')
        demands = [[name for part in root for name in self._get(part, "required", list)] for root in roots]
        schemas: dict[str, list[Schema]] = {}
        for root, required in zip(roots, demands, strict=True):
            own: dict[str, list[Any]] = {}
            for part in root:
                for name, schema in self._get(part, "properties", dict).items():
                    own.setdefault(name, []).append(schema)
            for name in dict.fromkeys([*own, *map(str, required)]):
                schemas.setdefault(name, []).append({"allOf": own.get(name, [])})
        always = set.intersection(*(set(map(str, required)) for required in demands))
        found = [self._parameter(name, name in always, {"anyOf": each}) for name, each in schemas.items()]
        if not schemas:
            extra = [part["additionalProperties"] for part in roots[0] if "additionalProperties" in part]
            found = [self._parameter(None, False, {"allOf": extra or [False]})]
        return [each for each in found if each.words != () or each.kinds]

    def _parameter(self, name: str | None, is_required: bool, schema: Schema) -> Parameter:
        if ">" in (name or "") or "\n" in (name or ""):
            raise self._refusal(f"cannot have the name {name!r:.60}")
        listed: list[Any] = []
        kinds: set[str] = set()
        others: list[Schema] = []
        limited: set[str] = set()
        for parts in self._alternatives(schema):
            allowed = _ALL_KINDS.intersection(*map(_kinds, parts))
            if (values := self._values(parts)) is not None:
                listed += [each for each in values if KINDS.get(type(each), "string") in allowed]
                continue
            rules = [each for part in parts if (each := _without(part, "type"))]
            kinds, limited = kinds | allowed, limited | (allowed if rules else set())
            if own := sorted(allowed - {"string"}):
                others.append({"type": own} | ({"allOf": rules} if rules[1:] else dict(*rules)))
        # Text is written freely, and what looks like JSON is then read as JSON, so nothing can be enforced.
        if (is_free := "string" in kinds) and limited and not self._tool.is_lenient:
            raise self._refusal(f'cannot limit {name!r:.60}, which may be any string, as "strict" asks')
        words = tuple(dict.fromkeys(each for each in listed if isinstance(each, str)))
        rest = [each for each in listed if not isinstance(each, str)]
        pythons = tuple(
            word for word, value in PYTHONS.items() if KINDS[type(value)] in kinds or _holds(rest, value)
        )
        kinds = kinds - {"string"} | {KINDS[type(each)] for each in rest}
        others += [{"enum": rest}] * bool(rest)
        grammar = self._standalone({"anyOf": others}) if others and not is_free else None
        return Parameter(name, is_required, None if is_free else words, frozenset(kinds), pythons, grammar)

    def _alternatives(self, schema: Any, depth: int = 0) -> list[Alternative]:
        self._spend(_ALTERNATIVE if depth < _DEEPEST else _MOST_WORK)
        if not isinstance(schema, dict):
            return [] if schema is False else [[]]
        choices = [[each] for each in self._get(schema, "allOf", list)]
        choices += [self._get(schema, key, list) for key in ("anyOf", "oneOf") if key in schema]
        if "$ref" in schema:
            choices.append([self._follow(self._get(schema, "$ref", str))])
        found = [[_without(schema, *_COMBINED, *_ANNOTATIONS)]]
        for choice in choices:
            options = [option for each in choice for option in self._alternatives(each, depth + 1)]
            self._spend((len(found) - 1) * len(options) * _ALTERNATIVE + sum(map(len, found)) * len(options))
            found = [earlier + option for earlier in found for option in options]
        return found

    def _values(self, parts: Alternative) -> list[Any] | None:
        """Returns the values that all of the parts list, if any of them lists some."""
        lists = [self._get(part, "enum", list) for part in parts if "enum" in part]
        lists += [[part["const"]] for part in parts if "const" in part]
        if not lists:
            return None
        self._spend(len(json.dumps(lists)) + len(lists[0]) * sum(map(len, lists[1:])))
        return [value for value in lists[0] if all(_holds(each, value) for each in lists[1:])]

    def _standalone(self, schema: Schema) -> ToolSchema:
        """It gets the parts of the tool's schema that it refers to, and no others."""
        numbers: dict[str, int] = {}

        def renumber(node: Schema) -> Schema:
            if isinstance(place := node.get("$ref"), str):
                node["$ref"] = f"#/$defs/{numbers.setdefault(place, len(numbers))}"
            return node

        copies: list[Any] = []
        while len(copies) <= len(numbers):
            text = json.dumps(self._follow(list(numbers)[len(copies) - 1]) if copies else schema)
            self._spend(len(text) + len(numbers))
            copies.append(json.loads(text, object_hook=renumber))
        return self._tool._replace(text=json.dumps(copies[0] | {"$defs": dict(enumerate(copies[1:]))}))

    def _follow(self, pointer: str) -> Any:
        start, *keys = unquote(pointer).split("/")
        try:
            node = {"#": self._root}[start]
            for key in keys:
                node = node[int(key) if isinstance(node, list) else key.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise self._refusal(f"may refer only to parts of themselves, not to {pointer!r:.60}") from None
        return node

    def _get(self, schema: Schema, key: str, kind: type) -> Any:
        if not isinstance(value := schema.get(key, kind()), kind):
            raise self._refusal(f"cannot have {value!r:.60} as {key}")
        return value

    def _spend(self, work: int) -> None:
        self.work -= work
        if self.work < 0:
            raise self._refusal("have too many alternatives, or references that loop")

    def _refusal(self, cause: str) -> InvalidRequest:
        return InvalidRequest(
            "tools", f"this model writes arguments in tags, so the parameters of {self._tool.name!r} {cause}"
        )


def _kinds(schema: Schema) -> set[str]:
    usual = ["object"] if "properties" in schema else ["array"] if "items" in schema else list(_ALL_KINDS)
    stated = schema.get("type", usual)
    kinds = set(map(str, stated if isinstance(stated, list) else [stated]))
    return kinds | {"integer"} if "number" in kinds else kinds


def _holds(values: list[Any], value: Any) -> bool:
    """To Python, true is 1."""
    return any(each == value and isinstance(each, bool) == isinstance(value, bool) for each in values)


def _without(schema: Schema, *keys: str) -> Schema:
    return {key: value for key, value in schema.items() if key not in keys}
