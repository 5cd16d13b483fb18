"""The settings of a server or an `LLM`. The keys are vLLM's wherever vLLM has one."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from specserve.core.errors import ConfigError, explain

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_DRAFT_TOKENS = 64
HEADS = ("medusa", "eagle", "eagle3")  # the methods that draft from the target's hidden states
MAX_TREE_DEPTH = 10
MAX_TREE_WIDTH = 10  # a node's children, and the nodes of a level that are expanded
INTERACTIVE = "interactive"  # the class of a request that names none
DYNAMIC = -1  # as `num_speculative_tokens`: the length is chosen anew at every step
GIB = 2**30
MAX_REQUEST_BYTES = 4 * 2**20
API_KEY_VARIABLE = "SPECSERVE_API_KEY"
PORT_KEYS = ("http_port", "grpc_port", "metrics_port", "openai_port")
SERVER_KEYS = {
    "host",
    *PORT_KEYS,
    "max_queue",
    "timeout_seconds",
    "shutdown_grace_seconds",
    "allow_model_control",
    "cache_scope",
}

Positive = Annotated[int, Field(ge=1)]
Port = Annotated[int, Field(ge=1, le=65535)]
Name = Annotated[str, Field(min_length=1)]
ClassName = Annotated[str, Field(pattern=r"^[\w.-]{1,40}$")]  # it becomes a label of the metrics
# A fixed tree. A node is the rank of the drafter's choice at each depth: (0, 1) is the second after the best.
Choices = tuple[tuple[int, ...], ...]
Location = tuple[str | int, ...]

_SHARED_KEYS = {"method", "num_speculative_tokens", "disable_by_batch_size", "max_temperature", "enabled"}
_LEARNED_KEYS = _SHARED_KEYS | {"model", "quantization", "max_tree_nodes", "draft_tensor_parallel_size"}
_KEYS_BY_METHOD = {
    "off": {"method"},
    "ngram": _SHARED_KEYS | {"prompt_lookup_min", "prompt_lookup_max"},
    "draft_model": _LEARNED_KEYS | {"max_model_len"},
    "medusa": _LEARNED_KEYS - {"max_temperature"} | {"medusa_num_layers", "medusa_choices"},
    "eagle": _LEARNED_KEYS | {"max_model_len", "eagle_choices"},
    "eagle3": _LEARNED_KEYS | {"max_model_len", "eagle_choices"},
}
_NATIVE_KEYS_BY_METHOD = {
    "draft_model": {"max_tree_nodes"},
    "medusa": {"quantization"},
    "eagle": {"quantization", "max_model_len"},
}
_NATIVE_KEYS = {
    "device",
    "backend",
    "num_threads",
    "enforce_eager",
    "enable_prefix_caching",
    "activation_dtype",
    "kv_cache_dtype",
    "kv_cache_memory_bytes",
}
_TENSORRT_KEYS = {"engine_dir", "gpu_memory_utilization"}
_TO_BUILD = "that needs `runtime: tensorrt_llm`, and engines from `specserve build`"


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DrafterConfig(_Section):
    """One entry of `speculative_config`."""

    method: Literal["off", "ngram", "draft_model", "medusa", "eagle", "eagle3"]
    num_speculative_tokens: int = DYNAMIC
    disable_by_batch_size: Positive = 8
    max_temperature: Annotated[float, Field(gt=0)] = 1.0
    enabled: bool = True

    prompt_lookup_min: Positive = 1
    prompt_lookup_max: Positive = 4

    model: Name | None = None
    quantization: Literal["auto", "int8", "none"] = "auto"
    max_model_len: Positive | None = None
    draft_tensor_parallel_size: Positive = 1
    medusa_num_layers: Positive = 1

    max_tree_nodes: Annotated[int, Field(ge=1, le=MAX_DRAFT_TOKENS)] | None = None
    medusa_choices: Choices | None = None
    eagle_choices: Choices | None = None

    @property
    def choices(self) -> Choices:
        return self.medusa_choices or self.eagle_choices or ()

    @property
    def length(self) -> int:
        """`num_speculative_tokens`, unless a fixed tree implies it."""
        return max(map(len, self.choices), default=self.num_speculative_tokens)

    @property
    def tree_depth(self) -> int:
        """For heads on TensorRT-LLM, whose tree is fixed when their engine is built."""
        return min(4, self.max_tree_nodes or 4) if self.length == DYNAMIC else self.length

    @model_validator(mode="before")
    @classmethod
    def _model_implies_method(cls, values: Any) -> Any:
        return (
            {"method": "draft_model", **values} if isinstance(values, dict) and "model" in values else values
        )

    @field_validator("num_speculative_tokens")
    @classmethod
    def _check_length(cls, length: int) -> int:
        if length != DYNAMIC and not 1 <= length <= MAX_DRAFT_TOKENS:
            raise ValueError(f"should be -1 (chosen at every step) or 1 to {MAX_DRAFT_TOKENS}, not {length}")
        return length

    @field_validator("medusa_choices", "eagle_choices")
    @classmethod
    def _check_choices(cls, choices: Choices | None) -> Choices | None:
        if choices is None:
            return None
        if not 1 <= len(choices) <= MAX_DRAFT_TOKENS:
            raise ValueError(f"should list 1 to {MAX_DRAFT_TOKENS} nodes, not {len(choices)}")
        for node in choices:
            if not 1 <= len(node) <= MAX_TREE_DEPTH or not all(0 <= rank < MAX_TREE_WIDTH for rank in node):
                raise ValueError(
                    f"{list(node)} should be 1 to {MAX_TREE_DEPTH} ranks from 0 to {MAX_TREE_WIDTH - 1}"
                )
            if choices.count(node) > 1:
                raise ValueError(f"{list(node)} is listed twice")
            if node[:-1] and node[:-1] not in choices:
                raise ValueError(f"{list(node)} lacks its parent {list(node[:-1])}")
        return tuple(sorted(choices, key=lambda node: (len(node), node)))

    @model_validator(mode="after")
    def _check_tree(self) -> Self:
        if self.choices and self.max_tree_nodes:
            raise ValueError("max_tree_nodes does not apply to a tree that is fixed by its choices")
        if self.num_speculative_tokens not in (DYNAMIC, self.length):
            raise ValueError(
                f"num_speculative_tokens is not the depth of the choices, which is {self.length}"
            )
        if self.max_tree_nodes and self.max_tree_nodes < self.length:
            raise ValueError(f"max_tree_nodes is too few for a tree of depth {self.length}")
        return self

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if foreign := sorted(self.model_fields_set - _KEYS_BY_METHOD[self.method]):
            raise ValueError(f"{foreign[0]} does not apply to method {self.method}")
        if self.method in ("draft_model", "eagle", "eagle3") and self.model is None:
            raise ValueError(f"method {self.method} needs a model")
        if self.method in HEADS and self.tree_depth > MAX_TREE_DEPTH:
            raise ValueError(f"num_speculative_tokens is the tree's depth here, and at most {MAX_TREE_DEPTH}")
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError(f"prompt_lookup_min is above prompt_lookup_max ({self.prompt_lookup_max})")
        return self


class WorkloadConfig(_Section):
    """One class of traffic."""

    methods: tuple[Name, ...] | None = None  # that `auto` may use, in order of preference; None is all
    max_temperature: Annotated[float, Field(gt=0)] | None = None  # in place of the methods' own
    priority: Literal["foreground", "background"] = "foreground"
    enabled: bool = True  # false switches its speculation off, even for requests that name a method


class HealthConfig(_Section):
    window: Annotated[int, Field(ge=10, le=100_000)] = 1000
    min_acceptance_rate: Annotated[float, Field(ge=0, le=1)] = 0.6
    enforce: bool = False
    probe_seconds: Annotated[float, Field(gt=0)] = 30


class Policy(_Section):
    """What a runtime's controller goes by. It may change while the server runs."""

    drafters: dict[str, DrafterConfig]  # every loaded one
    workloads: dict[str, WorkloadConfig] = {}
    health: HealthConfig = HealthConfig()
    speculation: bool = True

    def is_enabled(self, method: str, workload: str) -> bool:
        is_class_off = workload in self.workloads and not self.workloads[workload].enabled
        return self.speculation and self.drafters[method].enabled and not is_class_off


class Config(_Section):
    """docs/configuration.md explains every key."""

    version: int = 1
    model: Name
    speculative_config: tuple[DrafterConfig, ...]
    runtime: Literal["native", "tensorrt_llm"] = "native"
    default_temperature: Annotated[float, Field(ge=0)] | None = None
    chat_template: Name | None = None
    enable_thinking: bool | None = None
    allow_request_override: bool = True
    speculation: bool = True
    workloads: dict[ClassName, WorkloadConfig] = Field(default={}, validate_default=True)
    health: HealthConfig = HealthConfig()

    device: str = "cpu"
    backend: Literal["auto", "numba", "torch"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    activation_dtype: Literal["float32", "bfloat16"] = "float32"
    kv_cache_dtype: Literal["auto", "float16", "float32"] = "auto"
    kv_cache_memory_bytes: ByteSize | None = None
    num_threads: Positive | None = None
    enforce_eager: bool = False
    enable_prefix_caching: bool = True

    tensor_parallel_size: Positive = 1
    quantization: Literal["none", "int8", "int4"] = "none"
    engine_dir: Name | None = None
    gpu_memory_utilization: Annotated[float, Field(gt=0, le=1)] = 0.9

    max_model_len: Annotated[int, Field(ge=2)] | None = None
    max_num_seqs: Positive = 32
    max_num_batched_tokens: Positive | None = None
    max_queue: Annotated[int, Field(ge=0)] = 256

    host: Name = "127.0.0.1"
    http_port: Port = 8000
    grpc_port: Port = 8001
    metrics_port: Port = 8002
    openai_port: Port | None = None
    timeout_seconds: Annotated[float, Field(gt=0)] = 1800
    shutdown_grace_seconds: Annotated[float, Field(ge=0)] = 30
    allow_model_control: bool = False
    cache_scope: Literal["client", "server"] = "client"

    @property
    def drafters(self) -> dict[str, DrafterConfig]:
        """The drafters to load, by method."""
        return {entry.method: entry for entry in self.speculative_config if entry.method != "off"}

    @property
    def policy(self) -> Policy:
        return Policy(
            drafters=self.drafters, workloads=self.workloads, health=self.health, speculation=self.speculation
        )

    @property
    def ports(self) -> dict[str, int]:
        return {key: port for key in PORT_KEYS if (port := getattr(self, key))}

    @property
    def reachable_host(self) -> str:
        return "127.0.0.1" if self.host == "0.0.0.0" else self.host

    @property
    def uses_torch(self) -> bool:
        return self.backend == "torch" or self.device != "cpu"

    @model_validator(mode="before")
    @classmethod
    def _default_models(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        drafters = values.get("speculative_config")
        if drafters is None:
            drafters = [{"method": "ngram"}]
            if "model" not in values:
                drafters.append({"method": "draft_model", "model": DEFAULT_DRAFT_MODEL})
        elif not isinstance(drafters, list | tuple):
            drafters = [drafters]
        return {"model": DEFAULT_MODEL, **values, "speculative_config": drafters}

    @field_validator("version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        if version != 1:
            raise ValueError(f"this specserve reads version 1 of the format, not {version}")
        return version

    @field_validator("workloads")
    @classmethod
    def _add_built_in_classes(cls, classes: dict[str, WorkloadConfig]) -> dict[str, WorkloadConfig]:
        changes = classes.get("batch", WorkloadConfig()).model_dump(exclude_unset=True)
        batch = WorkloadConfig.model_validate({"methods": (), "priority": "background"} | changes)
        return {INTERACTIVE: WorkloadConfig(), **classes, "batch": batch}

    @field_validator("device")
    @classmethod
    def _check_device(cls, device: str) -> str:
        if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
            raise ValueError(f"should be cpu, cuda or cuda:N, not {device!r}")
        return device

    @field_validator("speculative_config")
    @classmethod
    def _check_methods(cls, entries: tuple[DrafterConfig, ...]) -> tuple[DrafterConfig, ...]:
        methods = [entry.method for entry in entries]
        if twice := [method for method in methods if methods.count(method) > 1]:
            raise ValueError(f"method {twice[0]} is listed twice")
        if "off" in methods and len(methods) > 1:
            raise ValueError("method off loads no drafter, so it cannot be listed with others")
        return entries

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        foreign = self.model_fields_set & (_TENSORRT_KEYS if self.runtime == "native" else _NATIVE_KEYS)
        if foreign:
            raise ValueError(f"{min(foreign)}: does not apply to runtime {self.runtime}")
        if self.runtime == "native":
            self._check_native()
        else:
            self._check_tensorrt_llm()
        for method in set(HEADS) & set(self.drafters):
            entry = self.drafters[method]
            if (
                "draft_tensor_parallel_size" in entry.model_fields_set
                and entry.draft_tensor_parallel_size != self.tensor_parallel_size
            ):
                raise ValueError(
                    f"draft_tensor_parallel_size: {method} heads share an engine with the target, "
                    "so it must equal tensor_parallel_size"
                )
        for name, workload in self.workloads.items():
            if self.drafters and (missing := set(workload.methods or ()) - set(self.drafters)):
                raise ValueError(f"workloads.{name}.methods: {min(missing)} is not in speculative_config")
        if self.enforce_eager and self.device == "cpu":
            raise ValueError("enforce_eager: applies only to a cuda device")
        if self.backend == "numba" and self.device != "cpu":
            raise ValueError("backend numba runs only on device cpu")
        if self.uses_torch and any(entry.quantization == "int8" for entry in self.speculative_config):
            raise ValueError("quantization int8 needs the numba backend, on device cpu")
        if len(set(self.ports.values())) < len(self.ports):
            *others, last = self.ports
            raise ValueError(f"{', '.join(others)} and {last} must differ")
        return self

    def _check_tensorrt_llm(self) -> None:
        if "eagle3" in self.drafters:
            raise ValueError("method eagle3: TensorRT-LLM's engines cannot run it; use `runtime: native`")
        for method, entry in self.drafters.items():
            if foreign := entry.model_fields_set & _NATIVE_KEYS_BY_METHOD.get(method, set()):
                raise ValueError(f"{min(foreign)}: applies to method {method} only with `runtime: native`")

    def _check_native(self) -> None:
        sizes = {"tensor_parallel_size": self.tensor_parallel_size}
        for entry in self.drafters.values():
            if entry.draft_tensor_parallel_size > 1:
                sizes["draft_tensor_parallel_size"] = entry.draft_tensor_parallel_size
        for key, size in sizes.items():
            if size > 1:
                raise ValueError(f"{key}: the native runtime uses one device; {_TO_BUILD}")
        if self.quantization == "int4":
            raise ValueError(f"quantization: the native runtime has int8 but not int4; {_TO_BUILD}")
        if self.uses_torch and (self.quantization == "int8" or self.activation_dtype == "bfloat16"):
            key = "quantization int8" if self.quantization == "int8" else "activation_dtype"
            raise ValueError(f"{key} needs the numba backend, on device cpu")
        if self.quantization == "int8" and self.activation_dtype == "bfloat16":
            raise ValueError("activation_dtype: does not apply with quantization int8, which has its own")


_SECTIONS: dict[str | int, type[_Section]] = {
    "speculative_config": DrafterConfig,
    "workloads": WorkloadConfig,
    "health": HealthConfig,
}


def parse_config(values: Mapping[str, Any], origins: Mapping[Location, str] | None = None) -> Config:
    """`origins` says where keys were written ("file:line"), for the error message."""
    try:
        return Config.model_validate(dict(values))
    except ValidationError as error:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        problem = min(error.errors(), key=lambda found: found["type"] != "extra_forbidden")
        location = problem["loc"]
        section = _SECTIONS.get(location[0], Config) if len(location) > 1 else Config
        message = explain(problem, section.model_fields)
        while location and location not in (origins or {}):
            location = location[:-1]
        raise ConfigError(f"{origins[location]}: {message}" if origins and location else message) from None
