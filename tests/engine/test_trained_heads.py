"""The heads that are shipped for the 135M. Equal text cannot show a spoilt drafter, but acceptance can."""

import pytest

from specserve import LLM, SamplingParams
from support import ROOT, SMALL

pytestmark = pytest.mark.real

PROMPTS = [
    "Tell me about rain.",
    "List three facts about Paris.",
    "Write a Python function that adds two numbers.",
]
FOLDER = ROOT / "heads/smollm2-135m"
METHODS = [path.name for path in sorted(FOLDER.iterdir()) if path.is_dir()]
FLOORS = {"medusa": 1.7, "eagle": 2.6, "eagle3": 2.3}  # tokens a pass


@pytest.fixture(scope="module")
def llm():
    tree = {"num_speculative_tokens": 3, "max_tree_nodes": 6}
    entries = [{"method": name, "model": str(FOLDER / name), **tree} for name in METHODS]
    with LLM(SMALL, entries) as llm:
        yield llm


def answers(llm, method, prompts=PROMPTS, **options):
    return llm.generate(prompts, SamplingParams(max_tokens=48, speculation=method, **options), chat=True)


def test_each_head_keeps_the_text_and_reaches_its_floor(llm):
    plain = [result.outputs for result in answers(llm, "off")]
    for method in METHODS:
        results = answers(llm, method)
        assert [result.outputs for result in results] == plain
        tokens = sum(len(result.outputs[0].token_ids) for result in results)
        print(method, per_pass := tokens / sum(result.num_target_passes for result in results))
        assert per_pass >= FLOORS[method]


@pytest.mark.parametrize("options", [{}, {"stop": "ance is"}, {"temperature": 0.7, "seed": 0}])
def test_endings_and_seeds_are_as_without_heads(llm, options):
    (plain,) = answers(llm, "off", ["What is the capital of France?"], **options)
    for method in METHODS:
        (result,) = answers(llm, method, ["What is the capital of France?"], **options)
        assert (result.outputs, result.total_draft_tokens > 0) == (
            plain.outputs,
            method != "medusa" or "seed" not in options,
        )
