"""Turns token ids into text that is safe to send: whole characters only, and no part of a stop string."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"  # The bytes of an unfinished character decode to this.
_CONTEXT = 4  # So many tokens are decoded again with each new one, as a tokenizer may drop a first space.


class Detokenizer:
    """Decodes a sliding window, so a token costs the same however long the text is."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._window = list(prompt)
        self._sent = 0  # This many characters of the window's text have been returned.
        self._slide()

    def push(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_REPLACEMENT)
        new, self._sent = whole[self._sent :], max(self._sent, len(whole))
        if new and whole == text:
            self._slide()
        return new

    def flush(self) -> str:
        """Returns what a character that was cut off decodes to."""
        return self._decode(self._window)[self._sent :]

    def _slide(self) -> None:
        # A window that began inside a character could spoil those after it: SentencePiece's byte fallback
        # decodes a run of bytes as a whole or not at all. A character has at most four.
        for size in range(_CONTEXT, _CONTEXT + 4):
            text = self._decode(self._window[-size:])
            if _REPLACEMENT not in text:
                break
        self._window, self._sent = self._window[-size:], len(text)


class StopFilter:
    """Passes text through, holding back any ending that may turn out to begin a stop string.

    Stop strings are sought in what the model wrote, special tokens included, and in the text without them.
    """

    def __init__(self, stop_words: Sequence[str]) -> None:
        self.stopped = False
        self.word = ""  # This stop string has matched.
        self._words = stop_words
        self._written, self._shown = _Search(stop_words), _Search(stop_words)
        self._held = ""

    def push(self, text: str, may_stop: bool = True, special: str = "") -> str:
        """`special` is the spelling of a token that follows `text`, and that is never passed on."""
        if not self._words:
            return text
        self._written.push(text, special, may_stop)
        self._shown.push(text, "", may_stop)
        matched = [search for search in (self._written, self._shown) if search.word]
        self.stopped, self.word = bool(matched), matched[0].word if matched else ""
        held = self._held + text
        safe = len(held) - max(sum(search.is_shown) for search in matched or (self._written, self._shown))
        self._held = "" if matched else held[safe:]
        return held[:safe]

    def flush(self) -> str:
        """Returns what is held back. No stop string can then begin in the text so far."""
        held, self._held = self._held, ""
        self._written, self._shown = _Search(self._words), _Search(self._words)
        return held


class _Search:
    """Keeps the end of a text, from where a stop string begins or may begin."""

    def __init__(self, words: Sequence[str]) -> None:
        self.word = ""  # This stop string has matched.
        self.is_shown: list[bool] = []  # This list and the next have a flag for each character that is kept.
        self._may_begin: list[bool] = []
        self._words = words
        self._kept = ""

    def push(self, shown: str, hidden: str, may_stop: bool) -> None:
        text, words = self._kept + shown + hidden, self._words
        # A stop string may begin with a special token, but not inside one: "end" is not in "<|im_end|>".
        may_begin = self._may_begin + [True] * len(shown) + [at == 0 for at in range(len(hidden))]
        starts = [at for at, is_allowed in enumerate(may_begin) if is_allowed]
        # A match must end in the new text; an earlier one was passed over because of `min_tokens`.
        matches = (
            (at, word)
            for word in words
            if may_stop and word in text
            for at in starts
            if at + len(word) > len(self._kept) and text.startswith(word, at)
        )
        start, self.word = min(matches, default=(-1, ""))
        if not self.word:
            start = next(
                (at for at in starts if any(word.startswith(text[at:]) for word in words)), len(text)
            )
        self._kept, self._may_begin = text[start:], may_begin[start:]
        self.is_shown = (self.is_shown + [True] * len(shown) + [False] * len(hidden))[start:]
