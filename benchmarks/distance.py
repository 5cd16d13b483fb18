"""How far the settings that round more take the target from the default, over the default's own answers.

.venv/bin/python benchmarks/distance.py PROMPTS [--ids A,B] [--model NAME] [--gguf FILE ...]
"""

from collections.abc import Sequence

import numpy as np
import torch
from local import Local

from specserve import ConfigError
from specserve.backends.base import Segment, blocks_for
from specserve.bench.prompts import prompts_parser
from specserve.core.config import DEFAULT_MODEL

ROUNDED = [("activation_dtype", "bfloat16"), ("kv_cache_dtype", "float16")]
ROUNDED += [("quantization", "int8"), ("quantization", "int4")]


def log_probs(local: Local, answers: Sequence[Segment]) -> torch.Tensor:
    """Gives [tokens of all answers, vocabulary]."""
    logits = np.concatenate([local.models["target"].forward([each]) for each in answers])
    return torch.tensor(logits).double().log_softmax(1)


if __name__ == "__main__":
    (parser := prompts_parser(__doc__)).add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--gguf", nargs="+", default=[], help="quantised files of the same model")
    local = Local(model=(options := parser.parse_args()).model)
    sent = local.send(engine := local.engine(), local.read(options.prompts, options.ids), max_tokens=96)
    while not engine.is_idle:
        engine.step()
    texts = [(each.tokens[:-1], len(each.tokens) - len(each.request.prompt)) for each in sent]
    answers = [Segment(ids, 0, range(blocks_for(len(ids))), count) for ids, count in texts]
    exact = log_probs(local, answers)
    del local, engine  # The next model may need the memory.
    for key, value in ROUNDED + [("model", file) for file in options.gguf]:
        try:
            rounded = log_probs(Local(**{"model": options.model, key: value}), answers)
        except ConfigError as error:
            print(error)
            continue
        agrees = exact.argmax(1) == rounded.argmax(1)
        unchanged = sum(map(all, torch.split(agrees, [count for _, count in texts])))
        print(
            f"{key}: {value}: KL divergence {(exact.exp() * (exact - rounded)).sum(1).mean():.2g} nats; "
            f"the same first choice for {agrees.double().mean():.1%} of {len(agrees)} tokens; "
            f"{unchanged} of {len(texts)} answers unchanged"
        )
