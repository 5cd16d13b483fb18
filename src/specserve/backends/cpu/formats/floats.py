"""Weights that stay floats. The tile widens them in registers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir

from specserve.backends.cpu import simd
from specserve.backends.cpu.formats.base import Format, in_pairs
from specserve.backends.cpu.simd import F32, FLOATS, I32, INTS, LANES, PANEL, emit_load
from specserve.core.arrays import Array, Floats

# A word holds the columns j and j + LANES, so a shift or a mask makes a float of either.
_BF16_ORDER = np.arange(PANEL).reshape(2, 2, LANES).transpose(0, 2, 1).ravel()


def _pack(dtype: str, arrange: Callable[[Array], Array], values: Array) -> tuple[Array, float]:
    """The items are integers, which numpy moves much faster than bfloat16."""
    return arrange(values.astype(dtype, copy=False).view(f"u{np.dtype(dtype).itemsize}")), 1


def _emit_bf16(builder: Any, source: Any) -> list[Any]:
    words = emit_load(builder, source, ir.VectorType(I32, LANES))
    low, high = builder.shl(words, INTS([16] * LANES)), builder.and_(words, INTS([-65536] * LANES))
    return [builder.bitcast(low, FLOATS), builder.bitcast(high, FLOATS)]


def _emit_floats(kind: Any, builder: Any, source: Any) -> list[Any]:
    vector = ir.VectorType(kind, LANES)
    first = builder.bitcast(source, vector.as_pointer())
    loaded = [emit_load(builder, builder.gep(first, [I32(number)]), vector) for number in range(2)]
    return loaded if kind == F32 else [builder.fpext(each, FLOATS) for each in loaded]


def _round_to_bf16(source: Floats, items: int, target: Floats) -> None:
    for at in range(0, 2 * items, LANES):
        simd.store_bf16(target, at, simd.load(source, at))
    target[len(target) - 1] = 1


_emit_words, _emit_halves = partial(_emit_floats, F32), partial(_emit_floats, ir.HalfType())
_pack_pairs = partial(_pack, "bfloat16", in_pairs)

BFLOAT16 = Format("bfloat16", 2, partial(_pack, "bfloat16", lambda bits: bits[:, _BF16_ORDER]), _emit_bf16)
FLOAT16 = Format("float16", 2, partial(_pack, "float16", np.asarray), _emit_halves)
FLOAT32 = Format("float32", 4, partial(_pack, "float32", np.asarray), _emit_words)
# For `activation_dtype: bfloat16`, one instruction takes two k, which doubles the speed.
BFLOAT16_DOT = Format("bfloat16_dot", 4, _pack_pairs, _emit_words, simd.emit_bf16_dot, _round_to_bf16)
