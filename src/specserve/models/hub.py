"""One revision of a model on the hub, fetched by file name: a mirror may serve files and no listing."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from specserve.core.errors import ConfigError

_CONFIG = "config.json"  # Every model has this file, unless it is GGUF.
_THREADS = 8

log = logging.getLogger(__name__)


class NoConfig(ConfigError):
    """The hub answers that there is no config.json under this name, which may still hold other files."""


@dataclass(frozen=True)
class Snapshot:
    name: str
    folder: Path  # in the hub's cache, and named after the commit
    # This says why the hub cannot be asked. The cache is then taken as it is. A start that failed to fetch a
    # small file cannot pass for a whole one there, since the weights are fetched last.
    outage: str = ""

    @classmethod
    def open(cls, name: str, revision: str | None, file: str = _CONFIG) -> "Snapshot":
        """Opens the revision's newest commit, or without the hub the cached one. It must have the `file`."""
        depth = file.count("/")
        try:
            if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
                folder = Path(cached).parents[depth]
                commit, outage = _newest_commit(name, revision, file)
                if outage or commit == folder.name:
                    return cls(name, folder, outage)
            return cls(name, Path(hf_hub_download(name, file, revision=revision)).parents[depth])
        except errors.GatedRepoError:
            raise ConfigError(
                f"model {name!r} is gated: ask for access on its hub page, then set HF_TOKEN"
            ) from None
        except errors.RevisionNotFoundError:
            raise ConfigError(f"model {name!r} has no revision {revision!r} on the hub") from None
        except Exception as error:  # The hub's client passes on the errors of several transports.
            model = subject(name, revision)
            if file != _CONFIG:
                raise ConfigError(f"downloading {file} of {model} failed: {_reason(error)}") from None
            is_absent = isinstance(error, errors.EntryNotFoundError) and _status(error) in (403, 404)
            hint = f" {gguf_hint(name)}" if is_absent or "gguf" in name.lower() else ""
            raise (NoConfig if is_absent else ConfigError)(
                f"{model} is neither a folder nor a model that the hub gives us (a private one needs "
                f"HF_TOKEN): {_reason(error)}{hint}"
            ) from None

    @property
    def outage_note(self) -> str:
        """This ends the message about a missing file."""
        return f" (in the cache; the hub cannot be asked: {self.outage})" if self.outage else ""

    def fetch(self, files: Sequence[str]) -> None:
        """Downloads the files that the model has. Any failure to learn whether it has one is an error."""
        if self.outage:
            return
        pool = ThreadPoolExecutor(_THREADS)
        try:
            statuses = list(pool.map(self._fetch, files))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if forbidden := [file for file, status in zip(files, statuses, strict=True) if status == 403]:
            log.warning("The hub answers 403 for %s of %r: taken as absent.", ", ".join(forbidden), self.name)

    def _fetch(self, file: str) -> int | None:
        """Returns the HTTP status if the hub denies having the file."""
        try:
            # The cache also remembers what a revision lacks.
            if try_to_load_from_cache(self.name, file, revision=self.folder.name) is None:
                hf_hub_download(self.name, file, revision=self.folder.name)
        except Exception as error:
            # A mirror that is backed by an object store may say 403 for a file that is not there.
            if isinstance(error, errors.EntryNotFoundError) and _status(error) in (403, 404):
                return _status(error)
            raise ConfigError(f"downloading {file} of model {self.name!r} failed: {_reason(error)}") from None
        return None


def subject(name: str, revision: str | None) -> str:
    """A message starts with this."""
    return f"model {name!r} at revision {revision!r}" if revision else f"model {name!r}"


def refuse_revision(name: str, revision: str | None) -> None:
    if revision:
        raise ConfigError(f"revision: applies to a model on the hub, and {name!r} is on this machine")


def gguf_hint(name: str) -> str:
    return f"If it holds GGUF files, choose one: write {name}:Q4_K_M, or {name}:FILE.gguf"


def cached_files(name: str, revision: str | None) -> list[str]:
    """The files that the cache has of the revision's newest commit that it knows."""
    root = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")
    revision = revision or constants.DEFAULT_REVISION
    ref = root / "refs" / revision  # A commit has none.
    folder = root / "snapshots" / (ref.read_text(encoding="utf-8").strip() if ref.is_file() else revision)
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def list_files(name: str, revision: str | None) -> tuple[list[str], str]:
    """Returns the model's files, or why they are unknown."""
    try:
        info = HfApi().model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        return [], _reason(error)
    return [each.rfilename for each in info.siblings or ()], ""


def has_file(name: str, revision: str | None, file: str) -> bool:
    """Without the hub, the answer is no."""
    return bool(_newest_commit(name, revision, file)[0])


@contextmanager
def no_progress_bars() -> Iterator[None]:
    were_shown = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if were_shown:
            enable_progress_bars()


def _newest_commit(name: str, revision: str | None, file: str) -> tuple[str | None, str]:
    """Returns the commit, or why it is unknown. A download would silently fall back on the cache."""
    try:
        url = hf_hub_url(name, file, revision=revision)
        found = get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        return None, _reason(error)
    return found.commit_hash, "" if found.commit_hash else "the answer is not a hub's"


def _cause(error: Exception) -> BaseException:
    """The client wraps a failed connection, and a 404 without the hub's own headers, in the same error."""
    return (error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None) or error


def _status(error: Exception) -> int | None:
    return getattr(getattr(_cause(error), "response", None), "status_code", None)


def _reason(error: Exception) -> str:
    cause = _cause(error)
    first_line = str(cause).strip().partition("\n")[0]
    return f"{first_line or type(cause).__name__:.160}"
