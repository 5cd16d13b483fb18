"""One request's calls to the engines, one at a time, and stopping them."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from specserve.core.errors import SpecserveError
from specserve.trtllm import tensors
from specserve.trtllm.manifest import triton_model
from specserve.trtllm.scope import scope_inputs
from specserve.trtllm.tensors import Tensors

# Calls a model with inputs, the names of the outputs wanted, and a request id. Read it to its end.
Call = Callable[[str, Tensors, list[str], str], Iterator[Tensors]]

_OUTPUTS = ["output_ids", "sequence_length"]  # the backend insists on both


class Output(NamedTuple):
    """One response's new tokens."""

    tokens: list[int]
    log_probs: list[float]


class Calls:
    def __init__(self, call: Call, request_id: str, cache_salt: str = "") -> None:
        self.is_cancelled = False
        self.was_stopped = False  # of the latest call
        self._call = call
        self._request_id = request_id
        self._scope = scope_inputs(cache_salt)
        self._count = 0
        self._current: tuple[str, str] | None = None  # the model, and the call's id

    def run(self, engine: str, inputs: Tensors) -> Iterator[Output]:
        """Read it to its end. After `stop`, a few more pieces may come."""
        self._count += 1
        model, call_id = self._current = triton_model(engine), f"{self._request_id}-{self._count}"
        self.was_stopped = False
        wanted = [*_OUTPUTS, "output_log_probs"] if "return_log_probs" in inputs else _OUTPUTS
        try:
            for outputs in (
                () if self.is_cancelled else self._call(model, inputs | self._scope, wanted, call_id)
            ):
                if self.is_cancelled:
                    self.stop()  # `cancel` may have got to the engine before this call did
                elif count := int(outputs["sequence_length"].item()):
                    values = outputs["output_log_probs"].ravel()[-count:].tolist() if len(wanted) > 2 else []
                    yield Output(outputs["output_ids"].ravel()[:count].tolist(), values)
        except SpecserveError:
            if not (self.was_stopped or self.is_cancelled):  # a stopped call may end with an error
                raise
        finally:
            self._current = None

    def collect(self, engine: str, inputs: Tensors) -> list[int]:
        return [token for piece in self.run(engine, inputs) for token in piece.tokens]

    def stop(self) -> None:
        """Ends the call under way early. For the thread that reads it."""
        if not self.was_stopped:
            self.was_stopped = True
            self._send_stop()

    def cancel(self) -> None:
        """Ends it, and makes later calls empty. For any thread."""
        self.is_cancelled = True
        self._send_stop()

    def _send_stop(self) -> None:
        if current := self._current:
            with suppress(SpecserveError):  # then the call runs to its end, which is only slower
                list(self._call(current[0], tensors.stop(), _OUTPUTS, current[1]))
