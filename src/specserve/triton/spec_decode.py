"""In the `spec_decode` BLS model, a request is admitted, then tokenised, and only then gets a thread."""

import json
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

from specserve.core.config import Config
from specserve.core.errors import InvalidRequest, SpecserveError
from specserve.core.runtime import Runtime
from specserve.frontend.choices import Choices
from specserve.frontend.frontend import Frontend
from specserve.frontend.generation import Chunk, Generation, join
from specserve.frontend.inputs import Inputs
from specserve.frontend.sender import ResponseSender
from specserve.triton.engine_client import EngineClient
from specserve.triton.metrics import Metrics
from specserve.triton.monitor import Monitor
from specserve.triton.stub import Responder, finished_calls, loading, read_inputs
from specserve.triton.tensors import to_outputs, to_values
from specserve.triton.watchdog import Watchdog
from specserve.triton.wire import FOLLOW_VARIABLE, NAME_VARIABLE, REVISION_VARIABLE
from specserve.trtllm.manifest import read_manifest
from specserve.trtllm.runtime import TensorRtRuntime

_PRECISION_KEYS = {"dtype", "quantization", "activation_dtype", "kv_cache_dtype"}
_SHORT_TEXT = 32_768  # This many characters take some milliseconds to tokenise.
_CALL_COST = 200  # Each word is a call to the tokenizer, which takes as long as this many characters.

log = logging.getLogger(__name__)


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading() as config:
            runtime = _connect(config)
            self._frontend = Frontend(config, runtime)
            self._metrics = Metrics()
            self._watchdog = Watchdog(config.max_num_seqs + config.max_queue)
            monitor = Monitor(self._frontend, runtime, self._watchdog, self._metrics)
        # Tokenising takes a hundred bytes for each character, so long texts go one by one, and apart.
        self._short_pool, self._long_pool = ThreadPoolExecutor(2), ThreadPoolExecutor(1)
        self._sender = ResponseSender()
        self._closing = threading.Event()
        each_second = self._metrics.close_if_replaced, monitor.follow_file, monitor.show_status
        self._threads = [
            self._repeat(self._watchdog.pause, self._watchdog.drain, self._watchdog.end_unwanted),
            self._repeat(lambda: float(os.environ.get(FOLLOW_VARIABLE, 1)), *each_second),
        ]

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder = Responder(request)
            try:
                self._admit(to_values(read_inputs(request)), responder)
            except Exception as error:
                self._fail(responder, error)

    def finalize(self) -> None:
        self._metrics.close()
        self._closing.set()
        for thread in self._threads:
            thread.join()
        finished_calls.clear()

    def _repeat(self, pause: Callable[[], float], *jobs: Callable[[], None]) -> threading.Thread:
        def run() -> None:
            while not self._closing.wait(pause()):
                for job in jobs:
                    try:
                        with suppress(SpecserveError):  # The engine is not loaded yet, or no longer.
                            job()
                    except Exception:
                        log.exception("the periodic job %s failed", job.__name__)

        (thread := threading.Thread(target=run, daemon=True)).start()
        return thread

    def _admit(self, values: dict[str, Any], responder: Responder) -> None:
        self._watchdog.check_open()
        if values.pop("describe", False):
            return responder.send_outputs({"text_output": self._describe()}, last=True)
        inputs, most_seconds = self._frontend.parse(values), self._frontend.config.timeout_seconds
        if (inputs.timeout_seconds or 0) > most_seconds:
            raise InvalidRequest("timeout_seconds", f"this server allows at most {most_seconds:g}")
        if inputs.num_return_sequences > 1 and not inputs.stream:
            raise InvalidRequest("num_return_sequences", "needs stream, as each response is of one answer")
        self._watchdog.enter(responder, inputs.timeout_seconds or most_seconds)
        texts = (inputs.text_input, inputs.prediction, *inputs.bad_words, *inputs.embedding_bias_words)
        size = sum(len(text) + _CALL_COST for text in texts) + len(inputs.tools) + len(inputs.input_ids)
        is_short = size <= _SHORT_TEXT
        (self._short_pool if is_short else self._long_pool).submit(self._start, inputs, responder)

    def _start(self, inputs: Inputs, responder: Responder) -> None:
        if responder.has_ended:
            self._metrics.count_end("cancelled")
            return self._watchdog.leave(responder)
        try:
            if inputs.tokenize:
                responder.send_outputs(
                    {"text_output": json.dumps(self._frontend.tokenize(inputs))}, last=True
                )
                return self._watchdog.leave(responder)
            choices = Choices(self._frontend.start(inputs), self._frontend.config.max_num_seqs)
            self._watchdog.attach(responder, choices)
            threading.Thread(target=self._answer, args=(choices, responder), daemon=True).start()
        except Exception as error:
            self._fail(responder, error)

    def _answer(self, choices: Choices, responder: Responder) -> None:
        inputs = choices.first.inputs
        unfinished = inputs.num_return_sequences

        def send(chunk: Chunk) -> None:
            nonlocal unfinished  # With several choices, only the sender's thread comes here.
            unfinished -= bool(chunk.finish_reason)
            responder.send_outputs(to_outputs(chunk, inputs), last=not unfinished)

        def read(generation: Generation) -> None:
            chunks = self._metrics.watch(generation, responder.arrived)
            if inputs.stream:
                self._sender.stream(chunks, send)
            elif answer := join(chunks):
                send(answer)

        try:
            choices.read(read)
            responder.end_cancelled()  # This does nothing after a last response.
            self._watchdog.leave(responder)
        except Exception as error:
            self._fail(responder, error)

    def _fail(self, responder: Responder, error: Exception) -> None:
        self._metrics.count_failure(error)
        responder.fail(error)
        self._watchdog.leave(responder)

    def _describe(self) -> str:
        config = self._frontend.config
        checkpoint = unquote(os.environ.get(NAME_VARIABLE, "")) or config.model
        enabled = {name: each for name, each in config.drafters.items() if config.policy.is_enabled(name, "")}
        description = {
            "specserve_version": version("specserve"),
            "model": config.served_model_name or checkpoint,
            "checkpoint": checkpoint,
            "revision": unquote(os.environ.get(REVISION_VARIABLE, "")) or config.revision,
            "runtime": config.runtime,
            "device": config.device if config.runtime == "native" else "cuda",
            "max_model_len": self._frontend.limits.max_model_len,
            "max_prompt_words": self._frontend.max_prompt_words,
            "methods": list(enabled),
            "drafters": {
                name: each.model_dump(exclude=each.refused_keys | {"method", "model", "revision"})
                for name, each in enabled.items()
            },
            "workloads": list(config.workloads),
            "max_in_flight": config.max_num_seqs + config.max_queue,
            "precision": config.model_dump(include=_PRECISION_KEYS, exclude_defaults=True),
        }
        return json.dumps(description)


def _connect(config: Config) -> Runtime:
    if config.runtime == "native":
        return EngineClient()
    from specserve.triton.trtllm_calls import EngineCalls  # The import is late, as gRPC takes 30 MB.

    return TensorRtRuntime(config, read_manifest(config), EngineCalls(config))
