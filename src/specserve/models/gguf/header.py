"""A GGUF file's metadata and its list of tensors. A fault in either raises ValueError."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField

from specserve.core.arrays import Array
from specserve.core.errors import one_line

_MAX_ITEMS = 2**21  # The longest real arrays, of merges, have a quarter as many.
_MAX_ENTRIES = 2**14  # of keys, and of tensors
_MAX_STRING = 2**26  # A whole tokenizer.json may be stored as one.
_MAX_DIMENSIONS = 4
_REQUIRED: Any = object()


class Tensor(NamedTuple):
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # with the outermost dimension first, as in numpy
    path: Path
    offset: int
    size: int  # in bytes


class Metadata(dict[str, Any]):
    """Hands out values of the expected type, and knows which have been asked for."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self._read: set[str] = set()

    def read(self, key: str, kind: type, default: Any = _REQUIRED) -> Any:
        self._read.add(key)
        if key not in self:
            if default is _REQUIRED:
                raise ValueError(f"it lacks the key {key}")
            return default
        if type(value := self[key]) is not kind and (type(value), kind) != (int, float):
            raise ValueError(f"{key} should be of type {kind.__name__}, not {value!r:.60}")
        return value

    def read_list(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        values: list[Any] = self.read(key, list)
        if not values or type(values[0]) is not kind or length not in (None, len(values)):
            raise ValueError(f"{key} should hold {length or 'some'} values of type {kind.__name__}")
        return values

    def refuse_unread(self, prefix: str, idle: dict[str, Any]) -> None:
        """A key after `prefix` may be left unread if it has its `idle` value, for which `...` means any."""
        for key, value in self.items():
            is_unread = key.startswith(prefix) and key not in self._read
            if is_unread and idle.get(key.removeprefix(prefix)) not in (value, ...):
                raise ValueError(f"{key!r:.80} with the value {value!r:.60} is not supported")


def read_header(path: Path) -> tuple[Metadata, dict[str, Tensor]]:
    _check_start(path)
    try:
        with np.errstate(over="raise"):
            reader = _Reader(path)
        values = {key: _value(field) for key, field in reader.fields.items()}
    except (EOFError, struct.error):
        size = path.stat().st_size
        raise ValueError(f"it is cut short or corrupt: it describes more than its {size:,} bytes") from None
    except (ValueError, KeyError, IndexError, ArithmeticError) as error:
        raise ValueError(f"its header is corrupt: {one_line(error)!a:.160}") from None
    tensors, end = {}, int(reader.data_offset)
    for each in reader.tensors:
        # llama.cpp too asks that tensors follow each other, which shows up a wrong type, shape or offset.
        if each.data_offset != end or not each.n_bytes:
            raise ValueError(f"its header is corrupt: the tensor {each.name!r:.80} is empty or out of place")
        shape = tuple(each.shape.tolist()[::-1])
        tensors[each.name] = Tensor(each.tensor_type, shape, path, end, int(each.n_bytes))
        end += int(each.n_bytes) + -int(each.n_bytes) % int(reader.alignment)
    return Metadata(values), tensors


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(24)
    if start.startswith(b"version https://git-lfs"):
        raise ValueError("it is a Git LFS pointer, not the model; run `git lfs pull`")
    if len(start) < 24:
        raise ValueError(f"it is cut short, at {len(start)} bytes" if start else "it is empty")
    magic, version, *counts = struct.unpack("<4sIQQ", start)
    if magic != b"GGUF":
        raise ValueError(f"it is not a GGUF file, since it starts with {magic!r}")
    if version in (2 << 24, 3 << 24):
        raise ValueError("it is big-endian; use a little-endian file")
    if version not in (2, 3):
        raise ValueError(f"GGUF version {version} is not supported; 2 and 3 are")
    if max(counts) > _MAX_ENTRIES:
        raise ValueError(f"its header is corrupt: it counts {counts[0]} tensors and {counts[1]} keys")


def _value(field: ReaderField) -> Any:
    """A float32 becomes the short decimal that it was rounded from, such as 0.6."""
    return float(str(field.parts[-1][0])) if field.types == [GGUFValueType.FLOAT32] else field.contents()


class _Reader(GGUFReader):
    """The package's reader trusts every length, and takes seconds over a vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return np.frombuffer(self.data.data, dtype, int(count), int(offset))

    def _get_str(self, offset: int) -> tuple[Array, Array]:
        length, text = super()._get_str(offset)
        _check_length(len(text), _MAX_STRING)
        return length, text

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[Array], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data, end = self.data.data, orig_offs + 12
        kind, count = struct.unpack_from("<IQ", data, orig_offs)
        _check_length(count, _MAX_ITEMS)
        if kind == GGUFValueType.STRING:
            items = np.empty(count, object)
            for index in range(count):
                start, end = end + 8, end + 8 + struct.unpack_from("<Q", data, end)[0]
                if end > min(len(data), start + _MAX_STRING):
                    raise EOFError
                items[index] = str(data[start:end], "utf-8")
        else:
            items = self._get(end, self.gguf_scalar_to_np[GGUFValueType(kind)], count)
            end += items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _get_tensor_info_field(self, orig_offs: int) -> ReaderField:
        field = super()._get_tensor_info_field(orig_offs)
        _check_length(len(field.parts[3]), _MAX_DIMENSIONS)
        if (kind := int(field.parts[4][0])) not in list(GGMLQuantizationType):
            raise NotImplementedError(
                f"the tensor {field.name!r:.80} is of type {kind}, which the gguf package does not know"
            )
        return field


def _check_length(length: int, limit: int) -> None:
    if length > limit:
        raise ValueError(f"a value has the length {length}")
