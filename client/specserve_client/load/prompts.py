"""Reads prompt files, for the locust file and for specserve's commands alike."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specserve_client.load import BadSetting
from specserve_client.load.records import (
    CHAT_KEYS,
    TEXT_KEYS,
    are_messages,
    chat_of,
    content_of,
    options_of,
    unwrap,
)
from specserve_client.messages import Message, Options

FORMATS = "plain text, JSON Lines, a JSON array, CSV or TSV"

_TEXT_COLUMNS = (*TEXT_KEYS, *CHAT_KEYS[:2])
_MESSAGE_COLUMNS = {"role", "content"}
# Spec-Bench reports MT-Bench's eight categories as one task.
_CHAT_CATEGORIES = {"writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"}

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".psv": "|"}
_OTHER_SUFFIXES = re.compile(
    r"\.(ya?ml|toml|ini|xml|html?|rtf|ipynb|json[5c]|parquet|arrow|xlsx?|ods|docx?|pdf|gz|zip|zst|bz2|xz)"
)
_OTHER_STARTS = {
    "a Git LFS pointer": r"version \S+/git-lfs\.",
    "HTML or XML": r"<(\?xml|!doctype|html\b)",
    "PDF": r"%PDF-",
    "RTF": r"\{\\rtf",
    "TOML": r"\[\[?[\w.-]+\]\]?\n+[\w.-]+ *=",
    "YAML": r"%YAML|---\n|[\w-]+: *\n+ *- |- [\w-]+: .*\n +\S",
}
_MARKDOWN = re.compile(r"^(#+ |```|[-*>|] |[-=]{3,}$)", re.MULTILINE)
# This finds bytes that are not UTF-8, surrogates, and the control characters that no text holds.
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a\ud800-\udfff]")
_QUOTED_BREAK = re.compile(r'(^|[,;\t])"[^"\n]*\n[^"]*"([,;\t]|$)', re.MULTILINE)
_NOT_BLANK = re.compile(r"\S")

_Record = tuple[int, int, Any]  # line, default id, value

log = logging.getLogger("specserve")


@dataclass(frozen=True)
class Prompt:
    id: str
    task: str
    content: str | list[Message] = field(hash=False)  # A lone message of the user's is its text.
    options: Options = field(default_factory=Options, hash=False)  # what its record says of the request

    def request(self, usual: Options, forced: Options) -> Options:
        """The record's options go over `usual`, whose `max_tokens` they cannot exceed, and under `forced`."""
        options: Options = {**usual, **self.options, **forced}
        if (most := usual.get("max_tokens") or 0) > 0 and not 0 < (options["max_tokens"] or 0) < most:
            options["max_tokens"] = most
        if not isinstance(self.content, str) or "tools" in options:
            options["chat"] = isinstance(self.content, str) or None
        return options


def load_prompts(path: Path) -> list[Prompt]:
    """A file is plain text, with one prompt a line, only if neither its name nor its text says otherwise."""
    text, suffix = _read(path), path.suffix.lower()
    # `splitlines` would also split at the Unicode separators that a prompt may hold.
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        prompts = []
    elif suffix in _JSON_SUFFIXES or _is_json(text, list(lines.values())):
        prompts = [_prompt(record, path) for record in _grouped(_json_records(text, path))]
    elif delimiter := _find_delimiter(text, suffix):
        prompts = [_prompt(record, path) for record in _grouped([*_table_records(text, delimiter, path)])]
    else:
        prompts = [Prompt(str(number), "prompts", line) for number, line in lines.items()]
    if not (asking := [prompt for prompt in prompts if prompt.content]):
        raise BadSetting(f"{path}: holds no prompts")
    if left_out := len(prompts) - len(asking):  # ShareGPT has many conversations that were cut short.
        log.warning("%s: %d of its conversations ask for nothing, and are left out.", path, left_out)
    return asking


def _read(path: Path) -> str:
    suffix = path.suffix.lower()
    if _OTHER_SUFFIXES.fullmatch(suffix):
        raise BadSetting(f"{path}: a {suffix} file is not read; save the prompts as {FORMATS}")
    try:
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise BadSetting(f"cannot read {path}: {error.strerror}") from None
    if found := _NOT_TEXT.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise BadSetting(f"{path}:{line}: not UTF-8 text; save the prompts in UTF-8, as {FORMATS}")
    kinds = [kind for kind, start in _OTHER_STARTS.items() if re.match(start, text.lstrip(), re.IGNORECASE)]
    if suffix in (".md", ".markdown") and _MARKDOWN.search(text):
        kinds.append("Markdown")
    if kinds:
        raise BadSetting(f"{path}: is {kinds[0]}, which is not read; save the prompts as {FORMATS}")
    text = re.sub(r"\Asep=[,;\t|]\n", "\n", text)  # Excel takes its delimiter from such a line.
    return text.replace("\n\ufeff", "\n")  # Concatenated files have a byte-order mark at each seam.


def _is_json(text: str, lines: list[str]) -> bool:
    """Plain text too may start with a bracket or a quotation mark."""
    if re.match(r'\s*(\{|(\[\s*){1,2}\{|\[ *\n|\[ *(".*)?\]\s*\Z)', text, re.DOTALL):
        return True
    if any(re.match(rf'\{{.*"({"|".join(_TEXT_COLUMNS)}|turns)"\s*:', line) for line in lines):
        return True
    if lines[0].strip('"').lower() in _TEXT_COLUMNS:  # A table of one column may have every cell quoted.
        return False
    with suppress(ValueError):
        return len(lines) > 1 and all(line[0] == '"' and json.loads(line) for line in lines)
    return False


def _json_records(text: str, path: Path) -> list[_Record]:
    """The text is one array, or values that follow each other, on a line or more each."""
    records, decoder = list[_Record](), json.JSONDecoder()
    line, start, end = 1, 0, 0
    while found := _NOT_BLANK.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            line = min(error.lineno, text.rstrip().count("\n") + 1)
            raise BadSetting(f"{path}:{line}: not JSON Lines or a JSON array: {error.msg}") from None
        except (RecursionError, ValueError):
            raise BadSetting(f"{path}:{line}: is nested too deeply, or has too long a number") from None
        records.append((line, line, value))
    if len(records) == 1 and isinstance(value, list):
        return [(0, origin, each) for origin, each in enumerate(value, 1)]
    return records


def _grouped(records: list[_Record]) -> list[_Record]:
    """Records that are single messages become one for each conversation."""
    if not are_messages([value for *_, value in records]):
        return records
    chats: dict[str, _Record] = {}
    for line, number, message in records:
        chats.setdefault(chat_of(message), (line, number, []))[2].append(message)
    return list(chats.values())


def _find_delimiter(text: str, suffix: str) -> str | None:
    """A table is known by its header, which may be under a title, or may lack a column of text."""
    for number, line in enumerate(text.strip().split("\n", 5)[:5]):
        for delimiter in ",\t;|":
            names = [name.strip(' "').lower() for name in line.split(delimiter)]
            is_prose = any(" " in name for name in names) and (number or f"{delimiter} " in line)
            if len(names) > 1 and set(names) & set(_TEXT_COLUMNS) and not is_prose:
                return delimiter
            is_header = re.fullmatch(rf'"?\w+"?([{delimiter}]"?\w+"?)+', line)
            if is_header and not number and text.count(delimiter) > line.count(delimiter):
                return delimiter
        if not number and line.strip(' "').lower() in _TEXT_COLUMNS:
            return _TABLE_SUFFIXES.get(suffix, ",")
    return _TABLE_SUFFIXES.get(suffix, "," if _QUOTED_BREAK.search(text) else None)


def _table_records(text: str, delimiter: str, path: Path) -> Iterator[_Record]:
    rows = _rows(text, delimiter, path)
    line, header = next(rows, (1, []))
    names = [re.sub(r"[ -]", "_", name.strip().lower()) for name in header]
    if not (set(names) & set(_TEXT_COLUMNS) or set(names) >= _MESSAGE_COLUMNS):
        raise BadSetting(
            f"{path}:{line}: a CSV or TSV file must start with a header that names one of the columns "
            f"{', '.join(_TEXT_COLUMNS)}; one prompt a line goes in a .txt file that starts with a sentence"
        )
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise BadSetting(f"{path}:{line}: the column {twice[0]!r} is there twice")
    for line, row in rows:
        if len(row) != len(names):
            raise BadSetting(
                f"{path}:{line}: has {len(row)} fields where the header has {len(names)}; "
                f"a text that holds {delimiter!r} or a line break needs double quotes"
            )
        if row != header:  # Concatenated files repeat the header.
            # Code, and a stop string, may begin or end with white space.
            cells = zip(names, (cell if "\n" in cell else cell.strip() for cell in row), strict=True)
            yield line, line, {name: cell for name, cell in cells if cell}


def _rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank, each with the number of its first line."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if "".join(row).strip():
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise BadSetting(f"{path}:{line}: not valid CSV or TSV, by its double quotes: {error}") from None


def _prompt(found: _Record, path: Path) -> Prompt:
    line, number, value = found
    origin = f"{path}:{line}" if line else f"{path}: item {number}"
    try:
        record = unwrap(value)
        content, options = content_of(record), options_of(record)
        task = str(record.get("task") or record.get("category") or "prompts")
        task = "chat" if "turns" in record and task in _CHAT_CATEGORIES else task
        name = str(next((record[key] for key in ("question_id", "custom_id", "id") if key in record), number))
        if re.search(r"[\ud800-\udfff]", json.dumps([name, task, content, options], ensure_ascii=False)):
            raise ValueError("holds half of a character, as a \\u escape without its pair")
    except (ValueError, RecursionError) as error:
        raise BadSetting(f"{origin}: {error}") from None
    return Prompt(name, task, content, options)
