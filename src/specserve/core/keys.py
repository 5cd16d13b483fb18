"""The configuration's keys that apply only to a server or to one runtime, and vLLM's spellings of values."""

import re
from decimal import Decimal
from itertools import combinations
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ByteSize, Field, field_validator, model_validator

from specserve.core.methods import Name, Positive, Section

TRITON_PORTS = {"http_port": 8000, "grpc_port": 8001, "metrics_port": 8002}
_PORT_SHIFT = 10  # A default port of Triton's moves up by this much if `openai_port` takes it.


def key(default: Any, purpose: str) -> Any:
    return Field(default=default, description=purpose)


def _expand(value: Any) -> Any:
    """As in vLLM, 4k is 4,000 and 4K is 4,096."""
    if not (isinstance(value, str) and (found := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", value))):
        return value
    base = 1024 if found[2].isupper() else 1000
    return int(Decimal(found[1]) * base ** ("kmgt".index(found[2].lower()) + 1))


def _context(value: Any) -> Any:
    return None if value in ("auto", "-1", -1) else _expand(value)


def _dtype(value: Any) -> Any:
    return {"half": "float16", "float": "float32"}.get(str(value), value)


Port = Annotated[int, Field(ge=1, le=65535)]
Count = Annotated[Positive, BeforeValidator(_expand)]
Bytes = Annotated[ByteSize, BeforeValidator(_expand)]
Context = Annotated[Annotated[int, Field(ge=2)] | None, BeforeValidator(_context)]
Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], BeforeValidator(_dtype)]


class NativeKeys(Section):
    device: str = key("cpu", "cpu, cuda or cuda:N")
    backend: Literal["auto", "numba", "torch"] = "auto"
    activation_dtype: Literal["float32", "bfloat16"] = key("float32", "rounds what the weights multiply")
    kv_cache_dtype: Literal["auto", "float16", "float32"] = "auto"
    kv_cache_memory_bytes: Bytes | None = key(None, "the KV cache's budget, such as 2GiB")
    num_threads: Positive | None = key(None, "threads of a CPU pass")
    enforce_eager: bool = key(False, "on CUDA, no graphs and none of our kernels")
    enable_prefix_caching: bool = key(True, "whether prompts reuse cached prefixes")


class TensorRtKeys(Section):
    engine_dir: Name | None = key(None, "where TensorRT-LLM's engines are")
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = key(0.9, "their share of each GPU")


class ServerKeys(Section):
    host: Name = key("127.0.0.1", "the address to listen on")
    openai_port: Port | None = key(None, "also serve OpenAI's API here")
    http_port: Port = key(TRITON_PORTS["http_port"], "for Triton's HTTP routes")
    grpc_port: Port = key(TRITON_PORTS["grpc_port"], "for Triton's gRPC routes")
    metrics_port: Port = key(TRITON_PORTS["metrics_port"], "for Prometheus")
    served_model_name: Name | None = key(None, "what clients call the model")
    allowed_origins: tuple[str, ...] = ()
    max_queue: Annotated[int, Field(ge=0)] = key(256, "requests that may wait")
    timeout_seconds: Annotated[float, Field(gt=0)] = key(1800, "each request's deadline")
    shutdown_grace_seconds: Annotated[float, Field(ge=0)] = key(30, "for open requests, after SIGTERM")
    allow_model_control: bool = key(False, "opens Triton's routes that load and unload models")
    cache_scope: Literal["client", "server"] = key("client", "who shares cached prefixes")

    @property
    def ports(self) -> dict[str, int]:
        return {name: port for name in (*TRITON_PORTS, "openai_port") if (port := getattr(self, name))}

    @property
    def reachable_host(self) -> str:
        return "127.0.0.1" if self.host == "0.0.0.0" else self.host

    @model_validator(mode="before")
    @classmethod
    def _make_way(cls, values: Any) -> Any:
        """vLLM's usual port, 8000, is also Triton's."""
        if not isinstance(values, dict):
            return values
        taken = str(values.get("openai_port"))
        return {
            name: port + _PORT_SHIFT for name, port in TRITON_PORTS.items() if str(port) == taken
        } | values

    @field_validator("served_model_name", mode="before")
    @classmethod
    def _check_name(cls, name: Any) -> Any:
        if isinstance(name, list | tuple) and len(name) != 1:
            raise ValueError(f"the model is served under one name, not {len(name)}")
        return name[0] if isinstance(name, list | tuple) else name

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _check_origins(cls, origins: Any) -> Any:
        origins = origins if isinstance(origins, list | tuple) else [origins]
        for origin in origins:
            if not re.fullmatch(r"\*|null|[a-z][\w+.-]*://[\w.:\[\]-]+/?", str(origin), re.ASCII | re.I):
                raise ValueError(f"{origin!r:.60} should be * or an origin, such as https://example.com:8443")
        return origins

    @model_validator(mode="after")
    def _check_ports(self) -> Self:
        for (first, port), (second, other) in combinations(self.ports.items(), 2):
            if port == other:
                raise ValueError(f"{first} and {second} must differ, and both are {port}")
        if self.allowed_origins and not self.openai_port:
            raise ValueError("allowed_origins: applies to the OpenAI API, so it needs openai_port (--port)")
        return self
