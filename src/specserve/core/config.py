"""The settings of a server or an `LLM`. The keys are vLLM's wherever vLLM has one."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from specserve.core.errors import ConfigError, explain
from specserve.core.keys import Context, Count, Dtype, NativeKeys, ServerKeys, TensorRtKeys, key
from specserve.core.methods import (
    HEADS,
    AnyMethod,
    DrafterConfig,
    DrafterEntry,
    Name,
    Positive,
    Revision,
    Section,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INTERACTIVE = "interactive"  # the class of a request that names none
GIB = 2**30
MAX_REQUEST_BYTES = 4 * 2**20
API_KEY_VARIABLE = "SPECSERVE_API_KEY"

ClassName = Annotated[str, Field(pattern=r"^[\w.-]{1,40}$")]  # It becomes a label of the metrics.
Location = tuple[str | int, ...]

_LOOKUPS: Any = ({"method": "ngram"}, {"method": "suffix"})
_TO_BUILD = "that needs `runtime: tensorrt_llm`, and engines from `specserve build`"


class WorkloadConfig(Section):
    """One class of traffic."""

    methods: tuple[Name, ...] | None = None  # `auto` may use these, in order of preference. None is all.
    max_temperature: Annotated[float, Field(gt=0)] | None = None  # This replaces the methods' own.
    priority: Literal["foreground", "background"] = "foreground"
    enabled: bool = True  # False switches its speculation off, even for requests that name a method.


class HealthConfig(Section):
    window: Annotated[int, Field(ge=10, le=100_000)] = 1000
    min_acceptance_rate: Annotated[float, Field(ge=0, le=1)] = 0.6
    enforce: bool = False
    probe_seconds: Annotated[float, Field(gt=0)] = 30


class Policy(Section):
    """What a runtime's controller goes by. It may change while the server runs."""

    drafters: dict[str, DrafterEntry]  # Every loaded method has an entry.
    workloads: dict[str, WorkloadConfig] = Field(default={})
    health: HealthConfig = HealthConfig()
    speculation: bool = True

    def is_enabled(self, method: str, workload: str) -> bool:
        is_class_off = workload in self.workloads and not self.workloads[workload].enabled
        return self.speculation and self.drafters[method].enabled and not is_class_off


class Config(ServerKeys, TensorRtKeys, NativeKeys):
    """docs/configuration.md explains every key. Each scalar one is also a flag, with its text as the help."""

    version: int = 1
    model: Name
    revision: Revision | None = key(None, "a branch, tag or commit of a model on the hub")
    # Where this is left out, `engine.default_drafter` may add a draft model.
    speculative_config: tuple[DrafterEntry, ...] = Field(default=_LOOKUPS, validate_default=True)
    runtime: Literal["native", "tensorrt_llm"] = "native"
    default_temperature: Annotated[float, Field(ge=0)] | None = key(None, "for requests that send none")
    chat_template: Name | None = key(None, "Jinja, in place of the model's")
    enable_thinking: bool | None = key(None, "given to the chat template")
    allow_request_override: bool = key(True, "whether a request that names a method overrides the gate")
    speculation: bool = key(True, "whether the loaded drafters draft")
    workloads: dict[ClassName, WorkloadConfig] = Field(default={}, validate_default=True)
    health: HealthConfig = HealthConfig()

    dtype: Dtype = key("auto", "converts the target's weights")
    tensor_parallel_size: Positive = key(1, "GPUs that TensorRT-LLM splits the target over")
    quantization: Literal["none", "int8", "int4"] = key("none", "rounds a target of floats")

    max_model_len: Context = key(None, "the most tokens in a prompt and its answer")
    max_num_seqs: Positive = key(32, "requests that run at once")
    max_num_batched_tokens: Count | None = key(None, "prompt tokens in one pass")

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
    def uses_torch(self) -> bool:
        return self.backend == "torch" or self.device != "cpu"

    @model_validator(mode="before")
    @classmethod
    def _default_models(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        values = dict(values)
        drafters, is_native = values.pop("speculative_config", None), values.get("runtime") != "tensorrt_llm"
        if drafters is None and not (is_native and "model" in values):
            small = [] if "model" in values else [{"method": "draft_model", "model": DEFAULT_DRAFT_MODEL}]
            drafters = [*(_LOOKUPS if is_native else _LOOKUPS[:1]), *small]
        if drafters is not None:
            values["speculative_config"] = drafters if isinstance(drafters, list | tuple) else [drafters]
        return {"model": DEFAULT_MODEL, **values}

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
        others = TensorRtKeys if self.runtime == "native" else NativeKeys
        if foreign := self.model_fields_set & others.model_fields.keys():
            raise ValueError(f"{min(foreign)}: does not apply to runtime {self.runtime}")
        if self.runtime == "native":
            self._check_native()
        else:
            self._check_tensorrt_llm()
        for method, entry in self.drafters.items():
            is_sized = method in HEADS and "draft_tensor_parallel_size" in entry.model_fields_set
            if is_sized and entry.draft_tensor_parallel_size != self.tensor_parallel_size:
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
        return self

    def _check_tensorrt_llm(self) -> None:
        for method, entry in self.drafters.items():
            if "method" in entry.native_keys:
                raise ValueError(
                    f"method {method}: TensorRT-LLM's engines cannot run it; use `runtime: native`"
                )
            if foreign := entry.model_fields_set & entry.native_keys:
                raise ValueError(f"{min(foreign)}: applies to method {method} only with `runtime: native`")

    def _check_native(self) -> None:
        draft = max((entry.draft_tensor_parallel_size for entry in self.speculative_config), default=1)
        for role, size in ("", self.tensor_parallel_size), ("draft_", draft):
            if size > 1:
                raise ValueError(
                    f"{role}tensor_parallel_size: the native runtime uses one device; {_TO_BUILD}"
                )
        asked = [self.quantization, *(entry.quantization for entry in self.speculative_config)]
        if self.uses_torch and (rounded := set(asked) - {"none", "auto"}):
            raise ValueError(f"quantization {min(rounded)} needs the numba backend, on device cpu")
        if self.activation_dtype == "bfloat16" and self.uses_torch:
            raise ValueError("activation_dtype needs the numba backend, on device cpu")
        if self.activation_dtype == "bfloat16" and self.quantization != "none":
            raise ValueError(
                f"activation_dtype: does not apply with quantization {self.quantization}, which has its own"
            )


_SECTIONS: dict[str | int, type[Section]] = {
    "speculative_config": AnyMethod,
    "workloads": WorkloadConfig,
    "health": HealthConfig,
}


def override(values: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Lays flags over a file's values. The file's revision belongs to the file's model."""
    model = values.get("model", DEFAULT_MODEL)
    dropped = "revision" if flags.get("model", model) != model else None
    return {**{name: value for name, value in values.items() if name != dropped}, **flags}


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
