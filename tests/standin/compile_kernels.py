"""Compiles the kernels of some models for a GPU that is not there, and prints each one's shared memory."""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from families import save_family
from specserve.backends.base import LoadOptions, Precision
from specserve.backends.cuda.net import FusedNet
from specserve.backends.torch.device import Device
from specserve.backends.torch.model import TorchModel
from support import VOCAB, network_of

HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2}
MODELS = [
    ("qwen3_moe", "bfloat16", HEADS | {"head_dim": 128}),
    ("gemma3", "float16", HEADS | {"head_dim": 256}),
]


def compile_only(kernel, grid):
    def launch(*arguments, **named):
        print(kernel.__name__, kernel.run(*arguments, grid=grid, warmup=True, **named).metadata.shared)

    return launch


def main(folder, capability=90):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        )
    )
    triton.JITFunction.__getitem__ = compile_only
    for family, dtype, changes in MODELS:
        network = network_of(save_family(Path(folder, family), family, **changes))
        model = TorchModel(
            network, LoadOptions(Precision(dtype, dtype), VOCAB, 64, 1), Device("cpu"), FusedNet, None
        )
    model.net.gumbel(*torch.zeros(2, 2, dtype=torch.int64), VOCAB)


if __name__ == "__main__":
    main(*sys.argv[1:])
