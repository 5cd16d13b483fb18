"""Finding a checkpoint's files, in a folder or on the hub."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specserve.core.errors import ConfigError
from specserve.core.files import read_text
from specserve.models.derived import derived_folder
from specserve.models.generation import read_eos_ids, read_sampling_defaults
from specserve.models.gguf.cache import described
from specserve.models.gguf.find import find_parts, is_gguf
from specserve.models.hub import (
    NoConfig,
    Snapshot,
    cached_files,
    gguf_hint,
    has_file,
    no_progress_bars,
    refuse_revision,
)
from specserve.models.loaders.gguf import INDEX as GGUF_INDEX

ADAPTER, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
# These are the adapter's configuration and its base, in our folder.
MERGED_ADAPTER, _BASE = "lora.json", "base"
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "chat_template.json"),
)
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # The first is preferred. Either may be sharded.
# Where config.json has no quantization_config, one of these files may, and implies a method.
QUANTIZATION_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
_SMALL_FILES = (
    *("generation_config.json", ADAPTER, *_TOKENIZER_FILES, *QUANTIZATION_FILES),
    *(f"{whole}.index.json" for whole in WEIGHT_FILES),
)


@dataclass(frozen=True)
class Checkpoint:
    """Opening one fetches only the small files, so that a wrong model is refused before gigabytes arrive.

    A GGUF model is one file, which is fetched whole. Its `folder` is the description that we made of it.
    An adapter's `folder` links to its own files and to its base model's.
    """

    name: str  # as the user wrote it
    folder: Path
    snapshot: Snapshot | None = field(default=None, compare=False)  # A local folder has none.

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> "Checkpoint":
        if is_gguf(name):
            return cls(name, described(find_parts(name, revision)))
        checkpoint = _find(name, revision)
        return _with_base(checkpoint) if checkpoint.has(ADAPTER) else checkpoint

    @property
    def has_adapter(self) -> bool:
        return self.has(MERGED_ADAPTER) and self.has(_BASE)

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
        if self.has_adapter:
            return Checkpoint(self.name, self.folder / _BASE, self.snapshot).weight_files(choices)
        if self.has(GGUF_INDEX):
            return [self.folder / GGUF_INDEX]
        where = self.snapshot.outage_note if self.snapshot else ""
        for whole in choices:
            if not self.missing([whole]):
                return [self.folder / whole]
            index = f"{whole}.index.json"
            if self.has(index):
                names = sorted(set(self.read_json(index).get("weight_map", {}).values()))
                if missing := self.missing(names):
                    raise ConfigError(f"model {self.name!r} lacks {missing[0]}, which {index} lists{where}")
                return [self.folder / name for name in names]
        other = min(self.folder.glob("*.safetensors"), default=None)  # AutoGPTQ has names of its own.
        hint = f"; if {other.name} holds its weights, rename it" if other else ""
        raise ConfigError(f"model {self.name!r} has neither {' nor '.join(choices)}{where}{hint}")

    def missing(self, files: Sequence[str]) -> list[str]:
        """Downloads the files that the hub has, and returns the others."""
        if self.snapshot:
            self.snapshot.fetch(files)
        return [file for file in files if not self.has(file)]


def _find(name: str, revision: str | None) -> Checkpoint:
    if (folder := Path(name).expanduser()).is_dir():
        refuse_revision(name, revision)
        return Checkpoint(name, folder)
    if name.startswith(("/", ".", "~")) or folder.exists():
        raise ConfigError(f"model {name!r} is not a folder or a GGUF file")
    snapshot = _fetch_small_files(name, revision)
    return Checkpoint(name, snapshot.folder, snapshot)


def _fetch_small_files(name: str, revision: str | None) -> Snapshot:
    with no_progress_bars():
        try:
            cached = cached_files(name, revision)
            is_adapter = ADAPTER in cached and "config.json" not in cached  # So it opens without the hub too.
            snapshot = Snapshot.open(name, revision, ADAPTER if is_adapter else "config.json")
        except NoConfig:
            if not has_file(name, revision, ADAPTER):
                raise
            snapshot = Snapshot.open(name, revision, ADAPTER)
        snapshot.fetch(_SMALL_FILES)
    if "gguf" in name.lower() and not any(snapshot.folder.glob("tokenizer*")):
        raise ConfigError(f"model {name!r} has a config.json but no tokenizer. {gguf_hint(name)}")
    return snapshot


def _with_base(adapter: Checkpoint) -> Checkpoint:
    """As in transformers, a model beside the adapter is its base. The adapter's own tokenizer goes first."""
    config, subject = adapter.read_json(ADAPTER), f"the adapter {adapter.name!r}"
    if not (weights := next((each for each in ADAPTER_WEIGHTS if not adapter.missing([each])), None)):
        raise ConfigError(f"{subject} has {ADAPTER}, but neither {' nor '.join(ADAPTER_WEIGHTS)}")
    base, name = adapter, config.get("base_model_name_or_path")
    if not any(adapter.has(each) or adapter.has(f"{each}.index.json") for each in WEIGHT_FILES):
        try:
            is_named = isinstance(name, str) and name and not is_gguf(name)
            if not is_named or (base := _find(str(name), config.get("revision"))).has(ADAPTER):
                raise ConfigError("should name a whole model in floats")
        except ConfigError as error:
            raise ConfigError(f"{subject}: base_model_name_or_path in {ADAPTER}: {error}") from None
    has_tokenizer = adapter.has("tokenizer.json") or adapter.has("tokenizer.model")
    inherited = {"config.json", *_SMALL_FILES} - set(_TOKENIZER_FILES if has_tokenizer else ())
    links = {file: base.folder / file for file in inherited if base.has(file)}
    links |= {
        file: adapter.folder / file
        for file in (*_TOKENIZER_FILES, "generation_config.json")
        if adapter.has(file)
    }
    links |= {MERGED_ADAPTER: adapter.folder / ADAPTER, weights: adapter.folder / weights, _BASE: base.folder}
    targets = {file: str(path.absolute()) for file, path in sorted(links.items()) if file != ADAPTER}

    def fill(folder: Path) -> None:
        for file, target in targets.items():
            (folder / file).symlink_to(target)

    return Checkpoint(
        adapter.name, derived_folder("adapter", json.dumps(targets).encode(), fill), base.snapshot
    )
