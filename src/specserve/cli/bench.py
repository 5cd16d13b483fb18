"""`specserve bench`: one user against a running server. Exits with 1 if speculation changed any ids."""

import json
import os
import platform
import re
from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import track

from specserve.bench import report
from specserve.bench.prompts import BUILT_IN, read_prompts
from specserve.bench.report import PLAIN, TRANSFORMERS, Figures
from specserve.bench.run import Runner, interleave
from specserve.bench.timing import Timing, timed
from specserve.core.errors import ConfigError
from specserve_client import Client, Options

_TABLE_WIDTH = 120  # at least, or rich would fold the cells of a table with many methods


def run(options: Namespace) -> int:
    prompts = read_prompts(options.prompts or BUILT_IN, options.ids)
    to_stdout = options.json == Path("-")
    if (
        options.json
        and not to_stdout
        and (options.json.is_dir() or not os.access(options.json.parent, os.W_OK))
    ):
        raise ConfigError(f"--json: cannot write {options.json}")
    if options.transformers and options.temperature:
        raise ConfigError("--transformers is timed greedily, so it does not go with --temperature")
    request: Options = {
        "chat": not options.raw,
        "max_tokens": options.max_tokens,
        "temperature": options.temperature or 0.0,
        "seed": options.seed,
        "num_draft_tokens": options.num_draft_tokens,
    }

    with Client(options.url, timeout=options.timeout) as client:
        server = client.info()
        usual = [*server.methods, "auto"] if len(server.methods) > 1 else server.methods
        methods = dict.fromkeys([PLAIN, *(options.methods or usual)])
        runners: dict[str, Runner] = {
            method: partial(_ask, client, {**request, "speculation": method}) for method in methods
        }
        for method in methods:  # warms each up, and finds a bad setting before the long part
            _ask(
                client, {**request, "speculation": method, "max_tokens": min(4, options.max_tokens)}, "Hello"
            )
        settings = {
            "url": options.url,
            "prompts": str(options.prompts or "built-in"),
            "repeat": options.repeat,
            **request,
        }
        if options.transformers:
            from specserve.bench.baseline import Baseline

            baseline = Baseline(
                server.model, server.device, options.transformers, not options.raw, options.max_tokens
            )
            runners[TRANSFORMERS] = baseline
            settings |= {"transformers_dtype": baseline.dtype, "transformers_trials": baseline.trials}
        total, console = len(prompts) * len(runners) * options.repeat, Console(stderr=True)
        # Redrawn once a second only, since the bar may share its cores with the server.
        runs = list(
            track(
                interleave(prompts, runners, options.repeat),
                "Timing",
                total,
                console=console,
                refresh_per_second=1,
                update_period=1,
            )
        )

    results = {
        "format_version": report.FORMAT_VERSION,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "server": asdict(server),
        "client_machine": {"cpu": _cpu_name(), "cores": os.cpu_count()},
        "settings": settings,
        **report.summarise(runs, compare_ids=not options.temperature or options.seed is not None),
    }
    width = max(console.width, _TABLE_WIDTH)
    exact = _print(
        results, Console(stderr=to_stdout, width=width, highlight=False, markup=False, emoji=False)
    )
    if to_stdout:
        print(json.dumps(results, indent=1))
    elif options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    return 0 if exact else 1


def _ask(client: Client, request: Options, text: str) -> Timing:
    return timed(lambda: client.stream(text, **request))


def _print(results: Figures, console: Console) -> bool:
    """Returns whether no method of the server's changed any ids."""
    console.print(f"{results['server']['model']} on {results['server']['device']}")
    console.print(report.overall_table(results))
    console.print(report.task_table(results))
    for method, figures in results["overall"].items():
        if figures["gate_reasons"]:
            console.print(f"The gate withheld drafts from {method}: {', '.join(figures['gate_reasons'])}.")
    if (baseline := results["overall"].get(TRANSFORMERS)) and baseline["speedup"]:
        dtype = results["settings"]["transformers_dtype"]
        console.print(f"{PLAIN} decodes {1 / baseline['speedup']:.2f}x as fast as transformers in {dtype}.")
    if results["differences"] is None:
        console.print("Ids were not compared: sampling is repeatable only with --seed.")
        return True
    for difference in results["differences"]:
        console.print(
            "Prompt {prompt}: {method} differs from off at output token {position}.".format(**difference)
        )
    exact = all(difference["method"] == TRANSFORMERS for difference in results["differences"])
    console.print("Every method gave the same ids as off." if exact else "Speculation changed the ids.")
    return exact


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8")):
            return found[1]
    return platform.processor() or platform.machine()
