"""An answer ends where plain decoding would end it, even inside an accepted run. With the real 135M."""

import pytest

from random_heads import METHODS
from specserve import LLM, InvalidRequest, SamplingParams
from support import LOOP, NGRAM, SMALL, drafted_by

EOS = 2
QUESTION = "What is the capital of France? Answer in one sentence."
CYCLE = [" blue", " yellow", " black", " white", " red", " green"] * 2


def run(llm, prompt, chat=False, **params):
    (result,) = llm.generate(prompt, SamplingParams(**params), chat=chat)
    return result


def test_an_eos_inside_an_accepted_run_ends_the_text(small_llm):
    (plain,) = run(small_llm, QUESTION, chat=True, speculation="off").outputs
    assert (plain.token_ids[-1], plain.token_ids.count(EOS), plain.finish_reason) == (EOS, 1, "stop")
    assert plain.text.endswith("Paris.")
    eos_was_drafted = False
    for length in range(1, 9):
        result = run(small_llm, QUESTION, chat=True, speculation="draft_model", num_draft_tokens=length)
        assert result.outputs == [plain]
        eos_was_drafted |= result.total_accepted_draft_tokens + result.num_target_passes > len(
            plain.token_ids
        )
    assert eos_was_drafted


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ([" yellow"], " blue", 2),
        (["low bla"], " blue yel", 3),
        ([" white", " black"], " blue yellow", 3),
        ([" black", " white"], " blue yellow", 3),
        (["ack", "w bl"], " blue yello", 3),  # one token completes both
        (["", " blue"], "", 1),
    ],
)
def test_stop_strings(small_llm, method, stop, text, tokens):
    plain = run(small_llm, LOOP, stop=stop, speculation="off")
    result = run(small_llm, LOOP, stop=stop, speculation=method, num_draft_tokens=8)
    (answer,) = result.outputs
    assert (answer.text, len(answer.token_ids), answer.finish_reason) == (text, tokens, "stop")
    assert result.outputs == plain.outputs
    # The accepted count is lowered to the tokens that were kept.
    assert (result.total_draft_tokens, result.total_accepted_draft_tokens) == (8 * (tokens > 1), tokens - 1)


@pytest.mark.parametrize("method", METHODS)
def test_heads_end_where_plain_decoding_does(small_llm, method):
    cases = [(LOOP, {"stop": "low bla"}), *((" 🦜鬱" * 8, {"max_tokens": limit}) for limit in (5, 6))]
    cases += [("1, 2, 3, 4, 5,", {"max_tokens": limit}) for limit in range(1, 8)]
    plain, drafted = (
        [run(small_llm, prompt, speculation=name, num_draft_tokens=4, **options) for prompt, options in cases]
        for name in ("off", method)
    )
    assert [each.outputs for each in drafted] == [each.outputs for each in plain]
    assert sum(each.total_accepted_draft_tokens for each in drafted) > 0


@pytest.mark.parametrize("limit", range(1, 13))
def test_the_limit_is_exact_and_hides_no_stop(small_llm, limit):
    result = run(small_llm, LOOP, max_tokens=limit, num_draft_tokens=8)
    (answer,) = result.outputs
    assert (answer.text, len(answer.token_ids), answer.finish_reason) == (
        "".join(CYCLE[:limit]),
        limit,
        "length",
    )
    assert (result.total_draft_tokens > 0) == (limit > 2)

    (answer,) = run(small_llm, LOOP, max_tokens=limit, num_draft_tokens=8, stop=" white").outputs
    assert (answer.text, len(answer.token_ids)) == ("".join(CYCLE[: min(limit, 3)]), min(limit, 4))
    assert answer.finish_reason == ("stop" if limit >= 4 else "length")


def test_held_back_text_is_sent_when_the_stop_never_comes(small_llm):
    assert run(small_llm, LOOP, max_tokens=2, stop=" yellow submarine").outputs[0].text == " blue yellow"


def test_min_tokens_outlasts_an_eos_and_a_stop_string(small_llm):
    plain = run(small_llm, QUESTION, chat=True, min_tokens=20, max_tokens=20, speculation="off").outputs
    assert EOS not in plain[0].token_ids
    assert (
        run(small_llm, QUESTION, chat=True, min_tokens=20, max_tokens=20, num_draft_tokens=8).outputs == plain
    )
    assert run(small_llm, LOOP, min_tokens=3, stop=" yellow").outputs[0].text == "".join(CYCLE[:7])


def test_a_special_token_works_as_a_stop_string(small_llm):
    ended = run(small_llm, QUESTION, chat=True).outputs
    assert len(run(small_llm, QUESTION, chat=True, ignore_eos=True, max_tokens=16).outputs[0].token_ids) == 16
    assert run(small_llm, QUESTION, chat=True, ignore_eos=True, stop="<|im_end|>").outputs == ended


@pytest.mark.real
def test_drafts_do_not_overflow_the_context():
    llm = LLM(SMALL, [NGRAM, drafted_by(SMALL)], max_model_len=128)
    alone = run(llm, LOOP, max_tokens=16).outputs
    for size in (120, 125, 126, 127, 128):
        prompt = "".join(((CYCLE[4:] + CYCLE[:4]) * 11)[:size])
        if size >= 128:
            with pytest.raises(InvalidRequest, match=f"text_input: {size} tokens .* context of 128"):
                run(llm, prompt)
            continue
        each = [
            SamplingParams(speculation=method, num_draft_tokens=8)
            for method in ("off", "ngram", "draft_model")
        ]
        neighbour, *results = llm.generate([LOOP, *[prompt] * 3], [SamplingParams(max_tokens=16), *each])
        assert neighbour.outputs == alone
        for result in results:
            assert result.outputs == results[0].outputs
            assert (len(result.outputs[0].token_ids), result.outputs[0].finish_reason) == (
                128 - size,
                "length",
            )
        assert [result.total_draft_tokens > 0 for result in results] == [False, size < 126, size < 126]
