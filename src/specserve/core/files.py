"""Reads the text and YAML files that users write, and replaces files at once."""

import io
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from specserve.core.config import Config, Location, override, parse_config
from specserve.core.errors import ConfigError, one_line
from specserve.core.methods import MethodOf, name_methods

# A running server reads its file again after each edit, so no file may take long or much memory.
_MAX_BYTES = 128 * 1024
_MAX_VALUES = 20_000  # An alias counts each time that it is used.
_MAX_DEPTH = 8

_YAML = "tag:yaml.org,2002:"
_PLAIN_TAGS = {
    _YAML + name for name in ("str", "int", "float", "bool", "null", "timestamp", "value", "seq", "map")
}


def read_text(path: Path, limit: int = -1) -> str:
    """Reads UTF-8, with or without a byte-order mark, with any line ends. `limit` is in bytes."""
    try:
        with path.open("rb") as file:
            data = file.read(limit)
            if len(data) == limit and file.read(1):
                raise ConfigError(f"{path}: is too long, at over {limit:,} bytes")
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def write_whole(path: Path, content: bytes) -> None:
    """The file is the old one or the new one, whenever another process reads it or this one dies."""
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load_config(path: Path | None, overrides: Mapping[str, Any], method_of: MethodOf | None = None) -> Config:
    values, origins = read_settings(path) if path else ({}, {})
    kept = {location: origin for location, origin in origins.items() if location[0] not in overrides}
    values = override(values, overrides)
    return parse_config(name_methods(values, method_of) if method_of else values, kept)


def read_settings(path: Path) -> tuple[dict[str, Any], dict[Location, str]]:
    """Returns a YAML file's values, and where each was written.

    Scalars stay strings and the schema converts them, or YAML would read `method: off` as false.
    """
    root, converter = _compose(path), _Converter(path)
    if root is None:
        return {}, {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path}: should hold `key: value` lines, such as `model: NAME`")
    return converter.convert(root, ()), converter.origins


def _compose(path: Path) -> yaml.Node | None:
    text = read_text(path, _MAX_BYTES)
    try:
        documents = [root for root in yaml.compose_all(text, _Loader) if root.value != ""]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        # The problem alone, such as "second occurrence", may not say what is wrong.
        cause = ", ".join(part for part in (error.context, error.problem) if part and part[:6] != "while ")
        raise ConfigError(f"{path}:{line}: not valid YAML: {cause:.200}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"{path}:{line}: holds a control character; save the file as UTF-8") from None
    except (ValueError, OverflowError) as error:  # An escape that is out of range raises these too.
        raise ConfigError(f"{path}: not valid YAML: {one_line(error)}") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested too deeply") from None
    if len(documents) > 1:
        line = documents[1].start_mark.line + 1
        raise ConfigError(f"{path}:{line}: is in a second YAML document; remove the `---` above it")
    return documents[0] if documents else None


class _Loader(yaml.SafeLoader):
    """Gives up early, since each token costs PyYAML time for every bracket that is open."""

    def fetch_more_tokens(self) -> None:
        if self.flow_level > _MAX_DEPTH + 1 or self.tokens_taken > _MAX_VALUES:
            raise ValueError("nested too deeply, or has too many values")
        super().fetch_more_tokens()


class _Converter:
    """Converts YAML's nodes to strings, lists and dicts."""

    def __init__(self, path: Path) -> None:
        self.origins: dict[Location, str] = {}
        self._path = path
        self._values = self._characters = 0

    def convert(self, node: yaml.Node, location: Location) -> Any:
        self._check(node, len(location))
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == _YAML + "null" else node.value
        is_list = isinstance(node, yaml.SequenceNode)
        entries = (
            dict(enumerate(zip(node.value, node.value, strict=True))) if is_list else self._entries(node, 0)
        )
        converted = {}
        for key, (first, value) in entries.items():
            inner = (*location, key)
            self.origins[inner] = self._origin(first)
            if inner == ("speculative_config",) and isinstance(value, yaml.MappingNode):
                inner += (0,)  # The schema reads a lone mapping as a list of one.
            converted[key] = self.convert(value, inner)
        return list(converted.values()) if is_list else converted

    def _entries(self, node: yaml.Node, depth: int) -> dict[Any, tuple[yaml.Node, yaml.Node]]:
        """Returns a mapping's keys and values by name, with those that `<<` merges in."""
        own, merged = dict[str, tuple[yaml.Node, yaml.Node]](), dict[str, tuple[yaml.Node, yaml.Node]]()
        for key, value in node.value:
            if key.tag == _YAML + "merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    self._check(source, depth)
                    if not isinstance(source, yaml.MappingNode):
                        raise ConfigError(f"{self._origin(key)}: `<<` takes a mapping, or a list of them")
                    merged = self._entries(source, depth + 1) | merged
                continue
            self._check(key, depth)
            if not (isinstance(key, yaml.ScalarNode) and key.value.isprintable() and len(key.value) <= 128):
                raise ConfigError(f"{self._origin(key)}: a key should be a short name on one line")
            if key.value in own:
                raise ConfigError(f"{self._origin(key)}: {key.value} is set twice")
            own[key.value] = key, value
        return merged | own

    def _check(self, node: yaml.Node, depth: int) -> None:
        text = node.value if isinstance(node, yaml.ScalarNode) else ""
        self._values, self._characters = self._values + 1, self._characters + len(text)
        if depth > _MAX_DEPTH:
            cause = "nested too deeply, or an alias refers to itself"
        elif self._values > _MAX_VALUES or self._characters > 8 * _MAX_BYTES:
            cause = "the file holds too many values, counting each use of an alias"
        elif node.tag not in _PLAIN_TAGS:
            cause = f"the tag {node.tag.replace(_YAML, '!!')!r:.60} is not supported; write the value itself"
        elif re.search(r"[\x00\ud800-\udfff]", text):
            cause = "holds an escape for NUL or for half of a character"
        else:
            return
        raise ConfigError(f"{self._origin(node)}: {cause}")

    def _origin(self, node: yaml.Node) -> str:
        return f"{self._path}:{node.start_mark.line + 1}"
