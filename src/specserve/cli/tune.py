"""`specserve tune`: writes the configuration that suits a file of prompts, and a page that says why."""

import shlex
import time
from argparse import Namespace
from dataclasses import replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

from specserve.bench import output, report
from specserve.bench.prompts import BUILT_IN, Prompt, read_prompts
from specserve.bench.report import PLAIN
from specserve.bench.run import busy_warning
from specserve.bench.servers import serving
from specserve.cli import settings
from specserve.core.config import Config
from specserve.core.errors import ConfigError
from specserve.loadtest.run import check_extra
from specserve.models.checkpoint import Checkpoint
from specserve.tune import verdict
from specserve.tune.settings import Drafters, Setting, to_yaml
from specserve.tune.trials import Clock, Trials, over
from specserve_client import Client, Options
from specserve_client.load.options import check_raw

_WRITING_SECONDS = 8  # Stopping the server and drawing the page take so much of the budget.


@output.unfailing_stderr()
def run(options: Namespace) -> int:
    began, budget = time.monotonic(), 60 * options.minutes
    check_extra()
    config, prompts = settings.read(options).config, read_prompts(options.prompts or BUILT_IN)
    check_raw(prompts, options.raw)
    out, html = _outputs(options)
    drafters, prompts = Drafters.of(config), _as_served(prompts, config)
    if not (candidates := drafters.candidates({each.options["temperature"] or 0 for each in prompts})):
        raise ConfigError("speculative_config: has no drafter to try; list some, and build their engines")
    with TemporaryDirectory() as folder:
        (file := Path(folder, "trial.yaml")).write_bytes(to_yaml(drafters.on_trial({})).encode())
        with serving([f"--config={file}"]) as served, Client(served.grpc) as client:
            # A download, or a first start's compiling, cannot leave less than half of the budget.
            clock = Clock(began, max(began + budget - _WRITING_SECONDS, time.monotonic() + budget / 2))
            usual: Options = {"chat": not options.raw, "max_tokens": options.max_tokens}
            server, trials = client.info(), Trials(served, client, file, drafters, clock, usual)
            was_busy, prompts = busy_warning(), trials.fitting(prompts)
            runs = trials.one_user(prompts, candidates)
            was_busy, chosen = was_busy or busy_warning(), verdict.choose(runs)
            setting = candidates.get(chosen, {})
            loads = trials.under_load(prompts, setting, runs[PLAIN]) if setting else []

    setting, every = verdict.gated(setting, loads), [run for own in runs.values() for run in own]
    text, differences = to_yaml(drafters.to_keep(setting)), report.differences(every)
    warnings = list(filter(None, [was_busy, report.noise_warning(report.by_method(every))]))
    form = "Warning: the ids of prompt {prompt} with {method} differ from off's at output token {position}."
    warnings += map(form.format_map, (differences or [])[:1])
    summary = _changes(drafters.present, setting) or ["The configuration is as it was."]
    if chosen != PLAIN:
        summary.insert(0, f"One user decodes at {over(runs, chosen, PLAIN)} of plain decoding's speed.")
    answer = {
        "headline": verdict.headline(runs, chosen, loads, setting != drafters.present),
        "command": shlex.join(["specserve", "serve", "--config", str(out)]),
    }
    try:
        with output.writing(out):
            out.write_bytes(text.encode())

        from specserve.tune import page  # It needs matplotlib, whose absence `check_extra` explains.

        values = output.heading(1, server, {}) | answer | {"prompts": options.prompts or "specserve bench"}
        values |= {"warnings": warnings, "summary": summary, "notes": trials.notes, "configuration": text}
        del values["settings"]
        with output.writing(html):  # A file's name in the page may not be UTF-8.
            html.write_text(page.render(runs, chosen, loads, **values), encoding="utf-8", errors="replace")
    finally:  # A full disk leaves at least the answer.
        print(f"{answer['headline']}.", *warnings, *summary, *trials.notes, sep="\n")
    print(f"\nThe figures are in {html}. To serve the result:\n  {answer['command']}")
    return 1 if differences else 0


def _outputs(options: Namespace) -> tuple[Path, Path]:
    """By default no file is replaced, since a server may be following an earlier result."""
    stems = (f"tuned-{number}" if number > 1 else "tuned" for number in count(1))
    stem = next(each for each in stems if not any(Path(each + end).exists() for end in (".yaml", ".html")))
    out, html = options.out or Path(f"{stem}.yaml"), options.html or Path(f"{stem}.html")
    used = [path.resolve() for path in (out, html, options.config, options.prompts) if path]
    if len(set(used)) < len(used):
        raise ConfigError("--out, --html, --config and --prompts must name different files")
    output.check_writable("--out", out)
    output.check_writable("--html", html)
    return out, html


def _as_served(prompts: list[Prompt], config: Config) -> list[Prompt]:
    """What a prompt leaves out is what this server would fill in, which may decide whether it drafts."""
    usual = {"temperature": 0, **Checkpoint.open(config.model, config.revision).sampling_defaults()}
    usual |= {} if config.default_temperature is None else {"temperature": config.default_temperature}
    return [replace(each, options=cast(Options, {**usual, **each.options})) for each in prompts]


def _changes(before: Setting, after: Setting) -> list[str]:
    lines = [f"{method} is switched off." for method in before if method not in after]
    for method, entry in after.items():
        if method not in before:
            lines.append(f"{method} is switched on" + f", with {entry.model}" * bool(entry.model) + ".")
        elif keys := [f"{key}: {value}" for key, value in entry if value != getattr(before[method], key)]:
            lines.append(f"{method} gets {' and '.join(keys)}.")
    return lines
