"""Turns one request's step events into text, which is cut at a stop string."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from specserve.core.errors import SpecserveError
from specserve.core.runtime import DraftCounts, FinishReason, Request, StepEvent
from specserve.frontend.inputs import Inputs
from specserve.frontend.text import Detokenizer, StopFilter
from specserve.models.tokenizer import Tokenizer
from specserve.policy.gate import Decision


@dataclass(frozen=True)
class Chunk:
    """The text, ids and log-probabilities are new; the counts are totals so far."""

    text: str
    token_ids: tuple[int, ...]
    log_probs: tuple[float, ...]
    cum_log_prob: float
    finish_reason: FinishReason
    draft_method: str
    gate_reason: str
    num_input_tokens: int
    num_output_tokens: int
    counts: DraftCounts
    method: str = ""  # This method drafted for the last pass.
    predicted: DraftCounts = field(default_factory=DraftCounts)  # This part of `counts` is the prediction's.
    top_log_probs: tuple[dict[str, Any], ...] = ()  # Each token has an entry, as in OpenAI's API.
    num_cached_tokens: int = 0


def join(chunks: Iterable[Chunk]) -> Chunk | None:
    """Returns a whole answer as one chunk, or None if it was cancelled."""
    parts = list(chunks)
    return merge(parts) if parts and parts[-1].finish_reason else None


def merge(parts: Sequence[Chunk]) -> Chunk:
    return replace(
        parts[-1],
        text="".join(part.text for part in parts),
        token_ids=tuple(token for part in parts for token in part.token_ids),
        log_probs=tuple(value for part in parts for value in part.log_probs),
        top_log_probs=tuple(entry for part in parts for entry in part.top_log_probs),
    )


@dataclass(frozen=True)
class Generation:
    """Iterate once, to the end. After `cancel`, the chunks end without a finish reason."""

    inputs: Inputs
    request: Request
    decision: Decision
    tokenizer: Tokenizer
    events: Iterator[StepEvent]
    cancel: Callable[[], None]

    def __iter__(self) -> Iterator[Chunk]:
        inputs, prompt = self.inputs, self.request.prompt
        # A chat answer is a text of its own; a completion goes on from its prompt, first space included.
        detokenizer = Detokenizer(self.tokenizer.decode, [] if inputs.chat or inputs.conversation else prompt)
        stops = StopFilter(inputs.stop_words)
        text = "" if inputs.exclude_input_in_output else inputs.text_input
        special = {index: token for token, index in self.tokenizer.special_ids.items()}
        written = 0  # It counts characters, those that a stop string holds back included.
        emitted, cum_log_prob, before, predicted = 0, 0.0, DraftCounts(), DraftCounts()
        for event in self.events:
            kept, counts, offsets = 0, event.counts, []
            while kept < len(event.token_ids) and not stops.stopped:
                token = event.token_ids[kept]
                kept += 1
                new = "" if token in self.request.stop_ids else detokenizer.push(token)
                text += stops.push(new, emitted + kept > inputs.min_tokens, special.get(token, ""))
                offsets.append(written)
                written += len(new)
            if stops.stopped and not event.finish_reason:
                self.cancel()
            elif event.finish_reason and not stops.stopped:
                text += stops.flush() + detokenizer.flush()
            emitted += kept
            cum_log_prob += sum(event.log_probs[:kept])
            counts = replace(counts, accepted=min(counts.accepted, before.accepted + kept))
            if event.is_predicted:
                drafted, accepted = counts.drafted - before.drafted, counts.accepted - before.accepted
                predicted = predicted.plus(1, drafted, accepted)
            yield Chunk(
                text=text,
                token_ids=event.token_ids[:kept],
                log_probs=event.log_probs[:kept],
                cum_log_prob=cum_log_prob,
                finish_reason="stop" if stops.stopped else event.finish_reason,
                draft_method=self.decision.label,
                gate_reason=event.gate_reason or self.decision.reason,
                num_input_tokens=len(prompt),
                num_output_tokens=emitted,
                counts=counts,
                method=event.method,
                predicted=predicted,
                num_cached_tokens=event.num_cached_tokens,
                top_log_probs=() if inputs.top_log_probs is None else self._top_log_probs(event, offsets),
            )
            if stops.stopped:
                with suppress(SpecserveError):  # A later step's failure does not concern the client.
                    deque(self.events, maxlen=0)
                return
            text, before = "", counts

    def _top_log_probs(self, event: StepEvent, offsets: Sequence[int]) -> tuple[dict[str, Any], ...]:
        """`offsets` says where each token that is kept begins in the answer's text."""
        token_bytes = self.tokenizer.token_bytes("top_log_probs")

        def entry(token: int, value: float) -> dict[str, Any]:
            raw = token_bytes.decode_bytes([token])
            return {"id": token, "token": raw.decode(errors="replace"), "bytes": list(raw), "logprob": value}

        others = event.top_log_probs or [()] * len(event.token_ids)
        return tuple(
            entry(token, value) | {"text_offset": at, "top_logprobs": [entry(*other) for other in top]}
            for at, token, value, top in zip(offsets, event.token_ids, event.log_probs, others, strict=False)
        )
