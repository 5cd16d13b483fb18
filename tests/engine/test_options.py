"""Every option gives the same text with every method, as transformers does. With the real 135M."""

import json
import re
from base64 import b64decode

import jsonschema
import numpy as np
import pytest
import torch
from scipy.special import log_softmax

from specserve import LLM, InvalidRequest, SamplingParams
from specserve.core import grammar
from specserve.engine.guides import compiler, worker
from support import LOOP, SMALL, reference, reference_logits

BLUE, YELLOW = 4461, 5724
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 12}, "size": {"enum": ["small", "large"]}},
    "required": ["city", "size"],
    "additionalProperties": False,
}
FILE = (
    "def area(width, height):\n    return width * height\n\ndef half(width, height):\n    return width / 2\n"
)


def with_every_method(llm, prompt, chat=False, **options):
    """The result with `off`, once every method has given the same."""
    methods = ["off", *llm._frontend.config.drafters]
    each = [SamplingParams(speculation=name, num_draft_tokens=3, **options) for name in methods]
    plain, *results = llm.generate([prompt] * len(each), each, chat=chat)
    for method, result in zip(methods[1:], results, strict=True):
        assert result.outputs == plain.outputs, method
        may_lack = method == "ngram" or (method == "medusa" and options.get("temperature"))
        assert result.total_draft_tokens > 0 or may_lack, method
    assert sum(result.total_accepted_draft_tokens for result in results) > 0
    return plain


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.5}, {"repetition_penalty": 1.5}),
        ({"bad_words": ["yellow black"]}, {"bad_words_ids": [[YELLOW, 2632]]}),
        ({"bad_words": [" green blue"]}, {"bad_words_ids": [[2654, BLUE]]}),  # it begins in the prompt
        ({"logit_bias": {YELLOW: -100, BLUE: 3}}, {"sequence_bias": [[[YELLOW], -100.0], [[BLUE], 3.0]]}),
    ],
)
def test_options_as_in_transformers(small_llm, ours, theirs):
    result = with_every_method(small_llm, LOOP, max_tokens=10, **ours)
    prompt = torch.tensor([result.prompt_token_ids])
    expected = reference(SMALL).generate(prompt, max_new_tokens=10, do_sample=False, **theirs)
    assert result.outputs[0].token_ids == expected[0, prompt.shape[1] :].tolist()
    assert not LOOP.startswith(" red green" + result.outputs[0].text)


def test_presence_and_frequency_count_a_nodes_ancestors_only(small_llm):
    result = with_every_method(small_llm, LOOP, max_tokens=16, presence_penalty=2, frequency_penalty=4)
    ids = result.outputs[0].token_ids
    for at, logits in enumerate(reference_logits(SMALL, result.prompt_token_ids + ids)[-len(ids) - 1 : -1]):
        counts = np.bincount(ids[:at], minlength=len(logits))
        assert ids[at] == np.argmax(logits - 2 * (counts > 0) - 4 * counts)
    assert ids[6:12] != ids[:6]


@pytest.mark.parametrize("options", [{"min_p": 0.3, "temperature": 1.4, "seed": 0}, {"min_tokens": 12}])
def test_min_p_and_min_tokens(small_llm, options):
    question = "What is the capital of France?"
    result = with_every_method(small_llm, question, chat=True, max_tokens=12, **options)
    rest = {name: value for name, value in options.items() if not name.startswith("min")}
    assert (
        result.outputs
        != small_llm.generate(question, SamplingParams(max_tokens=12, **rest), chat=True)[0].outputs
    )


def test_log_probs_of_accepted_corrected_and_bonus_tokens(small_llm):
    result = with_every_method(
        small_llm, "Once upon a time", max_tokens=24, return_log_probs=True, top_log_probs=2
    )
    (answer,) = result.outputs
    rows = log_softmax(reference_logits(SMALL, result.prompt_token_ids + answer.token_ids)[-25:-1], axis=1)
    assert answer.log_probs == pytest.approx(rows[range(24), answer.token_ids], abs=1e-2)
    assert [entry["id"] for entry in answer.top_log_probs] == answer.token_ids
    top = [[other["logprob"] for other in entry["top_logprobs"]] for entry in answer.top_log_probs]
    assert top == pytest.approx(np.sort(rows)[:, :-3:-1], abs=1e-2)


@pytest.mark.parametrize("options", [{}, {"temperature": 0.9, "seed": 4}])
def test_a_schema_is_met_while_drafting(small_llm, options):
    (answer,) = with_every_method(small_llm, "Name a city.", chat=True, json_schema=SCHEMA, **options).outputs
    jsonschema.validate(json.loads(answer.text), SCHEMA)
    assert answer.finish_reason == "stop"


def test_a_regex_is_met_and_changes_only_what_it_must(small_llm):
    pattern = r" blue yellow \d{3}é🦜 (red|green)"
    assert re.fullmatch(pattern, with_every_method(small_llm, LOOP, regex=pattern).outputs[0].text)
    free, guided = small_llm.generate(
        [LOOP] * 2, [SamplingParams(max_tokens=9, regex=r) for r in (None, "[a-z ]*")]
    )
    assert free.outputs == guided.outputs


def test_a_mask_does_not_depend_on_the_branches_before(small_llm):
    tokenizer = small_llm._frontend._tokenizer
    text = {"type": "string"}
    schema = {"properties": {"name": text, "note": text}, "type": "object", "additionalProperties": False}
    spelling = tokenizer.token_bytes("")
    used, fresh = (
        compiler.compile_answer(spelling, ("json_schema", json.dumps(schema)), [], "") for _ in range(2)
    )
    explored, taken = (tokenizer.encode(f'{{"{key}": "') for key in ("name", "note"))
    *_, after, alone = (
        worker._mask(matcher, [], branch, spelling.eos_token)
        for matcher, branch in [(used, explored), (used, taken), (fresh, taken)]
    )
    assert after == alone
    assert not int.from_bytes(b64decode(alone["mask"]), "little") >> tokenizer.encode('",')[0] & 1


def test_a_slow_guide_stops_drafting_and_then_fails(small_llm, monkeypatch):
    params = SamplingParams(max_tokens=20, regex="[a-z ]{200}", speculation="draft_model", num_draft_tokens=2)
    (usual,) = small_llm.generate("Hi", params)
    monkeypatch.setattr(grammar, "_SLOW_SECONDS", -1)
    (slow,) = small_llm.generate("Hi", params)
    assert (slow.outputs, slow.gate_reason, usual.gate_reason) == (usual.outputs, "options", "")
    monkeypatch.setattr(grammar, "_TOO_SLOW_SECONDS", -1)
    with pytest.raises(InvalidRequest, match=r"^regex: too complex"):
        small_llm.generate("Hi", params)


def test_rejection_sampling_keeps_to_the_guide(small_llm):
    params = SamplingParams(temperature=1.5, regex="(yes|no), [0-9]{2}", speculation="draft_model")
    for result in small_llm.generate(["Well?"] * 6, params):
        assert re.fullmatch(params.regex, result.outputs[0].text)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a"}, "regex: "),
        ({"json_schema": "{"}, "json_schema: "),
        ({"json_schema": {"type": "colour"}}, "json_schema: "),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema: "),
        ({"regex": "a" * 70_000}, "regex: .*65536"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos: "),
        ({"regex": "ab", "min_tokens": 5}, "regex: no token .* and min_tokens"),
        ({"bad_words": ["\x04"]}, "bad_words: .* no tokens"),
        ({"bad_words": ["a"] * 1025}, "bad_words: "),
        ({"logit_bias": {49152: 1}}, "logit_bias: id 49152"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias: "),
        ({"regex": "a", "json_schema": {}}, "regex: cannot be given with another guide"),
        ({"stop": ["a" * 1025]}, "stop: "),
        ({"cache_salt": "a" * 129}, "cache_salt: "),
        ({"top_log_probs": 21}, "top_log_probs: "),
        ({"prediction": "\ud800"}, "prediction: not UTF-8"),
    ],
)
def test_a_bad_option_is_refused_by_name(small_llm, options, message):
    with pytest.raises(InvalidRequest, match=f"^{message}") as caught:
        small_llm.generate("Hi", SamplingParams(speculation="draft_model", **options))
    assert caught.value.field == message.partition(":")[0]


def test_a_prediction_saves_passes_and_changes_nothing(small_llm):
    def run(**options):
        params = SamplingParams(max_tokens=40, speculation="ngram", num_draft_tokens=9, **options)
        return small_llm.generate("Once upon a time", params)[0]

    plain = run()
    text = plain.outputs[0].text
    exact, edited, wrong = (run(prediction=each) for each in (text, f"{text[:70]} quite{text[70:]}", FILE))
    assert exact.outputs == edited.outputs == wrong.outputs == plain.outputs
    assert exact.num_target_passes == 5 <= edited.num_target_passes <= 9 < plain.num_target_passes


def test_a_prediction_needs_prompt_lookup(tiny):
    with LLM(tiny, {"method": "off"}) as llm, pytest.raises(InvalidRequest, match=r"prediction: .*ngram"):
        llm.generate("t1", SamplingParams(prediction="t2"))
