"""The torch backend's choices of precision, and its needs of memory."""

from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from specserve.backends.base import Backend, LoadOptions, Model, Precision
from specserve.backends.growth import GrowerOf
from specserve.core.errors import ConfigError, SpecserveError, one_line
from specserve.models.graph import TargetState
from specserve.models.network import Network
from specserve.models.weight import FLOAT_BYTES

if TYPE_CHECKING:
    from specserve.backends.torch.device import Device
    from specserve.backends.torch.paged import PagedNet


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
        return TorchModel(network, options, *self.machine, target)

    def grower(self, model: Any, companion: Any, vocab_size: int) -> GrowerOf:
        from specserve.backends.torch.grower import TorchGrower

        return partial(TorchGrower, model, companion, vocab_size)

    @cached_property
    def machine(self) -> tuple["Device", type["PagedNet"]]:
        from specserve.backends.torch.device import Device
        from specserve.backends.torch.paged import PagedNet

        return Device(self.config.device), PagedNet

    def _usual_dtype(self, network: Network) -> str:
        return "float32"

    def _precision(self, dtype: str, cache_dtype: str = "auto") -> Precision:
        usual = "float32" if self.config.device == "cpu" else dtype
        return Precision(dtype, usual if cache_dtype == "auto" else cache_dtype)


class CudaBackend(TorchBackend):
    prefill_budget = 2048
    timed_rows = (1, 2, 4, 8, 16, 32, 64, 128, 256)

    def load(self, network: Network, options: LoadOptions, target: Any = None) -> Model:
        import torch

        try:
            with torch.cuda.device(self.config.device):
                return super().load(network, options, target)
        except Exception as error:  # The kernel compiler has errors of its own, and needs a C compiler.
            if self.config.enforce_eager or isinstance(error, SpecserveError | torch.OutOfMemoryError):
                raise
            raise ConfigError(
                f"the CUDA kernels could not be prepared: {one_line(error):.300}; "
                "`enforce_eager: true` does without them, more slowly"
            ) from error

    def free_memory(self) -> int:
        import torch

        device = self.config.device
        if (torch.device(device).index or 0) >= torch.cuda.device_count():
            raise ConfigError(f"device {device}: PyTorch {torch.__version__} finds no such GPU")
        return int(torch.cuda.mem_get_info(device)[0])

    def default_cache_bytes(self, free: int) -> int:
        return int(0.8 * free)

    @cached_property
    def machine(self) -> tuple["Device", type["PagedNet"]]:
        if self.config.enforce_eager:
            return super().machine
        from specserve.backends.cuda.graphs import GraphedDevice
        from specserve.backends.cuda.net import FusedNet

        return GraphedDevice(self.config.device), FusedNet

    def _usual_dtype(self, network: Network) -> str:
        return network.spec.dtype
