"""Turns a client's inputs into a runtime's request."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from specserve.core.config import Config
from specserve.core.errors import InvalidRequest
from specserve.core.options import MAX_PROMPT_IDS
from specserve.core.runtime import Capabilities, Request, Runtime
from specserve.frontend import words
from specserve.frontend.chat.conversation import Json, parse_tools
from specserve.frontend.chat.shape import Shape
from specserve.frontend.chat.template import ChatTemplate
from specserve.frontend.generation import Generation
from specserve.frontend.inputs import Inputs, parse_inputs
from specserve.models.checkpoint import Checkpoint
from specserve.models.tokenizer import Tokenizer, TooLong
from specserve.policy import gate

MAX_PROMPT_LOG_PROBS = 2**16  # Each takes about a hundred bytes, and all go in one response.


class _Prompt(NamedTuple):
    ids: list[int]
    shape: Shape
    messages: list[Json] | None = None


class Frontend:
    """All requests and threads share one frontend."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        checkpoint = Checkpoint.open(config.model, config.revision)
        self.config = config
        self.has_served = False  # Until a request is served, the runtime may still be loading.
        self._runtime = runtime
        template_options = config.model_dump(include={"enable_thinking"}, exclude_none=True)
        self._tokenizer = Tokenizer(checkpoint, config.chat_template, template_options)
        self._template = ChatTemplate(self._tokenizer)
        foreign = next((entry for entry in config.drafters.values() if entry.reads_text), None)
        self._draft_tokenizer = foreign and Tokenizer(Checkpoint.open(str(foreign.model), foreign.revision))
        self._draft_template = self._draft_tokenizer and ChatTemplate(self._draft_tokenizer)
        self._eos_ids = checkpoint.eos_ids(config.chat_template)
        self._sampling_defaults = checkpoint.sampling_defaults()

    @cached_property
    def limits(self) -> Capabilities:
        """The runtime is asked at the first request, as Triton 2.51 allows no BLS call while models load."""
        return self._runtime.capabilities()

    @property
    def max_prompt_words(self) -> int:
        return self.limits.max_model_len * self._tokenizer.most_words_in_a_token

    def reconfigure(self, config: Config) -> None:
        """`config` differs only in the keys that may change while a server runs."""
        self._runtime.update_policy(config.policy)
        self.config = config

    def parse(self, values: Mapping[str, Any]) -> Inputs:
        """A sampling option that the request leaves out is the server's, or else the checkpoint's."""
        temperature = self.config.default_temperature
        servers = {} if temperature is None else {"temperature": temperature}
        return parse_inputs(values, self._sampling_defaults | servers)

    def start(self, inputs: Inputs) -> Generation:
        """The request has been admitted when this returns."""
        config = self.config  # Another thread may replace `self.config` meanwhile.
        length = inputs.num_draft_tokens
        prompt, shape, _ = encoded = self._encode(inputs, self.limits.max_model_len)
        self._check(inputs, prompt, shape)
        request = Request(
            id=uuid.uuid4().hex,
            prompt=prompt,
            max_tokens=max(1, inputs.max_tokens),
            sampling=inputs.sampling,
            stop_ids=self._stop_ids(inputs),
            bad_words=(*words.bad_sequences(inputs, self._tokenizer), *self._banned_opening(inputs)),
            logit_bias=words.logit_bias(inputs, self._tokenizer),
            guide=inputs.guide,
            tools=shape.calls.schemas if shape.calls else (),
            frame=shape.frame(),
            thinking=None if inputs.thinking_token_budget is None else shape.thinking,
            prediction=self._predict(inputs),
            cache_salt=inputs.own_salt if config.cache_scope == "server" else _salt(inputs),
            num_draft_tokens=length if length and config.allow_request_override else None,
            most_draft_tokens=length if length and not config.allow_request_override else None,
            return_log_probs=inputs.wants_log_probs,
            top_log_probs=inputs.top_log_probs or 0,
            prompt_log_probs=inputs.prompt_log_probs,
            workload=inputs.workload,
        )
        decision = gate.decide(config, request, self.limits.drafting, inputs.speculation, length)
        is_background = config.workloads[inputs.workload].priority == "background"
        gated = {"methods": decision.methods, "overrides": decision.overrides, "is_background": is_background}
        own = self._draft_prompt(inputs, encoded) if "draft_model" in decision.methods else []
        request = request.model_copy(update=gated | {"draft_prompt": own})
        if request.is_guided and not request.stop_ids:
            raise InvalidRequest("end_id", "an answer with a guide or tools needs an EOS to end with")
        try:
            events = self._runtime.submit(request)
        except InvalidRequest as error:
            is_ids = inputs.input_ids and error.field == "text_input"
            raise InvalidRequest("input_ids" if is_ids else error.field, error.cause) from None
        self.has_served = True
        return Generation(inputs, request, decision, shape, self._tokenizer, self._runtime, events)

    def tokenize(self, inputs: Inputs) -> dict[str, Any]:
        """Describes the prompt that the model would read. It may be longer than the context."""
        limit = max(self.limits.max_model_len, MAX_PROMPT_IDS)
        ids = None
        with suppress(TooLong):
            ids = self._encode(inputs, limit).ids
        if ids is None or len(ids) > limit:
            raise InvalidRequest("text_input", f"has over {limit} tokens, which are too many to list")
        pieces = [self._tokenizer.tokens.get(token, "") for token in ids]
        return {"ids": ids, "pieces": pieces, "text": self._tokenizer.decode(ids, with_special=True)}

    def _encode(self, inputs: Inputs, limit: int) -> _Prompt:
        text, has_guide = inputs.text_input, bool(inputs.guide)
        if inputs.input_ids:
            self.limits.check_ids("input_ids", inputs.input_ids)
            return _Prompt(list(inputs.input_ids), Shape())
        if not inputs.is_chat:
            return _Prompt(
                self._tokenizer.encode(text, inputs.add_special_tokens is not False, limit), Shape()
            )
        messages, tools = inputs.messages(), parse_tools(inputs)
        ids = self._template.encode(messages, tools, inputs, limit)
        thinking = self._template.thinking(ids, inputs.thinking_token_budget)
        if has_guide and not inputs.separate_reasoning:  # The whole text must then match the guide.
            thinking = None
        calls = self._template.calls(tools) if tools else None
        return _Prompt(ids, Shape(thinking, calls, has_guide), messages)

    def _draft_prompt(self, inputs: Inputs, prompt: _Prompt) -> list[int]:
        """A draft model of another vocabulary reads a chat in its own template, if that can show it.

        With tools it reads the target's prompt, since its own would teach it another form of call.
        """
        if self._draft_template and prompt.messages and not prompt.shape.calls:
            with suppress(InvalidRequest):
                return self._draft_template.encode(prompt.messages, None, inputs, None)
        own = self._draft_tokenizer
        return own.encode(self._tokenizer.decode(prompt.ids, with_special=inputs.is_chat)) if own else []

    def _check(self, inputs: Inputs, prompt: list[int], shape: Shape) -> None:
        if not prompt:
            raise InvalidRequest("text_input", "is empty, or encodes to no tokens")
        self.limits.check_ids("stop_token_ids", inputs.stop_token_ids)
        if shape.has_guide and shape.calls and shape.calls.format.is_bare and not shape.calls.is_required:
            cause = "this model's calls are plain JSON, so they cannot be told from a guided answer"
            raise InvalidRequest("tool_choice", f"{cause}; choose none, required or a function")
        for name in ("top_log_probs", "prompt_log_probs"):
            if getattr(inputs, name) is not None:
                self._tokenizer.token_bytes(name)  # It refuses a tokenizer whose bytes are unknown.
        if inputs.prompt_log_probs is not None:
            count = len(prompt) * (1 + inputs.prompt_log_probs) * inputs.num_return_sequences
            if count > MAX_PROMPT_LOG_PROBS:
                cause = f"this would be {count} log-probabilities, and the limit is {MAX_PROMPT_LOG_PROBS}"
                raise InvalidRequest("prompt_log_probs", cause)

    def _banned_opening(self, inputs: Inputs) -> list[tuple[int]]:
        """Earlier calls in the conversation could tempt the model, even though it is shown no tools."""
        opening = self._template.opening_id() if inputs.tools and inputs.tool_choice == "none" else None
        return [] if opening is None else [(opening,)]

    def _predict(self, inputs: Inputs) -> tuple[int, ...]:
        if not inputs.prediction:
            return ()
        if "ngram" not in self.config.drafters:
            raise InvalidRequest("prediction", "only prompt lookup (ngram) reads it, and that is not loaded")
        context = self.limits.max_model_len
        try:
            ids = self._tokenizer.encode(inputs.prediction, add_special_tokens=False, limit=context)
        except TooLong as error:
            raise InvalidRequest("prediction", error.cause) from None
        if len(ids) > context:
            cause = f"{len(ids)} tokens cannot fit the context of {context} (max_model_len)"
            raise InvalidRequest("prediction", cause)
        return tuple(ids)

    def _stop_ids(self, inputs: Inputs) -> tuple[int, ...]:
        ends = self._eos_ids if inputs.end_id is None else (inputs.end_id,)
        # A stop string that is one special token is matched by id, so the runtime itself ends there.
        special = self._tokenizer.special_ids
        ids = (
            *ends,
            *inputs.stop_token_ids,
            *(special[word] for word in inputs.stop_words if word in special),
        )
        return tuple(token for token in ids if token != -1)


def _salt(inputs: Inputs) -> str | None:
    """A request without a salt shares no prefix, except among its own choices."""
    return inputs.cache_salt or (uuid.uuid4().hex if inputs.num_return_sequences > 1 else None)
