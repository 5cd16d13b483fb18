"""The native runtime under Triton, through stock tritonclient and plain HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from specserve_client import Client
from support import LOOP, MEDIUM, assert_greedy_like_reference, wait_for
from wire import command_engine, engine_status, events, generate, grpc_stream, post

ENDLESS = {"max_tokens": 4000, "end_id": -1}


def test_every_method_gives_the_references_ids(server):
    prompt = "Repeat this twice, then explain it: the early bird catches the worm."
    answers = {
        method: generate(server, text_input=prompt, chat=True, max_tokens=40, speculation=method)
        for method in ("off", "ngram", "draft_model", "auto")
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(MEDIUM)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)[
        "input_ids"
    ]
    assert_greedy_like_reference(MEDIUM, ids, answers["off"]["output_ids"])
    for method, answer in answers.items():
        assert answer["output_ids"] == answers["off"]["output_ids"]
        assert answer["text_output"] == tokenizer.decode(answer["output_ids"], skip_special_tokens=True)
        assert (answer["total_accepted_draft_tokens"] > 0) == (method != "off")


@pytest.mark.parametrize(
    ("inputs", "method", "reason"),
    [
        ({"temperature": 0.6}, "ngram+draft_model", ""),
        ({"temperature": 0.7}, "draft_model", "temperature"),  # as an fp32, 0.7 is just under 0.7
        ({"temperature": 1.0}, "off", "temperature"),
        ({"temperature": 1.0, "speculation": "ngram"}, "ngram", ""),
        ({"speculation": "off"}, "off", "requested"),
        ({"num_draft_tokens": 0}, "off", "requested"),
        ({"workload": "batch"}, "off", "workload"),
    ],
)
def test_the_gate_decides_per_request(server, inputs, method, reason):
    answer = generate(server, text_input=LOOP, max_tokens=6, seed=0, **{"num_draft_tokens": 2} | inputs)
    assert (answer["draft_method"], answer["gate_reason"]) == (method, reason)
    assert (answer["total_draft_tokens"] > 0) == (method != "off")


def test_num_draft_tokens_fixes_the_length(server):
    streamed = events(server, text_input=LOOP, max_tokens=16, num_draft_tokens=4)
    assert [event["num_output_tokens"] for event in streamed] == [1, 6, 11, 16]
    assert [event["total_draft_tokens"] for event in streamed] == [0, 4, 8, 12]


@pytest.mark.parametrize(("limit", "end"), [(23, "\ufffd"), (24, "鬱")])
def test_a_character_that_is_cut_off_decodes_as_it_would_at_once(server, limit, end):
    answer = generate(server, text_input=" 🦜鬱" * 8, max_tokens=limit)
    assert answer["text_output"] == " 🦜鬱" * 3 + " 🦜" + end


def test_the_engine_model_refuses_a_bad_command(server):
    for command in ("{", '{"action": "submit", "request": {"id": "", "prompt": [-5], "max_tokens": 1}}'):
        assert command_engine(server, command).message().startswith("invalid request: ")


def test_ensemble_calls_reach_the_engine_together(server):
    before = engine_status(server)["steps"]
    with ThreadPoolExecutor(8) as pool:
        body = {"text_input": "Once upon a time", "max_tokens": 20, "speculation": "off"}
        answers = list(pool.map(lambda _: generate(server, "ensemble", **body), range(8)))
    assert [answer["output_ids"] for answer in answers] == [answers[0]["output_ids"]] * 8
    assert engine_status(server)["steps"] - before < 2 * 20  # one after another would take 160


def test_a_full_queue_is_unavailable(server):
    with Client(server.grpc) as client:
        streams = [client.stream("Hi", **ENDLESS) for _ in range(10)]
        wait_for(lambda: [engine_status(server)[name] for name in ("running", "waiting")] == [8, 2])
        body = {"inputs": [{"name": "text_input", "datatype": "BYTES", "shape": [1, 1], "data": ["Hi"]}]}
        status, text = post(server, "ensemble/infer", body)
        assert status == 503
        assert "queue" in json.loads(text)["error"]
        assert grpc_stream(server, text_input="Hi")[0].message().startswith("unavailable: the queue")
        for stream in streams:
            stream.cancel()
