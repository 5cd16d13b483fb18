import json

import pytest

from specserve_client import Client
from support import MEDIUM, NGRAM, SMALL, Served, drafted_by, wait_for
from wire import engine_status


@pytest.fixture(scope="session")
def real_server(tmp_path_factory):
    """Real Triton, with the 360M drafted by lookup and the 135M."""
    drafters = json.dumps([NGRAM | {"max_temperature": 0.7}, drafted_by(SMALL)])
    flags = ["--model", MEDIUM, "--speculative-config", drafters, "--max-num-seqs=8", "--max-queue=2"]
    with Served(tmp_path_factory.mktemp("server"), *flags) as served:
        yield served
        assert "Traceback" not in served.output


@pytest.fixture
def server(real_server):
    yield real_server
    wait_for(lambda: (now := engine_status(real_server))["free_blocks"] == now["total_blocks"], seconds=10)


@pytest.fixture(params=["grpc", "http"])
def client(request, server):
    with Client(server.grpc if request.param == "grpc" else f"http://{server.http}", timeout=120) as client:
        yield client
