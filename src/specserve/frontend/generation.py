"""Turns one answer's step events into the chunks that the client gets."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from specserve.core.errors import SpecserveError
from specserve.core.runtime import DraftCounts, FinishReason, Request, Runtime, StepEvent, TopLogProbs
from specserve.frontend.answer import Answer
from specserve.frontend.chat.shape import Shape
from specserve.frontend.inputs import Inputs
from specserve.frontend.log_probs import Entries, describe, describe_prompt
from specserve.models.tokenizer import Tokenizer
from specserve.policy.gate import Decision
from specserve_client.messages import ToolCall, join_parts

Ending = Literal[FinishReason, "tool_calls"]


@dataclass(frozen=True)
class Chunk:
    """Text, reasoning, calls, ids and log-probabilities are new; the counts are totals so far."""

    text: str
    token_ids: tuple[int, ...]
    log_probs: tuple[float, ...]
    cum_log_prob: float
    finish_reason: Ending
    draft_method: str
    gate_reason: str
    num_input_tokens: int
    num_output_tokens: int
    counts: DraftCounts
    method: str = ""  # This method drafted for the last pass.
    predicted: DraftCounts = field(default_factory=DraftCounts)  # This part of `counts` is the prediction's.
    top_log_probs: Entries = ()
    num_cached_tokens: int = 0
    prompt_log_probs: Entries = ()
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    num_reasoning_tokens: int = 0
    stop_word: str = ""
    sequence_index: int = 0


def join(chunks: Iterable[Chunk]) -> Chunk | None:
    """Returns a whole answer as one chunk, or None if it was cancelled."""
    parts = list(chunks)
    return merge(parts) if parts and parts[-1].finish_reason else None


def merge(parts: Sequence[Chunk]) -> Chunk:
    return replace(parts[-1], **join_parts(parts))


@dataclass(frozen=True)
class Generation:
    """Iterate once, to the end. After `cancel`, the chunks end without a finish reason."""

    inputs: Inputs
    request: Request
    decision: Decision
    shape: Shape
    tokenizer: Tokenizer
    runtime: Runtime
    events: Iterator[StepEvent]
    index: int = 0  # It is this one of the request's choices.
    prompt_log_probs: tuple[TopLogProbs, ...] = ()  # The first choice has scored the prompt for the others.

    def cancel(self) -> None:
        self.runtime.cancel(self.request.id)

    def sibling(self, index: int) -> "Generation":
        """Submits another choice. As in vLLM, its seed is the request's plus its index."""
        sampling = self.request.sampling
        if sampling.seed is not None:
            sampling = sampling.model_copy(update={"seed": (sampling.seed + index) % 2**64})
        own = {"id": f"{self.request.id}-{index}", "sampling": sampling, "prompt_log_probs": None}
        request = self.request.model_copy(update=own)
        return replace(self, request=request, events=self.runtime.submit(request), index=index)

    @property
    def prompt_text(self) -> str:
        is_text = not (self.inputs.input_ids or self.inputs.conversation)
        return (
            self.inputs.text_input
            if is_text
            else self.tokenizer.decode(self.request.prompt, with_special=True)
        )

    def __iter__(self) -> Iterator[Chunk]:
        inputs, prompt = self.inputs, self.request.prompt
        # A chat answer is a text of its own; a completion goes on from its prompt, first space included.
        is_own = inputs.is_chat and not inputs.continue_final_message
        answer = Answer(self.tokenizer, [] if is_own else prompt, self.shape, inputs)
        echo = "" if inputs.exclude_input_in_output else self.prompt_text
        emitted, cum_log_prob, before, predicted = 0, 0.0, DraftCounts(), DraftCounts()
        for number, event in enumerate(self.events):
            offsets = self._read(event, answer, emitted)
            kept, reason = len(offsets), self._finish_reason(event, answer)
            if reason and not event.finish_reason:
                self.cancel()
            emitted += kept
            cum_log_prob += sum(event.log_probs[:kept])
            counts = replace(event.counts, accepted=min(event.counts.accepted, before.accepted + kept))
            if event.is_predicted:
                drafted, accepted = counts.drafted - before.drafted, counts.accepted - before.accepted
                predicted = predicted.plus(1, drafted, accepted)
            parts = answer.take()
            yield Chunk(
                text=echo + parts.text,
                token_ids=event.token_ids[:kept],
                log_probs=event.log_probs[:kept],
                cum_log_prob=cum_log_prob,
                finish_reason=reason,
                draft_method=self.decision.label,
                gate_reason=event.gate_reason or self.decision.reason,
                num_input_tokens=len(prompt),
                num_output_tokens=emitted,
                counts=counts,
                method=event.method,
                predicted=predicted,
                num_cached_tokens=event.num_cached_tokens,
                top_log_probs=() if inputs.top_log_probs is None else self._top_log_probs(event, offsets),
                prompt_log_probs=() if number or inputs.prompt_log_probs is None else self._scores(event),
                reasoning=parts.reasoning,
                tool_calls=parts.tool_calls,
                num_reasoning_tokens=answer.num_reasoning_tokens,
                stop_word=answer.stops.word,
                sequence_index=self.index,
            )
            if reason:
                with suppress(SpecserveError):  # A later step's failure does not concern the client.
                    deque(self.events, maxlen=0)
                return
            echo, before = "", counts

    def _read(self, event: StepEvent, answer: Answer, emitted: int) -> list[int]:
        """Returns where each token that is kept begins. With `max_tokens` 0, the runtime has made one."""
        offsets = []
        for count, token in enumerate(event.token_ids[: self.inputs.max_tokens], emitted + 1):
            offsets.append(answer.num_characters)
            answer.push(token, token in self.request.stop_ids, count > self.inputs.min_tokens)
            if answer.stops.stopped:
                return offsets
        if event.finish_reason:
            answer.finish()
        return offsets

    def _finish_reason(self, event: StepEvent, answer: Answer) -> Ending:
        if answer.stops.stopped:
            return "stop"
        if not self.inputs.max_tokens:
            return "length"
        return "tool_calls" if event.finish_reason == "stop" and answer.has_calls else event.finish_reason

    def _top_log_probs(self, event: StepEvent, offsets: Sequence[int]) -> Entries:
        others = event.top_log_probs or [()] * len(event.token_ids)
        tokens = zip(event.token_ids, event.log_probs, others, strict=True)
        return describe(self.tokenizer, [((token, value), *top) for token, value, top in tokens], offsets)

    def _scores(self, event: StepEvent) -> Entries:
        prompt, scores = self.request.prompt, self.prompt_log_probs or event.prompt_log_probs
        text = self.tokenizer.decode(prompt, with_special=True) if self.inputs.is_chat else self.prompt_text
        return describe_prompt(self.tokenizer, prompt, text, scores)
