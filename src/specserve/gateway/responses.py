"""Translates OpenAI's Responses API, without its stored state, onto the chat core."""

import time
import uuid
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from specserve.gateway.blocks import Block, BlockReplies
from specserve.gateway.chat import Chat, Function, ToolChoice, merge_turns, message, tool_call
from specserve.gateway.errors import Problem
from specserve.gateway.fields import Items, Json, Object, Text, by_type
from specserve.gateway.guides import FlatFormat
from specserve_client import Message, Options, Response

_STATELESS = "nothing is stored, so send the earlier items in input"
_LOG_PROBS = "use logprobs in /v1/chat/completions"


class _Item(Object):
    IGNORED = ("id", "status", "phase", "caller", "parsed_arguments", "encrypted_content", "provider_data")

    def plain(self) -> Message:
        raise NotImplementedError


class _Said(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text

    def plain(self) -> Message:
        return message(self.role, self.content)


class _Thought(_Item):
    content: Text = ""
    summary: Text = ""

    def plain(self) -> Message:
        return message("assistant", reasoning=self.content or self.summary)


class _Call(_Item):
    NEUTRAL = {"async": False}

    call_id: str
    name: str
    arguments: str

    def plain(self) -> Message:
        return message("assistant", tool_calls=[tool_call(self.call_id, self.name, self.arguments)])


class _Output(_Item):
    call_id: str
    name: str = ""
    output: Text

    def plain(self) -> Message:
        return message("tool", self.output, name=self.name, tool_call_id=self.call_id)


_ITEMS = {"message": _Said, "reasoning": _Thought, "function_call": _Call, "function_call_output": _Output}


class _Tool(Function):
    IGNORED = ("output_schema",)
    NEUTRAL = {**Function.NEUTRAL, "allowed_callers": ["direct"], "async": False}


class _Reasoning(Object):
    IGNORED = ("summary", "generate_summary")  # The reasoning itself is returned.
    NEUTRAL = {"context": "auto", "mode": "standard"}

    effort: str | None = None


class _TextOptions(Object):
    NEUTRAL = {"verbosity": "medium"}

    format: FlatFormat = FlatFormat()


def _list_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def _check_include(names: list[str]) -> list[str]:
    """The other names ask for parts of items that are never written here."""
    if (name := "message.output_text.logprobs") in names:
        raise ValueError(f"{name} is not served; {_LOG_PROBS}")
    return names


class ResponsesBody(Chat):
    IGNORED = (*Chat.IGNORED, "max_tool_calls", "client_metadata")  # The first limits only built-in tools.
    NEUTRAL = {**Chat.NEUTRAL, "background": False, "truncation": "disabled", "top_logprobs": 0}
    REFUSED = {
        **Chat.REFUSED,
        **dict.fromkeys(["previous_response_id", "conversation", "prompt", "context_management"], _STATELESS),
    }

    input: Annotated[
        Items[Annotated[_Item, by_type(_ITEMS, "message")]], Field(min_length=1), BeforeValidator(_list_items)
    ]
    instructions: str | None = None
    tools: Items[Annotated[_Tool, by_type({"function": _Tool})]] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning()
    text: _TextOptions = _TextOptions()
    max_output_tokens: int | None = None
    include: Annotated[Items[str], AfterValidator(_check_include)] = []

    @property
    def field_names(self) -> dict[str, str]:
        names = {"text_input": "input", "chat": "input", "max_tokens": "max_output_tokens"}
        names |= {"function.name": "name", "function.parameters": "parameters"}
        return super().field_names | names | {"reasoning_effort": "reasoning.effort"}

    def guides(self) -> dict[str, Options]:
        return super().guides() | {"text.format": self.text.format.guide()}

    def conversation(self) -> list[Message]:
        system = [message("system", self.instructions)] if self.instructions else []
        return system + merge_turns([item.plain() for item in self.input])

    def options(self) -> Options:
        return {
            **super().options(),
            "tools": [each.tool() for each in self.tools] or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "max_tokens": -1 if self.max_output_tokens is None else self.max_output_tokens,
        }

    def echo(self) -> Json:
        """A response repeats its request's settings."""
        names = {"model", "instructions", "parallel_tool_calls", "temperature", "top_p", "max_output_tokens"}
        choice = self.tool_choice
        return self.model_dump(include=names) | {
            "tools": [{"type": "function", **dict(each)} for each in self.tools],
            "tool_choice": choice if isinstance(choice, str) else {"type": "function", **choice["function"]},
        }


_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponsesReplies(BlockReplies):
    def __init__(self, body: ResponsesBody) -> None:
        super().__init__(body)
        self._key, self._numbers = uuid.uuid4().hex, count()
        self._head = {"id": f"resp_{self._key}", "object": "response", "created_at": int(time.time())}
        self._head |= body.echo() | dict.fromkeys(["error", "incomplete_details", "usage"])

    def begin(self, first: Response) -> list[Json]:
        response = self._head | {"status": "in_progress", "output": []}
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def open(self, block: Block) -> list[Json]:
        empty: Json = {} if block.kind == "call" else {"content": []}
        item = self._item(block) | {"status": "in_progress"} | empty
        added = self._event("output_item.added", output_index=block.index, item=item)
        return [added, *self._part_event("content_part.added", block)]

    def grow(self, block: Block, text: str) -> list[Json]:
        return [self._text_event("delta", block, delta=text)]

    def close(self, block: Block) -> list[Json]:
        return [
            self._text_event("done", block, **{"arguments" if block.kind == "call" else "text": block.text}),
            *self._part_event("content_part.done", block),
            self._event("output_item.done", output_index=block.index, item=self._item(block)),
        ]

    def end(self, last: Response) -> list[Json]:
        response = self.result(last)
        return [self._event(response["status"], response=response)]

    def result(self, last: Response) -> Json:
        usage = {
            "input_tokens": last.num_input_tokens,
            "input_tokens_details": {"cached_tokens": last.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": last.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": last.num_reasoning_tokens},
            "total_tokens": last.num_input_tokens + last.num_output_tokens,
        }
        output = list(map(self._item, self.blocks))
        result = self._head | {"status": "completed", "output": output, "usage": usage}
        if last.finish_reason == "length":
            result |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return result

    def failure(self, problem: Problem) -> Json:
        code = "invalid_prompt" if problem.status < 500 else "server_error"
        error = {"code": code, "message": problem.message}
        return self._event("failed", response=self._head | {"status": "failed", "output": [], "error": error})

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind == "call":
            call = {"call_id": block.call_id, "name": block.name, "arguments": block.text}
            return item | {"type": "function_call"} | call
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}

    def _id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._key}{block.index}"

    def _event(self, name: str, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _part_event(self, name: str, block: Block) -> list[Json]:
        return [] if block.kind == "call" else [self._event(name, **self._place(block), part=_part(block))]

    def _text_event(self, step: str, block: Block, **fields: Any) -> Json:
        fields |= {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"{_EVENTS[block.kind]}.{step}", **self._place(block), **fields)

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: Block) -> Json:
    part: Json = {"type": _EVENTS[block.kind], "text": block.text}
    return part | {"annotations": [], "logprobs": []} if block.kind == "text" else part
