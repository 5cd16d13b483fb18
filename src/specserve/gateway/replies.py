"""Translates the client's responses and errors to OpenAI's shapes."""

import time
import uuid
from dataclasses import replace
from typing import Any

from specserve.gateway.bodies import Body, ChatBody, CompletionBody
from specserve_client import ClientError, InvalidRequest, RequestTimeout, Response, Unavailable

Json = dict[str, Any]

_DRAFT_FIGURES = "draft_method gate_reason num_target_passes total_draft_tokens total_accepted_draft_tokens"


class Replies:
    """Builds the replies to one request."""

    def __init__(self, body: Body) -> None:
        self._body, self._is_chat = body, isinstance(body, ChatBody)
        self._has_log_probs = body.options()["top_log_probs"] is not None
        kind = ("chat.completion" + ".chunk" * body.stream) if self._is_chat else "text_completion"
        self._head = {
            "id": f"{'chat' * self._is_chat}cmpl-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": body.model,
        }
        self._prompt_length = len(body.prompt) if isinstance(body, CompletionBody) else 0
        self._owes_role = self._is_chat

    def whole(self, answer: Response) -> Json:
        return self._reply(answer) | {"usage": _usage(answer)}

    def events(self, chunk: Response) -> list[Json]:
        events = [self._with_usage(self._reply(chunk), chunk)]
        if self._owes_role:  # OpenAI's Node SDK would count the logprobs of a first chunk twice.
            delta = {"role": "assistant", "content": "", "refusal": None}
            choice = {"index": 0, "finish_reason": None, "logprobs": None, "delta": delta}
            nothing = replace(
                chunk, num_output_tokens=0, accepted_prediction_tokens=0, rejected_prediction_tokens=0
            )
            events.insert(0, self._with_usage(self._head | {"choices": [choice]}, nothing))
            self._owes_role = False
        if self._body.stream_options.include_usage and chunk.finish_reason:
            events.append(self._head | {"choices": [], "usage": _usage(chunk)})
        return events

    def _with_usage(self, event: Json, chunk: Response) -> Json:
        wanted = self._body.stream_options
        if wanted.continuous_usage_stats:
            return event | {"usage": _usage(chunk)}
        return event | {"usage": None} if wanted.include_usage else event

    def _reply(self, response: Response) -> Json:
        choice: Json = {"index": 0, "finish_reason": response.finish_reason or None}
        choice["logprobs"] = self._log_probs(response) if self._has_log_probs else None
        if not self._is_chat:
            choice["text"] = response.text
        elif self._body.stream:
            choice["delta"] = {"content": response.text}
        else:
            choice["message"] = {"role": "assistant", "content": response.text, "refusal": None}
        reply = self._head | {"choices": [choice]}
        if response.finish_reason:
            reply["speculation"] = {name: getattr(response, name) for name in _DRAFT_FIGURES.split()}
        return reply

    def _log_probs(self, response: Response) -> Json:
        entries = response.top_log_probs
        if self._is_chat:
            content = [
                _chat_entry(entry) | {"top_logprobs": list(map(_chat_entry, entry["top_logprobs"]))}
                for entry in entries
            ]
            return {"content": content, "refusal": None}
        return {
            "tokens": list(map(_name, entries)),
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": list(map(_by_name, entries)),
            "text_offset": [self._prompt_length + entry["text_offset"] for entry in entries],
        }


def _chat_entry(entry: Json) -> Json:
    return {"token": _name(entry), "logprob": entry["logprob"], "bytes": entry["bytes"]}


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


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe_error(error: ClientError, body: Body | None) -> tuple[int, str, str | None, str | None]:
    """Returns the arguments of `error_body`. A bad field is named as the caller wrote it."""
    if not isinstance(error, InvalidRequest):
        return {Unavailable: 503, RequestTimeout: 504}.get(type(error), 500), str(error), None, None
    field = (body.field_names if body else {}).get(error.field.partition("[")[0], error.field)
    code = "context_length_exceeded" if "(max_model_len)" in error.cause else None
    return 400, str(InvalidRequest(field, error.cause)), field or None, code


def _usage(response: Response) -> Json:
    return {
        "prompt_tokens": response.num_input_tokens,
        "completion_tokens": response.num_output_tokens,
        "total_tokens": response.num_input_tokens + response.num_output_tokens,
        "prompt_tokens_details": {"cached_tokens": response.num_cached_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": response.accepted_prediction_tokens,
            "rejected_prediction_tokens": response.rejected_prediction_tokens,
        },
    }
