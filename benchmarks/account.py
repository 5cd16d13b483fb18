"""Where the time of one user's decoding step goes, and what a pass costs by its rows and context.

    .venv/bin/python benchmarks/account.py PROMPTS [--ids A,B] [--config FILE]

In process. Attention is the part of a pass that goes away when the same rows have no context.
"""

import statistics
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from specserve.backends.base import Model, Segment, blocks_for
from specserve.bench.encode import local_encoder
from specserve.bench.prompts import prompts_parser, read_prompts
from specserve.bench.run import time_in_turns
from specserve.core.files import load_config
from specserve.core.runtime import Request
from specserve.engine import runner
from specserve.engine.engine import Engine
from specserve.engine.load import assemble, load_models
from specserve.engine.plan import Plan, make_plan

CONTEXTS, ROWS = (0, 100, 1000, 8000), (1, 4, 6, 8, 12, 64)


class Ledger:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = Counter()  # type: ignore[assignment]
        self.calls: Counter[str] = Counter()
        self.is_open = False

    def watch(self, owner: object, attribute: str, name: str) -> None:
        inner = getattr(owner, attribute)

        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = inner(*arguments)
            if self.is_open:
                self.seconds[name] += time.perf_counter() - started
                self.calls[name] += 1
            return result

        setattr(owner, attribute, timed)


def account(plan: Plan, engine: Engine, models: dict[str, Model], prompts: Sequence[list[int]]) -> None:
    ledger, tokens = Ledger(), 0
    ledger.watch(engine, "step", "whole step")
    ledger.watch(runner, "verify", "sampling and verifying")
    ledger.watch(models["target"], "move_slots", "moving the accepted path")
    ledger.watch(engine._speculator, "propose", "drafting")
    for name, model in models.items():
        ledger.watch(model, "forward", f"{name}: passes")
        ledger.watch(model, "_run", f"{name}: compiled part of those")
    stop_ids, methods = plan.target.network.checkpoint.eos_ids(), tuple(engine._speculator.drafters)
    for prompt in prompts:
        request = Request(
            id="a", prompt=prompt, max_tokens=96, stop_ids=stop_ids, methods=methods, cache_salt=None
        )
        engine.add(sequence := engine.prepare(request, lambda _: None))
        while not engine.is_idle:
            ledger.is_open = sequence.is_decoding and len(sequence.tokens) > len(prompt)
            engine.step()
        tokens += len(sequence.tokens) - len(prompt) - 1
    steps, ledger.is_open = ledger.calls["whole step"], False
    print(f"{tokens / steps:.2f} tokens a step")
    for name, seconds in sorted(ledger.seconds.items(), key=lambda item: -item[1]):
        print(f"{1e3 * seconds / steps:7.2f} ms in {ledger.calls[name] / steps:4.2f} calls: {name}")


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


def main() -> None:
    parser = prompts_parser(__doc__)
    parser.add_argument("--config", type=Path)
    options = parser.parse_args()
    config = load_config(options.config, {})
    plan = make_plan(config)
    models = load_models(plan)
    prompts = list(map(local_encoder(plan.tokenizer), read_prompts(options.prompts, options.ids)))
    account(plan, assemble(config, plan, models), models, prompts)
    for name, model in models.items():
        pass_costs(name, model)


if __name__ == "__main__":
    main()
