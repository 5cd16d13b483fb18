"""Reading the text and YAML files that users write."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from specserve.core.config import Config, Location, parse_config
from specserve.core.errors import ConfigError, one_line


def read_text(path: Path) -> str:
    """A UTF-8 file, with or without a byte-order mark, with any line ends."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}:{line}: not UTF-8 text; save the file as UTF-8") from None


def load_config(path: Path | None, overrides: Mapping[str, Any]) -> Config:
    """The file's settings, with `overrides` on top."""
    values, origins = read_settings(path) if path else ({}, {})
    kept = {location: origin for location, origin in origins.items() if location[0] not in overrides}
    return parse_config({**values, **overrides}, kept)


def read_settings(path: Path) -> tuple[dict[str, Any], dict[Location, str]]:
    """A YAML file's values, and where each was written.

    Scalars stay strings and the schema converts them, or YAML would read `method: off` as false.
    """
    origins: dict[Location, str] = {}

    def convert(node: yaml.Node, location: Location) -> Any:
        if len(location) > 8:
            raise ConfigError(f"{path}:{node.start_mark.line + 1}: nested too deeply")
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        is_list = isinstance(node, yaml.SequenceNode)
        converted: dict[str | int, Any] = {}
        for index, item in enumerate(node.value):
            first, value = (item, item) if is_list else item
            key = index if is_list else str(first.value)
            origin = origins[(*location, key)] = f"{path}:{first.start_mark.line + 1}"
            if key in converted:
                raise ConfigError(f"{origin}: {key} is set twice")
            if key == "speculative_config" and isinstance(value, yaml.MappingNode):
                converted[key] = convert(value, (key, 0))  # the schema reads it as a list of one
            else:
                converted[key] = convert(value, (*location, key))
        return list(converted.values()) if is_list else converted

    try:
        root = yaml.compose(read_text(path), Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ConfigError(f"{path}:{line}: not valid YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path}: not valid YAML: {one_line(error)}") from None
    if root is None:
        return {}, {}
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path}: should hold `key: value` lines, such as `model: NAME`")
    return dict(convert(root, ())), origins
