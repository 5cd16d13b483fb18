"""Reads prompt files, for the locust file and for specserve's commands alike."""

import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specserve_client.load import BadSetting

FORMATS = "plain text, JSON Lines, a JSON array, CSV or TSV"

_TEXT_KEYS = ("prompt", "text_input", "text", "turns")
_TEXT_COLUMNS = _TEXT_KEYS[:-1]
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


@dataclass(frozen=True)
class Prompt:
    id: str
    task: str
    text: str


def load_prompts(path: Path) -> list[Prompt]:
    """A file is plain text, with one prompt a line, only if neither its name nor its text says otherwise."""
    text, suffix = _read(path), path.suffix.lower()
    # `splitlines` would also split at the Unicode separators that a prompt may hold.
    lines = {number: line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        prompts = []
    elif suffix in _JSON_SUFFIXES or _is_json(text, list(lines.values())):
        prompts = [_prompt(record, path) for record in _json_records(text, path)]
    elif delimiter := _find_delimiter(text, suffix):
        prompts = [_prompt(record, path) for record in _table_records(text, delimiter, path)]
    else:
        prompts = [Prompt(str(number), "prompts", line) for number, line in lines.items()]
    if not prompts:
        raise BadSetting(f"{path}: holds no prompts")
    return prompts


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
    return text.replace("\n\ufeff", "\n")  # Concatenated files have a byte-order mark at each seam.


def _is_json(text: str, lines: list[str]) -> bool:
    """Plain text too may start with a bracket or a quotation mark."""
    if re.match(r'\s*(\{|\[\s*\{|\[ *\n|\[ *(".*)?\]\s*\Z)', text, re.DOTALL):
        return True
    if any(re.match(rf'\{{.*"({"|".join(_TEXT_KEYS)})"\s*:', line) for line in lines):
        return True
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
    names = [name.strip().lower() for name in header]
    if not set(names) & set(_TEXT_COLUMNS):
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
            cells = zip(names, map(str.strip, row), strict=True)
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
    record: dict[str, Any] = value if isinstance(value, dict) else {"prompt": value}
    key = next((key for key in _TEXT_KEYS if key in record), "")
    text = record.get(key)
    if key == "turns" and isinstance(text, list) and text:
        text = text[0]
    if not isinstance(text, str) or not text.strip():
        raise BadSetting(f"{origin}: needs text under one of the keys {', '.join(_TEXT_KEYS)}")
    task = str(record.get("task") or record.get("category") or "prompts")
    if key == "turns" and task in _CHAT_CATEGORIES:
        task = "chat"
    prompt = Prompt(str(record.get("question_id", record.get("id", number))), task, text)
    if re.search(r"[\ud800-\udfff]", prompt.id + task + text):
        raise BadSetting(f"{origin}: holds half of a character, as a \\u escape without its pair")
    return prompt
