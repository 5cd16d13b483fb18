"""The MTP head inside a Qwen3.5, against vLLM's forward pass written out with transformers' modules."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from families import add_mtp, save_family, save_mtp
from specserve import LLM, ConfigError, SamplingParams
from specserve.backends.base import Segment
from specserve.models.drafts.mtp import open_mtp
from support import (
    BACKENDS,
    EVERY_TOKEN,
    assert_greedy_like_reference,
    edit_json,
    load_network,
    network_of,
    reference,
)


@torch.no_grad()
def plain_logits(folder, head, text, guesses):
    target, tokens = reference(str(folder)), [*text[1:], *guesses]
    states = target.model(torch.tensor([text[:-1]])).last_hidden_state
    for length in range(len(text) - 1, len(tokens) + 1):
        embedded = head.pre_fc_norm_embedding(target.model.embed_tokens(torch.tensor([tokens[:length]])))
        x = head.fc(torch.cat([embedded, head.pre_fc_norm_hidden(states)], dim=-1))
        turns = target.model.rotary_emb(x, torch.arange(length).expand(3, 1, -1))
        output = head.norm(head.layers[0](x, turns, torch.full((1, 1, length, length), -torch.inf).triu(1)))
        states = torch.cat([states, output[:, -1:]], dim=1)
    return target.lm_head(output[0, -1]).numpy()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_each_depth_is_the_plain_versions(tmp_path, family, backend):
    head, text = add_mtp(save_family(tmp_path, family)), EVERY_TOKEN
    target = load_network(network := network_of(tmp_path), backend, aux=(3,))
    model, size = load_network(open_mtp(network), backend, target=target), len(text) - 1
    target.forward([Segment(text[:-1], 0, [2, 1], 0)])
    passes = (
        Segment(text[1:], 0, [2, 1], 1),
        Segment([7], size, [2, 1], 1, [-1]),
        Segment([9], size + 1, [2, 1], 1, [-1, 0]),
    )
    for segment, guesses in zip(passes, ([], [7], [7, 9]), strict=True):
        expected = plain_logits(tmp_path, head, text, guesses)
        np.testing.assert_allclose(model.forward([segment])[0], expected, atol=3e-4)


def test_a_head_that_is_right_is_used_by_default_and_accepted(tmp_path):
    """The target's layers add almost nothing, so the last token decides, and the head passes that on."""
    file = save_family(tmp_path, "qwen3_5") / "model.safetensors"
    outputs, tensors = ("out_proj", "o_proj", "down_proj"), load_file(file)
    save_file(
        {name: each * (1e-5 if name.split(".")[-2] in outputs else 1) for name, each in tensors.items()}, file
    )
    head = add_mtp(tmp_path).requires_grad_(False)
    for weight in head.parameters():
        weight.zero_()
    head.fc.weight[:, :72], head.norm.weight[:] = torch.eye(72), tensors["model.norm.weight"]
    save_mtp(tmp_path, head)
    with LLM(tmp_path, num_threads=1) as llm:
        (result,) = llm.generate("t1", SamplingParams(max_tokens=41, speculation="mtp", num_draft_tokens=3))
    assert_greedy_like_reference(tmp_path, [1], result.outputs[0].token_ids)
    assert result.total_accepted_draft_tokens == result.total_draft_tokens == 30


def test_a_model_without_its_head_starts_unless_the_head_is_asked_for(tmp_path, tiny, caplog):
    edit_json(save_family(tmp_path, "qwen3_5") / "config.json", mtp_num_hidden_layers=1)
    LLM(tmp_path).close()
    assert "Starting without its MTP head" in caplog.text
    for model, cause in (tmp_path, "saved without it"), (tiny, "one MTP layer"):
        with pytest.raises(ConfigError, match=cause):
            LLM(model, {"method": "qwen3_next_mtp"})
