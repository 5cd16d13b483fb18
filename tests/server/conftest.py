import json
import os
from types import SimpleNamespace

import pytest

from specserve_client import Client
from standin.machine import Machine, save_eagle, save_medusa
from support import MEDIUM, NGRAM, SMALL, Served, drafted_by, wait_for
from wire import engine_status


@pytest.fixture(scope="session")
def real_server(tmp_path_factory):
    """Real Triton, with the 360M drafted by lookup and the 135M."""
    drafters = json.dumps([NGRAM | {"max_temperature": 0.7}, drafted_by(SMALL)])
    flags = ["--model", MEDIUM, "--speculative-config", drafters, "--max-num-seqs=8", "--max-queue=2"]
    with Served(tmp_path_factory.mktemp("server"), *flags, openai=True) as served:
        yield served
        assert "Traceback" not in served.output


@pytest.fixture(scope="session")
def gpu_topology(tmp_path_factory):
    """Real Triton under a generated repository of four engines, with stand-ins for the engines alone."""
    folder = tmp_path_factory.mktemp("gpu")
    medusa = save_medusa(folder / "medusa", 576, 0, heads=2) | {"num_speculative_tokens": 2}
    drafters = [NGRAM, drafted_by(SMALL), save_eagle(folder / "eagle", 576, 49152), medusa]
    machine = Machine(folder / "machine")
    with machine.build_and_serve(model=SMALL, speculative_config=drafters, max_model_len=2048) as served:
        yield served
        assert "Traceback" not in served.output


EXTERNAL = os.environ.get("SPECSERVE_TEST_SERVER")  # "HOST:HTTP_PORT HOST:GRPC_PORT", of a running server


@pytest.fixture(params=["external"] if EXTERNAL else ["real_server", "gpu_topology"])
def any_server(request):
    if EXTERNAL:
        return SimpleNamespace(**dict(zip(("http", "grpc"), EXTERNAL.split(), strict=True)))
    return request.getfixturevalue(request.param)


@pytest.fixture
def server(real_server):
    yield real_server
    wait_for(lambda: (now := engine_status(real_server))["free_blocks"] == now["total_blocks"], seconds=10)


@pytest.fixture(params=["grpc", "http"])
def client(request, server):
    with Client(server.grpc if request.param == "grpc" else f"http://{server.http}", timeout=120) as client:
        yield client
