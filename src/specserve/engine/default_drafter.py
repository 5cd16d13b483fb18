"""Gives a large target the small draft model, where the configuration lists no drafters."""

import logging
from math import prod

from specserve.core.config import DEFAULT_DRAFT_MODEL, Config
from specserve.core.errors import ConfigError
from specserve.core.methods import parse_drafter
from specserve.engine.plan import Plan, make_plan
from specserve.models.checkpoint import Checkpoint
from specserve.models.decoder import LM_HEAD
from specserve.models.drafts.draft_model import first_difference
from specserve.models.network import Network
from specserve.models.tokenizer import Tokenizer

LARGE = 10**9  # For a target of fewer weights, the draft model is too slow to pay.

log = logging.getLogger(__name__)


def plan_with_default_drafter(config: Config) -> tuple[Config, Plan]:
    """The draft model never costs the target any context, and never stops a start."""
    plan = make_plan(config)
    target, options = plan.target
    if "speculative_config" in config.model_fields_set or _count_weights(target) < LARGE:
        return config, plan
    try:
        checkpoint = Checkpoint.open(DEFAULT_DRAFT_MODEL)
        differs = first_difference(plan.tokenizer, Tokenizer(checkpoint), options.vocab_size) is not None
        entry = parse_drafter({"model": DEFAULT_DRAFT_MODEL, "use_heterogeneous_vocab": differs})
        changes = {"speculative_config": (*config.speculative_config, entry)}
        drafted = config.model_copy(update=changes | {"max_model_len": options.max_positions})
        drafted_plan = make_plan(drafted)
        checkpoint.weight_files()
    except ConfigError as error:
        log.warning("Starting without the draft model %s: %s", DEFAULT_DRAFT_MODEL, error)
        return config, plan
    return drafted, drafted_plan


def _count_weights(network: Network) -> int:
    shapes = {param.name: param.shape for param in network.graph.params}
    return sum(prod(shapes[name]) for name in shapes if name != LM_HEAD or not network.spec.tied_embeddings)
