"""How far quantised targets are from the 16-bit model, in specserve and in llama.cpp, on the same tokens.

    .venv/bin/python benchmarks/divergence.py PROMPTS --llama-perplexity PROGRAM --gguf FILE... [--ids A,B]

The method is llama.cpp's: the prompts are joined and cut into chunks, and each chunk's second half is scored.
"""

import argparse
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from distance import log_probs

from specserve.bench.prompts import read_prompts
from specserve.core.arrays import Doubles, Ints
from specserve.core.config import DEFAULT_MODEL
from specserve.models.checkpoint import Checkpoint
from specserve.models.tokenizer import Tokenizer

CHUNK = 256
FLOOR = -16  # llama.cpp leaves out the tokens whose log-probability in the base model is no higher.


def write_base(path: Path, chunks: Ints, exact: Doubles) -> None:
    """The file that `llama-perplexity --kl-divergence-base` reads."""
    vocabulary, step = exact.shape[1], (1 - FLOOR) / 65535
    rows = np.zeros(len(exact), [("line", "f4", 2), ("codes", "u2", vocabulary + vocabulary % 2)])
    rows["line"] = step, FLOOR - 1
    rows["codes"][:, :vocabulary] = np.rint((exact - FLOOR + 1).clip(0) / step)
    heading = struct.pack("<8s3i", b"_logits_", CHUNK, vocabulary, len(chunks))
    path.write_bytes(heading + chunks.astype(np.int32).tobytes() + rows.tobytes())


def llama_divergence(program: Path, gguf: Path, base: Path) -> tuple[float, float]:
    flags = ["-m", gguf, "-c", CHUNK, "-b", CHUNK, "--kl-divergence", "--kl-divergence-base", base]
    output = subprocess.run([program, *map(str, flags)], capture_output=True, check=True).stdout
    mean, same = map(float, re.findall(rb"(?:Mean +KLD|Same top p): +([\d.]+)", output))
    return mean, same / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--ids", type=lambda text: text.split(","))
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--llama-perplexity", type=Path, required=True)
    parser.add_argument("--gguf", type=Path, nargs="+", required=True)
    parser.add_argument("--chunks", type=int, default=8)
    options = parser.parse_args()
    tokenizer, prompts = Tokenizer(Checkpoint.open(options.model)), read_prompts(options.prompts, options.ids)
    tokens = [token for each in prompts for token in tokenizer.encode_chat(each.text)]
    chunks = np.reshape(tokens[: CHUNK * min(options.chunks, len(tokens) // CHUNK)], (-1, CHUNK))
    texts = [(chunk[: CHUNK // 2 + 1], chunk[CHUNK // 2 + 1 :]) for chunk in chunks.tolist()]
    exact = log_probs({"model": options.model}, texts)

    def show(name: str, mean: float, same: float) -> None:
        print(
            f"{name}: KL divergence {mean:.5f}, the same first choice {same:.1%} of {len(exact)}", flush=True
        )

    ours = {bits: {"model": options.model, "quantization": bits} for bits in ("int8", "int4")}
    for name, settings in (ours | {path.stem: {"model": str(path)} for path in options.gguf}).items():
        rounded = log_probs(settings, texts)
        terms = np.exp(exact) * (exact - rounded) * (exact > FLOOR)
        show(f"specserve {name}", terms.sum(1).mean(), (exact.argmax(1) == rounded.argmax(1)).mean())
    with tempfile.TemporaryDirectory() as folder:
        write_base(base := Path(folder, "base"), chunks, exact)
        for path in options.gguf:
            show(f"llama.cpp {path.stem}", *llama_divergence(options.llama_perplexity, path, base))


if __name__ == "__main__":
    main()
