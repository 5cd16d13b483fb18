"""From a configuration to a running native runtime."""

from specserve.backends.base import Model
from specserve.core.config import Config
from specserve.core.runtime import Capabilities
from specserve.drafters.base import Drafter
from specserve.drafters.draft_model import ModelDrafter
from specserve.drafters.ngram import NgramDrafter
from specserve.engine.engine import Engine
from specserve.engine.plan import ModelPlan, make_plan
from specserve.engine.runtime import NativeRuntime
from specserve.engine.scheduler import Scheduler
from specserve.engine.speculator import Speculator
from specserve.engine.timing import time_passes, trial_pass
from specserve.models.weights import Weights
from specserve.policy.controller import Controller

# Prompt tokens in one pass. A CPU is at full speed by 64, and more would only stall the other streams.
_PREFILL_BUDGET = {"cpu": 64, "cuda": 2048}
_TIMED_ROWS = {"cpu": (1, 2, 3, 4, 5, 6, 7, 8, 12, 18), "cuda": (1, 2, 4, 8, 16, 32, 64, 128, 256)}


def load_runtime(config: Config, check_memory: bool) -> NativeRuntime:
    return NativeRuntime(load_engine(config, check_memory), config.max_num_seqs + config.max_queue)


def load_engine(config: Config, check_memory: bool = True) -> Engine:
    plan = make_plan(config, check_memory)
    options, kind = plan.target.options, config.device.partition(":")[0]
    target = load_model(plan.target, config.uses_torch, config.dtype)
    passes = {"target": trial_pass(target, options.max_positions)}
    if plan.draft:
        draft, window = load_model(plan.draft, config.uses_torch), plan.draft.options.max_positions
        passes["draft_model"] = trial_pass(draft, window)
    costs = time_passes(passes, _TIMED_ROWS[kind])
    drafters: dict[str, Drafter] = {}
    if lookup := config.drafters.get("ngram"):
        drafters["ngram"] = NgramDrafter(lookup.prompt_lookup_min, lookup.prompt_lookup_max)
    if plan.draft:
        drafters["draft_model"] = ModelDrafter(draft, window, costs["draft_model"])
    prefill_budget = config.max_num_batched_tokens or _PREFILL_BUDGET[kind]
    return Engine(
        target,
        Speculator(drafters, Controller(config.policy), costs["target"]),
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
