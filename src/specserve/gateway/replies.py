"""Says what every API's replies provide, and writes OpenAI's completions and chat completions."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from specserve.gateway.bodies import CompletionBody
from specserve.gateway.chat import ChatBody, tool_call
from specserve.gateway.errors import Problem
from specserve.gateway.fields import Json
from specserve_client import Response, ToolCall

_DRAFT_FIGURES = "draft_method gate_reason num_target_passes total_draft_tokens total_accepted_draft_tokens"


class Replies(ABC):
    """Builds the replies to one request."""

    @abstractmethod
    def whole(self, chunks: Sequence[Response]) -> Json: ...

    @abstractmethod
    def events(self, chunk: Response) -> list[Json]: ...

    @abstractmethod
    def failure(self, problem: Problem) -> Json:
        """Returns the event that ends a stream early."""

    def encode(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    @property
    def ending(self) -> str:
        return ""


def speculation(answers: Sequence[Response]) -> Json:
    """The counts are summed over the answers, and the names are the first answer's."""
    figures = {name: [getattr(each, name) for each in answers] for name in _DRAFT_FIGURES.split()}
    return {name: each[0] if isinstance(each[0], str) else sum(each) for name, each in figures.items()}


class _ChoiceReplies(Replies):
    def __init__(self, body: ChatBody | CompletionBody, prefix: str, kind: str) -> None:
        self._wanted, self._per_prompt = body.stream_options, body.n
        self._num_open = len(body.prompts) * body.n
        self._latest: dict[int, Response] = {}
        name = f"{prefix}-{uuid.uuid4().hex}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": body.model}

    @abstractmethod
    def _choice(self, response: Response) -> Json: ...

    def whole(self, chunks: Sequence[Response]) -> Json:
        self._latest = dict(enumerate(Response.join_all(chunks)))
        return self._reply(list(self._latest.values())) | {"usage": self._usage()}

    def events(self, chunk: Response) -> list[Json]:
        self._latest[chunk.sequence_index] = chunk
        self._num_open -= bool(chunk.finish_reason)
        events = [self._with_usage(self._reply([chunk]))]
        if self._wanted.include_usage and not self._num_open:
            events.append(self._head | {"choices": [], "usage": self._usage()})
        return events

    def failure(self, problem: Problem) -> Json:
        return problem.for_openai()

    def encode(self, event: Json) -> str:
        return f"data: {json.dumps(event)}\n\n"

    @property
    def ending(self) -> str:
        return "data: [DONE]\n\n"

    def _reply(self, responses: Sequence[Response]) -> Json:
        choices = [
            {"index": each.sequence_index, "finish_reason": each.finish_reason or None} | self._choice(each)
            for each in responses
        ]
        reply = self._head | {"choices": choices}
        return reply | {"speculation": speculation(responses)} if responses[0].finish_reason else reply

    def _with_usage(self, event: Json) -> Json:
        if self._wanted.continuous_usage_stats:
            return event | {"usage": self._usage()}
        return event | {"usage": None} if self._wanted.include_usage else event

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        answers = self._latest.values()
        prompts = {index // self._per_prompt: self._latest[index] for index in sorted(self._latest)[::-1]}
        read = sum(each.num_input_tokens for each in prompts.values())
        written = sum(each.num_output_tokens for each in answers)
        cached = sum(each.num_cached_tokens for each in prompts.values())
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {
                "reasoning_tokens": sum(each.num_reasoning_tokens for each in answers),
                "accepted_prediction_tokens": sum(each.accepted_prediction_tokens for each in answers),
                "rejected_prediction_tokens": sum(each.rejected_prediction_tokens for each in answers),
            },
        }


class ChatReplies(_ChoiceReplies):
    def __init__(self, body: ChatBody) -> None:
        super().__init__(body, "chatcmpl", "chat.completion" + ".chunk" * body.stream)
        self._body = body

    def events(self, chunk: Response) -> list[Json]:
        """A choice's first event has only the role, as OpenAI's Node SDK would count its logprobs twice."""
        if (index := chunk.sequence_index) in self._latest:
            return super().events(chunk)
        counts = ("num_output_tokens", "num_reasoning_tokens", "accepted_prediction_tokens")
        nothing: dict[str, Any] = dict.fromkeys((*counts, "rejected_prediction_tokens"), 0)
        self._latest[index] = replace(chunk, **nothing)
        delta = {"role": "assistant", "content": "", "refusal": None}
        choice = {"index": index, "finish_reason": None, "logprobs": None, "delta": delta}
        return [self._with_usage(self._head | {"choices": [choice]}), *super().events(chunk)]

    def _choice(self, response: Response) -> Json:
        reasoning = response.reasoning if self._body.shows_reasoning else ""
        log_probs = _chat_log_probs(response.top_log_probs) if self._body.logprobs else None
        if self._body.stream:
            calls = list(map(_call_delta, response.tool_calls))
            delta = {"reasoning": reasoning, "content": response.text, "tool_calls": calls}
            delta = {key: value for key, value in delta.items() if value}
            return {"logprobs": log_probs, "delta": delta or {"content": ""}}
        said: Json = {"role": "assistant", "content": response.text, "refusal": None}
        said["reasoning"] = reasoning or None
        if response.tool_calls:
            calls = [tool_call(each.id, each.name, each.arguments) for each in response.tool_calls]
            said |= {"content": response.text or None, "tool_calls": calls}
        return {"logprobs": log_probs, "message": said}


def _call_delta(piece: ToolCall) -> Json:
    if piece.name:
        return {"index": piece.index} | tool_call(piece.id, piece.name, piece.arguments)
    return {"index": piece.index, "function": {"arguments": piece.arguments}}


def _chat_log_probs(entries: Sequence[Json]) -> Json:
    def shown(entry: Json) -> Json:
        return {"token": _name(entry), "logprob": entry["logprob"], "bytes": entry["bytes"]}

    content = [shown(entry) | {"top_logprobs": list(map(shown, entry["top_logprobs"]))} for entry in entries]
    return {"content": content, "refusal": None}


class CompletionReplies(_ChoiceReplies):
    def __init__(self, body: CompletionBody) -> None:
        super().__init__(body, "cmpl", "text_completion")
        self._body = body
        # An answer's offsets start after its prompt's text. A prompt of ids has a text only if it is echoed.
        self._starts = [len(prompt) if isinstance(prompt, str) else 0 for prompt in body.prompts]

    def _choice(self, response: Response) -> Json:
        if self._body.logprobs is None:
            return {"logprobs": None, "text": response.text}
        prompt, echoed = response.sequence_index // self._body.n, response.prompt_log_probs
        if echoed and not isinstance(self._body.prompts[prompt], str):
            self._starts[prompt] = _text_length(echoed)
        entries = [*echoed, *response.top_log_probs]
        offsets = [self._starts[prompt] + entry["text_offset"] for entry in response.top_log_probs]
        log_probs = {
            "tokens": list(map(_name, entries)),
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [None if entry["logprob"] is None else _by_name(entry) for entry in entries],
            "text_offset": [entry["text_offset"] for entry in echoed] + offsets,
        }
        return {"logprobs": log_probs, "text": response.text}


def _text_length(entries: Sequence[Json]) -> int:
    """Measures from the last token that begins with a whole character, or with the start of one."""
    tail = b""
    for entry in reversed(entries):
        tail = bytes(entry["bytes"]) + tail
        if not b"\x80" <= tail < b"\xc0":
            break
    return int(entry["text_offset"]) + len(tail.decode(errors="replace"))


def _name(entry: Json) -> str:
    """Returns a token's text, or OpenAI's form for one that holds part of a character."""
    try:
        return bytes(entry["bytes"]).decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry["bytes"])


def _by_name(chosen: Json) -> dict[str, float]:
    """Two ids may have the same bytes, as with SentencePiece's byte tokens. The second gets vLLM's form."""
    owners = {_name(chosen): chosen["id"]}
    values = {}
    for entry in (*chosen["top_logprobs"], chosen):
        is_owner = owners.setdefault(_name(entry), entry["id"]) == entry["id"]
        values[_name(entry) if is_owner else f"token_id:{entry['id']}"] = entry["logprob"]
    return values
