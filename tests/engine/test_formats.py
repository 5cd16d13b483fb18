"""Each packed format's matmul against plain arithmetic on the values that the format stands for."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from quantized import as_int8, as_quantized, plain, values_of
from specserve.backends.base import Segment
from specserve.core.errors import ConfigError
from specserve.models import decoder
from specserve.models.blocks import Blocks, Coding, Layout
from specserve.models.ggml import CODINGS
from specserve.models.graph import Embedding, Graph, Param
from specserve.models.network import Network
from specserve.models.spec import ModelSpec
from specserve.models.weight import FLOAT8, Weight
from support import load_network

OUTPUTS, INPUTS, ROWS = 75, 512, 31
RANDOM = np.random.default_rng(0)
# Outliers, a row of zeros, and rows that take every sum to its limit.
X = RANDOM.standard_normal((ROWS, INPUTS), np.float32) ** 3
X[1], X[2], X[3] = 0, 5, -5


def ggml_weight(name):
    """Any bytes are a block, if its float16s are finite. Two rows have the lowest and the highest codes."""
    kind = gguf.GGMLQuantizationType[name]
    (span, size), layout = gguf.GGML_QUANT_SIZES[kind], CODINGS[name].layout
    blocks = RANDOM.integers(256, size=(OUTPUTS, INPUTS // span, size), dtype=np.uint8)
    blocks[0], blocks[1], blocks[2], blocks[3] = 0, 255, 128, 127
    halves = blocks[..., -2:] if name == "Q6_K" else blocks[..., : 2 + 2 * layout.has_offsets]
    halves.view(np.float16)[...] = RANDOM.normal(0, 0.01, halves.view(np.float16).shape)
    rows = blocks.reshape(OUTPUTS, -1)
    return Weight(
        name, name, (OUTPUTS, INPUTS), lambda: rows, lambda r: gguf.dequantize(r, kind), CODINGS[name]
    )


def grouped_weight(layout, order=None):
    fields = [
        ("codes", "u1", INPUTS),
        *((name, "f4", (INPUTS // layout.span,)) for name in ("scales", "offsets")),
    ]
    rows = np.zeros(OUTPUTS, fields)
    rows["codes"] = RANDOM.integers(2**layout.bits, size=(OUTPUTS, INPUTS))
    rows["scales"], rows["offsets"] = RANDOM.normal(0, 0.01, (2, *rows["scales"].shape))

    def unpack(rows):
        codes = np.ascontiguousarray(rows["codes"]).view(np.uint32).T
        return Blocks(codes, rows["scales"].T, rows["offsets"].T if layout.has_offsets else None)

    return Weight("", "grouped", (OUTPUTS, INPUTS), lambda: rows, None, Coding(layout, unpack, order))


WEIGHTS = {name: ggml_weight(name) for name in CODINGS} | {
    "groups of 128": grouped_weight(Layout(4, 8, True, 128, scale_dtype="float32")),
    "reordered": grouped_weight(
        Layout(8, 128, False, 128, scale_dtype="float32"), RANDOM.permutation(INPUTS)
    ),
}


def multiplier(weight, x=X, **options):
    """A function from some rows of `x` to their products with `weight`."""
    outputs, inputs = weight.shape
    graph = Graph(decoder.lm_head(Embedding(inputs, Param("x", x.shape)), outputs))
    spec = ModelSpec("llama", outputs, inputs, (), 512, 0, False, "float32")
    network = Network(None, spec, graph, lambda: {"x": plain(x), decoder.LM_HEAD: weight})
    model = load_network(network, "numba", **options)
    return lambda rows: model.forward([Segment(list(rows), 0, [0], len(rows))])


@pytest.mark.parametrize("name", CODINGS)
def test_blocks_keep_the_values_of_ggml(name):
    weight = WEIGHTS[name]
    values = values_of(weight.coding.unpack(weight.read()), weight.coding.layout)
    assert np.array_equal(values.astype(np.float32), weight.dequantize())


@pytest.mark.parametrize("name", WEIGHTS)
def test_integer_products_are_right_and_their_bits_ignore_the_other_rows(name):
    weight, (layout, unpack, order) = WEIGHTS[name], vars(WEIGHTS[name].coding).values()
    multiply, values = multiplier(weight), values_of(unpack(weight.read()), layout)
    alone = np.concatenate([multiply([row]) for row in range(ROWS)])
    x = as_int8(X if order is None else X[:, order], layout.span if layout.subspan else 32)
    assert (np.abs(alone - x @ values.T) <= 1e-6 * (np.abs(x) @ np.abs(values).T)).all()
    for count in range(2, ROWS + 1):
        assert np.array_equal(multiply(range(ROWS - count, ROWS)), alone[-count:])


@pytest.mark.parametrize("name", ["Q4_K", "Q8_0"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_input_that_is_no_number_spoils_its_own_row_alone(name, bad):
    x = X.copy()
    x[5, 300] = bad
    spoilt, clean = (multiplier(WEIGHTS[name], each)(range(ROWS)) for each in (x, X))
    assert not np.isfinite(spoilt[5]).any()
    assert np.array_equal(np.delete(spoilt, 5, 0), np.delete(clean, 5, 0))


def test_float8_has_the_bits_of_the_widened_matrix():
    rows = np.zeros(OUTPUTS, [("values", "u1", INPUTS), ("scales", "f4", INPUTS // 128)])
    rows["values"] = RANDOM.choice([n for n in range(256) if n % 128 != 127], rows["values"].shape)
    rows["scales"] = RANDOM.uniform(0.001, 0.01, rows["scales"].shape)
    wide = rows["values"].view(ml_dtypes.float8_e4m3fn).astype(np.float32) * rows["scales"].repeat(128, 1)
    narrow, widened = multiplier(Weight("", FLOAT8, wide.shape, lambda: rows)), multiplier(plain(wide))
    for count in (1, 7, ROWS):
        assert np.array_equal(narrow(range(count)), widened(range(count)))


@pytest.mark.parametrize(("bits", "theirs"), [(4, "Q4_0"), (5, "Q5_0"), (8, "Q8_0")])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_our_rounding_keeps_large_weights_better_than_that_of_ggml(bits, theirs, dtype):
    values = (RANDOM.standard_t(8, (64, INPUTS)) * 0.02).astype(dtype)
    values[0], values[1] = 0, -1
    ours, kind, exact = as_quantized(values, bits), gguf.GGMLQuantizationType[theirs], values.astype("f4")
    errors = [each - exact for each in (ours, gguf.dequantize(gguf.quantize(exact, kind), kind))]
    assert np.linalg.norm(errors[0] * exact) < np.linalg.norm(errors[1] * exact)
    assert np.linalg.norm(errors[0]) < 1.01 * np.linalg.norm(errors[1])


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e9])
def test_weights_that_no_scale_can_hold_are_refused(bad):
    values = np.ones((OUTPUTS, INPUTS), np.float32)
    values[70, 7] = bad
    with pytest.raises(ConfigError, match="too large, or are not numbers"):
        multiplier(plain(values), packed="int8")
