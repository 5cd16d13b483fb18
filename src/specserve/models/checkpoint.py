"""Finding a checkpoint's files, in a folder or on the hub."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specserve.core.errors import ConfigError
from specserve.core.files import read_text
from specserve.models.generation import read_eos_ids, read_sampling_defaults
from specserve.models.gguf.cache import described
from specserve.models.gguf.find import find_parts, is_gguf
from specserve.models.hub import NoConfig, Snapshot, gguf_hint, has_file, no_progress_bars, refuse_revision
from specserve.models.loaders.gguf import INDEX as GGUF_INDEX

ADAPTER = "adapter_config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # The first is preferred. Either may be sharded.
# Where config.json has no quantization_config, one of these files may, and implies a method.
QUANTIZATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_SMALL_FILES = (
    *("generation_config.json", "chat_template.jinja", ADAPTER),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", *QUANTIZATION_FILES),
    *(f"{whole}.index.json" for whole in WEIGHT_FILES),
)


@dataclass(frozen=True)
class Checkpoint:
    """Opening one fetches only the small files, so that a wrong model is refused before gigabytes arrive.

    A GGUF model is one file, which is fetched whole. Its `folder` is the description that we made of it.
    """

    name: str  # as the user wrote it
    folder: Path
    snapshot: Snapshot | None = field(default=None, compare=False)  # A local folder has none.

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "Checkpoint":
        if is_gguf(name):
            return cls(name, described(find_parts(name, revision)))
        folder = Path(name).expanduser()
        if folder.is_dir():
            refuse_revision(name, revision)
            checkpoint = cls(name, folder)
        elif name.startswith(("/", ".", "~")) or folder.exists():
            raise ConfigError(f"model {name!r} is not a folder or a GGUF file")
        else:
            snapshot = _fetch_small_files(name, revision)
            checkpoint = cls(name, snapshot.folder, snapshot)
        if checkpoint.has(ADAPTER):  # transformers would apply it, even beside a model's own weights.
            raise _adapter_error(name)
        return checkpoint

    def read_json(self, file: str) -> dict[str, Any]:
        path = self.folder / file
        try:
            values = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
        if not isinstance(values, dict):
            raise ConfigError(f"{path}: should hold a JSON object")
        return values

    def has(self, file: str) -> bool:
        return (self.folder / file).exists()

    eos_ids = read_eos_ids
    sampling_defaults = read_sampling_defaults

    def weight_files(self, choices: Sequence[str] = WEIGHT_FILES) -> list[Path]:
        """Missing files are downloaded. As in transformers, a whole file goes before shards."""
        if self.has(GGUF_INDEX):
            return [self.folder / GGUF_INDEX]
        where = self.snapshot.outage_note if self.snapshot else ""
        for whole in choices:
            if not self._missing([whole]):
                return [self.folder / whole]
            index = f"{whole}.index.json"
            if self.has(index):
                names = sorted(set(self.read_json(index).get("weight_map", {}).values()))
                if missing := self._missing(names):
                    raise ConfigError(f"model {self.name!r} lacks {missing[0]}, which {index} lists{where}")
                return [self.folder / name for name in names]
        other = min(self.folder.glob("*.safetensors"), default=None)  # AutoGPTQ has names of its own.
        hint = f"; if {other.name} holds its weights, rename it" if other else ""
        raise ConfigError(f"model {self.name!r} has neither {' nor '.join(choices)}{where}{hint}")

    def _missing(self, files: Sequence[str]) -> list[str]:
        """Downloads the files that the hub has, and returns the others."""
        if self.snapshot:
            self.snapshot.fetch(files)
        return [file for file in files if not self.has(file)]


def _fetch_small_files(name: str, revision: str | None) -> Snapshot:
    with no_progress_bars():
        try:
            snapshot = Snapshot.open(name, revision)
        except NoConfig:
            if has_file(name, revision, ADAPTER):
                raise _adapter_error(name) from None
            raise
        snapshot.fetch(_SMALL_FILES)
    if "gguf" in name.lower() and not any(snapshot.folder.glob("tokenizer*")):
        raise ConfigError(f"model {name!r} has a config.json but no tokenizer. {gguf_hint(name)}")
    return snapshot


def _adapter_error(name: str) -> ConfigError:
    return ConfigError(
        f"model {name!r} holds an adapter ({ADAPTER}), and adapters are not served; merge it into its base "
        "model, as with PEFT's merge_and_unload, and serve a folder without that file"
    )
