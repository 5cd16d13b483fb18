"""Sorts an answer's tokens into reasoning, text and tool calls, and cuts the text at a stop string."""

from collections.abc import Sequence
from typing import NamedTuple

from specserve.frontend.chat.calls import CallReader
from specserve.frontend.chat.shape import Calls, Shape
from specserve.frontend.inputs import Inputs
from specserve.frontend.text import Detokenizer, StopFilter
from specserve.models.tokenizer import Tokenizer
from specserve_client.messages import ToolCall, join_calls


class Parts(NamedTuple):
    reasoning: str
    text: str
    tool_calls: tuple[ToolCall, ...]


class Answer:
    """Stop strings are sought only in the text, so they cut neither the reasoning nor a call."""

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int], shape: Shape, inputs: Inputs) -> None:
        self.stops = StopFilter(inputs.stop_words)
        self.num_reasoning_tokens = 0
        self.num_characters = 0  # It counts those that are held back too.
        self._tokenizer, self._shape, self._is_separate = tokenizer, shape, inputs.separate_reasoning
        self._detokenizer = Detokenizer(tokenizer.decode, context)
        self._thinking = shape.thinking  # It becomes None once the answer has got past its reasoning.
        self._is_reasoning = bool(shape.thinking and shape.thinking.is_open)
        self._gap = (
            2 if shape.has_guide and shape.calls else 0
        )  # So many line breaks are no part of the text.
        self._reader: CallReader | None = None
        self._possible = shape.calls  # It becomes None once the model has said that it needs no tool.
        self._is_at_start = True
        self._may_stop = False
        self._held = ""  # What follows may show that this is no part of the text.
        self._reasoning = self._text = ""
        self._calls: list[ToolCall] = []

    @property
    def has_calls(self) -> bool:
        return bool(self._reader and self._reader.count)

    def push(self, token: int, is_stop: bool, may_stop: bool) -> None:
        thinking, calls = self._thinking, self._possible
        special = self._tokenizer.special_spellings.get(token, "")
        self._may_stop = may_stop
        if is_stop:
            self.finish(special)
        elif thinking and token == (thinking.close_id if self._is_reasoning else thinking.open_id):
            self._switch_reasoning(token)
        elif calls and token == calls.opening_id and not (self._is_reasoning or self._reader):
            self._write(self._restart())
            self._held, self._reader, self._thinking = "", CallReader(calls), None
        else:
            self.num_reasoning_tokens += self._is_reasoning
            self._write(self._detokenizer.push(token), special)

    def finish(self, special: str = "") -> None:
        self._write(self._restart())
        self._show(self._held, "" if self._is_reasoning or self._reader else special)
        self._held = ""
        if not self.stops.stopped:
            self._text += self.stops.flush()

    def take(self) -> Parts:
        """Returns what is new, and safe to send."""
        parts = Parts(self._reasoning, self._text, join_calls(self._calls))
        self._reasoning, self._text, self._calls = "", "", []
        return parts

    def _switch_reasoning(self, marker: int) -> None:
        self._write(self._restart())
        if not self._is_separate:
            self._text += self._held + self._tokenizer.decode([marker])
        elif self._is_reasoning and (self._shape.calls or not self._shape.has_guide):
            self._gap = 2
        self._held, self._is_reasoning = "", not self._is_reasoning
        if not self._is_reasoning:
            self._thinking = None

    def _restart(self) -> str:
        """Returns the rest of a character that a marker has cut off. The next part is a text of its own."""
        rest, self._detokenizer = self._detokenizer.flush(), Detokenizer(self._tokenizer.decode, [])
        return rest

    def _write(self, text: str, special: str = "") -> None:
        self.num_characters += len(text)
        if self._reader:
            self._read_calls(self._reader, text + special)
        elif not self._is_reasoning:
            self._write_text(text, special)
        elif self._is_separate:
            self._reasoning += text
        else:
            self._text += text

    def _write_text(self, text: str, special: str) -> None:
        while self._gap and text:
            self._gap, text = (self._gap - 1, text[1:]) if text[0] == "\n" else (0, text)
        text, self._held = self._held + text, ""
        if self._thinking and not (text.strip() or special):  # The reasoning may still open.
            self._held = text
            return
        self._thinking = None
        safe, start = self._find_call(calls, text) if (calls := self._possible) else (len(text), None)
        self._show(text[:safe], special)
        if start is None:
            self._held = text[safe:]
        elif calls and not self.stops.stopped:
            self._reader = CallReader(calls)
            self._read_calls(self._reader, text[start:])

    def _find_call(self, calls: Calls, text: str) -> tuple[int, int | None]:
        """Returns how much is surely text, and where the calls begin. White space between is neither."""
        end, start = len(text), None
        if calls.format.is_bare or (self._shape.has_guide and calls.opening_id is None):
            # Such a call is the whole answer.
            starts = tuple(calls.heads) if calls.format.is_bare else (calls.format.opening,)
            rest = text.lstrip() if calls.is_required else text
            if self._is_at_start and rest.startswith(starts):
                return 0, 0
            self._is_at_start = self._is_at_start and any(each.startswith(rest) for each in starts)
            end = 0 if self._is_at_start else end
        elif calls.opening_id is None:
            opening = calls.format.opening
            if (found := text.find(opening)) >= 0:
                end, start = found, found + len(opening)
            else:
                end -= max(size for size in range(len(opening)) if text.endswith(opening[:size]))
        return len(text[:end].rstrip()), start

    def _read_calls(self, reader: CallReader, text: str) -> None:
        self._text += self.stops.flush()
        for at, character in enumerate(text, 1):
            if piece := reader.push(character):
                self._calls.append(piece)
            elif reader.is_empty:
                self._reader, self._possible, self._gap = None, None, 2
                return self._write_text(text[at:], "")

    def _show(self, text: str, special: str) -> None:
        if not self.stops.stopped:
            self._text += self.stops.push(text, self._may_stop, special)
