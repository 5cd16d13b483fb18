"""`specserve build`: TensorRT-LLM engines and their Triton model repository, from one configuration."""

from specserve_build.pipeline import build, print_commands, write_repository

__all__ = ["build", "print_commands", "write_repository"]
