"""The settings that are tried. They differ only in keys that a running server can change."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from specserve.core.config import INTERACTIVE, Config, parse_config
from specserve.core.methods import DYNAMIC, DrafterConfig, parse_drafter
from specserve.engine.default_drafter import plan_with_default_drafter

Setting = Mapping[str, DrafterConfig]  # the drafters that are on, by method
Values = dict[str, Any]

PRESENT, ALL, _LOOKUPS_ALONE = "as configured", "all drafters", "lookups alone"
_LOOKUPS = ("ngram", "suffix")


def last_to_stop(setting: Setting) -> Setting:
    """These drafters have the highest load gate. The others keep theirs while users are added."""
    limit = max((each.disable_by_batch_size for each in setting.values()), default=0)
    return {method: each for method, each in setting.items() if each.disable_by_batch_size == limit}


def changed(setting: Setting, **changes: Any) -> Setting:
    """A drafter keeps a key that does not apply to it, or that has this value already."""

    def change(entry: DrafterConfig) -> DrafterConfig:
        own = {k: v for k, v in changes.items() if k not in entry.refused_keys and v != getattr(entry, k)}
        return parse_drafter(entry.model_dump(exclude_unset=True) | own)

    return {method: change(entry) for method, entry in setting.items()}


@dataclass(frozen=True)
class Drafters:
    config: Config  # the user's
    own: Setting  # These are in the user's configuration, on or off.
    added: Setting  # These are the defaults for its model that it lacks.
    context: int | None = None  # Listed drafters would cut the context, which default ones never do.

    @staticmethod
    def of(config: Config) -> "Drafters":
        """TensorRT-LLM has only the engines that were built, so nothing is added there."""
        if config.runtime != "native":
            return Drafters(config, config.drafters, {})
        if "speculative_config" not in config.model_fields_set:
            usual = plan_with_default_drafter(config)[0]
            return Drafters(config, usual.drafters, {}, usual.max_model_len)
        defaults, context = {method: parse_drafter({"method": method}) for method in _LOOKUPS}, None
        if config.drafters.keys() <= defaults.keys():
            bare = config.model_dump(exclude_unset=True, exclude={"speculative_config", "workloads"})
            usual = plan_with_default_drafter(parse_config(bare))[0]
            defaults, context = usual.drafters, usual.max_model_len
        added = {method: each for method, each in defaults.items() if method not in config.drafters}
        return Drafters(config, config.drafters, added, context)

    @property
    def present(self) -> Setting:
        return {method: each for method, each in self.own.items() if each.enabled and self.config.speculation}

    def candidates(self, temperatures: Collection[float]) -> dict[str, Setting]:
        """Each differs from all before it, and from plain decoding. The earlier ones win a tie."""
        workload, every = self.config.workloads[INTERACTIVE], {**self.own, **self.added}
        allowed = every if workload.methods is None else workload.methods
        every = dict(changed({m: each for m, each in every.items() if m in allowed}, enabled=True))
        if self.config.runtime == "native":  # A fixed tree implies its length.
            loose = {method: each for method, each in every.items() if not each.choices}
            every |= changed(loose, num_speculative_tokens=DYNAMIC)
        lookups = {method: each for method, each in every.items() if method in _LOOKUPS}
        found: dict[str, Setting] = {ALL: every, _LOOKUPS_ALONE: lookups}
        for method in (each for each in every if each not in lookups):
            found[f"{method} with the lookups"] = lookups | {method: every[method]}
        if not workload.max_temperature:  # A class's limit replaces those of the drafters.
            found = _for_temperatures(found, temperatures)
        found = {PRESENT: self.present, **found}
        dumps = {
            name: {m: each.model_dump() for m, each in setting.items()} for name, setting in found.items()
        }
        firsts = [next(name for name in dumps if dumps[name] == own) for own in dumps.values() if own]
        return {name: found[name] for name in firsts}

    def effect(self, setting: Setting, temperature: float) -> str:
        """Settings with the same effect treat a request at this temperature alike."""
        is_replaced = self.config.workloads[INTERACTIVE].max_temperature
        entries = (setting if is_replaced else _open(setting, temperature)).items()
        return repr(
            {method: each.model_dump(exclude={"max_temperature"}) for method, each in sorted(entries)}
        )

    def on_trial(self, setting: Setting) -> Values:
        """Every drafter is loaded, so that going from one setting to the next needs no restart."""
        values = self._with({**self.own, **self.added}, setting)
        return {key: value for key, value in values.items() if key not in ("openai_port", "allowed_origins")}

    def to_keep(self, setting: Setting) -> Values:
        if setting == self.present:
            return self._values()
        classes = self.config.workloads
        named = {method for name in classes if name != INTERACTIVE for method in classes[name].methods or ()}
        if spared := {m: each for m, each in self.present.items() if m in named and m not in setting}:
            values = self._with(self.own, {**spared, **setting})  # Those classes were not measured.
            values["workloads"].setdefault(INTERACTIVE, {})["methods"] = list(setting)
            return values
        return self._with(self.own, setting) if setting else self._values() | {"speculation": False}

    def _values(self) -> Values:
        return {"version": 1, "model": self.config.model} | self.config.model_dump(
            mode="json", exclude_unset=True
        )

    def _with(self, loaded: Setting, setting: Setting) -> Values:
        entries = {**changed(loaded, enabled=False), **setting}.values()
        listed = [each.model_dump(mode="json", exclude_unset=True) for each in entries]
        values = {key: value for key, value in self._values().items() if key != "speculation"}
        return (
            values
            | {"speculative_config": listed}
            | ({"max_model_len": self.context} if self.context else {})
        )


def _for_temperatures(settings: dict[str, Setting], temperatures: Collection[float]) -> dict[str, Setting]:
    """Adds settings with other limits, and drops those that would draft for none of the requests."""
    found, hottest = dict(settings), max(temperatures)
    for name in (ALL, _LOOKUPS_ALONE):
        shut = {m: each for m, each in settings[name].items() if each.max_temperature <= hottest}
        opened = changed(shut, max_temperature=round(hottest + 0.01, 6))
        found[f"{name}, at any temperature"] = {**settings[name], **opened}
    if 0 in temperatures and (mildest := min(filter(None, temperatures), default=None)):
        wide = {m: each for m, each in settings[ALL].items() if each.max_temperature > mildest}
        found[f"{ALL}, for greedy requests"] = {**settings[ALL], **changed(wide, max_temperature=mildest)}
    return {name: each for name, each in found.items() if any(_open(each, at) for at in temperatures)}


def _open(setting: Setting, temperature: float) -> Setting:
    return {method: each for method, each in setting.items() if each.drafts_at(temperature)}


def to_yaml(values: Values) -> str:
    """Raises ConfigError unless the values are a configuration."""
    parse_config(values)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
