"""How each family writes its tool calls and its reasoning. Grammar, reader and history all use this.

So a new format is one more `CallFormat` in `FORMATS`. Add its family to tests/chat_families.py, and to the
table in docs/api.md.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

NAME, TOOLS = "NAME", "TOOLS"  # These stand for a tool's name, and for the tools as JSON.
REASONING_MARKERS = [("<think>", "</think>"), ("[THINK]", "[/THINK]")]


@dataclass(frozen=True)
class CallFormat:
    """Calls are written as: opening, first, call, separator, call, ..., closing.

    A call is a head, the arguments as JSON, and the tail. A line break stands for white space that the model
    may leave out. A tag that is one of the tokenizer's added tokens is that token.
    """

    family: str
    signature: str  # This regex finds the format in a template's rendering of a call to the tool `probe`.
    opening: str
    heads: tuple[str, ...]  # The first is the usual one.
    tail: str = "}"
    first: str = ""
    separator: str | None = None  # With None, an answer has at most one call.
    closing: str = ""
    is_bare: bool = False  # A call may also be the whole answer, with no opening.
    may_be_empty: bool = False  # The model says that it needs no tool by closing at once.
    is_tagged: bool = False  # Each argument stands in tags of its own, as in `tagged.py`.
    # The rest is for a template that leaves out the tools or the calls.
    instructions: str = ""
    result: tuple[str, str] = ("", "")  # Each result stands between these, in a user's message.
    after_results: str = ""

    def write(self, calls: Iterable[Mapping[str, Any]]) -> str:
        """Each call has a name and arguments."""
        texts = (
            self.heads[0].replace(NAME, call["name"]) + json.dumps(call["arguments"], ensure_ascii=False)
            for call in calls
        )
        body = (self.separator or "\n").join(text + self.tail for text in texts)
        return f"{self.opening}{self.first}{body}{self.closing}".rstrip()


_HEAD = '{"name": "NAME", "arguments": '

_HERMES = CallFormat(
    "Qwen, SmolLM3 and Hermes",
    # Early copies of SmolLM3's template show neither tools nor calls.
    signature=r'<tool_call>\s*\{"name": [^,]+, "arguments"|Reasoning Mode: /(no_)?think',
    opening="<tool_call>",
    heads=(_HEAD,),
    first="\n",
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>\n",
    instructions="### Tools\n\nThese functions can help you answer:\n<tools>\nTOOLS\n</tools>\n\n"
    "To call one, write its name and arguments as JSON:\n"
    '<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n</tool_call>',
    result=("<tool_response>\n", "\n</tool_response>"),
)

FORMATS = [
    _HERMES,
    CallFormat(
        "Qwen3.5 and Qwen3-Coder",
        signature=r"<tool_call>\s*<function=probe>",
        opening="<tool_call>",
        heads=("<function=NAME>",),
        tail="",
        first="\n",
        separator="\n</tool_call>\n<tool_call>\n",
        closing="\n</tool_call>\n",
        is_tagged=True,
    ),
    CallFormat(
        "SmolLM2",
        signature=r"named SmolLM, trained by Hugging Face<\|im_end\|>",
        opening="<tool_call>",
        heads=(_HEAD,),
        first="\n[\n",
        separator=",\n",
        closing="\n]\n</tool_call>\n",
        may_be_empty=True,
        instructions="You can call functions to answer a question. You have access to the following tools:\n"
        "<tools>TOOLS</tools>\n\nWrite the calls in this format, with arguments of the right types:\n"
        '<tool_call>[\n{"name": "function_name", "arguments": {"argument_name": "value"}}\n]</tool_call>\n'
        "If no function fits, or you have its result already, answer in plain words.",
        result=("Result of the call: ", ""),
        # Without this, the model tends to make the same call again.
        after_results="\nNow answer in plain words, or make another call if one is needed.",
    ),
    CallFormat(
        "Llama 3",
        signature=r'<\|end_header_id\|>\s*(<\|python_tag\|>)?\{"name": "probe", "parameters"',
        opening="<|python_tag|>",
        heads=('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "parameters": '),
        is_bare=True,
    ),
    CallFormat(
        "Mistral",
        signature=r'\[TOOL_CALLS\] ?\[\{"name": "probe"',
        opening="[TOOL_CALLS]",
        heads=(_HEAD,),
        first="\n[",
        separator=", ",
        closing="]",
    ),
    CallFormat(
        "Mistral",
        signature=r"\[TOOL_CALLS\]probe(\[CALL_ID\]\w+)?\[ARGS\]",
        opening="[TOOL_CALLS]",
        heads=("NAME[ARGS]",),
        tail="",
        separator="[TOOL_CALLS]",
    ),
    # Their templates show no calls, so they are told to write Hermes's.
    replace(
        _HERMES,
        family="Gemma 3 and Phi",
        signature=r"<start_of_turn>user|<\|im_sep\|>|<\|user\|>\s*\?<\|end\|>",
    ),
]
