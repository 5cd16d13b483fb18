"""The timing of one streamed answer."""

import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from specserve.bench.prompts import Prompt
from specserve_client import Client, Options, Response, Stream
from specserve_client.load.traffic import NEUTRAL

GREEDY_CHAT: Options = {**NEUTRAL, "temperature": 0, "chat": True}


@dataclass(frozen=True)
class Timing:
    answer: Response
    first_token_seconds: float
    decode_seconds: float  # from the first response to the last
    decode_tokens: int  # tokens after the first response
    is_repeatable: bool = True  # Sampling without a seed is not.


Runner = Callable[[Prompt], Timing]


def from_steps(prompt_length: int, steps: Sequence[tuple[float, Sequence[int]]]) -> Timing:
    """Each step of another program's answer is the seconds since the request, and the new ids."""
    ids = tuple(token for _, tokens in steps for token in tokens)
    answer = Response(
        text="",
        token_ids=ids,
        log_probs=(),
        finish_reason="",
        draft_method="",
        gate_reason="",
        num_input_tokens=prompt_length,
        num_output_tokens=len(ids),
        num_target_passes=len(steps),
        total_draft_tokens=0,
        total_accepted_draft_tokens=0,
    )
    return Timing(answer, steps[0][0], steps[-1][0] - steps[0][0], len(ids) - len(steps[0][1]))


def timed(start: Callable[[], Stream], on_chunk: Callable[[Response], object] = bool) -> Timing:
    chunks, times = [], []
    began = time.perf_counter()
    with start() as stream:
        for chunk in stream:
            times.append(time.perf_counter())
            chunks.append(chunk)
            on_chunk(chunk)
    answer = Response.join(chunks)
    decode_tokens = len(answer.token_ids) - len(chunks[0].token_ids)
    return Timing(answer, times[0] - began, times[-1] - times[0], decode_tokens)


def asker(client: Client, usual: Options, forced: Options) -> Runner:
    """Replays prompts. Without a salt of its own, a request could draft from another method's answer."""

    def ask(prompt: Prompt) -> Timing:
        options = prompt.request({**GREEDY_CHAT, "cache_salt": uuid.uuid4().hex, **usual}, forced)
        timing = timed(lambda: client.stream(prompt.content, **options))
        is_repeatable = not options["temperature"] or options.get("seed") not in (None, -1)
        return replace(timing, is_repeatable=is_repeatable)

    return ask


def encoder(client: Client, chat: bool = True) -> Callable[[Prompt], list[int]]:
    """Another program gets the very ids that the server reads."""
    return lambda prompt: client.tokenize(prompt.content, **prompt.request({"chat": chat}, {})).ids
