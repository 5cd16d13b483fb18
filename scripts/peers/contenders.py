"""Starts each contender, and turns it into a function from a chat message to a timed greedy answer.

All get the same token ids and every core, and none may reuse an earlier request's cache.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from specserve.bench.prompts import Prompt
from specserve.bench.run import Runner
from specserve.bench.timing import Timing, from_steps, timed
from specserve.core.errors import ConfigError, SpecserveError
from specserve.core.host import usable_cores
from specserve.models.checkpoint import Checkpoint
from specserve.models.network import open_network
from specserve.models.tokenizer import Tokenizer
from specserve_client import Client, Options, ServerInfo
from specserve_client.load.traffic import NEUTRAL

UNKNOWN_ID = -1
CONTEXT = 1536  # tokens for each user of llama.cpp, which claims all its memory at the start

_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Arena:
    def __init__(self, stack: ExitStack, model: str, draft: str, max_tokens: int, users: int) -> None:
        """Closing `stack` ends every process."""
        checkpoint = Checkpoint.open(model)
        self.network = open_network(checkpoint)
        self._encode = Tokenizer(checkpoint, None).encode_chat
        self._stack, self._model, self._draft = stack, model, draft
        self._max_tokens, self._users = max_tokens, users
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._clients: dict[str, Client] = {}  # by the server's settings

    def info(self) -> ServerInfo:
        return self._serve({}).info()

    def check_length(self, prompt: Prompt) -> None:
        if (length := len(self._encode(prompt.text)) + self._max_tokens) > CONTEXT:
            raise ConfigError(
                f"prompt {prompt.id} and --max-tokens make {length} tokens, of at most {CONTEXT}"
            )

    def specserve(self, method: str, settings: Mapping[str, str], **changes: Unpack[Options]) -> Runner:
        client = self._serve(settings)

        def run(text: str) -> Timing:
            usual: Options = {**NEUTRAL, "temperature": 0, "chat": True, "max_tokens": self._max_tokens}
            own: Options = {"speculation": method, "cache_salt": uuid.uuid4().hex}
            return timed(partial(client.stream, text, **usual | own | changes))

        return run

    def llama(self, binary: Path, flags: Sequence[str]) -> Runner:
        (port,) = _free_ports(1)
        sizes = f"--port {port} -t {usable_cores()} -np {self._users} -c {CONTEXT * self._users} -cram 0"
        log = "--log-file", str(self._folder / f"{port}.log")  # ik_llama.cpp would write in our directory.
        process = self._start([str(binary), *sizes.split(), *log, *flags])
        self._wait(process, f"http://127.0.0.1:{port}/health")

        def run(text: str) -> Timing:
            prompt = self._encode(text)
            body = {"prompt": prompt, "n_predict": self._max_tokens, "temperature": 0, "top_k": 1}
            data = json.dumps(body | {"repeat_penalty": 1, "stream": True, "cache_prompt": False}).encode()
            began, steps, count = time.perf_counter(), [], 0
            with _open(f"http://127.0.0.1:{port}/completion", data) as response:
                for event in (json.loads(line[5:]) for line in response if line.startswith(b"data:")):
                    # A token that ends within a character has no event, so its id is unknown. The events of
                    # ik_llama.cpp have no ids, and only the last has a count.
                    if new := event.get("tokens_predicted", count + 1) - count:
                        ids = [UNKNOWN_ID] * new + event.get("tokens", [])
                        steps.append((time.perf_counter() - began, ids[-new:]))
                        count += new
                    if event.get("stop"):
                        return from_steps(len(prompt), steps)
            raise self._failure(process)

        return run

    def openvino(self, python: str, flags: Sequence[str]) -> Runner:
        worker = str(Path(__file__).with_name("openvino_worker.py"))
        process = self._start([python, worker, *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

        def run(text: str) -> Timing:
            assert process.stdin
            assert process.stdout
            prompt = self._encode(text)
            print(json.dumps([prompt, self._max_tokens]), file=process.stdin, flush=True)
            if not (reply := process.stdout.readline()):
                raise self._failure(process)
            return from_steps(len(prompt), json.loads(reply))

        return run

    def transformers(self, dtype: str, draft: str | None) -> Runner:
        from specserve.bench.baseline import Baseline

        return Baseline(self._model, "cpu", dtype, True, self._max_tokens, draft)

    def _serve(self, settings: Mapping[str, str]) -> Client:
        if (key := repr(settings)) not in self._clients:
            ports = dict(zip(("http_port", "grpc_port", "metrics_port"), _free_ports(3), strict=True))
            models = {
                "model": self._model,
                "speculative_config": [{"method": "ngram"}, *[{"model": self._draft}] * bool(self._draft)],
            }
            config = self._folder / f"{len(self._clients)}.yaml"
            # Every prompt is new, so prefixes would only fill memory that the other contenders need.
            cache = {"kv_cache_memory_bytes": "1GiB"} if self._users == 1 else {}
            config.write_text(json.dumps({**models, **ports, **cache, **settings}), encoding="utf-8")
            process = self._start([sys.executable, "-m", "specserve", "serve", f"--config={config}"])
            self._wait(process, f"http://127.0.0.1:{ports['http_port']}/v2/health/ready")
            self._clients[key] = self._stack.enter_context(Client(f"127.0.0.1:{ports['grpc_port']}"))
        return self._clients[key]

    def _start(self, command: list[str], **pipes: Any) -> "subprocess.Popen[str]":
        log = self._stack.enter_context((self._folder / "log").open("ab"))
        environment = {**os.environ, "CI": "true"}  # turns OpenVINO's telemetry off
        pipes = {"stdout": log, "stderr": log} | pipes
        process = subprocess.Popen(command, text=True, env=environment, **pipes)
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process

    def _wait(self, process: "subprocess.Popen[str]", url: str) -> None:
        while process.poll() is None:
            with suppress(OSError), _open(url, timeout=5):
                return
            time.sleep(0.5)
        raise self._failure(process)

    def _failure(self, process: "subprocess.Popen[str]") -> SpecserveError:
        log = (self._folder / "log").read_text(encoding="utf-8", errors="replace")
        return SpecserveError(f"{process.args!r} failed. The log ends with:\n{log[-600:]}")


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]
