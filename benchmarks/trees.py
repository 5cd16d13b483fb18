"""Tokens per pass of the shipped heads by the shape of their tree. Nothing is timed, so the counts repeat.

.venv/bin/python benchmarks/trees.py PROMPTS [--ids A,B]
"""

from pathlib import Path
from typing import Any

from specserve import LLM, SamplingParams
from specserve.bench.encode import local_encoder
from specserve.bench.prompts import prompts_parser, read_prompts
from specserve.core.config import DEFAULT_DRAFT_MODEL
from specserve.models.checkpoint import Checkpoint
from specserve.models.tokenizer import Tokenizer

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


def main() -> None:
    options = prompts_parser(__doc__).parse_args()
    encode = local_encoder(Tokenizer(Checkpoint.open(DEFAULT_DRAFT_MODEL)))
    prompts = list(map(encode, read_prompts(options.prompts, options.ids)))
    for method in ("medusa", "eagle", "eagle3"):
        for name, shape in shapes(method).items():
            entry = {"method": method, "model": str(FOLDER / method), "disable_by_batch_size": len(prompts)}
            with LLM(DEFAULT_DRAFT_MODEL, entry | shape, max_num_batched_tokens=8192) as llm:
                results = llm.generate(
                    prompts, SamplingParams(max_tokens=96, temperature=0, speculation=method)
                )
            tokens = sum(len(each.outputs[0].token_ids) for each in results)
            print(
                f"{method}, {name}: {tokens / sum(each.num_target_passes for each in results):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
