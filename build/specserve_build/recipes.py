"""From the configuration to each engine's limits and commands. Needs no GPU and no weights."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from specserve.core.config import Config
from specserve.core.errors import ConfigError
from specserve.core.methods import HEADS, DrafterConfig
from specserve.models.checkpoint import Checkpoint
from specserve.models.families import read_spec
from specserve.models.gguf.find import refuse_gguf
from specserve.models.spec import ModelSpec
from specserve.trtllm.manifest import TARGET, engine_dir, external_draft_room
from specserve_build.tree import Node, make_tree, most_parents_in_a_level

EXAMPLES_VARIABLE = "SPECSERVE_TRTLLM_EXAMPLES"

_USUAL_CONTEXT = 8192  # Only max_model_len raises this, since each engine's cache must hold such a request.
_USUAL_BATCHED_TOKENS = 8192


@dataclass(frozen=True)
class Recipe:
    name: str  # `target`, or a drafter's method
    root: Path  # the engine_dir
    dtype: str
    quantization: str
    ranks: int
    max_model_len: int
    max_batch_size: int
    max_num_tokens: int
    max_draft_len: int = 0
    tree: tuple[Node, ...] = ()
    medusa_num_layers: int = 1

    @property
    def folder(self) -> Path:
        return self.root / self.name

    @property
    def work(self) -> Path:
        """Where it is built. Only a finished engine is moved to `folder`."""
        return self.root / f"{self.name}.unfinished"

    @property
    def depth(self) -> int:
        return max(map(len, self.tree), default=0)

    @property
    def converter(self) -> Path:
        examples = Path(os.environ.get(EXAMPLES_VARIABLE, "/app/examples"))
        return examples / (self.name if self.name in HEADS else "models/core/llama") / "convert_checkpoint.py"

    def convert_command(self) -> list[str]:
        flags: dict[str, object] = {"--model_dir": self.work / "model"}
        if self.name == "medusa":
            flags |= {
                "--medusa_model_dir": self.work / "heads",
                "--num_medusa_heads": self.depth,
                "--num_medusa_layers": self.medusa_num_layers,
                "--max_medusa_token_len": self.max_draft_len,
            }
        elif self.name == "eagle":
            flags |= {
                "--eagle_model_dir": self.work / "heads",
                "--num_eagle_layers": self.depth,  # the tree's levels, not transformer layers
                "--max_draft_len": self.max_draft_len,
                "--max_non_leaves_per_layer": most_parents_in_a_level(list(self.tree)),
            }
        flags |= {"--output_dir": self.work / "checkpoint", "--dtype": self.dtype, "--tp_size": self.ranks}
        # The unquantised model need not fit a GPU. The two kinds of converter spell this differently.
        switches = ["--load-model-on-cpu" if self.name in HEADS else "--load_model_on_cpu"]
        if self.quantization != "none":
            switches += ["--use_weight_only", "--weight_only_precision", self.quantization]
        return ["python3", str(self.converter), *_flatten(flags), *switches]

    def build_command(self) -> list[str]:
        flags: dict[str, object] = {
            "--checkpoint_dir": self.work / "checkpoint",
            "--output_dir": self.work / "engine",
            "--output_timing_cache": self.work / "timing.cache",
            "--gemm_plugin": self.dtype,
            "--max_batch_size": self.max_batch_size,
            "--max_input_len": self.max_model_len - 1,
            "--max_seq_len": self.max_model_len,
            "--max_num_tokens": self.max_num_tokens,
            "--use_paged_context_fmha": "enable",  # Reusing the KV cache, as rounds do, needs this.
        }
        if self.name == TARGET:
            flags |= {
                "--speculative_decoding_mode": "draft_tokens_external",
                "--max_draft_len": self.max_draft_len,
            }
        elif self.name in HEADS:
            flags["--speculative_decoding_mode"] = self.name
        return ["trtllm-build", *_flatten(flags)]


def make_recipes(config: Config) -> list[Recipe]:
    """The target comes first, and always: requests that the gate turns away need it.

    A model's config.json is fetched only if the file leaves its dtype or its context open.
    """
    if config.runtime != "tensorrt_llm":
        raise ConfigError(
            "runtime: only tensorrt_llm has engines to build; the native runtime needs no build"
        )
    for model in filter(None, [config.model, *(entry.model for entry in config.drafters.values())]):
        refuse_gguf(model, "TensorRT-LLM")
    dtype: str = config.dtype
    if dtype == "auto":
        dtype = "bfloat16" if _spec(config).dtype == "bfloat16" else "float16"
    target = Recipe(
        name=TARGET,
        root=engine_dir(config),
        dtype=dtype,
        quantization=config.quantization,
        ranks=config.tensor_parallel_size,
        max_model_len=config.max_model_len or min(_spec(config).max_positions, _USUAL_CONTEXT),
        max_batch_size=config.max_num_seqs,
        max_num_tokens=config.max_num_batched_tokens or _USUAL_BATCHED_TOKENS,
        max_draft_len=external_draft_room(config),
    )
    drafters = [entry for entry in config.drafters.values() if entry.method != "ngram"]
    return [
        target,
        *((_with_heads if entry.method in HEADS else _draft)(target, entry) for entry in drafters),
    ]


def _draft(target: Recipe, entry: DrafterConfig) -> Recipe:
    return replace(
        target,
        name=entry.method,
        quantization="none" if entry.quantization == "auto" else entry.quantization,
        ranks=entry.draft_tensor_parallel_size,
        max_model_len=min(entry.max_model_len or _spec(entry).max_positions, target.max_model_len),
        max_draft_len=0,
    )


def _with_heads(target: Recipe, entry: DrafterConfig) -> Recipe:
    tree = entry.choices or tuple(make_tree(entry.tree_depth, entry.max_tree_nodes))
    # The gate admits no more than disable_by_batch_size, and EAGLE's engine no more than 512.
    batch = min(target.max_batch_size, entry.disable_by_batch_size, 512)
    return replace(
        target,
        name=entry.method,
        max_batch_size=batch,
        # These engines read a prompt in one piece.
        max_num_tokens=max(target.max_model_len, batch * (len(tree) + 1)),
        max_draft_len=len(tree),
        tree=tree,
        medusa_num_layers=getattr(entry, "medusa_num_layers", 1),
    )


def _spec(settings: Config | DrafterConfig) -> ModelSpec:
    return read_spec(Checkpoint.open(str(settings.model), settings.revision))


def _flatten(flags: dict[str, object]) -> list[str]:
    return [str(part) for pair in flags.items() for part in pair]
