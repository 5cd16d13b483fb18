"""Sends all streams' chunks from one thread, and joins a stream's chunks while many streams are open.

A response costs about half a millisecond whatever it holds, and a GPU can make thousands of steps' worth a
second. Joining keeps up the throughput then. With few streams, each step always has its own response.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from specserve.frontend.generation import Chunk, merge

Send = Callable[[Chunk], None]

_MANY_STREAMS = 8
_SECONDS_EACH = 0.002  # With many streams, each one adds this much to the pause between rounds of responses.

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Stream:
    send: Send
    chunks: list[Chunk] = field(default_factory=list)
    is_urgent: bool = True  # A stream's first and last chunks wait for no round.
    has_ended: bool = False
    sent: threading.Event = field(default_factory=threading.Event)


class ResponseSender:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._streams: list[_Stream] = []
        self._is_pacing = False
        threading.Thread(target=self._run, name="specserve-sender", daemon=True).start()

    def stream(self, chunks: Iterable[Chunk], send: Send) -> None:
        """Returns, or passes on an error of `chunks`, once all of them have been sent."""
        stream = _Stream(send)
        with self._changed:
            self._streams.append(stream)
        try:
            for chunk in chunks:
                with self._changed:
                    stream.chunks.append(chunk)
                    if stream.is_urgent or not self._is_pacing:
                        self._changed.notify()
        finally:
            with self._changed:
                stream.is_urgent = stream.has_ended = True
                self._changed.notify()
            stream.sent.wait()

    def _run(self) -> None:
        next_round = 0.0
        while True:
            with self._changed:
                pause = next_round - time.monotonic()
                self._is_pacing = pause > 0
                due = [
                    stream
                    for stream in self._streams
                    if (stream.chunks or stream.has_ended) and (stream.is_urgent or not self._is_pacing)
                ]
                if not due:
                    self._changed.wait(pause if self._is_pacing else None)
                    continue
                has_many = len(self._streams) > _MANY_STREAMS
                if has_many and not self._is_pacing:
                    next_round = time.monotonic() + _SECONDS_EACH * len(due)
            for stream in due:
                self._flush(stream, has_many)

    def _flush(self, stream: _Stream, as_one: bool) -> None:
        with self._changed:
            chunks, stream.chunks, stream.is_urgent, is_last = stream.chunks, [], False, stream.has_ended
            if is_last:
                self._streams.remove(stream)
        try:
            for chunk in [merge(chunks)] if as_one and len(chunks) > 1 else chunks:
                stream.send(chunk)
        except Exception:
            log.exception("a response could not be sent")
        if is_last:
            stream.sent.set()
