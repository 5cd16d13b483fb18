"""Calls to a server as stock clients make them, without this project's client."""

import json
import queue
import urllib.error
import urllib.request

import numpy as np
import tritonclient.grpc as grpcclient
from tritonclient.utils import np_to_triton_dtype

DTYPES = {bool: np.bool_, int: np.int32, float: np.float32}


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
        client.start_stream(lambda result, error: received.put(error or result), stream_timeout=120)
        wanted = outputs and [grpcclient.InferRequestedOutput(name) for name in outputs]
        inputs = tensors(grpcclient, **values)
        client.async_stream_infer(model, inputs, outputs=wanted, enable_empty_final_response=True)
        client.stop_stream()
    return [received.get() for _ in range(received.qsize())]


def post(server, route, body):
    request = urllib.request.Request(f"http://{server.http}/v2/models/{route}", json.dumps(body).encode())
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=120
        ) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def generate(server, model="spec_decode", **body):
    status, text = post(server, f"{model}/generate", body)
    return {"status": status, **json.loads(text)}


def events(server, **body):
    _, text = post(server, "spec_decode/generate_stream", {"stream": True, **body})
    return [json.loads(event.removeprefix("data: ")) for event in text.split("\n\n") if event]


def engine_status(server):
    return json.loads(generate(server, "engine", command='{"action": "inspect"}')["reply"])["status"]
