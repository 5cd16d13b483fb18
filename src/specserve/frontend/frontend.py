"""Turns a client's inputs into a runtime's request."""

import uuid
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from specserve.core.config import Config
from specserve.core.errors import InvalidRequest
from specserve.core.runtime import Capabilities, Request, Runtime
from specserve.frontend import words
from specserve.frontend.generation import Generation
from specserve.frontend.inputs import Inputs, parse_inputs
from specserve.models.checkpoint import Checkpoint
from specserve.models.tokenizer import Tokenizer, TooLong
from specserve.policy import gate


class Frontend:
    """All requests and threads share one frontend."""

    def __init__(self, config: Config, runtime: Runtime) -> None:
        checkpoint = Checkpoint.open(config.model)
        self.config = config
        self.has_served = False  # Until a request is served, the runtime may still be loading.
        self._runtime = runtime
        template_options = config.model_dump(include={"enable_thinking"}, exclude_none=True)
        self._tokenizer = Tokenizer(checkpoint, config.chat_template, template_options)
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
        request = Request(
            id=uuid.uuid4().hex,
            prompt=self._encode(inputs),
            max_tokens=inputs.max_tokens,
            sampling=inputs.sampling,
            stop_ids=self._stop_ids(inputs),
            bad_words=words.bad_sequences(inputs, self._tokenizer),
            logit_bias=words.logit_bias(inputs, self._tokenizer),
            guide=inputs.guide,
            prediction=self._predict(inputs),
            cache_salt=inputs.own_salt if config.cache_scope == "server" else inputs.cache_salt or None,
            num_draft_tokens=length if length and config.allow_request_override else None,
            most_draft_tokens=length if length and not config.allow_request_override else None,
            return_log_probs=inputs.wants_log_probs,
            top_log_probs=inputs.top_log_probs or 0,
            workload=inputs.workload,
        )
        decision = gate.decide(config, request, self.limits.drafting, inputs.speculation, length)
        is_background = config.workloads[inputs.workload].priority == "background"
        gated = {"methods": decision.methods, "overrides": decision.overrides, "is_background": is_background}
        request = request.model_copy(update=gated)
        if request.guide and not request.stop_ids:
            raise InvalidRequest("end_id", "a guided answer needs an EOS to end with")
        if inputs.top_log_probs is not None:
            self._tokenizer.token_bytes("top_log_probs")  # It refuses a tokenizer whose bytes are unknown.
        events = self._runtime.submit(request)
        self.has_served = True
        cancel = partial(self._runtime.cancel, request.id)
        return Generation(inputs, request, decision, self._tokenizer, events, cancel)

    def _encode(self, inputs: Inputs) -> list[int]:
        text, context = inputs.text_input, self.limits.max_model_len
        if inputs.conversation or inputs.chat:
            prompt = self._tokenizer.encode_chat(inputs.messages() if inputs.conversation else text, context)
        else:
            prompt = self._tokenizer.encode(text, limit=context)
        if not prompt:
            raise InvalidRequest("text_input", "is empty, or encodes to no tokens")
        return prompt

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
        ids = (*ends, *(special[word] for word in inputs.stop_words if word in special))
        return tuple(token for token in ids if token != -1)
