"""The flags of `specserve train`, apart from the command so that parsing them does not load torch."""

import argparse
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_METHODS = {
    "medusa": "Train Medusa heads.",
    "eagle": "Train an EAGLE-1/2 head.",
    "eagle3": "Train an EAGLE-3 head.",
}


def add_train_flags(train: argparse.ArgumentParser) -> None:
    methods = train.add_subparsers(dest="method", required=True)

    def command(name: str, purpose: str) -> Callable[..., argparse.Action]:
        parser = methods.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        _add_prompt_flags(parser)
        if name in _METHODS:
            _add_training_flags(parser)
        return parser.add_argument

    medusa, _, eagle3 = (command(*method) for method in _METHODS.items())
    eagle3("--from-eagle", metavar="HEADS", help="start from this trained EAGLE head, not from noise")
    medusa("--layers", type=_whole(1, 8), default=1, metavar="N", help="blocks in each head (default: 1)")
    medusa("--joint", action="store_true", help="Medusa-2: tune the model too, and write a new one to --out")
    quality = command("quality", "Compare a Medusa-2 model with the model that it was tuned from.")
    quality("--original", metavar="MODEL", help="default: the one that --joint recorded")
    quality("--json", type=Path, metavar="FILE", help="also write the report, with the answers that changed")


def _add_prompt_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--model", required=True, help="a hub name or a folder")
    flag("--prompts", type=Path, metavar="FILE", help="as for bench (default: the model writes its own)")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--raw", action="store_true", help="use prompts as they are, without a chat template")
    form.add_argument("--chat-template", type=Path, metavar="FILE", help="Jinja, in place of the model's")
    flag("--max-tokens", type=_whole(2), default=256, metavar="N", help="in an answer (default: 256)")
    flag("--max-model-len", type=_whole(32), metavar="N", help="in a prompt and its answer (default: 2048)")
    flag("--device", type=_device, default="cpu", help="cpu (default), cuda or cuda:N")


def _add_training_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("--out", type=Path, required=True, metavar="DIR", help="a new folder, or that of a run to resume")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=_amount, default=60.0, help="the time budget (default: 60)")
    length.add_argument("--steps", type=_whole(1), metavar="N", help="train this many steps instead")
    flag("--data", type=Path, metavar="DIR", help="keep the answers here, to share them among runs")
    amount = parser.add_mutually_exclusive_group().add_argument
    amount(
        "--data-minutes",
        type=_amount,
        metavar="MINUTES",
        help="for answering (default: a third of --minutes)",
    )
    amount("--num-prompts", type=_whole(1), metavar="N", help="answer this many instead")
    flag("--depth", type=_whole(1, 10), default=4, metavar="N", help="tokens to learn ahead (default: 4)")
    flag(
        "--draft-vocab-size",
        type=_whole(16),
        default=8192,
        metavar="N",
        help="tokens to draft from (default: 8192)",
    )
    flag("--learning-rate", type=_amount, default=0.01, metavar="RATE", help="default: %(default)s")
    flag("--batch-tokens", type=_whole(2), metavar="N", help="in a step (default: 2048, or 16384 on a GPU)")
    flag("--seed", type=_whole(0, 2**32 - 1), default=0, metavar="N", help="default: 0")


def _whole(least: int, most: float = math.inf) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            limits = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"should be a whole number {limits}, not {text!r}")
        return int(text)

    return parse


def _amount(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"should be a number above 0, not {text!r}")


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", text):
        raise argparse.ArgumentTypeError(f"should be cpu, cuda or cuda:N, not {text!r}")
    return text
