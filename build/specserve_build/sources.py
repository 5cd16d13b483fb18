"""The checkpoints that engines are made from: checking them, and mending what the converters get wrong."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from specserve.core.config import Config
from specserve.core.errors import ConfigError
from specserve.core.methods import HEADS
from specserve.models.checkpoint import Checkpoint
from specserve.models.decoder import EMBEDDING, LM_HEAD
from specserve.models.drafts.draft_model import open_draft_model
from specserve.models.loaders import open_weights
from specserve.models.network import Network, open_network
from specserve.models.quantized import refuse_quantized
from specserve.models.rope import rope_settings
from specserve.models.tokenizer import Tokenizer, usable_vocabulary
from specserve_build.heads import StagedHead
from specserve_build.recipes import Recipe


@dataclass(frozen=True)
class Source:
    """For an engine with heads, the checkpoint is the target's."""

    network: Network
    heads: StagedHead | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        return self.network.checkpoint

    @cached_property
    def weights(self) -> list[Path]:
        """Downloads them if need be."""
        return self.checkpoint.weight_files()

    def check(self) -> None:
        """Refuses a tensor that is missing or has no use. The converters would pass over the latter."""
        self.network.weights()

    @property
    def overrules_tie(self) -> bool:
        """Whether config.json ties the embedding to an output layer that is stored and differs."""
        weights = self.network.weights
        return self.network.spec.tied_embeddings and weights()[EMBEDDING] != weights()[LM_HEAD]

    def files(self) -> list[Path]:
        own = [self.checkpoint.folder / "config.json", *self.weights]
        return [*own, *self.heads.files] if self.heads else own

    def stage(self, work: Path) -> None:
        """Puts the converter's inputs in `work`. It sees only our files, or might pick another format."""
        folder, weights = work / "model", self.weights
        folder.mkdir()
        for path in (*weights, *self.checkpoint.folder.glob("*.index.json")):
            if path in weights or path.name.startswith("model.safe") == (weights[0].suffix == ".safetensors"):
                (folder / path.name).symlink_to(path.resolve())
        # As transformers 4 spells it, which is what NVIDIA's container has.
        config = self.checkpoint.read_json("config.json")
        rope = rope_settings(config)
        config.pop("rope_parameters", None)
        config |= {"rope_theta": rope.pop("rope_theta"), "torch_dtype": self.network.spec.dtype}
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        if self.heads:
            self.heads.write(work / "heads")
        if self.network.spec.tied_embeddings:
            stored = open_weights(self.checkpoint.name, weights)
            # The converters for heads look for both by name, and the others for the embedding.
            needed = (EMBEDDING, LM_HEAD) if self.heads else (EMBEDDING,)
            lacking = next((name for name in needed if name not in stored), None)
            if lacking:
                self._untie(folder, weights, lacking)
            if self.heads or lacking or self.overrules_tie:
                config["tie_word_embeddings"] = False
        _write_json(folder / "config.json", config)

    def mend(self, converted: Path) -> None:
        """Both converters for heads keep the kind of rope scaling and drop its factors."""
        rope = rope_settings(self.checkpoint.read_json("config.json"))
        if self.heads and rope["rope_type"] != "default":
            del rope["rope_theta"]
            config = json.loads((converted / "config.json").read_bytes())
            for section in (config, config.get("eagle_net_config", {})):
                section["rotary_scaling"] = {"type": rope["rope_type"], **rope}
            _write_json(converted / "config.json", config)
            for path in converted.glob("rank*.safetensors"):
                _drop_rope_tables(path)

    def _untie(self, folder: Path, weights: list[Path], lacking: str) -> None:
        """Gives the one of a tied pair that is not stored a shard of its own."""
        if weights[0].suffix != ".safetensors":
            raise ConfigError(
                f"model {self.checkpoint.name!r} does not store its tied {lacking}, so this engine needs it "
                "as safetensors"
            )
        copy = np.ascontiguousarray(self.network.weights()[LM_HEAD].read())
        save_file({lacking: copy}, folder / "model-tied.safetensors", metadata={"format": "pt"})
        if (folder / "model.safetensors").exists():  # Otherwise transformers would read only that.
            (folder / "model.safetensors").rename(folder / "model-body.safetensors")
        shards = {
            name: path.name for path in folder.glob("*.safetensors") for name in open_weights("", [path])
        }
        (folder / "model.safetensors.index.json").unlink(missing_ok=True)
        _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": shards})


def open_sources(config: Config, recipes: list[Recipe]) -> tuple[dict[str, Source], int]:
    """Each engine's checkpoint, without heads or weights yet, and the size of the shared vocabulary."""
    checkpoint = Checkpoint.open(config.model, config.revision)
    target = Source(open_network(checkpoint))
    checkpoint.sampling_defaults()  # This may refuse the checkpoint.
    tokenizer = Tokenizer(checkpoint, config.chat_template)
    vocab_size = usable_vocabulary(tokenizer, target.network.spec)
    sources = {}
    for recipe in recipes:
        source = target
        if recipe.name == "draft_model":
            source = Source(open_draft_model(config.drafters[recipe.name], tokenizer, vocab_size))
        _check_limits(recipe, source)
        sources[recipe.name] = source
    return sources, vocab_size


def _check_limits(recipe: Recipe, source: Source) -> None:
    spec, name, ranks = source.network.spec, source.checkpoint.name, recipe.ranks
    attention, mlp = spec.layers[0].attention, spec.layers[0].mlp
    refuse_quantized(source.checkpoint, "engines are built only from floats; use `runtime: native`")
    if spec.family != "llama":
        raise ConfigError(
            f"model {name!r} is a {spec.family}, and engines are built only for Llama; use `runtime: native`"
        )
    rope = rope_settings(source.checkpoint.read_json("config.json"))["rope_type"]
    if source.checkpoint.has_adapter or rope in ("yarn", "longrope"):
        feature = "an adapter" if source.checkpoint.has_adapter else f"rope scaling {rope}"
        raise ConfigError(
            f"model {name!r} has {feature}, for which no engine is built; use `runtime: native`"
        )
    if mlp.bias or (attention.qkv_bias and recipe.name in HEADS):
        key = "mlp_bias" if mlp.bias else "attention_bias"
        raise ConfigError(
            f"model {name!r} has {key}, which the {recipe.name} converter drops; use `runtime: native`"
        )
    spec.context(name, recipe.max_model_len)
    heads, kv_heads = attention.num_heads, attention.num_kv_heads
    splits = [heads, mlp.intermediate_size, *([spec.vocab_size] if recipe.name in HEADS else [])]
    if any(size % ranks for size in splits) or (kv_heads % ranks and ranks % kv_heads):
        key = "draft_tensor_parallel_size" if recipe.name == "draft_model" else "tensor_parallel_size"
        raise ConfigError(
            f"{key}: {name!r} cannot be split {ranks} ways, with {heads} heads, "
            f"{kv_heads} KV heads, {mlp.intermediate_size} MLP features and "
            f"{spec.vocab_size} tokens"
        )


def _drop_rope_tables(path: Path) -> None:
    """EAGLE's converter saves tables made without the factors, which would replace those made with them."""
    stored = open_weights(path.name, [path])
    tables = ("rotary_inv_freq", "embed_positions")
    kept = [name for name in stored if not name.rpartition(".")[2].startswith(tables)]
    if len(kept) < len(stored):
        save_file({name: stored[name].read() for name in kept}, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)


def _write_json(path: Path, values: object) -> None:
    path.write_text(json.dumps(values, indent=1), encoding="utf-8")
