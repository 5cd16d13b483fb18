"""Bulk decoding, for making data. The engine is built for latency; this runs thousands of rows in step."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import psutil
import torch
from torch import Tensor
from torch.nn import functional

from specserve.core.arrays import Array
from specserve.training.target import Target, causal, pad

_TOP_K = 50
_STEPS_BETWEEN_CHECKS = 16  # A look for finished rows waits for the device.


class Job(NamedTuple):
    prompt: Array
    max_tokens: int
    temperature: float


def generate(target: Target, jobs: Sequence[Job], seconds: float = math.inf) -> list[Array]:
    """What the target writes after each prompt, with its EOS if it came. Short of time, it stops sooner."""
    outputs: dict[int, Array] = {}
    groups, end = list(_groups(target, jobs)), time.monotonic() + seconds
    work = [sum(jobs[index].max_tokens for index in group) for group in groups]
    for number, group in enumerate(groups):
        now = time.monotonic()
        # Twice its share of the time, since most groups need less than theirs.
        deadline = now + (end - now) * min(2 * work[number] / sum(work[number:]), 1)
        outputs.update(zip(group, _decode(target, [jobs[index] for index in group], deadline), strict=True))
    return [outputs[index] for index in range(len(jobs))]


def _groups(target: Target, jobs: Sequence[Job]) -> Iterator[list[int]]:
    """Jobs of like lengths, as many as the memory has cache for."""
    if target.on_gpu:
        torch.cuda.empty_cache()
        memory, max_rows = 0.7 * torch.cuda.mem_get_info()[0], 8192
    else:
        memory, max_rows = min(0.3 * psutil.virtual_memory().available, 2**32), 256
    per_token = 2 * math.prod(target.network.graph.kv_shape) * target.dtype.itemsize
    group: list[int] = []
    longest = most = 0
    for index in sorted(range(len(jobs)), key=lambda at: (jobs[at].max_tokens, len(jobs[at].prompt))):
        job = jobs[index]
        longest, most = max(longest, len(job.prompt)), max(most, job.max_tokens)
        per_row = (longest + most) * per_token + 8 * target.vocab_size
        is_full = len(group) == max_rows or (len(group) + 1) * per_row > memory
        # Short prompts are padded to the longest, which a group of some size does better to leave out.
        is_unlike = len(group) >= max_rows // 8 and len(job.prompt) > 2 * len(jobs[group[0]].prompt) + 32
        if group and (is_full or is_unlike):
            yield group
            group, longest, most = [], len(job.prompt), job.max_tokens
        group.append(index)
    if group:
        yield group


class _Cache:
    """Prompts start at slot 0 and outputs after the longest prompt, so every row writes the same slot."""

    def __init__(self, target: Target, lengths: Tensor, width: int, steps: int) -> None:
        layers, heads, head_dim = target.network.graph.kv_shape
        slots = -(-(width + steps) // 16) * 16  # The kernels want an aligned mask.
        shape = (2, len(lengths), heads, slots, head_dim)
        self._layers = [torch.zeros(shape, dtype=target.dtype, device=target.device) for _ in range(layers)]
        slot = torch.arange(slots, device=target.device)
        is_gap = (slot >= lengths[:, None]) & (slot < width)
        self._mask = torch.where(is_gap, -torch.inf, 0.0).to(target.dtype)[:, None, None]

    def prefill(self, rows: slice, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._layers[layer][:, rows, :, : key.shape[2]]
        keys[:], values[:] = key, value
        return causal(layer, query, key, value)

    def step(self, slot: int, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._layers[layer][:, :, :, : slot + 1]
        keys[:, :, slot:], values[:, :, slot:] = key, value
        # Heads that share keys pose as one head's several queries, so that the cache is read once.
        grouped = query.reshape(*key.shape[:2], -1, key.shape[3])
        attended = functional.scaled_dot_product_attention(grouped, keys, values, self._mask[..., : slot + 1])
        return attended.reshape(query.shape)

    def keep(self, rows: Tensor) -> None:
        self._mask = self._mask[rows]
        for index, layer in enumerate(self._layers):
            self._layers[index] = layer[:, rows]


@torch.no_grad()
def _decode(target: Target, jobs: Sequence[Job], deadline: float) -> list[Array]:
    prompts = target.put(pad([job.prompt for job in jobs]))
    lengths = target.put(np.array([len(job.prompt) for job in jobs]))
    limits = target.put(np.array([job.max_tokens for job in jobs]))
    temperatures = target.put(np.array([job.temperature for job in jobs], np.float32))
    eos = target.put(np.array(target.eos_ids, np.int64))
    width, steps = prompts.shape[1], max(job.max_tokens for job in jobs)
    cache = _Cache(target, lengths, width, steps)

    chunk, last = max((16384 if target.on_gpu else 2048) // width, 1), []
    for first in range(0, len(jobs), chunk):
        rows = slice(first, first + chunk)
        states, _ = target.states(prompts[rows], attend=partial(cache.prefill, rows))
        last.append(states[torch.arange(len(states), device=target.device), lengths[rows] - 1])
    hidden = torch.cat(last)

    written = torch.full((len(jobs), steps), -1, device=target.device)
    live = torch.arange(len(jobs), device=target.device)  # the jobs that still have a row
    is_done = torch.zeros_like(live, dtype=torch.bool)
    for step in range(steps):
        tokens = _pick(functional.linear(hidden, target.output_layer), temperatures[live])
        written[live, step] = tokens.masked_fill(is_done, -1)
        is_done |= (tokens[:, None] == eos).any(dim=1) | (limits[live] == step + 1)
        if (step + 1) % _STEPS_BETWEEN_CHECKS == 0 or step + 1 == steps:
            going = torch.nonzero(~is_done)[:, 0]
            if not len(going) or time.monotonic() > deadline:
                break
            if len(going) < 0.8 * len(live):
                cache.keep(going)
                live, tokens, is_done = live[going], tokens[going], is_done[going]
        # A row that is done may run on for a while, but not out of the context.
        positions = (lengths[live, None] + step).clamp(max=target.spec.max_positions - 1)
        hidden = target.states(tokens[:, None], (), positions, partial(cache.step, width + step))[0][:, 0]
    return [row[row >= 0] for row in written.int().cpu().numpy()]


def _pick(logits: Tensor, temperatures: Tensor) -> Tensor:
    """Gumbel-max among the best few. At temperature 0 the noise vanishes."""
    best, tokens = logits.topk(min(_TOP_K, logits.shape[1]), sorted=False)
    noise = -torch.empty_like(best, dtype=torch.float32).exponential_().clamp(min=1e-20).log()
    return tokens.gather(1, (best + temperatures[:, None] * noise).argmax(dim=1, keepdim=True))[:, 0]
