"""What an answer may hold beside its text, and the grammar that keeps it to that shape."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from specserve.core.runtime import Thinking, ToolSchema
from specserve.frontend.chat import tagged
from specserve.frontend.chat.formats import NAME, CallFormat
from specserve.frontend.chat.parameters import Parameter, parameters_of

_TAG_OR_SPACE = re.compile(r"(<[^<>]+>|\[[A-Z_]+\]|\n)")
_TERMINALS = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,2}/", r"GAP: /\n{1,2}/"]


@dataclass(frozen=True)
class Calls:
    """The calls that an answer may make."""

    format: CallFormat
    added_ids: Mapping[str, int]  # the tokenizer's added tokens
    tools: tuple[ToolSchema, ...]
    is_required: bool
    is_parallel: bool

    @property
    def opening_id(self) -> int | None:
        return self.added_ids.get(self.format.opening)

    @property
    def heads(self) -> dict[str, int]:
        """Maps each text that comes just before a call's arguments to the index of its tool."""
        tools = enumerate(self.tools)
        return {head.replace(NAME, tool.name): index for index, tool in tools for head in self.format.heads}

    @cached_property
    def parameters(self) -> list[list[Parameter]]:
        """Each tool's, in a format with tags."""
        return parameters_of(self.tools)

    @property
    def schemas(self) -> tuple[ToolSchema, ...]:
        """The rules call these by their places."""
        if not self.format.is_tagged:
            return self.tools
        return tuple(each.schema for listed in self.parameters for each in listed if each.schema)

    def rules(self, text: str) -> list[str]:
        """Returns the Lark for `answer`. `text` is the rule for an answer without calls."""
        form, spell = self.format, self._spell
        arguments, numbers = [f"@tool_{index}" for index in range(len(self.tools))], count()
        if form.is_tagged:
            arguments = [tagged.rule(each, numbers) for each in self.parameters]
        call = " | ".join(f"{spell(head)} {arguments[index]}" for head, index in self.heads.items())
        more = f"({spell(form.separator)} call)*" if form.separator and self.is_parallel else ""
        rules = [
            f"call: ({call}) {spell(form.tail)}",
            f"calls: {spell(form.first)} call {more} {spell(form.closing)}",
            *[tagged.TEXT_RULE] * form.is_tagged,
        ]
        opening = spell(form.opening) if self.opening_id is not None or not form.is_bare else ""
        if self.is_required:
            return [*rules, f"answer: SPACE? {opening}{'?' * bool(form.is_bare and opening)} calls"]
        if text != "TEXT":  # Models begin with a line break, which must not decide between the two.
            return [*rules, f"answer: GAP? ({text} | {opening} calls)"]
        if self.opening_id is not None:
            answers = [f"{text} {opening} calls"]
        else:
            # A lazy lexeme ends at its first match, so no text can hold the opening and go on as text.
            rules.append(f"lead[lazy]: TEXT {json.dumps(form.opening)}")
            answers = ["lead calls"]
        if form.is_bare:
            rules.append(f"PROSE: TEXT & ~(({' | '.join(map(_literal, self.heads))}) TEXT)")
            return [*rules, f"answer: PROSE | {f'PROSE {opening} calls | ' * bool(opening)}calls"]
        if form.may_be_empty:
            rules.append(f"WORDS: /(?s:\\s{{0,2}}\\S.*)/ & ~(TEXT {_literal(form.opening)} TEXT)")
            answers.append(f"lead {spell(form.first + form.closing.strip())} WORDS")
        return [*rules, f"answer: {' | '.join([text, *answers])}"]

    def _spell(self, text: str) -> str:
        pieces = filter(None, _TAG_OR_SPACE.split(text))
        return " ".join(
            "SPACE?"
            if piece == "\n"
            else _token(self.added_ids[piece])
            if piece in self.added_ids
            else _literal(piece)
            for piece in pieces
        )


@dataclass(frozen=True)
class Shape:
    """An answer is reasoning, then text, then calls. Any of them may be missing."""

    thinking: Thinking | None = None
    calls: Calls | None = None
    has_guide: bool = False

    def frame(self) -> str:
        """Returns the `Request`'s frame. It is empty where the guide alone, or nothing, constrains."""
        if not (self.calls or (self.thinking and self.has_guide)):
            return ""
        text, start = "@guide" if self.has_guide else "TEXT", "answer"
        if thinking := self.thinking:
            rest = f"TEXT {_token(thinking.close_id)}"
            start = f"{rest} answer" if thinking.is_open else f"({_token(thinking.open_id)} {rest})? answer"
        rules = self.calls.rules(text) if self.calls else [f"answer: {text}"]
        return "\n".join([f"start: {start}", *rules, *_TERMINALS])


def _token(token_id: int) -> str:
    return f"<[{token_id}]>"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
