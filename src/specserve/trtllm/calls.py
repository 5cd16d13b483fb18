"""Makes one request's calls to the engines, one at a time, and stops them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from specserve.core.errors import SpecserveError
from specserve.trtllm import tensors
from specserve.trtllm.manifest import triton_model
from specserve.trtllm.scope import scope_inputs
from specserve.trtllm.tensors import Tensors

# The arguments are a model, its inputs, the names of the outputs and a request id. Read it to its end.
Call = Callable[[str, Tensors, list[str], str], Iterator[Tensors]]

_OUTPUTS = ["output_ids", "sequence_length"]  # The backend insists on both outputs.


class Output(NamedTuple):
    tokens: list[int]
    log_probs: list[float]


class Calls:
    def __init__(self, call: Call, request_id: str, cache_salt: str = "") -> None:
        self.is_cancelled = False
        self.was_stopped = False  # This is about the latest call only.
        self._call = call
        self._request_id = request_id
        self._scope = scope_inputs(cache_salt)
        self._count = 0
        self._current: tuple[str, str] | None = None  # It holds the model's name and the call's id.

    def run(self, engine: str, inputs: Tensors) -> Iterator[Output]:
        """Yields each response's new tokens, and must be read to its end. A few more may follow `stop`."""
        self._count += 1
        model, call_id = self._current = triton_model(engine), f"{self._request_id}-{self._count}"
        self.was_stopped = False
        wanted = [*_OUTPUTS, "output_log_probs"] if "return_log_probs" in inputs else _OUTPUTS
        try:
            if self.is_cancelled:
                return
            for outputs in self._call(model, inputs | self._scope, wanted, call_id):
                if self.is_cancelled:
                    self.stop()  # `cancel` may have reached the engine before this call did.
                elif count := int(outputs["sequence_length"].item()):
                    values = outputs["output_log_probs"].ravel()[-count:].tolist() if len(wanted) > 2 else []
                    yield Output(outputs["output_ids"].ravel()[:count].tolist(), values)
        except SpecserveError:
            if not (self.was_stopped or self.is_cancelled):  # A stopped call may end with an error.
                raise
        finally:
            self._current = None

    def collect(self, engine: str, inputs: Tensors) -> list[int]:
        return [token for piece in self.run(engine, inputs) for token in piece.tokens]

    def stop(self) -> None:
        """Ends the call under way early. Only the thread that reads the call may use this."""
        if not self.was_stopped:
            self.was_stopped = True
            self._send_stop()

    def cancel(self) -> None:
        """Ends the call under way, and makes later calls empty. Any thread may use this."""
        self.is_cancelled = True
        self._send_stop()

    def _send_stop(self) -> None:
        if current := self._current:
            with suppress(SpecserveError):  # The call then runs to its end, which is only slower.
                list(self._call(current[0], tensors.stop(), _OUTPUTS, current[1]))
