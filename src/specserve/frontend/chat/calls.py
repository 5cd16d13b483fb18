"""Reads tool calls as they are written. The frame has made sure that they are well formed."""

import re
import secrets

from specserve.frontend.chat.shape import Calls
from specserve_client.messages import ToolCall


class CallReader:
    """It gets the text that follows the opening, with special tokens spelt out."""

    def __init__(self, calls: Calls) -> None:
        self.count = 0
        self._names = {head: calls.tools[index].name for head, index in calls.heads.items()}
        form = calls.format
        self._empty = re.sub(r"\s", "", form.first + form.closing) if form.may_be_empty else None
        self._between = ""  # This text has come since the last call's arguments.
        self._depth, self._is_in_arguments, self._is_in_string, self._is_escaped = 0, False, False, False

    @property
    def is_empty(self) -> bool:
        """True once the model has closed its list without a call."""
        return not self.count and "".join(self._between.split()) == self._empty

    def push(self, character: str) -> ToolCall | None:
        if self._is_in_arguments:
            self._follow(character)
            return ToolCall(self.count - 1, "", "", character)
        self._between += character
        if heads := [head for head in self._names if self._between.endswith(head)]:
            self.count += 1
            self._between, self._is_in_arguments = "", True
            name = self._names[max(heads, key=len)]  # One name may be the end of another.
            return ToolCall(self.count - 1, f"call_{secrets.token_hex(12)}", name, "")
        return None

    def _follow(self, character: str) -> None:
        if self._is_escaped:
            self._is_escaped = False
        elif self._is_in_string:
            self._is_escaped, self._is_in_string = character == "\\", character != '"'
        else:
            self._is_in_string = character == '"'
            self._depth += (character == "{") - (character == "}")
            self._is_in_arguments = self._depth > 0
