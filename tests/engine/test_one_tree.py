"""The tokens that a guide forces, and the candidates of all drafters, share one tree."""

from dataclasses import replace

import pytest

from chat_families import PLAIN, save_family
from random_heads import RandomHeads
from specserve import LLM, SamplingParams
from specserve.core import grammar
from specserve.core.draft import ROOT
from specserve.drafters.base import Candidate
from specserve.drafters.draft_model import ModelDrafter
from specserve.engine import planner
from specserve.engine.tree import Tree
from specserve.policy.acceptance import Acceptance
from specserve.policy.controller import DraftLimits
from support import NGRAM, drafted_by


def tree_of(*candidates, forced=None, depth=8):
    tree = Tree(DraftLimits(depth), Acceptance(0), 64, lambda branch: (forced or {}).get(branch, ()))
    tree.add(tree.frontier.pop(), candidates)
    return tree


def survivals(tree):
    return {node.branch: round(node.survival, 3) for node in tree.nodes}


def chain(confidence, token, *rest):
    return Candidate(token, confidence, [chain(confidence, *rest)] if rest else [])


def test_forced_tokens_are_certain_and_overrule_a_guess():
    tree = tree_of(chain(0.8, 3, 4, 5), chain(0.1, 9), forced={(): [1, 2], (1, 2, 3): [4], (1, 2, 9): [7]})
    expected = {(1,): 1, (1, 2): 1, (1, 2, 3): 0.8, (1, 2, 3, 4): 0.8, (1, 2, 3, 4, 5): 0.64, (1, 2, 9): 0.1}
    assert survivals(tree) == expected
    tree = tree_of(chain(0.8, 3, 4, 5), forced={(3,): [6, 7, 8]}, depth=3)
    assert (list(survivals(tree)), tree.frontier) == ([(3,), (3, 6), (3, 6, 7)], [])


def test_lookups_share_out_what_a_learned_drafter_leaves():
    learned = tree_of(chain(0.6, 1), chain(0.2, 2))
    lookups = [tree_of(chain(0.5, 1, 7)), tree_of(chain(0.4, 1), chain(0.3, 3))]
    merged = learned.merge(lookups, is_learned=True)
    assert survivals(merged) == {(1,): 0.7, (2,): 0.2, (1, 7): 0.35, (3,): 0.06}
    draft = merged.prune(2)
    assert (draft.tokens, draft.parents) == ((1, 7), (ROOT, 0))


def test_lookups_that_disagree_share_one_whole_and_only_a_sure_one_overrules():
    rivals = [tree_of(chain(0.9, 1)), tree_of(chain(0.6, 2))]
    assert survivals(rivals[0].merge(rivals, is_learned=False)) == {(1,): 0.6, (2,): 0.4}
    learned = tree_of(chain(0.9, 2))
    likely, sure = (survivals(learned.merge([tree_of(chain(n, 1))], is_learned=True)) for n in (0.8, 0.99))
    assert (likely[2,] > 0.8, sure[1,] > 0.85) == (True, True)


@pytest.mark.parametrize(("slots", "read"), [(64, 4), (2, 3), (0, 1)])
def test_a_lookups_chain_counts_as_far_as_the_drafter_agrees(slots, read):
    tree = Tree(DraftLimits(8), Acceptance(0), slots, lambda _: (), lambda _: [(1,), (1, 2), (1, 2, 3)])
    branches = tree.query(None, [ROOT]).branches
    assert branches == [(), (1,), (1, 2), (1, 2, 3)][:read]
    answers = [[chain(0.5, 9), chain(0.4, 1)], [chain(0.5, 7)], [chain(0.9, 3)], [chain(0.9, 4)]]
    tree.answer([ROOT], dict(zip(branches, answers, strict=False)))
    assert survivals(tree) == {(9,): 0.5, (1,): 0.4} | ({(1, 7): 0.2} if slots else {})
    assert [tree[at].branch for at in tree.frontier] == [(9,), (1, 7) if slots else (1,)]
    assert any(tree.expandable()) == (slots > 2)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "seed": 3}, {"repetition_penalty": 1.3}])
def test_a_draft_model_reads_a_lookups_chain_in_one_pass(tiny, options, monkeypatch):
    """The target is its own draft model. The answer ends with the context, where slots run out."""
    propose, read = ModelDrafter.propose, []
    monkeypatch.setattr(ModelDrafter, "propose", lambda own, asked: read.extend(asked) or propose(own, asked))
    params, entries = SamplingParams(max_tokens=126, **options), [{"method": "suffix"}, drafted_by(tiny)]
    with LLM(tiny, entries, max_model_len=128, num_threads=1) as llm:
        plain, first, again = (
            llm.generate([5, 9], replace(params, speculation=each))[0] for each in ("off", "auto", "auto")
        )
    assert first.outputs == again.outputs == plain.outputs
    assert "fault" not in (first.gate_reason, again.gate_reason)
    assert any(len(each.branches[-1]) > 3 for each in read if each.branches[0] == ())
    assert again.num_target_passes < 126 / 5


@pytest.mark.parametrize(
    ("lookup", "options", "reads_ahead"),
    [
        (NGRAM, {}, True),
        (NGRAM | {"num_speculative_tokens": 6}, {}, False),
        (NGRAM, {"num_draft_tokens": 6}, False),
        (NGRAM, {"temperature": 0.7}, False),
        (NGRAM, {"prediction": "t1 t2"}, False),
    ],
)
def test_only_a_tree_that_may_take_any_shape_reads_ahead(tiny, lookup, options, reads_ahead, monkeypatch):
    asked = []
    monkeypatch.setattr(planner, "look_ahead", lambda *given: asked.append(given) or [])
    with LLM(tiny, [lookup, drafted_by(tiny)], num_threads=1) as llm:
        (result,) = llm.generate([5, 9], SamplingParams(max_tokens=20, **options))
    assert (bool(asked), result.total_accepted_draft_tokens > 0) == (reads_ahead, True)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    model = save_family(tmp_path_factory.mktemp("bytes"), PLAIN)
    heads = [RandomHeads(tmp_path_factory.mktemp(name), name, model).entry() for name in ("medusa", "eagle")]
    with LLM(
        model, [NGRAM, {"method": "suffix"}, drafted_by(model, quantization="none"), *heads], num_threads=1
    ) as llm:
        yield llm


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy host, a late mask would end a draft."""
    monkeypatch.setattr(grammar, "PATIENCE_SECONDS", 5)


GUIDE = "[a-z]The first part[a-z]The second one[a-z]The end"


@pytest.mark.parametrize("method", ["ngram", "suffix", "medusa", "eagle", "auto"])
def test_forced_tokens_take_no_pass_of_their_own(llm, method):
    params = SamplingParams(regex=GUIDE, cache_salt=method, speculation=method)
    result, plain = llm.generate(["?"] * 2, [params, replace(params, speculation="off")])
    assert result.outputs == plain.outputs
    assert (plain.num_target_passes, result.gate_reason) == (39, "")
    assert result.num_target_passes < 14


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "seed": 1}, {"temperature": 0.7}])
def test_a_draft_model_goes_on_from_forced_tokens(llm, options):
    """The target is its own draft model, so one draft holds the whole answer."""
    params = SamplingParams(regex=GUIDE, speculation="draft_model", num_draft_tokens=40, top_k=1, **options)
    (result,) = llm.generate("?", params)
    assert (len(result.outputs[0].text), result.num_target_passes) == (38, 2)
