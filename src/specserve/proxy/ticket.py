"""Tells `spec_decode` that a client has left, which Triton 2.51 does not for HTTP or through an ensemble."""

import asyncio
import uuid
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


class Ticket:
    """A ticket's name travels with a call. A file of that name makes the `Watchdog` cancel the call."""

    def __init__(self, folder: Path) -> None:
        self.name = uuid.uuid4().hex
        self._file = folder / self.name
        self._call: asyncio.Task[Any] | None = None
        self._is_cancelled = False

    async def run(self, call: Coroutine[Any, Any, Result]) -> Result:
        """`call` goes on to its end even if we are cancelled, as Triton 2.51 leaks a call that is dropped."""

        def end(task: asyncio.Task[Result]) -> None:
            if self._is_cancelled:
                self._file.unlink(missing_ok=True)
                _ = task.cancelled() or task.exception()  # Nobody else is left to read the error.

        task = asyncio.create_task(call)
        self._call = task
        task.add_done_callback(end)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            self.cancel()
            raise

    def cancel(self) -> None:
        if self._call and not self._call.done():
            self._is_cancelled = True
            self._file.touch()
