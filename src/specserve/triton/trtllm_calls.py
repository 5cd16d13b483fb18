"""Lets the TensorRT-LLM runtime reach its engines from inside the BLS."""

from collections.abc import Iterator

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor, triton_to_np_dtype

from specserve.core.config import Config
from specserve.core.errors import SpecserveError, Unavailable
from specserve.triton.stub import call
from specserve.triton.wire import RunFolder
from specserve.trtllm.tensors import Tensors


class EngineCalls:
    """A round is a BLS call. A stream cannot be one (see `stub.call`), so it uses this Triton's gRPC port."""

    def __init__(self, config: Config) -> None:
        folder = RunFolder.find()
        address = folder.grpc_address if folder else f"{config.reachable_host}:{config.grpc_port}"
        self._channel = grpc.insecure_channel(address, options=[("grpc.enable_http_proxy", 0)])
        self._service = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def __call__(self, model: str, inputs: Tensors, outputs: list[str], request_id: str) -> Iterator[Tensors]:
        if inputs["streaming"].item():
            yield from self._stream(model, inputs, outputs, request_id)
        elif response := call(model, inputs, outputs, request_id):
            yield response

    def _stream(self, model: str, inputs: Tensors, outputs: list[str], request_id: str) -> Iterator[Tensors]:
        request = service_pb2.ModelInferRequest(model_name=model, id=request_id)
        for name, array in inputs.items():
            request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
            raw = serialize_byte_tensor(array).item() if array.dtype == np.object_ else array.tobytes()
            request.raw_input_contents.append(raw)
        for name in outputs:
            request.outputs.add(name=name)
        try:
            for message in self._service.ModelStreamInfer(iter([request])):
                if message.error_message:
                    raise SpecserveError(message.error_message)
                response = message.infer_response
                if response.outputs:
                    yield {
                        tensor.name: np.frombuffer(raw, triton_to_np_dtype(tensor.datatype))
                        for tensor, raw in zip(response.outputs, response.raw_output_contents, strict=True)
                    }
        except grpc.RpcError as error:
            raise Unavailable(f"the stream from {model} broke: {error.details()}") from None
