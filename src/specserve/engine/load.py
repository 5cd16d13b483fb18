"""From a configuration to a running native runtime."""

from specserve.backends.base import Model
from specserve.core.config import Config, DrafterConfig
from specserve.core.runtime import Capabilities
from specserve.drafters.base import Drafter
from specserve.drafters.draft_model import ModelDrafter
from specserve.drafters.ngram import NgramDrafter
from specserve.engine.engine import Engine
from specserve.engine.plan import ModelPlan, Plan, make_plan
from specserve.engine.runtime import NativeRuntime
from specserve.engine.scheduler import Scheduler
from specserve.engine.speculator import Method, Speculator
from specserve.engine.timing import time_passes
from specserve.models.weights import Weights
from specserve.policy.length import PassCost

# Prompt tokens in one pass. A CPU is at full speed by 64, and more would only stall the other streams.
_PREFILL_BUDGET = {"cpu": 64, "cuda": 2048}
_TIMED_ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 12, 18)


def load_runtime(config: Config, check_memory: bool) -> NativeRuntime:
    return NativeRuntime(load_engine(config, check_memory), config.max_num_seqs + config.max_queue)


def load_engine(config: Config, check_memory: bool = True) -> Engine:
    plan = make_plan(config, check_memory)
    options, kind = plan.target.options, config.device.partition(":")[0]
    target = load_model(plan.target, config.uses_torch, config.dtype)
    methods = {
        name: Method(_load_drafter(entry, plan, config), entry) for name, entry in config.drafters.items()
    }
    cost = PassCost(time_passes(target, _TIMED_ROWS if methods else _TIMED_ROWS[:2], options.max_positions))
    prefill_budget = config.max_num_batched_tokens or _PREFILL_BUDGET[kind]
    return Engine(
        target,
        Speculator(methods, cost),
        Scheduler(options.num_blocks, config.max_num_seqs, prefill_budget),
        Capabilities(options.max_positions, options.vocab_size),
    )


def load_model(plan: ModelPlan, uses_torch: bool, dtype: str = "auto") -> Model:
    """Only the backend in use is imported: torch alone takes 200 MB and brings a thread pool of its own."""
    weights = Weights(plan.checkpoint, plan.spec, dtype)
    if uses_torch:
        from specserve.backends.torch_model import TorchModel

        return TorchModel(weights, plan.options)
    from specserve.backends.cpu.model import CpuModel

    return CpuModel(weights, plan.options)


def _load_drafter(settings: DrafterConfig, plan: Plan, config: Config) -> Drafter:
    if settings.method == "ngram":
        return NgramDrafter(settings.prompt_lookup_min, settings.prompt_lookup_max)
    assert plan.draft is not None
    model, window = load_model(plan.draft, config.uses_torch), plan.draft.options.max_positions
    return ModelDrafter(model, window, pass_seconds=time_passes(model, [1], window)[1])
