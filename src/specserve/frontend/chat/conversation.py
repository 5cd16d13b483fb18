"""Validates the JSON of a chat, which has OpenAI's shapes, and gives it the shapes that templates expect."""

import hashlib
import json
import re
from collections import Counter
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from specserve.core.errors import InvalidRequest, did_you_mean, explain, invalid_request
from specserve.core.json_size import check_keys, check_structure
from specserve.core.options import ChatOptions
from specserve.core.runtime import ToolSchema

MAX_MESSAGES = 4096  # A chat template holds the GIL while it runs.
MAX_TOOLS = 256

Json = dict[str, Any]
_T = TypeVar("_T")
_Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]  # Such a name needs no escaping in any format.


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, values: Any) -> Any:
        """An SDK's dump of a reply has null, or an empty list, for all that the reply lacks."""
        if not isinstance(values, dict):
            return values
        if len(values) > 16:  # Each unknown key would otherwise get an error of its own.
            raise ValueError(f"should have only {', '.join(cls.model_fields)}")
        check_keys(values)
        return {key: value for key, value in values.items() if value is not None and value != []}


class _Called(_Object):
    name: str
    arguments: str | Json = ""
    parsed_arguments: Any = None  # OpenAI's SDK adds this copy of the arguments.


class _Call(_Object):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Called
    index: int = 0

    def for_template(self) -> Json:
        arguments = self.function.arguments
        if isinstance(arguments, str):
            with suppress(ValidationError):  # A call that `max_tokens` cut short is shown as it was written.
                arguments = _OBJECT.validate_json(arguments.strip() or "{}")
        function = {"name": self.function.name, "arguments": arguments}
        return {"id": _short_id(self.id), "type": "function", "function": function}


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str = ""
    reasoning: str = ""
    tool_calls: Annotated[list[_Call], Field(fail_fast=True)] = []
    tool_call_id: str = ""
    parsed: Any = None  # OpenAI's SDK adds this copy of the content.

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        for name, role in ("tool_calls", "assistant"), ("reasoning", "assistant"), ("tool_call_id", "tool"):
            if getattr(self, name) and self.role != role:
                raise InvalidRequest(name, f"goes only with the role {role}")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise InvalidRequest("content", "is required")
        return self

    def for_template(self) -> Json:
        """Some templates ask whether a key is there, so an empty one is left out."""
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning,
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": _short_id(self.tool_call_id) if self.role == "tool" else "",
        }
        message = {"role": "system" if self.role == "developer" else self.role, "content": self.content}
        return message | {key: value for key, value in optional.items() if value}


class _Function(_Object):
    name: _Name
    description: str = ""
    parameters: Json = {}
    strict: bool = False

    @model_validator(mode="after")
    def _check_parameters(self) -> Self:
        if self.parameters.get("type", "object") != "object":
            raise InvalidRequest("parameters", "should be the schema of an object")
        self.parameters = self.parameters or {"type": "object", "properties": {}}
        return self


class _Tool(_Object):
    type: Literal["function"] = "function"
    function: _Function


class _Chosen(_Object):
    name: str


class _Choice(_Object):
    type: Literal["function"] = "function"
    function: _Chosen


_OBJECT = TypeAdapter(Json)
_MESSAGES = TypeAdapter[list[_Message]](Annotated[list[_Message], Field(min_length=1, fail_fast=True)])
_TOOLS = TypeAdapter[list[_Tool]](Annotated[list[_Tool], Field(fail_fast=True)])


class Tools(NamedTuple):
    shown: list[Json]  # The template gets these.
    callable: tuple[ToolSchema, ...]
    is_required: bool
    is_parallel: bool


def parse_messages(text: str) -> list[Json]:
    check_structure("text_input", text)
    try:
        messages = _MESSAGES.validate_json(text)
    except ValidationError as error:
        cause = explain(error.errors()[0], _Message.model_fields)
        raise InvalidRequest("text_input", f"not a conversation: {cause}") from None
    if (count := len(messages)) > MAX_MESSAGES:
        raise InvalidRequest("text_input", f"should have at most {MAX_MESSAGES} messages, not {count}")
    arguments = (call.function.arguments for message in messages for call in message.tool_calls)
    check_structure("text_input", "".join(each for each in arguments if isinstance(each, str)))
    return [message.for_template() for message in messages]


def parse_tools(options: ChatOptions) -> Tools | None:
    """Returns None if no tool may be called. The model is then shown none."""
    functions = [tool.function for tool in _parse("tools", options.tools or "[]", _TOOLS)]
    if len(functions) > MAX_TOOLS:
        raise InvalidRequest("tools", f"should have at most {MAX_TOOLS} entries, not {len(functions)}")
    names = Counter(function.name for function in functions)
    if twice := [name for name, count in names.items() if count > 1]:
        raise InvalidRequest("tools", f"{twice[0]!r} is given twice")
    choice, chosen = options.tool_choice or "auto", functions
    if choice.lstrip().startswith("{"):
        name = _parse("tool_choice", choice, TypeAdapter(_Choice)).function.name
        if not (chosen := [function for function in functions if function.name == name]):
            raise InvalidRequest("tool_choice", f"{name[:80]!r} is not in tools{did_you_mean(name, names)}")
    elif choice not in ("auto", "none", "required"):
        cause = f"should be auto, none, required or an object that names a function, not {choice!r:.60}"
        raise InvalidRequest("tool_choice", cause)
    elif choice == "required" and not functions:
        raise InvalidRequest("tool_choice", "requires a call, and there are no tools")
    if choice == "none" or not functions:
        return None
    return Tools(
        [{"type": "function", "function": each.model_dump(exclude={"strict"})} for each in functions],
        tuple(
            ToolSchema(each.name, json.dumps(each.parameters | {"type": "object"}), not each.strict)
            for each in chosen
        ),
        is_required=choice != "auto",
        is_parallel=options.parallel_tool_calls and chosen is functions,
    )


def parse_variables(options: ChatOptions) -> Json:
    """Returns the request's own variables for the template. `reasoning_effort` sets two, as in vLLM."""
    effort = options.reasoning_effort
    variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    given = _parse("chat_template_kwargs", options.chat_template_kwargs or "{}", _OBJECT)
    if not isinstance(given.get("enable_thinking"), bool | None):  # A template would take "false" as true.
        raise InvalidRequest("chat_template_kwargs", "enable_thinking should be true or false")
    return variables | {name: value for name, value in given.items() if value is not None}


def _parse(field: str, text: str, adapter: TypeAdapter[_T]) -> _T:
    check_structure(field, text)
    try:
        return adapter.validate_json(text)
    except ValidationError as error:
        problem = error.errors()[0]
        raise invalid_request({**problem, "loc": (field, *problem["loc"])}, _Function.model_fields) from None


def _short_id(call_id: str) -> str:
    """Mistral's templates take only nine letters or digits."""
    is_short = re.fullmatch("[A-Za-z0-9]{9}", call_id)
    return call_id if is_short else hashlib.sha256(call_id.encode()).hexdigest()[:9]
