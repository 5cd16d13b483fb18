import pytest

from specserve import LLM
from support import NGRAM, SMALL, drafted_by, save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny-draft"), noise=0.2)


@pytest.fixture(scope="session")
def tiny_llm(tiny, tiny_draft):
    with LLM(tiny, [NGRAM, drafted_by(tiny_draft)], max_num_seqs=8) as llm:
        yield llm


@pytest.fixture(scope="session")
def small_llm():
    """The real 135M as its own draft model, which makes accepted runs long."""
    with LLM(SMALL, [NGRAM, drafted_by(SMALL)]) as llm:
        yield llm


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A tiny target with enough layers for EAGLE-3."""
    return save_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)
