"""Turns one record of a prompt file into the request that it stands for. A bad one raises ValueError."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, cast

from specserve_client.messages import Message, Options

TEXT_KEYS = ("prompt", "text_input", "text")
CHAT_KEYS = ("messages", "conversations", "conversation")

Json = dict[str, Any]

# A batch file or a log holds the request, or only its options, under one of these.
_ENVELOPES = ("body", "request", "params", "parameters", "options")
_LABELS = ("id", "custom_id", "question_id", "task", "category", "url")  # These count from outside it too.
_CHAT_IDS = ("conversation_id", "chat_id", "session_id", "thread_id")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "function_call"], "assistant"),
    **{"human": "user", "observation": "tool", "function": "tool"},
}
_NUMBERS = {
    **dict.fromkeys(["temperature", "top_p", "min_p"], float),
    **dict.fromkeys(["repetition_penalty", "presence_penalty", "frequency_penalty"], float),
    **dict.fromkeys(["top_k", "seed", "max_tokens"], int),
}
_AS_THEY_ARE = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "chat_template_kwargs")
_JSON_CELLS = (
    *CHAT_KEYS,
    *_AS_THEY_ARE,
    "functions",
    "response_format",
    "guided_json",
    "logit_bias",
    "history",
)


def unwrap(value: Any) -> Json:
    """Gives the request's keys, at one level. A table's cell, and ShareGPT's `tools`, hold JSON as text."""
    if not isinstance(value, dict):
        return {"messages" if isinstance(value, list) else "prompt": value}
    record = {key: _decoded(key, item) for key, item in value.items() if item not in (None, "", [])}
    for inner in (record[key] for key in _ENVELOPES if isinstance(record.get(key), dict)):
        if _has_text(inner):
            return unwrap(inner) | {key: record[key] for key in record.keys() & _LABELS}
        record = {key: item for key, item in inner.items() if item is not None} | record
    if isinstance(turns := record.get("prompt"), list) and isinstance(turns[0], dict):
        record["messages"] = turns
    return record | {key: [] for key in CHAT_KEYS if value.get(key) == []}


def _decoded(key: str, value: Any) -> Any:
    text = value.strip() if isinstance(value, str) else ""
    if key == "parallel_tool_calls" and text.lower() in ("true", "false"):
        return text.lower() == "true"
    starts = {"stop": '["', "prediction": '{"', **dict.fromkeys(_ENVELOPES, '{"')}
    if not text.startswith(starts.get(key, ("[", "{") if key in _JSON_CELLS else ())):
        return value
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"{key}: is not valid JSON") from None


def are_messages(values: list[Any]) -> bool:
    """A chat's export may have a record for each message. Texts that are all the user's are prompts."""
    if not all(
        isinstance(each, dict) and not each.keys() & {"prompt", "turns", *CHAT_KEYS} for each in values
    ):
        return False
    roles = {_ROLES.get(str(each.get("role", each.get("from"))).lower()) for each in values}
    return bool(roles) and None not in roles and (roles != {"user"} or not any(map(_has_text, values)))


def chat_of(message: Json) -> str:
    return str(next((message[key] for key in _CHAT_IDS if key in message), ""))


def content_of(record: Json) -> str | list[Message]:
    """A conversation loses its last answer, which is what is asked for. Without a question it is empty."""
    url = str(record.get("url", "/completions"))
    if "custom_id" in record and not url.endswith("/completions"):
        raise ValueError(f"is a request to {url:.60}; only chat completions and completions are replayed")
    if "custom_id" in record and "response" in record and not _has_text(record):
        raise ValueError("is one of a batch's results; give the batch's input file")
    turns = next((record[key] for key in CHAT_KEYS if isinstance(record.get(key), list)), None)
    if turns is None:
        text = next((record[key] for key in (*TEXT_KEYS, "turns") if key in record), None)
        text = text[0] if isinstance(text, list) and ("turns" in record or len(text) == 1) else text
        if not isinstance(text, str) or not text.strip():
            keys = ", ".join([*TEXT_KEYS, "turns", *CHAT_KEYS[:2]])
            raise ValueError(f"needs text under one of the keys {keys}")
        turns = [*_history(record.get("history")), {"role": "user", "content": text}]
    messages, system = list(map(_message, turns)), record.get("system") or record.get("system_prompt")
    if system and not any(each["role"] == "system" for each in messages):
        messages.insert(0, _message({"role": "system", "content": system}))
    while messages and messages[-1]["role"] in ("assistant", "system", "developer"):
        messages.pop()
    is_plain = len(messages) == 1 and messages[0].keys() == {"role", "content"}
    return messages[0]["content"] or [] if is_plain and messages[0]["role"] == "user" else messages


def options_of(record: Json) -> Options:
    """Other keys, such as a log's times and its model, are passed over."""
    record = {"max_tokens": record.get("max_completion_tokens", record.get("num_predict")), **record}
    options: Json = {key: record[key] for key in _AS_THEY_ARE if key in record}
    options |= {key: _number(key, record[key]) for key in _NUMBERS if record.get(key) is not None}
    if tools := options.pop("tools", None) or record.get("functions"):
        options["tools"] = [_tool(each) for each in _listed("tools", tools)]
    if "functions" in record and (choice := record.get("function_call")):
        options["tool_choice"] = _tool(choice) if isinstance(choice, dict) else choice
    if isinstance(schema := record.get("guided_json", record.get("format")), dict):  # vLLM's, and Ollama's
        options["json_schema"] = schema
    elif schema == "json" and "model" in record:
        options["guided_decoding_guide_type"] = "json"
    if "stop" in record:
        options["stop_words"] = record["stop"]
    if isinstance(biases := record.get("logit_bias"), dict) and biases:
        options["logit_bias_ids"] = [_number("logit_bias", token) for token in biases]
        options["logit_bias_weights"] = list(biases.values())
    if isinstance(prediction := record.get("prediction"), dict):
        options["prediction"] = _text(prediction.get("content"))
    match record.get("response_format"):
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            options["json_schema"] = schema
        case {"type": "json_object"}:
            options["guided_decoding_guide_type"] = "json"
        case None | {"type": "text"}:
            pass
        case other:
            raise ValueError(f"response_format: should be text, json_object or a schema, not {other!r:.60}")
    if re.search(r"(?<!chat)/completions$", str(record.get("url"))):
        options["chat"] = False
    return cast(Options, options)


def _has_text(record: Json) -> bool:
    return bool(record.keys() & {*TEXT_KEYS, *CHAT_KEYS, "turns"})


def _history(turns: Any) -> list[Any]:
    """Alpaca's files have pairs of a question and its answer."""
    if not isinstance(turns, list):
        return []
    if not all(isinstance(each, list) and len(each) == 2 for each in turns):
        return turns
    return [
        {"role": role, "content": text}
        for pair in turns
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise ValueError(f"a message should be an object with a role, not {turn!r:.60}")
    speaker = str(turn.get("role", turn.get("from"))).lower()
    if speaker not in _ROLES:
        raise ValueError(f"a message's role should be system, user, assistant or tool, not {speaker!r:.60}")
    content = next((turn[key] for key in ("content", "value", "text") if key in turn), None)
    is_result = _ROLES[speaker] == "tool" and isinstance(content, dict)
    text = json.dumps(content, ensure_ascii=False) if is_result else _text(content)
    calls = _listed("tool_calls", turn.get("tool_calls") or turn.get("function_call") or [])
    if speaker == "function_call":
        try:
            text, calls = "", _listed("function_call", json.loads(text))
        except (ValueError, RecursionError):
            raise ValueError("a function_call should be JSON with a name and arguments") from None
    optional = {
        "name": turn.get("name"),
        "reasoning": turn.get("reasoning") or turn.get("reasoning_content"),
        "tool_calls": [{"id": each.get("id", ""), **_tool(each)} for each in calls],
        "tool_call_id": turn.get("tool_call_id"),
    }
    given = {key: value for key, value in optional.items() if value}
    return cast(Message, {"role": _ROLES[speaker], "content": text, **given})


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    for part in (parts := _listed("content", content)):
        if not isinstance(part.get("text"), str):
            raise ValueError(f"only text is served, not a part of type {part.get('type')!r:.60}")
    return "\n".join(part["text"] for part in parts)


def _listed(key: str, value: Any) -> list[Json]:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{key}: should be a list of objects, not {value!r:.60}")
    return items


def _tool(value: Mapping[str, Any]) -> Json:
    """ShareGPT, and OpenAI's older `functions`, leave out the wrapper of a tool or a call."""
    bare = {key: item for key, item in value.items() if key not in ("id", "type")}
    return {"type": "function", "function": value.get("function", bare)}


def _number(key: str, value: Any) -> float:
    """A spreadsheet may write 0,7. In a whole number, a comma could also set off thousands."""
    kind = _NUMBERS.get(key, int)
    try:
        text = str(value).replace(",", ".") if kind is float else str(value).removesuffix(".0")
        if math.isfinite(number := kind(text)):
            return cast(float, number)
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{key}: should be a {'whole ' * (kind is int)}number, not {value!r:.60}")
