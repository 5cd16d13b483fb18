"""Holds the core of the three APIs for conversations, and the body of OpenAI's chat completions."""

from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, Field, model_validator

from specserve.core.errors import InvalidRequest
from specserve.gateway.bodies import Body
from specserve.gateway.fields import Items, Json, Object, Text, by_type
from specserve_client import Message, Options
from specserve_client.messages import Prompt

_CLIENTS_NOTES = ("cache_control", "provider_specific_fields")


class Function(Object):
    """A tool's `parameters` are no `Object`, so their nulls, empty lists and order are kept."""

    NEUTRAL = {"defer_loading": False}

    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def tool(self) -> Json:
        given = {name: value for name in Function.model_fields if (value := getattr(self, name)) is not None}
        return {"type": "function", "function": given}


def named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def _read_choice(choice: Any) -> Any:
    match choice:
        case "none" | "auto" | "required":
            return choice
        case {"type": "function", "function": {"name": str(name)}} | {"type": "function", "name": str(name)}:
            return named_choice(name)
    raise ValueError(f"should be none, auto, required or a function with its name, not {choice!r:.60}")


ToolChoice = Annotated[Any, BeforeValidator(_read_choice)]


def tool_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def message(role: str, content: str | None = None, **more: Any) -> Message:
    given = {key: value for key, value in more.items() if value}
    return cast(Message, {"role": role, "content": content} | given)


def merge_turns(pieces: list[Message]) -> list[Message]:
    """Makes one message of the reasoning, text and calls that an assistant wrote in a row."""
    turns: list[list[Any]] = []
    for piece in pieces:
        if turns and piece["role"] == turns[-1][0]["role"] in ("assistant", "user"):
            turns[-1].append(piece)
        else:
            turns.append([piece])
    return [_merge(turn) if turn[0]["role"] in ("assistant", "user") else turn[0] for turn in turns]


def _merge(turn: list[Json]) -> Message:
    text = "\n".join(each["content"] for each in turn if each["content"])
    reasoning = "\n".join(each["reasoning"] for each in turn if "reasoning" in each)
    calls = [call for each in turn for call in each.get("tool_calls", ())]
    return message(turn[0]["role"], text, reasoning=reasoning, tool_calls=calls)


class Chat(Body):
    """Each API gives its conversation in the client's form, and its part of the options."""

    NEUTRAL = {**Body.NEUTRAL, "echo": False, "add_special_tokens": False, "documents": None}
    REFUSED = {**Body.REFUSED, "chat_template": "the checkpoint's own template is used"}

    chat_template_kwargs: Json | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    thinking_token_budget: int | None = None
    include_reasoning: bool = True
    separate_reasoning: bool | None = None

    @property
    def prompts(self) -> list[Prompt]:
        return [self.conversation()]

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning

    @property
    def field_names(self) -> dict[str, str]:
        return super().field_names | {"text_input": "messages", "chat": "messages"}

    def conversation(self) -> list[Message]:
        raise NotImplementedError

    def prompt_options(self) -> Options:
        """Returns the options that shape the prompt, which are all that a count of its tokens needs."""
        names = {"chat_template_kwargs", "continue_final_message", "add_generation_prompt"}
        return cast(Options, {name: getattr(self, name) for name in names})

    def options(self) -> Options:
        budget = None if self.thinking_token_budget == -1 else self.thinking_token_budget
        reasoning: Options = {"thinking_token_budget": budget, "separate_reasoning": self.separate_reasoning}
        return {**super().options(), **self.prompt_options(), **reasoning}


class _Tool(Object):
    IGNORED = _CLIENTS_NOTES
    NEUTRAL = Function.NEUTRAL

    function: Function


class _Called(Object):
    IGNORED = ("parsed_arguments", *_CLIENTS_NOTES)

    name: str
    arguments: str = ""


class _Call(Object):
    IGNORED = ("index", "extra_content", *_CLIENTS_NOTES)

    id: str = ""
    function: _Called


class ChatMessage(Object):
    IGNORED = ("id", "parsed", "annotations", *_CLIENTS_NOTES)
    REFUSED = {"audio": "only text is", "function_call": "use tool_calls"}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    refusal: str = ""
    name: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Items[Annotated[_Call, by_type({"function": _Call}, "function")]] = []
    tool_call_id: str = ""

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and self.role not in ("assistant", "tool"):
            raise InvalidRequest("content", "is required")
        return self

    def plain(self) -> Message:
        calls = [tool_call(each.id, each.function.name, each.function.arguments) for each in self.tool_calls]
        return message(
            self.role,
            self.content or self.refusal,
            name=self.name,
            reasoning=self.reasoning or self.reasoning_content,
            tool_calls=calls,
            tool_call_id=self.tool_call_id,
        )


class ChatBody(Chat):
    NEUTRAL = {**Chat.NEUTRAL, "modalities": ["text"], "verbosity": "medium", "best_of": 1}
    REFUSED = {
        **Chat.REFUSED,
        "functions": "use tools",
        "function_call": "use tool_choice",
        "audio": "only text is",
        "web_search_options": "only function tools are",
    }

    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    tools: Items[Annotated[_Tool, by_type({"function": _Tool}, "function")]] = []
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    n: Annotated[int, Field(ge=1)] = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise InvalidRequest("max_tokens", "is another name for max_completion_tokens, and they differ")
        return self

    @property
    def choices_per_prompt(self) -> int:
        return self.n

    @property
    def field_names(self) -> dict[str, str]:
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        own = {"top_log_probs": "top_logprobs", "return_log_probs": "logprobs", "max_tokens": limit}
        return super().field_names | own

    def conversation(self) -> list[Message]:
        return [each.plain() for each in self.messages]

    def prompt_options(self) -> Options:
        return {
            **super().prompt_options(),
            "tools": [each.function.tool() for each in self.tools] or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning_effort,
        }

    def options(self) -> Options:
        limits = (self.max_completion_tokens, self.max_tokens, -1)
        return {
            **super().options(),
            "max_tokens": next(limit for limit in limits if limit is not None),
            "top_log_probs": self.top_logprobs if self.logprobs else None,
        }
