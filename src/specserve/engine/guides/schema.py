"""Closes a JSON schema's objects: one with `properties` and no `additionalProperties` admits no other keys.

Only constraints are added, so what matches the result matches the schema. Several schemas may apply to one
value, through `allOf`, `anyOf`, `oneOf` and `$ref`. Each then admits the keys that its peers name too, and
a definition is copied for each set of peers that it is used with.
"""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

Node = dict[str, Any]
Peers = dict[int, Node]  # by `id`, in the schema's order

_ALTERNATIVES = ("anyOf", "oneOf")
_IN_PLACE = ("allOf", *_ALTERNATIVES)
_OF_ITEMS = ("items", "prefixItems", "additionalItems")
_OF_MEMBERS = ("properties", "patternProperties", "additionalProperties")
_DEFINITIONS = ("$defs", "definitions")
_BY_NAME = ("properties", "patternProperties", *_DEFINITIONS)
_MOST_COPIES = 10_000


def close_objects(schema: Any) -> Any:
    """Raises LookupError or ValueError if its references cannot be followed."""
    return _Closer(schema).run() if isinstance(schema, dict) else schema


class _Closer:
    def __init__(self, root: Node) -> None:
        self._root = root
        self._named: dict[str, Node] = {}  # by URI
        self._bases: dict[int, str] = {}  # the base URI of each node's `$ref`, by `id`
        self._index(root, "https://schema.invalid/")
        self._copies: dict[tuple[int, frozenset[int]], str] = {}
        self._pending: list[tuple[str, Node | bool, Peers]] = []

    def run(self) -> Node:
        closed = self._close(self._root, {})
        definitions: Node = {}
        for name, node, peers in self._pending:  # The list grows meanwhile.
            if len(definitions) > _MOST_COPIES:
                raise ValueError("too many combinations of definitions")
            definitions[name] = self._close(node, peers) if isinstance(node, dict) else node
        return closed | {"$defs": definitions} if definitions else closed

    def _index(self, node: Node, base: str) -> None:
        if isinstance(name := node.get("$id", node.get("id") if node is self._root else None), str):
            base, anchor = urldefrag(_join(base, name))
            self._named.setdefault(f"{base}#{anchor}", node)
        if isinstance(anchor := node.get("$anchor", ""), str):
            self._named.setdefault(f"{base}#{anchor}", node)
        self._named.setdefault(f"{base}#", node)
        self._bases[id(node)] = base
        for _, _, child in _children(node, (*_IN_PLACE, *_OF_ITEMS, *_OF_MEMBERS, *_DEFINITIONS)):
            self._index(child, base)

    def _target(self, node: Node) -> Any:
        base, fragment = urldefrag(_join(self._bases[id(node)], str(node["$ref"])))
        if not fragment.startswith("/"):
            return self._named[f"{base}#{fragment}"]
        found: Any = self._named[f"{base}#"]
        for part in unquote(fragment).split("/")[1:]:
            key = part.replace("~1", "/").replace("~0", "~")
            if not isinstance(found, dict | list):
                raise LookupError(fragment)
            found = found[int(key)] if isinstance(found, list) else found[key]
        if isinstance(found, dict) and id(found) not in self._bases:  # It is under an unknown keyword.
            self._index(found, base)
        return found

    def _parts(self, node: Node) -> list[tuple[str, Node]]:
        """Returns the schemas that apply to the same value as `node`, each with its keyword."""
        parts = [(keyword, child) for keyword, _, child in _children(node, _IN_PLACE)]
        if "$ref" in node and isinstance(target := self._target(node), dict):
            parts.append(("$ref", target))
        return parts

    def _reach(self, nodes: Iterable[Node]) -> Peers:
        found: Peers = {}
        stack = list(nodes)[::-1]
        while stack:
            if id(node := stack.pop()) not in found:
                found[id(node)] = node
                stack += [part for _, part in reversed(self._parts(node))]
        return found

    def _close(self, node: Node, peers: Peers) -> Node:
        """Returns a closed copy. The keywords of `peers` may apply to the same value."""
        dropped = ("$id", "$anchor", *_DEFINITIONS)  # Every reference is written anew.
        closed = {key: copy(value) for key, value in node.items() if key not in dropped}
        family, parts = peers | self._reach([node]), self._parts(node)

        def peers_of(keyword: str, part: Node) -> Peers:
            exclusive = keyword if keyword in _ALTERNATIVES else ""
            others = self._reach(other for word, other in parts if other is not part and word != exclusive)
            candidates = peers | {id(node): node} | others
            return {key: each for key, each in candidates.items() if _affects_keys(each)}

        for keyword, key, child in _children(node, (*_IN_PLACE, *_OF_ITEMS, *_OF_MEMBERS)):
            if keyword in _IN_PLACE:
                done = self._close(child, peers_of(keyword, child))
            else:
                done = self._close(child, self._reach(_overlapping(family, node, keyword, key)))
            if key is None:
                closed[keyword] = done
            else:
                closed[keyword][key] = done
        if "$ref" in node:
            target = self._target(node)
            closed["$ref"] = self._refer(target, peers_of("$ref", target))
        is_implicitly_open = isinstance(node.get("properties"), dict) and "additionalProperties" not in node
        if is_implicitly_open and (names := _keys(family.values())) is not None:
            closed["properties"] |= {name: True for name in names if name not in node["properties"]}
            closed["additionalProperties"] = False
        return closed

    def _refer(self, target: Node | bool, peers: Peers) -> str:
        key = id(target), frozenset(peers)
        if key not in self._copies:
            self._copies[key] = str(len(self._copies))
            self._pending.append((self._copies[key], target, peers))
        return f"#/$defs/{self._copies[key]}"


def _join(base: str, reference: str) -> str:
    """`urljoin` would drop a base such as a URN."""
    return base + reference if reference.startswith("#") else urljoin(base, reference)


def _children(node: Node, keywords: Iterable[str]) -> Iterator[tuple[str, str | int | None, Node]]:
    """Yields each subschema that is an object, with its keyword and its key or index under that."""
    for keyword in keywords:
        value = node.get(keyword)
        found: Iterable[tuple[str | int | None, Any]] = [(None, value)]
        if isinstance(value, list):
            found = enumerate(value)
        elif isinstance(value, dict) and keyword in _BY_NAME:
            found = value.items()
        yield from ((keyword, key, child) for key, child in found if isinstance(child, dict))


def _overlapping(family: Peers, parent: Node, keyword: str, key: str | int | None) -> Iterator[Node]:
    """Yields the other schemas that may apply to the member or item that `parent[keyword][key]` is for."""
    for node in family.values():
        if _has_literal(node):
            yield node  # This keeps every schema below it open.
        if node is parent and "patternProperties" not in node:
            continue
        for word, position, child in _children(node, _OF_ITEMS if keyword in _OF_ITEMS else _OF_MEMBERS):
            if word != keyword or position == key or word == "patternProperties":
                yield child


def _affects_keys(node: Node) -> bool:
    """Whether the node bears on which keys its peers must admit."""
    keywords = (*_OF_ITEMS, *_OF_MEMBERS, "required", "minProperties")
    return _has_literal(node) or any(key in node for key in keywords)


def _has_literal(node: Node) -> bool:
    """Whether the node's `const` or `enum` holds a whole object or array."""
    choices = node["enum"] if isinstance(node.get("enum"), list) else []
    return any(isinstance(value, dict | list) for value in (node.get("const"), *choices))


def _keys(family: Iterable[Node]) -> list[str] | None:
    """Returns the keys that the schemas name, or None if one of them allows or needs others."""
    names: list[Any] = []
    least = 0.0
    for node in family:
        is_open = node.get("additionalProperties", False) is not False or "patternProperties" in node
        if is_open or _has_literal(node):
            return None
        for keyword in ("properties", "required"):
            names += node[keyword] if isinstance(node.get(keyword), dict | list) else []
        if isinstance(count := node.get("minProperties"), int | float):
            least = max(least, count)
    keys = list(dict.fromkeys(name for name in names if isinstance(name, str)))
    return keys if len(keys) >= least else None
