"""The OpenAI-compatible API, through the official package."""

import json
import math

import openai
import pydantic
import pytest
import transformers
from openai.types import Completion, ErrorObject, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from shapes import assert_shape, raw
from support import LOOP, MEDIUM
from wire import generate

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def api(server):
    with openai.OpenAI(base_url=f"{server.openai}/v1", api_key="none", max_retries=0) as api:
        yield api


def test_models(api):
    assert [model.id for model in api.models.list()] == [api.models.retrieve(MEDIUM).id] == [MEDIUM]
    with pytest.raises(openai.NotFoundError) as caught:
        api.completions.create(model="gpt-4", prompt="Hi")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")


def test_a_chat_streamed_and_whole(api, server):
    theirs = generate(server, text_input=QUESTION[0]["content"], chat=True)
    whole = api.chat.completions.create(model=MEDIUM, messages=QUESTION, extra_body={"workload": "batch"})
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (theirs["text_output"], "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (
        theirs["num_input_tokens"],
        theirs["num_output_tokens"],
    )
    assert whole.speculation["gate_reason"] == "workload"
    *chunks, last = api.chat.completions.create(
        model=MEDIUM,
        messages=QUESTION,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"speculation": "draft_model"},
    )
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == theirs["text_output"]
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, "stop"]
    assert chunks[-1].speculation["total_accepted_draft_tokens"] > 0
    assert (last.choices, last.usage) == ([], whole.usage)


def raw_replies(route, stream, **options):
    if stream:
        options |= {"stream": True, "stream_options": {"include_usage": True}}
    replies = raw(route, model=MEDIUM, max_tokens=4, **options)
    assert not stream or replies.pop() == "[DONE]"
    return replies


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("options", [{}, {"logprobs": True, "top_logprobs": 2}])
def test_a_chat_has_the_published_shape(api, stream, options):
    """The types make a key optional if it may be null, so the keys that must be there are listed here."""
    replies = raw_replies(api.chat.completions, stream, messages=QUESTION, **options)
    for reply in replies:
        assert_shape(ChatCompletionChunk if stream else ChatCompletion, reply)
        assert "usage" in reply
    choices = [choice for reply in replies for choice in reply["choices"]]
    if stream:
        role = {"role": "assistant", "content": "", "refusal": None}
        assert choices.pop(0) == {"index": 0, "delta": role, "logprobs": None, "finish_reason": None}
    else:
        assert set(choices[0]["message"]) == {"role", "content", "refusal", "reasoning"}
    for choice in choices:
        assert set(choice) == {"index", "delta" if stream else "message", "logprobs", "finish_reason"}
        assert set(choice["logprobs"] or ()) == ({"content", "refusal"} if options else set())
    if options:
        entries = [entry for choice in choices for entry in choice["logprobs"]["content"]]
        assert [set(entry) for entry in entries] == [{"token", "logprob", "bytes", "top_logprobs"}] * 4
        assert set(entries[0]["top_logprobs"][0]) == {"token", "logprob", "bytes"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_completion_has_the_published_shape(api, stream):
    def logprobs(prompt, count):
        replies = raw_replies(api.completions, stream, prompt=prompt, logprobs=count)
        choices = [choice for reply in replies for choice in reply["choices"]]
        for choice in choices[:-1]:  # the schema has no place for this null, which OpenAI's chunks have too
            assert choice["finish_reason"] is None
            choice["finish_reason"] = "length"
        for reply in replies:
            assert_shape(Completion, reply)
        keys = ("tokens", "text_offset", "top_logprobs")
        return ([item for choice in choices for item in choice["logprobs"][key]] for key in keys)

    tokens, offsets, _ = logprobs("The sky is", 1)
    assert offsets == [10 + len("".join(tokens[:count])) for count in range(4)]
    tokens, offsets, likeliest = logprobs(" 🦜鬱" * 4, 5)
    assert (tokens[:3], offsets) == (
        ["bytes:\\x20\\xf0\\x9f", "bytes:\\xa6", "bytes:\\x9c"],
        [12, 13, 13, 14],
    )
    assert list(map(len, likeliest)) == [5] * 4


def test_models_and_errors_have_the_published_shape(api):
    listed = api.models.with_raw_response.list().http_response.json()
    assert (set(listed), listed["object"]) == ({"object", "data"}, "list")
    assert_shape(Model, listed["data"][0])
    for model, temperature in ((MEDIUM, -1), ("gpt-4", 1)):
        with pytest.raises(openai.APIStatusError) as caught:
            api.completions.create(model=model, prompt="Hi", temperature=temperature)
        error = caught.value.response.json()["error"]
        assert_shape(ErrorObject, error)
        assert set(error) == {"message", "type", "param", "code"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_with_a_special_token(api, stream):
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello!<|im_end|>\n"
    replies = raw_replies(api.completions, stream, prompt=prompt, stop="<|im_start|>user")
    choices = [choice for reply in replies for choice in reply["choices"]]
    assert ("".join(choice["text"] for choice in choices), choices[-1]["finish_reason"]) == ("", "stop")
    assert replies[-1]["usage"]["completion_tokens"] == 2


def test_a_seed_of_minus_one_is_fresh_randomness(api):
    options = {
        "seed": -1,
        "temperature": 1.3,
        "max_tokens": 12,
        "extra_body": {"top_k": -1, "min_tokens": 12},
    }
    story = [{"role": "user", "content": "Invent some odd words."}]
    replies = [api.chat.completions.create(model=MEDIUM, messages=story, **options) for _ in range(3)]
    assert len({reply.choices[0].message.content for reply in replies}) == 3


def test_a_conversation_goes_through_the_chat_template(api):
    turns = [("system", "Be brief."), ("user", "I am Zoë."), ("assistant", "Hi."), ("user", "Who am I?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    text = transformers.AutoTokenizer.from_pretrained(MEDIUM).apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    plain = api.completions.create(model=MEDIUM, prompt=text, max_tokens=6)
    messages[0] = {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}
    messages[2] |= {"tool_calls": None, "annotations": []}  # as when an earlier reply is sent back
    neutral = {
        "tools": [],
        "tool_choice": "auto",
        "n": 1,
        "service_tier": "auto",
        "temperature": 1,
        "top_p": 0,
    }
    chat = api.chat.completions.create(model=MEDIUM, messages=messages, max_completion_tokens=6, **neutral)
    assert (chat.choices[0].message.content, chat.usage) == (plain.choices[0].text, plain.usage)


def test_a_shared_prefix_is_cached(api):
    def cached(**extra):
        reply = api.completions.create(
            model=MEDIUM, prompt=f"Twice:{LOOP * 2}", max_tokens=1, extra_body=extra
        )
        return reply.usage.prompt_tokens_details.cached_tokens

    assert [cached(), cached(), cached(cache_salt="another user"), cached(user="another")] == [0, 64, 0, 0]


def test_stop_seed_and_logit_bias(api):
    def text(**options):
        return api.completions.create(model=MEDIUM, prompt=LOOP, max_tokens=4, **options).choices[0].text

    assert text(stop="ack") == " blue yellow bl"
    assert text(logit_bias={"2632": 100}) == " black" * 4
    hot = [text(temperature=2, seed=seed) for seed in (-2, -2, 5)]
    assert hot[0] == hot[1] != hot[2]


def test_logprobs(api, server):
    theirs = generate(
        server, text_input=QUESTION[0]["content"], chat=True, max_tokens=5, return_log_probs=True
    )
    reply = api.chat.completions.create(
        model=MEDIUM, messages=QUESTION, max_tokens=5, logprobs=True, top_logprobs=3
    )
    entries = reply.choices[0].logprobs.content
    assert [entry.logprob for entry in entries] == pytest.approx(theirs["output_log_probs"], abs=1e-5)
    for entry in entries:
        values = [other.logprob for other in entry.top_logprobs]
        assert (len(values), values[0], sorted(values, reverse=True)) == (3, entry.logprob, values)
        assert 0.5 < sum(map(math.exp, values)) <= 1
    assert "".join(entry.token for entry in entries) == reply.choices[0].message.content
    parrot = {"guided_regex": "🦜 a"}
    reply = api.chat.completions.create(model=MEDIUM, messages=QUESTION, logprobs=True, extra_body=parrot)
    assert (
        b"".join(bytes(each.bytes) for each in reply.choices[0].logprobs.content).decode() == "🦜 a<|im_end|>"
    )
    old = api.completions.create(model=MEDIUM, prompt=LOOP, max_tokens=3, logprobs=2).choices[0].logprobs
    assert (old.tokens, old.text_offset) == (
        [" blue", " yellow", " black"],
        [len(LOOP) + at for at in (0, 5, 12)],
    )
    assert [top[token] for top, token in zip(old.top_logprobs, old.tokens, strict=True)] == old.token_logprobs


def test_response_format(api):
    class Capital(pydantic.BaseModel):
        city: str
        is_large: bool

    parsed = api.chat.completions.parse(
        model=MEDIUM, messages=QUESTION, response_format=Capital, max_tokens=40
    )
    assert parsed.choices[0].message.parsed.city == "Paris"
    assert parsed.speculation["total_accepted_draft_tokens"] > 0
    free = api.chat.completions.create(
        model=MEDIUM, messages=QUESTION, response_format={"type": "json_object"}, max_tokens=60
    )
    assert isinstance(json.loads(free.choices[0].message.content), dict)


def test_choices_and_stop_token_ids(api):
    def text(**extra):
        reply = api.completions.create(model=MEDIUM, prompt=LOOP, max_tokens=30, extra_body=extra)
        return reply.choices[0].text

    odd = 'a|b (c++) [\\d] "é"/#\n&~-'
    assert text(guided_choice=[odd]) == odd
    assert text(structured_outputs={"choice": [" pink", " blue"]}) == " blue"
    assert text(stop_token_ids=[2632]) == " blue yellow"


def test_several_choices(api):
    request = {"model": MEDIUM, "messages": QUESTION, "n": 3, "temperature": 2, "seed": 1, "max_tokens": 5}
    whole = api.chat.completions.create(**request)
    with api.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.until_done().current_completion_snapshot
    texts = [[(each.index, each.message.content) for each in reply.choices] for reply in (whole, streamed)]
    assert (texts[0], len({text for _, text in texts[0]})) == (texts[1], 3)
    one = api.chat.completions.create(**request | {"n": 1}).usage
    for usage in (whole.usage, streamed.usage):
        assert (usage.prompt_tokens, usage.completion_tokens > 5) == (one.prompt_tokens, True)


def test_a_prediction_is_counted(api):
    def details(content):
        extra = {"speculation": "ngram", "num_draft_tokens": 3}
        prediction = {"type": "content", "content": content}
        reply = api.chat.completions.create(
            model=MEDIUM, messages=QUESTION, prediction=prediction, max_tokens=5, extra_body=extra
        )
        counts = reply.usage.completion_tokens_details
        return counts.accepted_prediction_tokens, counts.rejected_prediction_tokens

    assert details("The capital of France is Paris.") == (3, 0)
    assert details("The capital of Spain is Madrid.") == (2, 1)


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"n": 65}, "n"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"extra_body": {"structured_outputs": {"regex": "("}}}, "structured_outputs.regex"),
        ({"extra_body": {"speculation": "medusa"}}, "speculation"),
        ({"stop": ["x"] * 65}, "stop"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}},
            "response_format",
        ),
        ({"messages": []}, "messages"),
        ({"extra_body": {"messages": [1] * 5000}}, "messages"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": " red" * 9000}]}, "messages"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_field_is_named(api, options, param, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        api.chat.completions.create(**{"model": MEDIUM, "messages": QUESTION, "stream": stream} | options)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)
    assert (caught.value.code == "context_length_exceeded") == (" red red" in str(options))


def test_other_routes_and_large_bodies_get_openais_errors(api):
    with pytest.raises(openai.NotFoundError, match="/v1/embeddings"):
        api.embeddings.create(model=MEDIUM, input="Hi")
    with pytest.raises(openai.APIStatusError, match="holds at most") as caught:
        api.completions.create(model=MEDIUM, prompt="x" * 5_000_000)
    assert caught.value.status_code == 413


def test_a_chat_of_too_many_words_never_reaches_the_server(api):
    """The server would count the template's characters too."""
    with pytest.raises(openai.BadRequestError, match="messages: 40000 characters cannot fit") as caught:
        api.chat.completions.create(model=MEDIUM, messages=[{"role": "user", "content": " red" * 10_000}])
    assert caught.value.code == "context_length_exceeded"
