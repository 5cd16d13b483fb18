"""The `relay` model is the one step of `ensemble`. It calls `spec_decode`, so both share one gate.

In Triton 2.51 a decoupled step makes its ensemble decoupled, which /infer and unary gRPC refuse. So the relay
is not decoupled, yet answers from a thread, which lets concurrent calls reach the engine together.
"""

import threading
from typing import Any

from specserve.core.arrays import Array
from specserve.core.errors import InvalidRequest, Unavailable
from specserve.triton.stub import Responder, call, finished_calls, loading, read_inputs
from specserve.triton.tensors import OUTPUTS, SPEC_DECODE
from specserve.triton.wire import OVERFLOW_REQUESTS


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading() as config:
            self._threads = threading.Semaphore(config.max_num_seqs + config.max_queue + OVERFLOW_REQUESTS)

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder = Responder(request)
            try:
                inputs = read_inputs(request)
                if "stream" in inputs and inputs["stream"].any():
                    raise InvalidRequest("stream", f"this model answers once; stream from {SPEC_DECODE}")
                if not self._threads.acquire(blocking=False):
                    raise Unavailable("the queue is full")
                threading.Thread(target=self._relay, args=(inputs, responder), daemon=True).start()
            except Exception as error:
                responder.fail(error)

    def finalize(self) -> None:
        finished_calls.clear()

    def _relay(self, inputs: dict[str, Array], responder: Responder) -> None:
        try:
            responder.send(call(SPEC_DECODE, inputs, list(OUTPUTS), ticket=responder.ticket), last=True)
        except Exception as error:
            responder.fail(error)
        finally:
            self._threads.release()
