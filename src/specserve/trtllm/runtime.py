"""Implements `Runtime` on TensorRT-LLM, whose engines batch. A request decodes on its reader's thread."""

import time
import uuid
from collections.abc import Iterator
from functools import cached_property

from specserve.core.config import Config, Policy
from specserve.core.errors import ConfigError, InvalidRequest
from specserve.core.methods import HEADS
from specserve.core.options import Sampling
from specserve.core.runtime import Capabilities, DraftCounts, Request, Status, StepEvent
from specserve.policy.controller import Clock, Controller
from specserve.policy.health import Pass
from specserve.trtllm import decoding, support
from specserve.trtllm.admission import AdmissionQueue
from specserve.trtllm.answer import Answer
from specserve.trtllm.calls import Call, Calls
from specserve.trtllm.guides import guide_inputs
from specserve.trtllm.manifest import TARGET, Manifest
from specserve.trtllm.proposer import Proposer
from specserve.trtllm.tensors import MAX_TOP_K, Tensors
from specserve.trtllm.timings import PLAIN_SAMPLE, Timings

_LONG_ANSWER = 48  # An answer of fewer tokens is not used to time plain decoding.


class TensorRtRuntime:
    def __init__(
        self, config: Config, manifest: Manifest, call: Call, clock: Clock = time.perf_counter
    ) -> None:
        self._built = config.drafters
        self._manifest = manifest
        self._call = call
        self._controller = Controller(config.policy, clock)
        self._timings = Timings()
        self._queue = AdmissionQueue(config.max_num_seqs, config.max_queue)

    def capabilities(self) -> Capabilities:
        return support.capabilities(self._manifest.engines[TARGET].max_model_len, self._manifest.vocab_size)

    def submit(self, request: Request) -> Iterator[StepEvent]:
        self._check(request)
        guide = guide_inputs(request, self._manifest.guide_eos_ids)
        answer = Answer(request, self.capabilities().max_model_len)
        # A request without a salt gets its own cache scope, since its rounds need the cache.
        salt = request.id if request.cache_salt is None else request.cache_salt
        calls = Calls(self._call, request.id, salt)
        self._queue.enter(request, calls)
        self._controller.note_load(self._queue.load)
        return self._track(answer, calls, guide)

    def cancel(self, request_id: str) -> None:
        self._queue.cancel(request_id)

    def status(self) -> Status:
        return Status(*self._queue.counts(), self._controller.lanes())

    def update_policy(self, policy: Policy) -> None:
        longest = self._manifest.engines[TARGET].max_draft_len
        for method, entry in policy.drafters.items():
            built, key = self._built[method], ""
            if method not in HEADS:
                key = "num_speculative_tokens" if entry.num_speculative_tokens > longest else ""
            elif entry.tree_depth != built.tree_depth:
                key = "num_speculative_tokens"
            elif entry.disable_by_batch_size > built.disable_by_batch_size:
                key = "disable_by_batch_size"
            if key:
                raise ConfigError(
                    f"{method} {key}: the engines were not built for that; run `specserve build`"
                )
        self._controller.update_policy(policy)

    def _check(self, request: Request) -> None:
        self.capabilities().check(request)
        longest = self._manifest.engines[TARGET].max_draft_len
        if request.return_log_probs and not self._has_log_probs:
            raise InvalidRequest("return_log_probs", "the engine reports none; use the native runtime")
        if request.sampling.top_k > MAX_TOP_K:
            raise InvalidRequest("top_k", f"at most {MAX_TOP_K} on TensorRT-LLM, or 0 for no limit")
        if set(request.methods) - set(HEADS) and (request.num_draft_tokens or 0) > longest:
            raise InvalidRequest("num_draft_tokens", f"the target engine was built for at most {longest}")

    @cached_property
    def _has_log_probs(self) -> bool:
        """By NVIDIA's source, an engine built for external drafts leaves them 0, so this asks it once."""
        probe = Request(
            id="", prompt=[0], max_tokens=4, sampling=Sampling(temperature=2), return_log_probs=True
        )
        events = decoding.without_drafts(Answer(probe, 5), Calls(self._call, uuid.uuid4().hex), 0, {})
        return any([value for event in events for value in event.log_probs])  # noqa: C419 (reads to the end)

    def _decode(self, answer: Answer, calls: Calls, guide: Tensors) -> Iterator[StepEvent]:
        """The gate has left one kind of heads, or the drafters for rounds, or nothing."""
        request, controller = answer.request, self._controller
        heads = next((method for method in request.methods if method in HEADS), None)
        # An engine with heads always drafts, and at its built depth, so it is gated only now.
        if heads and not (limits := controller.limits(request, heads)).depth:
            answer.gate_reason = limits.reason
        if not request.methods or answer.gate_reason:
            yield from decoding.without_drafts(answer, calls, self._manifest.embedding_size, guide)
            return
        may_sample = answer.remaining >= _LONG_ANSWER and not request.is_dictated
        if may_sample and self._timings.claim_plain_sample(controller.clock()):
            yield from decoding.stream(answer, calls, TARGET, 1 + PLAIN_SAMPLE)
        if not heads:
            proposer = Proposer(answer, self._manifest, controller, self._timings)
            yield from decoding.in_rounds(answer, calls, proposer, self._manifest.logits_size)
        elif not answer.is_finished:
            yield from decoding.with_heads(answer, calls, heads, self._built[heads].tree_depth)

    def _track(self, answer: Answer, calls: Calls, guide: Tensors) -> Iterator[StepEvent]:
        request = answer.request
        try:
            self._queue.wait_to_start(request, calls)
            self._controller.note_load(self._queue.load)
            for event in self._measure(request, self._decode(answer, calls, guide)):
                if event.finish_reason:
                    self._leave(request.id)  # The slot is free before the client can send its next request.
                else:
                    self._queue.note_token(request.id)
                yield event
        finally:
            self._leave(request.id)

    def _measure(self, request: Request, events: Iterator[StepEvent]) -> Iterator[StepEvent]:
        """Times each event from the one before, so a draft's cost includes all that the BLS adds to it."""
        clock, timings = self._controller.clock, self._timings
        before, last, method = DraftCounts(), 0.0, ""
        plain_tokens, plain_seconds = 0, 0.0
        for event in events:
            now, counts = clock(), event.counts
            if event.method:
                timings.drafted_passes += 1
                plain = timings.plain_seconds(self._queue.load)
                drafted, accepted = counts.drafted - before.drafted, counts.accepted - before.accepted
                extra = now - last - plain if plain else 0
                self._controller.record(request, event.method, Pass(drafted, accepted, plain, extra))
            elif method:  # The drafts made the stream start again, so they are charged for that.
                plain = timings.plain_seconds(self._queue.load)
                self._controller.charge(request, method, max(0, now - last - plain) if plain else 0)
            elif before.passes:
                plain_tokens, plain_seconds = plain_tokens + len(event.token_ids), plain_seconds + now - last
                if plain_tokens >= PLAIN_SAMPLE:
                    timings.observe_plain(now, self._queue.load, plain_seconds / plain_tokens)
                    plain_tokens, plain_seconds = 0, 0.0
            before, last, method = counts, now, event.method
            yield event

    def _leave(self, request_id: str) -> None:
        self._queue.leave(request_id)
        self._controller.note_load(self._queue.load)
