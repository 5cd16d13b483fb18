"""The `ModelRunner` of the torch backend. It describes the drafts to the device, and waits for it once."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from specserve.backends.batch import Batch
from specserve.backends.torch.device import ROW_COUNTS, pad, row_count
from specserve.backends.torch.model import TorchModel
from specserve.backends.torch.sampling import describe, mask_bits, ragged
from specserve.backends.torch.verify import DEAD_END, NO_TOKEN, Verifier
from specserve.core.arrays import Array
from specserve.core.errors import SpecserveError
from specserve.core.options import MAX_TOP_LOG_PROBS
from specserve.core.runtime import TopLogProbs
from specserve.core.sampling import NOT_FINITE
from specserve.engine.runner import RunnerInput, RunnerOutput


@dataclass
class _Rows:
    """A pass's rows that have logits. A job has those that score its prompt, its root, and its nodes."""

    size: int  # with the padding
    lines: list[tuple[int, int, int, int, int]] = field(default_factory=list)  # as `Verifier` has them
    roots: list[int] = field(default_factory=list)  # for each job, even one that has none
    branches: dict[int, tuple[int, ...]] = field(default_factory=dict)
    masks: dict[int, Array | None] = field(default_factory=dict)
    asked: dict[int, int] = field(default_factory=dict)

    def add(self, number: int, job: RunnerInput) -> None:
        lines, sampler = self.lines, job.sampler
        for token in job.scored:
            self.asked[len(lines)] = token
            lines.append((number, self.size, 0, NO_TOKEN, len(lines)))
        self.roots.append(root := len(lines))
        if job.segment.num_logits == len(job.scored):
            return
        lines.append((number, number, 0, NO_TOKEN, root))
        for token, parent in zip(job.draft.tokens, job.draft.parents, strict=True):
            lines.append((number, number, lines[root + 1 + parent][2] + 1, token, root + 1 + parent))
        if job.request.return_log_probs:
            self.asked |= dict.fromkeys(range(root, len(lines)), -1)
        if sampler.changes_logits(()):
            self.branches[root], self.masks[root] = (), sampler.allowed(())
            for row in range(root + 1, len(lines)):
                self._follow(row, job)

    def _follow(self, row: int, job: RunnerInput) -> None:
        """A node that has no mask in time is never accepted, though its parent may pick its token."""
        *head, token, parent = self.lines[row]
        above = self.masks.get(parent)
        branch = (*self.branches[parent], token) if parent in self.branches else None
        if branch and (above is None or above[token]) and job.sampler.can_pick(branch):
            self.branches[row], self.masks[row] = branch, job.sampler.allowed(branch)
        else:
            self.lines[row] = (head[0], head[1], head[2], NO_TOKEN, parent)


class DeviceRunner:
    is_asynchronous = True

    def __init__(self, model: TorchModel) -> None:
        self._model, self._device, self._verifier = model, model.device, Verifier(model)
        self._no_probs = torch.zeros(model.vocab_size, device=model.device.name)

    def execute(
        self, batch: Sequence[RunnerInput], meanwhile: Callable[[], None]
    ) -> list[RunnerOutput | SpecserveError]:
        flat, hidden = self._model.launch([each.segment for each in batch])
        rows, jobs = _Rows(len(hidden)), [each for each in batch if each.segment.num_logits]
        if is_guided := any(each.sampler.grammar for each in jobs):  # Masks may keep the events waiting.
            meanwhile()
        for number, job in enumerate(jobs):
            rows.add(number, job)
        # Even a pass without logits is waited for, or a prompt's would all be queued ahead of other work.
        ends, *asked = (
            self._verify(jobs, rows, flat, hidden) if jobs else [self._device.fetch(self._no_probs[:0])]
        )
        if not is_guided:
            meanwhile()
        self._device.wait()
        listed = zip(rows.asked, *(each.tolist() for each in asked), strict=True)
        log_probs = {row: tuple(zip(ids, values, strict=True)) for row, ids, values in listed}
        results = map(partial(_result, log_probs), jobs, rows.roots, ends.tolist())
        found = [next(results) if each.segment.num_logits else (RunnerOutput(), []) for each in batch]
        self._model.advance([path for _, path in found])
        return [output for output, _ in found]

    def release_cache(self, kept: Collection[int]) -> None:
        self._model.release_cache(kept)

    def _verify(self, jobs: Sequence[RunnerInput], rows: _Rows, flat: Batch, hidden: Tensor) -> list[Array]:
        wants_top = any(each.request.top_log_probs or each.request.prompt_log_probs for each in jobs)
        run = self._device.replay if rows.size in ROW_COUNTS else self._device.call
        inputs = self._inputs(jobs, rows, flat) | {"hidden": hidden}
        ends, *asked = run(self._verifier, inputs, MAX_TOP_LOG_PROBS * wants_top)
        return list(
            map(self._device.fetch, [ends[: len(jobs)], *(each[: len(rows.asked)] for each in asked)])
        )

    def _inputs(self, jobs: Sequence[RunnerInput], rows: _Rows, flat: Batch) -> dict[str, Array | Tensor]:
        size, vocab_size, own = rows.size, self._model.vocab_size, len(rows.lines)
        lines = [*rows.lines, *((0, size, 0, NO_TOKEN, row) for row in range(own, size))]
        inputs: dict[str, Array | Tensor] = {"rows": np.fromiter(chain(*lines), np.int64).reshape(size, -1)}
        inputs |= describe([each.sampler for each in jobs], size)
        if rows.masks:
            inputs |= mask_bits([rows.masks.get(row) for row in range(own)], size, vocab_size)
        if "histories" in inputs:
            branches = [rows.branches.get(row, ()) for row in range(size)]
            inputs["branches"] = ragged(branches, vocab_size)[:size]
        if flat.ancestors.shape[1] and flat.ancestors.any():
            slots = flat.slot_mapping[flat.logits_indices].tolist() + [self._model.spare_slot] * (size - own)
            places = [rows.roots[line[0]] + line[2] if line[2] else row for row, line in enumerate(lines)]
            inputs["moves"] = np.array([slots, [slots[place] for place in places]])
        if rows.asked:
            inputs["asked"] = pad(np.array([*rows.asked.items()]), row_count(len(rows.asked))).T
        if any(each.draft.probs for each in jobs):
            drafted, tests = [self._no_probs] * size, np.full((size, 2), -1.0)
            for job, root in zip(jobs, rows.roots, strict=True):
                for node, probs in enumerate(job.draft.probs):
                    drafted[root + node] = probs
                    tests[root + node] = job.draft.tokens[node], job.sampler.rng.random()
            inputs |= {"drafted": torch.stack(drafted), "tests": tests}
        return inputs


def _result(
    log_probs: dict[int, TopLogProbs], job: RunnerInput, root: int, end: Sequence[int]
) -> tuple[RunnerOutput | SpecserveError, list[int]]:
    """`end` is the last accepted row and its pick. A row has its token's log-probability first."""
    request, draft = job.request, job.draft
    scored = tuple(
        log_probs[n][: 1 + (request.prompt_log_probs or 0)] for n in range(root - len(job.scored), root)
    )
    if job.segment.num_logits == len(scored):
        return RunnerOutput(prompt_log_probs=scored), []
    node, path = end[0] - root - 1, list[int]()
    while node >= 0:
        path, node = [node, *path], draft.parents[node]
    tokens = [*(draft.tokens[node] for node in path), end[1]]
    count = next((at for at, token in enumerate(tokens, 1) if job.sampler.ends_at(token)), len(tokens))
    tokens, path = tokens[:count], path[:count]
    if tokens[-1] < 0:
        return job.sampler.dead_end() if tokens[-1] == DEAD_END else SpecserveError(NOT_FINITE), []
    own = [log_probs[root + 1 + node] for node in [-1, *path][:count] if request.return_log_probs]
    top = tuple(each[1 : 1 + request.top_log_probs] for each in own if request.top_log_probs)
    return RunnerOutput(tokens, len(path), tuple(each[0][1] for each in own), top, scored), path
