"""`specserve serve`: check, download, start Triton, and say how to call it."""

import json
import shlex
import signal
import sys
import time
from argparse import Namespace
from contextlib import suppress
from functools import partial
from typing import NoReturn

from rich.console import Console

from specserve.cli import settings, vllm
from specserve.core.config import API_KEY_VARIABLE, Config
from specserve.core.keys import TRITON_PORTS
from specserve.core.options import Sampling
from specserve.core.runtime import Request
from specserve.models.gguf.find import is_gguf
from specserve.models.tuning import tuning_notice
from specserve.policy.gate import decide
from specserve.proxy.access import read_api_key
from specserve.triton.deployment import Deployment, prepare
from specserve.triton.install import find_install
from specserve.triton.server import Crash, Server, check_ports, launch

_MOST_CRASHES, _CRASH_SECONDS = 3, 600  # After more crashes in that time, the command ends.


class _Terminated(KeyboardInterrupt):
    """SIGTERM, after which open requests may finish. Ctrl-C does not wait for them."""


def _terminate(*_: object) -> NoReturn:
    raise _Terminated


def run(options: Namespace) -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores it.
            signal.signal(number, _terminate if number == signal.SIGTERM else signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        _serve(options)
    return 0


def _serve(options: Namespace) -> None:
    started = time.monotonic()
    stored_format = vllm.translate(options)
    config, source, idle_flags = settings.read(options)
    api_key = read_api_key(options.api_key)
    install = find_install(config.runtime)
    check_ports(config)
    if stored_format:
        vllm.check_format(stored_format, config.model, config.revision)
    deployment = prepare(config)
    config = deployment.config
    notices = [tuning_notice(deployment.target), _sampling_notice(config, deployment)]
    if idle := [*options.idle_flags, *idle_flags]:
        notices.append(f"These flags have no effect here: {', '.join(idle)}.")
    for notice in filter(None, notices):
        print(notice, file=sys.stderr, flush=True)

    def report(line: str, is_ours: bool) -> None:
        if is_ours or options.verbose:
            print(line, file=sys.stderr, flush=True)

    crashes: list[float] = []
    while True:
        try:
            with launch(install, config, deployment, source, report) as server:
                _start(server, config, deployment, api_key)
                try:
                    welcome = _welcome(config, deployment, bool(api_key), time.monotonic() - started)
                    _run_until_stopped(server, config, welcome)
                finally:
                    source = source and source.model_copy(update={"applied": server.last_good_settings()})
        except Crash as crash:
            started = time.monotonic()
            crashes = [*(at for at in crashes if at > started - _CRASH_SECONDS), started]
            if len(crashes) > _MOST_CRASHES:
                raise
            print(f"Starting again, because {crash}.", file=sys.stderr, flush=True)
            if any(map(is_gguf, [config.model, *(each.model or "" for each in config.drafters.values())])):
                deployment = prepare(config)  # A description holds only for as long as its file is untouched.


def _sampling_notice(config: Config, deployment: Deployment) -> str:
    """Nobody would guess that a checkpoint's own defaults are why nothing is drafted."""
    stated = deployment.target.sampling_defaults()
    greedy = Request(id="", prompt=[0], max_tokens=1)
    usual = greedy.model_copy(update={"sampling": Sampling.model_validate(stated)})
    gate = partial(decide, config, drafting=deployment.drafting)
    if config.default_temperature is not None or gate(usual).methods or not gate(greedy).methods:
        return ""
    listed = ", ".join(f"{name} {value:g}" for name, value in stated.items())
    return (
        f"The checkpoint's defaults ({listed}) rule out drafting for requests that do not replace them. "
        "Setting default_temperature: 0 replaces the temperature."
    )


def _start(server: Server, config: Config, deployment: Deployment, api_key: str) -> None:
    compiles = config.runtime == "native" and not config.uses_torch
    print(f"Loading {config.model}." + " A first start also compiles the kernels." * compiles, flush=True)
    with Console(stderr=True).status("Starting Triton"):
        server.open_ports(deployment, api_key)


def _run_until_stopped(server: Server, config: Config, welcome: str) -> NoReturn:
    try:
        print(welcome, flush=True)
        server.watch()
    except KeyboardInterrupt as stop:
        server.drain(config.shutdown_grace_seconds if isinstance(stop, _Terminated) else 0)
        raise


def _welcome(config: Config, deployment: Deployment, has_key: bool, seconds: float) -> str:
    host = config.reachable_host
    drafters = [f"{name} ({entry.model})" if entry.model else name for name, entry in config.drafters.items()]
    question = {"text_input": "Explain speculative decoding in two sentences.", "chat": True}
    body = {
        **(question if deployment.has_chat_template else {"text_input": "Once upon a time"}),
        "stream": True,
    }
    url = f"http://{host}:{config.http_port}"
    openai = f"http://{host}:{config.openai_port}/v1" if config.openai_port else "off; --port serves it"
    moved = {
        name: f" (not {port}, which serves OpenAI's API)" * (port == config.openai_port)
        for name, port in TRITON_PORTS.items()
    }
    revision = f" at {config.revision}" if config.revision else ""
    served_as = f", served as {config.served_model_name}" if config.served_model_name else ""
    header = f' -H "Authorization: Bearer ${API_KEY_VARIABLE}"' * has_key
    return f"""
specserve is ready, after {seconds:.0f} s. Ctrl-C stops it.

  model     {config.model}{revision} on {deployment.device}{served_as}
  drafters  {", ".join(drafters) or "none"}
  context   {deployment.context}
  OpenAI    {openai}
  HTTP      {url}{moved["http_port"]}
  gRPC      {host}:{config.grpc_port}{moved["grpc_port"]}
  metrics   http://{host}:{config.metrics_port}/metrics{moved["metrics_port"]}

curl -sN {url}/v2/models/spec_decode/generate_stream{header} -d {shlex.quote(json.dumps(body))}
"""
