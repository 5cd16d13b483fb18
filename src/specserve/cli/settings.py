"""A flag for each scalar key of the configuration, and the way from those flags to a `Config`."""

import json
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pydantic import ByteSize
from pydantic.fields import FieldInfo

from specserve.core.config import Config, override
from specserve.core.errors import ConfigError
from specserve.core.files import load_config, read_settings, read_text
from specserve.core.methods import AnyMethod
from specserve.core.reload import Source

# These are vLLM's other spellings, of which some are from its older releases.
_ALIASES = {
    "openai_port": ["--port"],
    "quantization": ["-q"],
    "shutdown_grace_seconds": ["--shutdown-timeout"],
    "tensor_parallel_size": ["-tp"],
}
_DRAFTER_ALIASES = {
    "method": ["--spec-method"],
    "model": ["--spec-model", "--speculative-model"],
    "num_speculative_tokens": ["--spec-tokens", "--num-speculative-tokens"],
    "prompt_lookup_max": ["--ngram-prompt-lookup-max"],
    "prompt_lookup_min": ["--ngram-prompt-lookup-min"],
}
_METAVARS = {int: "N", float: "NUMBER", str: "TEXT", ByteSize: "SIZE"}


class Settings(NamedTuple):
    config: Config
    source: Source | None  # A server follows this file.
    idle: list[str]  # These flags were given, and have no effect with this runtime or device.


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def add_settings(parser: ArgumentParser) -> None:
    """Values stay text, as a file's do, so that the schema alone converts and checks them."""
    parser.add_argument("--config", metavar="FILE", type=Path, help="YAML settings, which the flags override")
    drafter = 'a drafter, such as \'{"method": "ngram"}\'; may be repeated'
    listed: dict[str, Any] = {"metavar": "JSON", "action": "extend"}
    parser.add_argument("--speculative-config", "-sc", type=_json_list, help=drafter, **listed)
    for key in AnyMethod.model_fields:
        names = [f"{root}.{key.replace('_', '-')}" for root in ("--speculative-config", "-sc")]
        kind = _json_list if key.endswith("_choices") else str
        names += _DRAFTER_ALIASES.get(key, [])
        parser.add_argument(*names, dest=f"drafter.{key}", type=kind, help=SUPPRESS)
    origins = "web pages that may call the OpenAI API, such as '[\"https://example.com\"]' (default: none)"
    parser.add_argument("--allowed-origins", type=_origins, help=origins, **listed)
    special: dict[str, dict[str, Any]] = {
        "chat_template": {"type": _template, "metavar": "FILE_OR_TEXT"},
        # vLLM takes several names. A second one is refused as such, and never taken for the model.
        "served_model_name": {"nargs": "+", "metavar": "NAME"},
    }
    for key, field in Config.model_fields.items():
        if key not in ("version", "model") and (form := _form(field.annotation)):
            names = [flag_of(key), *_ALIASES.get(key, [])]
            parser.add_argument(*names, dest=key, help=_help(field), **form | special.get(key, {}))


def read(options: Namespace) -> Settings:
    from specserve.models.drafts.recognise import recognising  # Every command imports this module.

    given = {key: value for key, value in vars(options).items() if value is not None}
    flags = {key: given[key] for key in Config.model_fields if key in given}
    if keys := {key: given[name] for key in AnyMethod.model_fields if (name := f"drafter.{key}") in given}:
        entries = flags.get("speculative_config", [{}])
        if len(entries) != 1 or not isinstance(entries[0], dict):
            raise ConfigError(f"--speculative-config: {min(keys)} has its own flag, which needs one drafter")
        if not {"method", "model"} & (entry := entries[0] | keys).keys():
            raise ConfigError(f"{min(keys)}: a drafter's flags also need its --spec-method or --spec-model")
        flags["speculative_config"] = [entry]
    values = read_settings(options.config)[0] if options.config else {}
    idle = [key for key in _idle_keys(override(values, flags)) if flags.pop(key, None) is not None]
    config = recognising(lambda method_of: load_config(options.config, flags, method_of))
    methods = {entry.model: method for method, entry in config.drafters.items() if entry.model}
    source = (
        Source(path=options.config, values=values, flags=flags, methods=methods) if options.config else None
    )
    return Settings(config, source, list(map(flag_of, idle)))


def _idle_keys(values: dict[str, Any]) -> list[str]:
    """Most lines for vLLM have some of these. In a file they are refused, as a sign of a wrong runtime."""
    if values.get("runtime", "native") == "native":
        is_on_cpu = values.get("device", "cpu") == "cpu"
        return ["gpu_memory_utilization", *["enforce_eager"] * is_on_cpu]
    defaults = [
        key for key in ("enable_prefix_caching", "kv_cache_dtype") if values.get(key) in (True, "auto")
    ]
    return ["enforce_eager", *defaults]


def _form(annotation: Any) -> dict[str, Any] | None:
    """Returns argparse's arguments for a scalar type, and None for any other."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return {"metavar": f"{{{','.join(parts)}}}"}
    if origin is Annotated or type(None) in parts:
        return _form(parts[0])
    if annotation is bool:
        return {"action": BooleanOptionalAction}
    return {"metavar": _METAVARS[annotation]} if annotation in _METAVARS else None


def _help(field: FieldInfo) -> str:
    default = {True: "on", False: "off"}[field.default] if isinstance(field.default, bool) else field.default
    return " ".join(filter(None, [field.description, default and f"(default: {default})"]))


def _json_list(text: str) -> list[Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise ArgumentTypeError(f"not valid JSON: {error}") from None
    return value if isinstance(value, list) else [value]


def _origins(text: str) -> list[Any]:
    return _json_list(text) if text.lstrip().startswith(("[", '"')) else [text]


def _template(text: str) -> str:
    """A mistyped path must not become a template that says only that path."""
    try:
        return text if "{{" in text or "{%" in text else read_text(Path(text))
    except ConfigError as error:
        raise ArgumentTypeError(f"is neither Jinja nor a file of it: {error}") from None
