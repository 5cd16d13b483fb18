"""Where a graph's tensors come from, when a checkpoint fuses, splits or spells them otherwise."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from specserve.core.arrays import Array, Ints
from specserve.core.errors import ConfigError
from specserve.models.graph import Experts, Param
from specserve.models.weight import FLOAT8, Weight

_TEXT_MODEL = re.compile(
    r"^(language_model\.(?=model\.|lm_head)|model\.(?=mtp\.))|(?<=^model\.)language_model\."
)
_VISION = re.compile(r"(model\.)?(vision_tower|visual|multi_modal_projector)\.")


class Source(NamedTuple):
    params: tuple[Param, ...]  # The rows of these stored tensors follow each other.
    rows: Ints | None = None  # Only these of them are wanted.
    convert: Callable[[Array], Array] | None = None  # It is given the values as float32.

    def derive(self, param: Param, stored: Mapping[str, Weight]) -> Weight:
        weight = _join([stored[each.name] for each in self.params])
        if convert := self.convert:

            def read() -> Array:
                return convert(weight.dequantize().astype(np.float32)).reshape(param.shape)

            return Weight(f"{weight.origin} converted", "float32", param.shape, read, is_computed=True)
        return weight if self.rows is None else weight.take(self.rows)


def part_of(param: Param, name: str, length: int, rows: Ints) -> Source:
    """`param` is some rows of a stored tensor, which has `name` in place of the name of its layer."""
    *module, _, kind = param.name.split(".")
    return Source((Param(".".join([*module, name, kind]), (length, *param.shape[1:])),), rows)


def plus_one(param: Param) -> Source:
    """Some families store a norm's weights less 1."""
    return Source((param,), convert=lambda values: values + 1)


def expert_sources(op: Experts, stored: Collection[str]) -> dict[str, Source]:
    """Experts are stacked in GGUF, stacked and fused by transformers 5, and otherwise stored one by one."""
    sources, count = {}, op.spec.num_experts
    for linear in (op.gate, op.up, op.down):
        (base, _, part), shape = linear.name.rpartition("."), (linear.outputs // count, linear.inputs)
        stacked = next((name for name in (linear.weight.name, linear.name) if name in stored), None)
        if stacked:
            source = Source((Param(stacked, (count, *shape)),))
        elif linear is not op.down and (fused := f"{base}.gate_up_proj") in stored:
            rows = np.arange(2 * linear.outputs).reshape(count, 2, -1)[:, int(linear is op.up)].ravel()
            source = Source((Param(fused, (count, 2 * shape[0], shape[1])),), rows)
        else:
            source = Source(tuple(Param(f"{base}.{number}.{part}.weight", shape) for number in range(count)))
        sources[linear.weight.name] = source
    return sources


def text_name(name: str) -> str:
    """A tensor's name in the text model alone, from its name in a model that also sees images."""
    return _TEXT_MODEL.sub("", name)


def stored_names(name: str) -> tuple[str, ...]:
    """The names that `text_name` may have turned into this one."""
    return name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1)


def is_vision(name: str) -> bool:
    return bool(_VISION.match(name))


def _join(parts: list[Weight]) -> Weight:
    first = parts[0]
    if len(first.shape) == 3:
        shape = prod(first.shape[:2]), first.shape[2]
        return replace(first, shape=shape, read=lambda: first.read().reshape(shape[0], -1))
    if len(parts) == 1:
        return first
    is_plain = not first.decode or first.format == FLOAT8
    for part in parts:  # One decoder must serve all, which those that reorder their inputs cannot.
        is_alike = part.coding and first.coding and part.coding.layout == first.coding.layout
        if part.format != first.format or not (
            is_plain or (is_alike and part.coding and part.coding.order is None)
        ):
            raise ConfigError(
                f"{part.origin}: experts must all be quantised alike, in order, in groups of 32"
            )
    shape = sum(part.shape[0] for part in parts), first.shape[1]
    return replace(first, shape=shape, read=lambda: np.concatenate([part.read() for part in parts]))
