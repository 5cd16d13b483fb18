"""Times specserve, through Triton, against other ways to run the same model on this machine's CPU.

    .venv/bin/python scripts/peers PROMPTS [flags]

docs/peers.md says how to set the peers up. All contenders are loaded at once and take turns on each prompt.
"""

import argparse
import io
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import figures
import flags
from bandwidth import Bandwidth
from contenders import Arena

from specserve.bench import output
from specserve.bench.prompts import Prompt, read_prompts
from specserve.bench.report import PLAIN
from specserve.bench.run import Runner, interleave
from specserve.bench.timing import Timing
from specserve.core.errors import ConfigError, SpecserveError
from specserve_client import ClientError

FORMAT_VERSION = 1
PREFIX = (
    "The harbour office opens at nine and closes at five. Boats of over twenty metres need a pilot. " * 50
)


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
        python, target, draft = options.openvino
        found["OpenVINO"] = partial(arena.openvino, python, [target])
        found["OpenVINO f32"] = partial(arena.openvino, python, [target, "--precision=f32"])
        for count in options.openvino_draft or [4]:
            words = [target, f"--draft={draft}", f"--draft-tokens={count}"]
            found[f"OpenVINO + draft {count}"] = partial(arena.openvino, python, words)
    dtype = options.transformers or "bfloat16"
    found["transformers"] = partial(arena.transformers, dtype, None)
    found["transformers + draft"] = partial(arena.transformers, dtype, options.draft_model)
    return found


def one_user(arena: Arena, runners: Mapping[str, Runner], prompts: Sequence[Prompt], rounds: int) -> Any:
    bandwidth, limits = Bandwidth(), list[tuple[Timing, float]]()

    def plain(text: str) -> Timing:
        """Other tenants' use of the memory changes within a run, so it is measured around each request."""
        before, timing, after = bandwidth(), runners[PLAIN](text), bandwidth()
        limits.append((timing, (before + after) / 2))
        return timing

    runs = []
    for run in interleave(prompts, {**runners, PLAIN: plain} if PLAIN in runners else runners, rounds):
        runs.append(run)
        timing = run.timing
        print(
            f"{run.prompt.id:>6} {run.method}: {timing.first_token_seconds:.1f} s, then "
            f"{timing.decode_tokens} tokens in {timing.decode_seconds:.1f} s",
            file=sys.stderr,
        )
    return figures.of_runs(runs) | {"memory": figures.against_limit(limits, arena.network)}


def many_users(runners: Mapping[str, Runner], prompts: Sequence[Prompt], users: int, rounds: int) -> Any:
    """Output tokens a second, prompts included, in each round. A user who is done takes the next prompt."""
    speeds: dict[str, list[float]] = {name: [] for name in runners}
    for number in range(rounds):
        for name in reversed(speeds) if number % 2 else speeds:
            began = time.perf_counter()
            with ThreadPoolExecutor(users) as pool:
                timings = list(pool.map(runners[name], (prompt.text for prompt in prompts)))
            tokens = sum(timing.answer.num_output_tokens for timing in timings)
            speeds[name].append(tokens / (time.perf_counter() - began))
            print(f"{name}: {speeds[name][-1]:.2f} tokens/s", file=sys.stderr)
    return {"tokens_per_s": speeds}


def cached_prefix(arena: Arena) -> Any:
    """One long start with two endings."""
    run = arena.specserve("auto", {}, cache_salt=uuid.uuid4().hex, max_tokens=2)
    cold, warm = (run(PREFIX + question) for question in ("When does it open?", "Who needs a pilot?"))
    return {
        "prompt_tokens": warm.answer.num_input_tokens,
        "cached_tokens": warm.answer.num_cached_tokens,
        "cold_s": cold.first_token_seconds,
        "cached_s": warm.first_token_seconds,
    }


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
            arena.check_length(prompt)
        known = catalogue(arena, options)
        chosen = flags.choose(list(known), options)
        runners = {name: known[name]() for name in chosen}
        for runner in runners.values():
            runner("Say hello.")  # compiles, and touches the weights
        if options.users > 1:
            results = many_users(runners, prompts, options.users, options.repeat)
        else:
            results = {"prefix": cached_prefix(arena)} | one_user(arena, runners, prompts, options.repeat)
        try:
            if options.json:
                settings = {name: str(value) for name, value in vars(options).items()}
                heading = output.heading(FORMAT_VERSION, arena.info(), settings)
                output.write_json(options.json, heading | results)
        finally:  # a full disk leaves at least the figures on the screen
            (print if options.users > 1 else partial(figures.show, options.model))(results)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = flags.parser(__doc__)
    try:
        measure(parser.parse_args())
    except (SpecserveError, ClientError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
