"""Times our passes against llama.cpp's on random Q4_K_M weights, for families whose models are not at hand.

    .venv/bin/python benchmarks/shapes.py LLAMA_CPP_FOLDER WORK_FOLDER [--shapes NAME ...] [--rounds 3]

`llama-quantize` and `llama-bench` must be on the PATH. The files are made once, and kept in WORK_FOLDER.
Both sides time the model alone, with no sampling and no server.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from local import Local

from specserve.backends.base import Model, Segment
from specserve.bench.run import time_ratio
from specserve.core.host import usable_cores

PROMPT, ANSWER = 512, 32
PIECES = Path(__file__).parents[1] / "tests/gguf_fixtures/tokenizer.model"
SHAPES: dict[str, dict[str, Any]] = {
    "qwen3.5-2b": {
        **{"model_type": "qwen3_5_text", "hidden_size": 2048, "intermediate_size": 6144},
        **{"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2},
        **{"linear_num_value_heads": 16, "tie_word_embeddings": True},
    },
    # These are four of Qwen3-30B-A3B's 48 layers, with a vocabulary that is cut in proportion.
    "mixture": {"model_type": "qwen3_moe", "num_hidden_layers": 4, "head_dim": 128, "vocab_size": 12800},
}
# The converter knows a byte-level tokenizer only by its hash, so it is given a SentencePiece one.
CONVERT = (
    "import convert_hf_to_gguf; from conversion.base import TextModel as T; "
    "T._set_vocab_gpt2 = T._set_vocab_sentencepiece; convert_hf_to_gguf.main()"
)


def make_file(shape: dict[str, Any], llama_cpp: Path, file: Path) -> None:
    with tempfile.TemporaryDirectory(dir=file.parent) as folder:
        config = transformers.AutoConfig.for_model(**shape)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        shutil.copy(PIECES, folder)
        floats, flags = Path(folder, "floats.gguf"), ["--no-mtp"] * ("qwen3_5" in shape["model_type"])
        command = [sys.executable, "-c", CONVERT, folder, "--outtype=bf16", f"--outfile={floats}", *flags]
        subprocess.run(command, check=True, cwd=llama_cpp)
        subprocess.run(["llama-quantize", floats, file, "Q4_K_M"], check=True)


def ours(model: Model, vocab_size: int, chunk: int) -> dict[str, float]:
    """Tokens a second. Like llama-bench, it decodes after an empty prompt."""
    tokens, blocks = np.random.default_rng().integers(vocab_size, size=PROMPT).tolist(), list(range(9))

    def seconds(segment: Segment, path: list[int]) -> float:
        started = time.perf_counter()
        model.forward([segment])
        model.advance([path])
        return time.perf_counter() - started

    parts = [
        Segment(tokens[at : at + chunk], at, blocks, int(at + chunk >= PROMPT))
        for at in range(0, PROMPT, chunk)
    ]
    prefill, one, four = sum(seconds(part, []) for part in parts), [], []
    for at in range(0, 4 * ANSWER, 4):  # Two of each three drafts are accepted.
        one.append(seconds(Segment(tokens[at : at + 1], at, blocks, 1), []))
        four.append(seconds(Segment(tokens[at + 1 : at + 5], at + 1, blocks, 4, [-1, 0, 1]), [0, 1]))
    return {
        "prefill": PROMPT / prefill,
        "decoding": ANSWER / sum(one),
        "four rows over one": sum(four) / sum(one),
    }


def theirs(file: Path) -> dict[str, float]:
    flags = f"-p {PROMPT} -n {ANSWER} -t {usable_cores()} -r 1 -o json".split()
    output = subprocess.run(["llama-bench", "-m", file, *flags], check=True, capture_output=True).stdout
    return {"prefill" if row["n_prompt"] else "decoding": row["avg_ts"] for row in json.loads(output)}


def compare(file: Path, rounds: int) -> None:
    local = Local(model=str(file), max_model_len=1024)
    model, network = local.models["target"], local.plan.target.network
    sizes = network.spec.vocab_size, local.plan.backend.prefill_rows(network)
    model.forward([Segment([0] * sizes[1], 0, list(range(9)), 1)])
    pairs = [(ours(model, *sizes), theirs(file)) for _ in range(rounds)]
    for name in pairs[0][0]:
        own, others = zip(*((one[name], other.get(name, 1)) for one, other in pairs), strict=True)
        print(f"{file.stem}, {name}: {statistics.median(own):.2f}; {time_ratio(own, others)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("llama_cpp", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--shapes", nargs="+", choices=list(SHAPES), default=list(SHAPES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    for name in options.shapes:
        if not (file := options.work.resolve() / f"{name}.gguf").exists():
            make_file(SHAPES[name], options.llama_cpp, file)
        compare(file, options.rounds)
