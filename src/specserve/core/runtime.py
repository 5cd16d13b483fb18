"""Defines the seam between the frontend and a runtime: token ids go in, and step events come out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Literal, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict, Field

from specserve.core.config import INTERACTIVE, Policy
from specserve.core.errors import InvalidRequest, Unavailable
from specserve.core.methods import MAX_DRAFT_TOKENS
from specserve.core.options import MAX_TOP_LOG_PROBS, GuideKind, Sampling

FinishReason = Literal["", "stop", "length"]
TopLogProbs = tuple[tuple[int, float], ...]  # Each pair is an id and its log-probability, best first.


class Guide(NamedTuple):
    """The answer must match its guide."""

    kind: GuideKind
    text: str


class ToolSchema(NamedTuple):
    name: str
    text: str  # A call's arguments must match this JSON schema.
    is_lenient: bool = False  # Keywords that cannot be enforced are then passed over, and not refused.


class Thinking(NamedTuple):
    """Reasoning stands between two tokens."""

    open_id: int
    close_id: int
    is_open: bool  # The prompt has opened it.
    budget: int | None = None  # It is closed after so many tokens.


class Lane(NamedTuple):
    """Health is measured for each lane, and the metrics are labelled with its fields."""

    method: str
    workload: str
    sampling: Literal["greedy", "sampled"]


class _RuntimeOptions(BaseModel):
    """A runtime may lack any of these options, or of `Sampling`'s. `Capabilities` lists those that it has."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    bad_words: tuple[Annotated[tuple[int, ...], Field(min_length=1)], ...] = ()
    logit_bias: dict[int, Annotated[float, Field(allow_inf_nan=False)]] = {}
    guide: Guide | None = None
    tools: tuple[ToolSchema, ...] = ()
    # This Lark grammar is for the whole answer. It calls the guide @guide, and the tools @tool_0 and so on.
    frame: str = ""
    thinking: Thinking | None = None  # A runtime gets it only with a budget.
    prediction: tuple[int, ...] = ()
    return_log_probs: bool = False
    top_log_probs: Annotated[int, Field(ge=0, le=MAX_TOP_LOG_PROBS)] = 0
    prompt_log_probs: Annotated[int, Field(ge=0, le=MAX_TOP_LOG_PROBS)] | None = None


_DEFAULTS = dict(Sampling()) | dict(_RuntimeOptions())
_INPUT_NAMES = {
    "guide": "guided_decoding_guide_type",
    "logit_bias": "logit_bias_ids",
    "frame": "separate_reasoning",  # Without tools, only reasoning before a guide needs a frame.
    "thinking": "thinking_token_budget",
}


class Request(_RuntimeOptions):
    """A request is validated on construction, since it crosses from the BLS to the engine model as JSON."""

    id: str
    prompt: Annotated[list[int], Field(min_length=1)]
    draft_prompt: list[int] = []  # A draft model of another vocabulary reads this in its place.
    max_tokens: Annotated[int, Field(ge=1)]
    sampling: Sampling = Sampling()
    stop_ids: tuple[int, ...] = ()
    cache_salt: str | None = ""  # Requests with equal salts share cached prefixes, and None shares nothing.
    methods: tuple[str, ...] = ()  # The gate has allowed these drafters.
    num_draft_tokens: Annotated[int, Field(ge=1, le=MAX_DRAFT_TOKENS)] | None = None
    # Without `allow_request_override`, the client's `num_draft_tokens` is only this upper limit.
    most_draft_tokens: Annotated[int, Field(ge=1)] | None = None
    workload: str = INTERACTIVE
    is_background: bool = False
    overrides: bool = False  # The client named its method, so it may draft where that seems not to pay.

    def options_outside(self, supported: frozenset[str]) -> list[str]:
        """Returns the options that differ from their defaults and are not in `supported`."""
        values = dict(self) | dict(self.sampling)
        return [name for name in _DEFAULTS if name not in supported and values[name] != _DEFAULTS[name]]

    @property
    def is_guided(self) -> bool:
        return bool(self.guide or self.frame)

    @property
    def is_dictated(self) -> bool:
        """A request is dictated if the client chose how it drafts."""
        return self.overrides or self.num_draft_tokens is not None

    def lane(self, method: str) -> Lane:
        return Lane(method, self.workload, "sampled" if self.sampling.temperature else "greedy")


@dataclass(frozen=True)
class DraftCounts:
    """The counts are one request's totals so far."""

    passes: int = 0  # Only target passes that emitted tokens count.
    drafted: int = 0  # A tree counts its depth.
    accepted: int = 0  # An accepted token counts only if it was emitted.

    def plus(self, passes: int, drafted: int, accepted: int) -> "DraftCounts":
        return DraftCounts(self.passes + passes, self.drafted + drafted, self.accepted + accepted)


@dataclass(frozen=True)
class StepEvent:
    """Holds what one target pass gave one request. The accepted draft tokens come first."""

    token_ids: tuple[int, ...]
    counts: DraftCounts
    log_probs: tuple[float, ...] = ()
    gate_reason: str = ""  # It says why the runtime has withheld drafts that the gate allowed.
    finish_reason: FinishReason = ""
    method: str = ""  # This method drafted for the pass.
    is_predicted: bool = False  # The draft was copied from the request's prediction.
    top_log_probs: tuple[TopLogProbs, ...] = ()
    num_cached_tokens: int = 0  # This many of the prompt's tokens came from the prefix cache.
    # The first event has an entry for each of the prompt's tokens but its first: that token, then the best.
    prompt_log_probs: tuple[TopLogProbs, ...] = ()


class MethodSupport(NamedTuple):
    """Lists the options with which a method may draft."""

    greedy: frozenset[str]
    sampled: frozenset[str] = frozenset()  # Without "temperature", the method is for greedy requests only.
    has_own_engine: bool = False  # Such a method excludes all others, and drafts only at its built depth.


@dataclass(frozen=True)
class Capabilities:
    """Says what a runtime supports. With the defaults, which are the native runtime's, that is everything."""

    max_model_len: int
    vocab_size: int  # Only the ids below this can be read and written.
    options: frozenset[str] = frozenset(_DEFAULTS)
    drafting: Mapping[str, MethodSupport] | None = None  # It is keyed by method, and None sets no limits.

    def check(self, request: Request) -> None:
        """A runtime calls this once for each request that is submitted."""
        for name in request.options_outside(self.options):
            cause = "this runtime does not support it; use the native runtime"
            if name in Sampling.model_fields:
                cause += f", or send {_DEFAULTS[name]} if the value is the checkpoint's default"
            raise InvalidRequest(_INPUT_NAMES.get(name, name), cause)
        if (count := len(request.prompt)) >= self.max_model_len:
            cause = f"{count} tokens leave no room for an answer in the context of {self.max_model_len}"
            raise InvalidRequest("text_input", f"{cause} (max_model_len)")
        named: dict[str, Iterable[int]] = {
            "text_input": request.prompt,
            "end_id": request.stop_ids,
            "bad_words": chain.from_iterable(request.bad_words),
            "logit_bias_ids": request.logit_bias,
            "prediction": request.prediction,
            "thinking_token_budget": request.thinking[:2] if request.thinking else (),
        }
        for name, ids in named.items():
            self.check_ids(name, ids)

    def check_ids(self, name: str, ids: Iterable[int]) -> None:
        if outside := [token for token in ids if not 0 <= token < self.vocab_size]:
            raise InvalidRequest(name, f"id {outside[0]} is outside the vocabulary of {self.vocab_size}")


@dataclass(frozen=True)
class HealthFigures:
    """The figures cover a lane's rolling window. Each is published as the gauge of its name."""

    acceptance_rate: float | None  # This and the next two are None without a draft in the window.
    first_token_acceptance: float | None
    tokens_per_pass: float | None
    draft_length: float
    draft_length_limit: int
    speculation_gain: float | None
    speculation_healthy: bool
    speculation_window_passes: int
    speculation_window_age_seconds: float


class LaneStatus(NamedTuple):
    lane: Lane
    figures: HealthFigures


@dataclass(frozen=True)
class Status:
    running: int
    waiting: int
    lanes: tuple[LaneStatus, ...] = ()
    # Only the native runtime knows these.
    steps: int = 0
    free_blocks: int = 0
    total_blocks: int = 0


class Runtime(Protocol):
    """Every method may be called from any thread."""

    def capabilities(self) -> Capabilities: ...

    def submit(self, request: Request) -> Iterator[StepEvent]:
        """Admits or refuses the request at once. Read the events to their end, also after `cancel`.

        A guide is compiled afterwards, so its refusal is raised in place of the first event.
        """

    def cancel(self, request_id: str) -> None:
        """Ends the request's events with no finish reason. An unknown or finished id is no error."""

    def status(self) -> Status: ...

    def update_policy(self, policy: Policy) -> None:
        """Applies to running requests too. Raises ConfigError if the engines cannot follow it."""


def cut_at_end(tokens: list[int], stop_ids: Sequence[int], remaining: int) -> tuple[list[int], FinishReason]:
    """Cuts a step's tokens after the first EOS, or at the `remaining` that the request may have."""
    for count, token in enumerate(tokens[:remaining], 1):
        if token in stop_ids:
            return tokens[:count], "stop"
    return tokens[:remaining], "length" if len(tokens) >= remaining else ""


def check_room(request: Request, in_flight: int, max_in_flight: int) -> None:
    """Background requests leave a quarter of the room, or a backlog of them would lock the others out."""
    if in_flight >= max_in_flight - (max_in_flight // 4 if request.is_background else 0):
        raise Unavailable(f"the queue is full, with {in_flight} requests running or waiting")
