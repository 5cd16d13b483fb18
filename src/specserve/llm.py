"""Runs the engine in process, under vLLM's names."""

import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any

from rich.console import Console
from rich.progress import track

from specserve.core.config import ServerKeys, parse_config
from specserve.core.errors import ConfigError, InvalidRequest, SpecserveError
from specserve.core.runtime import FinishReason
from specserve.engine.load import load_engine
from specserve.engine.runtime import NativeRuntime
from specserve.frontend.frontend import Frontend
from specserve.frontend.generation import Generation, join
from specserve.frontend.inputs import Inputs
from specserve.frontend.params import DeclaredParams
from specserve_client import errors as client_errors
from specserve_client import messages


@dataclass(frozen=True, kw_only=True)
class SamplingParams(DeclaredParams):
    """docs/api.md explains each field. A sampling option of None takes the configured default."""

    max_tokens: int | None = 256  # None goes on to the context's limit.
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] | None = None
    json_schema: str | Mapping[str, Any] | None = None
    regex: str | None = None


@dataclass(frozen=True)
class CompletionOutput:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    log_probs: list[float]  # It is empty without `return_log_probs` or `top_log_probs`.
    top_log_probs: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class RequestOutput:
    prompt: str
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]  # There is always exactly one.
    draft_method: str
    gate_reason: str
    num_target_passes: int
    total_draft_tokens: int
    total_accepted_draft_tokens: int


class LLM(AbstractContextManager["LLM"]):
    """`settings` are the keys of the configuration file. Several threads may call one `LLM`."""

    def __init__(
        self,
        model: str | PathLike[str] | None = None,
        speculative_config: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        **settings: Any,
    ) -> None:
        if model is not None:
            settings["model"] = fspath(model)
        config = parse_config({**settings, "speculative_config": speculative_config})
        if server_only := sorted(config.model_fields_set & ServerKeys.model_fields.keys()):
            raise ConfigError(f"{server_only[0]}: applies to `specserve serve`, not to LLM")
        if config.runtime != "native":
            raise ConfigError(
                f"runtime: {config.runtime} engines run only inside Triton; use `specserve serve`"
            )
        runtime = NativeRuntime(load_engine(config), max_in_flight=sys.maxsize)
        self._close = weakref.finalize(self, runtime.close)
        self._frontend = Frontend(config.model_copy(update={"cache_scope": "server"}), runtime)

    def generate(
        self,
        prompts: str | Sequence[str],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        chat: bool = False,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answers the prompts together, and returns the answers in order.

        With `chat`, each prompt is wrapped as one user message. `use_tqdm` shows progress on a terminal.
        """
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        params = sampling_params or SamplingParams()
        each = [params] * len(texts) if isinstance(params, SamplingParams) else list(params)
        if len(each) != len(texts):
            raise InvalidRequest("sampling_params", f"there are {len(each)} for {len(texts)} prompts")
        inputs = [self._inputs(text, options, chat) for text, options in zip(texts, each, strict=True)]

        console = Console(stderr=True)
        generations: list[Generation] = []
        # Each running request has a reader, so that a stop string ends its work as soon as it appears.
        with ThreadPoolExecutor(self._frontend.config.max_num_seqs) as readers:
            try:
                generations.extend(map(self._start, inputs, each))
                answers = readers.map(_read, generations, each)
                hidden = not (use_tqdm and console.is_terminal)
                return list(
                    track(answers, "Generating", len(texts), console=console, transient=True, disable=hidden)
                )
            except BaseException:
                for generation in generations:
                    generation.cancel()
                raise

    def close(self) -> None:
        """Stops the engine's thread. That also happens when the object is collected."""
        self._close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _inputs(self, text: str, params: SamplingParams, chat: bool) -> Inputs:
        with _naming_fields_of(params):
            values = {"max_tokens": -1, **messages.expand_shorthands(vars(params))}
            stop = values.pop("stop", [])
            values["stop_words"] = [stop] if isinstance(stop, str) else list(stop)
            values["end_id"] = -1 if values.pop("ignore_eos", False) else None
            return self._frontend.parse(values | {"text_input": text, "chat": chat})

    def _start(self, inputs: Inputs, params: SamplingParams) -> Generation:
        with _naming_fields_of(params):
            return self._frontend.start(inputs)


@contextmanager
def _naming_fields_of(params: SamplingParams) -> Iterator[None]:
    """Makes an error name the field of `params`, not the input that the field was translated to."""
    try:
        yield
    except (InvalidRequest, client_errors.InvalidRequest) as error:
        own = {"stop_words": "stop", "end_id": "ignore_eos"}.get(error.field.partition("[")[0])
        raise InvalidRequest(own or messages.callers_name(error.field, vars(params)), error.cause) from None


def _read(generation: Generation, params: SamplingParams) -> RequestOutput:
    with _naming_fields_of(params):
        answer = join(generation)
    if answer is None:
        raise SpecserveError("the request was cancelled")
    ids, log_probs, top = list(answer.token_ids), list(answer.log_probs), list(answer.top_log_probs)
    return RequestOutput(
        prompt=generation.inputs.text_input,
        prompt_token_ids=generation.request.prompt,
        outputs=[CompletionOutput(answer.text, ids, answer.finish_reason, log_probs, top)],
        draft_method=answer.draft_method,
        gate_reason=answer.gate_reason,
        num_target_passes=answer.counts.passes,
        total_draft_tokens=answer.counts.drafted,
        total_accepted_draft_tokens=answer.counts.accepted,
    )
