"""From token ids to text that is safe to send: whole characters only, and no part of a stop string."""

from collections.abc import Callable, Sequence

_REPLACEMENT = "\ufffd"  # what the bytes of an unfinished character decode to
_CONTEXT = 4  # tokens decoded again with each new one, as a tokenizer may drop a text's first space


class Detokenizer:
    """Decodes a sliding window, so a token costs the same however long the text is."""

    def __init__(self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int]) -> None:
        self._decode = decode
        self._window = list(prompt)
        self._sent = 0  # characters of the window's text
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
        """What a character that was cut off decodes to."""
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
    """Passes text through, holding back any ending that may turn out to begin a stop string."""

    def __init__(self, stop_words: Sequence[str]) -> None:
        self.stopped = False
        self._words = stop_words
        self._held = ""

    def push(self, text: str, may_stop: bool = True) -> str:
        if not self._words:
            return text
        held = self._held + text
        # A match must end in the new text; an earlier one was passed over because of `min_tokens`.
        found = [held.find(word, max(0, len(self._held) - len(word) + 1)) for word in self._words if may_stop]
        if starts := [start for start in found if start >= 0]:
            self.stopped, self._held = True, ""
            return held[: min(starts)]
        safe = next(
            (at for at in range(len(held)) if any(word.startswith(held[at:]) for word in self._words)),
            len(held),
        )
        self._held = held[safe:]
        return held[:safe]

    def flush(self) -> str:
        return self._held
