import pytest

from specserve import InvalidRequest
from specserve.core.config import parse_config
from specserve.core.options import Sampling
from specserve.core.runtime import Capabilities, Request
from specserve.policy.gate import decide
from specserve.trtllm.support import DRAFTING, capabilities


def request(**options):
    sampling = {name: options.pop(name) for name in Sampling.model_fields if name in options}
    return Request(id="", prompt=[0], max_tokens=9, sampling=Sampling(**sampling), **options)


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
    decision = decide(settings, request(temperature=temperature), None, speculation, length)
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
    decision = decide(settings, request(temperature=temperature, workload=workload), None, speculation)
    assert (decision.label, decision.reason) == (label, reason)


def test_a_changed_batch_class_stays_in_the_background():
    classes = config(workloads={"batch": {"methods": ["ngram"]}}).workloads
    assert (classes["batch"].priority, classes["interactive"].priority) == ("background", "foreground")


ALL = [{"method": "eagle", "model": "e"}, {"method": "medusa"}, {"method": "ngram"}, {"model": "d"}]
ROUNDS = "ngram+draft_model"


@pytest.mark.parametrize(
    ("speculation", "options", "label", "reason"),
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
        ("auto", {"bad_words": [(1,)]}, "off", "options"),
        ("auto", {"logit_bias": {1: 1}}, "off", "options"),
        ("auto", {"min_tokens": 1}, "off", "options"),
        ("auto", {"return_log_probs": True}, "off", "options"),
    ],
)
def test_gate_on_tensorrt_llm(speculation, options, label, reason):
    settings = config(runtime="tensorrt_llm", speculative_config=ALL)
    decision = decide(settings, request(**options), DRAFTING, speculation, options.get("num_draft_tokens"))
    assert (decision.label, decision.reason) == (label, reason)


def test_a_method_that_the_runtime_does_not_list_never_drafts():
    assert decide(config(), request(), {"ngram": DRAFTING["ngram"]})[:2] == (("ngram",), "options")


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"min_p": 0.1}, "min_p"),
        ({"prompt_log_probs": 0}, "prompt_log_probs"),
        ({"top_log_probs": 1}, "top_log_probs"),
    ],
)
def test_an_option_that_the_runtime_does_not_list_is_refused_by_name(options, field):
    Capabilities(9, 9).check(request(**options))
    with pytest.raises(InvalidRequest, match=f"^{field}: this runtime does not support it"):
        capabilities(9, 9).check(request(**options))


def test_a_method_that_is_not_loaded_lists_those_that_are():
    with pytest.raises(InvalidRequest, match=r"speculation: 'eagle' is not loaded.*ngram, draft_model"):
        decide(config(), request(), speculation="eagle")
