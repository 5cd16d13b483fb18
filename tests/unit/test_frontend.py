"""What the frontend asks of a runtime, and makes of its answer."""

import json
import random
import re
import shutil

import pytest

from specserve import LLM, ConfigError, InvalidRequest, SamplingParams
from specserve.core.config import parse_config
from specserve.core.runtime import Capabilities, DraftCounts, StepEvent
from specserve.frontend.chat.conversation import MAX_MESSAGES
from specserve.frontend.frontend import Frontend
from specserve.frontend.generation import join
from specserve.frontend.text import StopFilter
from specserve.models.checkpoint import Checkpoint
from specserve.models.tokenizer import Tokenizer
from specserve.triton.tensors import INPUTS
from support import SMALL

CONTEXT = 8192
AUTOMATIC = f"auto-{'0f' * 16}:"
STATED = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}


class Scripted:
    """A runtime that answers with `steps`, each a list of ids."""

    steps = ()

    def capabilities(self):
        return Capabilities(CONTEXT, 49152)

    def submit(self, request):
        for count, ids in enumerate(self.steps, 1):
            reason = "length" if count == len(self.steps) else ""
            yield StepEvent(tuple(ids), DraftCounts(count), (-1.0,) * len(ids), finish_reason=reason)

    def cancel(self, request_id):
        pass

    def update_policy(self, policy):
        pass


def open_frontend(model, runtime=None, **settings):
    return Frontend(parse_config({"model": str(model), **settings}), runtime or Scripted())


def start(frontend, text="t1", **values):
    return frontend.start(frontend.parse({"text_input": text, **values}))


@pytest.fixture(scope="module")
def runtime():
    return Scripted()


@pytest.fixture(scope="module")
def frontend(runtime):
    return open_frontend(SMALL, runtime)


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(Checkpoint.open(SMALL))


@pytest.fixture
def sampled(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "sampled")
    (folder / "generation_config.json").write_text(json.dumps(STATED | {"do_sample": True}), encoding="utf-8")
    return folder


def test_sampling_is_the_requests_else_the_servers_else_the_checkpoints(tiny, sampled):
    def sampling(frontend, **values):
        return start(frontend, **values).request.sampling.model_dump(exclude_defaults=True)

    assert sampling(open_frontend(tiny)) == {}
    frontend = open_frontend(sampled)
    assert sampling(frontend) == STATED
    for top_k in (0, -1):
        assert sampling(frontend, temperature=0, top_p=1, top_k=top_k, min_p=0, repetition_penalty=1) == {}
    for temperature in (0, 0.2):
        frontend.reconfigure(frontend.config.model_copy(update={"default_temperature": temperature}))
        assert sampling(frontend).get("temperature", 0) == temperature
        assert sampling(frontend, temperature=0.9) == STATED | {"temperature": 0.9}


def test_llm_has_the_checkpoints_defaults_and_the_peers_sentinels(sampled):
    with LLM(sampled, max_model_len=64) as llm:

        def answers(**options):
            results = llm.generate(["t1"] * 3, SamplingParams(**options))
            return {tuple(result.outputs[0].token_ids) for result in results}

        assert answers(seed=1) == answers(seed=1, **STATED) != answers(seed=1, top_k=-1, top_p=1, min_p=0)
        assert [len(ids) for ids in answers(seed=-1, temperature=1.3, max_tokens=-1)] == [63] * 3


def test_salts(tiny):
    def salts(scope, *sent):
        frontend = open_frontend(tiny, cache_scope=scope)
        return [start(frontend, cache_salt=salt).request.cache_salt for salt in sent]

    own = "s" * 128
    sent = ["", "", own, AUTOMATIC, AUTOMATIC + own, "auto-12:s"]
    assert salts("server", *sent) == ["", "", own, "", own, "auto-12:s"]
    assert salts("client", *sent) == [None, None, *sent[2:]]
    for salt in (own + "s", AUTOMATIC + own + "s"):
        with pytest.raises(InvalidRequest, match="cache_salt: should have at most 128"):
            salts("client", salt)
    with pytest.raises(ConfigError, match="cache_scope: applies to `specserve serve`"):
        LLM(tiny, cache_scope="client")


@pytest.mark.parametrize("step", [1, 2, 9])
@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [
        ("<|im_start|>user", "Yes.\n", 5),
        ("\n<|im_", "Yes.", 4),
        ("\nuser", "Yes.", 5),  # as the text shows it
        ("ser\nBye<|im_end|>", "Yes.\nu", 9),
        ("<|im_start|>system", "Yes.\nuser\nBye", 9),
        ("start", "Yes.\nuser\nBye", 9),
    ],
)
def test_a_stop_string_may_hold_special_tokens(frontend, runtime, tokenizer, stop, text, count, step):
    ids = tokenizer.encode("Yes.\n<|im_start|>user\nBye<|im_end|>")
    runtime.steps = [ids[at : at + step] for at in range(0, len(ids), step)]
    answer = join(start(frontend, stop_words=[stop], top_log_probs=0))
    assert (answer.text, answer.token_ids, answer.num_output_tokens) == (text, tuple(ids[:count]), count)
    assert answer.finish_reason == ("length" if stop.endswith(("system", "start")) else "stop")
    assert [entry["text_offset"] for entry in answer.top_log_probs] == [0, 3, 4, 5, 5, 9, 10, 12, 13][:count]


def test_any_stop_strings_cut_where_a_search_of_the_whole_text_would():
    rng = random.Random(0)
    for _ in range(3000):
        words = ["".join(rng.choices("ab<>", k=rng.randint(2, 4))) for _ in range(2)]
        stops, sent, written, shown = StopFilter(words), "", "", ""
        for token in rng.choices(["a", "b", "ab", "<>"], k=8):
            sent += stops.push("", special=token) if token == "<>" else stops.push(token)
            written, shown = written + token, shown + token.strip("<>")
            whole = [word for word in words if word[0] != ">"]  # the others would begin inside a token
            cuts = [text[: text.index(word)] for text in (written, shown) for word in whole if word in text]
            assert stops.stopped == bool(cuts)
            if cuts:
                shown = min((cut.replace("<", "").replace(">", "") for cut in cuts), key=len)
                break
        assert sent + stops.flush() == shown


def test_the_start_of_a_turn_as_a_stop_string(small_llm):
    prompt = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello!<|im_end|>\n"
    params = SamplingParams(stop="<|im_start|>user", max_tokens=8)
    (answer,) = small_llm.generate(prompt, params)[0].outputs
    assert (answer.text, answer.finish_reason, len(answer.token_ids)) == ("", "stop", 2)


@pytest.mark.parametrize(
    "text", ["word 1 " * 90000, "<|im_end|>" * 60000, "🦜" * 600_000, " " * 4_000_000], ids=len
)
@pytest.mark.parametrize("way", ["raw", "chat", "conversation", "prediction"])
def test_a_long_text_is_refused_from_its_start(frontend, monkeypatch, text, way):
    sizes, encode = [], Tokenizer._encode

    def watched(self, backend, text, *rest, **options):
        ids = encode(self, backend, text, *rest, **options)
        sizes.append(len(text))
        return ids

    monkeypatch.setattr(Tokenizer, "_encode", watched)
    values = {
        "raw": {"text": text},
        "chat": {"text": text, "chat": True},
        "conversation": {"text": json.dumps([{"role": "user", "content": text}]), "conversation": True},
        "prediction": {"prediction": text},
    }
    name = "prediction" if way == "prediction" else "text_input"
    with pytest.raises(InvalidRequest, match=rf"^{name}: .* \(max_model_len\)"):
        start(frontend, **values[way])
    assert max(sizes, default=0) <= 2**14
    assert sum(sizes) < 100_000


@pytest.mark.parametrize(
    "piece", [" something", "<|im_start|>", " " * 32 + "x", "=" * 63, " 🦜 interpretation"]
)
def test_what_fits_is_not_refused(frontend, tokenizer, piece):
    text = piece * ((CONTEXT - 50) * 100 // len(tokenizer.encode(piece * 100)))
    assert start(frontend, text).request.prompt == tokenizer.encode(text)


def test_separators_do_not_count_as_tokens(tiny):
    assert len(start(open_frontend(tiny), "t10   " * (CONTEXT - 1)).request.prompt) == CONTEXT - 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps([{"role": "user", "content": ""}] * (MAX_MESSAGES + 1)), "at most 4096 messages"),
        (json.dumps([[]] * 1_000_000), "too many values"),
        (json.dumps([{"k" * 3_000_000: 1}]), "a key should have at most"),
        (json.dumps([{"role": "user", "content": "\ud800"}]), "Invalid JSON"),
        ('[{"role": "user", "content": "\ud800"}]', "not UTF-8"),
        (b'[{"role": "user", "content": "\xff"}]', "not UTF-8"),
        ("[" * 100_000, "recursion limit"),
    ],
    ids=lambda value: value[:24],
)
def test_a_bad_conversation(frontend, text, cause):
    with pytest.raises(InvalidRequest, match=f"^text_input: .*{cause}"):
        start(frontend, text, conversation=True)


def test_any_inputs_are_served_or_refused_in_a_line(frontend):
    rng, served = random.Random(0), 0
    texts = [
        b"",
        b"a",
        b"\xff",
        b"\0",
        b"auto",
        b"off",
        b"regex",
        b"json",
        b"<|im_end|>",
        b"x\n" * 700,
        b"[]",
        b"{",
    ]
    texts += [b'[{"role": "user", "content": "a"}]', b'[{"role": "tool", "content": "a"}]', b"[[], 1, null]"]
    pools = {
        "STRING": texts,
        "BOOL": [False, True],
        "INT32": [-(2**31), -2, -1, 0, 1, 2, 21, 2**31 - 1],
        "UINT64": [0, 1, 2**64 - 1],
        "FP32": [float("nan"), float("inf"), -1.0, 0.0, 1e-45, 0.5, 1.0, 3e38],
    }
    for _ in range(2000):
        values = {}
        for name in ["text_input", *rng.sample(sorted(set(INPUTS) - {"describe"}), rng.randrange(4))]:
            pool = pools[INPUTS[name].dtype]
            values[name] = (
                rng.choice(pool) if INPUTS[name].dims == (1,) else rng.choices(pool, k=rng.randrange(3))
            )
        values["conversation"] = rng.random() < 0.2
        message = ""
        try:
            frontend.start(frontend.parse(values))
            served += 1
        except InvalidRequest as error:
            message = str(error)
        assert re.fullmatch(".{0,300}", message), values
    assert served > 200
