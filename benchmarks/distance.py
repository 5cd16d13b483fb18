"""How far the settings that round more take the target from the default, over the default's own answers.

.venv/bin/python benchmarks/distance.py PROMPTS [--ids A,B] [--model NAME] [--gguf FILE ...]
"""

from collections.abc import Sequence

import numpy as np
import torch

from specserve import LLM, ConfigError, SamplingParams
from specserve.backends.base import Segment, blocks_for
from specserve.bench.encode import local_encoder
from specserve.bench.prompts import prompts_parser, read_prompts
from specserve.core.config import DEFAULT_MODEL, parse_config
from specserve.engine.load import load_models
from specserve.engine.plan import make_plan

ROUNDED = [("activation_dtype", "bfloat16"), ("kv_cache_dtype", "float16")]
ROUNDED += [("quantization", "int8"), ("quantization", "int4")]


def log_probs(settings: dict[str, str], texts: Sequence[tuple[list[int], list[int]]]) -> torch.Tensor:
    """Gives [tokens of all answers, vocabulary]."""
    model = load_models(make_plan(parse_config(settings)))["target"]
    passes = [
        Segment(ids + more[:-1], 0, range(blocks_for(len(ids + more))), len(more)) for ids, more in texts
    ]
    return torch.tensor(np.concatenate([model.forward([each]) for each in passes])).double().log_softmax(1)


def main() -> None:
    parser = prompts_parser(__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--gguf", nargs="+", default=[], help="quantised files of the same model")
    options = parser.parse_args()
    encode = local_encoder(make_plan(parse_config(usual := {"model": options.model})).tokenizer)
    prompts = list(map(encode, read_prompts(options.prompts, options.ids)))
    with LLM(options.model) as llm:
        results = llm.generate(prompts, SamplingParams(max_tokens=96, temperature=0, repetition_penalty=1))
    texts = [(list(each.prompt_token_ids), list(each.outputs[0].token_ids)) for each in results]
    exact = log_probs(usual, texts)
    for key, value in ROUNDED + [("model", file) for file in options.gguf]:
        try:
            rounded = log_probs(usual | {key: value}, texts)
        except ConfigError as error:
            print(error)
            continue
        agrees = exact.argmax(1) == rounded.argmax(1)
        unchanged = sum(map(all, torch.split(agrees, [len(more) for _, more in texts])))
        print(
            f"{key}: {value}: KL divergence {(exact.exp() * (exact - rounded)).sum(1).mean():.2g} nats; "
            f"the same first choice for {agrees.double().mean():.1%} of {len(agrees)} tokens; "
            f"{unchanged} of {len(texts)} answers unchanged"
        )


if __name__ == "__main__":
    main()
