"""Limits and faults under real Triton. One small server takes them all, and must serve after each."""

import asyncio
import json
import os
import queue
import re
import signal
import socket
import threading
import time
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
from wire import authorization, engine_status, generate, post, send, tensors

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
    with (
        Served(folder, "--config=config.yaml", f"--api-key={KEY}", openai=True) as served,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("SPECSERVE_API_KEY", KEY)  # for the clients
        served.config = folder / "config.yaml"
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


@pytest.mark.parametrize("key", ["", "sk-other"])
def test_no_port_generates_without_the_key(server, monkeypatch, key):
    monkeypatch.setenv("SPECSERVE_API_KEY", key)
    for url in (server.grpc, f"http://{server.http}"):
        with Client(url) as client, pytest.raises(InvalidRequest, match="api_key: "):
            client.generate("t1")
    assert {post(server, f"ensemble/{route}", {})[0] for route in ("infer", "generate")} == {401}
    with grpcclient.InferenceServerClient(server.grpc) as grpc:
        for call in (
            lambda: grpc.infer("ensemble", tensors(grpcclient, text_input="t1"), headers=authorization()),
            lambda: grpc.unload_model("engine", headers=authorization()),
        ):
            with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                call()
        assert grpc.is_server_ready()
    assert urlopen(f"http://{server.http}/v2/health/ready").status == 200
    assert b"specserve_requests_running" in urlopen(f"http://{server.metrics}/metrics").read()


def test_a_prefix_is_reused_only_within_one_scope(server):
    prompt = "t7 t9 " * 50

    def by_openai(source="127.0.0.1", headers=(), **fields):
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 1, **fields}
        usage = json.loads(
            send(server.openai, "/v1/completions", body, authorization() | dict(headers), source)[1]
        )["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def by_triton(**inputs):
        return generate(server, text_input=prompt, max_tokens=1, **inputs)["num_cached_tokens"]

    with Client(server.grpc) as one, Client(server.grpc) as other:
        scopes = [
            lambda: by_openai("127.0.0.2"),
            lambda: by_openai(headers={"X-Forwarded-For": "127.0.0.2"}),
            by_openai,
            *(
                lambda name=name: by_openai(**{name: "ana"})
                for name in ("user", "safety_identifier", "prompt_cache_key", "cache_salt")
            ),
            lambda: by_openai(user="bo"),
            lambda: by_triton(cache_salt="ana"),
            lambda: one.generate(prompt, max_tokens=1).num_cached_tokens,
            lambda: other.generate(prompt, max_tokens=1).num_cached_tokens,
        ]
        assert [(ask(), ask() > 0) for ask in scopes] == [(0, True)] * len(scopes)
    assert [by_triton(), by_triton()] == [0, 0]


def test_model_control_loads_no_configuration_of_a_clients(server):
    request = Request(f"http://{server.http}/v2/repository/models/relay/load", headers=authorization())
    with pytest.raises(urllib.error.HTTPError, match="400"):
        urlopen(request, b'{"parameters": {"config": "{}"}}')
    with (
        grpcclient.InferenceServerClient(server.grpc) as grpc,
        pytest.raises(InferenceServerException, match="config: unknown parameter"),
    ):
        grpc.load_model("relay", config="{}", headers=authorization())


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
                grpc.infer("ensemble", tensors(grpcclient, text_input="t1"), headers=authorization())
            assert caught.value.status() == "StatusCode.UNAVAILABLE"
            body = {"inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["t1"]}]}
            assert post(server, "ensemble/infer", body)[0] == 503
            with pytest.raises(openai.InternalServerError, match=r"503.*queue"):
                api.completions.create(model="tiny", prompt="t1", stream=True)
        finally:
            for stream in streams:
                stream.cancel()


@pytest.mark.parametrize("protocol", ["grpc", "sse", "openai", "spec_decode", "ensemble", "unary grpc"])
def test_abandoned_requests_stop(server, protocol):
    """Each round drops one that decodes, one in its prefill and four that are queued."""

    def open_one(stack, client, prompt):
        if protocol in ("grpc", "sse"):
            return stack.enter_context(client.stream(prompt, **ENDLESS))
        if protocol == "unary grpc":
            grpc = stack.enter_context(grpcclient.InferenceServerClient(server.grpc))
            inputs = tensors(grpcclient, text_input=prompt, **ENDLESS)
            call = grpc.async_infer("ensemble", inputs, lambda **_: None, headers=authorization())
            return stack.callback(call.cancel)
        address, path, values = server.http, f"/v2/models/{protocol}/generate", {"text_input": prompt}
        if protocol == "openai":
            address, path, values = server.openai, "/v1/completions", {"model": "tiny", "prompt": prompt}
        body = json.dumps(values | ENDLESS)
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}"
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", int(address.split(":")[-1]))))
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    with Client(f"http://{server.http}" if protocol == "sse" else server.grpc) as client:
        for _ in range(2):
            with ExitStack() as stack:
                for count, prompt in enumerate(["t1", LONG_PROMPT, *["t2"] * 4], 1):
                    open_one(stack, client, prompt)
                    wait_for(lambda count=count: in_flight(server) == count)
            wait_for(lambda: is_idle(server), seconds=10)


def test_requests_pipelined_on_one_stream_are_refused_before_they_get_a_thread(server):
    received, stub, threads = queue.SimpleQueue(), server.child("/spec_decode/"), []
    before = stub.num_threads()
    with grpcclient.InferenceServerClient(server.grpc) as grpc:
        grpc.start_stream(lambda result, error: received.put(error or result), headers=authorization())
        inputs = tensors(grpcclient, text_input="t1 " * 3000, **ENDLESS)
        for _ in range(1000):
            grpc.async_stream_infer("spec_decode", inputs)
        wait_for(lambda: threads.append(stub.num_threads()) or received.qsize() == 994, seconds=60)
        assert {received.get().message()[:30] for _ in range(994)} == {"unavailable: the queue is full"}
        grpc.stop_stream(cancel_requests=True)
    assert max(threads) <= before + 6 + 3  # one for each place, and the tokenisers


def test_one_stream_may_mix_models_and_bad_versions(server):
    """Triton 2.51 aborts within a few such streams, if they reach it as they are."""
    inputs, received = tensors(grpcclient, text_input="t1", max_tokens=1), queue.SimpleQueue()
    kinds = [("spec_decode", ""), ("ensemble", ""), ("spec_decode", "2")]
    for _ in range(15):
        with grpcclient.InferenceServerClient(server.grpc) as grpc:
            grpc.start_stream(lambda result, error: received.put(error or result), headers=authorization())
            for model, version in kinds * 20:
                grpc.async_stream_infer(model, inputs, version)
    assert (received.qsize(), "Starting again" in server.output) == (15 * 60, False)


def test_a_stream_has_the_ensembles_answers_in_order(server):
    ids = []
    with grpcclient.InferenceServerClient(server.grpc) as grpc:
        grpc.start_stream(lambda result, error: ids.append(result.get_response().id), headers=authorization())
        for count in (200, 1):
            inputs = tensors(grpcclient, text_input="t1", max_tokens=count)
            grpc.async_stream_infer("ensemble", inputs, request_id=str(count))
    assert ids == ["200", "1"]


def test_refused_messages_do_not_stay_in_memory(server):
    proxy, inputs = (
        server.child("specserve.proxy"),
        tensors(grpcclient, text_input="t1", typo="x" * 4_000_000),
    )
    before = proxy.memory_info().rss
    with grpcclient.InferenceServerClient(server.grpc) as grpc:
        for _ in range(30):
            with pytest.raises(InferenceServerException, match="typo: unknown input"):
                grpc.infer("ensemble", inputs, headers=authorization())
    assert proxy.memory_info().rss - before < 50 * 2**20


def test_streams_that_are_cancelled_at_once_leave_the_places_free(server):
    with Client(server.grpc) as client:
        for number in range(200):
            stream = client.stream("t1 " * 3000, **ENDLESS)
            time.sleep(number % 4 / 500)
            stream.cancel()
        wait_for(lambda: is_idle(server) and not any(server.folder.cancelled.iterdir()), seconds=10)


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
                        Request(
                            f"http://{server.http}/v2/repository/models/{model}/{action}",
                            b"{}",
                            authorization(),
                        ),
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


def test_a_killed_engine_fails_its_requests_and_the_server_recovers_with_its_last_good_settings(server, api):
    first = server.config.read_text(encoding="utf-8")
    for more, logged in (
        ("speculation: off", "reloaded"),
        ("speculation: off\nspeculatoin: on", "is ignored"),
    ):
        server.config.write_text(first + more, encoding="utf-8")
        wait_for(lambda logged=logged: logged in server.output)
    with Client(server.grpc, timeout=60) as client:
        stream = client.stream("t1", **ENDLESS)
        chunks = api.completions.create(model="tiny", prompt="t1", stream=True, extra_body=ENDLESS)
        next(stream), next(chunks)
        server.child("/engine/").kill()
        with pytest.raises(Unavailable):
            list(stream)
        with pytest.raises(openai.APIError):
            list(chunks)
        wait_for(lambda: health(server) != 200, seconds=2)  # The streams learn of it before the launcher.
        wait_for(lambda: server.output.count("specserve is ready") == 2, seconds=200)
        assert "Starting again, because" in server.output
        assert (health(server), client.generate("t1", max_tokens=2).num_output_tokens) == (200, 2)
        assert client.generate(words(EVERY_TOKEN), max_tokens=20).gate_reason == "operator"
        server.config.write_text(first, encoding="utf-8")
        wait_for(lambda: server.output.count("Configuration reloaded") == 2)


def test_sigterm_lets_streams_finish_for_the_grace_period(served, api):
    """Last, since it stops the server. The engine is held still, to keep the short stream open."""
    family = psutil.Process(served.process.pid).children(recursive=True)
    engine = served.child("/engine/")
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
