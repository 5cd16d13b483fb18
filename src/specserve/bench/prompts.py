"""The benchmark's prompts: its own few, or a user's file."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from specserve.core.errors import ConfigError
from specserve_client.load import BadSetting
from specserve_client.load.prompts import Prompt, load_prompts

__all__ = ["BUILT_IN", "Prompt", "prompts_parser", "read_prompts"]

BUILT_IN = Path(__file__).with_name("prompts.jsonl")


def prompts_parser(description: str | None) -> ArgumentParser:
    """A benchmark script's flags start with these two."""
    parser = ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--ids", type=lambda text: text.split(","), metavar="A,B")
    return parser


def read_prompts(path: Path, ids: Sequence[str] | None = None) -> list[Prompt]:
    try:
        prompts = load_prompts(path)
    except BadSetting as error:
        raise ConfigError(str(error)) from None
    if ids is None:
        return prompts
    if not ids or (missing := set(ids) - {prompt.id for prompt in prompts}):
        raise ConfigError(f"{path}: no prompt has the id {min(missing)}" if ids else "--ids names no prompt")
    return [prompt for prompt in prompts if prompt.id in ids]
