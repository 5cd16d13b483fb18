"""`Model` on the compiled kernels."""

import threading
from collections.abc import Collection, Sequence
from typing import Self

import numba
import numpy as np

from specserve.backends.base import LoadOptions, Segment
from specserve.backends.batch import accepted_rows
from specserve.backends.cpu.executor import compiled_pass
from specserve.backends.cpu.ops import LOWER
from specserve.backends.cpu.ops.copy import keep_state
from specserve.backends.cpu.program import LOGITS, Program
from specserve.backends.cpu.simd import FEATURES, TRIPLE
from specserve.backends.cpu.step import Step, Workspace, padded
from specserve.core.arrays import Array, Floats
from specserve.core.errors import ConfigError
from specserve.core.methods import MAX_DRAFT_TOKENS
from specserve.models.graph import Embedding, SelfAttention
from specserve.models.network import Network
from specserve.models.weight import Weight

# A pass takes every core, and numba's fallback thread pool aborts if two threads enter it at once.
_CORES = threading.Lock()


class CpuModel:
    def __init__(self, network: Network, options: LoadOptions, threads: int, target: Self | None) -> None:
        if TRIPLE.startswith("x86") and not {"avx2", "fma", "f16c"} <= FEATURES:
            raise ConfigError("this CPU lacks AVX2, which the numba backend needs; set backend: torch")
        graph, weights = network.graph, network.weights()
        self._options, self._threads = options, min(threads, numba.config.NUMBA_NUM_THREADS)
        self._program = program = Program(
            network, options, target.aux_states if target else {}, self._threads
        )
        self._cache, states = program.cache, program.cache.states.swapaxes(0, 1)
        self.aux_states: dict[int, Floats] = dict(zip(options.aux_layers, states, strict=False))
        kept = dict(zip(graph.kept_states(options.aux_layers), states, strict=True))
        for op in graph.ops:
            LOWER[type(op)](program, op)
            if op in kept:
                keep_state(program, op, kept[op])
            program.retire(op)
        self._phases, self._scratch = program.link()
        self._recurrent_phases = self._phases[program.recurrent_phases]
        self._last_pass: Sequence[Segment] = ()
        self._counters = np.zeros((len(self._phases), self._threads + 1, 8), np.int64)
        self.tables: dict[Weight, Array] = dict(target.tables) if target else {}
        self._embeddings = []
        for op in graph.find(Embedding):
            if (weight := weights[op.table.name]) not in self.tables:
                self.tables[weight] = weight.read()
            self._embeddings.append((program.values[op].tensor, weight, op.scale))
        self._resize(1, 1)

    def forward(self, segments: Sequence[Segment]) -> Floats:
        rows, slots = sum(len(each.tokens) for each in segments), max(each.end for each in segments)
        if rows > self._workspace.num_rows or slots > self._workspace.num_slots:
            self._resize(max(rows, self._workspace.num_rows), max(slots, self._workspace.num_slots))
        step, output = self._workspace.begin(segments), self._program.graph.logits
        # The kernels check no index.
        assert step.batch.positions.max() < self._options.max_positions
        assert step.batch.block_tables.max() < self._options.num_blocks
        assert step.batch.states.max() < self._options.num_states
        assert not len(self._recurrent_phases) or step.batch.ancestors.shape[1] <= MAX_DRAFT_TOKENS
        for tensor, table, scale in self._embeddings:
            found, values = self.tables[table][step.batch.token_ids], self._workspace.arrays[tensor][:rows]
            values[:, : table.shape[1]] = table.decode(found) if table.decode else found
            values *= scale
        count = len(step.batch.logits_indices) * self._program.values[output].repeat
        logits = np.empty((count, padded(output.width)), np.float32)
        step.tensors[LOGITS] = logits.ctypes.data, 4 * logits.shape[1]
        self._run(self._phases, step)
        self._last_pass = segments
        return logits[:, : min(output.width, self._options.vocab_size)]

    def rehearse(self, segments: Sequence[Segment]) -> None:
        self.forward(segments)

    def move_slots(self, block_table: Sequence[int], sources: Sequence[int], start: int) -> None:
        self._cache.move_slots(block_table, sources, start)

    def advance(self, paths: Sequence[Sequence[int]]) -> None:
        if len(self._recurrent_phases) and (accepted := accepted_rows(self._last_pass, paths)):
            rows = [row for _, own in accepted for row in own]
            for op in self._program.lasting:
                values = self._workspace.arrays[self._program.values[op].tensor]
                values[: len(rows)] = values[rows]
            self._run(self._recurrent_phases, self._workspace.begin([text for text, _ in accepted]))

    def copy_state(self, source: int, target: int) -> None:
        self._cache.recurrent[target] = self._cache.recurrent[source]

    def release_cache(self, kept: Collection[int]) -> None:
        self._cache.release(kept)
        self._resize(1, 1)

    def _run(self, phases: Array, step: Step) -> None:
        with _CORES:
            numba.set_num_threads(self._threads)
            compiled_pass()(phases, step, self._counters)

    def _resize(self, rows: int, slots: int) -> None:
        """Sizes are rounded up to powers of two, so that the workspace is seldom made again."""
        heads = [op.spec for op in self._program.graph.find(SelfAttention)]
        sizes = (1 << (size - 1).bit_length() for size in (rows, slots))
        self._workspace = Workspace(self._program.tensors, heads, self._scratch, *sizes)
