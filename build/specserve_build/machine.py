"""What a build needs of the machine: TensorRT-LLM and GPUs."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from importlib import metadata
from typing import NamedTuple

from specserve.core.errors import ConfigError
from specserve_build.recipes import Recipe

PINNED = "1.2.1"  # Version 1.3 cannot build engines.
_ADVICE = "use `docker compose up gpu`, or --dry-run to see the commands"


class Gpu(NamedTuple):
    name: str
    compute_capability: float
    memory: int  # bytes


def check_tensorrt_llm(recipes: Sequence[Recipe]) -> str:
    """Returns the installed version."""
    try:
        version = metadata.version("tensorrt_llm")
    except metadata.PackageNotFoundError:
        raise ConfigError(f"TensorRT-LLM {PINNED} is not installed; {_ADVICE}") from None
    if version.split(".")[:2] != PINNED.split(".")[:2]:
        raise ConfigError(f"TensorRT-LLM is {version}, but the commands are those of {PINNED}; {_ADVICE}")
    if not shutil.which("trtllm-build"):
        raise ConfigError(f"trtllm-build is not on PATH; {_ADVICE}")
    if missing := [recipe.converter for recipe in recipes if not recipe.converter.exists()]:
        raise ConfigError(f"{missing[0]} is missing; it comes with TensorRT-LLM's examples; {_ADVICE}")
    return version


def find_gpus() -> list[Gpu]:
    """The GPUs come in CUDA's order."""
    query = "nvidia-smi --query-gpu=index,uuid,compute_cap,memory.total,name --format=csv,noheader,nounits"
    try:
        output = subprocess.check_output(query.split(), encoding="utf-8", stderr=subprocess.DEVNULL)
        rows = [line.split(", ", 4) for line in output.splitlines()]
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:  # nvidia-smi ignores it.
            rows = [row for chosen in visible.split(",") for row in rows if chosen.strip() in row[:2]]
        gpus = [Gpu(name, float(capability), int(mib) << 20) for _, _, capability, mib, name in rows]
    except (OSError, subprocess.CalledProcessError, ValueError):
        gpus = []
    if not gpus:
        raise ConfigError(f"nvidia-smi finds no GPU, and building needs one; {_ADVICE}")
    if len({gpu.compute_capability for gpu in gpus}) > 1:
        raise ConfigError(
            "an engine runs on one kind of GPU, and these differ; choose with CUDA_VISIBLE_DEVICES"
        )
    name, capability = gpus[0].name, gpus[0].compute_capability
    if capability < 8:
        raise ConfigError(f"{name} has compute capability {capability}; 8.0 is the least")
    return gpus
