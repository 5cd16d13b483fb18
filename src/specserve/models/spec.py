"""A model's shape, layer by layer. `families` reads it from config.json."""

from dataclasses import dataclass, replace

from specserve.core.errors import ConfigError


@dataclass(frozen=True)
class Attention:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: tuple[float, ...]  # [head_dim / 2] frequencies, or none in a layer that ignores positions
    window: int | None = None  # A row sees only so many positions, up to its own.
    is_causal: bool = True  # If not, a row also sees the later rows of its pass.
    qk_norm: bool = False
    qkv_bias: bool = False
    output_bias: bool = False


@dataclass(frozen=True)
class GatedMLP:
    intermediate_size: int
    bias: bool = False


@dataclass(frozen=True)
class LayerSpec:
    attention: Attention
    mlp: GatedMLP


@dataclass(frozen=True)
class ModelSpec:
    family: str  # config.json's model_type
    vocab_size: int  # rows of the embedding, padding included
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_positions: int
    norm_eps: float
    tied_embeddings: bool  # A stored output layer overrules this: see `network._read_weights`.
    dtype: str  # as config.json declares it
    quantized_bits: float = 0  # A matrix's weight takes about so many with its scales, or 0 if it is a float.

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
        return max_model_len or self.max_positions
