"""Tokens per pass of the shipped heads by the shape of their tree. Nothing is timed, so the counts repeat.

.venv/bin/python benchmarks/trees.py PROMPTS [--ids A,B]
"""

from pathlib import Path
from typing import Any

from local import Local

from specserve.bench.prompts import prompts_parser
from specserve.core.config import DEFAULT_DRAFT_MODEL

FOLDER = Path(__file__).parents[1] / "heads/smollm2-135m"


def shapes(method: str) -> dict[str, dict[str, Any]]:
    key = f"{method.removesuffix('3')}_choices"
    return {
        "chain of 4": {"num_speculative_tokens": 4},
        "deep tree of 4": {key: [[0], [1], [0, 0], [0, 0, 0]]},
        "wide tree of 4": {key: [[0], [1], [2], [0, 0]]},
        "dynamic, 4": {"num_speculative_tokens": 4, "max_tree_nodes": 4},
        "dynamic, 60": {"num_speculative_tokens": 4 if method == "medusa" else 7, "max_tree_nodes": 60},
    }


if __name__ == "__main__":
    options = prompts_parser(__doc__).parse_args()
    prompts = Local(model=DEFAULT_DRAFT_MODEL).read(options.prompts, options.ids)
    for method in ("medusa", "eagle", "eagle3"):
        for name, shape in shapes(method).items():
            entry = {"method": method, "model": str(FOLDER / method), "disable_by_batch_size": len(prompts)}
            local = Local(model=DEFAULT_DRAFT_MODEL, speculative_config=entry | shape)
            engine = local.engine(max_num_batched_tokens=8192)
            sent = local.send(engine, prompts, max_tokens=96, methods=[method], overrides=True)
            while not engine.is_idle:
                engine.step()
            tokens = sum(len(each.tokens) for each in sent) - sum(map(len, prompts))
            print(f"{method}, {name}: {tokens / sum(each.counts.passes for each in sent):.2f}", flush=True)
