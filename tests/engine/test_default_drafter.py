"""With a model alone, a large target gets the small draft model, if it can be had."""

import pytest

from chat_families import PLAIN, save_family
from specserve import LLM, SamplingParams
from specserve.core.config import parse_config
from specserve.core.reload import Source
from specserve.engine import default_drafter
from specserve.engine.default_drafter import plan_with_default_drafter

LOOKUPS = ["ngram", "suffix"]


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return str(save_family(tmp_path_factory.mktemp("target"), PLAIN))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return str(save_family(tmp_path_factory.mktemp("small"), PLAIN._replace(special=PLAIN.special[::-1])))


@pytest.fixture(autouse=True)
def tiny_is_large(monkeypatch, small):
    monkeypatch.setattr(default_drafter, "DEFAULT_DRAFT_MODEL", small)
    monkeypatch.setattr(default_drafter, "LARGE", 100_000)


def drafters(**settings):
    return plan_with_default_drafter(parse_config(settings))[0].drafters


def test_it_drafts_through_text_only_where_the_vocabularies_differ(target, small):
    assert [drafters(model=each)["draft_model"].reads_text for each in (target, small)] == [True, False]
    with LLM(target, num_threads=1) as llm:
        assert llm.generate("Hi", SamplingParams(max_tokens=4))[0].draft_method == "ngram+suffix+draft_model"


def test_a_list_of_drafters_or_a_small_target_gets_none(target, monkeypatch):
    assert list(drafters(model=target, speculative_config=[{"method": each} for each in LOOKUPS])) == LOOKUPS
    monkeypatch.setattr(default_drafter, "LARGE", 120_000)
    assert list(drafters(model=target)) == LOOKUPS


def test_a_start_goes_on_without_it_and_says_so(target, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(default_drafter, "DEFAULT_DRAFT_MODEL", str(tmp_path / "missing"))
    assert list(drafters(model=target)) == LOOKUPS
    assert "Starting without the draft model" in caplog.text


def test_it_takes_none_of_the_targets_context(target, caplog):
    config, plan = plan_with_default_drafter(
        parse_config({"model": target, "kv_cache_memory_bytes": 384 * 1024})
    )
    assert (list(config.drafters), plan.target.options.max_positions) == (LOOKUPS, 1024)
    assert "Starting without the draft model" in caplog.text


def test_an_edit_of_the_file_leaves_it_on_unless_it_lists_others(target, tmp_path):
    running = plan_with_default_drafter(parse_config({"model": target}))[0]
    for edit, is_on in (
        ({"default_temperature": 0}, True),
        ({"speculative_config": {"method": "ngram"}}, False),
    ):
        source = Source(path=tmp_path, values={"model": target}, applied={"model": target, **edit})
        assert source.in_force(running).drafters["draft_model"].enabled == is_on
