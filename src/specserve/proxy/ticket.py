"""Tells `spec_decode` that a client has left, which Triton does not for HTTP or through an ensemble."""

import asyncio
import uuid
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")


class Ticket:
    """Its name travels with a call as a parameter. A file of that name cancels the call: see `Watchdog`."""

    def __init__(self, folder: Path) -> None:
        self.name = uuid.uuid4().hex
        self._file = folder / self.name
        self._call: asyncio.Task[Any] | None = None
        self._is_cancelled = False

    async def run(self, call: Coroutine[Any, Any, Result]) -> Result:
        """`call` goes on to its end even if we are cancelled, as Triton leaks a call that is dropped."""

        def end(task: asyncio.Task[Result]) -> None:
            if self._is_cancelled:
                self._file.unlink(missing_ok=True)
                _ = task.cancelled() or task.exception()  # Nobody else is left to read it.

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
