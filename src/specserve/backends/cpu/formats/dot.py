"""Sums of the products of bytes, in each instruction set. A lane takes four weights and four inputs at once.

A weight is an unsigned code less `zero`, and an input is -127 to 127. The sums are exact.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

from llvmlite import ir

from specserve.backends.cpu import simd
from specserve.backends.cpu.simd import (
    FEATURES,
    FLOATS,
    I8,
    I16,
    I32,
    INTS,
    IS_X86_REGISTER,
    LANES,
    SHORTS,
    call,
)
from specserve.models.blocks import BLOCK, Layout

BYTES = ir.VectorType(I8, 4 * LANES)


@dataclass(frozen=True)
class Dot:
    """This one is portable. Every vector is given and returned as INTS."""

    bits: int
    zero: int

    @property
    def most_inputs(self) -> int:
        """A sum must be finished after so many."""
        return BLOCK

    def emit_start(self, builder: Any, inputs: Any) -> Any:
        """The word that a sum over these inputs starts from. They are a vector of int32."""
        return I32(0)

    def emit_weights(self, builder: Any, codes: Any) -> Any:
        """Turns codes into what `emit_add` takes, once for all rows."""
        return builder.bitcast(builder.sub(builder.bitcast(codes, BYTES), BYTES(self.zero)), INTS)

    def emit_add(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        return _emit_portable(builder, total, weights, inputs, 8)

    def emit_finish(self, builder: Any, total: Any) -> Any:
        return total

    def emit_subscales(self, builder: Any, subscales: Any) -> Any:
        """Turns a byte for each lane into what `emit_scale` takes, once for all rows."""
        return builder.sitofp(subscales, FLOATS)

    def emit_scale(self, builder: Any, subtotal: Any, total: Any, subscales: Any) -> Any:
        """Adds a sum that is not finished, times its subscale, to the FLOATS that `emit_subtotal` reads."""
        finished = builder.sitofp(self.emit_finish(builder, total), FLOATS)
        return simd.emit_fma(builder, finished, subscales, subtotal)

    def emit_subtotal(self, builder: Any, subtotal: Any) -> Any:
        return subtotal


class _Sdot(Dot):
    """Arm's dot product, on each of a vector's two registers."""

    def emit_add(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        words, signed, sums = ir.VectorType(I32, 4), ir.VectorType(I8, 16), []
        for lanes in (0, 1, 2, 3), (4, 5, 6, 7):
            own, *pair = (simd.emit_lanes(builder, each, lanes) for each in (total, weights, inputs))
            pair = [builder.bitcast(each, signed) for each in pair]
            sums.append(call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", words, own, *pair))
        return builder.shuffle_vector(*sums, INTS(list(range(LANES))))


class _Vnni(Dot):
    """x86 multiplies unsigned bytes by signed ones, so the sum starts from what `zero` takes away."""

    def emit_start(self, builder: Any, inputs: Any) -> Any:
        return builder.mul(simd.emit_reduce(builder, "add", inputs), I32(-self.zero))

    def emit_weights(self, builder: Any, codes: Any) -> Any:
        return codes

    def emit_add(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, total, weights, inputs)


class _Shorts(_Vnni):
    """Without VNNI, a lane holds two sums of 16 bits. They may wrap round on the way, if the end fits."""

    @property
    def most_inputs(self) -> int:
        return BLOCK if max(self.zero, 2**self.bits - self.zero) <= 16 else BLOCK // 2

    def emit_start(self, builder: Any, inputs: Any) -> Any:
        shares = ([at for at in range(inputs.type.count) if at // 2 % 2 == which] for which in range(2))
        start = super().emit_start
        low, high = (start(builder, simd.emit_lanes(builder, inputs, each)) for each in shares)
        return builder.or_(builder.and_(low, I32(0xFFFF)), builder.shl(high, I32(16)))

    def emit_add(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        products = _emit_byte_pairs(builder, *(builder.bitcast(each, BYTES) for each in (weights, inputs)))
        return builder.bitcast(builder.add(builder.bitcast(total, SHORTS), products), INTS)

    def emit_finish(self, builder: Any, total: Any) -> Any:
        return emit_short_dot(builder, INTS(0), total, INTS(0x10001))

    def emit_subscales(self, builder: Any, subscales: Any) -> Any:
        twice = simd.emit_lanes(builder, subscales, [lane // 2 for lane in range(2 * LANES)])
        return builder.bitcast(builder.sext(twice, SHORTS), INTS)

    def emit_scale(self, builder: Any, subtotal: Any, total: Any, subscales: Any) -> Any:
        """The step that finishes a sum scales it too, so the subtotal's bits are an integer's."""
        added = emit_short_dot(builder, builder.bitcast(subtotal, INTS), total, subscales)
        return builder.bitcast(added, FLOATS)

    def emit_subtotal(self, builder: Any, subtotal: Any) -> Any:
        return builder.sitofp(builder.bitcast(subtotal, INTS), FLOATS)


class _Signs(Dot):
    """Two products of whole bytes overflow 16 bits, unless the weight's sign moves to the input."""

    def emit_add(self, builder: Any, total: Any, weights: Any, inputs: Any) -> Any:
        weights, inputs = (builder.bitcast(each, BYTES) for each in (weights, inputs))
        is_negative = builder.icmp_signed("<", weights, BYTES(0))
        if LANES == 8:
            inputs = call(builder, "llvm.x86.avx2.psign.b", BYTES, inputs, weights)
        else:
            inputs = builder.select(is_negative, builder.sub(BYTES(0), inputs), inputs)
        sizes = builder.select(is_negative, builder.sub(BYTES(0), weights), weights)
        return emit_short_dot(builder, total, _emit_byte_pairs(builder, sizes, inputs), INTS(0x10001))


def choose_dot(layout: Layout) -> Dot:
    kind = Dot
    if IS_X86_REGISTER:
        has_vnni = ("avx512vnni" if LANES == 16 else "avxvnni") in FEATURES
        kind = _Vnni if has_vnni else _Signs if layout.bits == 8 else _Shorts
    elif "dotprod" in FEATURES and LANES == 8:
        kind = _Sdot
    assert layout.bits < 8 or layout.zero == 128, "A code less its zero must fit a signed byte."
    return kind(layout.bits, layout.zero)


def emit_short_dot(builder: Any, total: Any, left: Any, right: Any) -> Any:
    """Adds the products of each lane's two int16s to its int32."""
    if not IS_X86_REGISTER:
        return _emit_portable(builder, total, left, right, 16)
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    return builder.add(total, call(builder, name, INTS, *(builder.bitcast(n, SHORTS) for n in (left, right))))


def _emit_byte_pairs(builder: Any, unsigned: Any, signed: Any) -> Any:
    name = "llvm.x86.avx512.pmaddubs.w.512" if LANES == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    return call(builder, name, ir.VectorType(I16, 2 * LANES), unsigned, signed)


def _emit_portable(builder: Any, total: Any, left: Any, right: Any, bits: int) -> Any:
    def field(words: Any, above: int) -> Any:
        return builder.ashr(builder.shl(words, INTS(above)), INTS(32 - bits))

    products = (builder.mul(field(left, above), field(right, above)) for above in range(0, 32, bits))
    return reduce(builder.add, products, total)
