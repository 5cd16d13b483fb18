"""specserve_client against the real server, over gRPC and HTTP."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from chat_families import tool
from specserve_client import Client, InvalidRequest, RequestTimeout, Response, Unavailable
from support import LOOP, MEDIUM, free_ports, wait_for
from wire import engine_status

ENDLESS = {"max_tokens": 4000, "end_id": -1, "speculation": "off"}


def steps_until_idle(server):
    before = engine_status(server)["steps"]
    wait_for(lambda: engine_status(server)["running"] == 0, seconds=20)
    return engine_status(server)["steps"] - before


def test_generate_is_the_joined_stream(client):
    options = {"max_tokens": 9, "num_draft_tokens": 3, "return_log_probs": True, "stop_words": "never"}
    chunks = list(client.stream(LOOP, **options))
    assert [chunk.text for chunk in chunks] == [
        " blue",
        " yellow black white red",
        " green blue yellow black",
    ]
    whole = client.generate(LOOP, **options)
    assert whole == Response.join(chunks)
    assert (whole.tokens_per_pass, whole.acceptance_rate, len(whole.log_probs)) == (3, 1, 9)


def test_a_seed_gives_the_same_text_with_any_method(client):
    options = {"temperature": 0.6, "top_k": 50, "top_p": 0.9, "seed": 2**64 - 1, "max_tokens": 12}
    drafted = client.generate("Once upon", **options)
    assert drafted.total_draft_tokens > 0
    assert drafted.token_ids == client.generate("Once upon", **options, speculation="off").token_ids


def test_a_grpc_stream_is_read_to_its_end_since_triton_leaks_a_cancelled_one(server):
    with Client(server.grpc) as client:
        streams = [client.stream("Hi", max_tokens=count) for count in (2, -2)]
        list(streams[0])
        with pytest.raises(InvalidRequest):
            list(streams[1])
        assert [stream._exchange._call._responses.code().name for stream in streams] == ["OK", "OK"]


def test_a_tool_is_called_and_its_result_is_read(client):
    messages, tools = (
        [{"role": "user", "content": "Weather in Oslo?"}],
        [tool("get", city={"enum": ["Oslo"]})],
    )
    options = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    whole = client.generate(messages, **options, speculation="off")
    streamed = Response.join(client.stream(messages, **options))
    for answer in (whole, streamed):
        (call,) = answer.tool_calls
        assert (call.name, call.arguments, answer.finish_reason) == ("get", '{"city": "Oslo"}', "tool_calls")
    assert streamed.token_ids == whole.token_ids
    result = {"role": "tool", "tool_call_id": whole.tool_calls[0].id, "content": "snow"}
    text = client.tokenize([*messages, whole.message, result], tools=tools).text
    assert text.index('{"city": "Oslo"}') < text.index("snow")


def test_ids_are_a_prompt_and_it_can_be_scored(client):
    tokens = client.tokenize("Hello wörld")
    assert (tokens.pieces[0], client.detokenize(tokens.ids)) == ("Hello", "Hello wörld")
    answer = client.generate(tokens.ids, max_tokens=0, prompt_log_probs=1, exclude_input_in_output=False)
    assert (answer.text, answer.token_ids) == ("Hello wörld", ())
    assert [entry["id"] for entry in answer.prompt_log_probs] == tokens.ids
    assert all(entry["logprob"] < 0 for entry in answer.prompt_log_probs[1:])


def test_choices_share_the_prompts_cache_and_may_outnumber_the_queue(client):
    options = {"temperature": 2, "max_tokens": 2}
    answers = client.generate_all(LOOP * 2, num_return_sequences=12, seed=3, **options)
    assert [answer.sequence_index for answer in answers] == list(range(12))
    assert [answer.num_cached_tokens > 0 for answer in answers] == [False] + [True] * 11
    assert answers[11].token_ids == client.generate(LOOP * 2, seed=14, **options).token_ids


def test_leaving_cancels_every_choice(client, server):
    with client.stream("Once", num_return_sequences=12, **ENDLESS) as stream:
        next(chunk for chunk in stream if chunk.sequence_index)
    assert steps_until_idle(server) < 50


def test_info(client):
    info = client.info()
    assert (info.model, info.methods, info.max_model_len) == (MEDIUM, ["ngram", "draft_model"], 8192)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("top_p", 0),
        ("speculation", "鬱"),
        ("max_tokens", 2**32 + 3),
        ("max_tokens", 1.5),
        ("seed", -2),
        ("temperature", float("nan")),
        ("stop_words", ["\ud800"]),
        ("temprature", 1),
        ("timeout", 0),
        ("logit_bias", {10**6: 1}),
        ("logit_bias", {1: 1e7}),
        ("logit_bias", {1.5: 1}),
        ("json_schema", "{"),
        ("regex", "(a"),
        ("regex", 5),
    ],
)
def test_a_bad_option_is_named(client, name, value):
    with pytest.raises(InvalidRequest, match=f"^{name}: ") as caught:
        client.generate("Hi", **{name: value})
    assert caught.value.field == name


@pytest.mark.parametrize("how", ["cancel", "leave the block", "drop it", "from another thread"])
def test_a_cancelled_stream_stops_its_work_in_the_engine(client, server, how):
    stream = client.stream("Hi", **ENDLESS)
    next(stream)
    if how == "cancel":
        stream.cancel()
        assert list(stream) == []
    elif how == "leave the block":
        with stream:
            pass
    elif how == "drop it":
        del stream
    else:
        threading.Timer(0.1, stream.cancel).start()
        assert not any(chunk.finish_reason for chunk in stream)
    assert steps_until_idle(server) < 30  # of 4,000


def test_cancelling_during_prefill_stops_it(client, server):
    with client.stream(" red" * 6400, **ENDLESS):
        wait_for(lambda: engine_status(server)["running"])
    assert steps_until_idle(server) < 10  # of 100 chunks


def test_a_timeout_raises_and_stops_the_work(client, server):
    with pytest.raises(RequestTimeout, match=r"0\.3 s"):
        client.generate("Hi", timeout=0.3, **ENDLESS)
    assert steps_until_idle(server) < 30


def test_threads_share_a_client(client):
    def ask(limit):
        return client.generate(LOOP, max_tokens=limit).num_output_tokens

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(1, 9))) == list(range(1, 9))


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_no_server_is_unavailable(scheme):
    address = f"{scheme}127.0.0.1:{free_ports()[0]}"
    with Client(address) as client, pytest.raises(Unavailable, match=address):
        client.generate("Hi")
