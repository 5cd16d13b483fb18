"""The GPU's kernels. Without a GPU they run under their interpreter, and are compiled for one."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from families import save_family
from make_drafters import FIXTURES
from specserve.backends.base import LoadOptions, Precision, Segment
from specserve.backends.cuda.net import FusedNet
from specserve.backends.torch.device import Device
from specserve.backends.torch.model import TorchModel
from specserve.backends.torch.paged import PagedNet
from specserve.core.sampling import exponentials
from specserve.models.drafts.dflash import open_dflash
from support import EVERY_TOKEN, ROOT, VOCAB, network_of, reference_logits

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Rows of padding may hold anything.


def load(network, target=None, aux=()):
    """Its `net` is the plain one, with which a long text is read quickly."""
    options = LoadOptions(Precision("float32", "float32"), VOCAB, 512, 16, aux)
    model = TorchModel(network, options, Device(DEVICE), PagedNet, target)
    model._cache.fill_(torch.nan)
    return model, FusedNet(model.parameters, 512)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma3", {"sliding_window": 70}),
        ("ministral3", {"num_attention_heads": 5, "num_key_value_heads": 1}),
        ("smollm3, no RoPE first", {"num_key_value_heads": 6}),
        ("qwen3_moe", {"moe_intermediate_size": 70}),
        ("qwen3_5", {}),
    ],
)
@pytest.mark.slow
def test_a_prompt_and_a_tree_after_a_long_text_give_transformers_logits(tmp_path, family, changes):
    folder, text, other = save_family(tmp_path, family, **changes), EVERY_TOKEN * 3, EVERY_TOKEN[:19]
    model, fused = load(network_of(folder))
    if family == "qwen3_5":  # It has one state.
        other = []
    model.forward([Segment(text[:-1], 0, [4, 1, 6], 0)])
    model.net, tree = fused, Segment([text[-1], 5, 6, 7], len(text) - 1, [4, 1, 6], 4, [-1, -1, 1])
    logits = model.forward([tree, *[Segment(other, 0, [2], 1)] * bool(other)])
    for row, whole in zip(logits, [*(text + each for each in ([], [5], [6], [6, 7])), other], strict=False):
        np.testing.assert_allclose(row, reference_logits(folder, whole)[-1], atol=5e-4)


def test_a_blocks_rows_see_each_other(deep):
    network = open_dflash("dflash", str(FIXTURES / "dflash-zlab"), own := network_of(deep), VOCAB)
    target, _ = load(own, aux=tuple(range(8)))
    target.forward([Segment(EVERY_TOKEN[:5], 0, [3], 0)])
    model, fused = load(network, target)
    block = Segment([*EVERY_TOKEN[:6], 1, 1], 0, [3], 2, [-1, 0, 1])
    expected, model.net = model.forward([block]), fused
    np.testing.assert_allclose(model.forward([block]), expected, atol=2e-4)


def test_the_noise_is_the_hosts():
    keys, positions, size = [0, 7, 2**63 + 5, 2**64 - 1], [0, 3, 9, 2**33], 1030
    given = (
        torch.from_numpy(np.array(each, np.uint64).view(np.int64)).to(DEVICE) for each in (keys, positions)
    )
    expected = [-np.log(exponentials(*pair, size)) for pair in zip(keys, positions, strict=True)]
    np.testing.assert_allclose(FusedNet(None, 1).gumbel(*given, size).cpu(), expected, atol=2e-6)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile them")
def test_they_compile_for_a_gpu_and_fit_its_shared_memory(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-m", "standin.compile_kernels", str(tmp_path)]
    printed = subprocess.check_output(command, env=environment, cwd=ROOT / "tests", text=True)
    compiled = [line.split() for line in printed.splitlines()]
    assert {name for name, _ in compiled} == {
        "norm",
        "gate",
        "rotate",
        "_split",
        "_join",
        "by_expert",
        "gumbel",
    }
    assert max(int(size) for _, size in compiled) <= 99 * 1024  # A GeForce has no more for one program.
