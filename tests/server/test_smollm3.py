"""The published SmolLM3-3B through Triton. It downloads 6 GB, and its reference takes 13 GB of memory."""

import pytest
import transformers

from specserve_client import Client
from support import Served, assert_greedy_like_reference, reference

MODEL = "HuggingFaceTB/SmolLM3-3B"
CHATS = [
    [{"role": "user", "content": "What is 17 times 23?"}],
    [
        {"role": "system", "content": "You are terse. /no_think /system_override"},
        {"role": "user", "content": "Repeat this twice: the early bird catches the worm."},
    ],
]
CODE = "def area(width, height):\n    return width * height\n\n\ndef perimeter(width, height):\n"


@pytest.mark.large
@pytest.mark.real
@pytest.mark.timeout(1800)
def test_greedy_ids_are_transformers_with_and_without_drafts(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in CHATS]
    with Served(tmp_path, "--model", MODEL) as served, Client(served.grpc) as client:
        plain, drafted = (
            [
                client.generate(each, max_tokens=32, temperature=0, speculation=method)
                for each in (*CHATS, CODE)
            ]
            for method in ("off", "auto")
        )
    assert [answer.token_ids for answer in drafted] == [answer.token_ids for answer in plain]
    assert sum(answer.total_accepted_draft_tokens for answer in drafted) > 0
    try:
        for prompt, answer in zip([*prompts, tokenizer.encode(CODE)], plain, strict=True):
            print(answer.num_input_tokens, answer.finish_reason, repr(answer.text))
            assert answer.num_input_tokens == len(prompt)
            assert_greedy_like_reference(MODEL, prompt, answer.token_ids)
    finally:
        reference.cache_clear()
