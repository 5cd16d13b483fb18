"""Where the time of one user's decoding step goes, and what a pass costs by its rows and context.

    .venv/bin/python benchmarks/account.py PROMPTS [--ids A,B] [--config FILE]

In process. Attention is the part of a pass that goes away when the same rows have no context.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from local import Local

from specserve.backends.base import Model, Segment, blocks_for
from specserve.bench.prompts import prompts_parser
from specserve.bench.run import time_in_turns
from specserve.engine import runner

CONTEXTS, ROWS = (0, 100, 1000, 8000), (1, 4, 6, 8, 12, 64)


def account(local: Local, prompts: Sequence[list[int]]) -> None:
    engine, ledger, tokens = local.engine(), defaultdict[str, list[float]](list), 0

    def watch(owner: object, attribute: str, name: str) -> None:
        def timed(inner: Any, *arguments: Any) -> Any:
            started, result = time.perf_counter(), inner(*arguments)
            ledger[name] += [time.perf_counter() - started] * is_decoding
            return result

        setattr(owner, attribute, partial(timed, getattr(owner, attribute)))

    watch(engine, "step", "whole step")
    watch(runner, "verify", "sampling and verifying")
    watch(local.models["target"], "move_slots", "moving the accepted path")
    watch(engine._speculator, "propose", "drafting")
    for name, model in local.models.items():
        watch(model, "forward", f"{name}: passes")
        watch(model, "_run", f"{name}: compiled part of those")
    for prompt in prompts:
        (sequence,) = local.send(engine, [prompt], max_tokens=96, methods=tuple(local.config.drafters))
        while not engine.is_idle:
            is_decoding = sequence.is_decoding
            engine.step()
        tokens += len(sequence.tokens) - len(prompt) - 1
    print(f"{tokens / (steps := len(ledger['whole step'])):.2f} tokens a step")
    for name, seconds in sorted(ledger.items(), key=lambda item: -sum(item[1])):
        print(f"{1e3 * sum(seconds) / steps:7.2f} ms in {len(seconds) / steps:4.2f} calls: {name}")


def pass_costs(name: str, model: Model) -> None:
    """The blocks are filled first, since memory that was never written is read too quickly."""
    blocks = list(range(blocks_for(max(CONTEXTS) + max(ROWS))))
    for block in blocks:
        model.move_slots([0, block], [0] * 64, 64)
    segments = {(at, rows): Segment([0] * rows, at, blocks, rows % 64) for at in CONTEXTS for rows in ROWS}
    times = time_in_turns({key: partial(model.forward, [each]) for key, each in segments.items()}, 3)
    print(f"{name}, ms for {ROWS} rows, of which 64 are a prompt's and need no logits:")
    for context in CONTEXTS:
        print(f"{context:5}", *(f"{1e3 * statistics.median(times[context, rows]):7.1f}" for rows in ROWS))


if __name__ == "__main__":
    (parser := prompts_parser(__doc__)).add_argument("--config", type=Path)
    local = Local((options := parser.parse_args()).config)
    account(local, local.read(options.prompts, options.ids))
    for name, model in local.models.items():
        pass_costs(name, model)
