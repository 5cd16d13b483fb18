"""Keeps one client's cached prefixes from another's, although NVIDIA's Triton backend takes no cache salt.

The key of each block of its KV cache holds the request's LoRA task id. An engine that was built without
LoRA, as ours are, uses that id for nothing else and wants no weights with it. So the id can carry the salt.
This follows NVIDIA's source near 1.2.1, and has not been seen on a GPU.
"""

import hashlib
from pathlib import Path

import numpy as np

from specserve.trtllm.manifest import triton_model
from specserve.trtllm.tensors import Tensors

_INPUT = "lora_task_id"
DECLARATION = (
    f'input {{ name: "{_INPUT}", data_type: TYPE_UINT64, dims: [1], '
    "reshape: { shape: [] }, optional: true }\n"
)


def scope_inputs(cache_salt: str) -> Tensors:
    if not cache_salt:
        return {}
    digest = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).digest()
    return {_INPUT: np.array([[int.from_bytes(digest[:8])]], np.uint64)}


def declare_scope(repository: Path) -> None:
    """Adds the input to the engines' models of an earlier build, since Triton refuses an undeclared one."""
    for path in repository.glob(f"{triton_model('*')}/config.pbtxt"):
        text = path.read_bytes()
        if f'"{_INPUT}"'.encode() not in text:
            path.chmod(0o644)  # A copy of a read-only file is read-only too.
            path.write_bytes(text + b"\n" + DECLARATION.encode())
