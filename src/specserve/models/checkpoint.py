"""Finding a checkpoint's files, in a folder or on the hub."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from specserve.core.errors import ConfigError, one_line
from specserve.core.files import read_text
from specserve.models.generation import read_eos_ids, read_sampling_defaults

_SMALL_FILES = [
    "*config.json",
    "*.index.json",
    "tokenizer*",
    "*tokens*.json",
    "vocab.json",
    "merges.txt",
    "*.jinja",
]
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference; either may be sharded


@dataclass(frozen=True)
class Checkpoint:
    """Opening one fetches only the small files, so that a wrong model is refused before gigabytes arrive."""

    name: str  # as the user wrote it
    folder: Path

    @classmethod
    def open(cls, name: str) -> "Checkpoint":
        folder = Path(name).expanduser()
        if not folder.is_dir():
            if name.startswith(("/", ".", "~")) or folder.exists():
                raise ConfigError(f"model {name!r} is not a folder")
            with _no_progress_bars():
                _fetch_config(name)
                folder = _download(name, _SMALL_FILES)
        return cls(name, folder)

    def read_json(self, file: str) -> dict[str, Any]:
        path = self.folder / file
        try:
            values = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise ConfigError(f"{path}:{error.lineno}: not valid JSON: {error.msg}") from None
        if not isinstance(values, dict):
            raise ConfigError(f"{path}: should hold a JSON object")
        return values

    def eos_ids(self, chat_template: str | None = None) -> tuple[int, ...]:
        """Those of both configs and of the tokenizer, and the token with which the template ends an answer.

        A `chat_template` takes the place of the checkpoint's.
        """
        return read_eos_ids(self, chat_template)

    def sampling_defaults(self) -> dict[str, float | int]:
        """The fields of `Sampling` that it states. As in transformers, a temperature needs `do_sample`.

        Any other key that would choose other tokens is refused.
        """
        return read_sampling_defaults(self)

    def weight_files(self, choices: Sequence[str] = _WEIGHT_FILES) -> list[Path]:
        """Downloads them if they are not here yet."""
        for whole in choices:
            index = f"{whole}.index.json"
            is_sharded = (self.folder / index).exists()
            names = (
                sorted(set(self.read_json(index).get("weight_map", {}).values())) if is_sharded else [whole]
            )
            paths = [self.folder / name for name in names]
            if not Path(self.name).expanduser().is_dir() and not all(path.exists() for path in paths):
                paths = [_download(self.name, names) / name for name in names]
            missing = [path.name for path in paths if not path.exists()]
            if not missing:
                return paths
            if is_sharded:
                raise ConfigError(f"model {self.name!r} lacks {missing[0]}, which {index} lists")
        raise ConfigError(f"model {self.name!r} has neither {' nor '.join(choices)}")


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    were_shown = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            enable_progress_bars()


def _fetch_config(name: str) -> None:
    """Asks for the one file that every model has, to tell the user why a name does not work."""
    try:
        hf_hub_download(name, "config.json")
    except errors.GatedRepoError:
        raise ConfigError(
            f"model {name!r} is gated: ask for access on its hub page, then set HF_TOKEN"
        ) from None
    except (errors.HFValidationError, errors.HfHubHTTPError, OSError) as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        raise ConfigError(
            f"model {name!r} is neither a folder nor a model that the hub gives us (a private one needs "
            f"HF_TOKEN): {str(cause or error).strip().splitlines()[0]:.120}"
        ) from None


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's client passes on the errors of several transports
        raise ConfigError(f"downloading model {name!r} failed: {one_line(error)}") from None
