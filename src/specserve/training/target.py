"""The model that heads are trained for, run over rectangular batches."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from specserve.backends.torch.ops import Net, Tokens
from specserve.backends.torch.parameters import Parameters
from specserve.core.arrays import Array
from specserve.core.errors import ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.models.drafts.head import fingerprint
from specserve.models.graph import Embedding, SelfAttention
from specserve.models.network import open_network
from specserve.models.tokenizer import Tokenizer, usable_vocabulary

_TRAINABLE = ("llama", "mistral", "qwen2", "qwen3", "smollm3")  # A head copies their keys and names.

# This takes a layer's query, key and value, each [batch, heads, length, head_dim], and attends.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def causal(_: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Padding goes at the end of a row, where it needs no mask."""
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def rectangular(ids: Tensor, positions: Tensor, attend: Attend) -> Tokens:
    """`ids` is [batch, length], and `positions` is that or [length]."""

    def split_heads(op: SelfAttention, heads: Tensor) -> Tensor:
        sizes = [op.spec.num_heads, op.spec.num_kv_heads, op.spec.num_kv_heads]
        query, key, value = torch.split(heads.transpose(1, 2), sizes, dim=1)
        return attend(op.layer, query, key, value).transpose(1, 2).flatten(2)

    return Tokens(ids, positions, split_heads)


def open_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise ConfigError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} CUDA devices")
        torch.cuda.set_device(device.index or 0)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for each shape, and ours never repeat.
    return device


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware, its matmuls are over twice as fast as fp32's. Emulated, they are far slower."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu._is_avx512_bf16_supported())


class Target:
    """Loads no weights until `load`, so that whatever else is wrong is said first."""

    def __init__(
        self, name: str, device: torch.device, chat_template: str | None = None, compares: bool = False
    ) -> None:
        """One that `compares` models keeps to fp32 on any CPU, since rounding would pass for a difference."""
        self.name, self.device = name, device
        self.checkpoint = Checkpoint.open(name)
        self.network = open_network(self.checkpoint)
        spec = self.network.spec.within_windows()
        if spec.family not in _TRAINABLE:
            raise ConfigError(
                f"model {name!r} is a {spec.family}; heads are trained for {', '.join(_TRAINABLE)}"
            )
        self.spec = replace(spec, max_positions=spec.context(name, None))
        self.tokenizer = Tokenizer(self.checkpoint, chat_template)
        self.vocab_size = usable_vocabulary(self.tokenizer, self.spec)
        self.eos_ids = self.checkpoint.eos_ids(chat_template)
        self.on_gpu = device.type == "cuda"
        may_round = self.on_gpu or not (compares or self.spec.dtype == "float32")
        self.dtype = torch.bfloat16 if may_round and _has_bfloat16(device) else torch.float32

    def load(self) -> None:
        self.fingerprint = fingerprint(self.checkpoint)
        self.bind(Parameters(self.network.weights(), self.device, self.dtype))
        with torch.no_grad():  # A weight loads at its first use, and callers measure the memory that is left.
            self.states(self.put(np.zeros((1, 1), np.int64)))

    def bind(self, parameters: Parameters) -> None:
        graph = self.network.graph
        self._net = Net(parameters, self.spec.max_positions)
        self.embedding = parameters.tensor(graph.find(Embedding)[0].table)
        self.output_layer = parameters.tensor(graph.logits.params[0])[: self.vocab_size]

    def unload(self) -> None:
        del self._net, self.embedding, self.output_layer

    def put(self, array: Array) -> Tensor:
        """Copies it without waiting for the device's queue to empty."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.on_gpu else tensor

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def states(
        self,
        tokens: Tensor,
        aux_layers: Sequence[int] = (),
        positions: Tensor | None = None,
        attend: Attend = causal,
    ) -> tuple[Tensor, Tensor]:
        """The last hidden state, normed, and those of `aux_layers` side by side."""
        positions = torch.arange(tokens.shape[1], device=self.device) if positions is None else positions
        outputs = [self.network.graph.hidden_states[layer] for layer in (-1, *aux_layers)]
        last, *aux = self._net.run(outputs, {}, rectangular(tokens, positions, attend))
        return last, torch.cat(aux, dim=-1) if len(aux) > 1 else last


def pad(rows: Sequence[Array]) -> Array:
    """[rows, the greatest length], filled out with zeros."""
    padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for into, row in zip(padded, rows, strict=True):
        into[: len(row)] = row
    return padded
