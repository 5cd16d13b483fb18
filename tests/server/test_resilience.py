"""Limits and faults under real Triton. One small server takes them all, and must serve after each."""

import asyncio
import json
import os
import re
import signal
import socket
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.request import Request, urlopen

import openai
import psutil
import pytest
import tritonclient.grpc as grpcclient
import yaml
from tritonclient.utils import InferenceServerException

from specserve_client import AsyncClient, Client, InvalidRequest, RequestTimeout, Response, Unavailable
from support import EVERY_TOKEN, NGRAM, Served, save_tiny, wait_for, words
from wire import engine_status, generate, post, tensors

KEY = "sk-test"
ENDLESS = {"max_tokens": 190_000, "speculation": "off"}
LONG_PROMPT = "t1 " * 150_000  # minutes of reading


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("resilience")
    save_tiny(folder / "tiny", max_position_embeddings=200_000)
    settings = {"model": "tiny", "speculative_config": NGRAM | {"disable_by_batch_size": 1}, "num_threads": 1}
    settings |= {"max_num_seqs": 2, "max_queue": 4, "allow_model_control": True, "shutdown_grace_seconds": 4}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings), encoding="utf-8")
    with Served(folder, "--config=config.yaml", f"--api-key={KEY}", openai=True) as served:
        served.expected = generate(served, text_input=words(EVERY_TOKEN), max_tokens=20, speculation="off")
        yield served


@pytest.fixture
def server(served):
    yield served
    wait_for(lambda: is_idle(served), seconds=10)
    answer = generate(served, text_input=words(EVERY_TOKEN), max_tokens=20, speculation="ngram")
    assert (answer["output_ids"], answer["gate_reason"]) == (served.expected["output_ids"], "")
    assert "Traceback" not in served.output


@pytest.fixture
def api(served):
    with openai.OpenAI(base_url=f"{served.openai}/v1", api_key=KEY, max_retries=0) as api:
        yield api


def is_idle(server):
    status = engine_status(server)
    return (status["running"], status["waiting"], status["free_blocks"]) == (0, 0, status["total_blocks"])


def in_flight(server):
    status = engine_status(server)
    return status["running"] + status["waiting"]


def health(server):
    try:
        return urlopen(f"{server.openai}/health", timeout=30).status
    except urllib.error.HTTPError as error:
        return error.code
    except OSError:
        return None


def test_the_api_key(server, api):
    assert (api.models.list().data[0].id, health(server)) == ("tiny", 200)
    with pytest.raises(openai.AuthenticationError) as caught:
        api.with_options(api_key="sk-other").completions.create(model="tiny", prompt="t1")
    assert caught.value.code == "invalid_api_key"


def test_the_backlog_has_a_bound(server, api):
    def first_chunk(stream):
        with suppress(Unavailable):
            return next(stream, "waited")
        return "refused"

    with Client(server.grpc) as client, ThreadPoolExecutor(30) as pool:
        streams = [client.stream("t1", **ENDLESS) for _ in range(30)]
        firsts = [pool.submit(first_chunk, stream) for stream in streams]
        try:
            wait_for(lambda: sum(first.done() for first in firsts) == 26)
            assert [first.result() for first in firsts if first.done()].count("refused") == 24
            with (
                grpcclient.InferenceServerClient(server.grpc) as grpc,
                pytest.raises(InferenceServerException) as caught,
            ):
                grpc.infer("ensemble", tensors(grpcclient, text_input="t1"))
            assert caught.value.status() == "StatusCode.UNAVAILABLE"
            body = {"inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["t1"]}]}
            assert post(server, "ensemble/infer", body)[0] == 503
            with pytest.raises(openai.InternalServerError, match=r"503.*queue"):
                api.completions.create(model="tiny", prompt="t1", stream=True)
        finally:
            for stream in streams:
                stream.cancel()


@pytest.mark.parametrize("protocol", ["grpc", "sse", "openai"])
def test_abandoned_requests_stop(server, protocol):
    """Each round drops one that decodes, one in its prefill and four that are queued."""

    def send(stack, client, prompt):
        if protocol != "openai":
            return stack.enter_context(client.stream(prompt, **ENDLESS))
        body = json.dumps({"model": "tiny", "prompt": prompt, **ENDLESS})
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}"
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", int(server.openai[17:]))))
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    with Client(f"http://{server.http}" if protocol == "sse" else server.grpc) as client:
        for _ in range(3):
            with ExitStack() as stack:
                for count, prompt in enumerate(["t1", LONG_PROMPT, *["t2"] * 4], 1):
                    send(stack, client, prompt)
                    wait_for(lambda count=count: in_flight(server) == count)
            wait_for(lambda: is_idle(server), seconds=10)


def test_a_stream_that_waits_is_not_harmed_by_anothers_leaving(server):
    with Client(f"http://{server.http}") as client, ExitStack() as running:
        for _ in range(2):
            next(running.enter_context(client.stream("t1", **ENDLESS)))
        staying = client.stream(words(EVERY_TOKEN), max_tokens=20)
        with client.stream("t1", **ENDLESS):
            wait_for(lambda: in_flight(server) == 4)
        wait_for(lambda: in_flight(server) == 3)  # although it was still queued
        running.close()
        chunks = list(staying)
    assert (len(chunks[0].token_ids), list(Response.join(chunks).token_ids)) == (
        1,
        server.expected["output_ids"],
    )


def test_a_deadline_ends_a_request_however_it_was_sent(server, api):
    answer = generate(server, "ensemble", text_input=LONG_PROMPT, timeout_seconds=0.3)
    assert "timeout: the answer was not complete after 0.3 s" in answer["error"]
    with Client(server.grpc) as client:
        with pytest.raises(RequestTimeout):
            client.generate("t1", timeout_seconds=0.3, **ENDLESS)
        with pytest.raises(InvalidRequest, match=r"timeout_seconds: .* 1800"):
            client.generate("t1", timeout_seconds=1801)
        with pytest.raises(InvalidRequest, match="prediction: a request holds at most"):
            client.generate("t1", prediction="x" * 2**22)
    options = {"model": "tiny", "prompt": "t1", "extra_body": ENDLESS | {"timeout_seconds": 0.5}}
    with pytest.raises(openai.InternalServerError, match="504"):
        api.completions.create(**options)
    with pytest.raises(openai.APIError, match="not complete"):
        list(api.completions.create(**options, stream=True))


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_client_that_does_not_read_blocks_nobody(server, protocol):
    """Its responses are over a megabyte."""
    with Client(server.grpc if protocol == "grpc" else f"http://{server.http}", timeout=100) as client:
        unread = client.stream(
            "t1", max_tokens=4000, speculation="off", prediction="t1", return_log_probs=True
        )
        wait_for(lambda: in_flight(server) == 1)
        assert (
            list(client.generate(words(EVERY_TOKEN), max_tokens=20).token_ids)
            == server.expected["output_ids"]
        )
        wait_for(lambda: is_idle(server), seconds=60)
        assert len(Response.join(unread).token_ids) == 4000


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_asyncio(server, protocol):
    url = server.grpc if protocol == "grpc" else f"http://{server.http}"

    async def use():
        async with AsyncClient(url) as client:
            answers = await asyncio.gather(*(client.generate(f"t{n}", max_tokens=9) for n in range(6)))
            task = asyncio.create_task(client.generate("t1", **ENDLESS))
            await asyncio.to_thread(wait_for, lambda: in_flight(server) == 1)
            task.cancel()  # the fixture sees that its work ends
            with pytest.raises(InvalidRequest, match="top_p"):
                await client.generate("t1", top_p=2)
            return answers, await client.info()

    answers, info = asyncio.run(use())
    with Client(url) as client:
        assert [each.text for each in answers] == [
            client.generate(f"t{n}", max_tokens=9).text for n in range(6)
        ]
        assert info == client.info()


def test_models_reload_under_traffic(server):
    stop, outcomes = threading.Event(), []

    def traffic():
        with Client(server.grpc, timeout=60) as client:
            while not stop.wait(0.02):
                try:
                    outcomes.append(list(client.generate(words(EVERY_TOKEN), max_tokens=20).token_ids))
                except Unavailable:
                    outcomes.append(None)

    def tokens_counted():
        text = urlopen(f"http://{server.metrics}/metrics").read().decode()
        return sum(
            map(float, re.findall(r"^specserve_generation_tokens_total\S* (\S+)$", text, re.MULTILINE))
        )

    with ThreadPoolExecutor(2) as pool:
        users = [pool.submit(traffic) for _ in range(2)]
        try:
            for model in ["spec_decode"] * 2 + ["engine"] + ["spec_decode"] * 2:
                for action in ("unload", "load"):
                    urlopen(
                        Request(f"http://{server.http}/v2/repository/models/{model}/{action}", b"{}"),
                        timeout=100,
                    )
                counts = [tokens_counted()]  # which start again from 0 at some point
                wait_for(lambda counts=counts: counts.append(tokens_counted()) or counts[-1] > counts[-2] > 0)
        finally:
            stop.set()
        for user in users:
            user.result()
    assert {str(each) for each in outcomes} == {"None", str(server.expected["output_ids"])}
    assert "Starting again" not in server.output


def test_a_killed_engine_fails_its_requests_and_the_server_recovers(server, api):
    with Client(server.grpc, timeout=60) as client:
        stream = client.stream("t1", **ENDLESS)
        chunks = api.completions.create(model="tiny", prompt="t1", stream=True, extra_body=ENDLESS)
        next(stream), next(chunks)
        family = psutil.Process(server.process.pid).children(recursive=True)
        next(each for each in family if "/engine/" in " ".join(each.cmdline())).kill()
        with pytest.raises(Unavailable):
            list(stream)
        with pytest.raises(openai.APIError):
            list(chunks)
        assert health(server) != 200
        wait_for(lambda: server.output.count("specserve is ready") == 2, seconds=200)
        assert "Starting again, because" in server.output
        assert (health(server), client.generate("t1", max_tokens=2).num_output_tokens) == (200, 2)


def test_sigterm_lets_streams_finish_for_the_grace_period(served, api):
    """Last, since it stops the server. The engine is held still, to keep the short stream open."""
    family = psutil.Process(served.process.pid).children(recursive=True)
    engine = next(each for each in family if "/engine/" in " ".join(each.cmdline()))
    with Client(served.grpc, timeout=60) as client:
        long = client.stream("t1", **ENDLESS)
        next(long)
        short = api.completions.create(model="tiny", prompt="t1", max_tokens=300, stream=True)
        os.kill(engine.pid, signal.SIGSTOP)
        assert health(served) == 200
        served.process.terminate()
        try:
            wait_for(lambda: health(served) == 503, seconds=3)
        finally:
            os.kill(engine.pid, signal.SIGCONT)
        with pytest.raises(Unavailable, match="shutting down"):
            client.generate("t1")
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(Unavailable, match="shutting down"):
            list(long)
    assert served.process.wait(30) == 0
    wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family))
