"""What the two protocols have in common."""

from collections.abc import Iterator
from typing import Protocol

from specserve_client.messages import Tensors

MODEL = "spec_decode"


class Call(Protocol):
    """A request that has been sent."""

    def __iter__(self) -> Iterator[Tensors]: ...

    def cancel(self) -> None:
        """Drops the call, which wakes a reader on another thread. May be called again."""


class Transport(Protocol):
    def send(self, inputs: Tensors, timeout: float | None) -> Call: ...

    def close(self) -> None: ...
