"""`specserve tune` around its measurements: what is tried, what is chosen, and what is written."""

import random
import re

import pytest
import yaml

from specserve.bench.output import heading
from specserve.bench.prompts import Prompt
from specserve.bench.run import Run
from specserve.bench.timing import Timing
from specserve.cli import tune
from specserve.cli.main import main
from specserve.core.config import parse_config
from specserve.core.files import load_config
from specserve.tune import page, verdict
from specserve.tune.settings import ALL, PRESENT, Drafters, to_yaml
from specserve_client import Response, ServerInfo

MEDUSA, DRAFT = {"method": "medusa", "model": "m"}, {"method": "draft_model", "model": "d"}


def drafters(*entries, **keys):
    return Drafters.of(parse_config({"model": "target", "speculative_config": entries, **keys}))


def measured(speeds, noise=0.01, seed=0, count=8, task="t", first=None):
    """A setting without a speed drafts nothing. `first` has the seconds to the first token."""
    rng = random.Random(seed)

    def run(name, speed, number):
        answer = Response("", (1,) * 50, (), "length", "ngram", "", 5, 50, 20, 30 * bool(speed), 0)
        seconds = rng.lognormvariate(0, noise) / (speed or 1)
        prompt = Prompt(str(number), task + str(number % 2), "")
        return Run(prompt, name, number, Timing(answer, (first or {}).get(name, 0.1), seconds, 49))

    return {
        name: [run(name, speed, n) for n in range(count)] for name, speed in {"off": None, **speeds}.items()
    }


def loads(gains, spread=0.02):
    cells = {n: {"gain": gain, "gain_range": (gain - spread, gain + spread)} for n, gain in gains.items()}
    more = {"drafted_share": 1, "tokens_per_s": 9, "gain_by_round": [1] * 3}
    return [
        {"users": n, "label": f"{n} users", "arms": {"off": more, "auto": cells[n] | more}} for n in gains
    ]


def test_each_setting_is_tried_once_and_is_a_configuration(tmp_path):
    found = drafters(
        MEDUSA, DRAFT | {"num_speculative_tokens": 5}, openai_port=9000, chat_template="é: {{ a }}\n"
    )
    candidates = found.candidates({0, 0.7, 1.2})
    assert {name: list(each) for name, each in candidates.items()} == {
        PRESENT: ["medusa", "draft_model"],
        ALL: (every := ["medusa", "draft_model", "ngram", "suffix"]),
        "lookups alone": ["ngram", "suffix"],
        "medusa with the lookups": ["ngram", "suffix", "medusa"],
        "draft_model with the lookups": ["ngram", "suffix", "draft_model"],
        f"{ALL}, at any temperature": every,
        "lookups alone, at any temperature": ["ngram", "suffix"],
        f"{ALL}, for greedy requests": every,
    }
    assert [candidates[name]["draft_model"].length for name in (PRESENT, ALL)] == [5, -1]
    assert candidates[f"{ALL}, at any temperature"]["ngram"].max_temperature == 1.21
    for setting in [*candidates.values(), {}]:
        (tmp_path / "out.yaml").write_text(to_yaml(found.to_keep(setting)), encoding="utf-8")
        written = load_config(tmp_path / "out.yaml", {})
        assert Drafters(written, written.drafters, {}).present == setting
        assert (written.openai_port, written.chat_template) == (9000, "é: {{ a }}\n")
        assert list(parse_config(found.on_trial(setting)).drafters) == every


def test_traffic_that_no_drafter_takes_is_tried_with_higher_limits_and_no_lower_ones():
    found = drafters(DRAFT, {"method": "ngram", "max_temperature": 0.5}).candidates({1})
    assert list(found) == [PRESENT, f"{ALL}, at any temperature", "lookups alone, at any temperature"]
    found = drafters(DRAFT | {"max_temperature": 0.5}, {"method": "ngram", "max_temperature": 2})
    setting = found.candidates({0.7})[f"{ALL}, at any temperature"]
    assert [each.max_temperature for each in setting.values()] == [0.71, 2, 1]


def test_settings_that_treat_a_request_alike_have_one_effect():
    found = drafters(MEDUSA, {"method": "ngram"})
    settings = [{}, *found.candidates({0, 1}).values()]
    assert [len({found.effect(each, at) for each in settings}) for at in (0, 1)] == [4, 2]


def test_the_other_keys_and_classes_are_kept():
    keys = {"openai_port": 9000, "allowed_origins": ["https://a.example"]}
    found = drafters(DRAFT, workloads={"code": {"methods": ["draft_model"]}}, **keys)
    for setting in found.candidates({0})["lookups alone"], {}:
        assert parse_config(found.on_trial(setting)).openai_port is None
        kept = parse_config(found.to_keep(setting))
        assert (kept.policy.is_enabled("draft_model", "code"), kept.openai_port) == (True, 9000)
        assert kept.workloads["interactive"].methods == tuple(setting)
    narrow = drafters(DRAFT, {"method": "ngram"}, workloads={"interactive": {"methods": ["ngram"]}})
    assert list(narrow.candidates({0})[ALL]) == ["ngram"]


def test_a_default_drafter_costs_no_context_when_it_is_written_out(monkeypatch):
    usual = parse_config({"speculative_config": [DRAFT, {"method": "ngram"}], "max_model_len": 4000})
    monkeypatch.setattr("specserve.tune.settings.plan_with_default_drafter", lambda _: (usual, None))
    found = drafters({"method": "ngram"})
    assert parse_config(found.to_keep(found.candidates({0})[ALL])).max_model_len == 4000


def test_a_drafter_with_a_lower_load_gate_keeps_it():
    setting = drafters(DRAFT | {"disable_by_batch_size": 2}, {"method": "ngram"}).present
    for gains, limit in ({16: 1.2}, 16), ({8: 0.8}, 4):
        assert [each.disable_by_batch_size for each in verdict.gated(setting, loads(gains)).values()] == [
            2,
            limit,
        ]


def test_what_is_switched_off_is_tried_too(tiny):
    assert list(drafters(DRAFT | {"enabled": False}).candidates({0})) == [ALL, "lookups alone"]
    found = drafters({"method": "off"}, model=str(tiny), speculation=False)
    (every,) = found.candidates({0}).values()
    kept = parse_config(found.to_keep(every))
    assert (list(kept.drafters), kept.speculation) == (["ngram", "suffix"], True)


@pytest.mark.parametrize(
    ("speeds", "chosen", "headline"),
    [
        ({ALL: 1.9, "b": 1.92}, ALL, "Turn it on: 1.9x for one user"),
        ({PRESENT: 1.3, ALL: 1.5, "b": 1.9}, "b", "Keep it on, with new settings: 1.9x for one user"),
        ({PRESENT: 1.9, ALL: 1.92}, PRESENT, "Keep it on: 1.9x for one user"),
        ({PRESENT: 0.8, ALL: 1.01}, "off", "Turn it off: it gives 0.8"),
        ({PRESENT: 1.0, ALL: 1.01}, PRESENT, "Change nothing"),
        ({ALL: 0.8}, "off", "Change nothing"),
    ],
)
def test_the_choice(speeds, chosen, headline):
    assert verdict.choose(runs := measured(speeds)) == chosen
    assert verdict.headline(runs, chosen, [], chosen != (PRESENT if PRESENT in runs else "off")).startswith(
        headline
    )


def test_faster_decoding_does_not_make_up_for_slower_requests():
    assert verdict.choose(measured({PRESENT: 1.2, ALL: 1.5}, first={ALL: 1})) == PRESENT


def test_a_busy_machine_changes_nothing():
    """Without drafts no noise may count. With drafts that gain nothing, a range misses one time in 40."""
    for speed, most in (None, 0), (1, 12):
        choices = [verdict.choose(measured({PRESENT: speed}, noise=0.4, seed=seed)) for seed in range(200)]
        assert choices.count("off") <= most


@pytest.mark.parametrize(
    ("gains", "spread", "limit", "words"),
    [
        ({2: 1.4, 4: 1.0, 8: 1.0}, 0.02, 8, ", level from four"),
        ({2: 1.4, 4: 0.8}, 0.3, 8, ", and still 1.40x for two, no clear gain for four"),
        ({2: 1.4, 4: 1.0, 8: 0.8}, 0.02, 4, ", level from four"),
        ({2: 0.8}, 0.02, 1, ", slower from two"),
        ({8: 1.4, 16: 1.2, 32: 0.8}, 0.02, 16, ", slower from 32"),
    ],
)
def test_the_load_gate_moves_only_on_a_clear_difference(gains, spread, limit, words):
    found = loads(gains, spread)
    assert verdict.gated(drafters(DRAFT).present, found)["draft_model"].disable_by_batch_size == limit
    assert verdict.headline(measured({ALL: 2}), ALL, found, True).endswith("for one user" + words)


def test_the_page_opens_with_the_answer_and_keeps_text_as_text():
    text = "<script>$x^$"
    values = {
        "server": heading(1, ServerInfo("1", text, "native", "cpu", 9, [], []), {})["server"],
        "date": "",
    }
    values |= {"client_machine": {"cpu": text, "cores": 2}, "headline": "Turn it on", "warnings": []}
    values |= {"command": text, "prompts": text, "configuration": text, "summary": [text], "notes": [text]}
    html = page.render(measured({ALL: 2, "b": None}, task=text), ALL, loads({2: 1.4}), **values)
    assert re.search(r"</style>\s*<h1>Turn it on</h1>", html)
    assert ("<script" in html, html.count("&lt;script&gt;$x^$")) == (False, 9)
    assert re.findall(r'(?:src|href)="(.{8})', html) == ["data:ima"] * 2
    assert "no drafts" in html


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out=c.yaml", "different files"),
        ("--html=missing/page.html", "--html: cannot write"),
        ("--prompts=none.txt", "cannot read none.txt"),
        ("--prompts=chat.csv --raw", "prompt 2 has history or tools"),
        ("--max-num-seqs=0", "max_num_seqs"),
    ],
)
def test_a_bad_flag_is_one_line_before_any_server_starts(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(tune, "serving")
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"model": "none"}), encoding="utf-8")
    (tmp_path / "chat.csv").write_text("system,prompt\na,b", encoding="utf-8")
    assert main(["tune", "--config=c.yaml", *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
