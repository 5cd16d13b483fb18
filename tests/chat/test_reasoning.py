"""Reasoning comes apart from the answer, and what constrains the answer leaves it free."""

import pytest

from chat_families import tool, written

OFF = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize(
    ("script", "reasoning", "text"),
    [
        ("<think>\nHm, é.\n</think>\n\n\n  Yes.", "\nHm, é.\n", "\n  Yes."),
        ("\n<think>Hm.</think>Yes.", "Hm.", "Yes."),
        ("<think>Hm, and", "Hm, and", ""),
        ("\n Yes.", "", "\n Yes."),
        ("Write <think>a</think>.", "", "Write <think>a</think>."),
        ("<think>a<think>b</think>c<think>d</think>", "a<think>b", "c<think>d</think>"),
    ],
)
def test_reasoning_is_what_an_answer_opens_with(scripted, script, reasoning, text):
    answer = scripted("qwen").answer(script)
    assert (answer.reasoning, answer.text) == (reasoning, text)
    assert answer.num_reasoning_tokens == len(scripted("qwen").tokenizer.encode(reasoning))
    together = scripted("qwen").answer(script, separate_reasoning=False)
    assert (together.reasoning, together.text) == ("", script)


def test_the_prompt_may_have_opened_or_closed_the_reasoning(scripted):
    begun = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "<think>So"}]
    answer = scripted("qwen").answer(" far.</think>Yes.", begun, continue_final_message=True)
    assert (answer.reasoning, answer.text) == (" far.", "Yes.")
    assert scripted("qwen").answer("<think>a</think>b", **OFF).text == "<think>a</think>b"
    typed = [{"role": "user", "content": "<think>"}]
    assert scripted("qwen").answer("Yes.", typed).text == "Yes."


def test_mistrals_markers(scripted):
    answer = scripted("ministral").answer("[THINK]Hm.[/THINK]Yes.")
    assert (answer.reasoning, answer.text) == ("Hm.", "Yes.")


def test_a_stop_string_is_sought_only_in_the_answer(scripted):
    answer = scripted("qwen").answer("<think>One. Two.</think>Yes. No.", stop_words=["."])
    assert (answer.reasoning, answer.text, answer.stop_word) == ("One. Two.", "Yes", ".")


def test_a_guide_applies_after_the_reasoning(scripted):
    model = scripted("qwen")
    answer = model.answer("<think>Maybe.</think>yes", regex="yes|no")
    assert (answer.reasoning, answer.text) == ("Maybe.", "yes")
    assert model.answer("no", regex="yes|no").text == "no"
    cases = [
        ("<think>Maybe.</think>maybe", {}),
        ("<think>yes", {}),
        ("<think></think>yes", OFF),
        ("<think></think>yes", {"separate_reasoning": False}),
    ]
    for script, options in cases:
        with pytest.raises(PermissionError):
            model.answer(script, regex="yes|no", **options)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_comes_after_the_reasoning(scripted, choice):
    script = f"<think>Hm.</think>\n\n{written('qwen', 'now', {})}"
    answer = scripted("qwen").answer(script, tools=[tool("now")], tool_choice=choice)
    assert (answer.reasoning, answer.text, answer.tool_calls[0].name) == ("Hm.", "", "now")
