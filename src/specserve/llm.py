"""The engine in process, with vLLM's spelling."""

import json
import sys
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from os import PathLike, fspath
from typing import Any, Self

from rich.console import Console
from rich.progress import track

from specserve.core.config import INTERACTIVE, SERVER_KEYS, parse_config
from specserve.core.errors import ConfigError, InvalidRequest, SpecserveError
from specserve.core.runtime import FinishReason
from specserve.engine.load import load_engine
from specserve.engine.runtime import NativeRuntime
from specserve.frontend.frontend import Frontend
from specserve.frontend.generation import Generation, join
from specserve.frontend.inputs import Inputs


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """docs/api.md explains each. A sampling option of None is the configuration's, or the checkpoint's."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    max_tokens: int | None = 256  # None is up to the context's limit
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    bad_words: Sequence[str] | None = None
    logit_bias: Mapping[int, float] | None = None
    json_schema: str | Mapping[str, Any] | None = None
    regex: str | None = None
    prediction: str | None = None
    return_log_probs: bool = False
    speculation: str = "auto"
    num_draft_tokens: int | None = None
    workload: str = INTERACTIVE


@dataclass(frozen=True)
class CompletionOutput:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    log_probs: list[float]  # empty without `return_log_probs`


@dataclass(frozen=True)
class RequestOutput:
    prompt: str
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]  # always one
    draft_method: str
    gate_reason: str
    num_target_passes: int
    total_draft_tokens: int
    total_accepted_draft_tokens: int


class LLM:
    """`settings` are the keys of the configuration file. Safe to call from several threads."""

    def __init__(
        self,
        model: str | PathLike[str] | None = None,
        speculative_config: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
        **settings: Any,
    ) -> None:
        if model is not None:
            settings["model"] = fspath(model)
        config = parse_config({**settings, "speculative_config": speculative_config})
        if server_only := sorted(config.model_fields_set & SERVER_KEYS):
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
        # A reader for each running request, so that a stop string ends its work as soon as it appears.
        with ThreadPoolExecutor(self._frontend.config.max_num_seqs) as readers:
            try:
                generations.extend(map(self._frontend.start, inputs))
                answers = readers.map(_read, generations)
                hidden = not (use_tqdm and console.is_terminal)
                return list(
                    track(answers, "Generating", len(texts), console=console, transient=True, disable=hidden)
                )
            except BaseException:
                for generation in generations:
                    generation.cancel()
                raise

    def close(self) -> None:
        """Stops the engine's thread. Also happens when the object is collected."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _inputs(self, text: str, params: SamplingParams, chat: bool) -> Inputs:
        values = {name: value for name, value in asdict(params).items() if value is not None}
        values.setdefault("max_tokens", self._frontend.limits.max_model_len)
        stop = values.pop("stop", [])
        if values.pop("ignore_eos"):
            values["end_id"] = -1
        bias = values.pop("logit_bias", {})
        guides = {kind: values.pop(kind) for kind in ("json_schema", "regex") if kind in values}
        if len(guides) > 1:
            raise InvalidRequest("regex", "cannot be given with json_schema")
        for kind, guide in guides.items():
            values["guided_decoding_guide_type"] = kind
            values["guided_decoding_guide"] = guide if isinstance(guide, str) else json.dumps(guide)
        values |= {
            "logit_bias_ids": list(bias),
            "logit_bias_weights": list(bias.values()),
            "text_input": text,
            "chat": chat,
            "stop_words": [stop] if isinstance(stop, str) else list(stop),
        }
        return self._frontend.parse(values)


def _read(generation: Generation) -> RequestOutput:
    answer = join(generation)
    if answer is None:
        raise SpecserveError("the request was cancelled")
    return RequestOutput(
        prompt=generation.inputs.text_input,
        prompt_token_ids=generation.request.prompt,
        outputs=[
            CompletionOutput(
                answer.text, list(answer.token_ids), answer.finish_reason, list(answer.log_probs)
            )
        ],
        draft_method=answer.draft_method,
        gate_reason=answer.gate_reason,
        num_target_passes=answer.counts.passes,
        total_draft_tokens=answer.counts.drafted,
        total_accepted_draft_tokens=answer.counts.accepted,
    )
