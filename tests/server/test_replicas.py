"""Two real replicas behind real nginx, with the shipped configuration but for its ports."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import openai
import psutil
import pytest
import tritonclient.grpc as grpcclient
from tritonclient.utils import InferenceServerException

from specserve_client import Client
from support import ROOT, Served, free_ports, is_gone, save_tiny, traces_of, wait_for
from wire import engine_status, post, send

pytestmark = pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx on PATH; see .ci/tools.sh")


@contextmanager
def balancer(folder, one, other):
    http, grpc, api = (f"127.0.0.1:{port}" for port in free_ports(3))
    addresses = {
        "8080": http,
        "8081": grpc,
        "8090": api,
        "8000": one.http,
        "8010": other.http,
        "8001": one.grpc,
    }
    addresses |= {"8011": other.grpc, "9000": one.openai[7:], "9010": other.openai[7:]}
    text = (ROOT / "deploy/nginx/nginx.conf").read_text(encoding="utf-8")
    text = re.sub(r"127\.0\.0\.1:(\d+)", lambda found: addresses[found[1]], text)
    paths = "".join(
        f"{name}_temp_path {name}; " for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    (folder / "nginx.conf").write_text(
        text.replace("http {", f"http {{ access_log off; {paths}", 1), encoding="utf-8"
    )
    settings = "daemon off; master_process off; pid nginx.pid; error_log stderr;"
    process = subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr", "-g", settings])

    def is_ready():
        with suppress(OSError):
            return urlopen(f"http://{http}/v2/health/ready").status == 200

    try:
        wait_for(is_ready)
        yield SimpleNamespace(http=http, grpc=grpc, openai=api)
    finally:
        process.terminate()
        process.wait(30)


def test_replicas_share_streams_and_one_may_die(tmp_path):
    save_tiny(tmp_path / "tiny", max_position_embeddings=200_000)
    (tmp_path / "config.yaml").write_text("model: tiny\nnum_threads: 1", encoding="utf-8")
    replicas = [Served(tmp_path, "--config=config.yaml", openai=True) for _ in range(2)]
    with replicas[0], replicas[1], balancer(tmp_path, *replicas) as front, ExitStack() as stack:
        clients = [
            stack.enter_context(Client(url, timeout=60)) for url in (front.grpc, f"http://{front.http}")
        ]
        api = stack.enter_context(
            openai.OpenAI(base_url=f"http://{front.openai}/v1", api_key="-", max_retries=0)
        )

        def running():
            return [engine_status(replica)["running"] for replica in replicas]

        def texts():
            ours = [client.generate("t1", max_tokens=8).text for client in clients]
            return {*ours, api.completions.create(model="tiny", prompt="t1", max_tokens=8).choices[0].text}

        for client in clients:
            with ExitStack() as streams:
                for _ in range(4):
                    next(streams.enter_context(client.stream("t1", max_tokens=190_000, speculation="off")))
                assert running() == [2, 2]
            wait_for(lambda: running() == [0, 0])

        for route in (
            "v2/repository/index",
            "v2/logging",
            "v2/models/engine/generate",
            "v2/models/ensemble/../relay/infer",
        ):
            with pytest.raises(HTTPError, match="404"):
                urlopen(Request(f"http://{front.http}/{route}", b"{}"))
        with (
            grpcclient.InferenceServerClient(front.grpc) as grpc,
            pytest.raises(InferenceServerException, match="UNIMPLEMENTED"),
        ):
            grpc.get_model_repository_index()
        assert post(front, "spec_decode/generate", {"text_input": "x" * 2**22})[0] == 413

        def cached(address, source, forged=None):
            body = {"model": "tiny", "prompt": "t1 t2 t3 " * 30, "max_tokens": 1}
            headers = {"X-Forwarded-For": forged} if forged else {}
            reply = json.loads(send(address, "/v1/completions", body, headers, source=source)[1])
            return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        # Requests take turns among idle replicas, so two reach both.
        assert [cached(front.openai, "127.0.0.2") > 0 for _ in range(4)] == [False, False, True, True]
        assert [cached(front.openai, "127.0.0.3", forged="127.0.0.2") for _ in range(2)] == [0, 0]
        assert [cached(each.openai[7:], "127.0.0.1", forged="127.0.0.2") for each in replicas] == [0, 0]

        (expected,) = texts()
        family, folder = psutil.Process(replicas[0].process.pid).children(recursive=True), replicas[0].folder
        with ThreadPoolExecutor(2) as pool:
            endless = {"text_input": "t1", "max_tokens": 190_000, "timeout_seconds": 5}
            replies = [pool.submit(post, front, "spec_decode/generate", endless) for _ in range(2)]
            wait_for(lambda: running() == [1, 1])
            replicas[0].process.kill()
            replicas[0].process.wait()
            # Had nginx sent the lost request again, it too would have run into its deadline.
            assert sorted("timeout: " in reply.result()[1] for reply in replies) == [False, True]
        wait_for(lambda: all(map(is_gone, family)), seconds=10)
        assert traces_of(folder) == []
        assert [texts() for _ in range(4)] == [{expected}] * 4
