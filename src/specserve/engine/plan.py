"""Every check and size, so that a start which must fail does so before it downloads a model's weights."""

import logging
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import NamedTuple

from specserve.backends.base import BLOCK_SIZE, Backend, LoadOptions, blocks_for
from specserve.backends.cpu.backend import CpuBackend
from specserve.backends.torch.backend import CudaBackend, TorchBackend
from specserve.core.config import GIB, Config
from specserve.core.errors import ConfigError
from specserve.core.methods import MAX_DRAFT_TOKENS, DrafterConfig
from specserve.drafters.base import Drafter
from specserve.models.checkpoint import Checkpoint
from specserve.models.graph import TargetState
from specserve.models.network import Network, open_network
from specserve.models.tokenizer import Tokenizer, usable_vocabulary

COMPANION = " companion"  # This follows a method's name, in that of its second network.
_OVERHEAD_BYTES = 3 * GIB // 4  # for Triton and Python, or CUDA's context, and a pass's buffers
_STATES_EACH = 4  # A request has a recurrent state, and leaves up to three checkpoints.
_SHORTEST_CONTEXT = 512  # A default context is cut to fit the cache, but not below this.

log = logging.getLogger(__name__)


class ModelPlan(NamedTuple):
    network: Network
    options: LoadOptions


@dataclass(frozen=True)
class Plan:
    models: dict[str, ModelPlan]  # The first is "target", and the others are named after their methods.
    cache_bytes: int
    tokenizer: Tokenizer = field(compare=False)
    backend: Backend = field(compare=False)

    @property
    def target(self) -> ModelPlan:
        return self.models["target"]


def make_plan(config: Config, check_memory: bool = True) -> Plan:
    """Without `check_memory`, the configured budget is taken on trust."""
    backend = choose_backend(config)
    target = open_network(Checkpoint.open(config.model, config.revision), config.dtype)
    target.checkpoint.sampling_defaults()  # This may refuse the checkpoint.
    networks, precisions = {"target": target}, {"target": backend.target_precision(target)}
    contexts = {"target": target.spec.context(target.name, config.max_model_len)}
    tokenizer = Tokenizer(target.checkpoint, config.chat_template)
    if check_memory:  # Checking a draft head may download the target, which should be known to fit by then.
        _spare_memory(config, backend, backend.weight_bytes(target, precisions["target"]), 0)
    for method, entry in config.drafters.items():
        if draft := drafter_class(entry).open(entry, target, tokenizer):
            networks[method], contexts[method] = draft, draft.spec.context(draft.name, entry.max_model_len)
            precisions[method] = backend.draft_precision(draft, precisions["target"], entry.quantization)
            if draft.companion:
                name = method + COMPANION
                networks[name], contexts[name], precisions[name] = draft.companion, 1, precisions[method]
    read = {op.layer for network in networks.values() for op in network.graph.find(TargetState)}
    aux_layers = {name: tuple(sorted(read)) if name == "target" else () for name in networks}

    sizes = [backend.slot_bytes(each, precisions[name], aux_layers[name]) for name, each in networks.items()]
    block_bytes, budget = BLOCK_SIZE * sum(sizes), int(config.kv_cache_memory_bytes or 0)
    tokens = config.max_model_len or min(contexts["target"], _SHORTEST_CONTEXT)
    least, state_bytes = blocks_for(tokens) * block_bytes, 4 * target.graph.state_size
    if check_memory or not budget:
        weight_bytes = sum(backend.weight_bytes(each, precisions[name]) for name, each in networks.items())
        budget = _cache_budget(config, backend, weight_bytes, least, state_bytes, tokens)
    most_blocks = config.max_num_seqs * blocks_for(contexts["target"] + tree_slots(config))
    # Recurrent states may take half of the budget, and what the blocks have no use for.
    spare = budget - max(least, min(budget // 2, most_blocks * block_bytes))
    num_states = max(1, min(spare // max(state_bytes, 1), _STATES_EACH * config.max_num_seqs))
    num_blocks = min((budget - num_states * state_bytes) // block_bytes, most_blocks)
    if (context := min(contexts["target"], num_blocks * BLOCK_SIZE)) < contexts["target"]:
        log.warning(
            "The context is cut to the %d tokens that the KV cache holds (kv_cache_memory_bytes).", context
        )
    if state_bytes and num_states < config.max_num_seqs:
        log.warning(
            "The cache has recurrent states for only %d requests (kv_cache_memory_bytes).", num_states
        )

    models, vocab_size = {}, usable_vocabulary(tokenizer, target.spec)
    for name, network in networks.items():
        positions = min(contexts[name], context)
        is_foreign = name in config.drafters and config.drafters[name].reads_text
        width = network.spec.vocab_size if is_foreign else vocab_size
        options = LoadOptions(precisions[name], width, positions, num_blocks, aux_layers[name], num_states)
        models[name] = ModelPlan(network, options)
    return Plan(models, num_blocks * block_bytes + num_states * state_bytes, tokenizer, backend)


def choose_backend(config: Config) -> Backend:
    on_cpu = TorchBackend if config.uses_torch else CpuBackend
    return on_cpu(config) if config.device == "cpu" else CudaBackend(config)


def drafter_class(entry: DrafterConfig) -> type[Drafter]:
    found: type[Drafter] = resolve_name(f"specserve.drafters.{entry.drafter}")
    return found


def tree_slots(config: Config) -> int:
    """A request gets so many slots beyond its text. Other trees just shrink as the end comes near."""
    is_dictated = any(entry.choices or entry.max_tree_nodes for entry in config.drafters.values())
    return MAX_DRAFT_TOKENS if is_dictated else 0


def _cache_budget(
    config: Config, backend: Backend, weight_bytes: int, block_bytes: int, state_bytes: int, tokens: int
) -> int:
    """Bytes for the KV cache, which must hold the blocks and the state of one request of `tokens` tokens."""
    asked, least = config.kv_cache_memory_bytes, block_bytes + state_bytes
    if asked is not None and asked < least:
        raise ConfigError(
            f"kv_cache_memory_bytes is {asked}, but one request of {tokens} tokens takes {least}; "
            "raise it, or lower max_model_len"
        )
    spare = _spare_memory(config, backend, weight_bytes, asked or least)
    usual = backend.default_cache_bytes(spare)
    # A long context must not take the other requests' states.
    states = min(_STATES_EACH * config.max_num_seqs * state_bytes, usual // 2)
    return asked or max(least, usual, min(block_bytes + states, spare))


def _spare_memory(config: Config, backend: Backend, weight_bytes: int, cache_bytes: int) -> int:
    """What the weights leave, which must be `cache_bytes` at least."""
    fixed, free = _OVERHEAD_BYTES + weight_bytes, backend.free_memory()
    if fixed + cache_bytes > free:
        cache = f" and its KV cache {cache_bytes / GIB:.1f} GiB" if cache_bytes else ""
        raise ConfigError(
            f"too little memory: {config.model!r} needs {fixed / GIB:.1f} GiB{cache}, "
            f"but {free / GIB:.1f} GiB is available on {config.device}; "
            "choose a smaller model, max_model_len or kv_cache_memory_bytes"
        )
    return free - fixed
