"""Reads tool calls as they are written. The frame has made sure that they are well formed."""

import re
import secrets

from specserve.frontend.chat.shape import Calls
from specserve.frontend.chat.tagged import TaggedArguments
from specserve_client.messages import ToolCall


class CallReader:
    """It gets the text that follows the opening, with special tokens spelt out."""

    def __init__(self, calls: Calls) -> None:
        self.count = 0
        self._calls, self._heads = calls, calls.heads
        form = calls.format
        self._empty = re.sub(r"\s", "", form.first + form.closing) if form.may_be_empty else None
        self._between = ""  # This text has come since the last call's arguments.
        self._arguments: _JsonArguments | TaggedArguments | None = None

    @property
    def is_empty(self) -> bool:
        """True once the model has closed its list without a call."""
        return not self.count and "".join(self._between.split()) == self._empty

    def push(self, character: str) -> ToolCall | None:
        if self._arguments and self._arguments.is_open:
            text = self._arguments.push(character)
            return ToolCall(self.count - 1, "", "", text) if text else None
        self._between += character
        if heads := [head for head in self._heads if self._between.endswith(head)]:
            # One name may be the end of another.
            calls, index = self._calls, self._heads[max(heads, key=len)]
            self.count, self._between = self.count + 1, ""
            self._arguments = (
                TaggedArguments(calls.parameters[index]) if calls.format.is_tagged else _JsonArguments()
            )
            return ToolCall(self.count - 1, f"call_{secrets.token_hex(12)}", calls.tools[index].name, "")
        return None


class _JsonArguments:
    """Passes one call's arguments on, and finds their end."""

    def __init__(self) -> None:
        self.is_open = True
        self._depth, self._is_in_string, self._is_escaped = 0, False, False

    def push(self, character: str) -> str:
        if self._is_escaped:
            self._is_escaped = False
        elif self._is_in_string:
            self._is_escaped, self._is_in_string = character == "\\", character != '"'
        else:
            self._is_in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            self.is_open = self._depth > 0
        return character
