"""One guide's process: it compiles the guide, then answers `core.grammar`'s queries with token masks."""

import json
import os
import signal
import socket
import time
from base64 import b64encode
from collections.abc import Callable
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from specserve.core.errors import InvalidRequest, one_line
from specserve.core.methods import MAX_DRAFT_TOKENS
from specserve.engine.guides.compiler import compile_answer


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
            matcher = matcher or compile_answer(tokenizer, *query["source"])
            reply = _mask(matcher, query["tokens"], query["branch"], tokenizer.eos_token)
        except MemoryError:
            os.abort()  # llguidance aborts too, and the zygote reports SIGABRT as a lack of memory.
        except BaseException as error:  # A panic in Rust is no Exception.
            field, text = error.args if isinstance(error, InvalidRequest) else ("", str(error))
            cause = ValueError(text.partition("<state>")[0])  # A dump of the parser follows.
            reply = {"error": f"{one_line(cause):.400}", "field": field}
        signal.setitimer(signal.ITIMER_PROF, 0)
        reply |= {"seconds": time.thread_time() - started, "size": size()}
        connection.sendall(json.dumps(reply).encode() + b"\n")


def _mask(matcher: LLMatcher, tokens: list[int], branch: list[int], eos_id: int) -> dict[str, Any]:
    if tokens:
        matcher.consume_tokens(tokens)
    # A copy walks the branch, since after a `rollback` llguidance 1.9 may give the old branch's mask.
    clone, bits, forced = matcher.deep_copy(), bytearray(), []
    if not branch or clone.try_consume_tokens(branch) == len(branch):
        bits += clone.compute_bitmask()
        bits[eos_id // 8] &= ~(1 << eos_id % 8)  # The request has its own stop ids.
        forced = clone.compute_ff_tokens()[:MAX_DRAFT_TOKENS]
    if clone.is_error():
        raise ValueError(clone.get_error())
    return {"mask": b64encode(bits).decode(), "is_accepting": clone.is_accepting(), "forced": forced}
