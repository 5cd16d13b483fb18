"""Times specserve, through Triton, against other ways to run the same model on this machine's CPU.

    .venv/bin/python scripts/peers PROMPTS [flags]

docs/performance.md says how to set the peers up. All are loaded at once, and take turns on each prompt.
"""

import argparse
import io
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from operator import truediv
from typing import Any

import figures
import flags
from bandwidth import Bandwidth
from contenders import CONTEXT, Arena

from specserve.bench import output, report
from specserve.bench.prompts import Prompt, read_prompts
from specserve.bench.report import PLAIN
from specserve.bench.run import interleave, time_in_turns
from specserve.bench.timing import Runner
from specserve.core.errors import ConfigError, SpecserveError
from specserve_client import ClientError

FORMAT_VERSION = 1
PREFIX = "The harbour office opens at nine and closes at five. Boats over twenty metres need a pilot. " * 54


def catalogue(arena: Arena, options: argparse.Namespace) -> dict[str, Callable[[], Runner]]:
    """How to start each contender that the flags make possible."""
    found: dict[str, Callable[[], Runner]] = {}
    variants = {"": {}, " bf16": {"activation_dtype": "bfloat16"}}
    variants |= {f" {bits}": {"quantization": bits} for bits in ("int8", "int4")}
    for suffix, settings in variants.items():
        found |= {method + suffix: partial(arena.specserve, method, settings) for method in (PLAIN, "auto")}
    for name, server, words in flags.llama_contenders(options):
        found[name] = partial(arena.llama, server, words)
    if options.openvino:
        openvino = partial(arena.openvino, *options.openvino)
        found |= {"OpenVINO": openvino, "OpenVINO f32": partial(openvino, INFERENCE_PRECISION_HINT="f32")}
        found |= {f"OpenVINO + draft {n}": partial(openvino, n) for n in options.openvino_draft or [4]}
    dtype = options.transformers or "bfloat16"
    found["transformers"] = partial(arena.transformers, dtype, None)
    found["transformers + draft"] = partial(arena.transformers, dtype, options.draft_model)
    return found


def one_user(arena: Arena, runners: Mapping[str, Runner], prompts: Sequence[Prompt], rounds: int) -> Any:
    memory, runs = Bandwidth(arena.network), []
    watched = {PLAIN: partial(memory.around, runners[PLAIN])} if PLAIN in runners else {}
    for run in interleave(prompts, {**runners, **watched}, rounds):
        runs.append(run)
        print(*map("{0[0]} {0[1]}".format, report.record(run).items()), sep=", ", file=sys.stderr)
    return figures.of_runs(runs) | {"memory": memory.figures()}


def many_users(runners: Mapping[str, Runner], prompts: Sequence[Prompt], users: int, rounds: int) -> Any:
    """Output tokens a second, prompts included, in each round. A user who is done takes the next prompt."""
    tokens: dict[str, list[int]] = {name: [] for name in runners}

    def send_all(name: str) -> None:
        with ThreadPoolExecutor(users) as pool:
            tokens[name].append(sum(n.answer.num_output_tokens for n in pool.map(runners[name], prompts)))

    seconds = time_in_turns({name: partial(send_all, name) for name in runners}, rounds)
    return {"tokens_per_s": {name: list(map(truediv, tokens[name], seconds[name])) for name in runners}}


def cached_prefix(arena: Arena) -> Any:
    """One long start with two endings."""
    run = arena.specserve("auto", {}, cache_salt=uuid.uuid4().hex, max_tokens=2)
    cold, warm = (run(Prompt("", "", PREFIX + end)) for end in ("When does it open?", "Who needs a pilot?"))
    counts = {"prompt_tokens": warm.answer.num_input_tokens, "cached_tokens": warm.answer.num_cached_tokens}
    return counts | {"cold_s": cold.first_token_seconds, "cached_s": warm.first_token_seconds}


@output.unfailing_stderr()
def measure(options: argparse.Namespace) -> None:
    prompts = read_prompts(options.prompts, options.ids)
    if len(prompts) < options.users:
        raise ConfigError(f"--users: {options.users} users need as many prompts, not {len(prompts)}")
    if options.json:
        output.check_writable("--json", options.json)
    with ExitStack() as stack:
        arena = Arena(stack, options.model, options.draft_model, options.max_tokens, options.users)
        for prompt in prompts:
            if (length := len(arena.encode(prompt)) + options.max_tokens) > CONTEXT:
                raise ConfigError(f"prompt {prompt.id} and --max-tokens make {length}, of at most {CONTEXT}")
        known = catalogue(arena, options)
        chosen = flags.choose(list(known), options)
        runners = {name: known[name]() for name in chosen}
        for runner in runners.values():
            runner(Prompt("", "", "Say hello."))  # This compiles, and touches the weights.
        if options.users > 1:
            results = many_users(runners, prompts, options.users, options.repeat)
        else:
            results = {"prefix": cached_prefix(arena)} | one_user(arena, runners, prompts, options.repeat)
        try:
            if options.json:
                settings = {name: str(value) for name, value in vars(options).items()}
                heading = output.heading(FORMAT_VERSION, arena.serve({}).info(), settings)
                output.write_json(options.json, heading | results)
        finally:  # a full disk leaves at least the figures on the screen
            (print if options.users > 1 else partial(figures.show, options.model))(results)


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = flags.parser(__doc__)
    try:
        measure(parser.parse_args())
    except (SpecserveError, ClientError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
