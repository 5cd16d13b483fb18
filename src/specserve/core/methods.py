"""The registry of drafting methods. Each is a class of settings that names its drafter."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

MAX_DRAFT_TOKENS = 64
MAX_TREE_DEPTH = 10
MAX_TREE_WIDTH = 10  # This bounds a node's children, and the nodes of a level that are expanded.
DYNAMIC = -1  # As `num_speculative_tokens`, this has the length chosen anew at every step.
_NO_MODEL = ("ngram", "[ngram]")  # As `model`, these are vLLM's names for prompt lookup.

Positive = Annotated[int, Field(ge=1)]
Name = Annotated[str, Field(min_length=1)]
Revision = Annotated[str, Field(pattern=r"^\w[^\s:]*$")]  # a branch, a tag or a commit on the hub
# A fixed tree. A node is the rank of the drafter's choice at each depth: (0, 1) is the second after the best.
Choices = tuple[tuple[int, ...], ...]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class DrafterConfig(Section):
    """One entry of `speculative_config`. The class variables are as for a method that has no weights."""

    drafter: ClassVar[str] = ""  # "module:Class", within `specserve.drafters`
    refused_keys: ClassVar[set[str]] = {
        "model", "revision", "quantization", "max_model_len", "max_tree_nodes", "draft_tensor_parallel_size",
    }  # fmt: skip
    needs_model: ClassVar[bool] = False
    is_greedy_only: ClassVar[bool] = False
    native_keys: ClassVar[set[str]] = {"method"}  # TensorRT-LLM lacks these, or with "method" all of it.

    method: str
    num_speculative_tokens: int = DYNAMIC
    disable_by_batch_size: Positive = 8
    max_temperature: Annotated[float, Field(gt=0)] = 1.0
    enabled: bool = True

    model: Name | None = None
    revision: Revision | None = None
    quantization: Literal["auto", "int8", "int4", "none"] = "auto"
    max_model_len: Positive | None = None
    max_tree_nodes: Annotated[int, Field(ge=1, le=MAX_DRAFT_TOKENS)] | None = None
    draft_tensor_parallel_size: Positive = 1

    @property
    def choices(self) -> Choices:
        own = vars(self)  # Every step asks, and pydantic is slow to say that it lacks a field.
        return own.get("medusa_choices") or own.get("eagle_choices") or ()

    @property
    def reads_text(self) -> bool:
        """Such a drafter has a vocabulary, and so a prompt, of its own."""
        return getattr(self, "use_heterogeneous_vocab", False)

    @property
    def length(self) -> int:
        """This is `num_speculative_tokens`, unless a fixed tree implies it."""
        return max(map(len, self.choices), default=self.num_speculative_tokens)

    @property
    def tree_depth(self) -> int:
        """On TensorRT-LLM, a head's tree is fixed at this depth when its engine is built."""
        return min(4, self.max_tree_nodes or 4) if self.length == DYNAMIC else self.length

    def drafts_at(self, temperature: float, limit: float | None = None) -> bool:
        """`limit` takes the place of `max_temperature`."""
        return not temperature or (not self.is_greedy_only and temperature < (limit or self.max_temperature))

    @field_validator("num_speculative_tokens")
    @classmethod
    def _check_length(cls, length: int) -> int:
        if length != DYNAMIC and not 1 <= length <= MAX_DRAFT_TOKENS:
            raise ValueError(f"should be -1 (chosen at every step) or 1 to {MAX_DRAFT_TOKENS}, not {length}")
        return length

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.choices and self.max_tree_nodes:
            raise ValueError("max_tree_nodes does not apply to a tree that is fixed by its choices")
        if self.num_speculative_tokens not in (DYNAMIC, self.length):
            raise ValueError(
                f"num_speculative_tokens is not the depth of the choices, which is {self.length}"
            )
        if self.max_tree_nodes and self.max_tree_nodes < self.length:
            raise ValueError(f"max_tree_nodes is too few for a tree of depth {self.length}")
        if self.needs_model and self.model is None:
            raise ValueError(f"method {self.method} needs a model")
        if self.revision and self.model is None:
            raise ValueError("revision is that of the drafter's own model, and it names none")
        return self


class OffConfig(DrafterConfig):
    refused_keys = DrafterConfig.model_fields.keys() - {"method"}


class NgramConfig(DrafterConfig):
    drafter = "ngram:NgramDrafter"
    native_keys: ClassVar = set()

    prompt_lookup_min: Positive = 1
    prompt_lookup_max: Positive = 4

    @model_validator(mode="before")
    @classmethod
    def _follow_minimum(cls, values: Any) -> Any:
        """As in vLLM, a minimum that is given alone takes the maximum along, but here only upwards."""
        least = str(values.get("prompt_lookup_min")) if isinstance(values, dict) else ""
        is_above = least.isdecimal() and float(least) > cls.model_fields["prompt_lookup_max"].default
        return {"prompt_lookup_max": least, **values} if is_above else values

    @model_validator(mode="after")
    def _check_lookup(self) -> Self:
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError(f"prompt_lookup_min is above prompt_lookup_max ({self.prompt_lookup_max})")
        return self


class SuffixConfig(DrafterConfig):
    drafter = "suffix:SuffixDrafter"


class DraftModelConfig(DrafterConfig):
    refused_keys: ClassVar = set()
    needs_model = True
    native_keys: ClassVar = {"max_tree_nodes", "use_heterogeneous_vocab"}

    use_heterogeneous_vocab: bool = False

    @property
    def drafter(self) -> str:  # type: ignore[override]
        return "through_text:TextDrafter" if self.reads_text else "draft_model:ModelDrafter"


class HeadConfig(DrafterConfig):
    """A method that drafts from the target's hidden states."""

    refused_keys: ClassVar[set[str]] = set()
    deepest: ClassVar[int] = MAX_TREE_DEPTH

    @field_validator("medusa_choices", "eagle_choices", check_fields=False)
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
    def _check_depth(self) -> Self:
        if self.tree_depth > self.deepest:
            raise ValueError(f"num_speculative_tokens is the tree's depth here, and at most {self.deepest}")
        return self


class MedusaConfig(HeadConfig):
    drafter = "medusa:MedusaDrafter"
    refused_keys: ClassVar = {"max_temperature", "max_model_len"}
    is_greedy_only = True
    native_keys: ClassVar = {"quantization"}

    medusa_num_layers: Positive = 1
    medusa_choices: Choices | None = None


class EagleConfig(HeadConfig):
    drafter = "eagle:EagleDrafter"
    needs_model = True
    native_keys: ClassVar[set[str]] = {"quantization", "max_model_len"}

    eagle_choices: Choices | None = None


class Eagle3Config(EagleConfig):
    native_keys: ClassVar = {"method"}


class MtpConfig(HeadConfig):
    drafter = "eagle:EagleDrafter"
    refused_keys: ClassVar = {"model", "revision"}


class BlockConfig(HeadConfig):
    drafter = "dflash:BlockDrafter"
    needs_model = True
    deepest = MAX_DRAFT_TOKENS  # The drafter's own block is the limit.


METHODS: dict[str, type[DrafterConfig]] = {
    "off": OffConfig,
    "ngram": NgramConfig,
    "suffix": SuffixConfig,
    "draft_model": DraftModelConfig,
    "medusa": MedusaConfig,
    "eagle": EagleConfig,
    "eagle3": Eagle3Config,
    "mtp": MtpConfig,
    "dflash": BlockConfig,
    "dspark": BlockConfig,
}
HEADS = tuple(method for method, kind in METHODS.items() if issubclass(kind, HeadConfig))

# This has the keys of all methods, so that a typo is told apart from another method's key.
_ALL_KEYS: dict[str, Any] = {key: (Any, None) for kind in METHODS.values() for key in kind.model_fields}
_ALL_KEYS["method"] = (Literal[*METHODS], ...)
AnyMethod = pydantic.create_model("AnyMethod", __base__=Section, **_ALL_KEYS)


MethodOf = Callable[[str, str | None], str]  # It tells a drafter's method from its model and revision.


def name_methods(values: Mapping[str, Any], method_of: MethodOf) -> dict[str, Any]:
    """Gives a method to each drafter of a configuration that names only its model."""

    def named(entry: Any) -> Any:
        if isinstance(entry, list | tuple):
            return list(map(named, entry))
        if not isinstance(entry, Mapping) or "method" in entry or entry.get("model") in (None, *_NO_MODEL):
            return entry
        revision = entry.get("revision")
        return {"method": method_of(str(entry["model"]), revision and str(revision)), **entry}

    return {key: named(value) if key == "speculative_config" else value for key, value in values.items()}


def parse_drafter(values: Any) -> DrafterConfig:
    if isinstance(values, DrafterConfig):
        return values
    if isinstance(values, dict) and values.get("model") in _NO_MODEL:
        values = {"method": "ngram", **values}
        if values["method"] == "ngram":
            del values["model"]
    if isinstance(values, dict) and values.get("method") in ("qwen3_5_mtp", "qwen3_next_mtp"):
        values = values | {"method": "mtp"}  # Qwen's model cards give these names of vLLM's.
    if isinstance(values, dict) and "model" in values:
        values = {"method": "draft_model", **values}
    AnyMethod.model_validate(values)
    kind = METHODS[values["method"]]
    if foreign := sorted(key for key in values if key in kind.refused_keys or key not in kind.model_fields):
        raise ValueError(f"{foreign[0]} does not apply to method {values['method']}")
    return kind.model_validate(values)


DrafterEntry = Annotated[pydantic.SerializeAsAny[DrafterConfig], pydantic.BeforeValidator(parse_drafter)]
