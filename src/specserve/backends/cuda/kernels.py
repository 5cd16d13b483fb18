"""The small kernels of a pass. Each reads and writes its values once, and computes in fp32."""

import triton
import triton.language as tl

jit = triton.jit


@jit  # type: ignore[untyped-decorator]
def norm(
    result: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A program takes a row. `residual` may be None."""
    dim = tl.arange(0, WIDTH)
    at, is_own = tl.program_id(0).to(tl.int64) * SIZE + dim, dim < SIZE
    values = tl.load(x + at, is_own, other=0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps) * tl.load(weight + dim, is_own).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + at, is_own).to(tl.float32)
    tl.store(result + at, values, is_own)


@jit  # type: ignore[untyped-decorator]
def gate(
    result: tl.tensor, both: tl.tensor, SIZE: tl.constexpr, IS_GELU: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """A row of `both` has its gates, and then the values that they multiply."""
    row, dim = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    gates = tl.load(both + 2 * row * SIZE + dim, dim < SIZE, other=0).to(tl.float32)
    values = tl.load(both + (2 * row + 1) * SIZE + dim, dim < SIZE, other=0).to(tl.float32)
    argument = gates * (1.5957691216057308 + 0.07135481627260025 * gates * gates) if IS_GELU else gates
    tl.store(result + row * SIZE + dim, gates * tl.sigmoid(argument) * values, dim < SIZE)


@jit  # type: ignore[untyped-decorator]
def rotate(
    query: tl.tensor,
    cache: tl.tensor,
    heads: tl.tensor,
    positions: tl.tensor,
    slot_mapping: tl.tensor,
    norms: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TURNED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`Net._rotate` for one head of a row, with the same tables or None. Keys and values go to the cache."""
    row, head, dim = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)
    source, is_own = heads + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_DIM, dim < HEAD_DIM
    values, position = tl.load(source + dim, is_own, other=0).to(tl.float32), tl.load(positions + row)
    if head < HEADS + KV_HEADS:
        other, is_turned = tl.where(dim < TURNED // 2, dim + TURNED // 2, dim - TURNED // 2), dim < TURNED
        partners = tl.load(source + other, is_turned, other=0).to(tl.float32)
        if norms is not None:
            scale = tl.rsqrt(tl.sum(values * values) / HEAD_DIM + eps)
            values *= scale * tl.load(norms + head * HEAD_DIM + dim, is_own, other=0).to(tl.float32)
            partners *= scale * tl.load(norms + head * HEAD_DIM + other, is_turned, other=0).to(tl.float32)
        if TURNED:
            values *= tl.load(cosines + position * TURNED + dim, is_turned, other=1).to(tl.float32)
            values += partners * tl.load(sines + position * TURNED + dim, is_turned, other=0).to(tl.float32)
    if head < HEADS:
        if scales is not None:
            values *= tl.load(scales + position).to(tl.float32)
        tl.store(query + (row * HEADS + head) * HEAD_DIM + dim, values, is_own)
    else:
        tl.store(
            cache + (tl.load(slot_mapping + row) * 2 * KV_HEADS + head - HEADS) * HEAD_DIM + dim,
            values,
            is_own,
        )


@jit  # type: ignore[untyped-decorator]
def by_expert(
    result: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bounds: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Multiplies the rows from `bounds[e]` to `bounds[e + 1]` by `WIDTH` outputs of expert e's matrix."""
    expert, output = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    stop = tl.load(bounds + expert + 1)
    for first in range(tl.load(bounds + expert), stop, ROWS):
        row, total = first + tl.arange(0, ROWS)[:, None], tl.zeros((ROWS, WIDTH), tl.float32)
        for start in range(0, INPUTS, WIDTH):
            dim = start + tl.arange(0, WIDTH)
            left = tl.load(x + row * INPUTS + dim[None, :], (row < stop) & (dim[None, :] < INPUTS), other=0)
            is_own = (output < OUTPUTS) & (dim[:, None] < INPUTS)
            right = tl.load(weight + (expert * OUTPUTS + output) * INPUTS + dim[:, None], is_own, other=0)
            total += tl.dot(left, right, input_precision="ieee")
        tl.store(result + row * OUTPUTS + output, total, (row < stop) & (output < OUTPUTS))


@jit  # type: ignore[untyped-decorator]
def gumbel(
    result: tl.tensor, keys: tl.tensor, positions: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """This is numpy's Philox of 64 bits, whose counter starts at 1 and gives four tokens their noise."""
    row, count = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    zeros = tl.zeros((WIDTH,), tl.uint64)
    position = zeros + tl.load(positions + row).to(tl.uint64)
    words = tl.philox(tl.load(keys + row), (count + 1).to(tl.uint64), position, zeros, zeros)
    for part in tl.static_range(4):
        uniform = ((words[part] >> 12).to(tl.float64) + 0.5) * 2.0**-52
        noise = -tl.log((-tl.log(uniform)).to(tl.float32))
        tl.store(result + row * SIZE + 4 * count + part, noise, 4 * count + part < SIZE)
