"""Describes tokens and their log-probabilities, as OpenAI's API does."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from specserve.core.runtime import TopLogProbs
from specserve.frontend.text import Detokenizer
from specserve.models.tokenizer import Tokenizer

Entries = tuple[dict[str, Any], ...]
Scores = Sequence[tuple[int, float | None]]  # A token comes first, and then the best ones in its place.


def describe(tokenizer: Tokenizer, tokens: Iterable[Scores], offsets: Iterable[int]) -> Entries:
    """`offsets` says where each token begins in its text. Tokens beyond its end are left out."""
    token_bytes = tokenizer.token_bytes("top_log_probs")

    def entry(token: int, value: float | None) -> dict[str, Any]:
        raw = token_bytes.decode_bytes([token])
        return {"id": token, "token": raw.decode(errors="replace"), "bytes": list(raw), "logprob": value}

    return tuple(
        entry(*own) | {"text_offset": at, "top_logprobs": [entry(*other) for other in top]}
        for at, (own, *top) in zip(offsets, tokens, strict=False)
    )


def describe_prompt(
    tokenizer: Tokenizer, ids: list[int], text: str, scores: Sequence[TopLogProbs]
) -> Entries:
    """Nothing comes before the first token, so it has no probability."""
    return describe(tokenizer, [[(ids[0], None)], *scores], _offsets(tokenizer, ids, text))


def _offsets(tokenizer: Tokenizer, ids: list[int], text: str) -> Iterator[int]:
    """A special token takes room only where the text spells it out."""
    detokenizer, offset = Detokenizer(tokenizer.decode, []), 0
    for token in ids:
        yield offset
        special = tokenizer.special_spellings.get(token, "")
        offset += len(detokenizer.push(token)) + (len(special) if text.startswith(special, offset) else 0)
