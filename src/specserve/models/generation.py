"""What a checkpoint says about generating: where an answer ends, and how its tokens are drawn."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from specserve.core.errors import ConfigError, explain, one_line
from specserve.core.files import read_text
from specserve.core.options import Sampling

if TYPE_CHECKING:
    from specserve.models.checkpoint import Checkpoint

_CONFIGS = ("generation_config.json", "config.json")
# transformers writes this into a config.json that states none. In most newer vocabularies it is "#".
_LLAMAS_EOS = 2
_EOS_NAMES = ("eos_token", "eot_token")
_MARKUP = re.compile(r"<.*\w.*>")  # A turn's end may have been added without being marked special.
_SAMPLING_KEYS = [key for key in Sampling.model_fields if key not in ("seed", "min_tokens")]
# These keys change what transformers' `generate` chooses, so only the values that do nothing are accepted.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(["dola_layers", "exponential_decay_length_penalty", "watermarking_config"], ()),
    **dict.fromkeys(["forced_bos_token_id", "forced_eos_token_id"], ()),
    **dict.fromkeys(["bad_words_ids", "constraints", "force_words_ids", "sequence_bias"], ([], {})),
    **dict.fromkeys(["begin_suppress_tokens", "stop_strings", "suppress_tokens"], ([],)),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "no_repeat_ngram_size", "min_new_tokens"], (0,)),
    **dict.fromkeys(["penalty_alpha", "token_healing"], (0,)),
    **dict.fromkeys(["encoder_repetition_penalty", "guidance_scale", "num_beams"], (1,)),
    "min_length": (0, 1),  # It counts the prompt.
}
_UNSUPPORTED_IF_SAMPLED = {"epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": (), "typical_p": (1,)}


def read_sampling_defaults(checkpoint: "Checkpoint") -> dict[str, float | int]:
    """Returns the `Sampling` fields that are stated. As in transformers, temperature needs `do_sample`."""
    file = next(filter(checkpoint.has, _CONFIGS), "config.json")
    origin = f"model {checkpoint.name!r}: {file}"
    stated = {key: value for key, value in checkpoint.read_json(file).items() if value is not None}
    is_sampled = stated.get("do_sample", False)
    if is_sampled not in (True, False):
        raise ConfigError(f"{origin}: do_sample: should be true or false, not {is_sampled!r:.60}")
    for key, neutral in (_UNSUPPORTED | (_UNSUPPORTED_IF_SAMPLED if is_sampled else {})).items():
        if key in stated and stated[key] not in neutral:
            raise ConfigError(
                f"{origin}: {key} {stated[key]!r:.60} is not supported; serve a copy without that key"
            )
    values = {key: stated[key] for key in _SAMPLING_KEYS if key in stated}
    if is_sampled:
        values.setdefault("temperature", 1.0)
    else:
        values.pop("temperature", None)
    if values.get("top_k") == -1:  # vLLM writes -1 for "no limit".
        values["top_k"] = 0
    try:
        return Sampling(**values).model_dump(include=set(values))
    except ValidationError as error:
        raise ConfigError(f"{origin}: {explain(error.errors()[0], ())}") from None


def read_eos_ids(checkpoint: "Checkpoint", chat_template: str | None = None) -> tuple[int, ...]:
    """Both configs, the tokenizer and the chat template (by default the checkpoint's) each add theirs."""
    ids, others = (list(_configured_eos_ids(checkpoint, file)) for file in _CONFIGS)
    settings = [_optional(checkpoint, file) for file in ("tokenizer_config.json", "special_tokens_map.json")]
    vocabulary, special = _vocabulary(checkpoint, settings[0])
    is_left_over = ids and special and _LLAMAS_EOS not in map(vocabulary.get, special)
    ids += [token for token in others if not (is_left_over and token == _LLAMAS_EOS)]
    named = [_named_tokens(each) for each in settings]
    ends = [each.get(name) for each in named for name in _EOS_NAMES]
    if not any(ends) and checkpoint.has("tokenizer.model"):
        ends.append("</s>")  # Llama's tokenizer assumes this one.
    if template := chat_template or stored_chat_template(checkpoint, settings[0]):
        ends.append(_end_of_turn(template, named[0] | named[1], special))
    ids += [vocabulary[token] for token in ends if token in vocabulary]
    # An id that the embedding or the tokenizer lacks is never generated.
    size = max(vocabulary.values(), default=max(ids, default=0)) + 1
    size = min(size, checkpoint.read_json("config.json").get("vocab_size") or size)
    return tuple(token for token in dict.fromkeys(ids) if 0 <= token < size)


def _optional(checkpoint: "Checkpoint", file: str) -> dict[str, Any]:
    return checkpoint.read_json(file) if checkpoint.has(file) else {}


def _configured_eos_ids(checkpoint: "Checkpoint", file: str) -> Iterator[int]:
    values = _optional(checkpoint, file)
    nested = values["text_config"] if isinstance(values.get("text_config"), dict) else {}
    stated = nested.get("eos_token_id") if values.get("eos_token_id") is None else values["eos_token_id"]
    for token in stated if isinstance(stated, list) else [stated]:
        if type(token) is int:
            yield token
        elif token is not None:
            raise ConfigError(
                f"model {checkpoint.name!r}: {file}: eos_token_id: should be an id or a list of ids, "
                f"not {stated!r:.60}"
            )


def _named_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """A token such as `eos_token` is stored as its text, or as an object that holds the text."""
    extra = settings.get("extra_special_tokens")
    stored = (extra if isinstance(extra, dict) else {}) | settings
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in stored.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


def _vocabulary(checkpoint: "Checkpoint", settings: dict[str, Any]) -> tuple[dict[str, int], set[str]]:
    """Returns each token's id, and the special or markup tokens. Both are empty without a tokenizer."""
    ids: dict[str, int] = {}
    special: set[str] = set()
    try:
        if (path := checkpoint.folder / "tokenizer.json").exists():
            from tokenizers import Tokenizer

            tokenizer = Tokenizer.from_str(read_text(path))
            ids = tokenizer.get_vocab()
            listed = tokenizer.get_added_tokens_decoder().values()
            special = {each.content for each in listed if each.special or _MARKUP.fullmatch(each.content)}
        elif (path := checkpoint.folder / "tokenizer.model").exists():
            from sentencepiece import SentencePieceProcessor  # type: ignore[import-untyped]

            pieces = SentencePieceProcessor(model_proto=path.read_bytes())
            ids = {pieces.id_to_piece(index): index for index in range(len(pieces))}
            special = {token for token, index in ids.items() if pieces.is_control(index)}
        added = settings.get("added_tokens_decoder") or {}
        special |= {each["content"] for each in added.values() if each.get("special")}
        later = {each["content"]: int(index) for index, each in added.items()}
    except Exception as error:  # The tokenizers library raises plain Exception.
        cause = one_line(error)
        raise ConfigError(f"model {checkpoint.name!r}: cannot load its tokenizer: {cause}") from None
    return (_optional(checkpoint, "added_tokens.json") | later | ids, special) if ids else ({}, set())


def stored_chat_template(checkpoint: "Checkpoint", settings: dict[str, Any]) -> str | None:
    if (path := checkpoint.folder / "chat_template.jinja").exists():
        return read_text(path)
    # A model that also sees images may have a template only for its processor.
    stored = settings.get("chat_template") or _optional(checkpoint, "chat_template.json").get("chat_template")
    if isinstance(stored, list):
        return next((each.get("template") for each in stored if each.get("name") == "default"), None)
    return stored if isinstance(stored, str) else None


def _end_of_turn(template: str, named: dict[str, str], special: set[str]) -> str | None:
    """Returns the special token that the template writes straight after the assistant's message."""
    from transformers.utils.chat_template_utils import render_jinja_template

    answer = "a probe answer"
    chat = [{"role": "user", "content": "a probe message"}, {"role": "assistant", "content": answer}]
    for messages in (chat, [*chat, chat[0]]):  # Some templates leave the last message open.
        try:
            (text,), _ = render_jinja_template([messages], chat_template=template, **named)
        except Exception:  # A template may raise anything. A chat request then reports the error.
            continue
        if ends := [token for token in special if text.partition(answer)[2].lstrip().startswith(token)]:
            return max(ends, key=len)
    return None
