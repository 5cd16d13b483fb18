"""The settings that GPTQ and AWQ share, which GPTQModel's `dynamic` overrides for some layers."""

import re
from typing import NamedTuple

from specserve.models.quantized.base import Layer, Settings, choice, group_size, refuse
from specserve.models.quantized.integers import held_bits


class Scheme(NamedTuple):
    bits: int
    group: int  # With 0, a whole row is one group.
    symmetric: bool
    desc_act: bool


class Overrides:
    """The stored tensors show which layers are quantised, so no list of the others is needed."""

    def __init__(self, config: Settings, widths: tuple[int, ...]) -> None:
        rules = {key: value for key, value in config.get("dynamic", {}).items() if not key.startswith("-:")}
        # The first pattern that matches the start of a layer's name holds.
        self._schemes = [
            (re.compile(pattern.removeprefix("+:")), _read_scheme({**config, **changes}, widths))
            for pattern, changes in [*rules.items(), ("", dict[str, object]())]
        ]
        self.bits = max(held_bits(each.bits, each.group, each.symmetric) for _, each in self._schemes)

    def scheme(self, layer: Layer) -> Scheme:
        if layer.kind != "Linear":
            raise layer.error("qweight", "is a packed embedding, which is not supported")
        return next(scheme for pattern, scheme in self._schemes if pattern.match(layer.name))


def _read_scheme(config: Settings, widths: tuple[int, ...]) -> Scheme:
    refuse(config, "activation", "adapter", "is_marlin_format", "rotation")
    choice(config, "pack_dtype", "int32")
    bits = choice({"bits": config["bits"]}, "bits", *widths)
    return Scheme(bits, group_size(config), bool(config.get("sym", True)), bool(config.get("desc_act")))
