"""The host's share of a step on a device. It needs no GPU.

    .venv/bin/python benchmarks/host_step.py benchmarks/story.txt

SmolLM2-135M and its EAGLE head run once on the torch backend, and each stage's results are kept. The same
steps are then timed with those results in place of the device's work. Inputs are still gathered, and graphs
looked up. CUDA's own calls, about a dozen a step, are left out. The planner sees an H200's costs for the
target, and a guess for the head.
"""

import time
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from local import Local
from torch import Tensor

from specserve.backends.cuda.graphs import GraphedDevice
from specserve.backends.torch.backend import TorchBackend
from specserve.backends.torch.device import Device, Inputs, Stage, Tensors
from specserve.backends.torch.paged import PagedNet
from specserve.bench.prompts import prompts_parser
from specserve.core.config import DEFAULT_DRAFT_MODEL
from specserve.core.options import Sampling
from specserve.engine import load
from specserve.engine.engine import Engine
from specserve.policy.controller import Controller
from specserve.policy.cost import PassCost

HEAD = Path(__file__).parents[1] / "heads/smollm2-135m/eagle"
SECONDS = {"target": {1: 2.1e-3, 5: 2.3e-3, 64: 3.6e-3}, "eagle": {1: 2.5e-4, 5: 2.7e-4, 64: 4e-4}}
GREEDY, SAMPLED = Sampling(), Sampling(temperature=0.7, top_p=0.9, seed=1)
CASES = {  # the requests, their drafters, and their sampling
    "1 request, off": (1, (), GREEDY),
    "1 request, eagle": (1, ("eagle",), GREEDY),
    "1 request, eagle and both lookups": (1, ("ngram", "suffix", "eagle"), GREEDY),
    "1 request, the same with a seed and top_p": (1, ("ngram", "suffix", "eagle"), SAMPLED),
    "8 requests, eagle and both lookups": (8, ("ngram", "suffix", "eagle"), GREEDY),
    "32 requests, the same behind the load gate": (32, ("ngram", "suffix", "eagle"), GREEDY),
}


class Taped(GraphedDevice):
    def __init__(self) -> None:
        super().__init__("cpu")
        self.tape: list[Sequence[Tensor]] = []
        self.place: int | None = None  # It is None while the tape is recorded.
        self.captures, self.hidden, self._launched = 0, 0.0, 0.0

    def call(self, stage: Stage, inputs: Inputs, *constants: Hashable) -> Sequence[Tensor]:
        if self.place is None:
            self.tape.append(Device.call(self, stage, inputs, *constants))
            return self.tape[-1]
        self.place += 1
        return self.tape[self.place - 1]

    def replay(self, stage: Stage, inputs: Inputs, *constants: Hashable) -> Sequence[Tensor]:
        if (place := self.place) is not None:
            super().replay(stage, inputs, *constants)
            self.place = place
        self._launched = self._launched or time.perf_counter()
        return self.call(stage, inputs, *constants)

    def _synchronize(self) -> None:
        """What the host does between a launch and its wait, a device's work would hide."""
        self.hidden += time.perf_counter() - self._launched if self._launched else 0
        self._launched = 0

    def _capture(
        self, stage: Stage, tensors: Tensors, constants: Sequence[Hashable]
    ) -> tuple[Callable[[], None], Sequence[Tensor]]:
        self.captures += 1
        return lambda: None, self.tape[(self.place or 0) - 1]


class SteadyCost(PassCost):
    def observe(self, rows: int, seconds: float) -> None:
        """It does the work of learning, from a time that teaches it nothing."""
        super().observe(rows, self(rows))


def steps(engine: Engine, device: Taped, sequences: Sequence[Any]) -> list[tuple[float, float]]:
    """All the seconds, and those not hidden, of each step in which all decode and no graph is captured."""
    found = []
    while not engine.is_idle:
        counts, graphs = all(each.is_decoding and each.room > 8 for each in sequences), device.captures
        started, device.hidden = time.perf_counter(), 0
        engine.step()
        seconds = time.perf_counter() - started
        found += [(seconds, seconds - device.hidden)] * (counts and device.captures == graphs)
    return found


if __name__ == "__main__":
    (parser := prompts_parser(__doc__)).add_argument("--rounds", type=int, default=5)
    options, head = parser.parse_args(), {"method": "eagle", "model": str(HEAD)}
    drafters = [{"method": "ngram"}, {"method": "suffix"}, head]
    local = Local(model=DEFAULT_DRAFT_MODEL, speculative_config=drafters, backend="torch", max_model_len=1024)
    assert isinstance(local.plan.backend, TorchBackend)
    local.plan.backend.machine = (device := Taped()), PagedNet
    assert local.models  # Loading calls the device too, which must stay off the tapes.
    prompts = local.read(options.prompts, options.ids)
    for name, (count, methods, sampling) in CASES.items():
        fields = {"max_tokens": {1: 160, 8: 48}.get(count, 24), "methods": methods, "sampling": sampling}
        device.tape, seconds = [], []
        for device.place in [None, *[0] * (1 + options.rounds)]:
            costs = mock.Mock(return_value={each: SteadyCost(times) for each, times in SECONDS.items()})
            with mock.patch.multiple(load, time_passes=costs, Controller=partial(Controller, clock=float)):
                engine = local.engine(max_num_batched_tokens=2048)
            sent = local.send(engine, list(islice(cycle(prompts), count)), stop_ids=(), **fields)
            seconds.append(steps(engine, device, sent))
            assert device.place in (None, len(device.tape))
        whole, exposed = 1e3 * np.median(np.mean(seconds[2:], axis=1), axis=0)
        print(f"{name}: {whole:.2f} ms a step, and the device is idle for {exposed:.2f}", flush=True)
