"""A model's shape, layer by layer. `families` reads it from config.json."""

from dataclasses import dataclass, replace

import numpy as np

from specserve.core.arrays import Floats
from specserve.core.errors import ConfigError
from specserve.models.rope import Rope


@dataclass(frozen=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: Rope | None  # A layer without one ignores positions.
    window: int | None = None  # A row sees only so many positions, up to its own.
    is_causal: bool = True  # If not, a row also sees the later rows of its pass.
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False
    is_gated: bool = False  # Its output is multiplied by a sigmoid of the layer's input.
    query_divisor: float = 0  # Scores are divided by the root of this, or with 0 of `head_dim`.
    query_growth: float = 0  # Queries grow so much with the logarithm of the original lengths gone by.

    def query_scales(self, length: int) -> Floats:
        """What multiplies the scores at each position."""
        spans = np.arange(length) // ((self.rope and self.rope.original_length) or length)
        scales = (1 + self.query_growth * np.log1p(spans)) / np.sqrt(self.query_divisor or self.head_dim)
        return np.asarray(scales, np.float32)


@dataclass(frozen=True)
class GatedDelta:
    """Linear attention. Each value head keeps a [key_dim, value_dim] state in place of keys and values."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    is_tiled: bool = False  # Value heads take the key heads in turn, as in GGUF, and not in groups.

    @property
    def channels(self) -> int:
        """The queries, keys and values side by side."""
        return 2 * self.num_key_heads * self.key_dim + self.num_value_heads * self.value_dim


@dataclass(frozen=True)
class Routing:
    num_experts: int
    top_k: int
    renormalize: bool  # The chosen experts' weights add up to 1.
    shared_size: int = 0  # Every row also goes through a gated expert of this width.


@dataclass(frozen=True)
class GatedMLP:
    intermediate_size: int
    bias: bool = False
    activation: str = "silu"  # see `graph.ACTIVATIONS`
    routing: Routing | None = None  # With this, it describes each expert of a mixture.


@dataclass(frozen=True)
class LayerSpec:
    attention: Attention
    mlp: GatedMLP
    delta: GatedDelta | None = None  # This takes the place of the attention.


@dataclass(frozen=True)
class ModelSpec:
    family: str  # config.json's model_type
    vocab_size: int  # rows of the embedding, padding included
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    norm_eps: float
    tied_embeddings: bool  # A stored output layer overrules this: see `network.arrange_weights`.
    dtype: str  # as config.json declares it
    quantized_bits: float = 0  # A matrix's weight takes about so many with its scales, or 0 if it is a float.
    is_gguf: bool = False  # llama.cpp's converter has then made some changes to the tensors that we would.
    num_mtp_layers: int = 0

    def within_windows(self) -> "ModelSpec":
        """For code whose attention sees the whole text, which equals a window while the text fits."""
        windows = filter(None, (layer.attention.window for layer in self.layers))
        return replace(self, max_positions=min([self.max_positions, *windows]))

    def context(self, name: str, max_model_len: int | None) -> int:
        """The longest sequence to serve."""
        if max_model_len and max_model_len > self.max_positions:
            raise ConfigError(
                f"max_model_len {max_model_len} is above {name!r}'s limit of {self.max_positions}"
            )
        # LongRoPE's long frequencies would change the answers to short texts too, so they must be asked for.
        ropes = filter(None, (layer.attention.rope for layer in self.layers))
        short = [rope.original_length for rope in ropes if rope.long_frequencies]
        return max_model_len or min([self.max_positions, *short])
