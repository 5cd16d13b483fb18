"""Every check and size, so that a start which must fail does so before it downloads a model's weights."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from specserve.backends.base import BLOCK_SIZE, LoadOptions, blocks_for
from specserve.core.config import GIB, HEADS, MAX_DRAFT_TOKENS, Config, DrafterConfig
from specserve.core.errors import ConfigError
from specserve.engine import host
from specserve.models.checkpoint import Checkpoint
from specserve.models.heads import EMBEDDING, Heads, open_heads
from specserve.models.spec import ITEM_BYTES, ModelSpec, read_spec
from specserve.models.tokenizer import Tokenizer, read_draft_spec, usable_vocabulary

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
class HeadsPlan:
    heads: Heads
    options: LoadOptions


@dataclass(frozen=True)
class Plan:
    target: ModelPlan
    draft: ModelPlan | None
    cache_bytes: int
    tokenizer: Tokenizer = field(compare=False)
    heads: dict[str, HeadsPlan] = field(default_factory=dict)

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
    weight_bytes: int
    state_bytes: int = 0  # of the hidden states that a slot keeps

    @property
    def block_bytes(self) -> int:
        return BLOCK_SIZE * (self.spec.cache_bytes_per_token(self.cache_dtype) + self.state_bytes)


def make_plan(config: Config, check_memory: bool = True) -> Plan:
    """Without `check_memory`, the configured budget is taken on trust."""
    target = _plan_target(config)
    tokenizer = Tokenizer(target.checkpoint, config.chat_template)
    vocab_size = usable_vocabulary(tokenizer, target.spec)
    models = {"target": target}
    if "draft_model" in config.drafters:
        models["draft_model"] = _plan_draft(config, config.drafters["draft_model"], tokenizer, vocab_size)
    needed = config.max_model_len or min(target.window, _SHORTEST_CONTEXT)

    entries = [entry for entry in config.drafters.values() if entry.method in HEADS]
    if entries and check_memory:  # once without heads, since checking those may download the target
        _cache_budget(config, models.values(), needed)
    heads = {entry.method: _open_heads(entry, target) for entry in entries}
    taps = tuple(sorted({tap for each in heads.values() for tap in each.taps}))
    models["target"] = replace(target, state_bytes=len(taps) * _state_bytes(config, target, target.spec))
    models |= {method: _plan_heads(config, each, target, vocab_size) for method, each in heads.items()}

    block_bytes = sum(model.block_bytes for model in models.values())
    budget: int | None = config.kv_cache_memory_bytes
    if check_memory or budget is None:
        budget = _cache_budget(config, models.values(), needed)
    num_blocks = min(
        budget // block_bytes, config.max_num_seqs * blocks_for(target.window + tree_slots(config))
    )
    context = min(target.window, num_blocks * BLOCK_SIZE)
    if context < target.window:
        log.warning(
            "The context is cut to the %d tokens that the KV cache holds (kv_cache_memory_bytes).", context
        )

    threads = config.num_threads or host.usable_cores()
    options = {
        name: LoadOptions(
            vocab_size=vocab_size,
            max_positions=min(model.window, context),
            num_blocks=num_blocks,
            weight_dtype=model.weight_dtype,
            cache_dtype=model.cache_dtype,
            device=config.device,
            num_threads=threads,
            activation_dtype=config.activation_dtype if name == "target" else "float32",
            enforce_eager=config.enforce_eager,
            taps=taps if name == "target" else (),
        )
        for name, model in models.items()
    }
    plans = {name: ModelPlan(model.checkpoint, model.spec, options[name]) for name, model in models.items()}
    return Plan(
        plans["target"],
        plans.get("draft_model"),
        num_blocks * block_bytes,
        tokenizer,
        {method: HeadsPlan(each, options[method]) for method, each in heads.items()},
    )


def tree_slots(config: Config) -> int:
    """Slots that a request gets beyond its text. Other trees just shrink as the end comes near."""
    is_dictated = any(entry.choices or entry.max_tree_nodes for entry in config.drafters.values())
    return MAX_DRAFT_TOKENS if is_dictated else 0


def _plan_target(config: Config) -> _Model:
    checkpoint = Checkpoint.open(config.model)
    spec = read_spec(checkpoint)
    checkpoint.sampling_defaults()  # which may refuse
    window = spec.window(checkpoint.name, config.max_model_len)
    dtype = "int8" if config.quantization == "int8" else _target_dtype(config, spec)
    if config.activation_dtype == "bfloat16":
        _check_bf16_products(dtype)
    usual_cache = "float32" if config.device == "cpu" else dtype
    cache_dtype = usual_cache if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    return _Model(checkpoint, spec, dtype, cache_dtype, window, spec.weight_bytes(dtype))


def _check_bf16_products(dtype: str) -> None:
    from specserve.backends.cpu.simd import HAS_BF16_DOT  # only now, since numba is slow to import

    if not HAS_BF16_DOT:
        raise ConfigError("activation_dtype: bfloat16 needs a CPU with AVX-512 BF16, which this one lacks")
    if dtype != "bfloat16":
        raise ConfigError(f"activation_dtype: bfloat16 needs weights in it, not {dtype}; set dtype: bfloat16")


def _plan_draft(config: Config, settings: DrafterConfig, target: Tokenizer, vocab_size: int) -> _Model:
    assert settings.model is not None
    checkpoint = Checkpoint.open(settings.model)
    spec = read_draft_spec(checkpoint, target, vocab_size)
    window = spec.window(checkpoint.name, settings.max_model_len)
    dtype, cache_dtype = _drafter_dtypes(config, settings, _float_dtype(config, spec))
    return _Model(checkpoint, spec, dtype, cache_dtype, window, spec.weight_bytes(dtype))


def _open_heads(settings: DrafterConfig, target: _Model) -> Heads:
    heads = open_heads(settings.method, settings.model, target.checkpoint, target.spec)
    heads.check_depth(settings.length)
    if "medusa_num_layers" in settings.model_fields_set:
        heads.check_blocks(settings.medusa_num_layers)
    return heads


def _plan_heads(config: Config, heads: Heads, target: _Model, vocab_size: int) -> _Model:
    """On torch, heads compute in their target's type, and share its output layer if they use all of it."""
    settings, spec = config.drafters[heads.method], heads.spec
    float_dtype = _target_dtype(config, target.spec)
    dtype, cache_dtype = _drafter_dtypes(config, settings, float_dtype)
    outputs = 0 if config.uses_torch and heads.shares_output(vocab_size) else len(heads.output_names) or 1
    multiplied = heads.inner_parameters + outputs * len(heads.vocabulary(vocab_size)) * spec.hidden_size
    embedded = spec.embedding_parameters if EMBEDDING in heads.tensors else 0
    return _Model(
        heads.source,
        spec,
        dtype,
        cache_dtype,
        spec.window(heads.name, settings.max_model_len),
        weight_bytes=multiplied * ITEM_BYTES[dtype] + embedded * ITEM_BYTES[float_dtype],
        state_bytes=spec.num_layers * _state_bytes(config, target, spec),  # EAGLE keeps its own output
    )


def _drafter_dtypes(config: Config, settings: DrafterConfig, dtype: str) -> tuple[str, str]:
    """For its weights and its cache. A drafter's rounding cannot change the output."""
    if config.uses_torch or settings.quantization == "none":
        return dtype, "float32" if config.device == "cpu" else dtype
    return "int8", "float16"


def _state_bytes(config: Config, target: _Model, spec: ModelSpec) -> int:
    return spec.hidden_size * ITEM_BYTES[target.weight_dtype if config.uses_torch else "float32"]


def _target_dtype(config: Config, spec: ModelSpec) -> str:
    return _float_dtype(config, spec) if config.dtype == "auto" else config.dtype


def _float_dtype(config: Config, spec: ModelSpec) -> str:
    """The numba kernels sum in fp32 whatever the weights are; torch does so only with fp32 weights."""
    return "float32" if config.uses_torch and config.device == "cpu" else spec.dtype


def _cache_budget(config: Config, models: Collection[_Model], tokens: int) -> int:
    """Bytes for the KV cache, which must hold one request of `tokens` tokens."""
    least = blocks_for(tokens) * sum(model.block_bytes for model in models)
    asked = config.kv_cache_memory_bytes
    if asked is not None and asked < least:
        raise ConfigError(
            f"kv_cache_memory_bytes is {asked}, but one request of {tokens} tokens takes {least}; "
            "raise it, or lower max_model_len"
        )
    fixed = _OVERHEAD_BYTES + sum(model.weight_bytes for model in models)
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
