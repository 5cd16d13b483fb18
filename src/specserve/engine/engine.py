"""The step: schedule, propose, forward, verify, commit. Single-threaded; `runtime.py` drives it."""

from dataclasses import replace

from specserve.backends.base import Model, Segment
from specserve.core.arrays import Floats
from specserve.core.draft import Draft
from specserve.core.errors import InvalidRequest, SpecserveError
from specserve.core.runtime import Capabilities, Request, Status, StepEvent, cut_at_end
from specserve.core.sampling import Sampler, log_prob
from specserve.core.verify import Verdict, verify
from specserve.engine.scheduler import Scheduler, Work
from specserve.engine.sequence import Sequence, Sink
from specserve.engine.speculator import Speculator


class Engine:
    def __init__(
        self, target: Model, speculator: Speculator, scheduler: Scheduler, limits: Capabilities
    ) -> None:
        self.limits = limits
        self._target = target
        self._speculator = speculator
        self._scheduler = scheduler
        self._sequences: dict[str, Sequence] = {}
        self._steps = 0

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    def check(self, request: Request) -> None:
        """Refuses what would fail in a pass that it shares with others. Safe to call from any thread."""
        self.limits.check(request)
        if unknown := set(request.methods) - set(self._speculator.methods):
            raise InvalidRequest(f"speculation: {min(unknown)!r} is not loaded")

    def add(self, request: Request, sink: Sink) -> None:
        max_length = min(len(request.prompt) + request.max_tokens, self.limits.max_model_len)
        sequence = Sequence(request, sink, Sampler(request), list(request.prompt), max_length)
        self._sequences[request.id] = sequence
        self._scheduler.waiting.append(sequence)

    def step(self) -> None:
        batch = self._scheduler.schedule()
        drafts = self._speculator.propose([work.sequence for work in batch], self._scheduler.prefill_budget)
        segments = [_segment(work, drafts[work.sequence]) for work in batch]
        logits = self._target.forward(segments)
        self._steps += 1
        for (sequence, num_tokens), segment in zip(batch, segments, strict=True):
            own, logits = logits[: segment.num_logits], logits[segment.num_logits :]
            sequence.num_cached += num_tokens
            if not len(own):
                continue  # more of the prompt is to come
            try:
                verdict = verify(own, drafts[sequence], sequence.sampler)
            except SpecserveError as error:
                self._finish(sequence, error)
            else:
                self._commit(sequence, drafts[sequence], verdict, own)

    def cancel(self, request_id: str) -> None:
        if sequence := self._sequences.get(request_id):
            self._finish(sequence, None)

    def fail(self, error: SpecserveError, waiting_too: bool) -> None:
        for sequence in list(self._sequences.values() if waiting_too else self._scheduler.running):
            self._finish(sequence, error)

    def release_cache(self) -> None:
        assert self.is_idle
        self._target.release_cache()

    def status(self) -> Status:
        scheduler = self._scheduler
        running, waiting, free = len(scheduler.running), len(scheduler.waiting), len(scheduler.free_blocks)
        return Status(running, waiting, self._steps, free, scheduler.total_blocks)

    def _commit(self, sequence: Sequence, draft: Draft, verdict: Verdict, logits: Floats) -> None:
        tokens, reason = cut_at_end(verdict.tokens, sequence.request.stop_ids, sequence.room + 1)
        path = verdict.path[: len(tokens)]
        if path != list(range(len(path))):
            slots = [sequence.num_cached + node for node in path]
            self._target.move_slots(sequence.blocks, slots, sequence.num_cached)
        sequence.num_cached += len(path)  # later slots hold rejected drafts, and will be written over
        sequence.tokens += tokens
        sequence.sampler.commit(tokens)
        sequence.counts = sequence.counts.plus(1, draft.depth, len(path))

        event = StepEvent(tuple(tokens), sequence.counts, (), sequence.gate_reason, reason)
        if sequence.request.return_log_probs:
            rows = [logits[0], *(logits[node + 1] for node in path)]
            event = replace(event, log_probs=tuple(map(log_prob, rows, tokens)))
        if reason:
            self._finish(sequence, event)
        else:
            sequence.sink(event)

    def _finish(self, sequence: Sequence, last: StepEvent | SpecserveError | None) -> None:
        del self._sequences[sequence.request.id]
        self._scheduler.remove(sequence)
        self._speculator.release(sequence)
        sequence.sink(last)


def _segment(work: Work, draft: Draft) -> Segment:
    sequence, start = work.sequence, work.sequence.num_cached
    stop = start + work.num_tokens
    num_logits = 1 + len(draft) if stop == len(sequence.tokens) else 0
    return Segment(
        [*sequence.tokens[start:stop], *draft.tokens], start, sequence.blocks, num_logits, draft.parents
    )
