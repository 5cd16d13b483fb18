"""Runs the engine in process, under vLLM's names."""

import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from numbers import Integral
from os import PathLike, fspath
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import track

from specserve.core.config import parse_config
from specserve.core.errors import ConfigError, InvalidRequest, SpecserveError, did_you_mean
from specserve.core.keys import ServerKeys
from specserve.core.methods import name_methods
from specserve.core.options import ChatOptions
from specserve.engine.default_drafter import plan_with_default_drafter
from specserve.engine.load import assemble, load_models
from specserve.engine.runtime import NativeRuntime
from specserve.frontend.choices import Choices
from specserve.frontend.frontend import Frontend
from specserve.frontend.generation import Chunk, Ending, join
from specserve.frontend.inputs import Inputs
from specserve.frontend.params import DeclaredParams
from specserve.models.drafts.recognise import recognising
from specserve_client import errors as client_errors
from specserve_client import messages
from specserve_client.messages import Message, ToolCall

Prompt = str | Sequence[int] | Mapping[str, Any]  # A mapping is vLLM's {"prompt_token_ids": [...]}.
_OWN_NAMES = {"stop_words": "stop", "end_id": "ignore_eos", "num_return_sequences": "n"}


@dataclass(frozen=True, kw_only=True)
class SamplingParams(DeclaredParams):
    """docs/api.md explains each field. A sampling option of None takes the configured default."""

    n: int = 1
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
    finish_reason: Ending
    log_probs: list[float]  # It is empty without `return_log_probs` or `top_log_probs`.
    top_log_probs: list[dict[str, Any]] = field(default_factory=list)
    index: int = 0
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> Message:
        """This is the answer as the next message of its conversation."""
        return messages.to_message(self.text, self.reasoning, self.tool_calls)


@dataclass(frozen=True)
class RequestOutput:
    prompt: str
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]  # There are `n`.
    draft_method: str  # This and the next are the first answer's, and the counts are totals.
    gate_reason: str
    num_target_passes: int
    total_draft_tokens: int
    total_accepted_draft_tokens: int
    prompt_log_probs: list[dict[str, Any]] = field(default_factory=list)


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
        values = {**settings, "speculative_config": speculative_config}
        config = recognising(lambda method_of: parse_config(name_methods(values, method_of)))
        if server_only := sorted(config.model_fields_set & ServerKeys.model_fields.keys()):
            raise ConfigError(f"{server_only[0]}: applies to `specserve serve`, not to LLM")
        if config.runtime != "native":
            raise ConfigError(
                f"runtime: {config.runtime} engines run only inside Triton; use `specserve serve`"
            )
        config, plan = plan_with_default_drafter(config)
        runtime = NativeRuntime(assemble(config, plan, load_models(plan)), max_in_flight=sys.maxsize)
        self._close = weakref.finalize(self, runtime.close)
        self._frontend = Frontend(config.model_copy(update={"cache_scope": "server"}), runtime)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        chat: bool = False,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answers the prompts together, and returns the answers in order.

        With `chat`, each prompt is wrapped as one user message. `use_tqdm` shows progress on a terminal.
        """
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        listed = [listed] if listed and isinstance(listed[0], Integral) else listed
        return self._answer(
            [_prompt_inputs(each) | {"chat": chat} for each in listed], sampling_params, use_tqdm
        )

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation or several. `options` are the inputs for a chat, such as `tools`."""
        if unknown := options.keys() - ChatOptions.model_fields.keys():
            raise InvalidRequest(
                min(unknown), f"unknown option{did_you_mean(min(unknown), ChatOptions.model_fields)}"
            )
        is_several = bool(messages) and isinstance(messages[0], list | tuple)
        with _naming_fields_of(SamplingParams()):
            chats = [_chat_inputs(each, options) for each in (messages if is_several else [messages])]
        return self._answer(chats, sampling_params, use_tqdm)

    def close(self) -> None:
        """Stops the engine's thread. That also happens when the object is collected."""
        self._close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(
        self,
        prompts: list[dict[str, Any]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        params = sampling_params or SamplingParams()
        each = [params] * len(prompts) if isinstance(params, SamplingParams) else list(params)
        if len(each) != len(prompts):
            raise InvalidRequest("sampling_params", f"there are {len(each)} for {len(prompts)} prompts")
        inputs = list(map(self._inputs, prompts, each))

        console = Console(stderr=True)
        started: list[Choices] = []
        # Each running request has a reader, so that a stop string ends its work as soon as it appears.
        with ThreadPoolExecutor(self._frontend.config.max_num_seqs) as readers:
            try:
                started.extend(map(self._start, inputs, each))
                answers = readers.map(_read, started, each)
                hidden = not (use_tqdm and console.is_terminal)
                return list(
                    track(answers, "Generating", len(each), console=console, transient=True, disable=hidden)
                )
            except BaseException:
                for choices in started:
                    choices.cancel()
                raise

    def _inputs(self, prompt: dict[str, Any], params: SamplingParams) -> Inputs:
        with _naming_fields_of(params):
            values = {"max_tokens": -1, **messages.expand_shorthands(vars(params))}
            stop = values.pop("stop", [])
            values["stop_words"] = [stop] if isinstance(stop, str) else list(stop)
            values["end_id"] = -1 if values.pop("ignore_eos", False) else None
            values["num_return_sequences"] = values.pop("n", 1)
            return self._frontend.parse(values | prompt)

    def _start(self, inputs: Inputs, params: SamplingParams) -> Choices:
        with _naming_fields_of(params):
            return Choices(self._frontend.start(inputs), self._frontend.config.max_num_seqs)


def _prompt_inputs(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, Mapping):
        if list(prompt) not in (["prompt"], ["prompt_token_ids"]):
            raise InvalidRequest("prompts", "a dict should have one key, prompt or prompt_token_ids")
        (prompt,) = prompt.values()
    return (
        {"input_ids": list(prompt)}
        if isinstance(prompt, list | tuple | np.ndarray)
        else {"text_input": prompt}
    )


def _chat_inputs(conversation: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    text = messages.to_json("text_input", conversation)
    return messages.expand_shorthands(options) | {"text_input": text, "conversation": True}


@contextmanager
def _naming_fields_of(params: SamplingParams) -> Iterator[None]:
    """Makes an error name the field of `params`, not the input that the field was translated to."""
    try:
        yield
    except (InvalidRequest, client_errors.InvalidRequest) as error:
        own = _OWN_NAMES.get(error.field.partition("[")[0])
        raise InvalidRequest(own or messages.callers_name(error.field, vars(params)), error.cause) from None


def _read(choices: Choices, params: SamplingParams) -> RequestOutput:
    with _naming_fields_of(params):
        answers = list(filter(None, choices.read(join)))
    generation = choices.first
    if len(answers) < generation.inputs.num_return_sequences:
        raise SpecserveError("the request was cancelled")
    return RequestOutput(
        prompt=generation.prompt_text,
        prompt_token_ids=generation.request.prompt,
        outputs=list(map(_output, answers)),
        draft_method=answers[0].draft_method,
        gate_reason=answers[0].gate_reason,
        num_target_passes=sum(answer.counts.passes for answer in answers),
        total_draft_tokens=sum(answer.counts.drafted for answer in answers),
        total_accepted_draft_tokens=sum(answer.counts.accepted for answer in answers),
        prompt_log_probs=list(answers[0].prompt_log_probs),
    )


def _output(answer: Chunk) -> CompletionOutput:
    return CompletionOutput(
        text=answer.text,
        token_ids=list(answer.token_ids),
        finish_reason=answer.finish_reason,
        log_probs=list(answer.log_probs),
        top_log_probs=list(answer.top_log_probs),
        index=answer.sequence_index,
        reasoning=answer.reasoning,
        tool_calls=list(answer.tool_calls),
    )
