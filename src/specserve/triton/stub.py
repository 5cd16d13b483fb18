"""Holds what the Python models share. It can be imported only inside Triton's Python backend."""

import json
import logging
import os
import re
import resource
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from specserve.core.arrays import Array
from specserve.core.config import Config
from specserve.core.errors import InvalidRequest, SpecserveError, Unavailable, did_you_mean, one_line
from specserve.core.files import load_config
from specserve.triton import wire
from specserve.triton.tensors import INPUTS, to_array

# Triton 2.51 begins its message so, perhaps after the backend's words, for a model that is being reloaded.
_NOT_LOADED = re.compile(
    r"^(Model \w+ - Error when running inference: )?"
    "(Failed for execute|Request for unknown model|Server is stopping)"
)

log = logging.getLogger(__name__)


class _FinishedCalls:
    """Keeps finished BLS iterators for a while.

    Triton 2.51 drops its own reference to one on a thread that does not hold the GIL. If that is the last,
    the iterator's numpy arrays are freed there, and the process crashes now and then. So ours must go last.
    """

    _SECONDS = 10

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: deque[tuple[float, Any]] = deque()

    def keep(self, iterator: Any) -> None:
        now = time.monotonic()
        with self._lock:
            self._kept.append((now, iterator))
            while self._kept[0][0] < now - self._SECONDS:
                self._kept.popleft()

    def clear(self) -> None:
        """A model's `finalize` calls this, since the iterators must not outlive the stub's shared memory."""
        with self._lock:
            self._kept.clear()


finished_calls = _FinishedCalls()


class _MarkedLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        mark = wire.FATAL_MARK if record.levelno == logging.CRITICAL else wire.LOG_MARK
        lines = "".join(f"{mark}{line}\n" for line in self.format(record).splitlines())
        os.write(sys.stderr.fileno(), lines.encode(errors="replace"))  # The stub's own streams are ASCII.


@contextmanager
def loading() -> Iterator[Config]:
    """Gives a model's `initialize` the configuration, and reports its failure in one line."""
    root = logging.getLogger("specserve")
    root.handlers, root.propagate = [_MarkedLines()], False
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # Each request has a pipe.
    try:
        path, folder = os.environ.get(wire.CONFIG_VARIABLE), wire.RunFolder.find()
        config, source = load_config(Path(path) if path else None, {}), folder and folder.read_source()
        yield source.in_force(config) if source else config
    except Exception as error:
        log.critical("%s", one_line(error) if isinstance(error, SpecserveError) else repr(error))
        raise


class Responder:
    """Sends one request's responses. Any thread may use it, and it ends exactly once."""

    def __init__(self, request: Any) -> None:
        self.arrived = time.monotonic()
        self.ticket = str(_parameters(request).get(wire.TICKET_PARAMETER, ""))
        self.has_ended = self.has_failed = False
        self._sender = request.get_response_sender()
        self._lock = threading.RLock()  # The last response frees what `is_cancelled` reads.
        self._tensors: dict[str, tuple[Any, Any]] = {}  # Each output keeps its last value and tensor.

    def send(self, arrays: Mapping[str, Array], last: bool = False) -> None:
        self._send(pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in arrays.items()]), last)

    def send_outputs(self, outputs: Mapping[str, Any], last: bool) -> None:
        """Most of a stream's outputs never change, and Triton copies a tensor to shared memory only once."""
        for name, value in outputs.items():
            if name not in self._tensors or self._tensors[name][0] != value:
                self._tensors[name] = value, pb_utils.Tensor(name, to_array(name, value))
        self._send(pb_utils.InferenceResponse([self._tensors[name][1] for name in outputs]), last)

    def fail(self, error: Exception) -> None:
        codes: dict[type[Exception], Any] = {
            InvalidRequest: pb_utils.TritonError.INVALID_ARG,
            Unavailable: pb_utils.TritonError.UNAVAILABLE,
        }
        if not isinstance(error, SpecserveError):
            log.error("a request failed", exc_info=error)
        self._fail(wire.encode_error(error), codes.get(type(error), pb_utils.TritonError.INTERNAL))

    def end_cancelled(self) -> None:
        self._fail("the request was cancelled", pb_utils.TritonError.CANCELLED)

    def is_cancelled(self) -> bool:
        with self._lock:
            return not self.has_ended and bool(self._sender.is_cancelled())

    def _fail(self, message: str, code: Any) -> None:
        with self._lock:
            if not self.has_ended:
                self.has_failed = True
                self._send(pb_utils.InferenceResponse(error=pb_utils.TritonError(message, code)), last=True)

    def _send(self, response: Any, last: bool) -> None:
        with self._lock:
            if not self.has_ended:
                self.has_ended = last
                flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if last else 0
                self._sender.send(response, flags=flags)


def read_inputs(request: Any) -> dict[str, Array]:
    """Copies the request's inputs, since they outlive `execute`."""
    # Triton 2.51 turns a key of a /generate body that names no input into a parameter, and says nothing.
    if unknown := sorted(_parameters(request).keys() - {wire.TICKET_PARAMETER}):
        raise InvalidRequest(unknown[0][:80], f"unknown input{did_you_mean(unknown[0], INPUTS)}")
    return {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}


def _parameters(request: Any) -> dict[str, Any]:
    text = request.parameters()
    return {} if text in ("", "{}") else dict(json.loads(text))


def call(
    model: str, inputs: Mapping[str, Array], outputs: list[str], request_id: str = "", ticket: str = ""
) -> dict[str, Array]:
    """Makes a BLS call to a decoupled model that answers it once.

    Never stream this way. A thread that wakes for a response waits for the GIL with its iterator locked. If
    the next response comes just then, while another thread's call returns, the three deadlock. Triton 2.51
    did so within 500 concurrent requests, and the code is the same in 2.71.
    """
    request = pb_utils.InferenceRequest(
        model_name=model,
        request_id=request_id,
        inputs=[pb_utils.Tensor(*item) for item in inputs.items()],
        requested_output_names=outputs,
        parameters={wire.TICKET_PARAMETER: ticket} if ticket else {},
        preferred_memory=pb_utils.PreferredMemory(pb_utils.TRITONSERVER_MEMORY_CPU, 0),
    )
    try:
        iterator = request.exec(decoupled=True)
    except pb_utils.TritonModelException as error:  # Triton 2.51 refuses calls from a model that it unloads.
        raise Unavailable(f"the model {model} cannot be called: {one_line(error)}") from None
    responses = list(iterator)  # An empty last response may follow the answer.
    finished_calls.keep(iterator)
    for response in responses:
        if response.has_error():
            message = response.error().message()
            if _NOT_LOADED.search(message):
                raise Unavailable(f"the model {model} is not loaded; try again")
            raise wire.decode_error(message)
    return {tensor.name(): tensor.as_numpy().copy() for each in responses for tensor in each.output_tensors()}
