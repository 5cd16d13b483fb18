"""The `spec_decode` BLS model: the frontend, with a thread for each request."""

import json
import os
import threading
import time
from importlib.metadata import version
from typing import Any
from urllib.parse import unquote

from specserve.core.config import Config
from specserve.core.errors import InvalidRequest
from specserve.core.runtime import Runtime
from specserve.frontend.frontend import Frontend
from specserve.frontend.generation import Chunk, join
from specserve.frontend.outbox import Outbox
from specserve.triton.engine_client import EngineClient
from specserve.triton.housekeeping import Housekeeper
from specserve.triton.metrics import Metrics
from specserve.triton.stub import Responder, lingering, loading, read_inputs
from specserve.triton.tensors import to_outputs, to_values
from specserve.triton.warden import Warden
from specserve.triton.wire import NAME_VARIABLE
from specserve.trtllm.manifest import read_manifest
from specserve.trtllm.runtime import TensorRtRuntime

_PRECISION_KEYS = {"dtype", "quantization", "activation_dtype", "kv_cache_dtype"}


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading() as config:
            runtime = _connect(config)
            self._frontend = Frontend(config, runtime)
            self._metrics = Metrics()
            housekeeper = Housekeeper(self._frontend, runtime, self._metrics)
        self._warden = Warden()
        self._outbox = Outbox()
        self._closing = threading.Event()
        self._threads = [
            threading.Thread(target=self._warden.run, args=(self._closing,), daemon=True),
            threading.Thread(target=housekeeper.run, args=(self._closing,), daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder = Responder(request)
            try:
                values = to_values(read_inputs(request))
                self._warden.enter(responder)
                threading.Thread(target=self._serve, args=(values, responder), daemon=True).start()
            except Exception as error:
                self._fail(responder, error)

    def finalize(self) -> None:
        self._metrics.close()
        self._closing.set()
        for thread in self._threads:
            thread.join()
        lingering.clear()

    def _serve(self, values: dict[str, Any], responder: Responder) -> None:
        arrived = time.monotonic()
        try:
            if values.pop("describe", False):
                return responder.send_outputs({"text_output": self._describe()}, last=True)
            config = self._frontend.config
            inputs = self._frontend.parse(values)
            seconds = inputs.timeout_seconds or config.timeout_seconds
            if seconds > config.timeout_seconds:
                raise InvalidRequest(
                    f"timeout_seconds: this server allows at most {config.timeout_seconds:g}"
                )
            generation = self._frontend.start(inputs)
            self._warden.follow(responder, generation, seconds)

            def send(chunk: Chunk) -> None:
                responder.send_outputs(to_outputs(chunk, inputs), last=bool(chunk.finish_reason))

            chunks = self._metrics.watch(generation, arrived)
            if inputs.stream:
                self._outbox.stream(chunks, send)
            elif answer := join(chunks):
                send(answer)
            responder.end_cancelled()  # does nothing after a last response
        except Exception as error:
            self._fail(responder, error)
        finally:
            self._warden.leave(responder)

    def _fail(self, responder: Responder, error: Exception) -> None:
        self._metrics.count_failure(error)
        responder.fail(error)

    def _describe(self) -> str:
        config = self._frontend.config
        description = {
            "specserve_version": version("specserve"),
            "model": unquote(os.environ.get(NAME_VARIABLE, "")) or config.model,
            "runtime": config.runtime,
            "device": config.device if config.runtime == "native" else "cuda",
            "max_model_len": self._frontend.limits.max_model_len,
            "methods": [
                method for method, entry in config.drafters.items() if entry.enabled and config.speculation
            ],
            "workloads": list(config.workloads),
            "precision": config.model_dump(include=_PRECISION_KEYS, exclude_defaults=True),
        }
        return json.dumps(description)


def _connect(config: Config) -> Runtime:
    if config.runtime == "native":
        return EngineClient()
    from specserve.triton.trtllm_calls import EngineCalls  # gRPC takes 30 MB

    return TensorRtRuntime(config, read_manifest(config), EngineCalls(config))
