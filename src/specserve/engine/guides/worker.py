"""One guide's process: it compiles the guide, then answers `core.grammar`'s questions with masks."""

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

# One line, as json.dumps writes it. Free whitespace lets a model stall for ever between two tokens of JSON.
_LAYOUT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def serve(connection: socket.socket, tokenizer: LLTokenizer | str, size: Callable[[], int]) -> None:
    """Until the engine hangs up. In the tokenizer's place may be the reason why there is none."""
    matcher, nice = None, 0
    for line in connection.makefile("rb"):
        question = json.loads(line)
        os.nice(max(0, question["nice"] - nice))
        nice = max(nice, question["nice"])
        # The signal has no handler, so it ends the process even inside native code.
        signal.setitimer(signal.ITIMER_PROF, question["seconds"])
        started = time.thread_time()
        try:
            if isinstance(tokenizer, str):
                raise ValueError(tokenizer)
            matcher = matcher or _compile(tokenizer, *question["guide"])
            reply = _mask(matcher, question["tokens"], question["branch"], tokenizer.eos_token)
        except MemoryError:
            os.abort()  # as llguidance does
        except BaseException as error:  # a panic in Rust is no Exception
            cause = ValueError(str(error).partition("<state>")[0])  # a dump of the parser follows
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
    # On a copy: after a `rollback`, llguidance 1.9 may give the mask of the branch that was left.
    scout, bits = matcher.deep_copy(), bytearray()
    if not branch or scout.try_consume_tokens(branch) == len(branch):
        bits += scout.compute_bitmask()
        bits[eos_id // 8] &= ~(1 << eos_id % 8)  # the request has its own
    if scout.is_error():
        raise ValueError(scout.get_error())
    return {"mask": b64encode(bits).decode(), "is_accepting": scout.is_accepting()}
