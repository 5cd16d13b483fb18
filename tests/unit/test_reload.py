from argparse import Namespace

import pytest

from make_drafters import FIXTURES
from specserve import ConfigError, Unavailable
from specserve.cli import settings
from specserve.core.files import load_config, read_settings
from specserve.core.reload import Reloader, Source
from specserve.core.runtime import Request
from specserve.policy.gate import decide
from specserve.triton.wire import decode_error, encode_error

START = "model: big\nspeculative_config:\n  - method: ngram\n  - model: small\n"


class Watched:
    def __init__(self, path, text=START, **flags):
        self.path, self.applied = path, []
        if not path.exists():
            path.write_text(text, encoding="utf-8")
        running = load_config(path, flags).model_copy(update={"model": "/a/link", "max_model_len": 99})
        source = Source(path=path, values=read_settings(path)[0], flags=flags)
        self.reloader = Reloader(source, running, lambda config: self.apply(config))

    def apply(self, config):
        self.applied.append(config)

    def settle(self):
        assert [self.reloader.check() for _ in range(3)] == [False, True, False]
        return self.reloader.error

    def edit(self, data):
        self.path.write_bytes(data.encode() if isinstance(data, str) else data)
        return self.settle()


@pytest.fixture
def watched(tmp_path):
    return Watched(tmp_path / "server.yaml")


def test_live_keys_change_and_the_launchers_decisions_stay(watched):
    more = "    disable_by_batch_size: '3'\r\nspeculation: off\r\n"
    more += "workloads: {rag: {methods: [ngram]}}\r\nhealth: {enforce: yes}"
    assert watched.edit("\ufeff" + START + more) == ""
    (config,) = watched.applied
    assert (config.model, config.max_model_len) == ("/a/link", 99)
    assert (config.speculation, config.health.enforce, config.workloads["rag"].methods) == (
        False,
        True,
        ("ngram",),
    )
    assert config.drafters["draft_model"].disable_by_batch_size == 3


def test_a_method_that_was_recognised_at_the_start_holds_through_edits(tmp_path, deep):
    path = tmp_path / "server.yaml"
    text = f"model: {deep}\nspeculative_config:\n  model: {FIXTURES}/dflash-zlab\n"
    path.write_text(text, encoding="utf-8")
    config, source, _ = settings.read(Namespace(config=path))
    reloader = Reloader(source, config, (applied := []).append)
    path.write_text(text + "  enabled: false\n", encoding="utf-8")
    assert ([reloader.check() for _ in range(2)], reloader.error) == ([False, True], "")
    assert {method: entry.enabled for method, entry in applied[0].drafters.items()} == {"dflash": False}


def test_a_default_drafter_may_be_listed_and_tuned(tmp_path):
    (path := tmp_path / "server.yaml").write_text(START, encoding="utf-8")
    running, source = load_config(path, {}), Source(path=path, values={"model": "big"})
    reloader = Reloader(source, running, (applied := []).append)
    path.write_text(START + "    num_speculative_tokens: 3", encoding="utf-8")
    assert ([reloader.check() for _ in range(2)], reloader.error) == ([False, True], "")
    assert applied[0].drafters["draft_model"].length == 3


def test_an_unlisted_drafter_is_disabled_and_may_come_back(watched):
    for text in ("model: big\nspeculative_config: {method: off}", "model: big", START):
        assert watched.edit(text) == ""
    enabled = [[entry.enabled for entry in config.policy.drafters.values()] for config in watched.applied]
    assert enabled == [[False, False], [True, False], [True, True]]
    assert (
        watched.edit("model: big\nspeculative_config: {method: off}\nworkloads: {a: {methods: [eagle]}}")
        == ""
    )
    assert (
        decide(watched.applied[-1], Request(id="", prompt=[0], max_tokens=1, workload="a")).reason
        == "operator"
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (START + "health: {windw: 5}", "server.yaml:5: health.windw: unknown key; did you mean 'window'"),
        (START + "workloads: {rag: {methods: [eagle]}}", "workloads.rag.methods: eagle is not in"),
        (START + "workloads: {'a \"b': {}}", "server.yaml:5: workloads"),
        (START + "health: [", "not valid YAML"),
        (START.encode("utf-16"), "not UTF-8"),
        (START + "speculation: off\nmax_num_seqs: 2", "max_num_seqs: changing it needs a restart"),
        (START.replace("small", "other"), "draft_model model: changing it needs a restart"),
        ("", "model: changing it needs a restart"),
    ],
)
def test_a_bad_change_is_ignored_whole_until_it_is_mended(watched, data, message):
    assert (message in watched.edit(data), watched.applied) == (True, [])
    assert watched.edit(START) == ""


def test_a_new_drafter_and_a_key_that_a_flag_overrides_are_refused(tmp_path):
    assert "draft_model is not loaded" in Watched(tmp_path / "a", "model: big").edit(START)
    watched = Watched(tmp_path / "b", speculative_config=[{"method": "ngram"}], http_port=9)
    assert "speculative_config: is set by a flag" in watched.edit(START + "    enabled: false")
    assert watched.edit(START + "speculation: off") == ""


def test_a_half_written_file_and_a_new_comment_change_nothing(watched):
    for text in ("model: big\n", "", START + "# a note", START):
        watched.path.write_text(text, encoding="utf-8")
        assert not watched.reloader.check()
    watched.path.unlink()
    assert "cannot read" in watched.settle()


def test_a_config_map_swaps_a_link_and_keeps_the_files_date(tmp_path):
    for name, text in (("one", START), ("two", START + "speculation: off")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "c.yaml").write_text(text, encoding="utf-8")
    (tmp_path / "..data").symlink_to("one")
    (tmp_path / "c.yaml").symlink_to("..data/c.yaml")
    watched = Watched(tmp_path / "c.yaml")
    (tmp_path / "..new").symlink_to("two")
    (tmp_path / "..new").replace(tmp_path / "..data")
    assert (watched.settle(), watched.applied[0].speculation) == ("", False)


def test_a_refusal_by_the_engine_keeps_its_kind_across_triton():
    assert type(decode_error(encode_error(ConfigError("too deep")))) is ConfigError


def test_the_runtime_may_refuse_a_change_or_not_be_there_yet(watched):
    errors = [ConfigError("not built for that"), Unavailable("loading")]

    def apply(config):
        raise errors.pop()

    watched.apply = apply
    with pytest.raises(Unavailable):
        watched.edit(START + "speculation: off")
    assert (watched.reloader.check(), watched.reloader.error) == (True, "not built for that")
