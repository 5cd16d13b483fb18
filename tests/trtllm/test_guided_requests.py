"""Guides and the options of agents and harnesses, from the build to the stand-in for NVIDIA's backend."""

import json
import re

import jsonschema
import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from specserve import InvalidRequest
from specserve.core.runtime import Guide
from specserve.frontend.choices import Choices
from specserve.frontend.frontend import Frontend
from specserve.frontend.generation import join
from specserve.triton.deployment import prepare
from specserve.trtllm.manifest import MANIFEST
from standin.machine import save_medusa
from standin.stack import PROMPT, Stack
from support import NGRAM, save_tiny

LETTERS = sorted(pre_tokenizers.ByteLevel.alphabet())
CONTROL, *EOS, THINK, END_THINK = range(len(LETTERS), len(LETTERS) + 5)
SIZE = len(LETTERS) + 7  # The embedding is padded.
TEMPLATE = """{{ tools }}{% for each in messages %}{{ each.content }}{% for call in each.tool_calls %}
<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<turn>{% endfor %}<start><think>"""
FIRST_KEYS = {"version", "tensorrt_llm", "folder", "settings", "num_gpus", "engines"}
FIRST_KEYS |= {"vocab_size", "embedding_size", "logits_size"}
PROPERTIES = {"a": {"type": "integer", "minimum": 3, "maximum": 120}, "b": {"enum": ["x y", None]}}
SCHEMA = Guide("json_schema", json.dumps({"type": "object", "properties": PROPERTIES, "required": ["b"]}))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("bytes"), vocab_size=SIZE, eos_token_id=EOS)
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(LETTERS)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<start>", "<end>", "<turn>"])
    tokenizer.add_tokens(["<think>", "</think>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE).save_pretrained(
        folder
    )
    return folder


@pytest.fixture
def stack(in_machine, model):
    return Stack(in_machine, model=model, speculative_config=NGRAM)


def run(stack, guide=SCHEMA, stop_ids=EOS, fields=None, **options):
    return stack.run(stop_ids=stop_ids, fields={"guide": guide, **(fields or {})}, **options)


def test_a_guided_answer_fits_and_is_one_call_to_the_target(in_machine, tmp_path, model):
    stack = Stack(in_machine, model=model, speculative_config=[save_medusa(tmp_path / "m", 72, SIZE), NGRAM])
    decode = transformers.AutoTokenizer.from_pretrained(model).decode
    for method in ("auto", "medusa", "ngram"):
        *ids, last = run(stack, method=method)
        jsonschema.validate(
            json.loads(decode(ids)), json.loads(SCHEMA.text) | {"additionalProperties": False}
        )
        assert (last in EOS, stack.sent, stack.decision.reason) == (True, ["target"], "options")
    pattern = "(yes|no)-[a-z]{3,9}"
    assert re.fullmatch(pattern, decode(run(stack, Guide("regex", pattern))[:-1]))


@pytest.mark.parametrize("eos", EOS)
def test_each_eos_ends_the_call_and_no_control_token_passes_for_text(stack, eos):
    bias = {CONTROL: 90, eos: 80, LETTERS.index("a"): 70}
    ids = run(stack, Guide("regex", "..+"), fields={"logit_bias": bias}, temperature=1)
    assert (ids, stack.last.finish_reason) == ([LETTERS.index("a")] * 2 + [eos], "stop")
    assert list(stack.target.vocabulary.has_text[[CONTROL, eos, THINK]]) == [False, False, True]


def test_what_a_guide_cannot_go_with_is_refused_before_any_call(stack):
    cases = {
        "min_tokens": {"min_tokens": 2},
        "bad_words": {"fields": {"bad_words": [(1,)]}},
        "end_id": {"stop_ids": EOS[:1]},
        "stop_token_ids": {"stop_ids": [*EOS, 1]},
        "guided_decoding_guide_type": {"guide": Guide("ebnf_grammar", 'root ::= "a"')},
        "guided_decoding_guide": {"guide": Guide("json_schema", "{")},
    }
    for name, options in cases.items():
        with pytest.raises(InvalidRequest, match=f"^{name}: "):
            run(stack, **options)
        assert (stack.sent, stack.runtime.status().waiting) == ([], 0)


def test_engines_from_before_guides_serve_and_gain_them_without_compiling(stack, in_machine, model):
    plain, path = stack.run(), in_machine.engines / MANIFEST
    manifest = json.loads(path.read_bytes())
    del manifest["guide_eos_ids"]
    assert (manifest["version"], set(manifest)) == (1, FIRST_KEYS)
    path.write_text(stored := json.dumps(manifest), encoding="utf-8")
    prepare(stack.config)
    stack.load(in_machine)
    assert (stack.run(), path.read_text(encoding="utf-8")) == (plain, stored)
    with pytest.raises(InvalidRequest, match=r"^guided_decoding_guide_type: .*run `specserve build`"):
        run(stack)
    in_machine.calls()
    assert run(Stack(in_machine, model=model, speculative_config=NGRAM))[-1] in EOS
    assert in_machine.calls() == []


def test_a_tokenizer_that_xgrammar_would_misread_gets_no_guides(in_machine, tmp_path):
    stack = Stack(in_machine, model=save_tiny(tmp_path / "words", eos_token_id=1))
    assert stack.target.parameters["guided_decoding_backend"] == ""
    with pytest.raises(InvalidRequest, match=r"^guided_decoding_guide_type: .*a tokenizer of bytes"):
        run(stack, stop_ids=[1])


def ask(stack, **values):
    frontend = Frontend(stack.config, stack.runtime)
    return Choices(frontend.start(frontend.parse({"max_tokens": 12} | values)), 1).read(join)


def test_what_needs_the_native_runtime_is_refused_by_name(stack):
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "yes|no"}
    cases = {
        "tools": {"tools": json.dumps([{"type": "function", "function": {"name": "f"}}])},
        "prompt_log_probs": {"prompt_log_probs": 0},
        "thinking_token_budget": {"thinking_token_budget": 4},
        "separate_reasoning": guide,
    }
    for name, values in cases.items():
        with pytest.raises(InvalidRequest, match=f"^{name}: .*use the native runtime"):
            ask(stack, text_input="Hi", chat=True, **values)
    assert stack.sent == []
    assert ask(stack, text_input="Hi", chat=True, separate_reasoning=False, **guide)[0].text in ("yes", "no")


def test_token_ids_stop_token_ids_and_several_choices_are_served(stack):
    ids = tuple(stack.run(max_tokens=12, stop_ids=EOS))
    assert ask(stack, input_ids=PROMPT)[0].token_ids == ids
    (cut,) = ask(stack, input_ids=PROMPT, stop_token_ids=[ids[3]])
    assert (cut.token_ids, cut.finish_reason) == (ids[: ids.index(ids[3]) + 1], "stop")
    choices = ask(stack, input_ids=PROMPT, temperature=1, seed=7, num_return_sequences=3)
    alone = [ask(stack, input_ids=PROMPT, temperature=1, seed=seed)[0].token_ids for seed in (7, 8, 9)]
    assert ([each.token_ids for each in choices], len(set(alone))) == (alone, 3)


def test_reasoning_comes_apart_from_the_answer(stack):
    # The penalty lets each favoured token come once, in the order of its bias.
    order = {"logit_bias_ids": [LETTERS.index("a"), END_THINK, LETTERS.index("b")], "repetition_penalty": 10}
    order["logit_bias_weights"] = [90, 70, 50]
    (answer,) = ask(stack, text_input="?", chat=True, max_tokens=3, **order)
    assert (answer.reasoning, answer.text) == ("a", "b")
