"""`specserve loadtest`: exits with 1 if speculation loses goodput, and with 3 if the test proves nothing."""

import re
import sys
from argparse import Namespace
from dataclasses import replace
from itertools import cycle
from pathlib import Path

from specserve.bench import output
from specserve.bench.prompts import read_prompts
from specserve.bench.report import PLAIN, Figures, new_table
from specserve.bench.run import busy_warning
from specserve.core.errors import ConfigError
from specserve.loadtest import report
from specserve.loadtest.run import Run, check_extra, run_locust, schedule
from specserve.loadtest.verdict import configuration_line, judge
from specserve_client import Client, InvalidRequest, Options
from specserve_client.load.figures import show_counts
from specserve_client.load.options import limit, listed, number, read_inputs, read_traffic, whole
from specserve_client.load.plan import Plan
from specserve_client.load.step import Load
from specserve_client.load.traffic import BATCH, BUILT_IN, NEUTRAL, Traffic

_EXIT_CODES = {"pass": 0, "fail": 1, "none": 3}
_SECONDS = 20.0


@output.unfailing_stderr()
def run(options: Namespace) -> int:
    check_extra()
    prompts = read_prompts(options.prompts or BUILT_IN)
    traffic = read_traffic(options, prompts, is_built_in=not options.prompts)
    loads, arms = _read_loads(options), _read_arms(options.arm or ["auto"])
    ttft = limit("--ttft", options.ttft)
    tpots = listed(limit, "--tpot", options.tpot)
    timeout = number("--timeout", options.timeout)
    if (tolerance := number("--tolerance", options.tolerance, may_be_zero=True)) >= 1:
        raise ConfigError(f"--tolerance: is a share below 1, such as 0.05, not {options.tolerance}")
    _check_outputs(options)

    with Client(options.url, timeout=timeout) as client:
        server = client.info(timeout=min(timeout, 10))
        _warm_up(client, arms, traffic)
    is_relative = any(each.is_relative for each in (ttft, *tpots))
    alone = replace(loads[0], users=1, rate=0.0) if is_relative else None
    slots = schedule(loads, arms, options.repeat, alone)
    runs, was_busy = list[Run](), busy_warning()
    for result in run_locust(options.url, Plan(traffic, [slot.load for slot in slots], timeout)):
        runs.append(Run(slot := slots[len(runs)], result))
        print(
            f"[{len(runs)}/{len(slots)}] {slot.load.label}, {slot.arm}: "
            f"{len(result.samples)} requests, {result.tokens_per_s:.1f} tokens/s",
            file=sys.stderr,
        )

    settings = {
        "url": options.url,
        "prompts": str(options.prompts or "built-in"),
        **{name: value for name, value in vars(traffic).items() if name != "prompts"},
        "arms": arms,
        "seconds": loads[0].seconds,
        "requests": [load.requests for load in loads] if options.requests else None,
        "repeat": options.repeat,
        "traffic_seed": options.traffic_seed,
        "timeout": timeout,
        "tolerance": tolerance,
    }
    summary = report.summarise(runs, loads, list(arms), ttft, tpots)
    verdict = judge(summary, list(arms)[1], tolerance, server.drafters)
    results = {
        **output.heading(report.FORMAT_VERSION, server, settings),
        **summary,
        "verdict": verdict,
        "warnings": list(filter(None, [was_busy or busy_warning()])),
        "runs": list(map(report.record, runs)),
    }
    written = ""
    try:
        _write(results, options)
        written = f"The report is {options.html}, and the figures are in {options.json}.\n"
    finally:  # A full disk leaves at least the table.
        _print(results, written)
    return _EXIT_CODES[verdict["outcome"]]


def _read_loads(options: Namespace) -> list[Load]:
    if options.requests and (options.rates is not None or options.seconds is not None):
        raise ConfigError("--requests goes with neither --rates nor --seconds")
    seconds = _SECONDS if options.seconds is None else number("--seconds", options.seconds)
    load = Load(seconds=seconds, seed=options.traffic_seed)
    if options.rates is not None:
        loads = [replace(load, rate=rate) for rate in listed(number, "--rates", options.rates)]
    else:
        loads = [replace(load, users=users) for users in listed(whole, "--users", options.users)]
    if options.requests:
        counts = listed(whole, "--requests", options.requests)
        if len(counts) not in (1, len(loads)):
            raise ConfigError(f"--requests: takes one count, or one for each of the {len(loads)} loads")
        loads = [replace(each, seconds=None, requests=count) for each, count in zip(loads, cycle(counts))]
    if len({each.label for each in loads}) < len(loads):
        raise ConfigError(f"{'--rates' if loads[0].rate else '--users'}: a load is listed twice")
    return sorted(loads, key=lambda each: each.users or each.rate)


def _read_arms(texts: list[str]) -> dict[str, Options]:
    arms: dict[str, Options] = {PLAIN: {"speculation": PLAIN}}
    for text in texts:
        name, _, inputs = text.partition(":")
        if not re.fullmatch(r"[^\W_][\w .+-]*", name):
            raise ConfigError(f"--arm: should be NAME or NAME:KEY=VALUE,..., with a plain name, not {text!r}")
        if name in arms:
            raise ConfigError(f"--arm: {name} is {'always run' if name == PLAIN else 'listed twice'}")
        arms[name] = read_inputs("--arm", inputs) or {"speculation": name}
    # A workload class also sets a priority, so off is sent in the class of the judged arm.
    if workload := list(arms.values())[1].get("workload"):
        arms[PLAIN]["workload"] = workload
    return arms


def _check_outputs(options: Namespace) -> None:
    paths = {f"--{name}": path for name in ("html", "json", "plot") if (path := getattr(options, name))}
    for flag, path in paths.items():
        output.check_writable(flag, path)
    used = [path.resolve() for path in (*paths.values(), options.prompts) if path]
    if len(set(used)) < len(used):
        raise ConfigError("--html, --json, --plot and --prompts must name different files")
    if options.json == Path("-"):
        raise ConfigError("--json: takes a file's name")
    if options.plot and options.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot: should end in .png, .svg or .pdf, not {options.plot.name!r}")


def _warm_up(client: Client, arms: dict[str, Options], traffic: Traffic) -> None:
    """The warm-up also finds a bad setting before the timed runs."""
    common: Options = {"chat": traffic.chat, "max_tokens": 4, "temperature": max(traffic.temperatures)}
    trials = {f"--arm {name}": inputs for name, inputs in arms.items()}
    if BATCH in traffic.mix:
        trials["--mix"] = {"workload": BATCH}
    for flag, inputs in trials.items():
        try:
            client.generate("Hello", **NEUTRAL | common | inputs)
        except InvalidRequest as error:
            is_plain = inputs == {"speculation": PLAIN}
            raise ConfigError(str(error) if is_plain else f"{flag}: {error}") from None


def _write(results: Figures, options: Namespace) -> None:
    output.write_json(options.json, results)

    from specserve.loadtest import page, plots

    with output.writing(options.html):  # A file name in the report may not be UTF-8.
        options.html.write_text(page.render(results), encoding="utf-8", errors="replace")
    if options.plot:
        with output.writing(options.plot):
            plots.goodput(results).savefig(options.plot, dpi=130)


def _print(results: Figures, written: str) -> None:
    headers, rows = report.overview(results)
    console = output.table_console(20 * len(headers))
    console.print(f"{results['server']['model']} on {results['server']['device']}")
    console.print(new_table(*headers, rows=rows))
    for load in results["loads"]:
        for arm, cell in load["arms"].items():
            if arm != PLAIN and cell["not_drafted"]:
                print(f"{load['label']}, {arm}: no drafts because of {show_counts(cell['not_drafted'])}")
            if cell["errors"]:
                print(f"{load['label']}, {arm}: failed with {show_counts(cell['errors'])}")
    print(written)
    print(*results["warnings"], *results["verdict"]["text"], sep="\n")
    if line := configuration_line(results["verdict"]):
        print(f"In each entry of speculative_config that allows more, set\n  {line}")
