"""Makes tests/drafter_fixtures again: random drafters for the tests' `deep` target, saved by their trainers.

Install speculators 0.9.0 outside the project's environment, and put on PYTHONPATH the checkouts of
z-lab/dflash (44947fb), sgl-project/SpecForge (a6b6b02) and deepseek-ai/DeepSpec (afdfa7c).

    python tests/make_drafters.py [NAME ...]

Beside each is expected.json: what its trainer's own forward pass gives after TEXT, and after each of GUESSES.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from transformers import LlamaConfig, Qwen3Config

from support import VOCAB, reference, save_tiny

FIXTURES = Path(__file__).with_name("drafter_fixtures")
TEXT = np.random.default_rng(1).integers(VOCAB, size=126).tolist()  # A block after it crosses a block's edge.
GUESSES = [7, 30, 12, 44, 5]
BLOCK, MASK = len(GUESSES), VOCAB - 1
TRIMMED = torch.tensor([token for token in range(VOCAB) if token % 5 != 1])
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 72,
    "intermediate_size": 11,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "rope_theta": 500.0,
    "bos_token_id": None,
    "eos_token_id": None,
    "attn_implementation": "eager",
}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True}


def randomise(model, target):
    """Its weights fit in 16 bits, and a frozen copy of the target's is a copy."""
    random = torch.Generator().manual_seed(3)
    for name, weight in model.named_parameters():
        weight.copy_((0.2 * torch.randn(weight.shape, generator=random) + ("norm" in name)).bfloat16())
    if hasattr(model, "embed_tokens"):
        model.embed_tokens.weight.copy_(target.model.embed_tokens.weight)
    if getattr(model, "d2t", None) is not None:
        model.d2t.copy_(TRIMMED - torch.arange(len(TRIMMED)))
        model.t2d.copy_(torch.isin(torch.arange(VOCAB), TRIMMED))
    return model.eval()


def states(target, tokens, layers):
    found = target(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([found[layer] for layer in layers], dim=-1)


def block_inputs(target, model):
    from dflash.model import extract_context_feature

    found = target(torch.tensor([TEXT[:-1]]), output_hidden_states=True).hidden_states
    context = extract_context_feature(found, model.target_layer_ids)
    block = target.model.embed_tokens(torch.tensor([[TEXT[-1], *[MASK] * (BLOCK - 1)]]))
    return context, {"noise_embedding": block, "position_ids": torch.arange(len(TEXT) - 1 + BLOCK)[None]}


def zlab(target, **own):
    from dflash.model import DFlashDraftModel

    keys = {"block_size": BLOCK, "num_target_layers": 8, "dflash_config": {"mask_token_id": MASK, **own}}
    model = randomise(DFlashDraftModel(Qwen3Config(num_hidden_layers=2, **SHAPE, **keys)), target)
    context, inputs = block_inputs(target, model)
    return model, target.lm_head(model(target_hidden=context, **inputs))[0, 1:]


def specforge_dspark(target):
    from specforge.algorithms.common.dflash_family_model import create_dflash_sdpa_mask
    from specforge.modeling.draft.dspark import DSparkDraftModel

    own = {"mask_token_id": MASK, "target_layer_ids": [0, 3, 6], "markov_rank": 9}
    own |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    keys = {"block_size": BLOCK, "num_target_layers": 8, "dflash_config": own, "sliding_window": 24}
    model = randomise(DSparkDraftModel(Qwen3Config(num_hidden_layers=2, **SHAPE, **SLIDING, **keys)), target)
    context, inputs = block_inputs(target, model)
    anchor = torch.tensor([[len(TEXT) - 1]]), torch.tensor([[True]]), len(TEXT) - 1, BLOCK, "cpu"
    masks = {
        kind: torch.where(create_dflash_sdpa_mask(*anchor, window), 0, -torch.inf)
        for kind, window in zip(SLIDING["layer_types"], (24, None), strict=True)
    }
    hidden = model(target_hidden=context, attention_mask=masks, **inputs)[None]
    previous = torch.tensor([[[TEXT[-1], *GUESSES[:-1]]]])
    return model, model.apply_logits_head(
        target.lm_head(hidden), prev_token_ids=previous, hidden_states=hidden
    )[0, 0]


def deepspec(target):
    from deepspec.modeling.dspark.qwen3 import Qwen3DSparkModel

    keys = {"block_size": BLOCK, "mask_token_id": MASK, "target_layer_ids": [1, 4], "num_anchors": 1}
    keys |= {"markov_rank": 9, "markov_head_type": "vanilla", "num_target_layers": 8}
    keys |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
    model = randomise(Qwen3DSparkModel(Qwen3Config(num_hidden_layers=2, **SHAPE, **keys)), target)
    context, inputs = block_inputs(target, model)
    rows = model.compute_logits(model._forward_backbone(target_hidden_states=context, **inputs))[0]
    return model, model.sample_draft_token_step(rows, prev_token_ids=torch.tensor([TEXT[-1], *GUESSES[:-1]]))[
        1
    ]


def speculators_model(target, kind, layers, **keys):
    from speculators import SpeculatorModel, SpeculatorsConfig, VerifierConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    origin = SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=[]),
    )
    keys = {"draft_vocab_size": len(TRIMMED), "speculators_config": origin, **keys}
    model_class = SpeculatorModel.registry[kind]
    model = randomise(model_class(model_class.config_class(transformer_layer_config=layers, **keys)), target)
    if model.d2t is None:
        model.lm_head.weight.copy_(target.lm_head.weight)
    return model


def speculators_block(target, kind, **keys):
    """Its trainer draws an anchor from those that the mask allows, and scores the block's logits."""
    # Its trainer measures a window from the anchor and vLLM from each row, so this one holds the whole text.
    layers = LlamaConfig(num_hidden_layers=2, sliding_window=200, **SHAPE, **SLIDING)
    keys |= {"block_size": BLOCK, "mask_token_id": MASK, "aux_hidden_state_layer_ids": [2, 7]}
    model, tokens = speculators_model(target, kind, layers, **keys), [*TEXT, *GUESSES]
    ids = torch.tensor([tokens])
    mask = (torch.arange(len(tokens)) == len(TEXT) - 1)[None]
    inputs = states(target, tokens, [2, 7]), ids, mask, states(target, tokens, [8]), torch.zeros_like(ids)
    with mock.patch(f"speculators.models.{kind}.core.compute_metrics", return_value=(0, {})) as scored:
        model(*inputs, max_anchors=1)
    return model, scored.call_args.args[0][0, int(not model.config.sample_from_anchor) :]


def speculators_eagle3(target, layers, depth=3, **keys):
    model, tokens, logits = speculators_model(target, "eagle3", layers, **keys), [*TEXT, *GUESSES], []
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0, len(TEXT) - 2]))
    ids, read = torch.tensor([tokens[1:]]), keys.get("eagle_aux_hidden_state_layer_ids", [2, 4, 5])
    model(states(target, tokens[:-1], read), ids, torch.zeros_like(ids), ttt_steps=depth)
    return model, torch.stack(logits)


def specforge_eagle3(target, depth, **keys):
    from specforge.modeling.draft.llama3_eagle import LlamaForCausalLMEagle3

    config = LlamaConfig(num_hidden_layers=1, draft_vocab_size=len(TRIMMED), **SHAPE, **keys)
    model, tokens, length = (
        randomise(LlamaForCausalLMEagle3(config), target),
        [*TEXT, *GUESSES],
        len(TEXT) - 1,
    )
    hidden, cache, logits = model.project_hidden_states(states(target, TEXT[:-1], [2, 4, 5])), [[], []], []
    mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
    for step in range(1, depth + 1):
        embedded = model.embed_input_ids(torch.tensor([tokens[step : step + length]]))
        hidden = model.backbone(embedded, hidden, cache, mask, torch.arange(length)[None])
        logits.append(model.compute_logits(hidden)[0, -1])
    return model, torch.stack(logits)


def one_layer(kind=LlamaConfig, **keys):
    return kind(**{"num_hidden_layers": 1} | SHAPE | keys)


MAKERS = {
    "dflash-zlab": zlab,
    "dflash-speculators": partial(speculators_block, kind="dflash", draft_vocab_size=VOCAB),
    "dspark-speculators": partial(
        speculators_block, kind="dspark", markov_rank=9, sliding_window_non_causal=True
    ),
    "dspark-specforge": specforge_dspark,
    "dspark-deepspec": deepspec,
    # Beyond the first depth, its trainer does not move the window on.
    "eagle3-speculators": partial(
        speculators_eagle3,
        layers=one_layer(sliding_window=24, layer_types=["sliding_attention"]),
        depth=1,
        norm_before_residual=True,
        norm_before_fc=True,
    ),
    "eagle3-speculators-3.1": partial(
        speculators_eagle3,
        layers=one_layer(Qwen3Config, num_hidden_layers=2),
        eagle_aux_hidden_state_layer_ids=[1, 6],
        fc_norm=True,
        norm_output=True,
    ),
    "eagle3-specforge": partial(specforge_eagle3, depth=3),
    # Its trainer gives the next depth the output before the norm, where vLLM and speculators give it after.
    "eagle3-specforge-3.1": partial(specforge_eagle3, depth=1, fc_norm=True, norm_output=True),
}


@torch.no_grad()
def make(name, target):
    model, logits = MAKERS[name](target)
    shutil.rmtree(folder := FIXTURES / name, ignore_errors=True)
    model.save_pretrained(folder)
    for file in folder.iterdir():
        if file.name not in ("config.json", "model.safetensors"):
            file.unlink()
    ids = TRIMMED.tolist() if logits.shape[1] < VOCAB else list(range(VOCAB))
    rows = logits.log_softmax(-1).double().round(decimals=5).tolist()
    (folder / "expected.json").write_text(
        json.dumps({"ids": ids, "log_probs": rows}) + "\n", encoding="utf-8"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        deep = reference(str(save_tiny(scratch, num_hidden_layers=8)))
        for each in sys.argv[1:] or MAKERS:
            make(each, deep)
