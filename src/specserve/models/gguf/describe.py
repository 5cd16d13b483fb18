"""The files of the checkpoint that describes a GGUF model."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from specserve.core.errors import ConfigError, one_line
from specserve.core.files import write_whole
from specserve.models.gguf.architecture import read_config
from specserve.models.gguf.header import Metadata, Tensor, read_header
from specserve.models.gguf.tensors import index_tensors
from specserve.models.gguf.vocabulary import Vocabulary
from specserve.models.loaders.gguf import INDEX, identity

_SAMPLING = "general.sampling."
_SAMPLING_KEYS = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# With these values, these keys change nothing. A penalty here always looks at the whole text.
_IDLE = {
    **dict.fromkeys(["mirostat", "xtc_probability"], 0),
    **dict.fromkeys(["mirostat_eta", "mirostat_tau", "xtc_threshold"], ...),
    "penalty_last_n": -1,
}


def describe(parts: Sequence[Path], folder: Path) -> None:
    """The folder links to the parts, since Triton's stubs open only ASCII paths."""
    links = {str(path): f"part-{number}.gguf" for number, path in enumerate(parts, 1)}
    identities = {link: identity(Path(path)) for path, link in links.items()}
    metadata, tensors = _read_parts(parts)
    with _blaming(parts[0]):
        config = read_config(metadata, tensors)
        entries = index_tensors(config, tensors)
        tokenizer, settings, eos_ids = Vocabulary(metadata).files()
        generation = _sampling_defaults(metadata) | {"eos_token_id": eos_ids}
    weights = {name: entry | {"file": links[entry["file"]]} for name, entry in entries.items()}
    files = {"config.json": config, "generation_config.json": generation, "tokenizer_config.json": settings}
    for name, values in (files | {INDEX: {"files": identities, "weights": weights}}).items():
        write_whole(folder / name, json.dumps(values).encode())
    write_whole(folder / "tokenizer.json", tokenizer.encode())
    for path, link in links.items():
        (folder / link).symlink_to(Path(path).resolve())


def _read_parts(parts: Sequence[Path]) -> tuple[Metadata, dict[str, Tensor]]:
    """Only the first part has the model's metadata."""
    headers, tensors = [], dict[str, Tensor]()
    for number, path in enumerate(parts, 1):
        with _blaming(path):
            metadata, own = read_header(path)
            stated = metadata.read("split.no", int, 0) + 1, metadata.read("split.count", int, 0) or 1
            if stated != (number, len(parts)):
                name = f"NAME-{stated[0]:05}-of-{stated[1]:05}.gguf"
                raise ValueError(f"it is a part of a split file, and should be named {name}")
            if twice := own.keys() & tensors.keys():
                raise ValueError(f"an earlier part also holds the tensor {min(twice)!r:.80}")
            headers.append(metadata)
            tensors |= own
    with _blaming(parts[0]):
        if (count := headers[0].read("split.tensors.count", int, len(tensors))) != len(tensors):
            raise ValueError(f"it counts {count} tensors, and its parts hold {len(tensors)}")
    return headers[0], tensors


def _sampling_defaults(metadata: Metadata) -> dict[str, Any]:
    """The converter drops do_sample, so a temperature stands for it."""
    values = {ours: metadata.read(_SAMPLING + key, float, None) for key, ours in _SAMPLING_KEYS.items()}
    values["repetition_penalty"] = penalty = metadata.read(f"{_SAMPLING}penalty_repeat", float, None)
    metadata.refuse_unread(_SAMPLING, _IDLE | ({"penalty_last_n": ...} if penalty in (None, 1) else {}))
    return values | {"do_sample": values["temperature"] is not None}


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise ConfigError(f"{path}: {one_line(error)}") from None
