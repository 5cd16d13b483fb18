"""What clients see, the same on every runtime. scripts/gpu_check.sh runs this against real engines."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from tritonclient.utils import InferenceServerException

from specserve_client import Client, Response
from support import LOOP
from wire import events, generate, grpc_stream, tensors

QUESTION = {
    "text_input": "Repeat exactly: The capital of France is Paris.",
    "chat": True,
    "num_draft_tokens": 3,
}
ENDLESS = {"max_tokens": 1900, "end_id": -1}


@pytest.fixture
def server(any_server):
    return any_server


def text_of(results):
    return "".join(result.as_numpy("text_output")[0].decode() for result in results)


def test_every_route_gives_the_same_answer(server):
    whole = generate(server, **QUESTION)
    assert "Paris" in whole["text_output"]
    with Client(server.grpc) as client:
        has_heads = {"medusa", "eagle"} & set(client.info().methods)  # whose engines have another depth
    assert (whole["finish_reason"], whole["gate_reason"]) == ("stop", "options" if has_heads else "")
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


def test_no_part_of_a_stop_string_is_streamed(server):
    for options in ({"speculation": "off"}, {"num_draft_tokens": 1}, {"num_draft_tokens": 8}):
        streamed = events(server, text_input=LOOP, stop_words=["low bla"], **ENDLESS, **options)
        assert "".join(event["text_output"] for event in streamed) == " blue yel"
        assert (streamed[-1]["finish_reason"], streamed[-1]["num_output_tokens"]) == ("stop", 3)


@pytest.mark.parametrize("limit", [23, 24])
def test_characters_do_not_break_in_the_stream(server, limit):
    inputs = {"text_input": " 🦜鬱" * 8, "max_tokens": limit}
    whole = generate(server, **inputs, speculation="off")["text_output"]
    assert "🦜" in whole
    assert "\ufffd" not in whole.rstrip("\ufffd")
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
    ("top_k", -2),
    ("max_tokens", 0),
    ("min_tokens", 300),
    ("num_draft_tokens", -1),
    ("num_draft_tokens", 65),
    ("end_id", 10**7),
    ("text_input", b"\xff\xfe"),
    ("text_input", " red" * 140_000),
    ("text_input", "x" * 3_000_000),
    ("stop_words", [b"\xff"]),
    ("stop_words", ["x"] * 65),
    ("bad_words", ["x" * 1025]),
    ("embedding_bias_weights", [1.0]),
    ("guided_decoding_guide", "a"),
    ("guided_decoding_guide_type", "xml"),
    ("speculation", "lookahead"),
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
        # SmolLM2 has no token for that character, and starts a prompt with none of its own.
        no_tokens = [("text_input", ""), ("text_input", "\x04")] * ("SmolLM2" in client.info().model)
        for name, value in [*BAD, *no_tokens]:
            inputs = {"text_input": "Hi", name: value}
            (error,) = grpc_stream(server, **inputs)
            assert error.message().startswith(f"invalid request: {name}")
            with pytest.raises(InferenceServerException, match=name) as caught:
                grpc.infer("ensemble", tensors(grpcclient, **inputs))
            assert caught.value.status() == "StatusCode.INVALID_ARGUMENT"
        assert (
            text_of(grpc_stream(server, text_input=LOOP, temperature=1e-40, max_tokens=2)) == " blue yellow"
        )
        chunks += [next(healthy) for _ in range(6)]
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
    wanted = ["text_output", "cum_log_probs", "output_log_probs", "acceptance_rate", "batch_index"]
    results = grpc_stream(server, model, wanted, **inputs)
    if isinstance(results[0], InferenceServerException) and "engine reports none" in results[0].message():
        pytest.xfail("real TensorRT-LLM engines may report no log-probabilities")
    assert text_of(results) == LOOP + " blue yellow"
    assert {output.name for output in results[-1].get_response().outputs} == set(wanted)
    log_probs = np.concatenate([result.as_numpy("output_log_probs") for result in results], axis=2)
    assert (log_probs.shape, log_probs.sum() < 0) == ((1, 1, 2), True)
    assert results[-1].as_numpy("cum_log_probs").item() == pytest.approx(log_probs.sum(), rel=1e-5)

    # genai-perf, asking for a fixed length under the old name.
    fixed = generate(server, model, **QUESTION, max_tokens=16, min_length=16, exclude_input_in_output=True)
    assert (fixed["num_output_tokens"], fixed["finish_reason"]) == (16, "length")


def test_every_loaded_method_drafts_and_keeps_the_ids(server):
    with Client(server.grpc) as client:
        plain = client.generate(LOOP, max_tokens=14, speculation="off")
        assert plain.text.startswith(" blue yellow black white red green blue")
        assert (plain.tokens_per_pass, plain.gate_reason, plain.finish_reason) == (1, "requested", "length")
        for method in [*client.info().methods, "auto"]:
            chunks = list(client.stream(LOOP, max_tokens=14, speculation=method))
            answer = Response.join(chunks)
            assert (answer.token_ids, answer.gate_reason) == (plain.token_ids, "")
            assert len(chunks) > 1
            assert 0 < answer.total_accepted_draft_tokens <= answer.total_draft_tokens
            assert answer.num_target_passes + answer.total_accepted_draft_tokens in (14, 15)


def test_words_are_banned_and_biased(server):
    def text(**options):
        return generate(server, text_input=LOOP, max_tokens=3, **options)["text_output"]

    assert re.fullmatch(" blue yellow (?!black).+", text(bad_words=["yellow black"]))
    assert text(embedding_bias_words=[" white"], embedding_bias_weights=[100.0]) == " white" * 3


def test_many_short_calls_at_once(server):
    """Triton 2.51 crashed within a few dozen of these, when it was the last to let go of a BLS call.

    They also deadlocked it, while BLS calls had several responses.
    """

    def ask(number):
        model = ("spec_decode", "ensemble")[number % 2]
        return generate(server, model, text_input="a b a b a", max_tokens=1 + number % 3, end_id=-1)

    with ThreadPoolExecutor(4) as pool:
        counts = [answer.get("num_output_tokens") for answer in pool.map(ask, range(150))]
    assert counts == [1, 2, 3] * 50


def test_a_seed_gives_one_text_and_no_seed_does_not(server):
    with Client(f"http://{server.http}") as client:

        def ids(**options):
            return client.generate("Once upon a time, a", max_tokens=8, **options).token_ids

        assert ids(temperature=0.9, seed=0) == ids(temperature=0.9, seed=0, speculation="off")
        assert len({ids(temperature=2.0, **options) for options in ({}, {}, {"seed": 0}, {"seed": 7})}) == 4
