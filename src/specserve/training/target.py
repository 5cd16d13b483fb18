"""The model that heads are trained for: transformers' modules, run over rectangular batches."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from specserve.core.arrays import Array
from specserve.core.errors import ConfigError, one_line
from specserve.models.checkpoint import Checkpoint
from specserve.models.heads import fingerprint
from specserve.models.spec import read_spec
from specserve.models.tokenizer import Tokenizer, usable_vocabulary
from specserve.models.weights import Weights

# (layer, query, key, value) to the attended values. Each is [batch, heads, length, head_dim].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def causal(_: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Padding goes at the end of a row, where it needs no mask."""
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def open_device(name: str) -> torch.device:
    device = torch.device(name)
    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise ConfigError(f"--device {name}: PyTorch sees {torch.cuda.device_count()} CUDA devices")
        torch.cuda.set_device(device.index or 0)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours never repeat
    return device


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware, where products are over twice as fast as in fp32. Emulated, they are far slower."""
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
        self.spec = read_spec(self.checkpoint)
        self.tokenizer = Tokenizer(self.checkpoint, chat_template)
        self.vocab_size = usable_vocabulary(self.tokenizer, self.spec)
        self.eos_ids = self.checkpoint.eos_ids(chat_template)
        self.on_gpu = device.type == "cuda"
        may_round = self.on_gpu or not (compares or self.spec.dtype == "float32")
        self.dtype = torch.bfloat16 if may_round and _has_bfloat16(device) else torch.float32

    def load(self) -> None:
        weights = Weights(self.checkpoint, self.spec)  # downloads and checks them
        self.fingerprint = fingerprint(self.checkpoint, weights.final_norm())
        self._is_tied = weights.is_tied
        self.model = self.read_model(self.dtype).to(self.device)
        cos, sin = map(self.put, self.spec.rope_tables(self.spec.max_positions))
        self._cos = torch.cat([cos, cos], dim=-1).to(self.dtype)
        self._sin = torch.cat([-sin, sin], dim=-1).to(self.dtype)

    def read_model(self, dtype: torch.dtype) -> Any:
        """A frozen copy, on the CPU. Medusa heads in the same files are passed over."""
        transformers.logging.disable_progress_bar()
        try:
            model, found = transformers.AutoModelForCausalLM.from_pretrained(
                self.checkpoint.folder,
                trust_remote_code=False,
                dtype=dtype,
                tie_word_embeddings=self._is_tied,  # transformers 4 would tie even two that differ
                output_loading_info=True,
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise ConfigError(f"cannot load model {self.name!r}: {one_line(error):.200}") from None
        if found["missing_keys"]:
            raise ConfigError(f"model {self.name!r} lacks the tensor {min(found['missing_keys'])}")
        return model.eval().requires_grad_(False)

    def put(self, array: Array) -> Tensor:
        """Without waiting for the device's queue to empty."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.on_gpu else tensor

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    @property
    def output_layer(self) -> Tensor:
        """[vocab_size, hidden]"""
        weight: Tensor = self.model.lm_head.weight
        return weight[: self.vocab_size]

    def embed(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.model.model.embed_tokens.weight)

    def rotation(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        """RoPE for [batch, length, heads, head_dim]. `positions` is [length] or [batch, length]."""
        cos, sin = self._cos[positions].unsqueeze(-2), self._sin[positions].unsqueeze(-2)
        return lambda heads: torch.addcmul(heads * cos, heads.roll(self.spec.head_dim // 2, -1), sin)

    def states(
        self,
        tokens: Tensor,
        taps: Sequence[int] = (),
        positions: Tensor | None = None,
        attend: Attend = causal,
    ) -> tuple[Tensor, Tensor]:
        """The last hidden state, normed, and the states at `taps` (see `feature_taps`) side by side."""
        rotate = self.rotation(
            torch.arange(tokens.shape[1], device=self.device) if positions is None else positions
        )
        hidden, tapped = self.embed(tokens), {}
        for index, layer in enumerate(self.model.model.layers):
            if index in taps:
                tapped[index] = hidden
            attention, normed = layer.self_attn, self._norm(hidden, layer.input_layernorm)
            query, key, value = (
                project(normed).unflatten(-1, (-1, self.spec.head_dim))
                for project in (attention.q_proj, attention.k_proj, attention.v_proj)
            )
            if self.spec.qk_norm:
                query, key = self._norm(query, attention.q_norm), self._norm(key, attention.k_norm)
            attended = attend(index, *(part.transpose(1, 2) for part in (rotate(query), rotate(key), value)))
            hidden = hidden + attention.o_proj(attended.transpose(1, 2).flatten(2))
            hidden = hidden + layer.mlp(self._norm(hidden, layer.post_attention_layernorm))
        last = tapped[self.spec.num_layers] = self._norm(hidden, self.model.model.norm)
        return last, torch.cat([tapped[index] for index in taps], dim=-1) if len(taps) > 1 else last

    def _norm(self, hidden: Tensor, norm: Any) -> Tensor:
        # One kernel, where transformers' module takes seven.
        return functional.rms_norm(hidden, norm.weight.shape, norm.weight, self.spec.norm_eps)


def pad(rows: Sequence[Array]) -> Array:
    """[rows, the greatest length], filled out with zeros."""
    padded = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for into, row in zip(padded, rows, strict=True):
        into[: len(row)] = row
    return padded
