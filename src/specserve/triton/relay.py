"""The `relay` model, the one step of `ensemble`. It calls `spec_decode`, so both share one gate.

A decoupled step would make the ensemble decoupled too, which /infer and unary gRPC refuse. So the relay is
not decoupled, yet answers from a thread, which lets concurrent calls reach the engine together.
"""

import threading
from typing import Any

from specserve.core.arrays import Array
from specserve.core.errors import InvalidRequest
from specserve.triton.stub import Responder, call, lingering, loading, read_inputs
from specserve.triton.tensors import OUTPUTS, SPEC_DECODE


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        with loading():
            pass  # only for its logging

    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            responder = Responder(request)
            try:
                inputs = read_inputs(request)
                if "stream" in inputs and inputs["stream"].any():
                    raise InvalidRequest(f"stream: this model gives one response; stream from {SPEC_DECODE}")
                threading.Thread(target=_relay, args=(inputs, responder), daemon=True).start()
            except Exception as error:
                responder.fail(error)

    def finalize(self) -> None:
        lingering.clear()


def _relay(inputs: dict[str, Array], responder: Responder) -> None:
    try:
        responder.send(call(SPEC_DECODE, inputs, list(OUTPUTS)), last=True)
    except Exception as error:
        responder.fail(error)
