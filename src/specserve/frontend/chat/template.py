"""Writes a conversation as a prompt, and makes up for what the model's template leaves out."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby, takewhile
from typing import Any, NamedTuple

from specserve.core.errors import InvalidRequest
from specserve.core.options import ChatOptions
from specserve.core.runtime import Thinking
from specserve.frontend.chat.conversation import Json, Tools, parse_variables
from specserve.frontend.chat.formats import FORMATS, REASONING_MARKERS, TOOLS, CallFormat
from specserve.frontend.chat.shape import Calls
from specserve.models.control_tokens import Conversation
from specserve.models.tokenizer import Tokenizer

_PROBE_ID = "123456789"
_PROBE_SCHEMA = {"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}
_PROBE_CALL = {"name": "probe", "arguments": {"a": "an argument"}}
_PROBE = Conversation(
    [
        {"role": "user", "content": "?"},
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": _PROBE_ID, "type": "function", "function": _PROBE_CALL}],
        },
        {"role": "tool", "content": "a result", "tool_call_id": _PROBE_ID},
    ],
    {
        "tools": [
            {
                "type": "function",
                "function": {"name": "probe", "description": "a description", "parameters": _PROBE_SCHEMA},
            }
        ]
    },
)


class _Support(NamedTuple):
    format: CallFormat | None
    shows_tools: bool
    shows_calls: bool
    shows_results: bool


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.added_ids
        pairs = [pair for pair in REASONING_MARKERS if added.keys() >= set(pair)]
        self._markers = (added[pairs[0][0]], added[pairs[0][1]]) if pairs else None

    def encode(
        self, messages: list[Json], tools: Tools | None, options: ChatOptions, limit: int | None
    ) -> list[int]:
        if tools:
            self._format("tools")
        variables = parse_variables(options)
        self._tokenizer.check_variables("chat_template_kwargs", variables)
        variables |= {
            "tools": tools.shown if tools else None,
            "continue_final_message": options.continue_final_message,
            "add_generation_prompt": not options.continue_final_message
            and options.add_generation_prompt is not False,
        }
        return self._tokenizer.encode_chat(Conversation(messages, variables), limit, self._complete)

    def calls(self, tools: Tools) -> Calls:
        added = self._tokenizer.added_ids
        return Calls(self._format("tools"), added, tools.callable, tools.is_required, tools.is_parallel)

    def opening_id(self) -> int | None:
        """Returns the token that opens a call, if the model has one."""
        form = self._support.format
        return self._tokenizer.added_ids.get(form.opening) if form else None

    def thinking(self, prompt: Sequence[int], budget: int | None) -> Thinking | None:
        """Returns None if the model cannot reason, or if the prompt's last turn has closed its reasoning."""
        if not (markers := self._markers):
            return None
        others = set(self._tokenizer.special_ids.values()) - set(markers)
        turn = takewhile(lambda token: token not in others, reversed(prompt))
        last = next((token for token in turn if token in markers), None)
        return None if last == markers[1] else Thinking(*markers, last == markers[0], budget)

    @cached_property
    def _support(self) -> _Support:
        text = ""
        for probe in (_PROBE, Conversation(_PROBE.messages[:1], _PROBE.variables)):
            with suppress(InvalidRequest):  # A template may refuse the role of a tool.
                text = text or self._tokenizer.render(probe)
        found = next((form for form in FORMATS if re.search(form.signature, text)), None)
        return _Support(found, *(part in text for part in ("a description", "an argument", "a result")))

    @cached_property
    def _shows_later_system_messages(self) -> bool:
        turns = ("system", "?"), ("system", "a second one"), ("user", "?")
        with suppress(InvalidRequest):
            messages = [{"role": role, "content": content} for role, content in turns]
            return "a second one" in self._tokenizer.render(Conversation(messages, {}))
        return False

    def _format(self, field: str) -> CallFormat:
        form = self._support.format
        if form and (self._support.shows_tools or form.instructions):
            return form
        known = ", ".join(dict.fromkeys(each.family for each in FORMATS))
        cause = f"the chat template of {self._tokenizer.name!r} has no known format for tool calls"
        raise InvalidRequest(field, f"{cause}; those of {known} are served")

    def _complete(self, chat: Conversation) -> Conversation:
        """What is added here counts as the template's own text, and so may hold control tokens."""
        messages, variables = list(chat.messages), dict(chat.variables)
        if any(each["role"] == "system" for each in messages[1:]) and not self._shows_later_system_messages:
            system = "\n\n".join(each["content"] for each in messages if each["role"] == "system")
            others = [each for each in messages if each["role"] != "system"]
            messages = [{"role": "system", "content": system}, *others]
        if any("tool_calls" in each or each["role"] == "tool" for each in messages):
            messages = self._with_history(messages)
        if variables["tools"] and not self._support.shows_tools:
            tools = json.dumps(variables.pop("tools"), ensure_ascii=False)
            own = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            text = "\n\n".join([*own, self._format("tools").instructions.replace(TOOLS, tools)])
            messages.insert(0, {"role": "system", "content": text})
        return Conversation(messages, variables)

    def _with_history(self, messages: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
        support = self._support
        if support.shows_calls and support.shows_results:
            is_single = support.format and support.format.separator is None
            return _one_call_each(messages) if is_single else messages
        form = self._format("text_input")
        shown: list[Mapping[str, Any]] = []
        for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
            if is_result:
                text = "\n".join(message["content"].join(form.result) for message in group)
                shown.append({"role": "user", "content": text + form.after_results})
            else:
                shown += group if support.shows_calls else (_with_calls_as_text(each, form) for each in group)
        return shown


def _with_calls_as_text(message: Mapping[str, Any], form: CallFormat) -> Mapping[str, Any]:
    rest = dict(message)
    if calls := rest.pop("tool_calls", None):
        texts = rest["content"], form.write(call["function"] for call in calls)
        rest["content"] = "\n".join(filter(None, texts))
    return rest


def _one_call_each(messages: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Gives each call a message of its own, just before its result where it has one."""
    split: list[Mapping[str, Any]] = []
    waiting: list[Mapping[str, Any]] = []
    for message in messages:
        calls = message.get("tool_calls", [])
        if message["role"] == "tool":
            ids = [each["tool_calls"][0]["id"] for each in waiting]
            if waiting:
                split.append(
                    waiting.pop(ids.index(message["tool_call_id"]) if message["tool_call_id"] in ids else 0)
                )
        else:
            split += waiting
            waiting = [{**message, "tool_calls": [call]} for call in calls]
        if not calls:
            split.append(message)
    return split + waiting
