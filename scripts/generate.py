"""Writes the files that are derived from src/specserve/core/options.py: python scripts/generate.py

They are committed, since Triton, type checkers and the stand-alone client cannot derive them at import.
"""

from pathlib import Path

from specserve.core.options import ClientOptions, PythonOptions, Sampling, ValueType, value_types
from specserve.triton import repository
from specserve.triton.tensors import INPUTS

ROOT = Path(__file__).resolve().parents[1]
_HEADER = '"""scripts/generate.py writes this file from core/options.py. Do not edit it."""\n\n'
# The client writes these as JSON.
_AS_JSON = {
    "tools": "Sequence[Mapping[str, Any]]",
    "tool_choice": "Mapping[str, Any]",
    "chat_template_kwargs": "Mapping[str, Any]",
}


def files() -> dict[str, str]:
    """Returns each file's text, by its path in the checkout."""
    return {
        **{f"model_repo/{path}": text for path, text in repository.files().items()},
        "client/specserve_client/inputs.py": _client_options(),
        "src/specserve/frontend/params.py": _sampling_params(),
    }


def _client_options() -> str:
    text = f"{_HEADER}from collections.abc import Mapping, Sequence\n"
    text += "from typing import Annotated, Any, TypedDict\n\n\n"
    text += "class InputOptions(TypedDict, total=False):\n"
    for name, kind in value_types(ClientOptions).items():
        hint = "str | " * (kind.is_list and kind.item is str) + _hint(kind)  # One word needs no list.
        hint += f" | {_AS_JSON[name]}" if name in _AS_JSON else ""
        datatype = INPUTS[name].dtype.replace("STRING", "BYTES") + "[]" * kind.is_list
        text += f'    {name}: Annotated[{hint} | None, "{datatype}"]\n'
    return text


def _sampling_params() -> str:
    text = f"{_HEADER}from collections.abc import Sequence\nfrom dataclasses import dataclass\n\n\n"
    text += "@dataclass(frozen=True, kw_only=True)\nclass DeclaredParams:\n"
    for name, kind in value_types(PythonOptions).items():
        default = PythonOptions.model_fields[name].default
        # A sampling option must be able to stay unset, so that the checkpoint's default applies.
        if name in Sampling.model_fields or default in (None, "", ()):
            text += f"    {name}: {_hint(kind)} | None = None\n"
        else:
            text += f"    {name}: {_hint(kind)} = {default!r}\n".replace("'", '"')
    return text


def _hint(kind: ValueType) -> str:
    return f"Sequence[{kind.item.__name__}]" if kind.is_list else str(kind.item.__name__)


if __name__ == "__main__":
    repository.write(ROOT, files())
