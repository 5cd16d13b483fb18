"""Bounds the work that a client's JSON can cause, before it is parsed."""

import re

from specserve.core.errors import InvalidRequest
from specserve.core.options import MAX_PROMPT_IDS

MAX_STRUCTURE_BYTES = 2**17
MAX_KEY_LENGTH = 256

_ID = re.compile(rb"(?<![0-9])[0-9]{1,7},")


def check_structure(field: str, data: str | bytes | bytearray) -> None:
    """Refuses JSON with many values, since a parser holds the GIL for a time that grows with their number."""
    if len(data) <= MAX_STRUCTURE_BYTES:
        return
    raw = data.encode(errors="replace") if isinstance(data, str) else bytes(data)
    if b"\\" in raw:  # Without these two escapes, every quote begins or ends a string.
        raw = raw.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    size = raw.count(b'"')
    if size <= MAX_STRUCTURE_BYTES:
        outside = b"".join(raw.split(b'"')[::2]).translate(None, b" \t\r\n")
        is_near = len(outside) <= MAX_STRUCTURE_BYTES + 8 * MAX_PROMPT_IDS
        size += len(_ID.sub(b"", outside, MAX_PROMPT_IDS) if is_near else outside)  # A prompt's ids are free.
    if size > MAX_STRUCTURE_BYTES:
        cause = f"over {MAX_STRUCTURE_BYTES} bytes of it are outside its strings, beside {MAX_PROMPT_IDS} ids"
        raise InvalidRequest(field, f"the JSON has too many values: {cause}")


def check_keys(values: dict[str, object]) -> None:
    """Refuses a long key, since an unknown key is repeated in its error and compared with every known one."""
    for key in values:
        if len(key) > MAX_KEY_LENGTH:
            raise ValueError(f"a key should have at most {MAX_KEY_LENGTH} characters, not {len(key)}")
