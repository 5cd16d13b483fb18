"""The peer benchmark's flags, and which contenders they choose."""

import argparse
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from specserve.core.config import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL
from specserve.core.errors import ConfigError

_LLAMA_DRAFT = "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.4"
_NEEDS = [
    ("gguf", "llama_server"),
    ("llama_server", "gguf"),
    ("draft_gguf", "gguf"),
    ("llama_draft", "draft_gguf"),
    ("openvino_draft", "openvino"),
]


def parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    add = parser.add_argument
    add("prompts", type=Path)
    add("--ids", type=lambda text: text.split(","), metavar="A,B")
    add("--only", default="off|llama.*|OpenVINO.*", metavar="REGEX", help="who runs beside auto")
    add("--model", default=DEFAULT_MODEL)
    add("--draft-model", default=DEFAULT_DRAFT_MODEL)
    add("--llama-server", type=Path)
    add("--gguf", type=Path, nargs="+", default=[], help="targets; each is named after its file")
    add("--draft-gguf", type=Path)
    add("--llama-draft", type=shlex.split, action="append", metavar="FLAGS", help=f"default: {_LLAMA_DRAFT}")
    add("--openvino", nargs=3, metavar=("PYTHON", "TARGET", "DRAFT"), help="its Python, and two exports")
    add("--openvino-draft", type=positive, nargs="+", metavar="TOKENS", help="default: 4")
    add("--transformers", choices=("bfloat16", "float16", "float32"), help="its dtype (default: bfloat16)")
    add("--users", type=positive, default=1)
    add("--repeat", type=positive, default=1)
    add("--max-tokens", type=positive, default=96)
    add("--json", type=Path)
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def llama_drafts(options: argparse.Namespace) -> list[list[str]]:
    return (options.llama_draft or [_LLAMA_DRAFT.split()]) if options.draft_gguf else []


def choose(known: Sequence[str], options: argparse.Namespace) -> list[str]:
    for given, needed in _NEEDS:
        if getattr(options, given) and not getattr(options, needed):
            raise ConfigError(f"--{given} needs --{needed}".replace("_", "-"))
    if len({path.stem for path in options.gguf}) < len(options.gguf):
        raise ConfigError("--gguf: two files have the same name, and contenders are named after them")
    try:
        chosen = [name for name in known if name == "auto" or re.fullmatch(options.only, name)]
    except re.error as error:
        raise ConfigError(f"--only: {error}") from None
    for flag, peer in {"gguf": "llama.cpp", "openvino": "OpenVINO", "transformers": "transformers"}.items():
        if getattr(options, flag) and not any(name.startswith(peer) for name in chosen):
            raise ConfigError(f"--{flag} has no effect, since --only leaves out {peer}")
    if len(chosen) < 2:
        raise ConfigError(f"--only: matches none to compare with auto among {', '.join(known)}")
    if options.users > 1 and any(name.startswith(("OpenVINO", "transformers")) for name in chosen):
        raise ConfigError("--users: only specserve and llama.cpp serve several; choose them with --only")
    return chosen
