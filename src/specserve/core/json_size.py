"""Bounds the work that a client's JSON can cause, before it is parsed."""

from specserve.core.errors import InvalidRequest

MAX_STRUCTURE_BYTES = 2**17
MAX_KEY_LENGTH = 256


def check_structure(field: str, data: str | bytes | bytearray) -> None:
    """Refuses JSON with many values, since a parser holds the GIL for a time that grows with their number."""
    if len(data) <= MAX_STRUCTURE_BYTES:
        return
    raw = data.encode(errors="replace") if isinstance(data, str) else bytes(data)
    if b"\\" in raw:  # Without these two escapes, every quote begins or ends a string.
        raw = raw.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    size = raw.count(b'"')
    if size <= MAX_STRUCTURE_BYTES:
        size += len(b"".join(raw.split(b'"')[::2]).translate(None, b" \t\r\n"))
    if size > MAX_STRUCTURE_BYTES:
        cause = f"over {MAX_STRUCTURE_BYTES} bytes of it are outside its strings"
        raise InvalidRequest(field, f"the JSON has too many values: {cause}")


def check_keys(values: dict[str, object]) -> None:
    """Refuses a long key, since an unknown key is repeated in its error and compared with every known one."""
    for key in values:
        if len(key) > MAX_KEY_LENGTH:
            raise ValueError(f"a key should have at most {MAX_KEY_LENGTH} characters, not {len(key)}")
