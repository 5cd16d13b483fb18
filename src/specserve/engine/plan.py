"""Every check and size that needs no weights, so that a start which must fail does so before downloading."""

import logging
from dataclasses import dataclass

from specserve.backends.base import BLOCK_SIZE, LoadOptions, blocks_for
from specserve.core.config import Config, DrafterConfig
from specserve.core.errors import ConfigError
from specserve.engine import host
from specserve.models.checkpoint import Checkpoint
from specserve.models.spec import ModelSpec, read_spec
from specserve.models.tokenizer import Tokenizer, read_draft_spec, usable_vocabulary

GIB = 2**30
_CPU_CACHE_BYTES = 4 * GIB  # the default budget, where that much is free
_CUDA_CACHE_SHARE = 0.8  # of what the weights leave
_OVERHEAD_BYTES = 3 * GIB // 4  # Triton and Python, or CUDA's context, and a pass's buffers
_SHORTEST_CONTEXT = 512  # a default context is cut to fit the cache, but not below this

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelPlan:
    checkpoint: Checkpoint
    spec: ModelSpec
    options: LoadOptions


@dataclass(frozen=True)
class Plan:
    target: ModelPlan
    draft: ModelPlan | None
    cache_bytes: int
    has_chat_template: bool

    @property
    def models(self) -> list[ModelPlan]:
        return [self.target, self.draft] if self.draft else [self.target]


@dataclass(frozen=True)
class _Model:
    checkpoint: Checkpoint
    spec: ModelSpec
    weight_dtype: str
    cache_dtype: str
    window: int

    @property
    def block_bytes(self) -> int:
        return BLOCK_SIZE * self.spec.cache_bytes_per_token(self.cache_dtype)


def make_plan(config: Config, check_memory: bool = True) -> Plan:
    """Without `check_memory`, the configured budget is taken on trust."""
    target = _plan_target(config)
    tokenizer = Tokenizer(target.checkpoint, config.chat_template)
    vocab_size = usable_vocabulary(tokenizer, target.spec)
    models = [target]
    if "draft_model" in config.drafters:
        models.append(_plan_draft(config, config.drafters["draft_model"], tokenizer, vocab_size))

    block_bytes = sum(model.block_bytes for model in models)
    needed = config.max_model_len or min(target.window, _SHORTEST_CONTEXT)
    budget: int | None = config.kv_cache_memory_bytes
    if check_memory or budget is None:
        budget = _cache_budget(config, models, blocks_for(needed) * block_bytes, needed)
    num_blocks = min(budget // block_bytes, config.max_num_seqs * blocks_for(target.window))
    context = min(target.window, num_blocks * BLOCK_SIZE)
    if context < target.window:
        log.warning(
            "The context is cut to the %d tokens that the KV cache holds (kv_cache_memory_bytes).", context
        )

    threads = config.num_threads or host.usable_cores()
    plans = [
        ModelPlan(
            model.checkpoint,
            model.spec,
            LoadOptions(
                vocab_size=vocab_size,
                max_positions=min(model.window, context),
                num_blocks=num_blocks,
                weight_dtype=model.weight_dtype,
                cache_dtype=model.cache_dtype,
                device=config.device,
                num_threads=threads,
                enforce_eager=config.enforce_eager,
            ),
        )
        for model in models
    ]
    return Plan(
        plans[0], plans[1] if len(plans) > 1 else None, num_blocks * block_bytes, tokenizer.has_chat_template
    )


def _plan_target(config: Config) -> _Model:
    checkpoint = Checkpoint.open(config.model)
    spec = read_spec(checkpoint)
    window = spec.window(checkpoint.name, config.max_model_len)
    dtype = _float_dtype(config, spec) if config.dtype == "auto" else config.dtype
    usual_cache = "float32" if config.device == "cpu" else dtype
    cache_dtype = usual_cache if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    return _Model(checkpoint, spec, dtype, cache_dtype, window)


def _plan_draft(config: Config, settings: DrafterConfig, target: Tokenizer, vocab_size: int) -> _Model:
    assert settings.model is not None
    checkpoint = Checkpoint.open(settings.model)
    spec = read_draft_spec(checkpoint, target, vocab_size)
    window, dtype = spec.window(checkpoint.name, settings.max_model_len), _float_dtype(config, spec)
    if config.uses_torch or settings.quantization == "none":
        return _Model(checkpoint, spec, dtype, "float32" if config.device == "cpu" else dtype, window)
    return _Model(checkpoint, spec, "int8", "float16", window)  # its rounding cannot change the output


def _float_dtype(config: Config, spec: ModelSpec) -> str:
    """The numba kernels sum in fp32 whatever the weights are; torch does so only with fp32 weights."""
    return "float32" if config.uses_torch and config.device == "cpu" else spec.dtype


def _cache_budget(config: Config, models: list[_Model], least: int, tokens: int) -> int:
    """Bytes for the KV cache. `least` is what one request of `tokens` tokens takes."""
    asked = config.kv_cache_memory_bytes
    if asked is not None and asked < least:
        raise ConfigError(
            f"kv_cache_memory_bytes is {asked}, but one request of {tokens} tokens takes {least}; "
            "raise it, or lower max_model_len"
        )
    fixed = _OVERHEAD_BYTES + sum(model.spec.weight_bytes(model.weight_dtype) for model in models)
    free = host.available_memory() if config.device == "cpu" else _free_cuda_memory(config.device)
    if fixed + (asked or least) > free:
        raise ConfigError(
            f"too little memory: {config.model!r} needs {fixed / GIB:.1f} GiB and its KV cache "
            f"{(asked or least) / GIB:.1f} GiB, but {free / GIB:.1f} GiB is available on {config.device}; "
            "choose a smaller model, max_model_len or kv_cache_memory_bytes"
        )
    usual = (
        min(_CPU_CACHE_BYTES, free - fixed) if config.device == "cpu" else _CUDA_CACHE_SHARE * (free - fixed)
    )
    return asked or max(least, int(usual))


def _free_cuda_memory(device: str) -> int:
    import torch

    if (torch.device(device).index or 0) >= torch.cuda.device_count():
        raise ConfigError(f"device {device}: PyTorch {torch.__version__} finds no such GPU")
    return int(torch.cuda.mem_get_info(device)[0])
