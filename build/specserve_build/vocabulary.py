"""The target's vocabulary as XGrammar reads it in NVIDIA's backend, for guided decoding."""

import json
from typing import NamedTuple

from specserve.core.config import Config
from specserve.models.checkpoint import Checkpoint
from specserve.models.tokenizer import Tokenizer

_BYTE_DECODERS = {"ByteLevel", "ByteFallback"}  # With any other, XGrammar takes a token's name for its text.


class Vocabulary(NamedTuple):
    """The fields are the keys of the file at `xgrammar_tokenizer_info_path`."""

    encoded_vocab: list[str]
    tokenizer_str: str
    stop_token_ids: list[int]


def read_vocabulary(config: Config, checkpoint: Checkpoint, size: int) -> Vocabulary | None:
    """Returns None for a model whose answers XGrammar cannot guide."""
    tokenizer = Tokenizer(checkpoint, config.chat_template)
    description, eos_ids = tokenizer.for_grammars()[0], checkpoint.eos_ids(config.chat_template)
    decoder = json.loads(description)["decoder"] or {}
    if not eos_ids or _BYTE_DECODERS.isdisjoint(
        each.get("type") for each in decoder.get("decoders", [decoder])
    ):
        return None
    # XGrammar never allows an empty token. By its name, it would allow a control token inside a string.
    tokens = tokenizer.tokens | dict.fromkeys(tokenizer.special_ids.values(), "")
    return Vocabulary([tokens.get(index, "") for index in range(size)], description, sorted(eos_ids))
