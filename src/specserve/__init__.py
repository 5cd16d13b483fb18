"""Exact speculative decoding on NVIDIA's Triton Inference Server, or in process through `LLM`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from specserve.core.errors import ConfigError, InvalidRequest, SpecserveError, Unavailable

if TYPE_CHECKING:
    from specserve.llm import LLM, CompletionOutput, RequestOutput, SamplingParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "ConfigError",
    "InvalidRequest",
    "RequestOutput",
    "SamplingParams",
    "SpecserveError",
    "Unavailable",
]


def __getattr__(name: str) -> Any:
    # Lazy, because the BLS process imports this package and has no use for the engine.
    if name in __all__:
        return getattr(import_module("specserve.llm"), name)
    raise AttributeError(f"module 'specserve' has no attribute {name!r}")
