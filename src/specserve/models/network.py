"""A graph with the weights that it names: all that a backend needs to load a model."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

from specserve.core.arrays import Ints
from specserve.core.errors import ConfigError
from specserve.models.adapter import apply_adapter, check_adapter
from specserve.models.checkpoint import Checkpoint
from specserve.models.decoder import EMBEDDING, LM_HEAD
from specserve.models.families import family_class, read_spec
from specserve.models.graph import Embedding, Experts, Graph, Param
from specserve.models.loaders import open_weights
from specserve.models.quantized import merge_quantized
from specserve.models.sources import expert_sources, is_vision, text_name
from specserve.models.spec import ModelSpec
from specserve.models.weight import Weight

MTP_PREFIX = "mtp."
MEDUSA_PREFIXES = ("medusa_head.", "medusa_heads.")  # These name heads that share a file with their model.
# Older libraries stored these tables, which follow from config.json.
_DERIVED = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")

Weights = Mapping[str, Weight]


@dataclass(frozen=True)
class Network:
    checkpoint: Checkpoint
    spec: ModelSpec
    graph: Graph = field(compare=False)
    weights: Callable[[], Weights] = field(compare=False)  # The first call downloads and checks them.
    borrowed: Collection[str] = ()  # These weights of a draft head are its target's own.
    # If the vocabulary is trimmed, this has the target's id for each logit.
    token_ids: Ints | None = field(default=None, compare=False)
    companion: "Network | None" = None  # A drafter may have a second network, for passes of another kind.

    @property
    def name(self) -> str:
        return self.checkpoint.name


def open_network(checkpoint: Checkpoint, dtype: str = "auto") -> Network:
    """Reads only config.json. With `dtype` "auto", each weight keeps the format that it is stored in."""
    spec = read_spec(checkpoint)
    if checkpoint.has_adapter:
        check_adapter(checkpoint)
    graph = family_class(spec.family).graph(spec)

    @cache
    def weights() -> Weights:
        heads = (*MEDUSA_PREFIXES, MTP_PREFIX) if family_class(spec.family).has_mtp else MEDUSA_PREFIXES
        own = {name: each for name, each in stored_weights(checkpoint).items() if not name.startswith(heads)}
        return arrange_weights(checkpoint, spec, graph, own, dtype=dtype)

    return Network(checkpoint, spec, graph, weights)


def check_weights(subject: str, source: Checkpoint, params: Iterable[Param], stored: Weights) -> Weights:
    """The weights of `params`. Each must be stored in its shape, and each stored one must have a use."""
    shapes = {param.name: param.shape for param in params}
    for name, shape in shapes.items():
        if name not in stored:
            keys = [key for key, value in source.read_json("config.json").items() if value is True]
            asking = " or ".join(key for key in keys if key.endswith("_bias") and name.endswith("_proj.bias"))
            raise ConfigError(f"{subject} lacks the tensor {name}{asking and f', which {asking} asks for'}")
        if stored[name].shape != shape:
            raise ConfigError(f"{subject}: {name} is {stored[name].shape}, but config.json implies {shape}")
        if not stored[name].is_real:
            raise ConfigError(f"{subject}: {name} is {stored[name].format}, not a 16-bit or 32-bit float")
    if unused := sorted(name for name in stored if name not in shapes and not name.endswith(_DERIVED)):
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise ConfigError(
            f"{subject} holds the tensor {unused[0]}{more}, for which the layers that its config.json "
            "describes have no use"
        )
    return {name: stored[name] for name in shapes}


def stored_weights(checkpoint: Checkpoint) -> Weights:
    """Of a model that also sees images, only the text model's tensors are kept."""
    stored = open_weights(checkpoint.name, checkpoint.weight_files())
    sees = "text_config" in checkpoint.read_json("config.json")
    # transformers keeps the longer names when it saves the text model alone. A twin is left over as it is.
    names = {name: name if text_name(name) in stored else text_name(name) for name in stored}
    return {names[name]: weight for name, weight in stored.items() if not (sees and is_vision(name))}


def arrange_weights(
    checkpoint: Checkpoint,
    spec: ModelSpec,
    graph: Graph,
    stored: Weights,
    borrowed: Collection[str] = (),
    dtype: str = "auto",
) -> Weights:
    """The graph's weights, but for the `borrowed` ones, from all that are `stored`."""
    family, wanted = family_class(spec.family), [each for each in graph.params if each.name not in borrowed]
    sources = {param.name: family.source(spec, param) for param in wanted}
    for op in graph.find(Experts):
        sources |= expert_sources(op, stored)
    params = list(dict.fromkeys(param for source in sources.values() for param in source.params))
    found = merge_quantized(checkpoint, params, [op.table for op in graph.find(Embedding)], stored)
    # As in transformers, either of a tied pair stands in for the other, unless the two differ.
    pair = [found[name] for name in (EMBEDDING, LM_HEAD) if name in found and spec.tied_embeddings]
    if len(pair) == 1 or (pair and pair[0].has_same_data(pair[1])):
        found[EMBEDDING] = found[LM_HEAD] = pair[0]
    checked = check_weights(f"model {checkpoint.name!r}", checkpoint, params, found)
    if checkpoint.has_adapter and not borrowed:
        checked = apply_adapter(checkpoint, checked, dtype)
    if dtype != "auto":  # As in transformers, what is computed from them is not rounded again.
        checked = {name: weight.cast(dtype) for name, weight in checked.items()}
    return {param.name: sources[param.name].derive(param, checked) for param in wanted}
