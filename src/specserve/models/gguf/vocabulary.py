"""From GGUF's keys to the tokenizer that the file was converted from, and its settings."""

import re
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from specserve.models.gguf.header import Metadata
from specserve.models.gguf.splits import SPLITS, Split

_KEY = "tokenizer.ggml."
_SPACE = "▁"
_SPARE = re.compile(r"\[PAD\d+\]")
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}  # transformers' names, and GGUF's
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # As in llama.cpp, these hold if the file is silent.
# The converter keeps one of a model's EOS ids. These are the others, at which llama.cpp stops too.
_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|eom_id|>")
_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")
_OPTIONAL_IDS = ("seperator", "mask", "cls", "prefix", "suffix", "middle")
# With these values, these keys change no text's ids. "seperator" is GGUF's spelling.
_IDLE = {
    **dict.fromkeys(["pre", "scores", "merges", "token_type_count", "clean_spaces"], ...),
    **dict.fromkeys(["add_sep_token", "add_space_prefix"], ...),
    **dict.fromkeys([f"{role}_token_id" for role in _OPTIONAL_IDS], ...),
    **dict.fromkeys([f"fim_{role}_token_id" for role in ("pre", "suf", "mid", "pad", "rep", "sep")], ...),
    **dict.fromkeys(["remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"], False),
    **dict.fromkeys([f"add_{role}_token" for role in ("padding", "unknown", *_OPTIONAL_IDS)], False),
    "suppress_tokens": [],
}


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._tokens: list[str] = metadata.read_list(f"{_KEY}tokens", str)
        self._types: list[int] = metadata.read_list(f"{_KEY}token_type", int, len(self._tokens))
        # The converter names the embedding's spare rows, which the original tokenizer does not know.
        self._ids = {token: at for at, token in enumerate(self._tokens) if not _SPARE.fullmatch(token)}

    def files(self) -> tuple[str, dict[str, Any], list[int]]:
        """Returns tokenizer.json, tokenizer_config.json's values, and the EOS ids."""
        settings = {"chat_template": self._metadata.read("tokenizer.chat_template", str, None)}
        for name, role in _ROLES.items():
            # transformers makes a special token of any that is named, and a padding id may be that of "!".
            for index in self._id_of(role):
                if self._types[index] in _SPECIAL or self._tokens[index][1:].endswith(">"):
                    settings[f"{name}_token"] = self._tokens[index]
        ends = [index for role in ("eos", "eot", "eom") for index in self._id_of(role)]
        if (key := f"{_KEY}eos_token_ids") in self._metadata:  # Ollama's converter keeps them all.
            ends += self._metadata.read_list(key, int)
        ends += [self._ids[end] for end in _ENDS if end in self._ids]
        tokenizer = self._tokenizer()
        self._metadata.refuse_unread(_KEY, _IDLE)
        return tokenizer.to_str(), settings, ends

    def _read(self, key: str, kind: type, *default: Any) -> Any:
        return self._metadata.read(_KEY + key, kind, *default)

    def _id_of(self, role: str) -> list[int]:
        """Returns one id, or none. Old files write 2**32 - 1 for none."""
        usual = _SENTENCEPIECE_IDS if self._read("model", str) == "llama" else {}
        index = self._read(f"{role}_token_id", int, usual.get(role, -1))
        return [index] if 0 <= index < len(self._tokens) and self._tokens[index] in self._ids else []

    def _tokenizer(self) -> Tokenizer:
        if (model := self._read("model", str)) == "llama":
            tokenizer, adds_bos = self._sentencepiece(), True
        elif model == "gpt2":
            if (name := self._read("pre", str)) not in SPLITS:
                raise ValueError(f"{_KEY}pre {name!r:.60} is not supported; these are: {', '.join(SPLITS)}")
            tokenizer, adds_bos = self._byte_level(SPLITS[name]), SPLITS[name].adds_bos
        else:
            raise ValueError(f"{_KEY}model {model!r:.60} is not supported; only gpt2 and llama are")
        # The file does not say so, but Phi-3's own tokenizer drops white space after most special tokens.
        is_phi3 = model == "llama" and self._metadata["general.architecture"] == "phi3"
        added = {token: self._types[index] for token, index in self._ids.items()}
        listed = (token for token, kind in added.items() if kind in (*_SPECIAL, TokenType.USER_DEFINED))
        tokenizer.add_tokens([
            AddedToken(
                token,
                special=added[token] in _SPECIAL,
                normalized=False,
                rstrip=is_phi3 and token not in _UNSTRIPPED,
            )
            for token in listed
        ])  # fmt: skip
        first = self._id_of("bos") if self._read("add_bos_token", bool, adds_bos) else []
        last = self._id_of("eos") if self._read("add_eos_token", bool, False) else []
        tokenizer.post_processor = processors.TemplateProcessing(
            single=["bos"] * len(first) + ["$A"] + ["eos"] * len(last),
            special_tokens=[
                {"id": role, "ids": ids, "tokens": [self._tokens[index] for index in ids]}
                for role, ids in (("bos", first), ("eos", last))
            ],
        )
        return tokenizer

    def _byte_level(self, split: Split) -> Tokenizer:
        merges = [merge.partition(" ")[::2] for merge in self._metadata.read_list(f"{_KEY}merges", str)]
        for left, right in merges:
            if not (left in self._ids and right in self._ids and left + right in self._ids):
                raise ValueError(f"the merge of {left!r:.60} and {right!r:.60} is not in its vocabulary")
        tokenizer = Tokenizer(models.BPE(self._ids, merges, ignore_merges=split.ignores_merges))
        if self._read("normalizer.nfc", bool, split.composes):
            tokenizer.normalizer = normalizers.NFC()
        steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if split.isolates_digits else []
        steps += [pre_tokenizers.Split(Regex(split.pattern), "isolated")] if split.pattern else []
        steps += [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split.pattern)]
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        unknown = next((token for token, n in self._ids.items() if self._types[n] == TokenType.UNKNOWN), None)
        model = models.BPE(self._ids, self._merges(), unk_token=unknown, fuse_unk=True, byte_fallback=True)
        tokenizer, has_prefix = Tokenizer(model), self._read("add_space_prefix", bool, True)
        # Older files do not say. Mistral's, which have this token, put a space only at the start.
        usual = "first" if has_prefix and "[INST]" in self._ids else ""
        if scheme := self._read("metaspace.prepend_scheme", str, usual):
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
            has_prefix = scheme != "never"
        else:  # As in Llama 2's tokenizer.json, the text after each special token gets a space too.
            prefix = [normalizers.Prepend(_SPACE)] * has_prefix
            tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * has_prefix)
        return tokenizer

    def _merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins the pair that makes the piece of the best score, and of those the leftmost."""
        scores = self._metadata.read_list(f"{_KEY}scores", float, len(self._tokens))
        pieces = {token: scores[n] for token, n in self._ids.items() if self._types[n] == TokenType.NORMAL}
        if len(set(pieces.values())) == 1:
            # Without a tokenizer.model the converter has no scores. Ids follow them, but for runs of spaces.
            pieces = {piece: -self._ids[piece] if piece.strip(_SPACE) else -1e9 for piece in pieces}
        cuts = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, min(len(piece), 1024)))
        merges = [(left, right) for left, right in cuts if left in pieces and right in pieces]
        return sorted(merges, key=lambda pair: (pieces["".join(pair)], *map(len, pair)), reverse=True)
