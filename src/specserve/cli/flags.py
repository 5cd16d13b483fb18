"""The flags of every command. They live apart from the commands, so that parsing them loads no torch."""

import math
import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path

from specserve.cli.parser import Parser
from specserve_client.load.options import add_flag, add_traffic_options

_HOST = "the address to listen on (default: 127.0.0.1)"
_API_KEY = "that clients must send (default: $SPECSERVE_API_KEY, or none)"
_MODEL = "a hub name, a folder or a GGUF file"
_DEVICE = "cpu (default), cuda or cuda:N"


def make_parser() -> ArgumentParser:
    parser = Parser(prog="specserve", description="Exact speculative decoding on Triton Inference Server.")
    parser.add_argument("--version", action="version", version=version("specserve"))
    command = _subcommands(parser, "command")
    command("serve", "Start Triton with a model and its drafters.").add_late_flags = _serve
    _gateway(command("gateway", "Serve OpenAI's API in front of a running server."))
    command("build", "Compile TensorRT-LLM engines, and write their Triton models.").add_late_flags = _build
    _train(command("train", "Train Medusa or EAGLE heads for a model."))
    _generate(command("generate", "Stream a chat answer from a running server."))
    _bench(command("bench", "Time each method of a running server against plain decoding, with one user."))
    _loadtest(command("loadtest", "Compare goodput with speculation on and off, at several loads."))
    command("tune", "Find the drafters and gates that suit your traffic.").add_late_flags = _tune
    examples = command("examples", "Write out the example configurations, the locust file and the dashboard.")
    examples.add_argument("folder", metavar="DIR", type=Path, nargs="?", default=Path(), help="default: here")
    return parser


def _subcommands(parser: ArgumentParser, dest: str) -> Callable[[str, str], Parser]:
    add = parser.add_subparsers(dest=dest, required=True, parser_class=Parser).add_parser
    return lambda name, purpose: add(name, help=purpose, description=purpose, allow_abbrev=False)


def _serve(parser: ArgumentParser) -> None:
    from specserve.cli.vllm import add_vllm_flags

    _settings(parser)
    add_flag(parser, "--verbose", "show Triton's own log")
    add_flag(parser, "--api-key KEY", _API_KEY)
    add_vllm_flags(parser)
    parser.epilog = "Flags of `vllm serve` that cannot change an answer are accepted too."


def _settings(parser: ArgumentParser) -> None:
    from specserve.cli.settings import add_settings

    _model(parser, f"{_MODEL} (default: SmolLM2-1.7B-Instruct, with drafts)", required=False)
    add_settings(parser)


def _model(parser: ArgumentParser, purpose: str, required: bool) -> None:
    either = parser.add_mutually_exclusive_group(required=required)
    either.add_argument("model", metavar="MODEL", nargs="?", default=SUPPRESS, help=purpose)
    add_flag(either, "--model MODEL", "the same, as a flag")


def _gateway(parser: ArgumentParser) -> None:
    _url(parser)
    add_flag(parser, "--host HOST", _HOST, "127.0.0.1")
    add_flag(parser, "--port PORT", default=9000, type=_positive)
    origin = "whose web pages may call it, or * for all; may be repeated (default: none)"
    add_flag(parser, "--allowed-origin ORIGIN", origin, [], action="append")
    add_flag(parser, "--api-key KEY", _API_KEY)


def _build(parser: ArgumentParser) -> None:
    _settings(parser)
    add_flag(parser, "--dry-run", "only print the commands; works on any machine")
    add_flag(parser, "--repository DIR", "where a dry run writes the models")
    add_flag(parser, "--gpu-gib GIB", "each GPU's memory, for that (default: 80)", [80], type=int, nargs="+")


def _train(parser: ArgumentParser) -> None:
    method = _subcommands(parser, "method")
    _training(medusa := method("medusa", "Train Medusa heads."))
    add_flag(medusa, "--layers N", "blocks in each head", 1, type=_whole(1, 8))
    add_flag(medusa, "--joint", "Medusa-2: tune the model too, and write a new one to --out")
    _training(method("eagle", "Train an EAGLE-1/2 head."))
    _training(eagle3 := method("eagle3", "Train an EAGLE-3 head."))
    add_flag(eagle3, "--from-eagle HEADS", "start from this trained EAGLE head, not from noise")
    _prompting(
        quality := method("quality", "Compare a Medusa-2 model with the model that it was tuned from.")
    )
    add_flag(quality, "--original MODEL", "default: the one that --joint recorded")
    add_flag(quality, "--json FILE", "also write the report, with the answers that changed")


def _prompting(parser: ArgumentParser) -> None:
    add, either = partial(add_flag, parser), _exclusive(parser)
    _model(parser, _MODEL, required=True)
    add("--prompts FILE", "as for bench (default: the model writes its own)")
    either("--raw", "use prompts as they are, without a chat template")
    either("--chat-template FILE", "Jinja, in place of the model's")
    add("--max-tokens N", "in an answer", 256, type=_whole(2))
    add("--max-model-len N", "in a prompt and its answer (default: 2048)", type=_whole(32))
    add("--device DEVICE", _DEVICE, "cpu", type=_device)


def _training(parser: ArgumentParser) -> None:
    _prompting(parser)
    add, length, amount = partial(add_flag, parser), _exclusive(parser), _exclusive(parser)
    add("--out DIR", "a new folder, or that of a run to resume", required=True)
    length("--minutes MINUTES", "the time budget", "60", type=_amount)
    length("--steps N", "train this many steps instead", type=_whole(1))
    add("--data DIR", "keep the answers here, to share them among runs")
    amount("--data-minutes MINUTES", "for answering (default: a third of --minutes)", type=_amount)
    amount("--num-prompts N", "answer this many instead", type=_whole(1))
    add("--depth N", "tokens to learn ahead", 4, type=_whole(1, 10))
    add("--draft-vocab-size N", "tokens to draft from", 8192, type=_whole(16))
    add("--learning-rate RATE", default=0.01, type=_amount)
    add("--batch-tokens N", "in a step (default: 2048, or 16384 on a GPU)", type=_whole(2))
    add("--seed N", default=0, type=_whole(0, 2**32 - 1))


def _generate(parser: ArgumentParser) -> None:
    add = partial(add_flag, parser)
    parser.add_argument("prompt", help="the message, or - to read it from standard input")
    _request(parser, max_tokens=256)
    add("--top-k TOP_K", type=int)
    add("--top-p TOP_P", type=float)
    add("--stop TEXT", "a stop string; may be repeated", action="append", dest="stop_words")
    add("--speculation METHOD", "auto (default), off, or a loaded method")


def _bench(parser: ArgumentParser) -> None:
    add = partial(add_flag, parser)
    add("--prompts FILE", "requests or chat logs: JSON Lines, JSON, CSV, TSV or plain text")
    add("--ids A,B", "only the prompts with these ids", type=_words)
    add("--methods A,B", "default: each loaded method, and auto", type=_words)
    _request(parser, max_tokens=96)
    add("--draft-lengths N,N", "also time each method at these fixed lengths, beside its own")
    add("--temperatures T,T", "also time each method at these, to recommend max_temperature")
    add("--repeat N", "rounds over the prompts", 1, type=_positive)
    baseline = "also time plain transformers in this dtype, on this machine"
    parser.add_argument("--transformers", choices=["bfloat16", "float16", "float32", "best"], help=baseline)
    add("--json FILE", "also write the results as JSON; - is standard output")


def _loadtest(parser: ArgumentParser) -> None:
    add, either = partial(add_flag, parser), _exclusive(parser)
    _url(parser)
    add("--prompts FILE", "as for bench (default: built-in traffic)")
    either("--users N,N", "the loads", "1,2,4,8")
    either("--rates R,R", "or loads as arrivals a second")
    add("--seconds S", "each run scores the requests that start within this (default: 20)")
    add("--repeat N", "runs of each arm at each load", 3, type=_positive)
    add("--ttft TIME", "the target for the first token", "5s")
    tpot = "targets for each further token: 80ms, or a multiple of one user's plain decoding"
    add("--tpot TIME,TIME", tpot, "0.7x,1.1x,2x")
    add(
        "--arm NAME[:K=V,...]",
        "what to compare with off: auto (default), a method, or five:speculation=draft_model,"
        "num_draft_tokens=5; may be repeated, and the first is judged",
        action="append",
    )
    add("--tolerance SHARE", "the loss of goodput that passes", "0.05")
    add_traffic_options(parser)
    add("--html FILE", default="loadtest.html")
    add("--json FILE", default="loadtest.json")
    add("--plot FILE", "also write the goodput plot, as .png, .svg or .pdf")


def _tune(parser: ArgumentParser) -> None:
    add = partial(add_flag, parser)
    add("--prompts FILE", "your traffic, as for bench (default: bench's own prompts)")
    add("--minutes MINUTES", "the time budget", "10", type=_amount)
    add("--max-tokens N", "the longest answer", 96, type=_whole(2))
    add("--raw", "send the text as it is, without the chat template")
    add("--out FILE", "the new configuration (default: tuned.yaml, or the next free name)")
    add("--html FILE", "the page (default: tuned.html, likewise)")
    _settings(parser)


def _url(parser: ArgumentParser) -> None:
    purpose = "HOST:PORT for gRPC (default: %(default)s), or http://HOST:PORT"
    add_flag(parser, "--url URL", purpose, "127.0.0.1:8001")


def _request(parser: ArgumentParser, max_tokens: int) -> None:
    add = partial(add_flag, parser)
    _url(parser)
    add("--raw", "send the text as it is, without the chat template")
    add("--max-tokens N", default=max_tokens, type=int)
    add("--temperature TEMPERATURE", type=float)
    add("--seed SEED", type=int)
    add("--num-draft-tokens N", "fix the draft length", type=int)
    add("--timeout SECONDS", "give up on an answer after this long", type=float)


def _exclusive(parser: ArgumentParser) -> Callable[..., None]:
    return partial(add_flag, parser.add_mutually_exclusive_group())


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _whole(least: int, most: float = math.inf, limits: str = "") -> Callable[[str], int]:
    limits = limits or (f"of {least} or more" if most == math.inf else f"from {least} to {most}")

    def parse(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise ArgumentTypeError(f"should be a whole number {limits}, not {text!r}")
        return int(text)

    return parse


_positive = _whole(1, limits="above 0")


def _amount(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"should be a number above 0, not {text!r}")


def _device(text: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", text):
        raise ArgumentTypeError(f"should be cpu, cuda or cuda:N, not {text!r}")
    return text
