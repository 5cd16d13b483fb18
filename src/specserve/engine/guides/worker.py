"""One guide's process: it compiles the guide, then answers `core.grammar`'s queries with token masks."""

import json
import os
import signal
import socket
import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher, LLTokenizer, grammar_from

from specserve.core.errors import one_line
from specserve.engine.guides.schema import close_objects

# JSON goes on one line, as json.dumps writes it. Free whitespace lets a model stall for ever between tokens.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def serve(connection: socket.socket, tokenizer: LLTokenizer | str, size: Callable[[], int]) -> None:
    """Serves until the engine disconnects. A string for `tokenizer` says why there is none."""
    matcher, nice = None, 0
    for line in connection.makefile("rb"):
        query = json.loads(line)
        os.nice(max(0, query["nice"] - nice))
        nice = max(nice, query["nice"])
        # The signal has no handler, so it ends the process even inside native code.
        signal.setitimer(signal.ITIMER_PROF, query["seconds"])
        started = time.thread_time()
        try:
            if isinstance(tokenizer, str):
                raise ValueError(tokenizer)
            matcher = matcher or _compile(tokenizer, *query["guide"])
            reply = _mask(matcher, query["tokens"], query["branch"], tokenizer.eos_token)
        except MemoryError:
            os.abort()  # llguidance aborts too, and the zygote reports SIGABRT as a lack of memory.
        except BaseException as error:  # A panic in Rust is no Exception.
            cause = ValueError(str(error).partition("<state>")[0])  # A dump of the parser follows.
            reply = {"error": f"{one_line(cause):.300}"}
        signal.setitimer(signal.ITIMER_PROF, 0)
        reply |= {"seconds": time.thread_time() - started, "size": size()}
        connection.sendall(json.dumps(reply).encode() + b"\n")


def _compile(tokenizer: LLTokenizer, kind: str, text: str) -> LLMatcher:
    if kind not in ("json", "json_schema"):
        return LLMatcher(tokenizer, grammar_from("regex" if kind == "regex" else "gbnf", text), log_level=0)

    def from_schema(schema: str) -> LLMatcher:
        return LLMatcher(tokenizer, LLMatcher.grammar_from_json_schema(schema, defaults=_LAYOUT), log_level=0)

    text = text or '{"type": "object"}'
    # Where llguidance cannot follow the closed schema, the one that was sent decides.
    with suppress(ValueError, LookupError, RecursionError):
        closed = json.dumps(close_objects(json.loads(text)))
        # Closing could hide that the branches of a oneOf overlap, which llguidance rightly refuses.
        if '"oneOf"' not in closed or not from_schema(text).is_error():
            matcher = from_schema(closed)
            if not matcher.is_error():
                return matcher
    return from_schema(text)


def _mask(matcher: LLMatcher, tokens: list[int], branch: list[int], eos_id: int) -> dict[str, Any]:
    if tokens:
        matcher.consume_tokens(tokens)
    # A copy walks the branch, since after a `rollback` llguidance 1.9 may give the old branch's mask.
    clone, bits = matcher.deep_copy(), bytearray()
    if not branch or clone.try_consume_tokens(branch) == len(branch):
        bits += clone.compute_bitmask()
        bits[eos_id // 8] &= ~(1 << eos_id % 8)  # The request has its own stop ids.
    if clone.is_error():
        raise ValueError(clone.get_error())
    return {"mask": b64encode(bits).decode(), "is_accepting": clone.is_accepting()}
