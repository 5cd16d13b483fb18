"""Passes a request's guide to NVIDIA's backend, if XGrammar enforces all of it and compiles it quickly.

The backend runs XGrammar on the engine's thread, so a slow guide stalls every request in flight, and an error
ends them all. XGrammar also passes over keywords without a word. `tests/gpu/check_xgrammar.py` tries on it
what passes here, and has run on XGrammar 0.1.25 and 0.1.32, outside the backend.
"""

import json
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from specserve.core.errors import InvalidRequest
from specserve.core.runtime import Guide, Request
from specserve.trtllm.guide_regex import MAX_COUNT, need, not_served, screen_regex
from specserve.trtllm.tensors import Tensors

Node = dict[str, Any]

_KIND = "guided_decoding_guide_type"
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$comment"}
_NOTES |= {"$schema", "$defs", "definitions"}
_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_KEYWORDS: dict[str, Node] = {name: {} for name in _SCALARS.values()} | {
    "integer": {"minimum": int, "maximum": int},
    "array": {"items": object, "minItems": int, "maxItems": int},
    "object": {"properties": dict, "required": list, "additionalProperties": object},
}
_MAX_DEPTH, _MAX_COST, _NODE_COST = 16, 8000, 20


def guide_inputs(request: Request, eos_ids: Collection[int] | None) -> Tensors:
    """`eos_ids` is the manifest's `guide_eos_ids`."""
    if not request.guide:
        return {}
    if eos_ids is None:
        raise InvalidRequest(_KIND, "was not set up at the last build; run `specserve build` again")
    if not eos_ids:
        raise not_served("a guide for a model without an EOS or a tokenizer of bytes", _KIND)
    # `min_tokens` takes two calls, and each starts the guide anew. `bad_words` may leave no token.
    for name, value in (("min_tokens", request.sampling.min_tokens), ("bad_words", request.bad_words)):
        if value:
            raise not_served("this beside a guide", name)
    # XGrammar fails if a call goes on after one of its EOS ids, and it would not hold back any other.
    if set(request.stop_ids) != set(eos_ids):
        name = "stop_token_ids" if set(request.stop_ids) > set(eos_ids) else "end_id"
        raise not_served(f"a guided answer with other ends than the ids {sorted(eos_ids)}", name)
    texts = zip((_KIND, "guided_decoding_guide"), screen(request.guide), strict=True)
    return {name: np.array([[text.encode()]], np.object_) for name, text in texts}


def screen(guide: Guide) -> Guide:
    """Returns the guide as XGrammar must get it, or refuses it."""
    if guide.kind == "ebnf_grammar":
        raise not_served(guide.kind, _KIND)
    if guide.kind == "regex":
        return Guide("regex", screen_regex(guide.text))
    try:  # The backend's own `json` would allow an array too.
        root = {"type": "object"} if guide.kind == "json" else json.loads(guide.text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest("guided_decoding_guide", f"the schema is not JSON: {error}") from None
    return Guide("json_schema", json.dumps(_Schema(root).copy(root, 0), ensure_ascii=False))


class _Schema:
    """Copies a schema with its objects closed and its references written out, and counts what it costs."""

    def __init__(self, root: Any) -> None:
        self._root, self._cost = root, 0

    def copy(self, node: Any, depth: int) -> Node:
        self._spend(_NODE_COST)
        need(depth <= _MAX_DEPTH, f"a recursive $ref, or a schema of over {_MAX_DEPTH} levels,")
        need(node is True or isinstance(node, dict), "a schema that is neither an object nor true")
        node = {} if node is True else {key: node[key] for key in node if key not in _NOTES}
        if not node:
            return {}
        if "$ref" in node:
            _only(node, {"$ref": str}, "beside $ref")
            return self.copy(self._definition(node["$ref"]), depth + 1)
        if "anyOf" in node:
            _only(node, {"anyOf": list}, "beside anyOf")
            need(node["anyOf"], "an empty anyOf")
            return _either([self.copy(each, depth + 1) for each in node["anyOf"]])
        stated = node.pop("type", ["object"] if "properties" in node else list(_KEYWORDS))
        stated = stated if isinstance(stated, list) else [stated]
        kinds = [kind for kind in _KEYWORDS if kind in stated]
        need(0 < len(kinds) == len(stated), "such a value of type")
        if key := next((key for key in ("enum", "const") if key in node), ""):
            _only(node, {key: list if key == "enum" else object}, f"beside {key}")
            return self._enum(node[key] if key == "enum" else [node[key]], kinds)
        _only(node, {key: value for kind in kinds for key, value in _KEYWORDS[kind].items()}, "for this type")
        return _either([self._of_kind(kind, node, depth + 1) for kind in kinds])

    def _definition(self, reference: str) -> Any:
        found = re.fullmatch(r"#/(\$defs|definitions)/([^/~%]+)", reference)
        names = self._root.get(found[1]) if found else None
        if not (found and isinstance(names, dict) and found[2] in names):
            raise not_served(f"the $ref {reference[:40]!r}, which names no entry of $defs or definitions,")
        return names[found[2]]

    def _enum(self, values: list[Any], kinds: list[str]) -> Node:
        need(values, "an empty enum")
        for value in values:
            kind = _SCALARS.get(type(value))
            is_plain = value.isprintable() if kind == "string" else kind and abs(value or 0) < 2**53
            fits = kind in kinds or (kind == "integer" and "number" in kinds)
            need(is_plain and fits, f"the value {value!r:.40} in this enum or const")
            self._spend(4 + len(str(value).encode()))
        return _either([{"const": value} for value in values])

    def _of_kind(self, kind: str, node: Node, depth: int) -> Node:
        if kind == "object":
            return self._object(node, depth)
        own = {key: node[key] for key in _KEYWORDS[kind] if key in node}
        if kind == "array":
            least, most = own.get("minItems", 0), own.get("maxItems", MAX_COUNT)
            need(0 <= least <= most <= MAX_COUNT, f"minItems or maxItems out of order or over {MAX_COUNT}")
            self._spend(_NODE_COST * own.get("maxItems", least) // 4)
            own["items"] = self.copy(own.get("items", True), depth)
        elif own and own not in ({"minimum": 0}, {"minimum": 1}):  # XGrammar gets many other ranges wrong.
            values = range(own.get("minimum", -(2**53)), own.get("maximum", 2**53) + 1)
            need(values and not values[1001:], "minimum and maximum, unless they leave 1 to 1,001 integers,")
            return self._enum(list(values), [kind])
        return {"type": kind, **own}

    def _object(self, node: Node, depth: int) -> Node:
        members, required = node.get("properties", {}), node.get("required", [])
        others = node.get("additionalProperties", "properties" not in node)
        need(not members or others is False, "additionalProperties beside properties, unless it is false,")
        need(all(isinstance(key, str) and key in members for key in required), "required beyond properties")
        self._spend((len(members) - len(set(required))) ** 2)  # Any optional key may follow any before it.
        for key in members:  # XGrammar writes a key into its grammar without escapes.
            need(key.isprintable() and set(key).isdisjoint('"\\'), f"the key {key[:40]!r}")
            self._spend(len(key.encode()))
        return {
            "type": "object",
            "properties": {key: self.copy(value, depth) for key, value in members.items()},
            "required": sorted(set(required)),
            "additionalProperties": False if others is False else self.copy(others, depth),
            # XGrammar takes two objects for one if they differ only in properties such as `title`.
            "x-place": self._spend(1),
        }

    def _spend(self, cost: int) -> int:
        self._cost += cost
        need(self._cost <= _MAX_COST, "a schema with so many parts, values or optional keys")
        return self._cost


def _either(options: list[Node]) -> Node:
    """XGrammar mixes the starts and ends of one rule's alternatives, so each gets a rule that stays apart."""
    return {"anyOf": [{"anyOf": [each]} for each in options]} if len(options) > 1 else options[0]


def _only(node: Node, types: Node, where: str) -> None:
    for key, value in node.items():
        need(key in types, f"the keyword {key[:40]!r} {where}")
        need(types[key] in (object, type(value)), f"such a value of {key}")
