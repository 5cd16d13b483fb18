"""No guide ends, stalls or bloats the engine, and what a guide lets through matches it."""

import json
import random
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import count

import jsonschema
import psutil
import pytest
import transformers
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from harmful_guides import CHAINED_DEFINITIONS, CHAINED_RULES
from specserve import InvalidRequest, Unavailable
from specserve.core import grammar
from specserve.core.config import parse_config
from specserve.core.runtime import Guide, Request, Sampling
from specserve.engine.guides import compiler, pool
from specserve.engine.load import load_engine
from specserve.engine.runtime import NativeRuntime
from support import NGRAM, drafted_by, is_gone, save_tiny, wait_for

LETTERS = [chr(code) for code in range(33, 127)] + ["Ġ"]  # which is how a byte-level tokenizer writes a space
EOS = len(LETTERS)
MB = 1 << 20

HUGE = Guide("regex", "(a{1000}){1000}")
WORDS = Guide("regex", "([a-f]{2,5} ){100}")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """A tiny model that writes ASCII a character at a time, and is its own draft model."""
    folder = save_tiny(tmp_path_factory.mktemp("ascii"), vocab_size=EOS + 1)
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(LETTERS)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return {"model": str(folder), "speculative_config": [NGRAM, drafted_by(folder)], "num_threads": 1}


class Server:
    def __init__(self, settings, max_in_flight=999, **changes):
        self.engine = load_engine(parse_config(settings | changes))
        self.runtime, self._ids = NativeRuntime(self.engine, max_in_flight), count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.runtime.close()

    def submit(self, guide, seed=0, **fields):
        """Quotes and brackets are likely, so that most answers end."""
        usual = {
            "id": str(next(self._ids)),
            "max_tokens": 120,
            "sampling": Sampling(temperature=1, seed=seed),
            "logit_bias": {LETTERS.index(letter): 3 for letter in '",]}'} | {EOS: 3},
        }
        return self.runtime.submit(Request(prompt=[1, 2], stop_ids=[EOS], guide=guide, **usual | fields))

    @property
    def zygote(self):
        return psutil.Process(self.engine._guides._launcher._zygote[0].pid)


@pytest.fixture(scope="module")
def server(settings):
    with Server(settings) as server:
        yield server


@pytest.fixture(scope="module")
def spelling(settings):
    return LLTokenizer(settings["model"] + "/tokenizer.json", eos_token=EOS)


def text_of(events):
    ids = [token for event in events for token in event.token_ids]
    return "".join(LETTERS[token] for token in ids if token != EOS).replace("Ġ", " ")


def schema_guide(schema):
    return Guide("json_schema", json.dumps(schema))


@pytest.mark.parametrize(
    ("guide", "cause"),
    [
        (schema_guide(CHAINED_DEFINITIONS), "nest too deeply"),
        (Guide("ebnf_grammar", CHAINED_RULES), "nest too deeply"),
        (HUGE, "over 80 MB of memory"),
        (Guide("json_schema", "[" * 60_000), "recursion limit"),
        (Guide("regex", "🦜" * 65_000 + "("), "regex"),  # more than a socket holds
    ],
    ids=["definitions", "rules", "memory", "brackets", "long"],
)
def test_a_harmful_guide_is_refused_with_its_cause(server, guide, cause):
    beside = server.submit(WORDS)
    with pytest.raises(InvalidRequest, match=f"^guided_decoding_guide: .*{cause}.*$"):
        list(server.submit(guide))
    assert text_of(beside) == text_of(server.submit(WORDS))
    wait_for(lambda: not server.zygote.children())


def test_a_guide_that_compiles_for_too_long_is_refused(server, monkeypatch):
    monkeypatch.setattr(pool, "_TIERS", [tier._replace(seconds=0.01) for tier in pool._TIERS])
    with pytest.raises(InvalidRequest, match=r"over 0\.01 s to compile"):
        list(server.submit(HUGE))


def test_a_crowd_of_huge_guides_is_counted_bounded_overtaken_and_cancelled(server):
    list(server.submit(WORDS))
    threads, names, peak = threading.active_count(), [f"huge {n}" for n in range(32)], 0
    crowd = [server.submit(HUGE, id=name) for name in names]
    assert (server.runtime.status().waiting, threading.active_count()) == (32, threads)
    assert re.fullmatch("yes|no", text_of(server.submit(Guide("regex", "yes|no"))))
    assert server.runtime.status().waiting > 24
    deadline = time.monotonic() + 1
    while time.monotonic() < deadline:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().uss for each in server.zygote.children()))
        time.sleep(0.02)
    assert MB < peak < 200 * MB

    for name in names:
        server.runtime.cancel(name)
    assert server.runtime.status().waiting == 0
    for events in crowd:
        with suppress(InvalidRequest):
            assert list(events) == []
    wait_for(lambda: not server.zygote.children())


def test_a_guide_that_turns_slow_in_mid_answer_fails_alone(server, monkeypatch):
    monkeypatch.setattr(grammar, "MASK_SECONDS", 0.05)
    guide, events = Guide("regex", "hello [a-f]((a{1000}){1000}){1000}"), []
    with pytest.raises(InvalidRequest, match="too complex"):
        events.extend(server.submit(guide))
    assert text_of(events).startswith("hello")


def test_a_stalled_worker_holds_up_nobody_and_gives_up_its_place(settings):
    with Server(settings, max_num_seqs=1) as server:
        expected, plain = (text_of(server.submit(guide, max_tokens=400)) for guide in (WORDS, None))
        wait_for(lambda: not server.zygote.children())
        stalled = server.submit(WORDS, max_tokens=400)
        first = next(stalled)
        (child,) = server.zygote.children()
        child.suspend()
        assert text_of(server.submit(None, max_tokens=400)) == plain
        assert text_of(server.submit(WORDS, max_tokens=400)) == expected
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.1  # it sleeps while it waits
        child.resume()
        assert text_of([first, *stalled]) == expected


@pytest.mark.parametrize("victims", ["worker", "zygote and worker"])
def test_an_answer_goes_on_after_its_processes_are_killed(server, victims):
    fields = {"max_tokens": 300, "methods": ["draft_model"], "num_draft_tokens": 2}
    expected = text_of(server.submit(WORDS, **fields))
    wait_for(lambda: not server.zygote.children())
    events, zygote = server.submit(WORDS, **fields), server.zygote
    first = next(events)
    (child,) = zygote.children()
    child.suspend()
    if "zygote" in victims:
        zygote.kill()
        wait_for(lambda: not zygote.is_running())  # a zombie would count as running
    child.kill()
    assert text_of([first, *events]) == expected


def test_a_worker_that_dies_on_a_draft_costs_only_the_drafts(server, monkeypatch):
    expected, ask = text_of(server.submit(WORDS)), grammar.Grammar._ask

    def crash_on_drafts(self, branch, **first):
        for child in server.zygote.children() if branch else ():
            child.send_signal(signal.SIGSEGV)
        ask(self, branch, **first)

    monkeypatch.setattr(grammar.Grammar, "_ask", crash_on_drafts)
    wait_for(lambda: not server.zygote.children())
    events = list(server.submit(WORDS, methods=["draft_model"], num_draft_tokens=3))
    assert (text_of(events), events[-1].gate_reason) == (expected, "options")


def test_large_guides_take_turns_within_their_memory(settings, monkeypatch):
    monkeypatch.setattr(pool, "_WORKER_BYTES", 16 * MB)
    rng = random.Random(0)
    choices = ["".join(rng.choices("abcdef", k=9)) for _ in range(4000)]
    guide = schema_guide({"type": "array", "items": {"enum": choices}, "minItems": 8, "maxItems": 8})
    with Server(settings, max_num_seqs=4) as server:
        answers, most = [server.submit(guide, seed) for seed in range(12)], 0
        while not server.engine.is_idle or server.runtime.status().waiting:
            held = list(server.engine._guides._working.values())
            most = max(most, sum(job.grammar.size for job in held))
            time.sleep(0.002)
        assert all(set(json.loads(text_of(events))) <= set(choices) for events in answers)
    assert 10 * MB < most <= 8 * pool._TYPICAL_BYTES + pool._WORKER_BYTES


def test_the_largest_worker_makes_room(settings):
    with Server(settings) as server:
        launcher = server.engine._guides._launcher
        launcher._limits = 80 * MB, 20 * MB
        requests = (Request(id="", prompt=[0], max_tokens=1, guide=guide) for guide in (HUGE, WORDS))
        large, small = (grammar.Grammar(request, grammar.Patience()) for request in requests)
        for each in (small, large):
            each.attach(launcher.fork(), seconds=9, nice=0)
        wait_for(lambda: large.refresh(False) or large.death)
        wait_for(lambda: small.refresh(False) or small.is_ready)
        assert (large.death, small.death) == ("crowded", "")


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_late_masks_change_no_token(server, monkeypatch, method):
    guide, fetch, rng = Guide("regex", "((ab|cd) ){40}"), grammar.Grammar.fetch, random.Random(0)
    expected, lates = text_of(server.submit(guide)), []

    def sometimes_late(self, branch):
        if tuple(branch) not in self._masks and rng.random() < 0.3:
            lates.append(branch)
            self._patience.seconds = rng.choice([0, 1e-9])  # with the second, the answer comes afterwards
        return fetch(self, branch)

    monkeypatch.setattr(grammar.Grammar, "fetch", sometimes_late)
    drafting = {"methods": [method], "num_draft_tokens": 4}
    events = list(server.submit(guide, **drafting))
    assert text_of(events) == expected
    assert (len(lates) > 0, events[-1].counts.accepted > 0) == (True, True)
    assert events[-1].counts.passes + events[-1].counts.accepted == len(expected)
    assert re.fullmatch(guide.text, text_of(server.submit(guide, seed=None, **drafting)))


def test_a_cancelled_request_frees_its_place_within_the_pass(settings):
    with Server(settings, max_in_flight=401, max_num_seqs=1) as server:
        forward, entered, release = server.engine._runner._model.forward, threading.Event(), threading.Event()
        server.engine._runner._model.forward = lambda rows: (entered.set(), release.wait(), forward(rows))[-1]
        server.submit(None, max_tokens=1)
        entered.wait()
        try:
            crowd = [server.submit(WORDS if n % 2 else None, id=f"c{n}") for n in range(400)]
            with pytest.raises(Unavailable, match="queue is full"):
                server.submit(None)
            for n in range(400):
                server.runtime.cancel(f"c{n}")
            live = server.submit(None, max_tokens=1)
        finally:
            release.set()
        assert (len(list(live)), server.runtime.status().steps <= 2) == (1, True)
        assert not any(map(list, crowd))
        assert server.engine._guides._launcher._zygote is None  # nothing was compiled


def test_no_process_outlives_close(settings):
    with Server(settings) as server:
        events = server.submit(WORDS, max_tokens=500)
        next(events)
        family = [server.zygote, *server.zygote.children()]
        family[1].suspend()
    assert not any(process.is_running() for process in family)


def test_no_process_outlives_a_killed_engine(settings):
    program = f"""
import sys
from specserve.engine.guides.launcher import Launcher
launcher = Launcher(lambda: (open({settings["model"] + "/tokenizer.json"!r}).read(), {EOS}), 1 << 30, 1 << 30)
connection = launcher.fork()
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as engine:
        wait_for(lambda: len(psutil.Process(engine.pid).children(recursive=True)) == 2)
        zygote, child = psutil.Process(engine.pid).children(recursive=True)
        assert not any(re.search("torch|numba|numpy", each.path) for each in zygote.memory_maps())
        child.suspend()
        engine.send_signal(signal.SIGKILL)
    wait_for(lambda: is_gone(zygote) and is_gone(child))


def test_a_tokenizer_without_bytes_is_refused(tiny):
    with Server({"model": str(tiny)}) as server, pytest.raises(InvalidRequest, match="tokens are unknown"):
        list(server.runtime.submit(Request(id="a", prompt=[1], max_tokens=1, stop_ids=[0], guide=WORDS)))


def an_object(*names, **more):
    return {"type": "object", "properties": {name: {"type": "null"} for name in names}, **more}


def test_the_llguidance_of_the_gpu_image(settings, tmp_path, monkeypatch):
    install = ["install", "--quiet", "--no-deps", "--target", tmp_path, "llguidance==0.7.29"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    monkeypatch.syspath_prepend(tmp_path)  # which the zygote inherits
    with Server(settings) as server:
        assert re.fullmatch("[a-f]{5}", text_of(server.submit(Guide("regex", "[a-f]{5}"))))
        assert text_of(server.submit(schema_guide({"type": "boolean"}))) in ("true", "false")
        with pytest.raises(InvalidRequest, match="too complex"):
            list(server.submit(schema_guide(CHAINED_DEFINITIONS)))
        assert any(str(tmp_path) in each.path for each in server.zygote.memory_maps())


def test_a_schema_gives_only_its_declared_keys(server):
    schema = {"type": "object", "properties": {"city": {"type": "boolean"}}, "required": ["city"]}
    greedy_for_more = {"logit_bias": {LETTERS.index(","): 50}, "max_tokens": 30}
    assert list(json.loads(text_of(server.submit(schema_guide(schema), **greedy_for_more)))) == ["city"]
    for allowing in ({"additionalProperties": True}, {"patternProperties": {"^x": {}}}, {"minProperties": 2}):
        assert re.match(
            r'{"city": \w+, "', text_of(server.submit(schema_guide(schema | allowing), **greedy_for_more))
        )
    eager = {"logit_bias": {LETTERS.index('"'): 50}, "max_tokens": 4}
    for guide in (Guide("json", ""), schema_guide({"type": "object"})):
        assert text_of(server.submit(guide, **eager)) == '{"":'


A, B = an_object("a"), an_object("b")
TO_A = {"$ref": "#/$defs/A"}


def holding(**members):
    return {"type": "object", "properties": members}


@pytest.mark.parametrize(
    ("schema", "kept", "dropped"),
    [
        ({"allOf": [A, B]}, "{a, b}", "{a, b, z}"),
        (A | {"anyOf": [B, an_object("c")]}, "{a, c}", "{a, b, c}"),
        ({"anyOf": [TO_A, B]}, "{b}", "{a, b}"),
        (B | TO_A, "{b, a}", "{b, a, z}"),
        (an_object("a", required=["r"]), "{a, r}", "{a, r, z}"),
        (holding(x=TO_A, y={"allOf": [TO_A, B]}), "{x: {a}, y: {a, b}}", "{x: {a, b}}"),
        ({"allOf": [holding(p=A), holding(p=B)]}, "{p: {a, b}}", "{p: {z}}"),
        ({"items": A, "allOf": [{"prefixItems": [B]}]}, "[{a, b}]", "[{z}]"),
        ({"additionalProperties": A}, "{z: {a}}", "{z: {z}}"),
        (holding(p=holding(q=A) | {"const": {"q": {"z": None}}}), "{p: {q: {z}}}", "{z}"),
        (holding(p={"const": {"properties": {}}, "default": A}), "{p: {properties: {}}}", "{z}"),
        (holding(properties=A, const=B), "{properties: {a}, const: {b}}", "{const: {z}}"),
        (holding(p={"type": "object"}, q=holding()), "{p: {z}, q: {}}", "{q: {z}}"),
        (holding(p={"$ref": "#"}), "{p: {p: {}}}", "{p: {z}}"),
        ({"$id": "urn:x", "$ref": "#n", "definitions": {"n": A | {"$anchor": "n"}}}, "{a}", "{z}"),
        ({"$ref": "#/definitions/a~1b", "definitions": {"a/b": A}}, "{a}", "{z}"),
    ],
)
def test_closing_drops_undeclared_keys_and_no_others(spelling, schema, kept, dropped):
    def accepts(matcher, sketch):
        """In a sketch, keys have no quotes, and a key alone holds null."""
        text = re.sub(r"(\w+)", r'"\1"', sketch).replace('",', '": null,').replace('"}', '": null}')
        ids, scout = spelling.tokenize_str(text), matcher.deep_copy()
        return scout.try_consume_tokens(ids) == len(ids) and scout.is_accepting()

    text = json.dumps(schema | {"$defs": {"A": A}})
    sent = LLMatcher(spelling, LLMatcher.grammar_from_json_schema(text, defaults=compiler._LAYOUT))
    closed = compiler.compile_answer(spelling, ("json_schema", text), [], "")
    assert [accepts(each, sketch) for each in (sent, closed) for sketch in (kept, dropped)] == [
        True,
        True,
        True,
        False,
    ]


def test_overlapping_branches_of_a_one_of_are_still_refused(server):
    with pytest.raises(InvalidRequest, match="oneOf"):
        list(server.submit(schema_guide({"oneOf": [an_object("a", required=["a"]), B]})))


def random_schema(rng, depth=3):
    def below():
        return random_schema(rng, depth - 1)

    if not depth or rng.random() < 0.15:
        leaves = [
            {"type": "null"},
            {"type": "boolean"},
            {"enum": [1, {"a": 2}]},
            {"type": "string", "maxLength": 2},
        ]
        return rng.choice([*leaves, A, B, TO_A, {"type": "integer", "minimum": 0, "maximum": 9}])
    if rng.random() < 0.15:
        return {"type": "array", "items": below(), "maxItems": 2}
    names = ["a", "b", "items", "properties"]
    options = {
        "required": lambda: rng.sample(names, 1),
        "additionalProperties": lambda: rng.choice([True, False, below()]),
        "minProperties": lambda: rng.randint(0, 2),
        "$ref": lambda: TO_A["$ref"],
        "allOf": lambda: [below()],
        "anyOf": lambda: [below(), below()],
        "oneOf": lambda: [below(), below()],
    }
    extra = {key: make() for key, make in options.items() if rng.random() < 0.12}
    return {"type": "object", "properties": {name: below() for name in rng.sample(names, 2)}} | extra


def random_pattern(rng, depth=3):
    """The same language as a regex and as the right side of a Lark rule."""
    if not depth:
        return rng.choice([("a", '"a"'), ("[b-d]", "/[b-d]/"), ("x y", '"x y"'), ("[0-9]", "/[0-9]/")])
    form = rng.choice(["({0}|{1})", "({0}{gap}{1})", "({0})?", "({0})+", "({0}){{1,3}}"])
    first, second = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    return tuple(form.format(first[at], second[at], gap=" " * at) for at in (0, 1))


def mutate(rng, text):
    at = rng.randrange(len(text))
    return (
        text[:at]
        + rng.choice(["", *'(){}[]",:|*\\\0é', "9" * 12, text[at:][:9]])
        + text[at + rng.randint(0, 2) :]
    )


def finished_text(events):
    """None if the guide was refused, or the answer cut short."""
    with suppress(InvalidRequest):
        events = list(events)
        return text_of(events) if events[-1].finish_reason == "stop" else None


def test_random_schemas_are_met_or_refused_as_llguidance_refuses_them(server):
    rng, met = random.Random(0), 0
    schemas = [random_schema(rng) | {"$defs": {"A": A}} for _ in range(60)]
    for schema, events in [(each, server.submit(schema_guide(each))) for each in schemas]:
        if not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(schema)):
            events = list(events)  # a refusal is raised here
        if (text := finished_text(events)) is not None:
            met += 1
            jsonschema.validate(json.loads(text), schema)
    assert met > 30


def test_random_regexes_and_grammars_are_met(server):
    rng, started = random.Random(0), []
    for seed in range(30):
        regex, rule = random_pattern(rng)
        for guide in (Guide("regex", regex), Guide("ebnf_grammar", f"start: {rule}")):
            started.append((regex, server.submit(guide, seed, methods=["draft_model"], num_draft_tokens=2)))
    for regex, events in started:
        assert re.fullmatch(regex, text_of(events))


def test_mutated_guides_are_followed_or_refused(server):
    rng, guides = random.Random(0), []
    for _ in range(40):
        regex, rule = random_pattern(rng)
        schema = json.dumps(random_schema(rng, 2) | {"$defs": {"A": A}})
        texts = {"regex": regex, "ebnf_grammar": f"start: {rule}", "json_schema": schema}
        guides += [Guide(kind, mutate(rng, text)) for kind, text in texts.items()]
    answers = [finished_text(events) for events in [server.submit(guide, max_tokens=40) for guide in guides]]
    assert 10 < answers.count(None) < len(guides) - 10
    for guide, text in zip(guides, answers, strict=True):
        if text is not None and guide.kind == "json_schema":
            assert jsonschema.Draft202012Validator(json.loads(guide.text)).is_valid(json.loads(text)), guide
    assert re.fullmatch("yes|no", text_of(server.submit(Guide("regex", "yes|no"))))
