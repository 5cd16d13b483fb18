"""The benchmark's prompts: its own few, or a user's file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specserve.core.errors import ConfigError
from specserve.core.files import read_text

BUILT_IN = Path(__file__).with_name("prompts.jsonl")

_TEXT_KEYS = ("prompt", "text_input", "text", "turns")
# Spec-Bench reports MT-Bench's eight categories as one task.
_CHAT_CATEGORIES = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}


@dataclass(frozen=True)
class Prompt:
    id: str
    task: str
    text: str


def read_prompts(path: Path, ids: Sequence[str] | None = None) -> list[Prompt]:
    """One prompt a line. The lines are JSON if the file's name says so, or the first starts with a brace."""
    # Not splitlines, which would also split at the Unicode separators that a JSON string may hold.
    lines = [
        (number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()
    ]
    if not lines:
        raise ConfigError(f"{path}: holds no prompts")
    if path.suffix.lower() in (".jsonl", ".ndjson", ".json") or lines[0][1].startswith("{"):
        prompts = [_from_json(line, path, number) for number, line in lines]
    else:
        prompts = [Prompt(str(number), "prompts", line) for number, line in lines]
    if ids is None:
        return prompts
    if not ids or (missing := set(ids) - {prompt.id for prompt in prompts}):
        raise ConfigError(f"{path}: no prompt has the id {min(missing)}" if ids else "--ids names no prompt")
    return [prompt for prompt in prompts if prompt.id in ids]


def _from_json(line: str, path: Path, number: int) -> Prompt:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"{path}:{number}: not JSON Lines, which has one whole object a line: {error.msg}"
        ) from None
    record: dict[str, Any] = value if isinstance(value, dict) else {"prompt": value}
    key = next((key for key in _TEXT_KEYS if key in record), "")
    text = record.get(key)
    if key == "turns" and isinstance(text, list) and text:
        text = text[0]
    if not isinstance(text, str) or not text.strip():
        raise ConfigError(f"{path}:{number}: needs text under one of the keys {', '.join(_TEXT_KEYS)}")
    task = str(record.get("task") or record.get("category") or "prompts")
    if key == "turns" and task in _CHAT_CATEGORIES:
        task = "chat"
    return Prompt(str(record.get("question_id", record.get("id", number))), task, text)
