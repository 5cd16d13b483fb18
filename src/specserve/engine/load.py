"""From a configuration to a native engine."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from specserve.backends.base import Model
from specserve.core.config import Config
from specserve.core.runtime import Capabilities
from specserve.drafters.base import Drafter
from specserve.drafters.draft_model import ModelDrafter
from specserve.drafters.eagle import EagleDrafter
from specserve.drafters.medusa import MedusaDrafter
from specserve.drafters.ngram import NgramDrafter
from specserve.engine.engine import Engine
from specserve.engine.plan import HeadsPlan, ModelPlan, Plan, make_plan, tree_slots
from specserve.engine.scheduler import Scheduler
from specserve.engine.speculator import Speculator
from specserve.engine.timing import RunPass, time_passes, trial_pass
from specserve.models.weights import Weights
from specserve.policy.controller import Controller
from specserve.policy.cost import PassCost

# Prompt tokens in one pass. A CPU is at full speed by 64, and more would only stall the other streams.
PREFILL_BUDGET = {"cpu": 64, "cuda": 2048}
TIMED_ROWS = {"cpu": (1, 2, 3, 4, 5, 6, 7, 8, 12, 18), "cuda": (1, 2, 4, 8, 16, 32, 64, 128, 256)}


class _Learned(NamedTuple):
    """A drafter that is loaded, but not timed yet."""

    run_pass: RunPass
    make_drafter: Callable[[PassCost], Drafter]


def load_engine(config: Config, check_memory: bool = True) -> Engine:
    plan = make_plan(config, check_memory)
    return assemble(config, plan, load_models(config, plan))


def load_models(config: Config, plan: Plan) -> dict[str, Model]:
    """By role: the target, and a draft model if there is one."""
    models = {"target": load_model(plan.target, config.uses_torch, config.dtype)}
    if plan.draft:
        models["draft_model"] = load_model(plan.draft, config.uses_torch)
    return models


def assemble(config: Config, plan: Plan, models: Mapping[str, Model]) -> Engine:
    options, kind, target = plan.target.options, config.device.partition(":")[0], models["target"]
    learned = {method: _prepare_heads(each, target, config.uses_torch) for method, each in plan.heads.items()}
    if plan.draft:
        draft, window = models["draft_model"], plan.draft.options.max_positions
        learned["draft_model"] = _Learned(trial_pass(draft, window), partial(ModelDrafter, draft, window))
    passes = {name: each.run_pass for name, each in learned.items()}
    costs = time_passes({"target": trial_pass(target, options.max_positions), **passes}, TIMED_ROWS[kind])
    drafters = {name: each.make_drafter(costs[name]) for name, each in learned.items()}
    if lookup := config.drafters.get("ngram"):
        drafters["ngram"] = NgramDrafter(lookup.prompt_lookup_min, lookup.prompt_lookup_max)
    deepest = {method: each.heads.num_heads for method, each in plan.heads.items() if method == "medusa"}
    prefill_budget = config.max_num_batched_tokens or PREFILL_BUDGET[kind]
    return Engine(
        target,
        Speculator(drafters, Controller(config.policy, deepest=deepest), costs["target"]),
        Scheduler(
            options.num_blocks,
            config.max_num_seqs,
            prefill_budget,
            tree_slots(config),
            config.enable_prefix_caching,
        ),
        Capabilities(options.max_positions, options.vocab_size),
        plan.tokenizer,
    )


def load_model(plan: ModelPlan, uses_torch: bool, dtype: str = "auto") -> Model:
    """Only the backend in use is imported: torch alone takes 200 MB and brings a thread pool of its own."""
    weights = Weights(plan.checkpoint, plan.spec, dtype)
    if uses_torch:
        from specserve.backends.torch_model import TorchModel

        return TorchModel(weights, plan.options)
    from specserve.backends.cpu.model import CpuModel

    return CpuModel(weights, plan.options)


def load_heads(plan: HeadsPlan, target: Any, uses_torch: bool) -> Any:
    """A `Medusa`, or for EAGLE a `Model`. `target` is what `load_model` gave for the same backend."""
    is_medusa = plan.heads.method == "medusa"
    if uses_torch:
        from specserve.backends.torch_heads import TorchEagle, TorchMedusa

        return (TorchMedusa if is_medusa else TorchEagle)(plan.heads, plan.options, target)
    from specserve.backends.cpu.heads import CpuEagle, CpuMedusa

    return (CpuMedusa if is_medusa else CpuEagle)(plan.heads, plan.options, target)


def _prepare_heads(plan: HeadsPlan, target: Model, uses_torch: bool) -> _Learned:
    heads, size, window = plan.heads, plan.options.vocab_size, plan.options.max_positions
    model = load_heads(plan, target, uses_torch)
    token_ids = heads.vocabulary(size) if heads.is_trimmed(size) else None
    if heads.method == "medusa":
        return _Learned(
            lambda rows: model.forward([0] * rows, heads.num_heads),
            partial(MedusaDrafter, model, token_ids=token_ids),
        )
    return _Learned(trial_pass(model, window), partial(EagleDrafter, model, window, token_ids=token_ids))
