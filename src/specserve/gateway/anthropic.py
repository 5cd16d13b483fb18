"""Translates Anthropic's Messages API onto the chat core."""

import json
import uuid
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import from_json

from specserve.core.errors import InvalidRequest
from specserve.gateway.blocks import Block, BlockReplies
from specserve.gateway.chat import Chat, Function, merge_turns, message, named_choice, tool_call
from specserve.gateway.errors import Problem
from specserve.gateway.fields import Items, Json, Object, Text, by_type
from specserve.gateway.guides import FlatFormat
from specserve_client import Message, Options, Response

_SIGNATURE = "unsigned"  # Some clients drop thinking that has no signature. None is ever checked.
_KEEP_ALL_THINKING = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}


class _Content(Object):
    IGNORED = ("cache_control", "citations", "signature", "caller", "parsed_output")

    def plain(self, role: str) -> Message:
        raise NotImplementedError


class _Said(_Content):
    text: str

    def plain(self, role: str) -> Message:
        return message(role, self.text)


class _Thought(_Content):
    thinking: str

    def plain(self, role: str) -> Message:
        return message("assistant", reasoning=self.thinking)


class _Call(_Content):
    id: str
    name: str
    input: Json

    def plain(self, role: str) -> Message:
        arguments = json.dumps(self.input, ensure_ascii=False)
        return message("assistant", tool_calls=[tool_call(self.id, self.name, arguments)])


class _Result(_Content):
    NEUTRAL = {"status": "completed"}

    tool_use_id: str
    content: Text = ""
    is_error: bool = False

    def plain(self, role: str) -> Message:
        return message("tool", "Error: " * self.is_error + self.content, tool_call_id=self.tool_use_id)


_CONTENT = {"text": _Said, "thinking": _Thought, "tool_use": _Call, "tool_result": _Result}


def _list_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Message(Object):
    role: Literal["system", "user", "assistant"]
    content: Annotated[Items[Annotated[_Content, by_type(_CONTENT)]], BeforeValidator(_list_blocks)]


class _Tool(Object):
    IGNORED = ("cache_control", "eager_input_streaming")
    NEUTRAL = {**Function.NEUTRAL, "allowed_callers": ["direct"], "input_examples": None}

    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    def tool(self) -> Json:
        fields = {"name": self.name, "description": self.description, "strict": self.strict}
        return Function.model_validate(fields | {"parameters": self.input_schema}).tool()


class _ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != bool(self.name):
            raise InvalidRequest("name", "goes with the type tool, and only with that")
        return self

    def plain(self) -> Any:
        return named_choice(self.name) if self.name else {"any": "required"}.get(self.type, self.type)


class _Thinking(Object):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    budget_tokens: int | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _OutputConfig(Object):
    effort: str = "medium"
    format: FlatFormat = FlatFormat()


class _Metadata(Object):
    user_id: str = ""


class CountTokensBody(Chat):
    IGNORED = (*set(Chat.IGNORED) - {"metadata"}, "cache_control", "inference_geo", "speed")
    NEUTRAL = {**Chat.NEUTRAL, "context_management": _KEEP_ALL_THINKING}
    REFUSED = {
        **Chat.REFUSED,
        **dict.fromkeys(["container", "mcp_servers"], "only custom tools are"),
        "thread": "nothing is stored, so send the earlier messages",
    }

    messages: Annotated[Items[_Message], Field(min_length=1)]
    system: Text = ""
    tools: Items[Annotated[_Tool, by_type({"custom": _Tool}, "custom")]] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    metadata: _Metadata = _Metadata()

    @property
    def scope(self) -> list[str]:
        return [self.metadata.user_id or self.user, *super().scope[1:]]

    @property
    def shows_reasoning(self) -> bool:
        return super().shows_reasoning and self.thinking.display != "omitted"

    @property
    def field_names(self) -> dict[str, str]:
        names = {"stop_words": "stop_sequences", "thinking_token_budget": "thinking.budget_tokens"}
        names |= {"reasoning_effort": "output_config.effort", "continue_final_message": "messages"}
        names |= {"function.name": "name", "function.parameters": "input_schema"}
        return super().field_names | names

    def guides(self) -> dict[str, Options]:
        return super().guides() | {"output_config.format": self.output_config.format.guide()}

    def conversation(self) -> list[Message]:
        system = [message("system", self.system)] if self.system else []
        pieces = [block.plain(each.role) for each in self.messages for block in each.content]
        return system + merge_turns(pieces)

    def prompt_options(self) -> Options:
        asks = self.thinking.type != "disabled" or (self.chat_template_kwargs or {}).get("enable_thinking")
        options: Options = {
            **super().prompt_options(),
            "tools": [each.tool() for each in self.tools] or None,
            "tool_choice": self.tool_choice.plain(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort if asks else "none",
        }
        last = self.messages[-1]
        if self.continue_final_message is None and last.role == "assistant" and last.content:
            if self.output_config.format.guide():  # The schema would start anew after the prefill.
                raise InvalidRequest(
                    "output_config.format", "cannot go with a last message of the assistant's"
                )
            options["continue_final_message"] = True
        return options


class MessagesBody(CountTokensBody):
    max_tokens: int
    stop_sequences: Items[str] = []

    def options(self) -> Options:
        options = super().options()
        if self.thinking.budget_tokens is not None:
            options["thinking_token_budget"] = self.thinking.budget_tokens
        return {**options, "max_tokens": self.max_tokens, "stop_words": self.stop_sequences + self.stop}


_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class MessagesReplies(BlockReplies):
    def __init__(self, body: MessagesBody) -> None:
        super().__init__(body)
        name = f"msg_{uuid.uuid4().hex}"
        self._head = {"id": name, "type": "message", "role": "assistant", "model": body.model}

    def begin(self, first: Response) -> list[Json]:
        usage = _usage(first) | {"output_tokens": 0, "output_tokens_details": {"thinking_tokens": 0}}
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._head | empty}]

    def open(self, block: Block) -> list[Json]:
        return [{"type": "content_block_start", "index": block.index, "content_block": _content(block, "")}]

    def grow(self, block: Block, text: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, key: text})]

    def close(self, block: Block) -> list[Json]:
        signed = [_delta(block, {"type": "signature_delta", "signature": _SIGNATURE})]
        return [*signed * (block.kind == "reasoning"), {"type": "content_block_stop", "index": block.index}]

    def end(self, last: Response) -> list[Json]:
        delta = {"type": "message_delta", "delta": _stop(last), "usage": _usage(last)}
        return [delta, {"type": "message_stop"}]

    def result(self, last: Response) -> Json:
        content = [_content(block, _SIGNATURE) for block in self.blocks]
        return self._head | {"content": content, "usage": _usage(last)} | _stop(last)

    def failure(self, problem: Problem) -> Json:
        return problem.for_anthropic()


def _content(block: Block, signature: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": _input(block.text)}


def _input(arguments: str) -> Any:
    """A call that was cut short keeps its finished values, as it does when the SDK joins a stream."""
    try:
        return from_json(arguments, allow_partial=True)
    except ValueError:
        return {}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _stop(last: Response) -> Json:
    reason = "stop_sequence" if last.stop_word else _STOP_REASONS[last.finish_reason]
    return {"stop_reason": reason, "stop_sequence": last.stop_word or None}


def _usage(response: Response) -> Json:
    """Anthropic's `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": response.num_input_tokens - response.num_cached_tokens,
        "cache_read_input_tokens": response.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": response.num_output_tokens,
        "output_tokens_details": {"thinking_tokens": response.num_reasoning_tokens},
    }
