"""Calls to a server as stock clients make them, without this project's client."""

import json
import os
import queue
import urllib.error
import urllib.request
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import tritonclient.grpc as grpcclient
from tritonclient.utils import np_to_triton_dtype

DTYPES = {bool: np.bool_, int: np.int32, float: np.float32}


def authorization():
    """The key that this project's client would send."""
    return {"authorization": f"Bearer {key}"} if (key := os.environ.get("SPECSERVE_API_KEY")) else {}


def tensors(module, **values):
    """Inputs for tritonclient.grpc or tritonclient.http, each [1, n]."""
    inputs = []
    for name, value in values.items():
        items = value if isinstance(value, list) else [value]
        array = np.array([items], np.uint64 if name == "seed" else DTYPES.get(type(items[0]), object))
        inputs.append(module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array)
    return inputs


def grpc_stream(server, model="spec_decode", outputs=None, **values):
    """Every result or error, up to the server's closing of the stream."""
    received = queue.SimpleQueue()
    with grpcclient.InferenceServerClient(server.grpc) as client:
        client.start_stream(
            lambda result, error: received.put(error or result), stream_timeout=120, headers=authorization()
        )
        wanted = outputs and [grpcclient.InferRequestedOutput(name) for name in outputs]
        inputs = tensors(grpcclient, **values)
        client.async_stream_infer(model, inputs, outputs=wanted, enable_empty_final_response=True)
        client.stop_stream()
    return [received.get() for _ in range(received.qsize())]


def post(server, route, body):
    request = urllib.request.Request(
        f"http://{server.http}/v2/models/{route}", json.dumps(body).encode(), authorization()
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=120
        ) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def send(address, path, body=None, headers=None, source="127.0.0.1"):
    """Any HTTP request. Returns the status and the text."""
    connection = HTTPConnection(address.removeprefix("http://"), timeout=120, source_address=(source, 0))
    with closing(connection):
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        response = connection.getresponse()
        return response.status, response.read().decode()


def generate(server, model="spec_decode", **body):
    status, text = post(server, f"{model}/generate", body)
    return {"status": status, **json.loads(text)}


def events(server, **body):
    _, text = post(server, "spec_decode/generate_stream", {"stream": True, **body})
    return [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n") if event]


def command_engine(server, command):
    """Its result or its error."""
    return grpc_stream(SimpleNamespace(grpc=server.folder.grpc_address), "engine", command=command)[0]


def engine_status(server):
    return json.loads(command_engine(server, '{"action": "inspect"}').as_numpy("reply").item())["status"]
