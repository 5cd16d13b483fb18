"""The TensorRT-LLM runtime under real Triton, with stand-ins for the engines."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
import pytest
import transformers

from specserve_client import Client, InvalidRequest
from support import LOOP, SMALL, assert_greedy_like_reference, wait_for

ENDLESS = {"max_tokens": 1900, "end_id": -1}


@pytest.fixture
def client(gpu_topology):
    with Client(gpu_topology.grpc, timeout=120) as client:
        yield client


def calls_to(server, engine):
    url = f"http://{server.http}/v2/models/tensorrt_llm_{engine}/stats"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return json.load(response)["model_stats"][0]["inference_count"]


def test_several_engines_run_in_orchestrator_mode(gpu_topology):
    mpirun = gpu_topology.child("mpirun")
    (triton,) = mpirun.children()
    assert {"--allow-run-as-root", "--cuda-memory-pool-byte-size=0:0"} <= set(mpirun.cmdline())
    assert triton.environ()["TRTLLM_ORCHESTRATOR"] == "1"
    assert len(triton.children()) == 2 + 4


def test_each_method_reaches_its_engine_and_gives_the_references_ids(gpu_topology, client):
    prompt = "Repeat this twice: the early bird catches the worm."
    message = [{"role": "user", "content": prompt}]
    ids = transformers.AutoTokenizer.from_pretrained(SMALL).apply_chat_template(
        message, add_generation_prompt=True
    )
    for method in ("ngram", "draft_model", "eagle", "medusa"):
        engine = "target" if method == "ngram" else method
        before = calls_to(gpu_topology, engine)
        answer = client.generate(prompt, chat=True, max_tokens=16, speculation=method)
        assert_greedy_like_reference(SMALL, ids["input_ids"], answer.token_ids)
        assert (answer.draft_method, answer.total_accepted_draft_tokens > 0) == (method, True)
        assert calls_to(gpu_topology, engine) > before


def test_sampled_rounds_carry_their_logits_through_triton(client):
    answer = client.generate(LOOP, temperature=0.2, max_tokens=12)
    assert (answer.draft_method, answer.total_accepted_draft_tokens > 0) == ("ngram+draft_model", True)


def test_a_guide_reaches_the_target_in_a_stream_and_in_a_single_call(client):
    schema = {"type": "object", "properties": {"größe": {"enum": ["S", "M"]}}, "required": ["größe"]}
    guide = {"guided_decoding_guide_type": "json_schema", "guided_decoding_guide": json.dumps(schema)}
    answer = client.generate("Pick a size.", chat=True, **guide)
    jsonschema.validate(json.loads(answer.text), schema)
    assert (answer.finish_reason, answer.draft_method, answer.gate_reason) == ("stop", "off", "options")
    assert client.generate("Pick a size.", chat=True, max_tokens=1, **guide).token_ids == answer.token_ids[:1]
    with pytest.raises(InvalidRequest, match=r"^guided_decoding_guide_type: ebnf_grammar is not served"):
        client.generate("Hi", guided_decoding_guide_type="ebnf_grammar", guided_decoding_guide='root ::= "a"')


def test_one_instance_runs_many_loops_at_once(client):
    with client.stream(LOOP, speculation="draft_model", **ENDLESS) as long, ThreadPoolExecutor(3) as pool:
        next(long)
        answers = pool.map(
            lambda count: client.generate(LOOP, max_tokens=count, num_draft_tokens=2), (3, 5, 7)
        )
        assert [answer.num_output_tokens for answer in answers] == [3, 5, 7]
        assert not next(long).finish_reason


@pytest.mark.parametrize("method", ["off", "draft_model", "eagle"])
def test_a_cancelled_stream_stops_its_work_in_the_engines(gpu_topology, client, method):
    with client.stream("Once upon a time", speculation=method, **ENDLESS) as stream:
        next(stream)
    stubs = psutil.Process(gpu_topology.process.pid).children(recursive=True)
    engines = [
        each
        for each in stubs
        if "tensorrt_llm_" in " ".join(each.cmdline()[1:]) and "stub" in each.cmdline()[0]
    ]
    assert len(engines) == 4

    def is_idle():
        answered = gpu_topology.logits.answered
        return sum(each.cpu_percent(0.1) for each in engines) < 20 and gpu_topology.logits.asked == answered

    wait_for(is_idle, seconds=10)  # It had a minute to go.


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("min_p", 0.1),
        ("top_k", 1025),
        ("num_draft_tokens", 11),
        ("top_log_probs", 1),
    ],
)
def test_what_the_engines_cannot_do_is_refused_by_name(client, name, value):
    with pytest.raises(InvalidRequest, match=f"^{name}: "):
        client.generate("Hi", **{name: value})
