"""The torch backend's choices of precision, and its needs of memory."""

from typing import Any

from specserve.backends.base import Backend, LoadOptions, Model, Precision
from specserve.core.errors import ConfigError
from specserve.models.graph import TargetState
from specserve.models.network import Network
from specserve.models.weight import FLOAT_BYTES


class TorchBackend(Backend):
    """On a CPU, torch sums in fp32 only if the weights are fp32."""

    def target_precision(self, target: Network) -> Precision:
        config = self.config
        dtype = self._usual_dtype(target) if config.dtype == "auto" else config.dtype
        return self._precision(dtype, config.kv_cache_dtype)

    def draft_precision(self, draft: Network, target: Precision, quantization: str) -> Precision:
        """A draft head computes in its target's type."""
        return self._precision(target.dtype if draft.graph.find(TargetState) else self._usual_dtype(draft))

    def weight_bytes(self, network: Network, precision: Precision) -> int:
        own = sum(param.size for param in network.graph.params if param.name not in network.borrowed)
        return own * FLOAT_BYTES[precision.dtype]

    def load(self, network: Network, options: LoadOptions, target: Any = None) -> Model:
        import torch

        from specserve.backends.torch.model import TorchModel

        torch.set_num_threads(self.num_threads)
        return TorchModel(network, options, self.config, target)

    def _usual_dtype(self, network: Network) -> str:
        return "float32"

    def _precision(self, dtype: str, cache_dtype: str = "auto") -> Precision:
        usual = "float32" if self.config.device == "cpu" else dtype
        return Precision(dtype, usual if cache_dtype == "auto" else cache_dtype)


class CudaBackend(TorchBackend):
    prefill_budget = 2048
    timed_rows = (1, 2, 4, 8, 16, 32, 64, 128, 256)

    def free_memory(self) -> int:
        import torch

        device = self.config.device
        if (torch.device(device).index or 0) >= torch.cuda.device_count():
            raise ConfigError(f"device {device}: PyTorch {torch.__version__} finds no such GPU")
        return int(torch.cuda.mem_get_info(device)[0])

    def default_cache_bytes(self, free: int) -> int:
        return int(0.8 * free)

    def _usual_dtype(self, network: Network) -> str:
        return network.spec.dtype
