"""What the kernels are handed: the model's constants, and one pass's buffers."""

from typing import NamedTuple

from specserve.core.arrays import Array, Floats, Ints


class Net(NamedTuple):
    # MATRIX records: qkv, output, gate_up and down for each layer, then the output layer, then EAGLE's `fc`.
    matrices: Array
    # [2 * layers + 2, padded hidden]: two for each layer, the final one, and EAGLE-3's for its embedding.
    # One that the model lacks is NaN.
    norms: Floats
    head_norms: Floats  # [layers, 2 or none, head_dim]: for the queries and the keys
    taps: Ints  # [layers + 1]: which of a slot's states keeps the input of this layer, or -1
    states: Floats  # [slots, states, padded hidden]
    cos: Floats  # [positions, head_dim / 2]
    sin: Floats
    norm_eps: float
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    head_strips: int  # how many strips hold one head
    cache: int  # the address of `cache.KVCache`'s array
    cache_form: int


class Buffers(NamedTuple):
    """Rows are padded to whole strips."""

    features: Floats  # [rows or none, inputs of `fc`]: their product is added to `residual` first
    residual: Floats  # [rows, hidden]
    normed: Floats  # [rows, hidden], and for EAGLE-3 the embedding after that
    queries: Floats  # [kv_heads, rows * heads per kv head, head_dim]
    attended: Floats  # [rows, heads * head_dim]
    gated: Floats  # [rows, intermediate]
    logits: Floats  # [wanted rows, vocab]
    groups: Ints  # [groups, 2]: the first and the count of some rows of one segment, which attend together
    sums: Floats  # [threads, rows or queries of a group, a head or two strips]
    narrowed: Floats  # [threads, rows, half the deepest input]: see `narrow.py`
    narrowed_for: Ints  # [threads, 8]: the address of the matrix whose inputs those are
    scores: Floats  # [threads, queries of a group, slots]
    counters: Ints  # [phases, threads + 1, 8]: tasks claimed from each thread's share, then tasks done
