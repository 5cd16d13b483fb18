"""What strangers can send to a server's ports. The server must refuse it, and stay up."""

import gzip
import json
import random
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from tritonclient.utils import InferenceServerException

from mutation import mutate
from specserve_client import Client, InvalidRequest
from support import LOOP, MEDIUM
from wire import generate, grpc_stream, send, tensors

GENERATE, INFER = "/v2/models/spec_decode/generate", "/v2/models/ensemble/infer"
FORM = {"Content-Type": "application/x-www-form-urlencoded"}
TEXT = {"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["Hi"]}
LIMIT = {"name": "max_tokens", "datatype": "INT32", "shape": [1, 1], "data": [1]}


@pytest.fixture(autouse=True)
def survives(server):
    triton = server.child("tritonserver")
    yield
    assert generate(server, text_input=LOOP, max_tokens=1)["text_output"] == " blue"
    assert server.child("tritonserver") == triton


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        (GENERATE, lambda: {"text_input": "x" * 5_000_000}, FORM, 413, "holds at most"),
        (GENERATE, lambda: {"text_input": "x" * 4_000_000}, FORM, 400, "max_model_len"),
        (GENERATE, lambda: (b"x" * 50_000 for _ in range(200)), FORM, 413, "holds at most"),
        (GENERATE, lambda: gzip.compress(bytes(10**7)), {"Content-Encoding": "gzip"}, 413, "holds at most"),
        (GENERATE, lambda: b"{}", {"Content-Encoding": "gzip"}, 400, "not gzip"),
        (GENERATE, lambda: b'{"text_input": ' + b"[" * 100_000, {}, 400, "not valid JSON"),
        (GENERATE, lambda: {"text_input": "a", "stop_words": [[]] * 900_000}, {}, 400, "values"),
        (GENERATE, lambda: {"text_input": "a", "max_tokens": 2**32 + 3}, {}, 400, "max_tokens: "),
        (GENERATE, lambda: {"text_input": "a", "temperature": "hot"}, {}, 400, "temperature: "),
        (INFER, lambda: {"inputs": [TEXT, LIMIT | {"shape": [1, 2**40]}]}, {}, 400, "max_tokens: "),
        (INFER, lambda: {"inputs": [TEXT]}, {"Inference-Header-Content-Length": "-5"}, 400, "Length: "),
        (INFER, lambda: {"inputs": [TEXT], "parameters": {"priority": "x"}}, {}, 400, "priority should"),
        (INFER, lambda: {"inputs": [LIMIT]}, {}, 400, "text_input: is required"),
        ("/v2/health/ready", lambda: b"x" * 5_000_000, FORM, 405, "not served"),
        ("/v2/repository/index", lambda: b"x" * 5_000_000, FORM, 200, "spec_decode"),
    ],
)
def test_a_body_of_any_size_and_type(server, path, body, headers, status, cause):
    answer = send(server.http, path, body(), headers)
    assert (answer[0], cause in answer[1]) == (status, True), answer


def test_a_large_request_to_the_other_ports(server):
    assert send(server.metrics, "/metrics", b"x" * 5_000_000, FORM)[0] == 405
    assert send(server.openai, "/v1/completions", b"x" * 5_000_000, FORM)[0] == 413
    with Client(server.grpc) as client, pytest.raises(InvalidRequest, match="too large"):
        client.generate("x" * 5_000_000)


def test_a_prompt_of_too_many_words_never_reaches_triton(server):
    def received():
        """The engine is left out, since the server asks it for its status all the time."""
        return [send(server.http, f"/v2/models/{name}/stats") for name in ("spec_decode", "ensemble")]

    words, cause = "word 1 " * 20_000, "text_input: 140000 characters cannot fit the context of"
    before = received()
    assert [status for status, _ in before] == [200, 200]
    assert cause in generate(server, text_input=words)["error"]
    assert cause in send(server.http, INFER, {"inputs": [TEXT | {"data": [words]}]})[1]
    assert cause in str(grpc_stream(server, text_input=words)[0])
    refused = pytest.raises(InferenceServerException, match=cause)
    with httpclient.InferenceServerClient(server.http) as client, refused:
        client.infer("ensemble", tensors(httpclient, text_input=words))
    assert received() == before
    assert len(json.loads(generate(server, text_input=words, tokenize=True)["text_output"])["ids"]) > 40_000


def test_internal_models_and_tritons_settings_are_out_of_reach(server):
    for model in ("engine", "relay", "%65ngine", "spec_decode/../engine"):
        assert send(server.http, f"/v2/models/{model}/generate", {"command": "{}"})[0] in (400, 404)
    for path in (
        "logging",
        "trace/setting",
        "models/ensemble/trace/setting",
        "repository/models/engine/unload",
    ):
        assert send(server.http, f"/v2/{path}", {"log_verbose_level": 1})[0] == 404
    assert send(server.http, "/v2/systemsharedmemory/region/a/register", {"key": "/a"})[0] == 404
    (error,) = grpc_stream(server, "engine", command='{"action": "inspect"}')
    assert "'engine' takes no requests" in error.message()
    with grpcclient.InferenceServerClient(server.grpc) as client:
        with pytest.raises(InferenceServerException, match="'relay' takes no requests"):
            client.infer("relay", tensors(grpcclient, text_input="Hi"))
        for call in (
            lambda: client.update_log_settings({"log_verbose_level": 1}),
            lambda: client.update_trace_settings(settings={"trace_rate": "1"}),
            lambda: client.register_system_shared_memory("a", "/a", 8),
            lambda: client.unload_model("engine"),
        ):
            with pytest.raises(InferenceServerException, match="PERMISSION_DENIED"):
                call()


@pytest.mark.parametrize("module", [grpcclient, httpclient])
def test_stock_clients_can_still_ask_and_compress(server, module):
    is_grpc = module is grpcclient
    with module.InferenceServerClient(server.grpc if is_grpc else server.http) as client:
        assert (client.is_server_live(), client.is_model_ready("ensemble", "1")) == (True, True)
        assert not client.is_model_ready("none_such")
        assert "triton" in str(client.get_server_metadata())
        for ask in (client.get_model_metadata, client.get_model_config, client.get_inference_statistics):
            assert "spec_decode" in str(ask("spec_decode"))
        assert "ensemble" in str(client.get_inference_statistics())
        assert "ensemble" in str(client.get_model_repository_index())
        packing = {"request_compression_algorithm": "deflate", "response_compression_algorithm": "gzip"}
        result = client.infer(
            "ensemble",
            tensors(module, text_input=LOOP, max_tokens=1, stop_words=["x", "y"]),
            outputs=[module.InferRequestedOutput("text_output")],
            request_id="mine",
            priority=1,
            **{"compression_algorithm": "gzip"} if is_grpc else packing,
        )
    assert result.as_numpy("text_output").tolist() == [b" blue"]
    assert (result.get_response().id if is_grpc else result.get_response()["id"]) == "mine"


@pytest.mark.parametrize("inputs", [{"top_p": 2.0}, {"temprature": 1.0}])
def test_a_stream_may_ask_for_errors_as_status_codes(server, inputs):
    errors = []
    with grpcclient.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: errors.append(error), headers={"triton_grpc_error": "true"})
        client.async_stream_infer("spec_decode", tensors(grpcclient, text_input="Hi", **inputs))
    assert [error.status() for error in errors] == ["StatusCode.INVALID_ARGUMENT"]


@pytest.mark.parametrize(
    ("headers", "is_served"),
    [
        ({"Origin": "https://shop.example", "Host": "shop.example"}, False),
        ({"Origin": "https://shop.example"}, False),
        ({"Origin": "http://localhost:3000"}, False),
        ({"Origin": "null"}, False),
        ({"Host": "rebound.example:9000"}, False),
        ({"Host": "localhost.rebound.example"}, False),
        ({"Host": "localhost:1"}, True),
        ({"Host": "host.docker.internal:9000"}, True),
        ({"Origin": "vscode-webview://an-editor"}, True),
    ],
)
def test_a_web_page_cannot_use_a_server_without_a_key(server, headers, is_served):
    headers |= {"Content-Type": "text/plain"}
    answers = [
        send(server.openai, "/v1/completions", {"model": MEDIUM, "prompt": "Hi", "max_tokens": 1}, headers),
        send(server.http, GENERATE, {"text_input": "Hi", "max_tokens": 1}, headers),
        send(server.metrics, "/metrics", None, headers),
    ]
    assert [status for status, _ in answers] == [200 if is_served else 403] * 3


def test_a_crowd_of_chats_is_served_or_refused_while_health_answers(server):
    body = {"model": MEDIUM, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    with ThreadPoolExecutor(150) as pool:
        chats = [pool.submit(send, server.openai, "/v1/chat/completions", body) for _ in range(150)]
        assert send(server.openai, "/health")[0] == 200
    assert {chat.result()[0] for chat in chats} == {200, 503}


def test_mutated_requests_get_an_answer_or_a_refusal(server):
    rng = random.Random(0)
    words = {"name": "stop_words", "datatype": "BYTES", "shape": [1, 2], "data": [["a", "b"]]}
    bodies = {
        GENERATE: {"text_input": "Hi", "seed": 1, "stop_words": ["a"], "parameters": {"top_p": 0.5}},
        INFER: {"id": "a", "inputs": [TEXT, words], "outputs": [{"name": "text_output"}], "parameters": {}},
    }
    statuses = set()
    for _ in range(400):
        path = rng.choice(list(bodies))
        body = mutate(bodies[path], rng)
        if isinstance(body, dict) and path == GENERATE:
            body |= {"max_tokens": 1}
        elif isinstance(body, dict) and isinstance(body.get("inputs"), list):
            body["inputs"].append(LIMIT)
        status, text = send(server.http, path, json.dumps(body))
        assert status in (200, 400), (body, text)
        statuses.add(status)
    assert statuses == {200, 400}

    request = grpcclient.service_pb2.ModelInferRequest(model_name="ensemble", model_version="1")
    for tensor in tensors(grpcclient, text_input="Hi", stop_words=["a", "b"], timeout_seconds=0.02):
        request.inputs.append(tensor._get_tensor())
        request.raw_input_contents.append(tensor._get_content())
    codes = set()
    with grpc.insecure_channel(server.grpc) as channel:
        for _ in range(400):
            data = np.frombuffer(request.SerializeToString(), np.uint8).copy()
            data[rng.randrange(len(data) - 4)] = rng.choice([0, 1, 2, 127, 255, rng.randrange(256)])
            call = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer").future(data.tobytes())
            codes.add("timeout" if "timeout: " in (call.details() or "") else call.code().name)
    assert {"INVALID_ARGUMENT"} < codes <= {"INVALID_ARGUMENT", "NOT_FOUND", "OK", "timeout"}
