"""The BLS's routing and draft loop, in process, against stand-ins made from the generated repository."""

from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.stats import chisquare

from specserve import ConfigError, InvalidRequest, SamplingParams, SpecserveError, Unavailable
from specserve.trtllm import tensors
from specserve.trtllm.manifest import REPOSITORY
from specserve.trtllm.scope import DECLARATION, declare_scope
from specserve.trtllm.timings import Timings
from standin.machine import save_eagle, save_medusa
from standin.stack import PROMPT, Stack
from support import (
    EVERY_TOKEN,
    NGRAM,
    VOCAB,
    assert_greedy_like_reference,
    drafted_by,
    fit_of_tokens_2_and_3,
    words,
)


@pytest.fixture
def stack(in_machine, tiny, tiny_draft):
    return Stack(in_machine, model=tiny, speculative_config=[NGRAM, drafted_by(tiny_draft)])


@pytest.mark.parametrize("method", ["off", "ngram", "draft_model"])
def test_a_prefix_is_reused_only_within_its_scope(stack, method):
    def run(salt):
        for engine, _ in stack.engines.values():
            engine.reused.clear()
        ids = stack.run(EVERY_TOKEN, method, None if method == "off" else 3, fields={"cache_salt": salt})
        return ids, [engine.reused for engine, _ in stack.engines.values() if engine.reused]

    plain, _ = run("")
    for salt in ("auto-" + "a" * 32 + ":", "auto-" + "b" * 32 + ":", "my own ü"):
        ids, reused = run(salt)
        assert (ids, len(reused)) == (plain, 2 if method == "draft_model" else 1)
        assert ("round" in stack.sent) == (method != "off")
        for first, *later in reused:  # later rounds still find the text so far
            assert first == 0
            assert all(count >= len(EVERY_TOKEN) for count in later)
        assert all(first >= len(EVERY_TOKEN) - 1 for first, *_ in run(salt)[1])
    assert {first for _ in range(2) for first, *_ in run(None)[1]} == {0}


def test_a_repository_from_before_scopes_is_given_their_input(stack, in_machine):
    repository = in_machine.engines / REPOSITORY
    for path in repository.glob("tensorrt_llm_*/config.pbtxt"):
        path.write_bytes(path.read_bytes().replace(DECLARATION.encode(), b""))
    stack.load(in_machine)
    assert all("lora_task_id" not in declared for _, declared in stack.engines.values())
    plain = stack.run(method="draft_model")
    for _ in range(2):
        declare_scope(repository)
    assert sum(path.read_bytes().count(b"lora_task_id") for path in repository.rglob("*.pbtxt")) == 2
    stack.load(in_machine)
    assert stack.run(method="draft_model", fields={"cache_salt": "mine"}) == plain


def test_greedy_ids_equal_the_reference_on_every_route(in_machine, tmp_path, tiny, tiny_draft):
    heads = [save_eagle(tmp_path / "e", 72, VOCAB), save_medusa(tmp_path / "m", 72, VOCAB)]
    stack = Stack(in_machine, model=tiny, speculative_config=[*heads, NGRAM, drafted_by(tiny_draft)])
    plain = stack.run(EVERY_TOKEN, "off")
    assert_greedy_like_reference(tiny, EVERY_TOKEN, plain)
    for method, length in [
        ("eagle", None),
        ("medusa", 4),
        ("ngram", 3),
        ("draft_model", None),
        ("draft_model", 10),
        ("auto", 2),
    ]:
        for limit in (1, 2, 7, 40):
            assert stack.run(EVERY_TOKEN, method, length, max_tokens=limit) == plain[:limit]
        counts = stack.last.counts
        assert (counts.drafted > 0, counts.passes + counts.accepted) == (True, 40)
        for end in range(12):  # an EOS at each place in a run
            stop_ids = (plain[end], min(set(range(VOCAB)) - set(plain)))
            assert (
                stack.run(EVERY_TOKEN, method, length, stop_ids=stop_ids)
                == plain[: plain.index(plain[end]) + 1]
            )
            assert stack.last.finish_reason == "stop"
    assert stack.runtime.status().running == stack.runtime.status().waiting == 0


def fit(stack, tiny, method, runs=2000):
    outputs = []
    for _ in range(runs):
        outputs.append(stack.run(EVERY_TOKEN, method, 2, max_tokens=4, temperature=0.8, top_k=3))
        assert ("round" in stack.sent) == (method != "off")
    return fit_of_tokens_2_and_3(tiny, outputs)


@pytest.mark.parametrize("method", ["off", "ngram", "draft_model"])
@pytest.mark.slow
def test_sampling_fits_the_enumerated_probabilities(stack, tiny, method):
    assert fit(stack, tiny, method) > 1e-6


@pytest.mark.parametrize("wiring", ["ids only", "the draft's own logits", "one seed"])
@pytest.mark.slow
def test_nvidias_wiring_fails_the_same_test(stack, tiny, monkeypatch, wiring):
    exact_drafts, exact_sampling = tensors.drafts, tensors.sampling
    draft_engine = stack.engines["tensorrt_llm_draft_model"][0]

    def drafts(draft, options, size):
        sent = exact_drafts(draft, options, size)
        del sent["draft_logits"]
        if wiring == "the draft's own logits":
            sent["draft_logits"] = np.array([recent[-len(draft) :]], np.float32)
        return sent

    recent, after = [], draft_engine.logits.after
    draft_engine.logits.after = lambda tokens: recent.append(after(tokens)) or recent[-1]
    if wiring == "one seed":
        seeds = iter(
            np.repeat(np.arange(10**4), 3).tolist()
        )  # a new one only now and then, as for each request
        monkeypatch.setattr(
            tensors,
            "sampling",
            lambda options, seed=None: exact_sampling(options, next(seeds) if options.temperature else None),
        )
    else:
        monkeypatch.setattr(tensors, "drafts", drafts)
    assert fit(stack, tiny, "draft_model") < 1e-6


class Coin:
    """Token 1 has probability 0.6 and token 2 has 0.4, whatever came before."""

    def after(self, tokens):
        return np.log(np.array([1e-30, 0.6, 0.4] + [1e-30] * (VOCAB - 3)))


def coin_fit(stack, expected, outcome, runs=1500, **options):
    seen, rounds = Counter(), 0
    for _ in range(runs):
        seen[outcome(stack.run([1, 1, 2] * 12, "ngram", 3, temperature=1.0, **options))] += 1
        rounds += "round" in stack.sent
    assert set(seen) <= set(expected)
    return chisquare(
        [seen[key] for key in expected], [runs * share for share in expected.values()]
    ).pvalue, rounds


def test_top_p_keeps_the_plain_paths_distribution(stack):
    """Plainly, token 2 has only the 0.1 left under the cut. In a round it would keep its 0.4."""
    stack.target.logits = Coin()
    fit, rounds = coin_fit(stack, {1: 6 / 7, 2: 1 / 7}, lambda ids: ids[1], max_tokens=3, top_p=0.7)
    assert (fit > 1e-6, rounds, stack.decision.reason) == (True, 0, "options")


@pytest.mark.parametrize("loses_drafts", [False, True])
def test_a_likely_eos_keeps_its_chance(in_machine, tiny, loses_drafts):
    stack = Stack(in_machine, model=tiny, speculative_config=NGRAM, max_num_batched_tokens=16)
    stack.target.logits, stack.target.cached = Coin(), deque(maxlen=0 if loses_drafts else 1)
    lengths = {length: 0.4 ** (length - 1) * 0.6 for length in range(1, 5)} | {5: 0.4**4}
    fit, rounds = coin_fit(stack, lengths, len, max_tokens=5, stop_ids=(1,))
    assert (fit > 1e-6, rounds > 400, stack.target.discards >= rounds) == (True, True, loses_drafts)


def test_a_round_that_loses_its_drafts_gives_the_same_ids(in_machine, tiny, tiny_draft):
    stack = Stack(
        in_machine, model=tiny, speculative_config=drafted_by(tiny_draft), max_num_batched_tokens=16
    )
    plain = stack.run(EVERY_TOKEN, "off")
    stack.target.cached = deque(maxlen=0)
    assert stack.run(EVERY_TOKEN, length=4) == plain
    assert stack.target.discards > 0
    assert stack.last.counts.passes + stack.last.counts.accepted == 40


def test_lookup_streams_plainly_between_matches(stack):
    class Follows:
        def after(self, tokens):
            return np.eye(VOCAB)[text[len(tokens)]]

    text = [*range(20), 30, 31, 32, *range(2, 18), 40, 41, 42, 43, 44, *range(10, 19)]
    stack.target.logits = Follows()
    assert stack.run(text[:20], "ngram", max_tokens=len(text) - 20) == text[20:]
    assert stack.sent == ["target", "stop", "round", "round", "target", "stop", "round"]
    assert stack.run(text[:10], "ngram", max_tokens=13) == text[10:23]
    assert stack.sent == ["target"]


def test_options_reach_the_plain_path(stack, tiny_llm):
    for options in ({"repetition_penalty": 1.5}, {"return_log_probs": True}):
        (native,) = tiny_llm.generate(words(PROMPT), SamplingParams(max_tokens=40, **options))[0].outputs
        renamed = {name.removeprefix("return_"): value for name, value in options.items()}
        assert stack.run(**renamed) == native.token_ids
        assert (stack.decision.reason, set(stack.sent)) == ("options", {"target"})
        assert list(stack.last.log_probs) == pytest.approx(native.log_probs[-1:], abs=1e-3)


def test_log_probs_that_the_engine_leaves_at_zero_are_refused(stack):
    stack.target.reports_log_probs = False
    with pytest.raises(InvalidRequest, match="return_log_probs"):
        stack.run(log_probs=True)


def test_min_tokens_holds_off_every_eos(stack):
    stack.target.logits = Coin()
    assert stack.run(stop_ids=(0, 1), min_tokens=3) == [2, 2, 2, 1]
    assert stack.run(stop_ids=(0, 1), min_tokens=3, max_tokens=3) == [2, 2, 2]


def test_the_context_and_the_drafts_window_are_kept(in_machine, tiny, tiny_draft):
    stack = Stack(
        in_machine, model=tiny, speculative_config=drafted_by(tiny_draft, max_model_len=64), max_model_len=80
    )
    assert stack.run(EVERY_TOKEN, "off") == stack.run(EVERY_TOKEN, length=8)
    assert (stack.last.gate_reason, stack.last.finish_reason, stack.last.counts.drafted > 0) == (
        "context",
        "length",
        True,
    )
    assert stack.last.counts.passes + stack.last.counts.accepted == 80 - len(EVERY_TOKEN)


def test_load_counts_across_engines_and_the_queue_has_a_bound(in_machine, tmp_path, tiny, tiny_draft):
    limit = {"disable_by_batch_size": 1}
    drafters = [save_medusa(tmp_path / "m", 72, VOCAB) | limit, drafted_by(tiny_draft, **limit)]
    stack = Stack(in_machine, model=tiny, speculative_config=drafters, max_num_seqs=1, max_queue=1)
    plain, heads = stack.run(method="off"), stack.start(method="medusa")
    next(heads)
    assert (stack.run(method="medusa"), stack.sent, stack.last.gate_reason) == (plain, ["target"], "load")

    rounds = stack.start(method="draft_model")
    with pytest.raises(Unavailable, match="queue"):
        stack.start()
    events = [next(rounds) for _ in range(10)]
    assert (events[-1].gate_reason, events[-1].counts.drafted) == ("load", 0)
    assert list(heads)[-1].counts.accepted > 0  # it keeps drafting, since it is gated only on admission
    events.append(next(rounds))
    stack.clock.now += 5  # the calm that reopens a gate at its limit
    events += rounds
    assert ([token for event in events for token in event.token_ids], events[-1].counts.accepted > 0) == (
        plain,
        True,
    )


@pytest.mark.parametrize("method", ["off", "draft_model"])
@pytest.mark.parametrize("read", [0, 3])
def test_cancelling_ends_the_calls(stack, method, read):
    events = stack.start(method=method, max_tokens=400)
    for _ in range(read):
        next(events)
    stack.sent.clear()
    stack.runtime.cancel(stack.id)
    assert list(events) == []
    assert set(stack.sent) == ({"stop"} if read and method == "off" else set())
    assert stack.runtime.status().running == stack.runtime.status().waiting == 0


@pytest.mark.parametrize("method", ["off", "draft_model"])
def test_an_engine_that_ends_early_is_an_error_and_no_endless_loop(stack, method):
    stack.target.built["max_seq_len"] = 10
    with pytest.raises((SpecserveError, ValueError), match=r"ended a request early|exceeds"):
        stack.run(method=method)
    assert stack.runtime.status().running == 0


def test_rounds_that_lose_time_are_stopped_and_come_back(in_machine, tiny):
    stack = Stack(in_machine, model=tiny, speculative_config=drafted_by(tiny), health={"window": 20})
    stack.seconds = {"target": 0.01, "round": 0.2, "draft_model": 0.01}
    plain = stack.run(method="off", max_tokens=200)
    stack.run(max_tokens=200)
    assert stack.run(max_tokens=300)[:200] == plain
    assert stack.runtime.status().lanes[0].figures.draft_length_limit == 0
    assert (stack.run(max_tokens=200), stack.last.gate_reason, stack.sent) == (plain, "health", ["target"])

    stack.seconds["round"] = stack.seconds["draft_model"] = 0.004
    for _ in range(5):
        stack.clock.now += 30
        assert stack.run(max_tokens=200) == plain
    figures = stack.runtime.status().lanes[0].figures
    assert (figures.speculation_healthy, figures.speculation_gain > 3, stack.last.gate_reason) == (
        True,
        True,
        "",
    )


def test_heads_that_lose_time_are_passed_over(in_machine, tmp_path, tiny):
    stack = Stack(
        in_machine,
        model=tiny,
        speculative_config=save_medusa(tmp_path / "m", 72, VOCAB),
        health={"window": 10},
    )
    stack.seconds = {"target": 0.01, "medusa": 0.1}
    first = stack.run(max_tokens=300)
    assert (stack.sent, stack.runtime.status().lanes[0].figures.speculation_gain) == (["medusa"], None)
    assert stack.run(max_tokens=300) == first  # its first tokens are the yardstick
    assert (stack.sent, stack.last.counts.passes + stack.last.counts.accepted) == (["target", "medusa"], 300)
    assert (stack.run(max_tokens=300), stack.sent, stack.last.gate_reason) == (first, ["target"], "health")


def test_the_draft_length_follows_the_draft_engines_cost():
    def length(draft_seconds):
        timings = Timings()
        timings.observe_round(4, 0.02)
        timings.observe_drafting(4, draft_seconds)
        return timings.best_length(chance=0.7, longest=10)

    assert length(0.2) < length(0.01) < length(0.0001) == 10


def test_the_operators_switch_and_its_limits(stack):
    events = stack.start(length=2, max_tokens=60)
    drafted = [next(events) for _ in range(5)][-1].counts.drafted
    policy = stack.config.policy
    stack.runtime.update_policy(policy.model_copy(update={"speculation": False}))
    last = list(events)[-1]
    assert (drafted, last.counts.drafted, last.gate_reason) == (8, 8, "operator")
    longer = policy.drafters["ngram"].model_copy(update={"num_speculative_tokens": 11})
    with pytest.raises(ConfigError, match="ngram num_speculative_tokens: the engines were not built"):
        stack.runtime.update_policy(
            policy.model_copy(update={"drafters": policy.drafters | {"ngram": longer}})
        )


def test_batch_requests_wait_in_the_bls_but_one_always_runs(in_machine, tiny):
    stack = Stack(in_machine, model=tiny, speculative_config=NGRAM, max_num_seqs=1)
    urgent, first = stack.start(method="off"), stack.start(workload="batch")
    next(urgent), next(first)
    second, cancelled = stack.start(workload="batch"), stack.start(workload="batch")
    with ThreadPoolExecutor() as pool:
        answers = [pool.submit(list, events) for events in (second, cancelled)]
        stack.runtime.cancel(stack.id)
        assert (answers[1].result(30), stack.sent) == ([], ["target", "target"])
        list(first)
        assert answers[0].result(30)[-1].finish_reason == "length"


def test_bad_words_and_bias_decode_plainly_with_the_native_runtimes_ids(stack, tiny_llm):
    plain = stack.run(method="off", max_tokens=12)
    bad, bias = [tuple(plain[1:3]), (plain[4],)], {7: 1.5}
    params = SamplingParams(max_tokens=12, bad_words=list(map(words, bad)), logit_bias=bias)
    expected = tiny_llm.generate(words(PROMPT), params)[0].outputs[0].token_ids
    assert stack.run(max_tokens=12, fields={"bad_words": bad, "logit_bias": bias}) == expected != plain
    assert stack.decision == ((), "options", False)


def test_a_prediction_is_drafted_from(stack):
    plain = stack.run(method="off")
    events = list(stack.start(method="ngram", length=9, fields={"prediction": plain}))
    assert [token for event in events for token in event.token_ids] == plain
    assert [event.is_predicted for event in events] == [False] + [True] * 4


@pytest.mark.parametrize("method", ["draft_model", "eagle"])
def test_a_drafters_engine_that_fails_is_done_without(in_machine, tmp_path, tiny, tiny_draft, method):
    entry = save_eagle(tmp_path / "e", 72, VOCAB) if method == "eagle" else drafted_by(tiny_draft)
    stack = Stack(in_machine, model=tiny, speculative_config=entry)
    engine, plain = stack.engines[f"tensorrt_llm_{method}"][0], stack.run(method="off")
    respond = engine.respond

    def failing(*arguments):
        yield next(respond(*arguments))
        raise SpecserveError("out of memory")

    engine.respond = failing
    assert (stack.run(method=method), stack.last.gate_reason) == (plain, "fault")
