"""Says what each runtime needs of the launcher, after every check that need not wait for Triton."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from specserve.core.config import GIB, Config
from specserve.core.errors import ConfigError
from specserve.core.heap import MALLOC_ENVIRONMENT
from specserve.core.runtime import MethodSupport
from specserve.engine.default_drafter import plan_with_default_drafter
from specserve.models.checkpoint import Checkpoint
from specserve.models.graph import TargetState
from specserve.models.tokenizer import Tokenizer
from specserve.triton.wire import PLANNED_VARIABLE
from specserve.trtllm.manifest import REPOSITORY, TARGET, check_current, engine_dir, read_manifest
from specserve.trtllm.support import DRAFTING


@dataclass(frozen=True)
class Deployment:
    config: Config  # It may have gained the default draft model.
    repository: Path
    target: Checkpoint
    drafters: dict[str, Checkpoint]  # Triton's models read these checkpoints, by method.
    settings: dict[str, Any]  # These are decided here, so that the models do not decide again.
    device: str  # This and `context` are shown to the user.
    context: str
    has_chat_template: bool
    max_model_len: int
    max_prompt_words: int
    drafting: dict[str, MethodSupport] | None = None  # The runtime's `Capabilities` will say the same.
    wrapper: list[str] = field(default_factory=list)  # Triton runs under this command.
    flags: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)


def prepare(config: Config) -> Deployment:
    return _native(config) if config.runtime == "native" else _tensorrt_llm(config)


def _native(config: Config) -> Deployment:
    config, plan = plan_with_default_drafter(config)
    networks = {name: each.network for name, each in plan.models.items()}
    for network in networks.values():
        if not network.graph.find(TargetState):  # A draft head's files were fetched to plan for it.
            network.checkpoint.weight_files()  # The download happens here, so that its progress shows.
    package, context = Path(__file__).resolve().parents[1], plan.target.options.max_positions
    drafters = {name: networks[name].checkpoint for name, entry in config.drafters.items() if entry.model}
    in_wheel = package / "model_repo"
    return Deployment(
        config=config,
        repository=in_wheel if in_wheel.is_dir() else package.parents[1] / "model_repo",
        target=plan.target.network.checkpoint,
        drafters=drafters,
        settings={"max_model_len": context, "kv_cache_memory_bytes": plan.cache_bytes},
        device=config.device,
        context=f"{context} tokens; the KV cache takes up to {plan.cache_bytes / GIB:.2f} GiB",
        has_chat_template=plan.tokenizer.has_chat_template,
        max_model_len=context,
        max_prompt_words=context * plan.tokenizer.most_words_in_a_token,
        environment={PLANNED_VARIABLE: "1", **MALLOC_ENVIRONMENT},
    )


def _tensorrt_llm(config: Config) -> Deployment:
    manifest = read_manifest(config)
    check_current(manifest, config)
    checkpoint = Checkpoint.open(config.model, config.revision)
    tokenizer, context = Tokenizer(checkpoint, config.chat_template), manifest.engines[TARGET].max_model_len
    deployment = Deployment(
        config=config,
        repository=engine_dir(config) / REPOSITORY,
        target=checkpoint,
        drafters={},
        settings={"engine_dir": str(engine_dir(config))},
        device=f"TensorRT-LLM {manifest.tensorrt_llm}",
        context=f"{context} tokens",
        has_chat_template=tokenizer.has_chat_template,
        max_model_len=context,
        max_prompt_words=context * tokenizer.most_words_in_a_token,
        drafting=DRAFTING,
        flags=["--model-load-thread-count=1"],  # An engine sizes its cache by the memory that is free.
        # Each rank would set aside a gigabyte for sending its cache to other servers, which we never do.
        environment={"TRTLLM_KVCACHE_TRANSFER_BUFFER_SIZE": "1MB"},
    )
    if sum(len(engine.gpus) for engine in manifest.engines.values()) == 1:
        return deployment
    # In orchestrator mode, one Triton has MPI spawn a worker for each rank of each engine.
    if not shutil.which("mpirun"):
        raise ConfigError(
            "several engines or ranks need mpirun, which is not installed; use `docker compose up gpu`"
        )
    orchestrator = {"TRTLLM_ORCHESTRATOR": "1", "TRTLLM_ORCHESTRATOR_SPAWN_PROCESSES": "1"}
    no_pools = [f"--cuda-memory-pool-byte-size={gpu}:0" for gpu in range(manifest.num_gpus)]
    return replace(
        deployment,
        wrapper=["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "1"],
        flags=[*deployment.flags, "--enable-peer-access=false", *no_pools],
        environment=deployment.environment | orchestrator,
    )
