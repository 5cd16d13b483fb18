"""Heads in every layout, on every backend, against their authors' forward passes."""

import numpy as np
import pytest
import torch

from random_heads import METHODS, RandomHeads
from specserve import ConfigError
from specserve.backends.base import Segment
from specserve.core.methods import parse_drafter
from specserve.core.runtime import Request
from specserve.core.sampling import Sampler
from specserve.drafters.base import LoadedModel, Query
from specserve.drafters.eagle import EagleDrafter
from specserve.engine.sequence import Sequence
from specserve.models.graph import TargetState
from support import BACKENDS, VOCAB, load_network, open_model, save_tiny

BLOCKS, OTHERS = [5, 2, 7], [1, 0]
TEXT = np.random.default_rng(0).integers(VOCAB, size=63).tolist()  # a tree after it crosses a block's edge
AUX_LAYERS = (2, 4, 5, 8)
EAGLES = {
    "EAGLE": {"method": "eagle"},
    "EAGLE without a bias": {"method": "eagle", "bias": False},
    "EAGLE for Qwen2": {"method": "eagle", "qkv_bias": True},
    "stored EAGLE": {"method": "eagle", "stored": True},
    "EAGLE-3": {"method": "eagle3"},
    "EAGLE-3 narrower than its target": {"method": "eagle3", "width": 42},
    "EAGLE-3 with biases": {"method": "eagle3", "attention_bias": True, "mlp_bias": True},
    "EAGLE-3 on other layers": {"method": "eagle3", "eagle_aux_hidden_state_layer_ids": [0, 1, 4, 7]},
    "stored EAGLE-3": {"method": "eagle3", "stored": True},
}
MEDUSAS = {
    "published": {},
    "two blocks": {"blocks": 2},
    "legacy": {"own_output": False},
    "stored": {"stored": True},
}
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def opened(heads, target, method=None):
    return heads.open(target, method)


def loaded(heads, target, backend, **precision):
    network = heads.open(target).network(VOCAB)
    aux = tuple(sorted({*AUX_LAYERS, *(op.layer for op in network.graph.find(TargetState))}))
    model = open_model(target, backend, threads=1, aux=aux)
    return model, load_network(network, backend, threads=1, target=model, **precision)


@every_backend
@pytest.mark.parametrize("layout", EAGLES)
def test_eagle_levels_match_the_reference(tmp_path, deep, backend, layout):
    heads, other = RandomHeads(tmp_path, target=deep, **EAGLES[layout]), TEXT[::-1][:20]
    target, head = loaded(heads, deep, backend)
    target.forward([Segment(TEXT[:-1], 0, BLOCKS, 0), Segment(other[:-1], 0, OTHERS, 0)])

    def check(segments, *drafts):
        expected = [heads.logits(text, guesses) for text, guesses in drafts]
        np.testing.assert_allclose(head.forward(segments), expected, atol=5e-4)

    head.forward([Segment(TEXT[1:41], 0, BLOCKS, 0)])
    check([Segment(TEXT[41:], 40, BLOCKS, 1)], (TEXT, []))
    check([Segment([3], 62, BLOCKS, 1, [-1])], (TEXT, [3]))  # a chain
    check(  # one request's level beside another's trunk
        [Segment([4, 9], 63, BLOCKS, 2, [-1, -1, 0]), Segment(other[1:], 0, OTHERS, 1)],
        *((TEXT, [4]), (TEXT, [3, 9]), (other, [])),
    )
    check([Segment([7, 8], 65, BLOCKS, 2, [-1, -1, 0, 2, 1])], (TEXT, [3, 9, 7]), (TEXT, [4, 8]))


@every_backend
@pytest.mark.parametrize("layout", MEDUSAS)
def test_medusa_matches_the_reference(tmp_path, deep, backend, layout):
    heads = RandomHeads(tmp_path, "medusa", deep, **MEDUSAS[layout])
    target, medusa = loaded(heads, deep, backend)
    target.forward([Segment(TEXT[:-1], 0, BLOCKS, 0)])
    expected = [heads.logits(text, [0] * head) for text in (TEXT, TEXT[:9]) for head in range(5)]
    logits = medusa.forward([Segment([0], slot, BLOCKS, 1) for slot in (61, 7)])
    np.testing.assert_allclose(logits, expected, atol=5e-4)


@every_backend
def test_an_accepted_path_takes_its_states_along(tmp_path, deep, backend):
    heads = RandomHeads(tmp_path, "eagle3", deep)
    target, head = loaded(heads, deep, backend)
    target.forward([Segment([*TEXT, 3, 4, 5, 6], 0, BLOCKS, 0, [-1, -1, 0, 1])])
    target.move_slots(BLOCKS, [64, 66], 63)
    text = [*TEXT, 4, 6, 11]
    np.testing.assert_allclose(
        head.forward([Segment(text[1:], 0, BLOCKS, 1)])[0], heads.logits(text), atol=5e-4
    )


@pytest.mark.parametrize("method", METHODS[1:])
def test_eagles_cache_keeps_no_guessed_feature_even_of_a_right_guess(deep, deep_heads, method):
    heads, text = deep_heads[method], TEXT[:6]
    target, head = loaded(heads, deep, "numba")
    config = parse_drafter({"method": method, "model": "heads"})
    drafter = EagleDrafter(config, LoadedModel(head, heads.open(deep).network(VOCAB), 512))
    request = Request(id="a", prompt=text, max_tokens=9)
    sequence = Sequence(request, print, Sampler(request, VOCAB), text, 99, BLOCKS)
    drafter.start(sequence, 0)
    for right in (3, 1, 0, 2, 3):
        target.forward([Segment(text[:-1], 0, BLOCKS, 0)])
        guesses = ()
        for _ in range(3):
            ((best,),) = drafter.propose([Query(sequence, [guesses], 3, 1, False)])
            fresh = torch.tensor(heads.logits(text, guesses)).softmax(0).max()
            np.testing.assert_allclose(best.confidence, fresh, rtol=2e-3)
            guesses += (best.token,)
        text += [*guesses[:right], 1]
        drafter.commit(sequence, text[-1 - right :])


def test_keeping_states_changes_no_bit_of_the_targets(deep):
    segments = [Segment(TEXT, 0, BLOCKS, 20)]
    with_states, without = (open_model(deep, "numba", aux=aux).forward(segments) for aux in (AUX_LAYERS, ()))
    assert np.array_equal(with_states, without)


@pytest.mark.parametrize("method", METHODS)
def test_int8_heads_stay_close(tmp_path, deep, method):
    heads = RandomHeads(tmp_path, method, deep, stored=True)
    target, head = loaded(heads, deep, "numba", packed="int8", cache="float16")
    target.forward([Segment(TEXT[:-1], 0, BLOCKS, 0)])
    expected = heads.logits(TEXT)
    assert (
        5e-4
        < np.abs(head.forward([Segment(TEXT[1:], 0, BLOCKS, 1)])[0] - expected).max()
        < 0.1 * expected.std()
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("stored", [False, True])
def test_heads_that_lack_any_one_tensor_are_refused(tmp_path, deep, method, stored):
    heads = RandomHeads(tmp_path, method, deep, stored)
    whole = heads.tensors
    optional = {"embed_tokens.weight", "t2d", *(["d2t"] if method != "eagle3" else [])}
    for name in whole.keys() - optional:
        heads.tensors = {other: tensor for other, tensor in whole.items() if other != name}
        heads.save()
        with pytest.raises(ConfigError, match=f"lacks the tensor {name}$"):
            opened(heads, deep)


@pytest.mark.parametrize("method", METHODS)
def test_heads_of_another_model_are_refused(tmp_path, deep, method):
    relative = save_tiny(tmp_path / "relative", noise=0.01, num_hidden_layers=8)
    with pytest.raises(ConfigError, match=r"were trained for .*deep.*relative' has other weights"):
        opened(RandomHeads(tmp_path / "stored", method, deep, stored=True), relative)
    published = RandomHeads(tmp_path / "published", method, deep)
    for change in ({"hidden_size": 60}, {"vocab_size": 64}):
        with pytest.raises(
            ConfigError, match=r"config.json implies|no EAGLE head for|are for a vocabulary of 50"
        ):
            opened(published, save_tiny(tmp_path / "other", num_hidden_layers=8, **change))


def test_other_mistakes_are_named(tmp_path, deep, tiny):
    def refused(message, heads, target=deep, method=None):
        heads.save()
        with pytest.raises(ConfigError, match=message):
            opened(heads, target, method)

    first, third = (RandomHeads(tmp_path / method, method, deep) for method in ("eagle", "eagle3"))
    refused("use method eagle3", third, method="eagle")
    refused("try method eagle$", first, method="eagle3")
    refused("0 Medusa heads", first, method="medusa")
    refused("7 or more, and this one has 2", third, tiny)
    for offsets in (third.tensors["d2t"] + 1, -torch.arange(40), torch.zeros(40)):
        third.tensors["d2t"] = offsets
        refused("d2t should hold offsets to distinct ids", third)
    stored = RandomHeads(tmp_path / "stored", "eagle", deep, stored=True)
    refused("are for method eagle, not medusa", stored, method="medusa")
    stored.config["specserve"]["format_version"] = 2
    refused("format_version 2, and this specserve reads 1", stored)
