"""The command line. Each command's module is imported only when it runs, to keep `generate` quick."""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from specserve.cli.train_flags import add_train_flags
from specserve.core.errors import SpecserveError
from specserve_client import ClientError
from specserve_client.load.options import add_traffic_options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")  # one line, without the usage


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # no text may fail to print, as none does on stderr
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    # Their warnings (no token, a retry, a tokenizer's class) would bury the one line that matters.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        return int(import_module(f"specserve.cli.{options.command}").run(options))
    except (SpecserveError, ClientError) as error:
        print(f"specserve {options.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `specserve generate ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="specserve", description="Exact speculative decoding on Triton Inference Server.")
    parser.add_argument("--version", action="version", version=version("specserve"))
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, purpose: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)

    serve = command("serve", "Start Triton with a model and its drafters.")
    serve.add_argument("--config", type=Path, metavar="FILE", help="YAML settings, which the flags override")
    serve.add_argument(
        "--model", help="a hub name or a folder (default: SmolLM2-1.7B-Instruct, drafted by the 135M)"
    )
    serve.add_argument(
        "--speculative-config",
        type=_json,
        action="extend",
        metavar="JSON",
        help='a drafter, such as \'{"method": "ngram"}\'; may be repeated',
    )
    serve.add_argument("--device", help="cpu (default), cuda or cuda:N")
    serve.add_argument(
        "--max-model-len", type=int, metavar="N", help="the most tokens in a prompt and its answer"
    )
    serve.add_argument(
        "--max-num-seqs", type=int, metavar="N", help="requests that run at once (default: 32)"
    )
    serve.add_argument(
        "--max-queue", type=int, metavar="N", help="further requests that may wait (default: 256)"
    )
    serve.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    for service, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        serve.add_argument(f"--{service}-port", type=int, metavar="PORT", help=f"default: {port}")
    serve.add_argument("--openai-port", type=int, metavar="PORT", help="also serve OpenAI's API here")
    serve.add_argument("--verbose", action="store_true", help="show Triton's own log")

    gateway = command("gateway", "Serve OpenAI's API in front of a running server.")
    _add_url(gateway)
    gateway.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)"
    )
    gateway.add_argument("--port", type=_positive, default=9000, help="default: %(default)s")
    for each in (serve, gateway):
        each.add_argument(
            "--api-key", metavar="KEY", help="that clients must send (default: $SPECSERVE_API_KEY, or none)"
        )

    build = command("build", "Compile TensorRT-LLM engines, and write their Triton model repository.")
    build.add_argument(
        "--config", type=Path, metavar="FILE", required=True, help="the file that `serve` will read"
    )
    build.add_argument("--dry-run", action="store_true", help="only print the commands; works on any machine")
    build.add_argument("--repository", type=Path, metavar="DIR", help="where a dry run writes the models")
    build.add_argument("--gpu-gib", type=int, nargs="+", default=[80], help="each GPU's memory, for that")

    add_train_flags(command("train", "Train Medusa or EAGLE heads for a model."))

    generate = command("generate", "Stream a chat answer from a running server.")
    generate.add_argument("prompt", help="the message, or - to read it from standard input")
    _add_request_flags(generate, max_tokens=256)
    generate.add_argument("--top-k", type=int)
    generate.add_argument("--top-p", type=float)
    generate.add_argument("--stop", action="append", metavar="TEXT", help="a stop string; may be repeated")
    generate.add_argument("--speculation", metavar="METHOD", help="auto (default), off, or a loaded method")

    bench = command("bench", "Time each method of a running server against plain decoding, with one user.")
    bench.add_argument(
        "--prompts", type=Path, metavar="FILE", help="plain text, JSON Lines or Spec-Bench's format"
    )
    bench.add_argument("--ids", type=_words, metavar="A,B", help="only the prompts with these ids")
    bench.add_argument("--methods", type=_words, metavar="A,B", help="default: each loaded method, and auto")
    _add_request_flags(bench, max_tokens=96)
    bench.add_argument(
        "--draft-lengths", metavar="N,N", help="also time each method at these fixed lengths, beside its own"
    )
    bench.add_argument(
        "--temperatures", metavar="T,T", help="also time each method at these, to recommend max_temperature"
    )
    bench.add_argument(
        "--repeat", type=_positive, default=1, metavar="N", help="rounds over the prompts (default: 1)"
    )
    bench.add_argument(
        "--transformers",
        choices=["bfloat16", "float16", "float32", "best"],
        help="also time plain transformers in this dtype, on this machine",
    )
    bench.add_argument(
        "--json", type=Path, metavar="FILE", help="also write the results as JSON; - is standard output"
    )

    _add_loadtest_flags(command("loadtest", "Compare goodput with speculation on and off, at several loads."))
    return parser


def _add_loadtest_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    _add_url(parser)
    add("--prompts", type=Path, metavar="FILE", help="as for bench (default: built-in traffic)")
    loads = parser.add_mutually_exclusive_group()
    loads.add_argument("--users", default="1,2,4,8", metavar="N,N", help="the loads (default: %(default)s)")
    loads.add_argument("--rates", metavar="R,R", help="or loads as arrivals a second")
    add("--seconds", metavar="S", help="each run scores the requests that start within this (default: 20)")
    add("--repeat", type=_positive, default=3, metavar="N", help="runs of each arm at each load (default: 3)")
    add("--ttft", default="5s", metavar="TIME", help="the target for the first token (default: %(default)s)")
    add(
        "--tpot",
        default="0.7x,1.1x,2x",
        metavar="TIME,TIME",
        help="targets for each further token: 80ms, or a multiple of one user's plain decoding "
        "(default: %(default)s)",
    )
    add(
        "--arm",
        action="append",
        metavar="NAME[:K=V,...]",
        help="what to compare with off: auto (default), a method, or five:speculation=draft_model,"
        "num_draft_tokens=5; may be repeated, and the first is judged",
    )
    add(
        "--tolerance", default="0.05", metavar="SHARE", help="the loss of goodput that passes (default: 0.05)"
    )
    add_traffic_options(parser)
    add("--html", type=Path, default=Path("loadtest.html"), metavar="FILE", help="default: %(default)s")
    add("--json", type=Path, default=Path("loadtest.json"), metavar="FILE", help="default: %(default)s")
    add("--plot", type=Path, metavar="FILE", help="also write the goodput plot, as .png, .svg or .pdf")


def _add_url(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url",
        default="127.0.0.1:8001",
        help="HOST:PORT for gRPC (default: %(default)s), or http://HOST:PORT",
    )


def _add_request_flags(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    _add_url(parser)
    parser.add_argument(
        "--raw", action="store_true", help="send the text as it is, without the chat template"
    )
    parser.add_argument(
        "--max-tokens", type=int, default=max_tokens, metavar="N", help="default: %(default)s"
    )
    parser.add_argument("--temperature", type=float)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--num-draft-tokens", type=int, metavar="N", help="fix the draft length")
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="give up on an answer after this long"
    )


def _json(text: str) -> list[Any]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    return value if isinstance(value, list) else [value]


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"should be a whole number above 0, not {text!r}")
    return int(text)
