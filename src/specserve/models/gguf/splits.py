"""The pre-tokenizers of byte-level BPE. A GGUF file holds only their names."""

from typing import NamedTuple


class Split(NamedTuple):
    """What the tokenizer.json of the models with this name says."""

    pattern: str = ""  # Without one, words are split as in GPT-2.
    isolates_digits: bool = False
    ignores_merges: bool = False  # A word that is in the vocabulary is one token, whatever the merges make.
    composes: bool = False  # The text is normalised to NFC.
    adds_bos: bool = False  # This applies if the file does not say.


_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_ENDING}|{_LEAD}\p{{L}}+"
_CASED_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"

_LLAMA3 = Split(rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}", ignores_merges=True, adds_bos=True)
_QWEN2 = Split(rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}", composes=True)
_TEKKEN = Split(rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}", ignores_merges=True, adds_bos=True)
_GPT4O = Split(rf"(?:{_CASED_WORDS}){_ENDING}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}")
_MARKED_WORDS = rf"{_ENDING}|{_LEAD}[\p{{L}}\p{{M}}]+"
_QWEN35 = Split(rf"{_MARKED_WORDS}|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}", composes=True)

SPLITS = {
    "gpt-2": Split(),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _LLAMA3),
    "smaug-bpe": _LLAMA3._replace(adds_bos=False),  # SmolLM3 gets this name too.
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    **dict.fromkeys(["smollm", "starcoder", "refact"], Split(isolates_digits=True)),
    "tekken": _TEKKEN,
    "qwen35": _QWEN35,
    "gpt-4o": _GPT4O,  # Phi-4-mini gets this name, and Phi-4 the next.
    "dbrx": Split(_LLAMA3.pattern),
}
