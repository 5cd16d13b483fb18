"""The target's side of a step: one call takes the batch with its drafts, and returns the accepted tokens.

No logits cross this seam. The runner here verifies on the host, and is the oracle for `device_runner.py`.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from specserve.backends.base import Model, Segment
from specserve.core.arrays import Floats
from specserve.core.draft import Draft
from specserve.core.errors import SpecserveError
from specserve.core.runtime import Request, TopLogProbs
from specserve.core.sampling import Sampler, log_prob, top_log_probs
from specserve.core.verify import verify


class RunnerInput(NamedTuple):
    request: Request
    segment: Segment  # It ends with the draft's nodes.
    draft: Draft
    sampler: Sampler
    scored: Sequence[int] = ()  # The first logits are for these tokens of the prompt.


class RunnerOutput(NamedTuple):
    tokens: Sequence[int] = ()  # The middle of a prompt gives none.
    num_accepted: int = 0  # So many of them are draft tokens, whose keys and values now follow the text's.
    log_probs: tuple[float, ...] = ()
    top_log_probs: tuple[TopLogProbs, ...] = ()
    prompt_log_probs: tuple[TopLogProbs, ...] = ()


class ModelRunner(Protocol):
    is_asynchronous: bool  # If so, the host is idle during a pass, and may be given work for `meanwhile`.

    def execute(
        self, batch: Sequence[RunnerInput], meanwhile: Callable[[], None]
    ) -> list[RunnerOutput | SpecserveError]:
        """Runs one pass. An error that is returned ends only its own request."""

    def release_cache(self, kept: Collection[int]) -> None: ...


class HostRunner:
    is_asynchronous = False

    def __init__(self, model: Model) -> None:
        self._model = model

    def execute(
        self, batch: Sequence[RunnerInput], meanwhile: Callable[[], None]
    ) -> list[RunnerOutput | SpecserveError]:
        logits = self._model.forward([each.segment for each in batch])
        outputs: list[RunnerOutput | SpecserveError] = []
        paths: list[list[int]] = []
        for each in batch:
            own, logits = logits[: each.segment.num_logits], logits[each.segment.num_logits :]
            prompts, own, path = own[: len(each.scored)], own[len(each.scored) :], list[int]()
            try:
                output, path = self._verify(each, own) if len(own) else (RunnerOutput(), path)
                outputs.append(output._replace(prompt_log_probs=_score(each, prompts)))
            except SpecserveError as error:
                outputs.append(error)
            paths.append(path)
        self._model.advance(paths)
        return outputs

    def release_cache(self, kept: Collection[int]) -> None:
        self._model.release_cache(kept)

    def _verify(self, job: RunnerInput, logits: Floats) -> tuple[RunnerOutput, list[int]]:
        (tokens, path), request = verify(logits, job.draft, job.sampler), job.request
        if path != list(range(len(path))):
            start = job.segment.end - len(job.draft)
            self._model.move_slots(job.segment.block_table, [start + node for node in path], start)
        if not request.return_log_probs:
            return RunnerOutput(tokens, len(path)), path
        rows = [logits[0], *(logits[node + 1] for node in path)][: len(tokens)]
        top = tuple(top_log_probs(row, request.top_log_probs) for row in rows if request.top_log_probs)
        return RunnerOutput(tokens, len(path), tuple(map(log_prob, rows, tokens)), top), path


def _score(job: RunnerInput, logits: Floats) -> tuple[TopLogProbs, ...]:
    count = job.request.prompt_log_probs
    return tuple(
        ((token, log_prob(row, token)), *(top_log_probs(row, count) if count else ()))
        for token, row in zip(job.scored, logits, strict=True)
    )
