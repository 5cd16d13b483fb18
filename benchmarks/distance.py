"""How far the options that round more take the target from the default, over the default's own answers.

.venv/bin/python benchmarks/distance.py PROMPTS [--ids A,B] [--model NAME]
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specserve import LLM, ConfigError, SamplingParams
from specserve.backends.base import Segment, blocks_for
from specserve.bench.prompts import read_prompts
from specserve.core.arrays import Doubles
from specserve.core.config import DEFAULT_MODEL, parse_config
from specserve.engine.load import load_models
from specserve.engine.plan import make_plan

OPTIONS = {"activation_dtype": "bfloat16", "kv_cache_dtype": "float16"}


def log_probs(settings: dict[str, str], texts: Sequence[tuple[list[int], list[int]]]) -> Doubles:
    """[tokens of all answers, vocab]"""
    config = parse_config(settings)
    model = load_models(make_plan(config))["target"]
    passes = [
        Segment(prompt + answer[:-1], 0, range(blocks_for(len(prompt + answer))), len(answer))
        for prompt, answer in texts
    ]
    logits = np.concatenate([model.forward([each]) for each in passes], dtype=np.float64)
    logits -= logits.max(axis=1, keepdims=True)
    return np.asarray(logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--ids", type=lambda text: text.split(","))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    options = parser.parse_args()
    prompts = [each.text for each in read_prompts(options.prompts, options.ids)]
    greedy = SamplingParams(max_tokens=96, temperature=0, repetition_penalty=1)
    results = LLM(options.model).generate(prompts, greedy, chat=True)
    texts = [(list(each.prompt_token_ids), list(each.outputs[0].token_ids)) for each in results]
    exact, ends = log_probs({"model": options.model}, texts), np.cumsum([len(answer) for _, answer in texts])
    for key, value in OPTIONS.items():
        try:
            rounded = log_probs({"model": options.model, key: value}, texts)
        except ConfigError as error:
            print(error)
            continue
        divergence = (np.exp(exact) * (exact - rounded)).sum(axis=1)
        agrees = exact.argmax(axis=1) == rounded.argmax(axis=1)
        print(
            f"{key}: {value}: KL divergence {divergence.mean():.2g} nats, at most {divergence.max():.2g}; "
            f"the same first choice for {agrees.mean():.1%} of {len(agrees)} tokens; "
            f"{sum(map(all, np.split(agrees, ends[:-1])))} of {len(texts)} answers unchanged",
            flush=True,
        )


if __name__ == "__main__":
    main()
