"""Tokens per pass of the shipped heads by the shape of their tree, and their confidence against acceptance.

    .venv/bin/python benchmarks/trees.py question.jsonl --ids A,B --sweep bench.json --plot docs/heads.png

Nothing is timed, so the counts are the same on every run. `--sweep` is the JSON of `specserve bench
--temperatures`, whose speed-ups go into the plot too.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from matplotlib.figure import Figure

from specserve import LLM, SamplingParams
from specserve.bench.prompts import read_prompts
from specserve.core.config import DEFAULT_DRAFT_MODEL
from specserve.policy.acceptance import Acceptance

FOLDER = Path(__file__).parents[1] / "heads/smollm2-135m"
Outcomes = list[
    tuple[float, bool]
]  # of nodes whose parent was emitted: the confidence, and whether it was right


def shapes(method: str) -> dict[str, dict[str, Any]]:
    key = f"{method.removesuffix('3')}_choices"
    return {
        "chain of 4": {"num_speculative_tokens": 4},
        "deep tree of 4": {key: [[0], [1], [0, 0], [0, 0, 0]]},
        "wide tree of 4": {key: [[0], [1], [2], [0, 0]]},
        "dynamic, 4": {"num_speculative_tokens": 4, "max_tree_nodes": 4},
        "dynamic, 60": {"num_speculative_tokens": 4 if method == "medusa" else 7, "max_tree_nodes": 60},
    }


def run(method: str, shape: dict[str, Any], prompts: Sequence[str]) -> tuple[float, Outcomes]:
    entry = {"method": method, "model": str(FOLDER / method), "disable_by_batch_size": len(prompts), **shape}
    outcomes: Outcomes = []

    def observe(_: Acceptance, confidence: float, is_first_choice: bool, was_right: bool) -> None:
        outcomes.append((confidence, was_right))

    with (
        patch.object(Acceptance, "observe", observe),
        LLM(DEFAULT_DRAFT_MODEL, entry, max_num_batched_tokens=8192) as llm,
    ):
        greedy = SamplingParams(max_tokens=96, temperature=0, speculation=method)
        results = llm.generate(prompts, greedy, chat=True)
    tokens = sum(len(result.outputs[0].token_ids) for result in results)
    return tokens / sum(result.num_target_passes for result in results), outcomes


def plot(outcomes: dict[str, Outcomes], sweep: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    for colour, (method, nodes) in enumerate(outcomes.items()):
        confidence, was_right = np.array(nodes).T
        bins = np.minimum(confidence * 10, 9).astype(int)
        means = [(confidence[bins == at].mean(), was_right[bins == at].mean()) for at in np.unique(bins)]
        left.plot(*zip(*means, strict=True), "o-", color=f"C{colour}", label=method)
        if points := sorted((row["temperature"], row["speedup"]) for row in sweep if row["method"] == method):
            right.plot(*zip(*points, strict=True), "o-", color=f"C{colour}", label=method)
    left.axline((0, 0), slope=1, color="grey", linestyle=":")
    left.set(xlabel="The head's confidence", ylabel="Share accepted", xlim=(0, 1), ylim=(0, 1))
    right.axhline(1, color="grey", linestyle=":")
    right.set(xlabel="Temperature", ylabel="Speed-up over plain decoding", xticks=[0, 0.5, 1, 1.5])
    left.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--ids", type=lambda text: text.split(","))
    parser.add_argument("--sweep", type=Path, required=True)
    parser.add_argument("--plot", type=Path, required=True)
    options = parser.parse_args()
    prompts, outcomes = [each.text for each in read_prompts(options.prompts, options.ids)], {}
    for method in ("medusa", "eagle", "eagle3"):
        for name, shape in shapes(method).items():
            per_pass, outcomes[method] = run(method, shape, prompts)  # those of the largest tree are kept
            print(f"{method}, {name}: {per_pass:.2f}", flush=True)
    plot(outcomes, json.loads(options.sweep.read_bytes())["sweep"], options.plot)


if __name__ == "__main__":
    main()
