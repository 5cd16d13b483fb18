"""Models by name, from a mirror on loopback that serves files and as a rule no listing."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from families import save_adapter
from gguf_files import FOLDER, write_gguf
from random_heads import RandomHeads
from specserve import LLM, ConfigError, SamplingParams
from specserve.backends.base import Segment
from specserve.models.checkpoint import Checkpoint
from support import EVERY_TOKEN, edit_json, open_model, save_tiny

NAME, OLD, NEW = "someone/tiny", "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        mirror = self.server
        mirror.asked.append((self.command, self.path))
        found = re.fullmatch(r"/(.+)/resolve/(\w+)/(.+)", self.path)
        name, revision, file = found.groups() if found else ("", "", "")
        commit = mirror.main if revision == "main" else mirror.tags.get(revision, revision)
        folder = mirror.folders.get((name, commit))
        status, headers, body = 404, {}, b""
        if failure := mirror.failures.get(file, mirror.failures.get("*")):
            if failure == "hangs up":
                return b""
            status = failure
        elif mirror.lists and self.path.startswith(f"/api/models/{NAME}"):
            root = mirror.folders[NAME, mirror.tags.get(self.path.rpartition("/")[2], mirror.main)]
            files = [{"rfilename": str(path.relative_to(root))} for path in root.rglob("*.*")]
            status, body = 200, json.dumps({"id": NAME, "siblings": files}).encode()
        elif folder and (folder / file).exists():
            status, body = 200, (folder / file).read_bytes()
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        elif mirror.absent == "as the hub" and not folder:
            headers = {"X-Error-Code": "RevisionNotFound"}
        elif mirror.absent == "as the hub":
            headers = {"X-Repo-Commit": commit, "X-Error-Code": "EntryNotFound"}
        else:
            status = mirror.absent
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


class Mirror(ThreadingHTTPServer):
    request_queue_size = 64
    lists = False


@pytest.fixture
def mirror(tmp_path, tiny, monkeypatch):
    with Mirror(("127.0.0.1", 0), Handler) as server:
        server.folders = {(NAME, OLD): shutil.copytree(tiny, tmp_path / "old")}
        server.tags = {"v1": OLD}
        server.main, server.absent, server.failures, server.asked = OLD, 404, {}, []
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        no_waits = SimpleNamespace(**vars(_http.time) | {"sleep": lambda seconds: None})
        monkeypatch.setattr(_http, "time", no_waits)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def answer(model, *drafters, **settings):
    with LLM(model, *drafters, **settings) as llm:
        return llm.generate("t5 t9", SamplingParams(max_tokens=8))[0].outputs[0].token_ids


@pytest.mark.parametrize("absent", [404, 403, "as the hub"])
def test_a_sharded_model_and_its_heads_start_without_a_listing(tmp_path, tiny, mirror, absent):
    mirror.absent = absent
    mirror.folders[NAME, OLD] = save_tiny(tmp_path / "sharded", save={"max_shard_size": "40KB"})
    mirror.folders["someone/heads", OLD] = RandomHeads(tmp_path / "heads", "medusa", tiny).folder
    assert answer(NAME, {"method": "medusa", "model": "someone/heads"}) == answer(tiny)
    assert all("/resolve/" in path for _, path in mirror.asked)


def test_all_files_are_of_one_revision(tmp_path, mirror):
    mirror.folders[NAME, NEW] = save_tiny(tmp_path / "new", noise=1.0)
    checkpoint = Checkpoint.open(NAME)
    mirror.main = NEW
    for opened, commit in ((checkpoint, OLD), (Checkpoint.open(NAME), NEW)):
        (weights,) = opened.weight_files()
        assert weights.parent == opened.folder
        assert weights.read_bytes() == (mirror.folders[NAME, commit] / weights.name).read_bytes()


@pytest.mark.parametrize("revision", ["v1", OLD])
def test_a_revision_is_all_that_is_asked_for(tmp_path, tiny, mirror, revision):
    mirror.folders[NAME, NEW], mirror.main = save_tiny(tmp_path / "new", noise=1.0), NEW
    drafters = [{"model": NAME, "revision": revision}]
    for method in ("medusa", "eagle"):
        mirror.folders[f"someone/{method}", OLD] = RandomHeads(tmp_path / method, method, tiny).folder
        drafters.append({"method": method, "model": f"someone/{method}", "revision": revision})
    assert answer(NAME, drafters, revision=revision) == answer(tiny)
    assert {path.split("/")[4] for _, path in mirror.asked} == {revision, OLD}
    assert answer(NAME) != answer(tiny)
    mirror.failures = {"*": 503}
    assert Checkpoint.open(NAME, revision).folder.name == OLD


def test_a_revision_that_cannot_be_had(tiny, mirror):
    for mirror.absent, message in (
        (404, "at revision 'v9' is neither"),
        ("as the hub", "has no revision 'v9'"),
    ):
        with pytest.raises(ConfigError, match=message):
            Checkpoint.open(NAME, "v9")
    for path in tiny, FOLDER / "qwen2-Q5_K_M.gguf":
        with pytest.raises(ConfigError, match="revision: applies to a model on the hub"):
            Checkpoint.open(str(path), "v1")


def test_an_adapter_on_the_hub_brings_its_base(tmp_path, tiny, mirror):
    expected = save_adapter(tmp_path / "lora", tiny, target_modules=["v_proj"])
    edit_json(tmp_path / "lora/adapter_config.json", base_model_name_or_path="someone/base")
    mirror.folders |= {("someone/lora", OLD): tmp_path / "lora", ("someone/base", OLD): tiny}
    for _ in range(2):
        logits = open_model("someone/lora", "numba").forward([Segment(EVERY_TOKEN, 0, [0], 1)])
        np.testing.assert_allclose(logits[0], expected[-1], atol=5e-4)


@pytest.mark.parametrize("failure", [500, 429, "hangs up"])
def test_a_failure_is_not_taken_for_an_absent_file(mirror, failure):
    edit_json(mirror.folders[NAME, OLD] / "generation_config.json", eos_token_id=7)
    mirror.failures = {"generation_config.json": failure}
    with pytest.raises(ConfigError, match=r"downloading generation_config\.json of .* failed") as caught:
        Checkpoint.open(NAME)
    assert "\n" not in str(caught.value)
    mirror.failures = {"*": failure}  # what the first try left is no model
    with pytest.raises(ConfigError, match="the hub cannot be asked"):
        Checkpoint.open(NAME).weight_files()
    mirror.failures = {}
    assert Checkpoint.open(NAME).eos_ids() == (7,)


@pytest.mark.parametrize("outage", ["offline", 503, "hangs up"])
def test_the_cache_serves_without_the_hub(mirror, monkeypatch, outage):
    files = Checkpoint.open(NAME).weight_files()
    mirror.failures, mirror.asked = {"*": outage}, []
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage == "offline")
    assert Checkpoint.open(NAME).weight_files() == files
    assert len(mirror.asked) == (outage != "offline")
    with pytest.raises(ConfigError, match="neither a folder nor a model"):
        Checkpoint.open("someone/other")


def test_a_warm_start_asks_the_hub_once(mirror):
    mirror.absent = "as the hub"
    Checkpoint.open(NAME).weight_files()
    mirror.asked = []
    Checkpoint.open(NAME).weight_files()
    assert mirror.asked == [("HEAD", f"/{NAME}/resolve/main/config.json")]


@pytest.fixture
def gguf_repo(tmp_path, mirror):
    folder = mirror.folders[NAME, OLD] = tmp_path / "gguf"
    shutil.copytree(FOLDER, folder / "split", ignore=shutil.ignore_patterns("[!l]*"))
    for name in ("tiny-f16", "tiny-BF16", "mmproj-F16", "a.Q8_0", "b.Q8_0"):
        write_gguf(folder / f"{name}.gguf")
    return folder


@pytest.mark.parametrize(
    ("choice", "lists", "file"),
    [
        ("F16", True, "tiny-f16.gguf"),
        ("F16", False, "tiny-f16.gguf"),
        ("b.Q8_0.gguf", False, "b.Q8_0.gguf"),
        ("q4_k_m", True, "split/llama-Q4_K_M-00001-of-00002.gguf"),
    ],
)
def test_a_gguf_file_is_found_and_then_served_from_the_cache(mirror, gguf_repo, choice, lists, file):
    mirror.lists = lists
    folder = Checkpoint.open(f"{NAME}:{choice}").folder
    assert {path for _, path in mirror.asked if path.endswith(file)}
    assert (folder / "part-1.gguf").read_bytes() == (gguf_repo / file).read_bytes()
    for failures in ({}, {"*": 503}):
        mirror.failures, mirror.asked = failures, []
        assert Checkpoint.open(f"{NAME}:{choice}").folder == folder
        assert mirror.asked == [("HEAD", f"/{NAME}/resolve/main/{file}")]


@pytest.mark.parametrize("lists", [True, False])
@pytest.mark.parametrize("revision", ["v1", OLD])
def test_a_gguf_file_of_a_revision(tmp_path, mirror, gguf_repo, revision, lists):
    (newer := tmp_path / "newer").mkdir()
    mirror.folders[NAME, NEW], mirror.main, mirror.lists, mirror.tags[OLD] = newer, NEW, lists, OLD
    folder = Checkpoint.open(f"{NAME}:F16", revision).folder
    assert (folder / "part-1.gguf").read_bytes() == (gguf_repo / "tiny-f16.gguf").read_bytes()
    with pytest.raises(ConfigError, match="has no F16 file"):
        Checkpoint.open(f"{NAME}:F16")
    mirror.failures = {"*": 503}
    assert Checkpoint.open(f"{NAME}:F16", revision).folder == folder


@pytest.mark.parametrize(
    ("choice", "lists", "message"),
    [
        ("", False, f"write {NAME}:Q4_K_M, or"),
        (":Q2_K", True, "no Q2_K file; it has a.Q8_0.gguf, b"),
        (":Q8_0", True, f"write one of {NAME}:a.Q8_0.gguf, {NAME}:b"),
        (":Q8_0", False, f"write {NAME}:FILE.gguf"),
        (":c.gguf", False, "downloading c.gguf of .* failed"),
    ],
)
def test_a_gguf_file_that_is_not_found(mirror, gguf_repo, choice, lists, message):
    mirror.lists = lists
    with pytest.raises(ConfigError, match=message):
        Checkpoint.open(NAME + choice)
