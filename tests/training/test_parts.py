"""The pieces of training, each against a plain computation of the same thing."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from specserve.training.acceptance import measure
from specserve.training.data import Example
from specserve.training.generate import Job, generate
from specserve.training.student import MISSED, Student
from specserve.training.target import Target
from support import VOCAB, assert_greedy_like_reference, reference, reference_logits

EOS = 7


@pytest.fixture(scope="module")
def target(deep):
    target = Target(str(deep), torch.device("cpu"))
    target.load()
    return target


def random_ids(length):
    return np.random.default_rng(length).integers(VOCAB, size=length)


def test_load_leaves_no_weight_for_later(deep):
    """The cache for answering is sized by the memory that is free afterwards."""
    target, parameters = Target(str(deep), torch.device("cpu")), []
    bind, target.bind = target.bind, lambda each: (parameters.append(each), bind(each))
    target.load()
    assert {weight for key in parameters[0].held for weight in key} == set(target.network.weights().values())


def test_bulk_decoding_is_greedy_decoding(target):
    jobs = [Job(random_ids(length), 3 + 5 * (length % 9), 0.0) for length in range(1, 25)]
    outputs = generate(target, jobs)
    for job, output in zip(jobs, outputs, strict=True):
        assert_greedy_like_reference(target.name, job.prompt.tolist(), output.tolist())
        assert EOS not in output[:-1]
        assert output[-1] == EOS or len(output) == job.max_tokens
    assert {output[-1] == EOS for output in outputs} == {True, False}


def test_bulk_sampling_follows_the_target(target):
    torch.manual_seed(0)
    tokens = np.concatenate(generate(target, [Job(np.array([3]), 1, 0.7)] * 2000))
    expected = torch.tensor(reference_logits(target.name, [3])[-1] / 0.7).softmax(0).numpy()
    assert np.abs(np.bincount(tokens, minlength=VOCAB) / 2000 - expected).max() < 0.03


def published_draft(method, weights, model, ids, root):
    """The states of one draft of three tokens, a step at a time, as the authors' models compute them."""
    config = model.config
    states = model(ids[None, :root], output_hidden_states=True).hidden_states

    def linear(name, inputs):
        return functional.linear(inputs, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(name, inputs):
        return functional.rms_norm(inputs, inputs.shape[-1:], weights[f"{name}.weight"], config.rms_norm_eps)

    def layer(name, residual, inputs):
        query, key, value = (
            linear(f"{name}.self_attn.{part}_proj", inputs)
            .unflatten(1, (-1, config.head_dim))
            .transpose(0, 1)
            for part in "qkv"
        )
        cos, sin = model.model.rotary_emb(inputs, torch.arange(len(inputs))[None])
        query, key = apply_rotary_pos_emb(query[None], key[None], cos, sin)
        attended = functional.scaled_dot_product_attention(
            query, key, value[None], is_causal=True, enable_gqa=True
        )
        hidden = residual + linear(f"{name}.self_attn.o_proj", attended[0].transpose(0, 1).flatten(1))
        normed = norm(f"{name}.post_attention_layernorm", hidden)
        gated = functional.silu(linear(f"{name}.mlp.gate_proj", normed)) * linear(
            f"{name}.mlp.up_proj", normed
        )
        return (hidden + linear(f"{name}.mlp.down_proj", gated))[-1:]

    features = states[-1][0]
    if method == "eagle3":
        features = linear("fc", torch.cat([states[index][0] for index in (2, 3, 4)], dim=1))
    for depth in range(3):
        embedded = model.model.embed_tokens(ids[1 : root + depth + 1])
        if method == "medusa":
            hidden = features[-1]
            for block in range(2):
                hidden = hidden + functional.silu(linear(f"{depth}.{block}.linear", hidden))
            yield hidden
        elif method == "eagle":
            fused = linear("fc", torch.cat([embedded, features], dim=1))
            features = torch.cat([features, layer("layers.0", fused, fused)])
            yield features[-1]
        else:
            parts = [norm("midlayer.input_layernorm", embedded), norm("midlayer.hidden_norm", features)]
            features = torch.cat([features, layer("midlayer", features, torch.cat(parts, dim=1))])
            yield norm("norm", features[-1])


@pytest.mark.parametrize("method", ["medusa", "eagle", "eagle3"])
@torch.no_grad()
def test_heads_are_trained_as_the_published_ones_draft(target, method):
    examples = [Example(random_ids(17), 6), Example(random_ids(21), 9)]
    student = Student(method, target, examples, depth=3, layers=2, vocab_size=VOCAB)
    torch.manual_seed(0)
    for weight in student.heads.parameters():
        weight += 0.1 * torch.randn_like(weight)
    model, weights = reference(target.name), student.heads.tensors()
    for (ids, prompt_length), ranks in zip(examples, student.ranks(examples, 100), strict=True):
        ids = torch.tensor(ids)
        for root in range(prompt_length, len(ids) - 3):
            for depth, state in enumerate(published_draft(method, weights, model, ids, root)):
                logits = model.lm_head(state)
                assert (
                    ranks[root - prompt_length + depth, depth]
                    == (logits > logits[ids[root + depth + 1]]).sum()
                )


def test_acceptance_is_counted_by_pass():
    # Eight tokens. A chain emits 1 (the prompt's pass), 3, 1, 2 and 1; a tree 1, 3, 3 and 1.
    ranks = np.array([[0, 9], [5, 0], [9, 9], [1, 9], [0, 1], [MISSED, MISSED], [1, 9]])
    results = measure([ranks], depth=2)
    assert results["acceptance_by_position"] == [0.5, 0.25]
    assert results["tokens_per_pass"]["chain"] == 8 / 5
    assert results["tokens_per_pass"]["tree_60"] == 8 / 4
    assert results["vocabulary_coverage"] == pytest.approx(6 / 7, abs=1e-4)
