"""Sends all streams' chunks from one thread, and joins a stream's chunks if that thread falls behind.

A response costs about half a millisecond whatever it holds, and a GPU can make thousands of steps' worth a
second. Joining keeps up the throughput then. With few streams, each step always has its own response.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable

from specserve.frontend.generation import Chunk, merge

Send = Callable[[Chunk], None]

_MANY_STREAMS = 8

log = logging.getLogger(__name__)


class Outbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._pending: dict[
            Send, deque[Chunk | threading.Event]
        ] = {}  # in the order in which they are served
        threading.Thread(target=self._run, name="specserve-outbox", daemon=True).start()

    def stream(self, chunks: Iterable[Chunk], send: Send) -> None:
        """Returns, or passes on an error of `chunks`, once all of them have been sent."""
        try:
            for chunk in chunks:
                self._put(send, chunk)
        finally:
            self._put(send, sent := threading.Event())
            sent.wait()

    def _put(self, send: Send, item: Chunk | threading.Event) -> None:
        with self._changed:
            self._pending.setdefault(send, deque()).append(item)
            self._changed.notify()

    def _run(self) -> None:
        while True:
            send, item = self._take()
            try:
                item.set() if isinstance(item, threading.Event) else send(item)
            except Exception:
                log.exception("a response could not be sent")

    def _take(self) -> tuple[Send, Chunk | threading.Event]:
        with self._changed:
            self._changed.wait_for(self._pending.__len__)
            is_behind = len(self._pending) > _MANY_STREAMS
            send = next(iter(self._pending))
            items = self._pending.pop(send)
            item = items.popleft()
            while is_behind and items and isinstance(item, Chunk) and isinstance(items[0], Chunk):
                item = merge([item, items[0]])
                items.popleft()
            if items:
                self._pending[send] = items
            return send, item
