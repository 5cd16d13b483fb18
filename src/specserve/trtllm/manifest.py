"""A manifest tells `specserve serve` about the engines. `specserve build` writes it once all are finished."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from specserve.core.config import Config
from specserve.core.errors import ConfigError
from specserve.core.files import read_text
from specserve.core.methods import DYNAMIC, HEADS
from specserve.models.gguf.find import refuse_gguf

MANIFEST, REPOSITORY = "manifest.json", "model_repo"
TARGET = "target"  # This names the target's engine. The others are named after their methods.

_DYNAMIC_ROOM = 10  # The target takes this many external draft tokens, where the length is not fixed.


class EngineInfo(BaseModel):
    max_model_len: int
    max_draft_len: int  # It counts external draft tokens, or a tree's nodes.
    gpus: list[int]  # Each rank has one GPU.


class Manifest(BaseModel):
    version: Literal[1] = 1
    tensorrt_llm: str
    folder: str  # The model repository expects the engines here.
    settings: dict[str, Any]  # `build_settings` gave these.
    vocab_size: int  # The tokenizer and every engine have the ids below this.
    embedding_size: int  # The target's embedding has this many rows.
    logits_size: int  # The target's logits are this wide, padding included.
    # A guided answer ends with these. There are none if the model cannot be guided, and None predates guides.
    guide_eos_ids: list[int] | None = None
    num_gpus: int
    engines: dict[str, EngineInfo]


def triton_model(engine: str) -> str:
    return f"tensorrt_llm_{engine}"


def engine_dir(config: Config) -> Path:
    return Path(os.path.expanduser(config.engine_dir or Path("engines", Path(config.model).name))).absolute()


def external_draft_room(config: Config) -> int:
    lengths = [each.num_speculative_tokens for name, each in config.drafters.items() if name not in HEADS]
    return max((_DYNAMIC_ROOM if length == DYNAMIC else length for length in lengths), default=_DYNAMIC_ROOM)


def build_settings(config: Config) -> dict[str, Any]:
    """Returns the settings that are compiled into the engines, or written into their Triton models."""
    shared = "model dtype quantization tensor_parallel_size gpu_memory_utilization"
    limits = "max_model_len max_num_seqs max_num_batched_tokens"
    settings = {key: getattr(config, key) for key in f"{shared} {limits}".split()}
    settings["num_speculative_tokens"] = external_draft_room(config)
    for method, entry in config.drafters.items():
        if method in HEADS:
            keys = ["model", "tree_depth", "max_tree_nodes", "disable_by_batch_size"]
            settings[f"{method} medusa_num_layers"] = getattr(entry, "medusa_num_layers", 1)
            settings[f"{method}_choices"] = list(map(list, entry.choices)) or None
        else:
            keys = ["model", "quantization", "max_model_len", "draft_tensor_parallel_size"]
            keys = keys if entry.model else []
        settings |= {f"{method} {key}": getattr(entry, key) for key in keys}
    # These are left out unless they are set, so a manifest without them was built from the main branch.
    revisions = {f"{method} revision": entry.revision for method, entry in config.drafters.items()}
    return settings | {
        key: value for key, value in {"revision": config.revision, **revisions}.items() if value
    }


def read_manifest(config: Config) -> Manifest:
    path = engine_dir(config) / MANIFEST
    if not path.exists():
        refuse_gguf(config.model, "TensorRT-LLM")
        raise ConfigError(
            f"there are no finished engines in {path.parent}; run `specserve build` with this file"
        )
    try:
        return Manifest.model_validate_json(read_text(path))
    except ValueError:
        raise ConfigError(
            f"{path} is damaged, or from a later specserve; run `specserve build` again"
        ) from None


def check_current(manifest: Manifest, config: Config) -> None:
    built = manifest.settings | {"engine_dir": manifest.folder}
    wanted = build_settings(config) | {"engine_dir": str(engine_dir(config))}
    for key in {**wanted, **built}:
        if built.get(key) != wanted.get(key):
            raise ConfigError(
                f"the engines were built with {key} {built.get(key)}, but it is now {wanted.get(key)}; "
                "run `specserve build` again"
            )
