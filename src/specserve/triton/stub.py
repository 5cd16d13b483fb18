"""What the Python models share. Imports only inside Triton's Python backend."""

import json
import logging
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from specserve.core.arrays import Array
from specserve.core.config import Config
from specserve.core.errors import InvalidRequest, SpecserveError, Unavailable, did_you_mean, one_line
from specserve.core.files import load_config
from specserve.triton.tensors import INPUTS
from specserve.triton.wire import CONFIG_VARIABLE, FATAL_MARK, LOG_MARK, decode_error, encode_error

log = logging.getLogger(__name__)


class _MarkedLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        mark = FATAL_MARK if record.levelno == logging.CRITICAL else LOG_MARK
        lines = "".join(f"{mark}{line}\n" for line in self.format(record).splitlines())
        os.write(sys.stderr.fileno(), lines.encode(errors="replace"))  # the stub's own streams are ASCII


@contextmanager
def loading() -> Iterator[Config]:
    """Around a model's `initialize`: gives it the configuration, and reports a failure in one line."""
    root = logging.getLogger("specserve")
    root.handlers, root.propagate = [_MarkedLines()], False
    try:
        path = os.environ.get(CONFIG_VARIABLE)
        yield load_config(Path(path) if path else None, {})
    except Exception as error:
        log.critical("%s", one_line(error) if isinstance(error, SpecserveError) else repr(error))
        raise


class Responder:
    """One request's responses. Any thread may use it, and it ends exactly once."""

    def __init__(self, request: Any) -> None:
        self._sender = request.get_response_sender()
        self._lock = threading.Lock()  # the last response frees what `is_cancelled` reads
        self._ended = False

    def send(self, arrays: Mapping[str, Array], last: bool = False) -> None:
        self._send(pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in arrays.items()]), last)

    def fail(self, error: Exception) -> None:
        codes: dict[type[Exception], Any] = {
            InvalidRequest: pb_utils.TritonError.INVALID_ARG,
            Unavailable: pb_utils.TritonError.UNAVAILABLE,
        }
        if not isinstance(error, SpecserveError):
            log.error("a request failed", exc_info=error)
        self._fail(encode_error(error), codes.get(type(error), pb_utils.TritonError.INTERNAL))

    def end_cancelled(self) -> None:
        self._fail("the request was cancelled", pb_utils.TritonError.CANCELLED)

    def is_cancelled(self) -> bool:
        with self._lock:
            return not self._ended and bool(self._sender.is_cancelled())

    def _fail(self, message: str, code: Any) -> None:
        self._send(pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code)), last=True)

    def _send(self, response: Any, last: bool) -> None:
        with self._lock:
            if not self._ended:
                self._ended = last
                self._sender.send(
                    response, flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if last else 0
                )


def read_inputs(request: Any) -> dict[str, Array]:
    """Copies them, since they outlive `execute`."""
    # Triton turns a key of a /generate body that names no input into a parameter, and says nothing.
    if unknown := sorted(json.loads(request.parameters() or "{}")):
        raise InvalidRequest(f"{unknown[0][:80]}: unknown input{did_you_mean(unknown[0], INPUTS)}")
    return {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}


def call(model: str, inputs: Mapping[str, Array], outputs: list[str]) -> Iterator[dict[str, Array]]:
    """A BLS call to a decoupled model. Read it to its end, or Triton leaks it."""
    request = pb_utils.InferenceRequest(
        model_name=model,
        inputs=[pb_utils.Tensor(*item) for item in inputs.items()],
        requested_output_names=outputs,
        preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
    )
    failure = None
    for response in request.exec(decoupled=True):
        if response.has_error():
            failure = decode_error(response.error().message())
        elif tensors := response.output_tensors():
            yield {tensor.name(): tensor.as_numpy().copy() for tensor in tensors}
    if failure:
        raise failure
