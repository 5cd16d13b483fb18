import json
import os
from types import SimpleNamespace

import pytest
import yaml

from specserve_client import Client
from standin.machine import Machine, save_eagle, save_medusa
from standin.shared_logits import VARIABLE, LogitsServer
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
    with LogitsServer() as logits:
        machine.environment[VARIABLE] = logits.address
        with machine.build_and_serve(model=SMALL, speculative_config=drafters, max_model_len=2048) as served:
            served.logits = logits
            yield served
            assert "Traceback" not in served.output


@pytest.fixture(scope="session")
def tiny_server(tmp_path_factory, tiny):
    """It has a rounded target and a verbose log, and follows the file `config`."""
    config = tmp_path_factory.mktemp("tiny-server") / "config.yaml"
    settings = {"model": str(tiny), "quantization": "int8", "speculative_config": NGRAM}
    config.write_text(yaml.safe_dump(settings), encoding="utf-8")
    with Served(config.parent, "--config", config, "--verbose") as served:
        served.config = config
        yield served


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
