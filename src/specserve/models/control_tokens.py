"""Tells the control tokens that a chat template writes from the same text in a message.

The template is rendered a second time, with a mask for each typed character that could begin or end a
control token. Whatever control tokens that rendering holds are the template's own.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import AddedToken
from tokenizers import Tokenizer as Backend

Messages = Sequence[Mapping[str, Any]]

_OPENS_REASONING, _CLOSES_REASONING = "<think>", "</think>"
# Models are trained to obey these, even where their template has no use for one.
_CUSTOMARY = re.compile(r"</?(think|tool_call|tool_response)>")
# These ideographs are printable and have no case, so they pass through a template's filters unchanged.
_RARE = range(0x3400, 0x4DB6)


class Conversation(NamedTuple):
    """A template is rendered from these. Any text in either may be a user's."""

    messages: Messages
    variables: Mapping[str, Any]


class ControlTokens:
    """The special tokens, and the other added tokens that are markup and that the template may write."""

    def __init__(self, backend: Backend, template_text: str, unknown_token: str | None) -> None:
        added = backend.get_added_tokens_decoder()
        self._backend = backend
        self._ids = {
            token.content: index
            for index, token in added.items()
            if token.special or _is_control(token.content, template_text)
        }
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        ends = "".join(token[0] + token[-1] for token in self._ids)
        self._edges = sorted(set(ends + ends.lower() + ends.upper()))
        # The id for what the vocabulary lacks is one that ordinary text may get.
        unknown = getattr(backend.model, "unk_token", unknown_token)
        self._reserved = {index for token, index in self._ids.items() if token != unknown}
        self._shows_reasoning = not any(
            token.special and token.content == _CLOSES_REASONING for token in added.values()
        )

        # A second tokenizer shares the model, and knows control tokens only by aliases that nobody can type.
        secret = _secret(6)
        self._aliases = {token: f"{secret}{index};" for token, index in self._ids.items()}
        self._aliased = Backend(backend.model)
        self._aliased.normalizer, self._aliased.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        renamed = {index: self._rename(token) for index, token in sorted(added.items())}
        self._aliased.add_tokens(list(renamed.values()))
        self._added_ids = {self._aliased.token_to_id(each.content): index for index, each in renamed.items()}

    def encode(
        self,
        chat: Conversation,
        render: Callable[[Conversation], str],
        encode: Callable[[Backend, str], list[int]],
    ) -> list[int]:
        """The ids are the usual ones, unless those hold a control token that the template did not write."""
        text = render(chat)
        ids = encode(self._backend, text)
        secret = _secret(4)
        masks = [(edge, secret + chr(_RARE[index])) for index, edge in enumerate(self._edges)]
        hidden = Conversation(
            [self._hide_all(each, masks) | {"content": self._hide(each, masks)} for each in chat.messages],
            {name: self._hide_all(value, masks) for name, value in chat.variables.items()},
        )
        masked = text if hidden == chat else render(hidden)
        written = self._pattern.findall(masked)
        # A normaliser, or the model's own vocabulary, may make a control token of text that holds none.
        allowed = (self._ids[token] for token in written)
        controls = (each for each in ids if each in self._reserved)
        if written == self._pattern.findall(text) and all(each in allowed for each in controls):
            return ids
        aliased = self._pattern.sub(lambda found: self._aliases[found[0]], masked)
        aliased = _replace(aliased, ((mask, edge) for edge, mask in masks))
        return [index for each in encode(self._aliased, aliased) for index in self._from_aliased(each)]

    def _hide_all(self, value: Any, masks: Sequence[tuple[str, str]]) -> Any:
        """A plain word stays, since a template looks up keys and roles by theirs."""
        if isinstance(value, str):
            return (
                value if value.isidentifier() and not self._pattern.search(value) else _replace(value, masks)
            )
        if isinstance(value, Mapping):
            return {self._hide_all(key, masks): self._hide_all(item, masks) for key, item in value.items()}
        return [self._hide_all(item, masks) for item in value] if isinstance(value, list) else value

    def _hide(self, message: Mapping[str, Any], masks: Sequence[tuple[str, str]]) -> str:
        """An answer that is sent back keeps the two tags of its reasoning, as the model wrote them."""
        content: str = message["content"]
        if message["role"] != "assistant" or not self._shows_reasoning:
            return _replace(content, masks)
        before, opening, _ = content.partition(_OPENS_REASONING)
        start = before + opening if opening and not before.strip() else ""
        reasoning, closing, answer = content[len(start) :].partition(_CLOSES_REASONING)
        return start + _replace(reasoning, masks) + closing + _replace(answer, masks)

    def _rename(self, token: AddedToken) -> AddedToken:
        alias = self._aliases.get(token.content)
        return AddedToken(
            alias or token.content,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            single_word=token.single_word and not alias,
            normalized=token.normalized and not alias,
        )

    def _from_aliased(self, index: int) -> list[int]:
        """A control token that the model itself made of text is encoded again, a character at a time."""
        if index in self._added_ids:
            return [self._added_ids[index]]
        if index not in self._reserved:
            return [index]
        model = self._backend.model
        pieces = (piece.id for character in model.id_to_token(index) for piece in model.tokenize(character))
        return [piece for piece in pieces if piece not in self._reserved]


def _is_control(token: str, template_text: str) -> bool:
    """A vocabulary may be extended with words, spaces and operators, which a template holds by chance."""
    is_markup = re.search(r"[^\W_]", token) and re.search(r"[^\w\s]", token)
    return bool((is_markup and token in template_text) or _CUSTOMARY.fullmatch(token))


def _secret(length: int) -> str:
    return "".join(chr(secrets.choice(_RARE)) for _ in range(length))


def _replace(text: str, pairs: Iterable[tuple[str, str]]) -> str:
    for old, new in pairs:
        text = text.replace(old, new)
    return text
