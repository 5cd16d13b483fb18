"""The formats that matrices are packed in, by the names of `Weight.format` and `Precision.weight_format`."""

from specserve.backends.cpu.formats.floats import BFLOAT16, BFLOAT16_DOT, FLOAT16, FLOAT32
from specserve.backends.cpu.formats.int8 import INT8

FORMATS = {each.name: each for each in (BFLOAT16, BFLOAT16_DOT, FLOAT16, FLOAT32, INT8)}
