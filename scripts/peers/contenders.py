"""Starts each contender, and turns it into a function from a prompt to a timed greedy answer.

All get the same token ids and every core, and none may reuse an earlier request's cache.
"""

import json
import os
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Unpack

from specserve.bench.encode import local_encoder
from specserve.bench.prompts import Prompt
from specserve.bench.servers import free_ports, serving
from specserve.bench.timing import GREEDY_CHAT, Runner, Timing, asker, from_steps
from specserve.core.errors import SpecserveError
from specserve.core.host import usable_cores
from specserve.models.checkpoint import Checkpoint
from specserve.models.network import open_network
from specserve.models.tokenizer import Tokenizer
from specserve_client import Client, Options

UNKNOWN_ID = -1
CONTEXT = 1536  # tokens for each user of llama.cpp, which claims all its memory at the start

_open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open


class Arena:
    def __init__(self, stack: ExitStack, model: str, draft: str, max_tokens: int, users: int) -> None:
        """Closing `stack` ends every process."""
        checkpoint = Checkpoint.open(model)
        self.network = open_network(checkpoint)
        self.encode = local_encoder(Tokenizer(checkpoint))
        self._stack, self._model, self._draft = stack, model, draft
        self._max_tokens, self._users = max_tokens, users
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._clients: dict[str, Client] = {}  # by the server's settings

    def specserve(self, method: str, settings: Mapping[str, str], **changes: Unpack[Options]) -> Runner:
        forced: Options = {**GREEDY_CHAT, "speculation": method, "max_tokens": self._max_tokens}
        return asker(self.serve(settings), {}, forced | changes)

    def llama(self, binary: Path, flags: Sequence[str]) -> Runner:
        (port,) = free_ports(1)
        sizes = f"--port {port} -t {usable_cores()} -np {self._users} -c {CONTEXT * self._users} -cram 0"
        log = "--log-file", str(self._folder / f"{port}.log")  # ik_llama.cpp would write in our directory.
        process = self._start([str(binary), *sizes.split(), *log, *flags])
        while process.poll() is None:
            with suppress(OSError), _open(f"http://127.0.0.1:{port}/health", timeout=5):
                break
            time.sleep(0.5)
        else:
            raise self._failure(process)

        def run(asked: Prompt) -> Timing:
            prompt = self.encode(asked)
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

    def openvino(self, python: str, target: str, draft: str, length: int = 0, **settings: str) -> Runner:
        worker = str(Path(__file__).with_name("openvino_worker.py"))
        command = [python, worker, json.dumps([target, draft, length, settings])]
        process = self._start(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

        def run(asked: Prompt) -> Timing:
            assert process.stdin
            assert process.stdout
            prompt = self.encode(asked)
            print(json.dumps([prompt, self._max_tokens]), file=process.stdin, flush=True)
            if not (reply := process.stdout.readline()):
                raise self._failure(process)
            return from_steps(len(prompt), json.loads(reply))

        return run

    def transformers(self, dtype: str, draft: str | None) -> Runner:
        from specserve.bench.baseline import Baseline

        return Baseline(self._model, "cpu", dtype, self.encode, self._max_tokens, draft)

    def serve(self, settings: Mapping[str, str]) -> Client:
        if (key := repr(settings)) not in self._clients:
            drafters = [{"method": "ngram"}, *[{"model": self._draft}] * bool(self._draft)]
            flags = [f"--speculative-config={json.dumps(drafters)}"] * (self._draft != "auto")
            # Every prompt is new, so prefixes would only fill memory that the other contenders need.
            # If the target's context filled that cache, a default drafter would be left out.
            flags += ["--kv-cache-memory-bytes=1GiB", f"--max-model-len={CONTEXT}"] * (self._users == 1)
            served = serving([self._model, *flags, *(f"--{name}={each}" for name, each in settings.items())])
            self._clients[key] = self._stack.enter_context(Client(self._stack.enter_context(served).grpc))
        return self._clients[key]

    def _start(self, command: list[str], **pipes: Any) -> "subprocess.Popen[str]":
        log = self._stack.enter_context((self._folder / "log").open("ab"))
        environment = {**os.environ, "CI": "true"}  # turns OpenVINO's telemetry off
        pipes = {"stdout": log, "stderr": log} | pipes
        process = subprocess.Popen(command, text=True, env=environment, **pipes)
        self._stack.enter_context(process)
        self._stack.callback(process.terminate)
        return process

    def _failure(self, process: "subprocess.Popen[str]") -> SpecserveError:
        log = (self._folder / "log").read_text(encoding="utf-8", errors="replace")
        return SpecserveError(f"{process.args!r} failed. The log ends with:\n{log[-600:]}")
