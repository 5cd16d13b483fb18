"""The TensorRT-LLM `Runtime`. The engines batch and queue; a request decodes on its reader's thread."""

import threading
import uuid
from collections.abc import Iterator
from functools import cached_property

from specserve.core.config import HEADS, Config
from specserve.core.errors import InvalidRequest
from specserve.core.runtime import Capabilities, Request, Sampling, Status, StepEvent, queue_is_full
from specserve.trtllm import decoding
from specserve.trtllm.answer import Answer
from specserve.trtllm.calls import Call, Calls
from specserve.trtllm.manifest import TARGET, Manifest
from specserve.trtllm.proposer import Proposer
from specserve.trtllm.tensors import MAX_TOP_K


class TensorRtRuntime:
    def __init__(self, config: Config, manifest: Manifest, call: Call) -> None:
        self._config = config
        self._drafters = config.drafters
        self._manifest = manifest
        self._call = call
        self._lock = threading.Lock()
        self._in_flight: dict[str, Calls] = {}
        self._decoding: set[str] = set()  # those that have their first token

    def capabilities(self) -> Capabilities:
        return Capabilities(self._manifest.engines[TARGET].max_model_len, self._manifest.vocab_size)

    def submit(self, request: Request) -> Iterator[StepEvent]:
        self._check(request)
        answer, calls = Answer(request, self.capabilities().max_model_len), Calls(self._call, request.id)
        with self._lock:
            if len(self._in_flight) >= self._config.max_num_seqs + self._config.max_queue:
                raise queue_is_full(len(self._in_flight))
            self._in_flight[request.id] = calls
            return self._track(request.id, self._route(answer, calls))

    def cancel(self, request_id: str) -> None:
        if calls := self._in_flight.get(request_id):
            calls.cancel()

    def status(self) -> Status:
        with self._lock:
            return Status(running=len(self._decoding), waiting=len(self._in_flight) - len(self._decoding))

    def _check(self, request: Request) -> None:
        options, longest = request.sampling, self._manifest.engines[TARGET].max_draft_len
        self.capabilities().check(request)
        if options.min_p:
            raise InvalidRequest(
                "min_p: TensorRT-LLM's Triton backend has no such input; use the native runtime"
            )
        if request.return_log_probs and not self._has_log_probs:
            raise InvalidRequest(
                "return_log_probs: the TensorRT-LLM engine reports none; use the native runtime"
            )
        if options.top_k > MAX_TOP_K:
            raise InvalidRequest(f"top_k: at most {MAX_TOP_K} on TensorRT-LLM, or 0 for no limit")
        if set(request.methods) - set(HEADS) and (request.num_draft_tokens or 0) > longest:
            raise InvalidRequest(f"num_draft_tokens: the target engine was built for at most {longest}")

    @cached_property
    def _has_log_probs(self) -> bool:
        """By NVIDIA's source, an engine built for external drafts leaves them all 0. So ask it once."""
        probe = Request(
            id="", prompt=[0], max_tokens=4, sampling=Sampling(temperature=2), return_log_probs=True
        )
        events = decoding.plainly(Answer(probe, 5), Calls(self._call, uuid.uuid4().hex))
        return any([value for event in events for value in event.log_probs])  # noqa: C419 (reads to the end)

    def _route(self, answer: Answer, calls: Calls) -> Iterator[StepEvent]:
        """The gate has left one kind of heads, or the drafters for rounds, or nothing."""
        drafters = {method: self._drafters[method] for method in answer.request.methods}
        if not drafters:
            return decoding.plainly(answer, calls)
        method, settings = next(iter(drafters.items()))
        if method not in HEADS:
            proposer = Proposer(answer, drafters, self._manifest, self._in_flight.__len__)
            return decoding.in_rounds(answer, calls, proposer, self._manifest.logits_size)
        # An engine with heads always drafts, so load counts only now.
        if len(self._in_flight) > settings.disable_by_batch_size:
            answer.gate_reason = "load"
            return decoding.plainly(answer, calls)
        return decoding.with_heads(answer, calls, method, settings.tree_depth)

    def _track(self, request_id: str, events: Iterator[StepEvent]) -> Iterator[StepEvent]:
        try:
            for event in events:
                if event.finish_reason:
                    self._forget(request_id)  # before the client hears of it, and sends its next request
                else:
                    self._decoding.add(request_id)
                yield event
        finally:
            self._forget(request_id)

    def _forget(self, request_id: str) -> None:
        with self._lock:
            self._in_flight.pop(request_id, None)
            self._decoding.discard(request_id)
