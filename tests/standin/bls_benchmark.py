"""What the BLS itself costs on the TensorRT-LLM runtime, under real Triton, with engines that only wait.

    PYTHONPATH=tests .venv/bin/python -m standin.bls_benchmark

These are figures of the BLS and of this machine's cores, not of a GPU.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from specserve.trtllm import tensors
from specserve_client import Client
from standin.machine import Machine
from support import NGRAM, save_tiny, words

WIDTH, STEP_MS, ROUNDS = 128256, 8, 5
TEXT = list(range(10, 3010))
COPYING, NO_MATCH = [1, *TEXT, *TEXT[:999]], [2, *range(10, 4009)]  # 4,000 tokens each; see timed_backend.py


def message(model, arrays):
    request = service_pb2.ModelInferRequest(model_name=model)
    for name, array in arrays.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(
            serialize_byte_tensor(array).item() if array.dtype == object else array.tobytes()
        )
    return request


def throughput(stub, request, streams, count):
    """Tokens/s. Both sides are read by the same bare gRPC code, which parses no tensor."""

    def read(_):
        assert not any(response.error_message for response in stub.ModelStreamInfer(iter([request])))

    with ThreadPoolExecutor(streams) as pool:
        began = time.perf_counter()
        list(pool.map(read, range(streams)))
        return streams * count / (time.perf_counter() - began)


def compare_streams(served, count=250):
    # Clients cannot call an engine, so both sides are read from Triton's own socket.
    stub = service_pb2_grpc.GRPCInferenceServiceStub(grpc.insecure_channel(served.folder.grpc_address))
    direct = message("tensorrt_llm_target", tensors.generate(np.array(NO_MATCH[:32], np.int32), count, True))
    inputs = {"text_input": words(NO_MATCH[:32]), "speculation": "off"}
    arrays = {name: np.array([[text]], object) for name, text in inputs.items()}
    arrays |= {"max_tokens": np.array([[count]], np.int32), "stream": np.array([[True]])}
    for streams in (8, 16, 20, 32):
        pairs = [
            [throughput(stub, each, streams, count) for each in (direct, message("spec_decode", arrays))]
            for _ in range(ROUNDS)
        ]
        engine, bls = np.median(pairs, axis=0)
        ratios = sorted(b / e for e, b in pairs)
        print(
            f"{streams:2} streams: engine {engine:4.0f}, BLS {bls:4.0f} tokens/s; "
            f"ratio {np.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


def compare_lookup(served, count=400):
    def run(prompt, **options):
        began = time.perf_counter()
        answer = client.generate(words(prompt), max_tokens=count, **options)
        assert answer.num_output_tokens == count
        return time.perf_counter() - began, answer

    with Client(served.grpc) as client:
        for name, prompt, options in (
            ("copying", COPYING, {}),
            ("copying, sampled", COPYING, {"temperature": 0.5}),
            ("no match", NO_MATCH, {}),
        ):
            ratios, costs = [], []
            for _ in range(ROUNDS):
                (plain, expected), (drafted, answer) = (
                    run(prompt, speculation=method, **options) for method in ("off", "ngram")
                )
                assert answer.token_ids == expected.token_ids
                ratios.append(plain / drafted)
                costs.append(1e3 * drafted / answer.num_target_passes - STEP_MS)
            print(
                f"{name}: lookup is {np.median(ratios):.2f}x plain, with {answer.tokens_per_pass:.1f} tokens "
                f"a pass and {np.median(costs):.1f} ms a pass beyond the engine's {STEP_MS}"
            )


def main():
    with tempfile.TemporaryDirectory() as name:
        vocabulary = {f"t{token}": token for token in range(WIDTH)}
        model = save_tiny(
            Path(name, "model"), vocabulary=vocabulary, vocab_size=WIDTH, max_position_embeddings=8192
        )
        machine = Machine(Path(name, "machine"), backend="timed_backend")
        with machine.build_and_serve(model=model, speculative_config=NGRAM, max_num_seqs=64) as served:
            compare_streams(served)
            compare_lookup(served)


if __name__ == "__main__":
    main()
