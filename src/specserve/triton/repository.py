"""Derives the model repository from `tensors.py`. `scripts/generate.py` writes it to model_repo/."""

from collections.abc import Mapping
from pathlib import Path

from specserve.triton.tensors import ENGINE, ENSEMBLE, INPUTS, OUTPUTS, RELAY, SPEC_DECODE, Tensor

_HEADER = "# Written by specserve.triton.repository. Do not edit.\n"


def files() -> dict[str, str]:
    """Returns the native runtime's repository, as each file's text by its path."""
    tensors = _tensors("input", {"command": Tensor("STRING")}, required="command")
    tensors += _tensors("output", {"reply": Tensor("STRING")})
    engine = _python_model(ENGINE, "Internal: the native engine.", "engine_model", tensors, decoupled=True)
    return front_files() | engine


def front_files() -> dict[str, str]:
    """Returns the models that clients call, which are the same for every runtime."""
    front = _tensors("input", INPUTS) + _tensors("output", OUTPUTS)
    return {
        **_python_model(SPEC_DECODE, "Text in, text out.", "spec_decode", front, decoupled=True),
        **_python_model(RELAY, f"Internal: the one step of `{ENSEMBLE}`.", "relay", front, decoupled=False),
        f"{ENSEMBLE}/config.pbtxt": _ensemble(front),
        f"{ENSEMBLE}/1/README.md": "Triton needs a version folder even for an ensemble.\n",
    }


def _python_model(name: str, purpose: str, module: str, tensors: str, decoupled: bool) -> dict[str, str]:
    return {
        f"{name}/config.pbtxt": (
            f'{_HEADER}# {purpose}\nname: "{name}"\nbackend: "python"\nmax_batch_size: 1\n'
            f"model_transaction_policy {{ decoupled: {str(decoupled).lower()} }}\n"
            f"instance_group [{{ count: 1, kind: KIND_CPU }}]\n{tensors}"
        ),
        f"{name}/1/model.py": (
            f'from specserve.triton.{module} import TritonPythonModel\n\n__all__ = ["TritonPythonModel"]\n'
        ),
    }


def _ensemble(tensors: str) -> str:
    maps = "".join(
        f'    {side}_map {{ key: "{name}", value: "{name}" }}\n'
        for side, names in (("input", INPUTS), ("output", OUTPUTS))
        for name in names
    )
    return (
        f"{_HEADER}# `{SPEC_DECODE}` for clients that cannot call a decoupled model: /infer and unary gRPC.\n"
        f'name: "{ENSEMBLE}"\nplatform: "ensemble"\nmax_batch_size: 1\n{tensors}'
        "ensemble_scheduling {\n  step {\n"
        f'    model_name: "{RELAY}"\n    model_version: -1\n{maps}  }}\n}}\n'
    )


def _tensors(side: str, tensors: Mapping[str, Tensor], required: str = "") -> str:
    lines = [
        f'  {{ name: "{name}", data_type: TYPE_{tensor.dtype}, dims: {list(tensor.dims)}'
        + (", optional: true }" if side == "input" and name != required else " }")
        for name, tensor in tensors.items()
    ]
    return f"{side} [\n" + ",\n".join(lines) + "\n]\n"


def write(folder: Path, texts: Mapping[str, str]) -> None:
    for relative, text in texts.items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).write_text(text, encoding="utf-8")
