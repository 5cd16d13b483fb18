"""XGrammar as NVIDIA's backend drives it. llguidance stands in for its grammars, without its faults."""

import json
from pathlib import Path

import numpy as np
from llguidance import LLMatcher, LLTokenizer

_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Vocabulary:
    def __init__(self, path):
        info = json.loads(Path(path).read_bytes())
        self.stop_ids, self.has_text = (
            info["stop_token_ids"],
            np.array(list(map(bool, info["encoded_vocab"]))),
        )
        self.tokenizer = LLTokenizer(info["tokenizer_str"], eos_token=self.stop_ids[0])


class Matcher:
    """It starts anew with each call, is told only the last token of a step, and masks only the first."""

    def __init__(self, vocabulary, kind, text):
        if kind == b"regex":
            grammar = LLMatcher.grammar_from_regex(text.decode())
        else:
            assert kind == b"json_schema"
            grammar = LLMatcher.grammar_from_json_schema(text.decode(), defaults=_LAYOUT)
        self._vocabulary, self._matcher = vocabulary, LLMatcher(vocabulary.tokenizer, grammar)
        self._has_stopped = False

    def accept(self, token):
        self._has_stopped = token in self._vocabulary.stop_ids
        assert self._has_stopped or self._matcher.consume_token(token)

    def allowed(self, size):
        assert not self._has_stopped, "The matcher has accepted a stop token. This ends every request."
        assert not self._matcher.is_error(), self._matcher.get_error()
        mask = np.zeros(size, bool)
        bits = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        ids = np.flatnonzero(bits[: len(self._vocabulary.has_text)])
        mask[ids] = self._vocabulary.has_text[ids]
        mask[self._vocabulary.stop_ids] = self._matcher.is_accepting()
        return mask
