"""The command line. Each command's module is imported only when it runs, to keep `generate` quick."""

import gc
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from specserve.cli.flags import make_parser
from specserve.cli.ports import wrong_port
from specserve.core.errors import SpecserveError
from specserve_client import ClientError, ServerError, Unavailable


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Any text must print, as it does on stderr.
        sys.stdout.reconfigure(errors="backslashreplace")
    options = make_parser().parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    # These libraries' warnings (no token, a retry, a tokenizer's class) would bury our one-line errors.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        return int(_load(options.command).run(options))
    except (SpecserveError, ClientError) as error:
        cause = isinstance(error, ServerError | Unavailable) and "url" in options and wrong_port(options.url)
        print(f"specserve {options.command}: error: {cause or error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has gone, as in `specserve generate ... | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _load(command: str) -> ModuleType:
    """Modules are never garbage, yet searching them for it would slow a command's start and its exit."""
    if module := sys.modules.get(name := f"specserve.cli.{command}"):
        return module
    gc.disable()
    try:
        return import_module(name)
    finally:
        gc.freeze()
        gc.enable()
