"""The Triton models, through stock tritonclient and plain HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from tritonclient.utils import InferenceServerException

from specserve_client import Client, Response
from support import LOOP, MEDIUM, assert_greedy_like_reference, wait_for
from wire import engine_status, events, generate, grpc_stream, post, tensors

QUESTION = {"text_input": "What is the capital of France?", "chat": True}
ENDLESS = {"max_tokens": 4000, "end_id": -1}


def text_of(results):
    return "".join(result.as_numpy("text_output")[0].decode() for result in results)


def test_every_route_gives_the_same_answer(server):
    whole = generate(server, **QUESTION)
    assert "Paris" in whole["text_output"]
    assert (whole["finish_reason"], whole["output_ids"][-1]) == ("stop", 2)
    assert (whole["draft_method"], whole["gate_reason"]) == ("ngram+draft_model", "")
    assert whole["num_target_passes"] < whole["num_output_tokens"] == len(whole["output_ids"])
    assert 0 < whole["total_accepted_draft_tokens"] <= whole["total_draft_tokens"]

    with (
        httpclient.InferenceServerClient(server.http) as http,
        grpcclient.InferenceServerClient(server.grpc) as grpc,
    ):
        unary = [
            http.infer("ensemble", tensors(httpclient, **QUESTION)),
            grpc.infer("ensemble", tensors(grpcclient, **QUESTION)),
        ]
    for result in [*unary, *grpc_stream(server, **QUESTION), *grpc_stream(server, "ensemble", **QUESTION)]:
        assert text_of([result]) == whole["text_output"]
        assert result.as_numpy("output_ids").tolist() == [whole["output_ids"]]
        assert result.as_numpy("num_input_tokens").tolist() == [[whole["num_input_tokens"]]]
    assert generate(server, "ensemble", **QUESTION)["text_output"] == whole["text_output"]
    assert text_of(grpc_stream(server, **QUESTION, stream=True)) == whole["text_output"]
    streamed = events(server, **QUESTION)
    assert "".join(event["text_output"] for event in streamed) == whole["text_output"]
    assert [event["num_target_passes"] for event in streamed] == list(range(1, len(streamed) + 1))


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
    ],
)
def test_the_gate_decides_per_request(server, inputs, method, reason):
    answer = generate(server, text_input=LOOP, max_tokens=6, seed=0, **inputs)
    assert (answer["draft_method"], answer["gate_reason"]) == (method, reason)
    assert (answer["total_draft_tokens"] > 0) == (method != "off")


def test_num_draft_tokens_fixes_the_length(server):
    streamed = events(server, text_input=LOOP, max_tokens=16, num_draft_tokens=4)
    assert [event["num_output_tokens"] for event in streamed] == [1, 6, 11, 16]
    assert [event["total_draft_tokens"] for event in streamed] == [0, 4, 8, 12]


def test_no_part_of_a_stop_string_is_streamed(server):
    for options in ({"speculation": "off"}, {"num_draft_tokens": 1}, {"num_draft_tokens": 8}):
        streamed = events(server, text_input=LOOP, stop_words=["low bla"], **ENDLESS, **options)
        assert "".join(event["text_output"] for event in streamed) == " blue yel"
        assert (streamed[-1]["finish_reason"], streamed[-1]["num_output_tokens"]) == ("stop", 3)


@pytest.mark.parametrize("limit", [23, 24])
def test_characters_do_not_break_in_the_stream(server, limit):
    inputs = {"text_input": " 🦜鬱" * 8, "max_tokens": limit}
    whole = generate(server, **inputs, speculation="off")["text_output"]
    assert whole == (" 🦜鬱" * 4 if limit == 24 else " 🦜鬱" * 3 + " 🦜\ufffd")
    for options in ({"speculation": "off"}, {"num_draft_tokens": 3}):
        assert "".join(event["text_output"] for event in events(server, **inputs, **options)) == whole
        assert text_of(grpc_stream(server, **inputs, **options, stream=True)) == whole


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        (QUESTION, "stop"),
        ({"text_input": LOOP, "max_tokens": 7}, "length"),
        ({"text_input": LOOP, "stop_words": [" blue"]}, "stop"),
        ({"text_input": LOOP, "top_p": 0.0}, None),
    ],
)
def test_a_stream_has_exactly_one_visible_end(server, inputs, reason, stream):
    results, sent = grpc_stream(server, **inputs, stream=stream), events(server, **inputs, stream=stream)
    if reason is None:
        assert [type(result) for result in results] == [InferenceServerException]
        assert [list(event) for event in sent] == [["error"]]
        return
    finals = [result.get_response().parameters["triton_final_response"].bool_param for result in results]
    assert finals == [False] * (len(results) - 1) + [True]
    assert [result.as_numpy("finish_reason").item().decode() for result in results] == [""] * (
        len(results) - 1
    ) + [reason]
    assert [event["finish_reason"] for event in sent] == [""] * (len(sent) - 1) + [reason]


BAD = [
    ("temperature", float("nan")),
    ("temperature", float("inf")),
    ("temperature", -1.0),
    ("top_p", 0.0),
    ("top_k", -1),
    ("max_tokens", 0),
    ("min_tokens", 300),
    ("num_draft_tokens", -1),
    ("num_draft_tokens", 65),
    ("end_id", 49152),
    ("text_input", ""),
    ("text_input", "\x04"),
    ("text_input", b"\xff\xfe"),
    ("text_input", " red" * 8192),
    ("text_input", "x" * 3_000_000),
    ("stop_words", [b"\xff"]),
    ("stop_words", ["x"] * 65),
    ("speculation", "medusa"),
    ("workload", "nonsense"),
    ("beam_width", 2),
    ("num_return_sequences", 2),
    ("length_penalty", 0.5),
    ("return_generation_logits", True),
]


def test_a_bad_value_is_its_own_error_and_harms_no_stream(server):
    with Client(server.grpc) as client, grpcclient.InferenceServerClient(server.grpc) as grpc:
        healthy = client.stream(LOOP, **ENDLESS)
        chunks = [next(healthy)]
        for name, value in BAD:
            inputs = {"text_input": "Hi", name: value}
            (error,) = grpc_stream(server, **inputs)
            assert error.message().startswith(f"invalid request: {name}")
            with pytest.raises(InferenceServerException, match=name) as caught:
                grpc.infer("ensemble", tensors(grpcclient, **inputs))
            assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"
        assert (
            text_of(grpc_stream(server, text_input=LOOP, temperature=1e-40, max_tokens=2)) == " blue yellow"
        )
        for command in ("{", '{"action": "submit", "request": {"id": "", "prompt": [-5], "max_tokens": 1}}'):
            assert generate(server, "engine", command=command)["status"] == 400
        assert engine_status(server)["running"] == 1
        chunks += [next(healthy) for _ in range(20)]
        healthy.cancel()
        seen = Response.join(chunks)
        assert (
            seen.token_ids
            == client.generate(LOOP, max_tokens=seen.num_output_tokens, speculation="off").token_ids
        )


@pytest.mark.parametrize("model", ["spec_decode", "ensemble"])
def test_an_unknown_key_is_refused_by_name(server, model):
    for body in ({"temprature": 0.5}, {"parameters": {"temprature": 0.5}}):
        answer = generate(server, model, text_input="Hi", **body)
        assert answer["status"] == 400
        assert "temprature: unknown input; did you mean 'temperature'?" in answer["error"]


def test_the_ensemble_does_not_stream(server):
    answer = generate(server, "ensemble", text_input="Hi", stream=True)
    assert answer["status"] == 400
    assert "spec_decode" in answer["error"]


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


@pytest.mark.parametrize("model", ["spec_decode", "ensemble"])
def test_requests_as_nvidias_clients_shape_them(server, model):
    curl = {"text_input": LOOP, "max_tokens": 2, "bad_words": "", "stop_words": "", "pad_id": 2, "end_id": 2}
    assert generate(server, model, **curl)["text_output"] == " blue yellow"

    # end_to_end_grpc_client.py, with its flags for log-probabilities and penalties.
    inputs = curl | {
        "stream": model == "spec_decode",
        "num_return_sequences": 1,
        "beam_width": 1,
        "temperature": 1.0,
        "top_k": 1,
        "length_penalty": 1.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "use_draft_logits": False,
        "return_context_logits": False,
        "return_log_probs": True,
        "return_perf_metrics": True,
        "return_num_output_tokens": True,
        "exclude_input_in_output": False,
    }
    wanted = ["text_output", "cum_log_probs", "output_log_probs", "acceptance_rate"]
    results = grpc_stream(server, model, wanted, **inputs)
    assert text_of(results) == LOOP + " blue yellow"
    assert {output.name for output in results[-1].get_response().outputs} == set(wanted)
    log_probs = np.concatenate([result.as_numpy("output_log_probs") for result in results], axis=2)
    assert log_probs.shape == (1, 1, 2)
    assert results[-1].as_numpy("cum_log_probs").item() == pytest.approx(log_probs.sum(), rel=1e-5)

    # genai-perf, asking for a fixed length under the old name.
    fixed = generate(server, model, **QUESTION, max_tokens=16, min_length=16, exclude_input_in_output=True)
    assert (fixed["num_output_tokens"], fixed["finish_reason"]) == (16, "length")
