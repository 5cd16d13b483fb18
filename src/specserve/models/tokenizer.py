"""A checkpoint's tokenizer and chat template."""

import copy
import inspect
import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import transformers
from llguidance import LLTokenizer
from tokenizers import Tokenizer as Backend

from specserve.core.errors import ConfigError, InvalidRequest, one_line
from specserve.core.words import has_more_words, most_words_in
from specserve.models.checkpoint import Checkpoint
from specserve.models.control_tokens import ControlTokens, Conversation, Messages
from specserve.models.generation import stored_chat_template
from specserve.models.spec import ModelSpec

_GRAMMAR_END = "<|end of the grammar|>"
_FAILED = "the chat template failed: "
_LONG = 2**14  # A text of more characters is counted before it is tokenised.
_SLICE = 2**12  # A long text's tokens are counted in slices of so many characters.
_TOKENS_PER_CUT = 16  # Cutting a text in two adds fewer tokens than this.
_ALWAYS_COUNTED = 16 * _LONG  # In a longer text, no token is taken to cover more than its own length.

_TAG = re.compile(r"\[/?[A-Z_]+\]")  # llguidance itself takes an added token like <this> as special.
_HTML = re.compile(r"</?(?!think>)[a-z]+[1-6]?>")

Chat = str | Messages | Conversation  # A text is one user message.


class TooLong(InvalidRequest):
    """A text is so far over its limit that it was not tokenised to its end."""


class Tokenizer:
    """Safe to share among threads: nothing changes its settings after loading."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        chat_template: str | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        """`variables` are for the chat template."""
        self._variables = variables or {}
        self.name = checkpoint.name
        # Not AutoTokenizer, which imports torch: 200 MB and two seconds that the BLS process does not need.
        if (checkpoint.folder / "tokenizer.json").exists():
            kind = transformers.PreTrainedTokenizerFast
        elif (checkpoint.folder / "tokenizer.model").exists():  # SentencePiece, as in Llama 1 and Vicuna
            kind = transformers.LlamaTokenizerFast
        else:
            raise ConfigError(f"model {self.name!r} has neither tokenizer.json nor tokenizer.model")
        try:
            self._pretrained = kind.from_pretrained(checkpoint.folder)
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise ConfigError(f"model {self.name!r}: cannot load its tokenizer: {one_line(error)}") from None
        self._backend = self._pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._token_bytes: LLTokenizer | None = None
        self._lock = threading.Lock()
        if chat_template:
            self._pretrained.chat_template = chat_template
            self._check_template()
        elif not self._pretrained.chat_template:
            self._pretrained.chat_template = stored_chat_template(checkpoint, {})

    @property
    def has_chat_template(self) -> bool:
        return bool(self._pretrained.chat_template)

    @cached_property
    def tokens(self) -> dict[int, str]:
        return {index: token for token, index in self._backend.get_vocab().items()}

    @cached_property
    def special_ids(self) -> dict[str, int]:
        """The tokens that `decode` leaves out."""
        added = self._backend.get_added_tokens_decoder()
        return {token.content: index for index, token in added.items() if token.special}

    @cached_property
    def special_spellings(self) -> dict[int, str]:
        return {index: token for token, index in self.special_ids.items()}

    @cached_property
    def added_ids(self) -> dict[str, int]:
        return {token.content: index for index, token in self._backend.get_added_tokens_decoder().items()}

    @cached_property
    def most_words_in_a_token(self) -> int:
        return most_words_in(self.tokens.values())

    def for_grammars(self) -> tuple[str, int]:
        """The tokenizer as JSON, with an added EOS, and its id. A guide puts the request's in its place."""
        extended = copy.deepcopy(self._backend)
        # A tag must be no text to a grammar, or a call could open where it expects text.
        extended.add_special_tokens([*filter(_TAG.fullmatch, self.added_ids), _GRAMMAR_END])
        # Gemma's <b> and <table> are text, though they are listed as added tokens too.
        plain = filter(extended.model.token_to_id, self.added_ids.keys() - self.special_ids.keys())
        html = set(filter(_HTML.fullmatch, plain))
        description = json.loads(extended.to_str())
        description["added_tokens"] = [n for n in description["added_tokens"] if n["content"] not in html]
        return json.dumps(description), extended.token_to_id(_GRAMMAR_END)

    def token_bytes(self, option: str) -> LLTokenizer:
        """Knows each token's bytes. Made when an `option` first needs it, which takes about a second."""
        with self._lock:
            if self._token_bytes is None:
                description, eos_id = self.for_grammars()
                try:
                    self._token_bytes = LLTokenizer(description, eos_token=eos_id, slices=[])
                except ValueError as error:
                    raise InvalidRequest(
                        option, f"the bytes of this model's tokens are unknown: {one_line(error):.120}"
                    ) from None
            return self._token_bytes

    def encode(self, text: str, add_special_tokens: bool = True, limit: int | None = None) -> list[int]:
        """Raises TooLong for a text that is surely over `limit` tokens. One just over it is encoded."""
        return self._encode(self._backend, text, limit, add_special_tokens)

    def encode_chat(
        self,
        chat: Chat,
        limit: int | None = None,
        complete: Callable[[Conversation], Conversation] = lambda chat: chat,
    ) -> list[int]:
        """What a chat holds stays text: only the template, and `complete` before it, write control tokens."""
        if not self.has_chat_template:
            raise InvalidRequest("chat", f"model {self.name!r} has no chat template; configure chat_template")
        if not isinstance(chat, Conversation):
            chat = Conversation(
                [{"role": "user", "content": chat}] if isinstance(chat, str) else list(chat), {}
            )
        encode = partial(self._encode, limit=limit)
        return self._control_tokens.encode(chat, lambda each: self.render(complete(each)), encode)

    def render(self, chat: Conversation) -> str:
        variables = {"add_generation_prompt": True, **self._variables, **chat.variables}
        try:
            return str(self._pretrained.apply_chat_template(chat.messages, tokenize=False, **variables))
        except Exception as error:  # A template is a program, and the request is its input.
            raise InvalidRequest("chat", f"{_FAILED}{one_line(error):.300}") from None

    def check_variables(self, field: str, names: Iterable[str]) -> None:
        """transformers takes a template's variables among its own arguments."""
        own = inspect.signature(self._pretrained.apply_chat_template).parameters.keys() - {"documents"}
        if taken := {*own, "self", "messages", "conversations"}.intersection(names):
            raise InvalidRequest(field, f"{min(taken)!r} is no variable that a request may set")

    def decode(self, ids: Sequence[int], with_special: bool = False) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=not with_special))

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokens.values()))

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        # A template may put a token together, as from a role's name, so its source does not show them all.
        texts = [
            str(self._pretrained.chat_template),
            *(getattr(self._pretrained, "chat_control_tokens", None) or ()),
        ]
        for roles in (["user"], ["user", "assistant", "user"], ["system", "user"]):
            with suppress(InvalidRequest):
                texts.append(
                    self.render(Conversation([{"role": role, "content": "?"} for role in roles], {}))
                )
        return ControlTokens(self._backend, "\n".join(texts), self._pretrained.unk_token)

    def _encode(
        self, backend: Backend, text: str, limit: int | None, add_special_tokens: bool = False
    ) -> list[int]:
        if limit is not None and len(text) > _LONG:
            self._check_length(backend, text, limit)
        # The batch call releases the GIL, so a long prompt does not hold up other streams.
        return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def _check_length(self, backend: Backend, text: str, limit: int) -> None:
        """Tokenising takes over 100 bytes for each character, so a long text is first counted in slices."""
        problem = f"{len(text)} characters cannot fit the context of {limit} (max_model_len)"
        if len(text) > max(limit * self._longest_token, _ALWAYS_COUNTED):
            raise TooLong("text_input", problem)
        if has_more_words([text], limit * self.most_words_in_a_token):
            raise TooLong("text_input", problem)
        count = 0
        for start in range(0, len(text), _SLICE):
            count += len(self._encode(backend, text[start : start + _SLICE], None)) - _TOKENS_PER_CUT
            if count > 1.1 * limit:  # A cut may also shift the merges all along a repetitive word.
                raise TooLong("text_input", problem)

    def _check_template(self) -> None:
        message = "a probe message"
        try:
            rendered = self.render(Conversation([{"role": "user", "content": message}], {}))
        except InvalidRequest as error:
            raise ConfigError(f"chat_template: {error.cause.removeprefix(_FAILED)}") from None
        if message not in rendered:
            raise ConfigError(
                "chat_template: should be Jinja text that writes out `messages`, not a file name"
            )


def usable_vocabulary(tokenizer: Tokenizer, spec: ModelSpec) -> int:
    """How many ids both have. An embedding may be padded, and a tokenizer may have gained tokens."""
    return min(spec.vocab_size, max(tokenizer.tokens) + 1)
