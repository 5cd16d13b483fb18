"""Verifies a pass's drafts where its logits are. `core.verify` is the oracle.

Every row picks its token, as plain decoding would there. A node is accepted if its parent is, and has picked
it. So a job's deepest accepted row and that row's pick are all that the host needs.
"""

from functools import partial

import torch
from torch import Tensor

from specserve.backends.torch.device import Tensors
from specserve.backends.torch.model import TorchModel
from specserve.backends.torch.sampling import Options
from specserve.core.methods import MAX_DRAFT_TOKENS

DEAD_END, NOT_FINITE, NO_TOKEN = -1, -2, -3  # The first two are picks, and no pick equals the third.
_CHUNK = 64  # So many rows are sampled at a time, since each takes several copies of the vocabulary.


class Verifier:
    def __init__(self, model: TorchModel) -> None:
        self._model = model

    def __call__(self, inputs: Tensors, num_top: int) -> list[Tensor]:
        """Gives each job's last row and its pick, and then any log-probabilities with their best ids.

        | Input | Holds for each row |
        | hidden | its state |
        | rows | its job; its job again, or one past all if it is in no draft; its depth, token and parent |
        | moves | if any draft is no chain: its physical slot, and the one that it takes if accepted |
        | masks, branches | see `Options.scores` |
        | drafted, tests | if any draft was drawn: its child's distribution; that child, and a uniform draw |
        | asked | for those rows alone that need log-probabilities: the row, and a token if not its pick |
        """
        model, (jobs, owners, depths, tokens, parents) = self._model, inputs["rows"].T
        logits, rows = model.logits(inputs["hidden"]), torch.arange(len(jobs), device=jobs.device)
        pick = partial(
            _pick, Options(inputs, model.vocab_size, model.net.gumbel), inputs, logits, jobs, depths
        )
        picks = torch.cat([pick(slice(start, start + _CHUNK)) for start in range(0, len(jobs), _CHUNK)])
        is_accepted = (picks[parents] == tokens) | (parents == rows)
        for _ in range(
            (min(len(jobs), MAX_DRAFT_TOKENS) - 1).bit_length()
        ):  # Each turn looks twice as far up.
            is_accepted, parents = is_accepted & is_accepted[parents], parents[parents]
        last = rows.new_zeros(len(jobs) + 1).scatter_reduce(0, owners, rows * is_accepted, "amax")[:-1]
        if "moves" in inputs:
            model.move(inputs["moves"][0], inputs["moves"][1].masked_fill(~is_accepted, model.spare_slot))
        found = [torch.stack([last, picks[last]], dim=1).int()]
        if "asked" in inputs:
            asked, given = inputs["asked"]
            own = torch.where(given < 0, picks[asked], given)
            chunks = zip(torch.split(asked, _CHUNK), torch.split(own, _CHUNK), strict=True)
            parts = [_log_probs(logits[some], ids, num_top) for some, ids in chunks]
            found += map(torch.cat, zip(*parts, strict=True))
        return found


def _log_probs(logits: Tensor, own: Tensor, num_top: int) -> tuple[Tensor, Tensor]:
    best = logits.sort(dim=-1, descending=True, stable=True)[1] if num_top else own[:, None]
    ids = torch.cat([own.clamp(min=0)[:, None], best[:, :num_top]], dim=1)
    return ids.int(), logits.float().log_softmax(-1).gather(1, ids)


def _pick(
    options: Options, inputs: Tensors, logits: Tensor, jobs: Tensor, depths: Tensor, rows: slice
) -> Tensor:
    jobs, (masks, branches) = (
        jobs[rows],
        (inputs[n][rows] if n in inputs else None for n in ("masks", "branches")),
    )
    scores, best = options.scores(logits[rows], jobs, masks, branches)
    if options.is_sampled:
        scores = options.log_weights(scores, jobs)
        if "drafted" in inputs:
            scores = _reject(scores, inputs["drafted"][rows], *inputs["tests"][rows].T[..., None])
        scores = scores + options.noise(jobs, depths[rows])
    picks = scores.argmax(-1).masked_fill(~best.isfinite(), NOT_FINITE)
    return picks.masked_fill(best == -torch.inf, DEAD_END)


def _reject(log_weights: Tensor, draft_probs: Tensor, children: Tensor, uniforms: Tensor) -> Tensor:
    """Leaves a row only its child if that passes the test, and else the residual. Matching follows."""
    target_probs, has_child, children = log_weights.softmax(-1), children >= 0, children.long().clamp(min=0)
    passes = uniforms * draft_probs.gather(1, children) < target_probs.gather(1, children)
    residual = (target_probs - draft_probs).clamp(min=0)
    # The residual can be all 0 only by rounding.
    log_weights = torch.where(has_child & (residual.amax(-1, keepdim=True) > 0), residual.log(), log_weights)
    only_child = torch.full_like(log_weights, -torch.inf).scatter_(1, children, 0)
    return torch.where(has_child & passes, only_child, log_weights)
