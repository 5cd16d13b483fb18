# ruff: noqa: E402
import gc
import os

gc.disable()  # Until the tests are collected, its searches would double the time that imports take.

import psutil
import pytest
import torch
from huggingface_hub import constants

from random_heads import METHODS, RandomHeads
from specserve import LLM
from specserve.engine import load
from specserve.policy.controller import Controller
from support import NGRAM, ROOT, SMALL, FakeClock, FixedCost, Served, drafted_by, save_tiny

# The tests of each of these fixtures go to one process, and so do the other tests of each file.
SHARED = ["real_server", "gpu_topology", "small_llm", "tiny_server"]
# These groups start first, in this order, so that no process is left with a long one at the end.
LONGEST = ["real_server", "test_resilience", "test_backends", "small_llm", "gpu_topology", "test_commands"]


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start with the groups that have the most tests.


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


def pytest_unconfigure():
    gc.freeze()  # The process is about to end, which frees everything sooner than a collection would.


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only tests that need no server and no real model")
    parser.addoption("--large", action="store_true", help="also tests that download gigabytes")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    ranks = {}
    for item in items:
        chosen = item.callspec.params.get("any_server") if hasattr(item, "callspec") else None
        fixtures = {chosen, *item.fixturenames}
        if fixtures & {"real_server", "small_llm"}:
            item.add_marker(pytest.mark.real)
        if item.path.parent.name == "server" or item.get_closest_marker("real"):
            item.add_marker(pytest.mark.slow)
        group = next((name for name in SHARED if name in fixtures), item.path.stem)
        item.add_marker(pytest.mark.xdist_group(group))
        ranks[item] = [*LONGEST, group].index(group)
    unwanted = ["slow"] * config.getoption("quick") + ["large"] * (not config.getoption("large"))
    dropped = {item for item in items if any(map(item.get_closest_marker, unwanted))}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=ranks.get)


if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # The GPU's kernels then run in numpy.


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """The test processes fill the cores, so an engine's second thread would only spin."""
    with pytest.MonkeyPatch.context() as patch:
        if "PYTEST_XDIST_WORKER" in os.environ:
            torch.set_num_threads(1)
            patch.setattr(psutil, "cpu_count", lambda logical=True: 1)
            patch.setenv("OMP_NUM_THREADS", "1")
            patch.setattr(Served, "variables", {"NUMBA_NUM_THREADS": "1"})
        yield


@pytest.fixture(scope="session", autouse=True)
def own_assets(tmp_path_factory):
    """What is derived from the tests' GGUF files stays out of the user's cache."""
    folder = str(tmp_path_factory.mktemp("assets"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(constants, "HF_ASSETS_CACHE", folder)
        patch.setenv("HF_ASSETS_CACHE", folder)
        yield


@pytest.fixture(scope="session", autouse=True)
def steady_costs():
    """In process, drafts are planned as for a large target on a quiet CPU, so no test depends on a timing.

    By real timings they would rightly stop: a test's drafter is as slow as its target.
    """

    def time_passes(passes, row_counts):
        costs = {name: FixedCost({1: 0.004, 6: 0.01, 12: 0.02}) for name in passes}
        return costs | {"target": FixedCost({1: 0.1, 4: 0.105, 6: 0.125, 12: 0.245})}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(load, "time_passes", time_passes)
        patch.setattr(load, "Controller", lambda policy, **rest: Controller(policy, FakeClock(), **rest))
        yield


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
    """The real 135M with its heads, and as its own draft model, which makes accepted runs long."""
    heads = [{"method": path.name, "model": str(path)} for path in sorted(ROOT.glob("heads/smollm2-135m/*/"))]
    with LLM(SMALL, [NGRAM, drafted_by(SMALL), *heads]) as llm:
        yield llm


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """A tiny target with enough layers for EAGLE-3."""
    return save_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(scope="session")
def deep_heads(tmp_path_factory, deep):
    """By method, as published. EAGLE-3's have a trimmed vocabulary."""
    return {method: RandomHeads(tmp_path_factory.mktemp(method), method, deep) for method in METHODS}
