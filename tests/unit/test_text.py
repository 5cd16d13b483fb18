import json

import numpy as np
import pytest
import sentencepiece
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models

from specserve.core.files import load_config
from specserve.frontend.inputs import parse_inputs
from specserve.frontend.text import Detokenizer, StopFilter
from specserve.frontend.words import bad_sequences
from specserve.models.checkpoint import Checkpoint
from specserve.models.tokenizer import Tokenizer
from support import ROOT, SMALL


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
    text = text.removesuffix("<|im_end|>")
    chat = auto.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_dict=True
    )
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


def test_a_checkpoint_with_only_a_sentencepiece_model(tmp_path):
    """As Vicuna's is, with the chat template that configs/vicuna-7b.yaml gives it."""
    text = (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
    options = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_prefix=tmp_path / "tokenizer", vocab_size=500, **options
    )
    settings = {"add_bos_token": True, "bos_token": "<s>", "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    template = load_config(ROOT / "configs/vicuna-7b.yaml", {}).chat_template
    tokenizer = Tokenizer(Checkpoint.open(str(tmp_path)), template)

    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert tokenizer.encode("The sky is blue 🦜") == [1, *original.encode("The sky is blue 🦜")]
    banned = bad_sequences(parse_inputs({"text_input": "a", "bad_words": ["the"]}, {}), tokenizer)
    assert {"the", "▁the"} <= {"".join(original.id_to_piece(list(ids))) for ids in banned}
    chat = tokenizer.encode_chat("Hi")
    assert (chat[0], chat.count(1)) == (1, 1)
    assert tokenizer.decode(chat).endswith(
        "detailed, and polite answers to the user's questions. USER: Hi ASSISTANT:"
    )


def test_only_what_may_begin_a_stop_string_is_held_back():
    stops = StopFilter(["abc", "bx"])
    assert [stops.push(text) for text in ("1a", "b", "a", "b", "x2")] == ["1", "", "ab", "", "a"]
    assert stops.stopped
