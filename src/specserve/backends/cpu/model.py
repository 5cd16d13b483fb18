"""`Model` on the compiled kernels: packs the weights, and hands each pass its buffers."""

import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from specserve.backends.base import LoadOptions, Segment
from specserve.backends.cpu.cache import KVCache
from specserve.backends.cpu.forward import compiled_pass, count_phases
from specserve.backends.cpu.packing import MATRIX, Packed, pack, padded
from specserve.backends.cpu.product import BF16_PAIRS, FORMATS, INT8_PAIRS, STRIP, TILE_ROWS
from specserve.backends.cpu.simd import FEATURES, HAS_BF16_DOT, TRIPLE
from specserve.backends.cpu.state import Buffers, Net
from specserve.backends.rows import Rows, flatten
from specserve.core.arrays import Array, Floats
from specserve.core.errors import ConfigError
from specserve.models.spec import ModelSpec
from specserve.models.weights import Layer, Linear, Weights

_GROUP_QUERIES = 4 * TILE_ROWS  # queries that share one reading of the keys; their scores stay in L2
_SKEW = 16  # floats added to a row, or the rows of a tile would compete for the same cache sets
_NO_FEATURES = np.empty((0, 0), np.float32)

# A pass takes every core, and numba's fallback thread pool aborts if two threads enter it at once.
_CORES = threading.Lock()


def _paired_format(options: LoadOptions) -> int | None:
    if options.activation_dtype == "float32":
        return INT8_PAIRS if options.weight_dtype == "int8" else None
    assert HAS_BF16_DOT
    return BF16_PAIRS


class CpuLayers:
    """A run of layers and an output layer, with their cache. What goes into them is up to a subclass."""

    def __init__(
        self,
        spec: ModelSpec,
        options: LoadOptions,
        read_layer: Callable[[int], Layer],
        read_ends: Callable[[], Sequence[Linear]],
        end_norms: tuple[Array | None, Array | None],
        num_states: int,
    ) -> None:
        """`read_ends` and `end_norms` give what follows the layers' own in `Net.matrices` and `Net.norms`."""
        if TRIPLE.startswith("x86") and not {"avx2", "fma", "f16c"} <= FEATURES:
            raise ConfigError("this CPU lacks AVX2, which the numba backend needs; set backend: torch")
        self._spec = spec
        self._vocab_size = options.vocab_size
        self._threads = min(options.num_threads, numba.config.NUMBA_NUM_THREADS)
        pairs = _paired_format(options)
        head_norms = np.zeros((spec.num_layers, 2 * spec.qk_norm, spec.head_dim), np.float32)

        def pack_layer(index: int) -> tuple[list[Packed], list[Array | None]]:
            layer = read_layer(index)
            head_norms[index] = np.reshape(layer.head_norms, (-1, spec.head_dim))
            matrices = [
                pack([layer.query, layer.key, layer.value], pairs, group=spec.head_dim),
                pack([layer.output], pairs),
                pack([layer.gate, layer.up], pairs, interleave=True),
                pack([layer.down], pairs),
            ]
            return matrices, [layer.attention_norm, layer.mlp_norm]

        # First, while there is room for the copies that packing makes of the largest matrix.
        packed_ends = [pack([end], pairs) for end in read_ends()]
        with ThreadPoolExecutor(min(self._threads, 4)) as pool:
            layers = list(pool.map(pack_layer, range(spec.num_layers)))
        self._packed = [*(matrix for matrices, _ in layers for matrix in matrices), *packed_ends]
        self._cache = KVCache(spec, options.num_blocks, options.cache_dtype, num_states)
        norms = np.zeros((2 * spec.num_layers + 2, padded(spec.hidden_size)), np.float32)
        for row, weight in enumerate([*(norm for _, pair in layers for norm in pair), *end_norms]):
            norms[row, : spec.hidden_size] = np.nan if weight is None else weight
        self._normed_size = padded(spec.hidden_size) * (1 if end_norms[1] is None else 2)
        taps = np.full(spec.num_layers + 1, -1, np.int64)
        taps[list(options.taps)] = range(len(options.taps))
        cos, sin = spec.rope_tables(options.max_positions)
        self._net = Net(
            matrices=np.array([matrix.describe() for matrix in self._packed], MATRIX),
            norms=norms,
            head_norms=head_norms,
            taps=taps,
            states=self._cache.states,
            cos=cos,
            sin=sin,
            norm_eps=spec.norm_eps,
            hidden_size=spec.hidden_size,
            intermediate_size=spec.intermediate_size,
            num_layers=spec.num_layers,
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            head_strips=padded(spec.head_dim) // STRIP,
            cache=self._cache.address,
            cache_form=FORMATS[options.cache_dtype],
        )
        self._num_blocks = options.num_blocks
        self._narrowed_size = padded(int(self._net.matrices["depth"].max())) if pairs else 0

    def move_slots(self, blocks: Sequence[int], sources: Sequence[int], start: int) -> None:
        self._cache.move_slots(blocks, sources, start)

    def release_cache(self, kept: Collection[int]) -> None:
        self._cache.release(kept)

    def _buffers(self, rows: Rows, segments: Sequence[Segment], features: Floats = _NO_FEATURES) -> Buffers:
        spec, count, threads = self._spec, len(rows.slot), self._threads
        shared = spec.num_heads // spec.num_kv_heads
        group_rows = max(1, _GROUP_QUERIES // shared)
        groups, first = [], 0
        for segment in segments:
            stop = first + len(segment.tokens)
            groups += [(row, min(group_rows, stop - row)) for row in range(first, stop, group_rows)]
            first = stop
        queries = shared * max(size for _, size in groups)

        def floats(*shape: int) -> Floats:
            return np.empty((*shape[:-1], padded(shape[-1]) + _SKEW), np.float32)

        attended = floats(count, spec.num_heads * spec.head_dim)
        attended[:, spec.num_heads * spec.head_dim :] = 0  # a product may read a little past the depth

        return Buffers(
            features=features,
            residual=np.zeros((count, padded(spec.hidden_size)), np.float32),
            normed=floats(count, self._normed_size),
            queries=floats(spec.num_kv_heads, count * shared, spec.head_dim),
            attended=attended,
            gated=floats(count, spec.intermediate_size),
            logits=np.empty((len(rows.wanted), padded(self._vocab_size)), np.float32),
            groups=np.array(groups, np.int64),
            sums=floats(threads, max(count, queries), max(spec.head_dim, 2 * STRIP)),
            narrowed=floats(threads, count, self._narrowed_size),
            narrowed_for=np.zeros((threads, 8), np.int64),
            scores=floats(threads, queries, max(segment.end for segment in segments)),
            counters=np.zeros((count_phases(spec.num_layers), threads + 1, 8), np.int64),
        )

    def _run(self, rows: Rows, buffers: Buffers) -> Floats:
        # The kernels check no index.
        assert rows.position.max() < len(self._net.cos)
        assert rows.blocks.max() < self._num_blocks
        with _CORES:
            numba.set_num_threads(self._threads)
            compiled_pass()(self._net, rows, buffers)
        return buffers.logits[:, : self._vocab_size]


class CpuModel(CpuLayers):
    def __init__(self, weights: Weights, options: LoadOptions) -> None:
        super().__init__(
            weights.spec,
            options,
            weights.layer,
            lambda: [Linear(weights.lm_head()[: options.vocab_size], None)],
            (weights.final_norm(), None),
            len(options.taps),
        )
        self.embedding = weights.embedding()

    def forward(self, segments: Sequence[Segment]) -> Floats:
        rows = flatten(segments)
        buffers = self._buffers(rows, segments)
        buffers.residual[:, : self._spec.hidden_size] = self.embedding[rows.tokens]
        return self._run(rows, buffers)

    def states(self, tap: int) -> Floats:
        """[places, hidden], in place."""
        assert self._net.taps[tap] >= 0
        return self._cache.states[:, self._net.taps[tap], : self._spec.hidden_size]
