"""How far a tuned model has moved from its original."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specserve.core.errors import ConfigError
from specserve.training.data import Example
from specserve.training.files import FORMAT_VERSION
from specserve.training.target import Target, pad


def check_comparable(original: Target, tuned: Target) -> None:
    if (original.tokenizer.tokens, original.vocab_size) != (tuned.tokenizer.tokens, tuned.vocab_size):
        raise ConfigError(
            f"{tuned.name!r} has another vocabulary than {original.name!r}, so it was not tuned from it"
        )


@torch.no_grad()
def compare(
    original: Target, tuned: Target, before: Sequence[Example], after: Sequence[Example]
) -> dict[str, Any]:
    """`before` and `after` are each model's greedy answers. Token figures are over the original's."""
    sums = torch.zeros(4, dtype=torch.float64)
    for example in before:
        theirs, ours = _log_probs(original, example), _log_probs(tuned, example)
        answer = original.put(example.answer.astype(np.int64))
        figures = [
            functional.kl_div(ours, theirs, reduction="sum", log_target=True),
            (ours.argmax(dim=1) == theirs.argmax(dim=1)).sum(),
            *(functional.nll_loss(model, answer, reduction="sum") for model in (theirs, ours)),
        ]
        sums += torch.stack(figures).cpu()
    tokens = sum(len(example.answer) for example in before)
    divergence, agreement, their_loss, our_loss = (sums / tokens).tolist()
    decode = original.tokenizer.decode
    return {
        "format_version": FORMAT_VERSION,
        "model": tuned.name,
        "original": original.name,
        "dtype": str(tuned.dtype).removeprefix("torch."),
        "prompts": len(before),
        "answer_tokens": tokens,
        "kl_divergence": max(divergence, 0.0),
        "top_1_agreement": agreement,
        "perplexity": {"original": math.exp(their_loss), "tuned": math.exp(our_loss)},
        "changed_answers": [
            {
                "prompt": decode(old.prompt.tolist()),
                "original": decode(old.answer.tolist()),
                "tuned": decode(new.answer.tolist()),
            }
            for old, new in zip(before, after, strict=True)
            if not np.array_equal(old.answer, new.answer)
        ],
    }


def _log_probs(model: Target, example: Example) -> Tensor:
    """[answer tokens, vocabulary]"""
    last, _ = model.states(model.put(pad([example.tokens[:-1]])))
    return functional.linear(last[0, example.prompt_length - 1 :], model.output_layer).float().log_softmax(-1)
