"""What evaluation harnesses ask of the gateway: the prompt's log-probabilities, ids, lists and tokens."""

import json

import openai
import pytest
import torch
import transformers

from shapes import raw
from support import LOOP, MEDIUM, reference_logits
from wire import send

TEXTS = ["The sky is blue", "Two and two make five 🦜"]


@pytest.fixture
def route(server):
    with openai.OpenAI(base_url=f"{server.openai}/v1", api_key="none", max_retries=0) as api:
        yield api.completions


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MEDIUM)


def test_what_lm_eval_sends_and_reads(route, tokenizer):
    prompts = [tokenizer.encode(text) for text in TEXTS]
    request = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    reply = route.create(model=MEDIUM, prompt=prompts, **request)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (sum(map(len, prompts)), 2)
    for text, ids, choice in zip(TEXTS, prompts, reply.choices, strict=True):
        expected = torch.tensor(reference_logits(MEDIUM, ids)).log_softmax(-1)
        values, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert (values[0], tops[0]) == (None, None)
        assert values[1:-1] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)
        assert [max(top.values()) for top in tops[1:]] == pytest.approx(expected.amax(-1).tolist(), abs=1e-3)
        assert (choice.text.startswith(text), choice.logprobs.text_offset[-1]) == (True, len(text))


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_scored_without_an_answer(route, stream):
    reply = raw(route, model=MEDIUM, prompt=TEXTS[0], max_tokens=0, logprobs=0, echo=True, stream=stream)[0]
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == (TEXTS[0], "length")
    assert choice["logprobs"]["tokens"] == ["The", " sky", " is", " blue"]
    assert choice["logprobs"]["text_offset"] == [0, 3, 7, 10]


def test_each_prompt_of_a_list_has_its_choices(route):
    request = {"model": MEDIUM, "prompt": [LOOP, f"{LOOP} blue"], "n": 2, "max_tokens": 2}
    whole, texts = route.create(**request), [""] * 4
    *chunks, last = route.create(**request, stream=True, stream_options={"include_usage": True})
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices] == [" blue yellow"] * 2 + [" yellow black"] * 2
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (38 + 39, 8)
    with pytest.raises(openai.BadRequestError) as caught:
        route.create(model=MEDIUM, prompt=[[1], [10**6]])
    assert caught.value.param == "prompt[1]"


def test_tokenize_and_detokenize(server, tokenizer):
    def post(path, **body):
        status, reply = send(server.openai, path, body)
        assert status == 200, reply
        return json.loads(reply)

    ids = tokenizer.encode(TEXTS[1])
    reply = post("/tokenize", prompt=TEXTS[1], add_special_tokens=False, return_token_strs=True)
    pieces = tokenizer.convert_ids_to_tokens(ids)
    assert reply == {"count": len(ids), "max_model_len": 8192, "tokens": ids, "token_strs": pieces}
    assert post("/detokenize", model=MEDIUM, tokens=ids) == {"prompt": TEXTS[1]}
    assert (post("/tokenize", prompt="")["tokens"], post("/detokenize", tokens=[])["prompt"]) == ([], "")
    messages = [{"role": "user", "content": "Hi"}]
    chat = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    assert post("/tokenize", messages=messages)["tokens"] == tokenizer.encode(chat)
    tools = [{"type": "function", "function": {"name": "find_parrots"}}]
    tokens = post("/tokenize", messages=messages, tools=tools)["tokens"]
    assert "find_parrots" in post("/detokenize", tokens=tokens)["prompt"]
