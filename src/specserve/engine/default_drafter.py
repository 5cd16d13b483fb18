"""Where no drafters are listed, gives a target its MTP head, or a large one the small draft model."""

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
    """The drafter never costs the target any context, and never stops a start."""
    plan = make_plan(config)
    if "speculative_config" in config.model_fields_set:
        return config, plan
    target, options = plan.target
    choices = [("its MTP head", _mtp)] if target.spec.num_mtp_layers else []
    if _count_weights(target) >= LARGE:
        choices.append((f"the draft model {DEFAULT_DRAFT_MODEL}", _draft_model))
    for name, choose in choices:
        try:
            entries = (*config.speculative_config, parse_drafter(choose(plan)))
            changes = {"speculative_config": entries, "max_model_len": options.max_positions}
            drafted_plan = make_plan(drafted := config.model_copy(update=changes))
            drafted_plan.models[entries[-1].method].network.checkpoint.weight_files()
            return drafted, drafted_plan
        except ConfigError as error:
            log.warning("Starting without %s: %s", name, error)
    return config, plan


def _mtp(plan: Plan) -> dict[str, object]:
    return {"method": "mtp"}


def _draft_model(plan: Plan) -> dict[str, object]:
    own = Tokenizer(Checkpoint.open(DEFAULT_DRAFT_MODEL))
    differs = first_difference(plan.tokenizer, own, plan.target.options.vocab_size) is not None
    return {"model": DEFAULT_DRAFT_MODEL, "use_heterogeneous_vocab": differs}


def _count_weights(network: Network) -> int:
    shapes = {param.name: param.shape for param in network.graph.params}
    return sum(prod(shapes[name]) for name in shapes if name != LM_HEAD or not network.spec.tied_embeddings)
