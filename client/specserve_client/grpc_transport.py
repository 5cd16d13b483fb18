"""Speaks gRPC, on tritonclient's service stubs.

`InferenceServerClient` allows one stream at a time, and cancels only the whole of it. With a stream for each
request on one channel, threads can share a client and cancel their own requests.
"""

import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import InferResult, service_pb2, service_pb2_grpc
from tritonclient.utils import serialize_byte_tensor, triton_to_np_dtype

from specserve_client.errors import InvalidRequest, ServerError, Unavailable, from_message
from specserve_client.messages import DATATYPES, MODEL, Tensors

# By default gRPC waits up to two minutes before it tries a server again that was down.
_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 1000)]
_FINAL = "triton_final_response"
_CLOSING_SECONDS = 1


class GrpcTransport:
    def __init__(self, address: str, headers: dict[str, str]) -> None:
        self._address = address
        self._metadata = list(headers.items())
        self._channel = grpc.insecure_channel(address, options=_OPTIONS)
        self._stub = service_pb2_grpc.GRPCInferenceServiceStub(self._channel)

    def send(self, inputs: Tensors, timeout: float | None) -> "GrpcCall":
        request = service_pb2.ModelInferRequest(model_name=MODEL)
        for name, values in inputs.items():
            array = np.array([values], triton_to_np_dtype(DATATYPES[name]))
            request.inputs.add(name=name, datatype=DATATYPES[name], shape=array.shape)
            request.raw_input_contents.append(
                serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()
            )
        return GrpcCall(self._stub.ModelStreamInfer(iter([request]), metadata=self._metadata), self._address)

    def close(self) -> None:
        self._channel.close()


class GrpcCall:
    def __init__(self, responses: Any, address: str) -> None:
        self._responses = responses
        self._address = address

    def __iter__(self) -> Iterator[Tensors]:
        try:
            for response in self._responses:
                if response.error_message or response.infer_response.parameters[_FINAL].bool_param:
                    self._read_to_end()
                if response.error_message:
                    raise from_message(response.error_message)
                result = InferResult(response.infer_response)
                yield {
                    output.name: _to_list(result.as_numpy(output.name))
                    for output in response.infer_response.outputs
                }
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                raise Unavailable(f"no gRPC server answers at {self._address}: {error.details()}") from None
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise from_message(error.details()) from None
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                raise InvalidRequest("", f"the request is too large: {error.details()}") from None
            raise ServerError(f"{error.code().name}: {error.details()}") from None

    def cancel(self) -> None:
        self._responses.cancel()

    def _read_to_end(self) -> None:
        """Triton 2.51 never frees a stream that is cancelled before it has closed it, which leaks 8 KB."""
        timer = threading.Timer(_CLOSING_SECONDS, self.cancel)
        timer.start()
        with suppress(grpc.RpcError):  # The answer is complete, so an error no longer matters.
            for _ in self._responses:
                pass
        timer.cancel()


def _to_list(array: Any) -> list[Any]:
    return [item.decode() if isinstance(item, bytes) else item for item in array.ravel().tolist()]
