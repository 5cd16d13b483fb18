"""The step: schedule, propose, execute, commit. It runs on one thread, which `runtime.py` drives."""

from collections import deque
from collections.abc import Callable
from functools import partial

from specserve.backends.base import BLOCK_SIZE, Segment
from specserve.core.config import Policy
from specserve.core.draft import Draft
from specserve.core.errors import InvalidRequest, SpecserveError
from specserve.core.runtime import Capabilities, Request, Status, StepEvent, cut_at_end
from specserve.core.sampling import Sampler
from specserve.engine.guides.pool import Guides
from specserve.engine.planner import Proposal
from specserve.engine.runner import ModelRunner, RunnerInput, RunnerOutput
from specserve.engine.scheduler import Scheduler, Work
from specserve.engine.sequence import Sequence, Sink
from specserve.engine.speculator import Speculator, guarding
from specserve.policy.budget import next_chunk, spare_rows


class Engine:
    def __init__(
        self,
        runner: ModelRunner,
        speculator: Speculator,
        scheduler: Scheduler,
        guides: Guides,
        limits: Capabilities,
    ) -> None:
        self._runner, self._speculator, self._scheduler, self._guides = runner, speculator, scheduler, guides
        self.limits = limits
        self._sequences: dict[str, Sequence] = {}
        self._aside: set[Sequence] = set()  # The scheduler gets these once their guides are ready.
        self._steps = 0
        self._draft_rows = 0  # the drafts' rows in the last step
        self._put_off: deque[Callable[[], None]] = deque()  # A device's next pass hides this work.
        self._is_admitted = False  # During the last pass, all requests got their blocks for the next.

    @property
    def is_idle(self) -> bool:
        return not self._sequences

    def prepare(self, request: Request, sink: Sink) -> Sequence:
        """Refuses what would fail in a pass that it shares with others. Safe to call from any thread."""
        self.limits.check(request)
        if unknown := set(request.methods) - set(self._speculator.drafters):
            raise InvalidRequest("speculation", f"{min(unknown)!r} is not loaded")
        grammar = self._guides.make_grammar(request) if request.is_guided else None
        max_length = min(len(request.prompt) + request.max_tokens, self.limits.max_model_len)
        sampler = Sampler(request, self.limits.vocab_size, grammar)
        return Sequence(request, sink, sampler, list(request.prompt), max_length)

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.request.id] = sequence
        if sequence.sampler.grammar:
            self._guides.add(sequence)
            self._aside.add(sequence)
        else:
            self._scheduler.add(sequence)

    def step(self) -> None:
        speculator, clock = self._speculator, self._speculator.controller.clock
        self._attend_guides()
        leading, spare, load = self._schedule()
        if not (batch := leading | spare):
            self._catch_up()
            return self._guides.wait()
        rows, began = sum(batch.values()), clock()
        proposals = speculator.propose([*leading], [*spare], rows, load, self._scheduler.prefill_budget)

        started = clock()
        inputs = [_input(each, batch[each], proposals[each].draft) for each in batch]
        outputs = self._runner.execute(inputs, self._meanwhile)
        emitted: dict[Sequence, list[int]] = {}
        for sequence, output in zip(batch, outputs, strict=True):
            if isinstance(output, SpecserveError):
                self._finish(sequence, output)
                continue
            if sequence.is_decoding:
                emitted[sequence] = list(output.tokens)
            self._commit(sequence, batch[sequence], proposals[sequence], output)

        self._steps += 1
        self._draft_rows = sum(len(proposal.draft) for proposal in proposals.values())
        if len(emitted) == len(batch):  # A prompt's rows need no logits, so they would misprice a draft's.
            self._put_off.append(partial(speculator.cost.observe, rows + self._draft_rows, clock() - started))
        else:
            self._scheduler.chunk = next_chunk(rows - len(emitted), clock() - began)
        self._put_off.append(partial(speculator.learn, proposals, emitted, rows, load))
        if self.is_idle or not self._runner.is_asynchronous:
            self._catch_up()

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
        if prefixes_too or not pool.kept:
            self._scheduler.forget_prefixes()
        self._runner.release_cache(pool.kept)
        for drafter in self._speculator.drafters.values():
            drafter.release_cache(pool.kept)

    def close(self) -> None:
        """Ends the processes that it has started."""
        self._guides.close()

    def status(self) -> Status:
        scheduler, lanes = self._scheduler, self._speculator.controller.lanes()
        waiting, pool = scheduler.num_waiting + len(self._aside), scheduler.pool
        return Status(len(scheduler.running), waiting, lanes, self._steps, pool.num_free, pool.size)

    def _meanwhile(self) -> None:
        """While a device runs its pass, the last step's events go out, and the next step is scheduled."""
        self._catch_up()
        self._admit(is_early=True)

    def _catch_up(self) -> None:
        while self._put_off:
            self._put_off.popleft()()

    def _attend_guides(self) -> None:
        """A request is not scheduled while its guide compiles, and gives way if a mask is overdue."""
        scheduler = self._scheduler
        for sequence, grammar in self._guides.attend():
            if grammar.error:
                self._finish(sequence, grammar.error)
            elif sequence in self._aside:
                if grammar.is_ready:
                    self._aside.remove(sequence)
                    scheduler.add(sequence)
            elif not grammar.is_compiled or (grammar.is_overdue and scheduler.is_crowded):
                scheduler.withdraw(sequence)
                self._aside.add(sequence)

    def _schedule(self) -> tuple[Work, Work, int]:
        """The work that sets the pass's pace, background work in its spare rows, and the load."""
        scheduler, speculator = self._scheduler, self._speculator
        if not (self._is_admitted and any(sequence.is_ready for sequence in scheduler.running)):
            self._admit()
        self._is_admitted = False
        foreground = [sequence for sequence in scheduler.foreground if sequence.is_ready]
        background = [sequence for sequence in scheduler.background if sequence.is_ready]
        leading = foreground or background
        speculator.controller.note_load(sum(sequence.is_decoding for sequence in leading))
        batch, spare = scheduler.schedule(leading), {}
        if foreground and background:
            rows = sum(batch.values()) + self._draft_rows
            most = spare_rows(speculator.cost, rows, scheduler.max_num_seqs + scheduler.prefill_budget)
            spare = scheduler.schedule(background, most)
        return batch, spare, len(leading)

    def _admit(self, is_early: bool = False) -> None:
        for sequence in self._scheduler.admit(is_early):
            self._start_drafters(sequence)
        self._is_admitted = not self._scheduler.is_crowded

    def _start_drafters(self, sequence: Sequence) -> None:
        """Each goes on from as much of a cached prefix as it has read for earlier requests."""
        cached = sequence.block_table[: sequence.num_cached_blocks]
        for method, drafter in self._speculator.drafters_of(sequence):
            count = sequence.drafted_blocks[method] = self._scheduler.pool.count_read(cached, method)
            with guarding(method, [sequence]):
                drafter.start(sequence, count * BLOCK_SIZE)

    def _commit(self, sequence: Sequence, rows: int, proposal: Proposal, output: RunnerOutput) -> None:
        tokens, reason = cut_at_end(list(output.tokens), sequence.request.stop_ids, sequence.room + 1)
        accepted = min(output.num_accepted, len(tokens))
        sequence.num_computed += rows + accepted  # Later slots hold rejected drafts, to be written over.
        sequence.gate_reason = proposal.gate_reason or sequence.gate_reason
        sequence.prompt_log_probs += output.prompt_log_probs
        if not tokens:  # More of the prompt is to come.
            return self._cache_blocks(sequence)
        sequence.tokens += tokens
        sequence.sampler.commit(tokens)
        for method, drafter in self._speculator.drafters_of(sequence):
            with guarding(method, [sequence]):
                drafter.commit(sequence, tokens)
        self._cache_blocks(sequence)
        sequence.counts = sequence.counts.plus(1, proposal.draft.depth, accepted)
        event = StepEvent(
            tuple(tokens),
            sequence.counts,
            output.log_probs[: len(tokens)],
            sequence.gate_reason,
            reason,
            proposal.method,
            proposal.is_predicted,
            output.top_log_probs[: len(tokens)],
            sequence.num_cached_tokens or 0,
            tuple(sequence.prompt_log_probs) if sequence.counts.passes == 1 else (),
        )
        if reason:
            self._finish(sequence, event)
        elif sequence.counts.passes == 1:  # A first token never waits.
            sequence.sink(event)
        else:
            self._put_off.append(partial(sequence.sink, event))

    def _cache_blocks(self, sequence: Sequence) -> None:
        self._scheduler.cache_blocks(sequence)
        for method, drafter in self._speculator.drafters_of(sequence):
            filled = min(drafter.num_computed(sequence) // BLOCK_SIZE, sequence.num_cached_blocks)
            before, sequence.drafted_blocks[method] = sequence.drafted_blocks[method], filled
            self._scheduler.pool.note_reader(sequence.block_table[before:filled], method)

    def _finish(self, sequence: Sequence, last: StepEvent | SpecserveError | None) -> None:
        self._catch_up()
        del self._sequences[sequence.request.id]
        if sequence in self._aside:
            self._aside.remove(sequence)
        else:
            self._scheduler.remove(sequence)
        if sequence.sampler.grammar:
            self._guides.remove(sequence)
        for method in sequence.request.methods:
            with guarding(method, [sequence]):
                self._speculator.drafters[method].finish(sequence)
        sequence.sink(last)


def _input(sequence: Sequence, rows: int, draft: Draft) -> RunnerInput:
    start, stop = sequence.num_computed, sequence.num_computed + rows
    scored = sequence.tokens[len(sequence.prompt_log_probs) + 1 : stop + 1] if sequence.is_scoring else []
    num_logits = len(scored) + (1 + len(draft) if stop == len(sequence.tokens) else 0)
    tokens = [*sequence.tokens[start:stop], *draft.tokens]
    segment = Segment(tokens, start, sequence.block_table, num_logits, draft.parents, sequence.state)
    return RunnerInput(sequence.request, segment, draft, sequence.sampler, scored)
