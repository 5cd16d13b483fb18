"""A draft model of another vocabulary. Scripted models show its guesses, and random ones its exactness."""

import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from specserve import LLM, ConfigError, SamplingParams
from specserve.backends.base import physical_slot
from specserve.backends.batch import flatten
from specserve.core.runtime import Request
from specserve.core.sampling import Sampler
from specserve.drafters.base import LoadedModel, Query
from specserve.drafters.through_text import TextDrafter
from specserve.engine.sequence import Sequence
from specserve.models.checkpoint import Checkpoint
from specserve.models.tokenizer import Tokenizer
from support import EVERY_TOKEN, NGRAM, drafted_by, fit_of_tokens_2_and_3, network_of, save_tiny

BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
TARGET_WORDS = ["12", "123", ".\n", "  ", "ab", "é"]
DRAFT_WORDS = ["\n ", "\n  ", "cd", "cde", "東".encode()[:2], "東"]


def save_bytes(folder, words, lacking="", template="{{ messages[0].content }}", tags=(), **config):
    """Each word is a token, made of an earlier one and one more byte."""

    def spell(word):
        whole = word if isinstance(word, str) else "東"
        letters = BYTES.pre_tokenize_str(whole)[0][0]
        return letters if isinstance(word, str) else letters[: len(word)]

    alphabet = sorted(set(BYTES.alphabet()) - set(lacking))
    names = [*alphabet, *map(spell, words)]
    merges = [(name[:-1], name[-1]) for name in names[len(alphabet) :]]
    tokenizer = Backend(models.BPE({name: at for at, name in enumerate(names)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = BYTES, decoders.ByteLevel()
    tokenizer.add_special_tokens(["<mark>"])
    tokenizer.add_tokens(list(tags))
    save_tiny(folder, vocab_size=len(names) + 1 + len(tags), **config)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template).save_pretrained(
        folder
    )
    return folder


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_bytes(tmp_path_factory.mktemp("target"), TARGET_WORDS)


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    folder, template = tmp_path_factory.mktemp("draft"), "Q: {{ messages[0].content }}<mark>"
    return save_bytes(folder, DRAFT_WORDS, "~", template, max_position_embeddings=128)


class Reciter:
    """It knows one text in its own tokens, and goes on with it from whatever its cache really holds."""

    def __init__(self, ids, width):
        self.ids, self.width, self.cache, self.rows = ids, width, {}, 0

    def forward(self, segments):
        batch = flatten(segments)
        self.cache |= zip(batch.slot_mapping.tolist(), batch.token_ids.tolist(), strict=True)
        self.rows += len(batch.token_ids)
        logits = np.full((len(batch.logits_indices), self.width), -30, np.float32)
        for line, row in zip(logits, batch.logits_indices, strict=True):
            length, table = batch.context_lens[row], batch.block_tables[batch.segments[row]]
            slots = [*range(length), *(length + np.flatnonzero(batch.ancestors[row]))]
            recent = [self.cache[physical_slot(table, slot)] for slot in slots][-8:]
            ends = [end for end in range(1, len(self.ids)) if self.ids[:end][-8:] == recent]
            line[self.ids[ends[0]] if ends else -1] = 0
        return logits


class Recital:
    def __init__(self, target, draft, text, max_positions=512):
        self.target, self.own = (Tokenizer(Checkpoint.open(str(each))) for each in (target, draft))
        self.model = Reciter(self.own.encode(text), len(self.own.tokens))
        shared = 64, True, (self.target, len(self.target.tokens))
        self.drafter = TextDrafter(None, LoadedModel(self.model, network_of(draft), max_positions, *shared))

    def start(self, prompt, salt="", grammar=None):
        ids, own = self.target.encode(prompt), self.own.encode(prompt)
        request = Request(id="", prompt=ids, draft_prompt=own, max_tokens=999, cache_salt=salt)
        sequence = Sequence(request, None, Sampler(request, len(self.target.tokens), grammar), ids, 999, [0])
        self.drafter.start(sequence, 0)
        return sequence

    def misses(self, prompt, answer, depth, salt=""):
        """Follows the answer in steps of `depth` guesses and a bonus token."""
        sequence, ids, missed = self.start(prompt, salt), self.target.encode(answer), []
        for at in range(0, len(ids), depth + 1):
            while self.drafter.lag(sequence):
                self.drafter.prefill([sequence], 16)
            step = ids[at : at + depth + 1]
            for level, token in enumerate(step[:depth]):
                (found,) = self.drafter.propose([Query(sequence, [tuple(step[:level])], depth, 4, False)])
                if not (found and found[0].token == token and found[0].confidence > 0.9):
                    missed.append(self.target.tokens[token])
            sequence.tokens += step
            self.drafter.commit(sequence, step)
        self.drafter.finish(sequence)
        return missed


@pytest.mark.parametrize("depth", [1, 2, 5, 40])
@pytest.mark.parametrize(
    "answer",
    [
        "x123 12 1231 ab aab.\nq",  # The target's tokens are longer.
        "xcde cd ccdcde q",  # The target's end inside the drafter's.
        "if.\n  x\n y\n   z",  # The two cut white space at different places.
        "x東é東京éq",  # Tokens end inside characters.
    ],
)
def test_a_model_that_knows_the_text_guesses_each_of_the_targets_tokens(target, draft, answer, depth):
    assert Recital(target, draft, f"Go: {answer}!").misses("Go: ", answer, depth) == []


@pytest.mark.parametrize("strange", ["~", "<mark>"])
def test_it_goes_on_after_a_byte_that_it_lacks_or_a_special_token(target, draft, strange):
    assert Recital(target, draft, "Go: uvwxyz!").misses("Go: ", f"uvw{strange}xyz", 7) == [strange]


@pytest.mark.parametrize(
    ("answer", "allowed", "expected"),
    [("</b>", [" ", "</b>"], "</b>"), ("</b>", None, "<"), ("\t", ["\t", "\t\t"], "\t")],
)
def test_the_start_of_a_tag_stands_for_the_one_that_a_guide_allows(
    tmp_path, draft, answer, allowed, expected
):
    tags = ["</a>", "</b>", "\t\t"]
    prompt = "".join(tags) + "Go: x"
    recital, grammar = Recital(save_bytes(tmp_path, [], tags=tags), draft, f"{prompt}{answer}!"), None
    if allowed:
        mask = np.isin(np.arange(len(recital.target.tokens)), [*map(recital.target.encode, allowed)])
        grammar = SimpleNamespace(fetch=lambda _: True, allowed=lambda _: mask)
    ((best,),) = recital.drafter.propose([Query(recital.start(prompt, grammar=grammar), [()], 1, 4, False)])
    assert recital.target.decode([best.token]) == expected
    assert best.confidence > 0.9


def distinct(count):
    return "".join(random.Random(0).choices("ghijklmnopqrstuvwxyz", k=count))


def test_it_keeps_its_cache_across_steps_and_within_a_scope(target, draft):
    text = distinct(260)
    recital, rows = Recital(target, draft, text + "!"), []
    for salt in ("a", "a", "b", None, None):
        recital.model.rows = 0
        assert recital.misses(text[:200], text[200:], 4, salt) == []
        rows.append(recital.model.rows)
    assert rows[0] <= 260 + 2 * 60 / 5
    assert rows == [rows[0], rows[0] - 128, rows[0], rows[0], rows[0]]
    assert recital.drafter._pool.num_free == 64


def test_a_preempted_request_gives_up_its_blocks(target, draft):
    recital = Recital(target, draft, text := distinct(200))
    waiting, running = recital.start(text, None), recital.start(text[:9], None)
    waiting.block_table = []
    recital.drafter.prefill([running], 16)
    assert recital.drafter._pool.num_free == 63


def test_a_text_beyond_its_context_gives_it_a_window(target, draft):
    text = distinct(400)
    assert Recital(target, draft, text + "!", max_positions=80).misses(text[:200], text[200:], 4) == []


@pytest.fixture(scope="module")
def llm(target, draft):
    with LLM(target, [NGRAM, drafted_by(draft, use_heterogeneous_vocab=True)], num_threads=1) as llm:
        yield llm


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.8, "seed": 1},
        {"repetition_penalty": 1.5},
        {"regex": "[0-9]{9}, then [a-e]{30}", "stop": "<mark>"},
    ],
)
def test_ids_are_those_of_plain_decoding(llm, options):
    prompts = ["a", "~", "<mark>", "東京 123.\n  ", distinct(300)]
    params = SamplingParams(max_tokens=50, **options)
    expected = [each.outputs for each in llm.generate(prompts, replace(params, speculation="off"))]
    for length in (None, 3):
        results = llm.generate(prompts, replace(params, speculation="draft_model", num_draft_tokens=length))
        assert [each.outputs for each in results] == expected
        assert {each.gate_reason for each in results} == {""}
        assert all(each.total_draft_tokens for each in results)


@pytest.mark.slow
def test_unseeded_answers_have_the_targets_distribution(target):
    """The target is its own draft model, so that many guesses are accepted."""
    params = SamplingParams(temperature=0.8, top_k=3, max_tokens=4, speculation="draft_model")
    with LLM(target, drafted_by(target, use_heterogeneous_vocab=True), max_num_seqs=8, num_threads=1) as llm:
        results = llm.generate([EVERY_TOKEN] * 600, params)
    assert sum(each.total_accepted_draft_tokens for each in results) > 100
    assert fit_of_tokens_2_and_3(target, [each.outputs[0].token_ids for each in results]) > 1e-4


def prompt_of(draft, llm, **values):
    generation = llm._frontend.start(llm._frontend.parse({"max_tokens": 1, **values}))
    list(generation)
    return Tokenizer(Checkpoint.open(str(draft))).decode(generation.request.draft_prompt, with_special=True)


def test_it_reads_a_chat_in_its_own_template(llm, draft):
    read = partial(prompt_of, draft, llm)
    assert read(text_input="Why?", chat=True) == "Q: Why?<mark>"
    assert read(text_input="Why?<mark>") == "Why?"
    assert read(text_input="Why?", speculation="ngram") == ""


def test_with_tools_it_reads_the_targets_prompt_which_shows_the_form_of_a_call(tmp_path):
    # Each template is that of a family whose calls are described in the prompt.
    chat = "{% for each in messages %}{{ each.content }}<mark>{% endfor %}"
    target = save_bytes(
        tmp_path / "target", [], template=f"Reasoning Mode: /think {chat}", max_position_embeddings=1024
    )
    draft = save_bytes(
        tmp_path / "draft", [], template=f"named SmolLM, trained by Hugging Face<|im_end|>{chat}"
    )
    tools = '[{"type": "function", "function": {"name": "f"}}]'
    with LLM(target, drafted_by(draft, use_heterogeneous_vocab=True), num_threads=1) as llm:
        text = prompt_of(draft, llm, text_input="Why?", chat=True, tools=tools, end_id=256)
    assert text.startswith("Reasoning Mode")
    assert text.endswith("<args-json-object>}\n</tool_call><mark>Why?<mark>")


def test_without_the_key_another_vocabulary_is_refused(target, draft, tiny):
    with pytest.raises(ConfigError, match=r"has another vocabulary .* `use_heterogeneous_vocab: true`"):
        LLM(target, drafted_by(draft))
    with pytest.raises(
        ConfigError, match=r"use_heterogeneous_vocab: .* the bytes of this model's tokens are unknown"
    ):
        LLM(target, drafted_by(tiny, use_heterogeneous_vocab=True))
