"""Runs a request's `num_return_sequences` answers, which share the prompt's cache."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import TypeVar

from specserve.core.errors import Unavailable
from specserve.frontend.generation import Generation

_T = TypeVar("_T")
_RETRY_SECONDS = 0.05


class Choices:
    def __init__(self, first: Generation, width: int) -> None:
        """At most `width` run at once, so that one request does not fill the runtime's queue."""
        self.first, self._width = first, width
        self._started, self._is_cancelled = [first], False
        self._lock = threading.Lock()

    def cancel(self) -> None:
        """Any thread may call this."""
        with self._lock:
            self._is_cancelled = True
        for generation in reversed(self._started):
            generation.cancel()

    def read(self, reader: Callable[[Generation], _T]) -> list[_T]:
        """Returns what `reader` makes of each choice, in order. After `cancel`, some may be missing."""
        first, count = self.first, self.first.inputs.num_return_sequences
        # The others wait for the first token, since the prompt is in the cache only then.
        if count == 1 or not (event := next(first.events, None)):
            return [reader(first)]
        first = replace(first, events=chain([event], first.events), prompt_log_probs=event.prompt_log_probs)

        def run(index: int) -> list[_T]:
            generation = self._start(first, index) if index else first
            return [reader(generation)] if generation else []

        with ThreadPoolExecutor(min(count, self._width)) as pool:
            try:
                futures = [pool.submit(run, index) for index in range(count)]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                self.cancel()
                raise
        return [result for future in futures for result in future.result()]

    def _start(self, first: Generation, index: int) -> Generation | None:
        """The request has been admitted, so a choice waits for its place, until the deadline cancels it."""
        while True:
            with self._lock, suppress(Unavailable):
                if self._is_cancelled:
                    return None
                self._started.append(generation := first.sibling(index))
                return generation
            time.sleep(_RETRY_SECONDS)
