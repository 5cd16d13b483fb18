"""`specserve bench`: one user against a running server. Exits with 1 if speculation changed any ids."""

import json
from argparse import Namespace
from pathlib import Path

from rich.console import Console
from rich.progress import track

from specserve.bench import advice, report, sweep
from specserve.bench.output import check_writable, heading, table_console, unfailing_stderr, write_json
from specserve.bench.prompts import BUILT_IN, Prompt, read_prompts
from specserve.bench.report import PLAIN, TRANSFORMERS, Figures
from specserve.bench.run import busy_warning, interleave
from specserve.bench.timing import Runner, asker, encoder
from specserve.core.errors import ConfigError
from specserve_client import Client, Options
from specserve_client.load.options import check_raw, listed, number, whole


@unfailing_stderr()
def run(options: Namespace) -> int:
    prompts = read_prompts(options.prompts or BUILT_IN, options.ids)
    to_stdout = options.json == Path("-")
    if options.json and not to_stdout:
        check_writable("--json", options.json)
    if options.draft_lengths is not None and options.num_draft_tokens is not None:
        raise ConfigError("--draft-lengths does not go with --num-draft-tokens")
    lengths = sorted(set(listed(whole, "--draft-lengths", options.draft_lengths)))
    temperatures = sorted(set(listed(number, "--temperatures", options.temperatures, may_be_zero=True)))
    check_raw(prompts, options.raw)
    hottest = max(prompt.options.get("temperature") or 0 for prompt in prompts)
    temperature = 0.0 if options.temperature is None and not hottest else options.temperature
    hottest = hottest if temperature is None else temperature
    if options.transformers and temperature != 0:
        raise ConfigError("--transformers is timed greedily, so it goes only with --temperature 0")
    request: Options = {
        "chat": not options.raw,
        "max_tokens": options.max_tokens,
        "seed": options.seed,
        "num_draft_tokens": options.num_draft_tokens,
    }

    with Client(options.url, timeout=options.timeout) as client:
        server = client.info()
        usual = [*server.methods, "auto"] if len(server.methods) > 1 else server.methods
        methods = dict.fromkeys([PLAIN, *(options.methods or usual)])
        variants = sweep.variants(list(methods), temperature, lengths, temperatures)
        runners: dict[str, Runner] = {}
        for name, variant in variants.items():
            runners[name] = asker(client, request, variant.inputs)
            # A short request warms the method up, and finds a bad setting before the timed runs.
            runners[name](Prompt("", "", "Hello", {"max_tokens": 4}))
        settings = {
            "url": options.url,
            "prompts": str(options.prompts or "built-in"),
            "repeat": options.repeat,
            **request,
            "temperature": temperature,
            "draft_lengths": lengths,
            "temperatures": temperatures,
        }
        if options.transformers:
            from specserve.bench.baseline import Baseline

            model, dtype = server.checkpoint or server.model, options.transformers
            encode, most = encoder(client, not options.raw), options.max_tokens
            baseline = Baseline(model, server.device, dtype, encode, most, revision=server.revision)
            runners[TRANSFORMERS] = baseline
            settings |= {"transformers_dtype": baseline.dtype, "transformers_trials": baseline.trials}
        was_busy, pending = busy_warning(), interleave(prompts, runners, options.repeat)
        total, console = len(prompts) * len(runners) * options.repeat, Console(stderr=True)
        # The bar is redrawn only once a second, since it may share its cores with the server.
        runs = list(track(pending, "Timing", total, console=console, refresh_per_second=1, update_period=1))

    usual_runs = [each for each in runs if each.method in (*methods, TRANSFORMERS)]
    swept, summary = sweep.summarise(runs, variants), report.summarise(usual_runs)
    results = {
        **heading(report.FORMAT_VERSION, server, settings),
        **summary,
        "sweep": swept if lengths or temperatures else None,
        "recommendation": advice.recommend(
            swept, temperature, server.drafters, hottest, bool(options.num_draft_tokens)
        ),
        "warnings": list(
            filter(None, [was_busy or busy_warning(), report.noise_warning(summary["overall"])])
        ),
    }
    try:
        if to_stdout:
            print(json.dumps(results, indent=1), flush=True)
        elif options.json:
            write_json(options.json, results)
    finally:  # A full disk leaves at least the tables.
        exact = _print(results, table_console(120, stderr=to_stdout))
    return 0 if exact else 1


def _print(results: Figures, console: Console) -> bool:
    """Returns whether no method of the server's changed any ids."""
    server = results["server"]
    rounding = "".join(f", {key}: {value}" for key, value in server["precision"].items())
    console.print(f"{server['model']} on {server['device']}{rounding}")
    console.print(report.overall_table(results))
    console.print(report.task_table(results))
    if results["sweep"]:
        console.print(sweep.table(results["sweep"]))
    for method, figures in results["overall"].items():
        if figures["gate_reasons"]:
            console.print(f"The gate withheld drafts from {method}: {', '.join(figures['gate_reasons'])}.")
    if (baseline := results["overall"].get(TRANSFORMERS)) and baseline["speedup"]:
        dtype = results["settings"]["transformers_dtype"]
        console.print(
            f"{PLAIN} decodes {report.speedup(baseline).inverse} as fast as transformers in {dtype}."
        )
    console.print(*results["warnings"], results["recommendation"]["text"], sep="\n")
    # The sweep's rows include the usual ones, which are listed once.
    compared = [results["differences"], *(row["differences"] for row in results["sweep"] or [])]
    changed = [each for differences in compared for each in differences or []]
    form = "Prompt {prompt}: {method} differs from off at output token {position}."
    for line in dict.fromkeys(map(form.format_map, changed)):
        console.print(line)
    exact = all(each["method"] == TRANSFORMERS for each in changed)
    if any(differences is not None for differences in compared):
        console.print("Every method gave the same ids as off." if exact else "Speculation changed the ids.")
    if None in compared:
        console.print("Sampled ids were not compared: sampling is repeatable only with --seed.")
    return exact
