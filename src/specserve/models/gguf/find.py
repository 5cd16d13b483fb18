"""From the name that the user wrote to a GGUF model's files, on this machine or on the hub."""

import re
from collections.abc import Iterable
from pathlib import Path

from specserve.core.errors import ConfigError
from specserve.models import hub

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_ON_HUB = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?):(.+)")  # REPO:Q4_K_M or REPO:FILE.gguf


def is_gguf(name: str) -> bool:
    """This asks nothing of the hub."""
    try:
        path = Path(name).expanduser()
        if path.is_dir():  # Some repositories have a stub of config.json beside their GGUF files.
            has_others = any(path.glob("*.safetensors")) or any(path.glob("pytorch_model*.bin"))
            return not has_others and bool(_models_in(path))
        if path.suffix == ".gguf" or not path.is_file():
            return path.suffix == ".gguf" or bool(_ON_HUB.fullmatch(name))
        with path.open("rb") as file:  # Ollama's files have no suffix.
            return file.read(4) == b"GGUF"
    except (OSError, RuntimeError) as error:  # The second is for a `~user` who does not exist.
        raise ConfigError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from None


def refuse_gguf(name: str, user: str) -> None:
    if is_gguf(name):
        raise ConfigError(f"model {name!r} is GGUF, which {user} cannot use; name the 16-bit original")


def find_parts(name: str, revision: str | None = None) -> list[Path]:
    """Returns a GGUF model's files in their order. It downloads them if need be."""
    path, where = Path(name).expanduser(), ""
    found = None if path.exists() else _ON_HUB.fullmatch(name)
    if not found:
        hub.refuse_revision(name, revision)
    if path.is_dir():
        path /= _only(_models_in(path), f"the folder {name!r} holds several GGUF models", f"{Path(name)}/")
    elif found:
        repo, choice = found.groups()
        file = choice if choice.endswith(".gguf") else _find_on_hub(repo, revision, choice)
        snapshot = hub.Snapshot.open(repo, revision, file)
        snapshot.fetch(_parts(file))
        path, where = snapshot.folder / file, snapshot.outage_note
    if path.is_symlink() and not _PART.search(path.name) and _PART.search(path.readlink().name):
        path = path.parent / path.readlink()
    parts = [path.with_name(part) for part in _parts(path.name)]
    if missing := [part for part in parts if not part.is_file()]:
        cause = f"lacks its part {missing[0].name}{where}" if path.is_file() else "is not a file"
        raise ConfigError(f"model {name!r} {cause}")
    return parts


def _models_in(folder: Path) -> list[str]:
    """As on the hub, a split file may have a folder of its own."""
    return _models(str(path.relative_to(folder)) for path in (*folder.glob("*"), *folder.glob("*/*-of-*")))


def _parts(file: str) -> list[str]:
    count = int(found[1]) if (found := _PART.search(file)) else 0
    return [_PART.sub(f"-{number:05}-of-{count:05}", file) for number in range(1, count + 1)] or [file]


def _models(files: Iterable[str]) -> list[str]:
    """One file of each language model. Where a model is there both whole and split, it is the whole one."""
    chosen = {_PART.sub("", file): file for file in sorted(files, key=lambda file: (len(file), file))[::-1]}
    others = re.compile(r"mmproj|(^|/)(\.|imatrix)")
    return sorted(n for n in chosen.values() if n.lower().endswith(".gguf") and not others.search(n))


def _only(files: list[str], problem: str, prefix: str) -> str:
    if len(files) > 1:
        raise ConfigError(f"{problem}; write one of {', '.join(prefix + file for file in files):.1000}")
    return files[0]


def _find_on_hub(repo: str, revision: str | None, kind: str) -> str:
    """A file in the cache spares the listing. Without a listing, the customary names are tried."""
    ending = re.compile(rf"(^|[-._/]){re.escape(kind)}({_PART.pattern})?\.gguf$", re.IGNORECASE)
    files = list(filter(ending.search, _models(hub.cached_files(repo, revision))))
    model = hub.subject(repo, revision)
    if not files:
        listed, outage = hub.list_files(repo, revision)
        models = _models(listed)
        if outage:
            stem = re.sub(r"[-_.]gguf$", "", repo.rpartition("/")[2], flags=re.IGNORECASE)
            usual = [
                f"{stem}-{kind.upper()}.gguf",
                f"{stem}.{kind.upper()}.gguf",
                f"{stem}-{kind}.gguf".lower(),
            ]
            if file := next((file for file in usual if hub.has_file(repo, revision, file)), None):
                return file
            raise ConfigError(
                f"{model} has no {kind} file in the cache or under a usual name, and the hub does not "
                f"list its files (a private one needs HF_TOKEN): {outage}; write {repo}:FILE.gguf"
            )
        if not (files := list(filter(ending.search, models))):
            raise ConfigError(f"{model} has no {kind} file; it has {', '.join(models) or 'no GGUF':.1000}")
    return _only(files, f"{model} has several {kind} files", f"{repo}:")
