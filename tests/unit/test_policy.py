import pytest

from specserve import InvalidRequest
from specserve.core.config import parse_config
from specserve.core.options import Sampling
from specserve.policy.gate import Wishes, decide


def config(ngram=None, **settings):
    drafters = [{"method": "ngram", "max_temperature": 0.7, **(ngram or {})}, {"model": "small"}]
    return parse_config({"model": "big", "speculative_config": drafters, **settings})


@pytest.mark.parametrize(
    ("settings", "speculation", "length", "temperature", "label", "reason"),
    [
        (config(), "auto", None, 0.69, "ngram+draft_model", ""),
        (config(), "auto", None, 0.7, "draft_model", "temperature"),
        (config(), "auto", 5, 1.0, "off", "temperature"),
        (config(), "ngram", None, 1.5, "ngram", ""),
        (config(allow_request_override=False), "ngram", None, 1.5, "off", "temperature"),
        (config(), "off", None, 0, "off", "requested"),
        (config(), "ngram", 0, 0, "off", "requested"),
        (config({"enabled": False}), "ngram", None, 0, "off", "operator"),
        (config({"enabled": False}), "auto", None, 0, "draft_model", "operator"),
        (config(speculative_config={"method": "off"}), "auto", None, 0, "off", "operator"),
    ],
)
def test_gate(settings, speculation, length, temperature, label, reason):
    decision = decide(settings, Wishes(speculation, length, Sampling(temperature=temperature)))
    assert (decision.label, decision.reason) == (label, reason)


CLASSES = {"rag": {"methods": ["ngram"], "max_temperature": 0.9}, "paused": {"enabled": False}}


@pytest.mark.parametrize(
    ("workload", "speculation", "temperature", "may_override", "label", "reason"),
    [
        ("batch", "auto", 0, True, "off", "workload"),
        ("batch", "ngram", 0, True, "ngram", ""),
        ("batch", "ngram", 0, False, "off", "workload"),
        ("rag", "auto", 0.8, True, "ngram", ""),
        ("rag", "auto", 0.9, True, "off", "temperature"),
        ("rag", "draft_model", 0, False, "off", "workload"),
        ("paused", "ngram", 0, True, "off", "operator"),
    ],
)
def test_gate_by_class(workload, speculation, temperature, may_override, label, reason):
    settings = config(workloads=CLASSES, allow_request_override=may_override)
    decision = decide(
        settings, Wishes(speculation, sampling=Sampling(temperature=temperature), workload=workload)
    )
    assert (decision.label, decision.reason) == (label, reason)


def test_a_changed_batch_class_stays_in_the_background():
    classes = config(workloads={"batch": {"methods": ["ngram"]}}).workloads
    assert (classes["batch"].priority, classes["interactive"].priority) == ("background", "foreground")


ALL = [{"method": "eagle", "model": "e"}, {"method": "medusa"}, {"method": "ngram"}, {"model": "d"}]
ROUNDS = "ngram+draft_model"


@pytest.mark.parametrize(
    ("speculation", "wishes", "label", "reason"),
    [
        ("auto", {}, "eagle", ""),
        ("auto", {"seed": 1, "top_p": 0.5}, "eagle", ""),  # neither means anything to a greedy request
        ("medusa", {"num_draft_tokens": 4}, "medusa", ""),
        ("auto", {"num_draft_tokens": 3}, ROUNDS, "options"),
        ("auto", {"temperature": 0.5, "top_k": 5}, ROUNDS, "options"),
        ("medusa", {"temperature": 0.1}, "off", "temperature"),
        ("eagle", {"temperature": 0.1}, "off", "options"),
        ("ngram", {"temperature": 1.5}, "ngram", ""),
        ("ngram", {"temperature": 0.5, "seed": 0}, "off", "options"),
        ("ngram", {"temperature": 0.5, "top_p": 0.9}, "off", "options"),
        ("auto", {"repetition_penalty": 1.1}, "off", "options"),
        ("auto", {"presence_penalty": -1}, "off", "options"),
        ("auto", {"min_tokens": 1}, "off", "options"),
        ("auto", {"return_log_probs": True}, "off", "options"),
    ],
)
def test_gate_on_tensorrt_llm(speculation, wishes, label, reason):
    own = {name: value for name, value in wishes.items() if name in Wishes._fields}
    sampling = Sampling(**{name: value for name, value in wishes.items() if name not in own})
    settings = config(runtime="tensorrt_llm", speculative_config=ALL)
    assert (decision := decide(settings, Wishes(speculation, sampling=sampling, **own))).label == label
    assert decision.reason == reason


def test_a_method_that_is_not_loaded_lists_those_that_are():
    with pytest.raises(InvalidRequest, match=r"speculation: 'eagle' is not loaded.*ngram, draft_model"):
        decide(config(), Wishes("eagle"))
