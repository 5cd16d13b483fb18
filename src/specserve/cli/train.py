"""`specserve train`. The work is in specserve.training."""

import json
import shlex
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from specserve.bench.output import unfailing_stderr
from specserve.core.errors import ConfigError, SpecserveError
from specserve.training.files import write_json
from specserve.training.run import JOINT_HEADS, QUALITY, Options, Prompting, Show, report_quality, train


@unfailing_stderr()
def run(options: Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        (_quality if options.method == "quality" else _train)(options)
    except torch.OutOfMemoryError:
        raise ConfigError(
            f"{options.device} ran out of memory; lower --batch-tokens or --max-model-len"
        ) from None
    except RuntimeError as error:
        if "CUDA error" not in str(error):
            raise
        raise SpecserveError(f"{str(error).splitlines()[0]}; the same command resumes a run") from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ConfigError(f"cannot write {error.filename or 'the results'}: {error.strerror}") from None
    return 0


def _field_values(options: Namespace, kind: type[Prompting]) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in fields(kind) if field.name in options}


def _train(flags: Namespace) -> None:
    options = Options(**_field_values(flags, Options))
    if not options.data and not options.steps and (options.data_minutes or 0) >= options.minutes:
        raise ConfigError("--data-minutes is a part of --minutes, so it must be less")
    with _progress() as show:
        report = train(options, show)
    results, training = report["held_out"], report["training"]
    rates = results["tokens_per_pass"]
    seen, written = training["answer_tokens"], report["data"]["answer_tokens"]
    covered = results["vocabulary_coverage"]
    by_position = "  ".join(f"{share:.2f}" for share in results["acceptance_by_position"])
    print(f"""
Trained on {seen:,} answer tokens, from {written:,} written. On {results["prompts"]} held-out prompts, greedy:

  acceptance by position  {by_position}
  tokens per pass         {rates["chain"]:.2f} with a chain of {options.depth}, \
{rates["tree_5"]:.2f} with 5 nodes, {rates["tree_60"]:.2f} with 60
  draft vocabulary        {report["draft_vocab_size"]:,} tokens, {covered:.1%} of the answers
""")
    if rates["tree_5"] < 1.2:
        print("That is too few to gain speed. Run this again with more --minutes or --steps to go on.\n")
    model, heads = options.model, options.out
    if options.joint:
        model, heads = str(options.out), options.out / JOINT_HEADS
        _print_quality(report["quality"], options.out / QUALITY)
    drafter = json.dumps({"method": options.method, "model": str(heads)})
    device = [] if options.device == "cpu" else ["--device", options.device]
    print(shlex.join(["specserve", "serve", model, *device, "--speculative-config", drafter]))


def _quality(flags: Namespace) -> None:
    if flags.json and (flags.json.is_dir() or not flags.json.parent.is_dir()):
        raise ConfigError(f"--json: {flags.json} should be a file in a folder that exists")
    with _progress() as show:
        quality = report_quality(Prompting(**_field_values(flags, Prompting)), flags.original, show)
    if flags.json:
        write_json(flags.json, quality)
    _print_quality(quality, flags.json)


def _print_quality(quality: dict[str, Any], path: Path | None) -> None:
    perplexity, changed = quality["perplexity"], len(quality["changed_answers"])
    where = f"; {path} has them" if path else "; --json FILE writes them out"
    print(f"""{quality["model"]} against {quality["original"]}, on the original's greedy answers:

  KL divergence    {quality["kl_divergence"]:.4f} nats a token
  top-1 agreement  {quality["top_1_agreement"]:.1%}
  perplexity       {perplexity["tuned"]:.3f}, and {perplexity["original"]:.3f} for the original
  answers changed  {changed} of {quality["prompts"]}{where * bool(changed)}
""")


@contextmanager
def _progress() -> Iterator[Show]:
    """A terminal gets a bar. A log gets a line for each stage, and then one every 15 seconds."""
    console = Console(stderr=True)
    remarks = TextColumn("{task.fields[remark]}", markup=False)
    columns = (TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), remarks)
    bar = Progress(*columns, console=console, transient=True)
    task = bar.add_task("Loading", total=1, remark="")
    printed = ("", 0.0)

    def show(stage: str, done: float, remark: str) -> None:
        nonlocal printed
        bar.update(task, description=stage, completed=done, remark=remark)
        if not console.is_terminal and (stage != printed[0] or time.monotonic() - printed[1] > 15):
            print(f"{stage}: {min(done, 1):.0%}, {remark}", file=sys.stderr, flush=True)
            printed = (stage, time.monotonic())

    with bar if console.is_terminal else nullcontext():
        yield show
