import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models

from specserve.frontend.text import Detokenizer, StopFilter
from specserve.models.checkpoint import Checkpoint
from specserve.models.tokenizer import Tokenizer
from support import SMALL


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint.open(SMALL))


def pieces(decode, ids, prompt=()):
    detokenizer = Detokenizer(decode, prompt)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def test_the_tokenizer_agrees_with_transformers(tokenizer):
    auto = transformers.AutoTokenizer.from_pretrained(SMALL)
    text = "Größe: 12345 🦜\n\n  def f(x):<|im_end|>"
    assert tokenizer.encode(text) == auto(text).input_ids
    chat = auto.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
    assert tokenizer.encode_chat(text) == chat["input_ids"]


def test_characters_are_never_split(tokenizer):
    ids = tokenizer.encode(" 🦜鬱" * 8)
    assert "\ufffd" not in "".join(pieces(tokenizer.decode, ids))
    for count in range(len(ids) + 1):
        assert "".join(pieces(tokenizer.decode, ids[:count], ids)) == tokenizer.decode(ids[:count])


def test_any_ids_decode_as_they_would_at_once(tokenizer):
    rng = np.random.default_rng(0)
    for _ in range(500):
        ids = rng.integers(260, size=20).tolist()  # special tokens and single bytes, mostly not valid UTF-8
        assert "".join(pieces(tokenizer.decode, ids)) == tokenizer.decode(ids)


def test_a_sentencepiece_decoder_keeps_its_spaces_and_bytes():
    parrot = [f"<0x{byte:02X}>" for byte in "🦜鬱".encode()]
    vocabulary = {token: index for index, token in enumerate(["▁a", "▁b", *parrot])}
    backend = Backend(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    both = list(range(2, 9))
    assert "".join(pieces(backend.decode, [1, *both, *both, 0], prompt=[0])) == " b🦜鬱🦜鬱 a"
    assert "".join(pieces(backend.decode, [*both, 1], prompt=[0, *both])) == "🦜鬱 b"


def test_only_what_may_begin_a_stop_string_is_held_back():
    stops = StopFilter(["abc", "bx"])
    assert [stops.push(text) for text in ("1a", "b", "a", "b", "x2")] == ["1", "", "ab", "", "a"]
    assert stops.stopped
