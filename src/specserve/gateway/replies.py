"""The client's responses and errors, in OpenAI's shapes."""

import time
import uuid
from typing import Any

from specserve.gateway.bodies import Body, ChatBody
from specserve_client import ClientError, InvalidRequest, RequestTimeout, Response, Unavailable

Json = dict[str, Any]

_STATUSES: dict[type[ClientError], int] = {InvalidRequest: 400, Unavailable: 503, RequestTimeout: 504}
_FIELDS = {
    "stop_words": "stop",
    "logit_bias_ids": "logit_bias",
    "end_id": "ignore_eos",
}  # by the server's name
_DRAFT_FIGURES = [
    "draft_method",
    "gate_reason",
    "num_target_passes",
    "total_draft_tokens",
    "total_accepted_draft_tokens",
]


class Replies:
    """For one request."""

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
        self._offset = 0  # of the next token's text
        self._role = {"role": "assistant"}

    def whole(self, answer: Response) -> Json:
        return self._reply(answer) | {"usage": _usage(answer)}

    def events(self, chunk: Response) -> list[Json]:
        wanted, events = self._body.stream_options, [self._reply(chunk)]
        if wanted.include_usage or wanted.continuous_usage_stats:
            events[0]["usage"] = _usage(chunk) if wanted.continuous_usage_stats else None
        if wanted.include_usage and chunk.finish_reason:
            events.append(self._head | {"choices": [], "usage": _usage(chunk)})
        return events

    def _reply(self, response: Response) -> Json:
        choice: Json = {"index": 0, "finish_reason": response.finish_reason or None}
        choice["logprobs"] = self._log_probs(response) if self._has_log_probs else None
        if self._is_chat:
            choice["delta" if self._body.stream else "message"] = self._role | {"content": response.text}
            self._role = {}  # only the first delta has it
        else:
            choice["text"] = response.text
        reply = self._head | {"choices": [choice]}
        if response.finish_reason:
            reply["speculation"] = {name: getattr(response, name) for name in _DRAFT_FIGURES}
        return reply

    def _log_probs(self, response: Response) -> Json:
        entries = response.top_log_probs
        if self._is_chat:
            return {"content": list(entries)}
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(
                byte & 0xC0 != 0x80 for byte in entry["bytes"]
            )  # those that begin a character
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {each["token"]: each["logprob"] for each in (*entry["top_logprobs"], entry)}
                for entry in entries
            ],
            "text_offset": offsets,
        }


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def describe_error(error: ClientError, body: Body | None) -> tuple[int, Json]:
    """The status and the body. The input that the server names becomes the field that the caller wrote."""
    status = _STATUSES.get(type(error), 500)
    if status != 400:
        return status, error_body(status, str(error))
    is_chat, is_regex = isinstance(body, ChatBody), body is not None and body.guided_regex is not None
    fields = _FIELDS | {
        **dict.fromkeys(["text_input", "chat"], "messages" if is_chat else "prompt"),
        **dict.fromkeys(
            ["guided_decoding_guide", "guided_decoding_guide_type"],
            "guided_regex" if is_regex else "response_format",
        ),
        "top_log_probs": "top_logprobs" if is_chat else "logprobs",
        "return_log_probs": "logprobs",
    }
    if isinstance(body, ChatBody) and body.max_completion_tokens is not None:
        fields["max_tokens"] = "max_completion_tokens"
    name, _, cause = str(error).partition(": ")
    if not cause or " " in name:
        return status, error_body(status, str(error))
    name = fields.get(name.partition("[")[0], name)
    code = "context_length_exceeded" if "(max_model_len)" in cause else None
    return status, error_body(status, f"{name}: {cause}", name, code)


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
