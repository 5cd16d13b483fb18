"""The numba backend's choices of precision, and its needs of memory."""

from typing import Any

from specserve.backends.base import Backend, LoadOptions, Model, Precision
from specserve.core.errors import ConfigError
from specserve.models.graph import Embedding
from specserve.models.network import Network
from specserve.models.weight import FLOAT_BYTES


class CpuBackend(Backend):
    def target_precision(self, target: Network) -> Precision:
        config = self.config
        dtype = target.spec.dtype if config.dtype == "auto" else config.dtype
        cache_dtype = "float32" if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
        if config.activation_dtype == "bfloat16":
            _check_bf16_dot(dtype)
            return Precision(dtype, cache_dtype, "bfloat16_dot")
        return Precision(dtype, cache_dtype, "" if config.quantization == "none" else config.quantization)

    def draft_precision(self, draft: Network, target: Precision, quantization: str) -> Precision:
        """A drafter's rounding cannot change the output, so it is quantised by default."""
        dtype = draft.spec.dtype
        return Precision(dtype, "float32") if quantization == "none" else Precision(dtype, "float16", "int8")

    def weight_bytes(self, network: Network, precision: Precision) -> int:
        """An output layer is always packed apart from the embedding, and apart from its target's."""
        tables, size = [op.table for op in network.graph.find(Embedding)], FLOAT_BYTES[precision.dtype]
        packed = sum(param.size for param in network.graph.params if param not in tables)
        own = sum(table.size for table in tables if table.name not in network.borrowed)
        return own * size + packed * (1 if precision.weight_format == "int8" else size)

    def load(self, network: Network, options: LoadOptions, target: Any = None) -> Model:
        from specserve.backends.cpu.model import CpuModel

        return CpuModel(network, options, self.num_threads, target)


def _check_bf16_dot(dtype: str) -> None:
    from specserve.backends.cpu.simd import HAS_BF16_DOT

    if not HAS_BF16_DOT:
        raise ConfigError("activation_dtype: bfloat16 needs a CPU with AVX-512 BF16, which this one lacks")
    if dtype != "bfloat16":
        raise ConfigError(f"activation_dtype: bfloat16 needs weights in it, not {dtype}; set dtype: bfloat16")
