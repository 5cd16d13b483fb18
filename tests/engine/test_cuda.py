"""The native runtime on a GPU. test_backends.py checks its logits there too."""

import numpy as np
import pytest
import torch

from specserve import LLM, SamplingParams
from specserve.backends.base import Segment
from support import (
    LOOP,
    NGRAM,
    ROOT,
    SMALL,
    VOCAB,
    assert_greedy_like_reference,
    drafted_by,
    open_model,
    reference_logits,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
PROMPTS = ["Tell me about rain.", "Write a poem on Paris.", f"Repeat this:{LOOP}", "Summarise:" + LOOP * 12]


@pytest.mark.parametrize(
    "sizes", [[1], [3, 1, 17], [1] * 7, [200, 33], [250, 40, 1]]
)  # the last fits no graph
def test_ragged_batches_over_a_cache_full_of_nan(tiny, sizes):
    model, rng = open_model(tiny, "cuda"), np.random.default_rng(0)
    model._cache.fill_(float("nan"))
    free = list(range(16))
    texts = [rng.integers(VOCAB, size=60 + size).tolist() for size in sizes]
    blocks = [[free.pop() for _ in range(0, len(text), 64)] for text in texts]
    for text, own in zip(texts, blocks, strict=True):  # no logits, so nothing waits for these passes
        model.forward([Segment(text[:60], 0, own, 0)])
    logits = model.forward(
        [Segment(t[60:], 60, own, len(t) - 60) for t, own in zip(texts, blocks, strict=True)]
    )
    expected = np.concatenate([reference_logits(tiny, text)[60:] for text in texts])
    np.testing.assert_allclose(logits, expected, atol=2e-4)


def answers(llm, method):
    params = SamplingParams(max_tokens=48, speculation=method, num_draft_tokens=4)
    results = llm.generate(PROMPTS, params, chat=True)
    assert (sum(result.total_accepted_draft_tokens for result in results) > 0) == (method != "off")
    return [(result.prompt_token_ids, result.outputs[0].token_ids) for result in results]


@pytest.mark.real
def test_in_fp32_every_method_gives_the_references_ids():
    with LLM(SMALL, [NGRAM, drafted_by(SMALL)], device="cuda", dtype="float32", max_num_seqs=4) as llm:
        for method in ("off", "ngram", "draft_model", "auto"):
            for prompt, output in answers(llm, method):
                assert_greedy_like_reference(SMALL, prompt, output)


@pytest.mark.real
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_in_16_bits_logits_are_as_close_to_fp32_as_those_of_transformers(dtype):
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(SMALL)(" ".join(PROMPTS))["input_ids"][:200]
    exact = reference_logits(SMALL, ids)
    ours = open_model(SMALL, "cuda", dtype, dtype).forward([Segment(ids, 0, [3, 1, 2, 0], len(ids))])
    peer = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=getattr(torch, dtype)).cuda()
    with torch.no_grad():
        theirs = peer(torch.tensor([ids]).cuda()).logits[0].float().cpu().numpy()
    print(errors := [np.abs(logits - exact).mean() for logits in (ours, theirs)])
    assert errors[0] < 1.5 * errors[1]


@pytest.mark.real
@pytest.mark.parametrize("method", sorted(path.name for path in (ROOT / "heads/smollm2-135m").iterdir()))
def test_the_shipped_heads_give_the_references_ids(method):
    entry = {"method": method, "model": str(ROOT / "heads/smollm2-135m" / method)}
    with LLM(SMALL, entry, device="cuda", dtype="float32", kv_cache_memory_bytes="512MiB") as llm:
        for prompt, output in answers(llm, method):
            assert_greedy_like_reference(SMALL, prompt, output)
