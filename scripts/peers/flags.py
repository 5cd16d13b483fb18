"""The peer benchmark's flags, and which contenders they choose."""

import argparse
import re
import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path

from specserve.bench.prompts import prompts_parser
from specserve.core.config import DEFAULT_DRAFT_MODEL, DEFAULT_MODEL
from specserve.core.errors import ConfigError
from specserve_client.load.options import whole

FORKS = {"llama": "llama.cpp", "ik": "ik_llama.cpp"}
_LOADING = {"llama": "--load-mode none", "ik": "-rtr"}  # With these, a server may repack its weights.
_DRAFTING = {
    "llama": "--spec-type draft-simple --spec-draft-n-max 7 --spec-draft-p-min 0.4",
    "ik": "--spec-type draft:n_max=3,p_min=0.4",
}
_ONLY = """who runs beside auto: off, 'auto int8' (or int4, bf16), 'llama.cpp FILE', 'ik_llama.cpp FILE',
OpenVINO, 'OpenVINO f32' and transformers. A peer's name may go on with ' + draft'"""
_NEEDS = [
    ("gguf", "llama_server", "ik_server"),
    ("draft_gguf", "gguf"),
    ("openvino_draft", "openvino"),
    *((f"{key}_server", "gguf") for key in FORKS),
    *((f"{key}_draft", needed) for key in FORKS for needed in ("draft_gguf", f"{key}_server")),
]


def parser(description: str) -> argparse.ArgumentParser:
    add, positive = (parser := prompts_parser(description)).add_argument, partial(whole, "a count")
    add("--only", default="off|.*llama.*|OpenVINO.*", metavar="REGEX", help=_ONLY)
    add("--model", default=DEFAULT_MODEL)
    add("--draft-model", default=DEFAULT_DRAFT_MODEL, help="empty for lookup alone; auto for the defaults")
    add("--gguf", type=Path, nargs="+", default=[], help="targets; each is named after its file")
    add("--draft-gguf", type=Path)
    for key, fork in FORKS.items():
        usual = f"default: {_DRAFTING[key]}"
        add(f"--{key}-server", type=Path, help=f"{fork}'s llama-server")
        add(f"--{key}-draft", type=shlex.split, action="append", metavar="FLAGS", help=usual)
    add("--openvino", nargs=3, metavar=("PYTHON", "TARGET", "DRAFT"), help="its Python, and two exports")
    add("--openvino-draft", type=positive, nargs="+", metavar="TOKENS", help="default: 4")
    add("--transformers", choices=("bfloat16", "float16", "float32"), help="its dtype (default: bfloat16)")
    add("--users", type=positive, default=1)
    add("--repeat", type=positive, default=1)
    add("--max-tokens", type=positive, default=96)
    add("--json", type=Path)
    return parser


def llama_contenders(options: argparse.Namespace) -> Iterator[tuple[str, Path, list[str]]]:
    """Each one's name, server and flags."""
    for (key, fork), gguf in product(FORKS.items(), options.gguf):
        if server := getattr(options, f"{key}_server"):
            name, words = f"{fork} {gguf.stem}", ["-m", str(gguf), *_LOADING[key].split()]
            yield name, server, words
            drafts = getattr(options, f"{key}_draft") or [_DRAFTING[key].split()]
            for number, more in enumerate(drafts if options.draft_gguf else []):
                drafting = [*words, "--model-draft", str(options.draft_gguf), *more]
                yield f"{name} + draft {number or ''}".strip(), server, drafting


def choose(known: Sequence[str], options: argparse.Namespace) -> list[str]:
    for given, *needed in _NEEDS:
        if getattr(options, given) and not any(getattr(options, each) for each in needed):
            raise ConfigError(f"--{given} needs --{' or --'.join(needed)}".replace("_", "-"))
    if len({path.stem for path in options.gguf}) < len(options.gguf):
        raise ConfigError("--gguf: two files have the same name, and contenders are named after them")
    try:
        chosen = [name for name in known if name == "auto" or re.fullmatch(options.only, name)]
    except re.error as error:
        raise ConfigError(f"--only: {error}") from None
    peers = {f"{key}_server": fork for key, fork in FORKS.items()}
    for flag, peer in (peers | {"openvino": "OpenVINO", "transformers": "transformers"}).items():
        if getattr(options, flag) and not any(name.startswith(peer) for name in chosen):
            raise ConfigError(f"--{flag.replace('_', '-')} has no effect, since --only leaves out {peer}")
    if len(chosen) < 2:
        raise ConfigError(f"--only: matches none to compare with auto among {', '.join(known)}")
    if options.users > 1 and any(name.startswith(("OpenVINO", "transformers")) for name in chosen):
        raise ConfigError("--users: only specserve and llama.cpp serve several; choose them with --only")
    return chosen
