"""Follows edits to the configuration file while a server runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from specserve.core.config import Config, Location, override, parse_config
from specserve.core.errors import ConfigError
from specserve.core.files import read_settings
from specserve.core.methods import DrafterConfig, name_methods, parse_drafter

LIVE_KEYS = {"speculation", "workloads", "health", "allow_request_override", "default_temperature"}
LIVE_DRAFTER_KEYS = {"enabled", "num_speculative_tokens", "disable_by_batch_size", "max_temperature"}
RELOADED, IGNORED = "Configuration reloaded.", "The configuration change is ignored: "


class Source(BaseModel):
    """Records where a server's settings came from."""

    path: Path
    values: dict[str, Any]  # The file held these at the start.
    flags: dict[str, Any] = {}  # The flags override the file.
    applied: dict[str, Any] | None = None  # The file held these at its last good edit.
    methods: dict[str, str] = {}  # Each drafter's model was found to be for this method.

    def parse(self, values: dict[str, Any], origins: dict[Location, str] | None = None) -> Config:
        named = name_methods(
            override(values, self.flags), lambda model, _: self.methods.get(model, "draft_model")
        )
        return parse_config(named, origins)

    def in_force(self, running: Config) -> Config:
        """Returns `running` with the last good edit, for a process that starts now."""
        return running if self.applied is None else _edited(self, running, self.applied, {})


class Reloader:
    """Reads the file by its path each time, so it may be replaced, or reached through changing links."""

    def __init__(self, source: Source, running: Config, apply: Callable[[Config], None]) -> None:
        """`apply` raises ConfigError to refuse a change. After any other error it is offered again."""
        self.error = ""  # It says why the file as it stands is not in force.
        self.source = source
        self._running = running  # It has the source's settings, with what the launcher decided.
        self._apply = apply
        # Each of these holds the settings, or the reason why they cannot be read.
        self._seen: dict[str, Any] | str = source.values if source.applied is None else source.applied
        self._handled: dict[str, Any] | str = self._seen

    def check(self) -> bool:
        """Returns whether a change was handled. It must be seen twice, or the file could be half written."""
        before = self._seen
        origins: dict[Location, str] = {}
        try:
            self._seen, origins = read_settings(self.source.path)
        except ConfigError as error:
            self._seen = str(error)
        if self._seen != before or self._seen == self._handled:
            return False
        try:
            if isinstance(self._seen, str):
                raise ConfigError(self._seen)
            self._apply(_edited(self.source, self._running, self._seen, origins))
            self.source, self.error = self.source.model_copy(update={"applied": self._seen}), ""
        except ConfigError as error:
            self.error = str(error)
        self._handled = self._seen
        return True


def _edited(source: Source, running: Config, values: dict[str, Any], origins: dict[Location, str]) -> Config:
    started = source.parse(source.values)
    for key in source.flags:
        if values.get(key) != source.values.get(key):
            raise ConfigError(f"{key}: is set by a flag, which overrides the file")
    edited = source.parse(values, origins)
    _check_unchanged(started, edited, {*LIVE_KEYS, "speculative_config"}, "")
    entries = []
    for method, entry in edited.drafters.items():
        if method not in started.drafters and values.get("speculative_config") is None:
            continue  # It is only a default, which nobody has asked for.
        if not (before := started.drafters.get(method, running.drafters.get(method))):
            raise ConfigError(f"speculative_config: {method} is not loaded, and loading it needs a restart")
        _check_unchanged(before, entry, LIVE_DRAFTER_KEYS, f"{method} ")
        live = {key: getattr(entry, key) for key in LIVE_DRAFTER_KEYS & entry.model_fields_set}
        kept = running.drafters[method].model_dump(exclude_unset=True, exclude=LIVE_DRAFTER_KEYS)
        entries.append(parse_drafter(kept | live))
    unlisted = [entry for method, entry in running.drafters.items() if method not in edited.drafters]
    is_default = "speculative_config" not in started.model_fields_set | edited.model_fields_set
    entries += [entry.model_copy(update={"enabled": is_default}) for entry in unlisted]
    changes = {key: getattr(edited, key) for key in LIVE_KEYS}
    return running.model_copy(update=changes | {"speculative_config": tuple(entries)})


def _check_unchanged(
    before: Config | DrafterConfig, after: Config | DrafterConfig, live: set[str], prefix: str
) -> None:
    for key, value in after:
        if key not in live and value != getattr(before, key):
            raise ConfigError(f"{prefix}{key}: changing it needs a restart")
