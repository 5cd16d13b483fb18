"""The step: schedule, propose, forward, verify, commit. Single-threaded; `runtime.py` drives it."""

from dataclasses import replace

from specserve.backends.base import BLOCK_SIZE, Model, Segment
from specserve.core.arrays import Floats
from specserve.core.config import Policy
from specserve.core.draft import Draft
from specserve.core.errors import InvalidRequest, SpecserveError
from specserve.core.lookup import Predicted
from specserve.core.runtime import Capabilities, Request, Status, StepEvent, cut_at_end
from specserve.core.sampling import Sampler, log_prob, top_log_probs
from specserve.core.verify import Verdict, verify
from specserve.engine.guides.pool import Guides
from specserve.engine.scheduler import Scheduler, Work
from specserve.engine.sequence import Sequence, Sink
from specserve.engine.speculator import Proposal, Speculator
from specserve.models.tokenizer import Tokenizer
from specserve.policy.budget import spare_rows


class Engine:
    def __init__(
        self,
        target: Model,
        speculator: Speculator,
        scheduler: Scheduler,
        limits: Capabilities,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        """`tokenizer` is for requests with a guide."""
        self.limits = limits
        self._guides = Guides(tokenizer.for_grammars, scheduler.max_num_seqs) if tokenizer else None
        self._target = target
        self._speculator = speculator
        self._scheduler = scheduler
        self._sequences: dict[str, Sequence] = {}
        self._aside: set[Sequence] = set()  # those that the scheduler gets once their guides are ready
        self._steps = 0
        self._draft_rows = 0  # in the last step

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    def prepare(self, request: Request, sink: Sink) -> Sequence:
        """Refuses what would fail in a pass that it shares with others. Safe to call from any thread."""
        self.limits.check(request)
        if unknown := set(request.methods) - set(self._speculator.drafters):
            raise InvalidRequest("speculation", f"{min(unknown)!r} is not loaded")
        grammar = None
        if request.guide:
            assert self._guides
            grammar = self._guides.make_grammar(request)
        max_length = min(len(request.prompt) + request.max_tokens, self.limits.max_model_len)
        sampler = Sampler(request, self.limits.vocab_size, grammar)
        predicted = Predicted(request.prediction, len(request.prompt)) if request.prediction else None
        return Sequence(request, sink, sampler, list(request.prompt), max_length, predicted=predicted)

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.request.id] = sequence
        if self._guides and sequence.sampler.grammar:
            self._guides.add(sequence)
            self._aside.add(sequence)
        else:
            self._scheduler.add(sequence)

    def step(self) -> None:
        speculator, clock = self._speculator, self._speculator.controller.clock
        self._attend_guides()
        leading, spare, load = self._schedule()
        if not (batch := leading + spare) and self._guides:
            return self._guides.wait()
        rows = sum(work.num_tokens for work in batch)
        proposals = speculator.propose(
            [work.sequence for work in leading], rows, load, self._scheduler.prefill_budget
        )
        proposals |= {work.sequence: Proposal() for work in spare}
        segments = [_segment(work, proposals[work.sequence].draft) for work in batch]

        started = clock()
        logits = self._target.forward(segments)
        emitted: dict[Sequence, list[int]] = {}
        for (sequence, num_tokens), segment in zip(batch, segments, strict=True):
            own, logits = logits[: segment.num_logits], logits[segment.num_logits :]
            was_decoding = sequence.is_decoding
            sequence.num_cached += num_tokens
            if not len(own):
                self._keep_prefix(sequence)
                continue  # more of the prompt is to come
            try:
                verdict = verify(own, proposals[sequence].draft, sequence.sampler)
            except SpecserveError as error:
                self._finish(sequence, error)
                continue
            self._commit(sequence, proposals[sequence], verdict, own)
            if was_decoding:
                emitted[sequence] = verdict.tokens

        self._steps += 1
        self._draft_rows = sum(len(proposal.draft) for proposal in proposals.values())
        if len(emitted) == len(batch):  # a prompt's rows need no logits, so they would misprice a draft's
            speculator.cost.observe(rows + self._draft_rows, clock() - started)
        speculator.learn(proposals, emitted, rows, load)

    def update_policy(self, policy: Policy) -> None:
        self._speculator.controller.update_policy(policy)

    def cancel(self, request_id: str) -> None:
        if sequence := self._sequences.get(request_id):
            self._finish(sequence, None)

    def fail(self, error: SpecserveError, waiting_too: bool) -> None:
        for sequence in list(self._sequences.values() if waiting_too else self._scheduler.running):
            self._finish(sequence, error)

    def release_cache(self, prefixes_too: bool) -> None:
        assert self.is_idle
        pool = self._scheduler.pool
        if prefixes_too:
            pool.forget()
        self._target.release_cache(pool.kept)
        for drafter in self._speculator.drafters.values():
            drafter.release_cache(pool.kept)

    def close(self) -> None:
        """Ends the processes that it has started."""
        if self._guides:
            self._guides.close()

    def status(self) -> Status:
        scheduler = self._scheduler
        running, lanes = len(scheduler.running), self._speculator.controller.lanes()
        return Status(
            running,
            scheduler.num_waiting + len(self._aside),
            lanes,
            self._steps,
            scheduler.pool.num_free,
            scheduler.pool.size,
        )

    def _attend_guides(self) -> None:
        """A request holds no place while its guide compiles, and yields its place if a mask is overdue."""
        scheduler = self._scheduler
        for sequence, grammar in self._guides.attend() if self._guides else ():
            if grammar.error:
                self._finish(sequence, grammar.error)
            elif sequence in self._aside:
                if grammar.is_ready:
                    self._aside.remove(sequence)
                    scheduler.add(sequence)
            elif not grammar.is_compiled or (grammar.is_overdue and scheduler.is_crowded):
                scheduler.withdraw(sequence)
                self._speculator.release(sequence)
                self._aside.add(sequence)

    def _schedule(self) -> tuple[list[Work], list[Work], int]:
        """The work that sets the pass's pace, background work in its spare rows, and the load."""
        scheduler, speculator = self._scheduler, self._speculator
        for sequence in scheduler.admit():
            speculator.release(sequence)
        for sequence in scheduler.running:
            if sequence.num_kept and not sequence.drafted_blocks:
                self._resume_drafters(sequence)
        foreground = [sequence for sequence in scheduler.foreground if sequence.is_ready]
        background = [sequence for sequence in scheduler.background if sequence.is_ready]
        leading = foreground or background
        speculator.controller.note_load(sum(sequence.is_decoding for sequence in leading))
        batch, spare = scheduler.schedule(leading), []
        if foreground and background:
            rows = sum(work.num_tokens for work in batch) + self._draft_rows
            most = spare_rows(speculator.cost, rows, scheduler.max_num_seqs + scheduler.prefill_budget)
            spare = scheduler.schedule(background, most)
            for sequence, _ in spare:
                if sequence.request.methods:
                    sequence.gate_reason = "load"  # its drafts would take more than what is left
        return batch, spare, len(leading)

    def _resume_drafters(self, sequence: Sequence) -> None:
        """Each goes on from as much of a cached prefix as it has read for earlier requests."""
        for method in sequence.request.methods:
            count = self._scheduler.pool.count_read(sequence.blocks[: sequence.num_kept], method)
            sequence.drafted_blocks[method] = count
            self._speculator.drafters[method].resume(
                sequence.request.id, count * BLOCK_SIZE, len(sequence.tokens)
            )

    def _keep_prefix(self, sequence: Sequence) -> None:
        self._scheduler.keep_prefix(sequence)
        for method in set(sequence.request.methods) - sequence.failed_methods if sequence.num_kept else ():
            slots = self._speculator.drafters[method].num_filled(sequence.request.id)
            before, now = sequence.drafted_blocks.get(method, 0), min(slots // BLOCK_SIZE, sequence.num_kept)
            self._scheduler.pool.note_reader(sequence.blocks[before:now], method)
            sequence.drafted_blocks[method] = now

    def _commit(self, sequence: Sequence, proposal: Proposal, verdict: Verdict, logits: Floats) -> None:
        tokens, reason = cut_at_end(verdict.tokens, sequence.request.stop_ids, sequence.room + 1)
        path = verdict.path[: len(tokens)]
        if path != list(range(len(path))):
            slots = [sequence.num_cached + node for node in path]
            self._target.move_slots(sequence.blocks, slots, sequence.num_cached)
        sequence.num_cached += len(path)  # later slots hold rejected drafts, and will be written over
        sequence.tokens += tokens
        sequence.sampler.commit(tokens)
        self._keep_prefix(sequence)
        sequence.counts = sequence.counts.plus(1, proposal.draft.depth, len(path))

        event = StepEvent(
            tuple(tokens),
            sequence.counts,
            (),
            sequence.gate_reason,
            reason,
            proposal.method,
            proposal.is_predicted,
            num_cached_tokens=sequence.num_reused or 0,
        )
        if sequence.request.return_log_probs:
            rows = [logits[0], *(logits[node + 1] for node in path)][: len(tokens)]
            event = replace(event, log_probs=tuple(map(log_prob, rows, tokens)))
            if count := sequence.request.top_log_probs:
                event = replace(event, top_log_probs=tuple(top_log_probs(row, count) for row in rows))
        if reason:
            self._finish(sequence, event)
        else:
            sequence.sink(event)

    def _finish(self, sequence: Sequence, last: StepEvent | SpecserveError | None) -> None:
        del self._sequences[sequence.request.id]
        if sequence in self._aside:
            self._aside.remove(sequence)
        else:
            self._scheduler.remove(sequence)
        if self._guides and sequence.sampler.grammar:
            self._guides.remove(sequence)
        self._speculator.release(sequence)
        sequence.sink(last)


def _segment(work: Work, draft: Draft) -> Segment:
    sequence, start = work.sequence, work.sequence.num_cached
    stop = start + work.num_tokens
    num_logits = 1 + len(draft) if stop == len(sequence.tokens) else 0
    return Segment(
        [*sequence.tokens[start:stop], *draft.tokens], start, sequence.blocks, num_logits, draft.parents
    )
