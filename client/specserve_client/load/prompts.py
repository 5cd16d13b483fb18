"""Prompt files, for the locust file and for specserve's commands alike."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specserve_client.load import BadSetting

_TEXT_KEYS = ("prompt", "text_input", "text", "turns")
# Spec-Bench reports MT-Bench's eight categories as one task.
_CHAT_CATEGORIES = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


@dataclass(frozen=True)
class Prompt:
    id: str
    task: str
    text: str


def parse_prompts(text: str, path: Path) -> list[Prompt]:
    """One prompt a line. The lines are JSON if the file's name says so, or the first starts with a brace."""
    # Not splitlines, which would also split at the Unicode separators that a JSON string may hold.
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        raise BadSetting(f"{path}: holds no prompts")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or lines[0][1].startswith("{"):
        return [_from_json(line, path, number) for number, line in lines]
    return [Prompt(str(number), "prompts", line) for number, line in lines]


def load_prompts(path: Path) -> list[Prompt]:
    try:
        return parse_prompts(path.read_text(encoding="utf-8-sig"), path)
    except OSError as error:
        raise BadSetting(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise BadSetting(f"{path}: not UTF-8 text; save the file as UTF-8") from None


def _from_json(line: str, path: Path, number: int) -> Prompt:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise BadSetting(
            f"{path}:{number}: not JSON Lines, which has one whole object a line: {error.msg}"
        ) from None
    record: dict[str, Any] = value if isinstance(value, dict) else {"prompt": value}
    key = next((key for key in _TEXT_KEYS if key in record), "")
    text = record.get(key)
    if key == "turns" and isinstance(text, list) and text:
        text = text[0]
    if not isinstance(text, str) or not text.strip():
        raise BadSetting(f"{path}:{number}: needs text under one of the keys {', '.join(_TEXT_KEYS)}")
    task = str(record.get("task") or record.get("category") or "prompts")
    if key == "turns" and task in _CHAT_CATEGORIES:
        task = "chat"
    return Prompt(str(record.get("question_id", record.get("id", number))), task, text)
