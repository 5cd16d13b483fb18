"""The timed parts of scripts/cuda_check.sh. Each figure is a ratio of medians, from runs that take turns."""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from operator import truediv
from pathlib import Path
from tempfile import TemporaryDirectory

import random_llama
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from local import Local
from random_llama import CONTEXT, DEPTH, NODES

from specserve.backends.base import Segment, blocks_for
from specserve.backends.torch.model import TorchModel
from specserve.bench.run import time_in_turns
from specserve.bench.servers import serving
from specserve.core.config import DEFAULT_DRAFT_MODEL, GIB
from specserve.engine.engine import Engine

PROMPT, LONG = list(range(100)), 8000
Run = Callable[[], object]


def medians(runs: Mapping[str, Run], rounds: int) -> dict[str, float]:
    """Each run must wait for the device. The first two rounds compile and capture."""
    return {name: statistics.median(each) for name, each in time_in_turns(runs, rounds, warm_up=2).items()}


def per_token(generators: Mapping[str, Callable[[int], object]]) -> dict[str, float]:
    """The difference between a long answer and a short one leaves the prompt out."""
    seconds = medians({f"{name} {n}": partial(f, n) for name, f in generators.items() for n in (72, 24)}, 5)
    return {name: (seconds[f"{name} 72"] - seconds[f"{name} 24"]) / 48 for name in generators}


def take_steps(local: Local, engine: Engine, methods: tuple[str, ...], count: int) -> None:
    """A drafter that has failed, or that was not run, would make its steps look cheap."""
    (sequence,) = local.send(engine, [PROMPT], max_tokens=1000, methods=methods, overrides=True)
    while sequence.counts.passes < count and not engine.is_idle:  # The prompt may take several steps.
        engine.step()
    assert (engine.is_idle, sequence.gate_reason) == (False, ""), sequence.gate_reason
    # The count is of the kept tree's depth. Every level is grown, but a random head's best nodes are shallow.
    assert sequence.counts.drafted >= bool(methods) * (count - 1)
    engine.cancel(sequence.request.id)


def passes(folder: Path, device: str) -> None:
    local = random_llama.load(folder, device, with_head=True)
    target, blocks = local.models["target"], list(range(blocks_for(CONTEXT)))
    assert isinstance(target, TorchModel)
    for first in range(0, LONG, 1000):
        target.forward([Segment(PROMPT * 10, first, blocks, 0)])
    size = sum(n.nbytes for n in [*target.parameters.held.values()][1:])  # The first is the embedding.
    block = torch.ones(min(GIB, size) // 4, device=device)
    tree = [(node - 1) // 2 for node in range(NODES)]
    segments = {
        "one row": Segment([1], 100, blocks, 1),
        "32 rows of a tree": Segment(PROMPT[: NODES + 1], 100, blocks, NODES + 1, tree),
        "one row after 8,000 tokens": Segment([1], LONG, blocks, 1),
    }
    runs: dict[str, Run] = {name: partial(target.rehearse, [each]) for name, each in segments.items()}
    seconds = medians(runs | {"reading": lambda: torch.stack([block.sum() for _ in range(8)]).tolist()}, 25)
    reading, one = seconds.pop("reading") * size / (8 * block.nbytes), seconds["one row"]
    print(f"Reading the weights once: {1e3 * reading:.2f} ms, which is {reading / one:.0%} of one row")
    for name, each in seconds.items():
        print(f"{name.capitalize()}: {1e3 * each:.2f} ms, {each / one:.2f}x")
    steps = partial(take_steps, local, local.engine())
    step = per_token({"off": partial(steps, ()), "eagle3": partial(steps, ("eagle3",))})
    print(f"A plain step: {1e3 * step['off']:.2f} ms")
    print(f"An EAGLE-3 step of depth {DEPTH} with {NODES} nodes: {step['eagle3'] / step['off']:.2f}x that")


def baseline(folder: Path, device: str) -> None:
    local = random_llama.load(folder, device, with_head=False)
    name, peer = ("vLLM", vllm) if find_spec("vllm") else ("transformers, compiled", compiled_transformers)
    seconds = per_token({"off": partial(take_steps, local, local.engine(), ()), name: peer(folder, device)})
    print(", ".join(f"{each}: {1 / seconds[each]:.1f} tokens/s" for each in seconds))
    print(f"`off` over {name}: {seconds[name] / seconds['off']:.2f}x")


def compiled_transformers(folder: Path, device: str) -> Callable[[int], object]:
    """On a GPU, `generate` compiles its steps to CUDA graphs when the cache is static."""
    with torch.device(device):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ids = torch.tensor([PROMPT], device=device)
    usual = {"attention_mask": torch.ones_like(ids), "do_sample": False, "cache_implementation": "static"}
    return lambda count: model.generate(ids, max_new_tokens=count, **usual).tolist()


def vllm(folder: Path, device: str) -> Callable[[int], object]:
    import vllm

    share = 0.9 * truediv(*torch.cuda.mem_get_info(device))
    llm = vllm.LLM(str(folder), load_format="dummy", max_model_len=256, gpu_memory_utilization=share)
    params = partial(vllm.SamplingParams, temperature=0, ignore_eos=True)
    return lambda count: llm.generate({"prompt_token_ids": PROMPT}, params(max_tokens=count), use_tqdm=False)


def served(device: str) -> None:
    if not isinstance(try_to_load_from_cache(DEFAULT_DRAFT_MODEL, "model.safetensors"), str):
        return print(f"Not measured: {DEFAULT_DRAFT_MODEL} is not in the cache, and heads need real weights.")
    with serving(["--config=configs/heads.yaml", f"--device={device}"]) as server:
        bench = [sys.executable, "-m", "specserve", "bench", f"--url={server.grpc}"]
        bench.append(f"--max-tokens={8 if device == 'cpu' else 96}")
        subprocess.run([*bench, "--ids=chat-1,code-1"], capture_output=True)  # This captures the graphs.
        sys.exit(subprocess.run(bench).returncode)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["machine", "passes", "baseline", "served"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--shape", default="auto", choices=["auto", *random_llama.SHAPES])
    options = parser.parse_args()
    device, shape, is_gpu = options.device, options.shape, options.device != "cpu"
    if is_gpu and not torch.cuda.is_available():
        sys.exit(f"PyTorch {torch.__version__} finds no GPU.")
    if options.part == "machine":
        return print(
            torch.cuda.get_device_name(device) if is_gpu else "a CPU", "with PyTorch", torch.__version__
        )
    if options.part == "served":
        return served(device)
    if shape == "auto":  # Compiling the baseline for the 8B would take most of the check's time.
        is_large = is_gpu and options.part == "passes" and torch.cuda.mem_get_info(device)[0] > 21 * GIB
        shape = "8b" if is_large else "1b" if is_gpu else "tiny"
    print(f"Shape: {shape}")
    with TemporaryDirectory() as folder:
        random_llama.save(Path(folder), shape)
        (passes if options.part == "passes" else baseline)(Path(folder), device)


if __name__ == "__main__":
    main()
