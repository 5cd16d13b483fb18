"""The numba backend's choices of precision, and its needs of memory."""

from typing import Any

from specserve.backends.base import INTEGER_BITS, Backend, LoadOptions, Model, Precision
from specserve.core.errors import ConfigError
from specserve.models.graph import Embedding, TargetState
from specserve.models.network import Network
from specserve.models.weight import FLOAT8, FLOAT_BYTES, Weight

_SCALE_BITS = 0.5  # A block of 32 weights has a float16.


class CpuBackend(Backend):
    def target_precision(self, target: Network) -> Precision:
        """Beside weights of a few bits, an fp32 cache would be much of what a pass reads."""
        config, is_quantized = self.config, bool(target.spec.quantized_bits)
        dtype = target.spec.dtype if config.dtype == "auto" else config.dtype
        usual = "float16" if is_quantized or config.quantization != "none" else "float32"
        cache_dtype = usual if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
        asked = {"quantization": config.quantization != "none"}
        asked["activation_dtype"] = config.activation_dtype == "bfloat16"
        if is_quantized and (key := next(filter(asked.get, asked), "")):
            raise ConfigError(f"{key}: does not apply to {target.name!r}, which is already quantised")
        if asked["activation_dtype"]:
            _check_bf16_dot(dtype)
            return Precision(dtype, cache_dtype, "bfloat16_dot")
        return Precision(dtype, cache_dtype, "" if config.quantization == "none" else config.quantization)

    def draft_precision(self, draft: Network, target: Precision, quantization: str) -> Precision:
        """A drafter's rounding cannot change the output, so it is quantised by default."""
        if quantization == "none":
            return Precision(draft.spec.dtype, "float32")
        # With 5 bits a draft model guesses nearly as well as with 8, and its pass is a third shorter.
        usual = "" if draft.spec.quantized_bits else "int8" if draft.graph.find(TargetState) else "int5"
        return Precision(draft.spec.dtype, "float16", usual if quantization == "auto" else quantization)

    def weight_bytes(self, network: Network, precision: Precision) -> int:
        """An output layer is always packed apart from the embedding, and apart from its target's."""
        tables, plain = [op.table for op in network.graph.find(Embedding)], 8 * FLOAT_BYTES[precision.dtype]
        bits = sum(plain * table.size for table in tables if table.name not in network.borrowed) + 0.0
        for param in (each for each in network.graph.params if each not in tables):
            asked = INTEGER_BITS.get(precision.format_of(param))
            bits += param.size * (asked + _SCALE_BITS if asked else network.spec.quantized_bits or plain)
        return int(bits / 8)

    def widening(self, weight: Weight, precision: Precision) -> str:
        return "" if weight.coding or weight.format == FLOAT8 or precision.weight_format else "float32"

    def load(self, network: Network, options: LoadOptions, target: Any = None) -> Model:
        from specserve.backends.cpu.model import CpuModel

        return CpuModel(network, options, self.num_threads, target)


def _check_bf16_dot(dtype: str) -> None:
    from specserve.backends.cpu.simd import HAS_BF16_DOT

    if not HAS_BF16_DOT:
        raise ConfigError("activation_dtype: bfloat16 needs a CPU with AVX-512 BF16, which this one lacks")
    if dtype != "bfloat16":
        raise ConfigError(f"activation_dtype: bfloat16 needs weights in it, not {dtype}; set dtype: bfloat16")
