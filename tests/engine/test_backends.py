"""Both backends against transformers, and the CPU backend's promise of the same bits."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numba
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from quantized import as_int8, as_quantized
from specserve.backends.base import Segment
from specserve.backends.cpu import simd
from support import (
    BACKENDS,
    ROOT,
    SMALL,
    VOCAB,
    load_network,
    network_of,
    open_model,
    reference_logits,
    save_tiny,
)

BLOCKS = [5, 2, 7, 0]  # out of order, as after some traffic
IDS = np.random.default_rng(0).integers(VOCAB, size=150).tolist()
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VARIANTS = {
    "fp32, grouped queries": {},
    "bf16, tied": {"dtype": torch.bfloat16, "tie_word_embeddings": True},
    "fp16, a key for each query": {"dtype": torch.float16, "num_key_value_heads": 6},
    "sharded": {"save": {"max_shard_size": "40KB"}},
    "llama3 rope": {"rope_parameters": LLAMA3},
    "linear rope": {"rope_parameters": {"rope_type": "linear", "rope_theta": 10000.0, "factor": 2.0}},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "heads of several panels": {"head_dim": 80},
    "odd widths": {"hidden_size": 39, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 6},
}
with_bf16_dot = pytest.mark.skipif(not simd.HAS_BF16_DOT, reason="needs AVX-512 BF16")
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def whole(model, ids, blocks=BLOCKS):
    return model.forward([Segment(ids, 0, blocks, len(ids))])


@every_backend
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, backend, variant):
    folder = save_tiny(tmp_path, **VARIANTS[variant])
    model = open_model(folder, backend)
    model.forward([Segment(IDS[:70], 0, BLOCKS, 0)])
    logits = model.forward([Segment(IDS[70:], 70, BLOCKS, 80)])
    np.testing.assert_allclose(logits, reference_logits(folder, IDS)[70:], atol=2e-4)


@every_backend
@pytest.mark.real
def test_real_model_matches_transformers(backend):
    ids = list(range(1000, 1100))
    np.testing.assert_allclose(
        whole(open_model(SMALL, backend), ids), reference_logits(SMALL, ids), atol=1e-3
    )


def test_rope_keys_as_transformers_4_writes_them(tmp_path):
    folder = save_tiny(tmp_path, rope_parameters=LLAMA3)
    expected = reference_logits(folder, IDS)
    config = json.loads((folder / "config.json").read_bytes())
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    np.testing.assert_allclose(whole(open_model(folder, "numba"), IDS), expected, atol=2e-4)


@pytest.mark.parametrize(("settings", "tolerance"), [({"packed": "int8"}, 0.4), ({"cache": "float16"}, 0.02)])
def test_lower_precision_stays_close(tiny, settings, tolerance):
    error = np.abs(whole(open_model(tiny, "numba", **settings), IDS) - reference_logits(tiny, IDS)).max()
    assert 2e-4 < error < tolerance


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("packed", ["int8", "int4"])
def test_a_quantised_target_is_transformers_with_weights_and_inputs_rounded(tmp_path, variant, packed):
    folder = save_tiny(tmp_path, **VARIANTS[variant])
    rounded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name, module in rounded.named_modules():
        if isinstance(module, torch.nn.Linear):
            least = {"lm_head": 8, "v_proj": 5, "down_proj": 5}.get(name.rpartition(".")[2], 4)
            values = as_quantized(module.weight.detach().numpy(), max(least, int(packed[3])))
            module.weight = torch.nn.Parameter(torch.tensor(values, dtype=torch.float32))
            module.register_forward_pre_hook(
                lambda _, x: torch.tensor(as_int8(x[0][0].numpy()))[None].float()
            )
    with torch.no_grad():
        expected = rounded(torch.tensor([IDS])).logits[0].numpy()
    errors = np.abs(whole(open_model(folder, "numba", packed=packed), IDS) - expected).max(axis=1)
    # An input near a tie may round the other way, and later rows attend to it.
    assert errors.min() < 1e-5
    assert np.median(errors) < 0.03


@with_bf16_dot
@pytest.mark.parametrize("variant", ["biases", "odd widths", "heads of several panels"])
def test_bf16_activations_are_as_close_as_transformers_in_bf16(tmp_path, variant):
    folder = save_tiny(tmp_path, dtype=torch.bfloat16, **VARIANTS[variant])
    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)(torch.tensor([IDS])).logits[0]
    ours, exact = (
        whole(open_model(folder, "numba", packed="bfloat16_dot"), IDS),
        reference_logits(folder, IDS),
    )
    assert 2e-4 < np.abs(ours - exact).mean() < np.abs(theirs.detach().float().numpy() - exact).mean()


@pytest.mark.parametrize(
    "weights",
    ["float32", "bfloat16", "float16", "int8", "int4", pytest.param("bfloat16_dot", marks=with_bf16_dot)],
)
@pytest.mark.parametrize("cache", ["float32", "float16"])
def test_same_bits_for_any_rows_neighbours_and_threads(tmp_path, weights, cache):
    folder = save_tiny(tmp_path, dtype=getattr(torch, weights if weights.startswith("float") else "bfloat16"))
    more = {"cache": cache, "packed": weights if weights in ("int8", "int4", "bfloat16_dot") else ""}
    alone = open_model(folder, "numba", threads=1, **more)
    expected = np.concatenate(
        [alone.forward([Segment([token], at, BLOCKS, 1)]) for at, token in enumerate(IDS)]
    )

    model, start = open_model(folder, "numba", threads=2, **more), 0
    for size in range(1, 17):  # every tile, alone and beside another request's rows
        own = Segment(IDS[start : start + size], start, BLOCKS, size)
        for batch in ([own], [Segment(IDS[: 40 - size], 0, [9], 0), own]):
            assert np.array_equal(model.forward(batch), expected[start : start + size])
        start += size


def test_a_pass_without_logits_caches_the_same_bits(tiny):
    model = open_model(tiny, "numba")
    expected = whole(model, IDS, blocks=[1, 3, 4])[-1:]
    model.forward([Segment(IDS[:-1], 0, BLOCKS, 0)])
    assert np.array_equal(model.forward([Segment(IDS[-1:], len(IDS) - 1, BLOCKS, 1)]), expected)


@every_backend
@pytest.mark.parametrize("trunk", [5, 60, 126])  # the longer two put the tree across a block's edge
def test_tree_nodes_get_the_logits_of_their_own_path(tiny, backend, trunk):
    model = open_model(tiny, backend)
    same = (
        np.testing.assert_array_equal
        if backend == "numba"
        else lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4)
    )
    tokens, parents = [3, 4, 5, 6, 7, 8, 9, 10], [-1, -1, 0, 1, 1, -1, 4, 6]
    paths = [[], [0], [1], [0, 2], [1, 3], [1, 4], [5], [1, 4, 6], [1, 4, 6, 7]]
    expected = [whole(model, IDS[:trunk] + [tokens[node] for node in path], [8, 9, 10])[-1] for path in paths]

    model.forward([Segment(IDS[: trunk - 1], 0, BLOCKS, 0)])
    same(model.forward([Segment([IDS[trunk - 1], *tokens], trunk - 1, BLOCKS, 9, parents)]), expected)
    # A drafter grows a tree level by level, over nodes that are cached already.
    same(model.forward([Segment(tokens[5:], trunk + 5, BLOCKS, 3, parents)]), expected[6:])

    model.move_slots(BLOCKS, [trunk + node for node in paths[-1]], trunk)
    fresh = whole(model, [*IDS[:trunk], 4, 7, 9, 10, 11], [8, 9, 10])[-1:]
    same(model.forward([Segment([11], trunk + 4, BLOCKS, 1)]), fresh)


@pytest.mark.parametrize("packed", ["", "int8"])
def test_stale_cache_and_buffer_contents_are_never_seen(tiny, packed):
    model = open_model(tiny, "numba", packed=packed)
    expected = whole(model, IDS[:37])
    np.frombuffer(model._cache._memory, np.float32)[:] = np.nan
    embeddings = [tensor for tensor, *_ in model._embeddings]
    for tensor, array in enumerate(model._workspace.arrays):  # A broken request may leave anything there.
        array[:, : 72 if tensor in embeddings else None] = np.nan
    assert np.array_equal(whole(model, IDS[:37]), expected)


def test_exp_is_accurate_and_vanishes_exactly():
    @numba.njit
    def apply(values):
        for at in range(0, len(values), simd.LANES):
            simd.store(values, at, simd.exp(simd.load(values, at)))
        return values

    inputs = np.linspace(-79.9, 87.9, 1 << 16, dtype=np.float32)
    np.testing.assert_allclose(apply(inputs.copy()), np.exp(inputs.astype(np.float64)), rtol=2.4e-7)
    assert apply(np.array([-np.inf, -1e30, -81, 0] * 4, np.float32)).tolist() == [0, 0, 0, 1] * 4


AVX2 = "+avx,+avx2,+fma,+f16c,+sse4.2,+bmi,+bmi2"
OTHER_HOSTS = {
    # The other vector width, with none of x86's own instructions, as on NEON. LLVM splits what is too wide.
    "portable": {"SPECSERVE_CPU_LANES": str(24 - simd.LANES)},
    "avx2": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": AVX2},
    "avxvnni": {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": f"{AVX2},+avxvnni"},
}
NARROWER_HOSTS = sorted(simd.FEATURES.intersection(OTHER_HOSTS)) if simd.LANES == 16 else []


@pytest.mark.parametrize("host", ["portable", *NARROWER_HOSTS])
@pytest.mark.slow
def test_the_code_for_other_hosts(host):
    chosen = "(transformers or bits or tree) and not torch and not cuda and not real"
    # Of the integer kernels, these cover each dot product. Sixteen portable lanes take long to compile.
    kinds = "Q8_0 or Q4_K or Q6_K" if simd.LANES == 16 else "Q8_0"
    chosen += f" and not int4 and (not products or {kinds})"
    if host == "avxvnni":
        chosen += " and products"  # Its other kernels are those of AVX2.
    files = __file__, __file__.replace("test_backends", "test_formats")
    environment = os.environ | OTHER_HOSTS[host]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *files, "-k", chosen],
        env=environment,
        cwd=ROOT,
        capture_output=True,
    )
    assert result.returncode == 0, result.stdout.decode()


@pytest.mark.slow
def test_compiled_code_is_reused_by_the_next_process(tiny):
    whole(open_model(tiny, "numba"), [1])
    program = f"""
from specserve import LLM
from specserve.backends.cpu.executor import compiled_pass
import sys
from dataclasses import replace
LLM({str(tiny)!r})
print(len(compiled_pass().stats.cache_hits), len(compiled_pass().stats.cache_misses), "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program]).split() == [b"1", b"0", b"False"]


def test_scratch_does_not_grow_with_the_number_of_heads(tmp_path):
    """On a host with many cores, the system would refuse an array of that size."""
    model = open_model(save_tiny(tmp_path), "numba")
    whole(model, IDS[:128])
    step = model._workspace.begin([Segment([0], 0, [0], 1)])
    assert step.sums.shape[1] == 128


@every_backend
@pytest.mark.parametrize("format", ["int8", "a format without a kernel"])
def test_a_quantised_weight_runs_by_its_decoder(tmp_path, backend, format):
    def quantize(weight):
        values = weight.read()
        scales = np.abs(values).max(axis=1, keepdims=True) / 127
        rows = np.hstack([scales, np.rint(values / scales)])
        return replace(weight, format=format, read=lambda: rows, decode=lambda r: r[:, :1] * r[:, 1:])

    network = network_of(save_tiny(tmp_path))
    coded = {name: quantize(w) if "_proj" in name else w for name, w in network.weights().items()}
    widened = {
        name: replace(w, format="float32", read=w.dequantize, decode=None) for name, w in coded.items()
    }
    logits = [
        whole(load_network(replace(network, weights=lambda w=w: w), backend), IDS) for w in (coded, widened)
    ]
    np.testing.assert_allclose(*logits, atol=5e-3)
