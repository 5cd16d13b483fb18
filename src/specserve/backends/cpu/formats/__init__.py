"""Which format a matrix is packed in."""

from functools import cache

from specserve.backends.base import INTEGER_BITS
from specserve.backends.cpu.formats.base import Format
from specserve.backends.cpu.formats.floats import FLOAT_FORMATS
from specserve.backends.cpu.formats.integers import IntegerFormat
from specserve.backends.cpu.formats.quantize import quantized
from specserve.models.weight import Weight

_integer_format = cache(IntegerFormat)


def choose_format(weight: Weight, asked: str) -> tuple[Weight, Format]:
    """`asked` is a `Precision.weight_format`. Without one, the weight's values are kept exactly."""
    if asked in INTEGER_BITS:
        weight = quantized(weight, INTEGER_BITS[asked])
    if weight.coding:
        return weight, _integer_format(weight.coding.layout)
    return weight, FLOAT_FORMATS.get(asked or weight.format, FLOAT_FORMATS["float32"])
