"""A Python-based Triton backend that takes the place of `tensorrtllm`, under the generated config.pbtxt."""

import json
import threading

import triton_python_backend_utils as pb_utils

from standin.shared_logits import RemoteLogits
from standin.simulator import Engine

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL


def to_response(outputs):
    return pb_utils.InferenceResponse([pb_utils.Tensor(*item) for item in outputs.items()])


class Backend:
    def initialize(self, args):
        self.config = json.loads(args["model_config"])
        self.parameters = {key: value["string_value"] for key, value in self.config["parameters"].items()}
        self.stops = {}
        self.load()

    def execute(self, requests):
        for request in requests:
            inputs = {tensor.name(): tensor.as_numpy().copy() for tensor in request.inputs()}
            sender, name = request.get_response_sender(), request.request_id()
            if "stop" in inputs and inputs["stop"].item():
                assert name, "Trying to stop a request but request ID is not provided"
                self.stops.get(name, threading.Event()).set()
                sender.send(flags=FINAL)
            else:
                assert {"output_ids", "sequence_length"} <= set(request.requested_output_names())
                self.stops[name] = threading.Event()
                self.start(name, inputs, sender)


class TritonPythonModel(Backend):
    def load(self):
        self.engine = Engine(self.parameters, RemoteLogits)

    def start(self, name, inputs, sender):
        threading.Thread(
            target=self._serve, args=(name, inputs, sender, self.stops[name]), daemon=True
        ).start()

    def _serve(self, name, inputs, sender, stop):
        try:
            for outputs in self.engine.respond(inputs, stop.is_set):
                sender.send(to_response(outputs))
            sender.send(flags=FINAL)
        except Exception as error:
            sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError(repr(error))), flags=FINAL)
        finally:
            self.stops.pop(name, None)
