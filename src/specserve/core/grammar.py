"""Finds the tokens that a JSON schema, a regex or a grammar allows next, for guided decoding.

llguidance can crash, stall or fill the memory on a user's guide, so a worker process runs it. This is the
engine's end of the conversation, in lines of JSON, with at most one question open. See `engine.guides`.
"""

import json
import socket
import time
from base64 import b64decode
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from specserve.core.errors import InvalidRequest, SpecserveError
from specserve.core.runtime import Request

# The limits are in CPU time, so a busy host changes no verdict. Most masks take under a millisecond.
_SLOW_SECONDS, _TOO_SLOW_SECONDS, _MAX_SLOW_MASKS = 0.02, 0.1, 3
MASK_SECONDS = 1.0  # A worker that takes longer for one mask is killed.
# A step waits so long for the masks that it starts from, and so long again for those of all its drafts.
PATIENCE_SECONDS = 0.03
_OVERDUE_SECONDS = 0.25
_NICE, _SLOW_NICE = 10, 19  # Workers leave the cores to the engine, however many are busy.

Branch = tuple[int, ...]


class Patience:
    """Holds what is left of a step's wait for the masks of draft nodes. All grammars share one."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.seconds = PATIENCE_SECONDS


class _Question(NamedTuple):
    position: int  # This many tokens were committed when it was asked.
    branch: Branch
    asked_at: float


class _Mask(NamedTuple):
    bits: bytes  # A branch outside the grammar has no bits.
    is_accepting: bool
    forced: list[int]  # The grammar allows nothing but these tokens next.


class Grammar:
    """Tracks one request's position in its guide, on the engine's thread. `branch` is as in `Sampler`."""

    def __init__(self, request: Request, patience: Patience) -> None:
        self.error: SpecserveError | None = None  # An error here ends the request.
        self._request, self._stop_ids, self._patience = request, list(request.stop_ids), patience
        self._output: list[int] = []
        self._slow = self._too_slow = 0
        self.connection: socket.socket | None = None
        self.detach()

    @property
    def is_slow(self) -> bool:
        """A slow guide is no longer asked about drafts."""
        return self._slow > _MAX_SLOW_MASKS

    @property
    def is_ready(self) -> bool:
        """A grammar is ready once it has the mask after the committed tokens."""
        return () in self._masks

    @property
    def is_overdue(self) -> bool:
        if not (self._question and self.is_compiled):
            return False
        seconds = PATIENCE_SECONDS if self.is_slow else _OVERDUE_SECONDS
        return time.monotonic() > self._question.asked_at + seconds

    def attach(self, connection: socket.socket, seconds: float, nice: int) -> None:
        """Has a new worker compile the guide and read the answer so far, in `seconds` of CPU time."""
        self.connection = connection
        source = self._request.guide, self._request.tools, self._request.frame
        self._ask((), source=source, seconds=seconds, nice=nice)

    def refuse(self, cause: str, field: str = "") -> None:
        own = "tools" if self._request.tools else "guided_decoding_guide"
        self.error = InvalidRequest(field or own, cause)

    def detach(self) -> None:
        """Closes the connection, upon which the worker is killed."""
        if self.connection:
            with suppress(OSError):
                self.connection.shutdown(socket.SHUT_RDWR)  # A fork of this process may hold a copy.
            self.connection.close()
        self.connection = None
        self.is_compiled = False
        self.size = 0  # The worker takes this many bytes of memory.
        self.death = ""  # The zygote says here why the worker has ended.
        self._question: _Question | None = None
        self._masks: dict[Branch, _Mask] = {}
        self._num_sent = 0  # The worker has this many tokens of `_output`.
        self._unsent = self._received = b""

    def refresh(self, may_wait: bool) -> None:
        """Takes what the worker has sent. A mask is waited for only while the question is new."""
        seconds = 0.0
        if may_wait and self._question and self.is_compiled and not self.is_slow:
            seconds = self._question.asked_at + PATIENCE_SECONDS - time.monotonic()
        self._listen(seconds)

    def commit(self, tokens: Sequence[int]) -> None:
        self._output += tokens
        self._masks = {}
        if not self._question:
            self._ask(())

    def fetch(self, branch: Sequence[int]) -> bool:
        """Returns whether `allowed` can answer, after waiting for at most what is left of the step's wait."""
        key, patience = tuple(branch), self._patience
        if key in self._masks or not set(key).isdisjoint(self._stop_ids):
            return True
        if not (self._question or self.death or self.is_slow) and patience.seconds > 0:
            started = time.monotonic()
            self._ask(key)
            self._listen(patience.seconds)
            patience.seconds -= time.monotonic() - started
        return key in self._masks

    def allowed(self, branch: Sequence[int]) -> NDArray[np.bool_] | None:
        """Returns a fetched [vocab] mask, or None where the branch has left the grammar or ended."""
        if not set(branch).isdisjoint(self._stop_ids):
            return None
        bits, is_accepting, _ = self._masks[tuple(branch)]
        if not bits:
            return None
        mask = np.unpackbits(np.frombuffer(bits, np.uint8), bitorder="little").view(np.bool_)
        mask[self._stop_ids] = is_accepting
        return mask

    def forced(self, branch: Branch) -> Sequence[int]:
        return self._masks[branch].forced if self.fetch(branch) and branch in self._masks else ()

    def _ask(self, branch: Branch, **first: Any) -> None:
        question = {
            "tokens": self._output[self._num_sent :],
            "branch": branch,
            "seconds": MASK_SECONDS,
            "nice": _SLOW_NICE if self.is_slow else _NICE,
        }
        self._question = _Question(len(self._output), branch, time.monotonic())
        self._num_sent, self._unsent = len(self._output), json.dumps(question | first).encode() + b"\n"
        self._flush()

    def _flush(self) -> None:
        """Only a long guide takes more than one call. If the worker has ended, `_listen` learns why."""
        assert self.connection
        self.connection.setblocking(False)
        with suppress(BlockingIOError, ConnectionError):
            self._unsent = self._unsent[self.connection.send(self._unsent) :]

    def _listen(self, seconds: float) -> None:
        """Reads until the open question is answered, or `seconds` have passed."""
        assert self.connection
        if self._unsent:
            self._flush()
        deadline = time.monotonic() + seconds
        while not self.death:
            line, is_whole, rest = self._received.partition(b"\n")
            if is_whole:
                self._received = rest
                return self._take(line)
            self.connection.settimeout(max(0.0, deadline - time.monotonic()))
            try:
                data = self.connection.recv(1 << 16)
            except (BlockingIOError, TimeoutError):
                return
            except ConnectionError:
                data = b""
            self._received += data or b"\n"

    def _take(self, line: bytes) -> None:
        try:
            reply = json.loads(line)
        except ValueError:  # The connection has closed, or the worker was killed while it wrote.
            reply = {"death": "lost"}
        question, self._question = self._question, None
        if question and question.branch and ("error" in reply or reply.get("death", "crowded") != "crowded"):
            # The target may never go where a draft has failed, so the request goes on without drafts.
            self._slow += _MAX_SLOW_MASKS + 1
            reply = {"death": "draft"}
        if "death" in reply:
            self.death = reply["death"]
        elif "error" in reply:
            self.refuse(reply["error"], reply["field"])
        else:
            assert question
            if self.is_compiled:
                self._judge(reply["seconds"], question.branch)
            self.is_compiled, self.size = True, reply["size"]
            if question.position == len(self._output):
                bits = b64decode(reply["mask"])
                self._masks[question.branch] = _Mask(bits, reply["is_accepting"], reply["forced"])
            else:
                self._ask(())

    def _judge(self, seconds: float, branch: Branch) -> None:
        self._slow += seconds > _SLOW_SECONDS
        self._too_slow += seconds > _TOO_SLOW_SECONDS and not branch
        if self._too_slow > _MAX_SLOW_MASKS:
            self.refuse(f"too complex: it takes over {_TOO_SLOW_SECONDS} s to find the allowed tokens")
