"""From a configuration to a native engine."""

import logging
from collections.abc import Mapping
from math import prod
from typing import Any

from specserve.backends.base import Backend, Model, Precision
from specserve.core.config import GIB, Config
from specserve.core.runtime import Capabilities
from specserve.drafters.base import LoadedModel
from specserve.engine.engine import Engine
from specserve.engine.guides.pool import Guides
from specserve.engine.plan import COMPANION, Plan, drafter_class, make_plan, tree_slots
from specserve.engine.runner import HostRunner, ModelRunner
from specserve.engine.scheduler import Scheduler
from specserve.engine.speculator import Speculator
from specserve.engine.states import States
from specserve.engine.timing import time_passes
from specserve.models.network import Network
from specserve.models.weight import FLOAT_BYTES
from specserve.policy.controller import Controller

log = logging.getLogger(__name__)


def load_engine(config: Config, check_memory: bool = True) -> Engine:
    plan = make_plan(config, check_memory)
    return assemble(config, plan, load_models(plan))


def load_models(plan: Plan) -> dict[str, Model]:
    models: dict[str, Model] = {}
    for name, (network, options) in plan.models.items():
        _report_widening(plan.backend, network, options.precision)
        models[name] = plan.backend.load(network, options, models.get("target"))
    return models


def _report_widening(backend: Backend, network: Network, precision: Precision) -> None:
    quantized = {weight for weight in network.weights().values() if weight.decode}
    if not (wide := {each: dtype for each in quantized if (dtype := backend.widening(each, precision))}):
        return
    log.warning(
        "Model %r: there is no kernel here for %s, so %d matrices are widened to %s. They take %.2f GiB, "
        "which every pass reads.",
        *(network.name, ", ".join(sorted({each.format for each in wide})), len(wide), min(wide.values())),
        sum(prod(each.shape) * FLOAT_BYTES[dtype] for each, dtype in wide.items()) / GIB,
    )


def assemble(config: Config, plan: Plan, models: Mapping[str, Model]) -> Engine:
    options = plan.target.options
    shared = options.num_blocks, config.enable_prefix_caching, (plan.tokenizer, options.vocab_size)
    loaded = {}
    for name, (network, own) in plan.models.items():
        if not name.endswith(COMPANION):
            both = models[name], models.get(name + COMPANION)
            grower = plan.backend.grower(*both, options.vocab_size)
            loaded[name] = LoadedModel(both[0], network, own.max_positions, *shared, both[1], grower)
    drafters = {name: drafter_class(each)(each, loaded.get(name)) for name, each in config.drafters.items()}
    controller = Controller(config.policy, max_depths={name: d.max_depth for name, d in drafters.items()})
    return Engine(
        _runner(config, models["target"]),
        Speculator(drafters, controller, time_passes(loaded, plan.backend.timed_rows)),
        Scheduler(
            options.num_blocks,
            config.max_num_seqs,
            config.max_num_batched_tokens or plan.backend.prefill_rows(plan.target.network),
            tree_slots(config),
            config.enable_prefix_caching,
            States(options.num_states, models["target"].copy_state)
            if plan.target.network.graph.state_size
            else None,
        ),
        Guides(plan.tokenizer.for_grammars, config.max_num_seqs),
        Capabilities(options.max_positions, options.vocab_size),
    )


def _runner(config: Config, target: Any) -> ModelRunner:
    if not config.uses_torch:
        return HostRunner(target)
    from specserve.engine.device_runner import DeviceRunner  # It loads torch.

    return DeviceRunner(target)
