"""The training loop. Its schedule follows the share of the budget that is spent, so it ends on time."""

import io
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from specserve.core.errors import ConfigError, one_line
from specserve.core.files import write_whole
from specserve.training.acceptance import measure
from specserve.training.data import Data, endless
from specserve.training.student import Student

_BATCHES_A_STEP = 2  # A batch holds examples of one length, and so mostly of one task.
_WARM_UP, _DECAY = 0.02, 0.7  # shares of the run
_MEASURE_AT = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4)
_SECONDS_BETWEEN_SAVES = 60


@dataclass(frozen=True)
class Schedule:
    seconds: float
    steps: int | None
    learning_rate: float
    batch_tokens: int
    seed: int


@dataclass
class Spent:
    steps: int = 0
    seconds: float = 0.0
    answer_tokens: int = 0
    curve: list[dict[str, Any]] = field(default_factory=list)  # held-out results along the way


def fit(
    student: Student,
    data: Data,
    schedule: Schedule,
    before: Spent,
    checkpoint: Path,
    show: Callable[[float, str], None],
) -> Spent:
    """`before` has gone into the student as it comes. A checkpoint replaces both."""
    optimisers = student.optimisers(schedule.learning_rate)
    rates = [optimiser.defaults["lr"] for optimiser in optimisers]
    weights = [weight for optimiser in optimisers for weight in optimiser.param_groups[0]["params"]]
    spent = _restore(checkpoint, weights, optimisers) if checkpoint.exists() else before
    batches = endless(data.examples, schedule.batch_tokens // _BATCHES_A_STEP, schedule.seed)
    stream = islice(batches, spent.steps * _BATCHES_A_STEP, None)
    began, saved = time.monotonic() - spent.seconds, time.monotonic()

    def progress() -> float:
        return spent.steps / schedule.steps if schedule.steps else spent.seconds / schedule.seconds

    if spent.steps:
        show(progress(), f"resumed after step {spent.steps:,}")
    while (done := progress()) < 1:
        for optimiser, rate in zip(optimisers, rates, strict=True):
            optimiser.param_groups[0]["lr"] = rate * min(0.05 + done / _WARM_UP, 1, (1 - done) / _DECAY)
        for examples in islice(stream, _BATCHES_A_STEP):
            (student.loss(student.batch(examples), done) / schedule.batch_tokens).backward()  # type: ignore[no-untyped-call]
            spent.answer_tokens += sum(len(example.answer) for example in examples)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
        spent.steps, spent.seconds = spent.steps + 1, time.monotonic() - began

        is_milestone = any(done < share <= progress() < 1 for share in _MEASURE_AT)
        if is_milestone:
            results = measure(student.ranks(data.held_out, schedule.batch_tokens), student.heads.depth)
            spent.curve.append({"trained_tokens": spent.answer_tokens, **results["tokens_per_pass"]})
        if is_milestone or time.monotonic() - saved > _SECONDS_BETWEEN_SAVES or progress() >= 1:
            _save(checkpoint, weights, optimisers, spent)
            saved = time.monotonic()
        latest = f", {spent.curve[-1]['tree_5']:.2f} tokens per pass" if spent.curve else ""
        show(progress(), f"step {spent.steps:,}, {spent.answer_tokens:,} answer tokens{latest}")
    return spent


def _save(path: Path, weights: list[Tensor], optimisers: list[Optimizer], spent: Spent) -> None:
    if not all(weight.isfinite().all() for weight in weights):
        raise ConfigError("training diverged; begin again in a new folder, with a lower --learning-rate")
    state = {
        "weights": [weight.detach() for weight in weights],
        "optimisers": [optimiser.state_dict() for optimiser in optimisers],
        "spent": asdict(spent),
    }
    torch.save(state, buffer := io.BytesIO())
    write_whole(path, buffer.getvalue())


def _restore(path: Path, weights: list[Tensor], optimisers: list[Optimizer]) -> Spent:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # zip, pickle and torch each raise their own errors.
        raise ConfigError(f"cannot read {path}; delete it to train afresh: {one_line(error):.120}") from None
    for weight, stored in zip(weights, state["weights"], strict=True):
        weight.data.copy_(stored)
    for optimiser, stored in zip(optimisers, state["optimisers"], strict=True):
        optimiser.load_state_dict(stored)
    return Spent(**state["spent"])
