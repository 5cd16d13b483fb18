import json

import pytest
import yaml
from rich.console import Console

from specserve import ConfigError
from specserve.bench import advice, report, sweep
from specserve.bench.prompts import BUILT_IN, Prompt, read_prompts
from specserve.bench.run import Run, interleave
from specserve.bench.timing import Timing
from specserve.core.config import parse_config
from specserve_client import Response


def read(tmp_path, name, content, ids=None):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_prompts(tmp_path / name, ids)


def run(prompt, method, ids, passes, first, decode, drafted=0):
    accepted = len(ids) - passes
    answer = Response("", tuple(ids), (), "length", method, "", 5, len(ids), passes, drafted, accepted)
    return Run(prompt, method, 0, Timing(answer, first, decode, len(ids) - 1))


def test_the_three_formats(tmp_path):
    plain = read(tmp_path, "p.txt", "\ufeffCafé?\r\n\r\n[1] Two\r\n")
    assert plain == [Prompt("1", "prompts", "Café?"), Prompt("3", "prompts", "[1] Two")]
    lines = read(tmp_path, "p.jsonl", '\ufeff{"prompt": "a\\nb\u2028", "task": "t"}\r\n\r\n"bare"\r\n')
    assert lines == [Prompt("1", "t", "a\nb\u2028"), Prompt("3", "prompts", "bare")]
    spec_bench = [
        {"question_id": 81, "category": "writing", "turns": ["first", "second"]},
        {"question_id": 161, "category": "translation", "turns": ["Hallo"]},
        {"question_id": 162, "category": "translation", "turns": ["left out"]},
    ]
    chosen = read(tmp_path, "question", "\n".join(map(json.dumps, spec_bench)), ids=["81", "161"])
    assert chosen == [Prompt("81", "chat", "first"), Prompt("161", "translation", "Hallo")]
    assert len({prompt.task for prompt in read_prompts(BUILT_IN)}) == 7


@pytest.mark.parametrize(
    ("content", "ids", "message"),
    [
        ("\n \n", None, "holds no prompts"),
        ('{"prompt": "a"}\n{"prompt": ', None, ":2: not JSON Lines"),
        ('{"question": "a"}', None, ":1: needs text under one of the keys prompt"),
        ('{"turns": []}', None, ":1: needs text"),
        ('{"prompt": "é"}'.encode("utf-16"), None, ":1: not UTF-8"),
        ('{"prompt": "a"}', ["7"], "no prompt has the id 7"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, content, ids, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, "p.jsonl", content, ids)


def test_methods_take_turns_at_going_first():
    prompts = [Prompt(name, "t", name) for name in "xy"]
    runs = interleave(prompts, dict.fromkeys("ab", lambda text: None), rounds=1)
    assert [each.prompt.id + each.method for each in runs] == ["xa", "xb", "yb", "ya"]


def test_figures_are_ratios_of_sums_and_a_changed_id_is_found():
    one, two = Prompt("1", "[/bold]", ""), Prompt("2", "qa", "")
    runs = [
        run(one, "ngram", range(9), passes=3, first=1, decode=1, drafted=8),
        run(one, "off", range(9), passes=9, first=1, decode=8),
        run(two, "off", [1, 2, 3], passes=3, first=3, decode=2),
        run(two, "ngram", [1, 2, 4], passes=3, first=3, decode=4, drafted=4),
    ]
    summary = report.summarise(runs)
    ngram = summary["overall"]["ngram"]
    assert (ngram["decode_tokens_per_s"], ngram["speedup"]) == (2, 2)
    assert (ngram["tokens_per_pass"], ngram["acceptance_rate"]) == (2, 0.5)
    assert ngram["time_to_first_token_s"] == {"p50": 2, "p99": 2.98}
    assert ngram["time_per_token_ms"]["p50"] == (125 + 2000) / 2
    assert summary["tasks"]["qa"]["ngram"]["speedup"] == 0.5
    assert summary["differences"] == [{"prompt": "2", "method": "ngram", "round": 0, "position": 2}]

    console = Console(record=True, width=80)
    console.print(report.task_table(summary))
    assert "[/bold]" in console.export_text()


def test_answers_of_one_token_have_no_decode_speed():
    summary = report.summarise([run(Prompt("1", "t", ""), "off", [1], 1, 1, 0)])
    assert summary["overall"]["off"]["decode_tokens_per_s"] is None
    assert report.overall_table(summary).row_count == 1


def swept(
    speedups,
    hottest=0,
    forced=False,
    lengths=(),
    temperatures=(),
    undrafted=(),
    noise=0.0,
    drafted=80,
    **settings,
):
    """`speedups` is by variant's name. Plain decoding is slower when it samples."""
    methods = ["off", *(name for name in speedups if " " not in name)]
    variants = sweep.variants(methods, 0.0, lengths, temperatures)
    assert {name for name in variants if not name.startswith("off")} == set(speedups)
    runs = [
        run(
            Prompt(str(number), "t", ""),
            name,
            range(9),
            passes=9,
            first=1,
            decode=(8 + variant.temperature) / speedups.get(name, 1) * (1 + noise * (-1) ** (number + place)),
            drafted=drafted * (name in speedups and name not in undrafted),
        )
        for place, (name, variant) in enumerate(variants.items())
        for number in range(4)
    ]
    rows = sweep.summarise(runs, variants)
    assert sweep.table(rows).row_count == len(variants)
    usual = {
        name: {} if name == "medusa" else {"max_temperature": 1.0} for name in methods[1:] if name != "auto"
    }
    found = advice.recommend(rows, 0.0, usual | settings, hottest, forced)
    if printed := found["text"].partition("In speculative_config, set\n")[2]:
        entries = [
            each | {"model": "m"} if each["method"] in ("eagle", "draft_model") else each
            for each in yaml.safe_load(printed)
        ]
        assert parse_config({"speculative_config": entries}).drafters.keys() == found["configuration"].keys()
    return rows, found


@pytest.mark.parametrize(("fixed", "length"), [(2.04, None), (2.2, 4)])
def test_a_fixed_length_is_recommended_only_if_it_clearly_beats_the_dynamic_one(fixed, length):
    rows, found = swept({"ngram": 2, "ngram at length 2": 1.5, "ngram at length 4": fixed}, lengths=[2, 4])
    assert [row["num_draft_tokens"] for row in rows] == [None, None, 2, 4]
    assert [row["speedup"] for row in rows] == pytest.approx([1, 2, 1.5, fixed])
    assert (found["method"], found["num_speculative_tokens"]) == ("ngram", length)


@pytest.mark.parametrize(
    ("length", "drafted", "is_advised"), [(4, 30, True), (8, 30, False), (12, 96, False)]
)
def test_no_length_is_advised_that_heads_would_not_start_with(length, drafted, is_advised):
    _, found = swept({"eagle": 1.5, f"eagle at length {length}": 2}, lengths=[length], drafted=drafted)
    assert found["configuration"] == ({"eagle": {"num_speculative_tokens": length}} if is_advised else {})


def test_max_temperature_moves_only_past_a_clear_loss_or_gain():
    curves = {"ngram": (2, 0.7, 0.6), "eagle": (1.5, 1.3, 1.1), "suffix": (2, 1, 1), "medusa": (2, 1.1, 0.9)}
    speedups = {"auto": 1.98}
    for method, curve in (curves | {"draft_model": (2, 1.2, 0.7)}).items():
        names = [method, f"{method} at temperature 0.7", f"{method} at temperature 1.2"]
        speedups |= dict(zip(names, curve, strict=True))
    undrafted = [name for name in speedups if name.startswith("medusa at")]
    _, found = swept(speedups, temperatures=[0, 0.7, 1.2], undrafted=undrafted)
    assert (found["method"], found["max_temperature"]) == ("auto", {"ngram": 0.7, "eagle": 1.21})
    assert "medusa" not in found["text"]


def test_a_method_that_clearly_beats_auto_switches_the_others_off():
    assert swept({"auto": 1.5, "ngram": 2, "eagle": 1.2})[1]["configuration"] == {"eagle": {"enabled": False}}
    assert swept({"ngram": 0.8})[1]["configuration"] == {"ngram": {"enabled": False}}


@pytest.mark.parametrize("speedups", [{"auto": 1.2, "ngram": 2, "eagle": 1.8}, {"ngram": 0.8}])
def test_nothing_is_switched_off_on_settings_that_the_server_does_not_use(speedups):
    for changes, words in ({"hottest": 1}, "names the method"), ({"forced": True}, "a forced length"):
        found = swept(speedups, **changes)[1]
        assert (found["configuration"], words in found["text"]) == ({}, True)


@pytest.mark.parametrize("speedup", [0.7, 1.02, 1.37])
def test_nothing_is_advised_on_noise(speedup):
    for changes in {"noise": 0.4}, {"undrafted": ["ngram"]}:
        found = swept({"ngram": speedup}, **changes)[1]
        assert (found["method"], found["configuration"]) == (None, {})


def test_a_method_that_drafted_nothing_shows_no_speed_up_and_gives_a_warning():
    runs = [
        run(Prompt("1", "t", ""), name, range(9), 9, 1, decode)
        for name, decode in (("off", 1.37), ("ngram", 1))
    ]
    console, summary = Console(record=True, width=120), report.summarise(runs)
    console.print(report.overall_table(summary), report.task_table(summary))
    assert ("1.37x" in (text := console.export_text()), text.count("no drafts")) == (False, 2)
    assert "ngram drafted nothing and yet ran at 1.37x" in report.noise_warning(summary["overall"])
