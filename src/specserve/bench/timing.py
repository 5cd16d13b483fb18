"""The clock on one streamed answer."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from specserve_client import Response, Stream


@dataclass(frozen=True)
class Timing:
    answer: Response
    first_token_seconds: float
    decode_seconds: float  # from the first response to the last
    decode_tokens: int  # those after the first response


def timed(start: Callable[[], Stream], on_text: Callable[[str], object] = len) -> Timing:
    chunks, times = [], []
    began = time.perf_counter()
    with start() as stream:
        for chunk in stream:
            times.append(time.perf_counter())
            chunks.append(chunk)
            on_text(chunk.text)
    answer = Response.join(chunks)
    return Timing(
        answer, times[0] - began, times[-1] - times[0], len(answer.token_ids) - len(chunks[0].token_ids)
    )
