"""Files that must agree with each other, and the scripts' checks."""

import os
import shutil
import subprocess
import sys

import pytest

from specserve import ConfigError
from specserve.core.config import Config
from specserve.core.methods import AnyMethod
from specserve.triton import install, libpython
from specserve.triton.tensors import INPUTS, OUTPUTS
from support import ROOT


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("api.md", [*INPUTS, *OUTPUTS]),
        ("configuration.md", [*Config.model_fields, *AnyMethod.model_fields]),
    ],
)
def test_the_docs_cover_every_name(page, names):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    assert [name for name in names if f"`{name}`" not in text] == []


def test_an_environment_whose_path_is_not_ascii(monkeypatch):
    monkeypatch.setattr(sys, "prefix", "/home/josé/.venv")
    with pytest.raises(ConfigError, match="not ASCII"):
        install.find_install()


def test_the_frontend_and_the_client_load_neither_torch_nor_numba(tiny):
    program = f"""
import sys, specserve_client
from specserve.core.config import parse_config
from specserve.frontend.frontend import Frontend
Frontend(parse_config({{"model": {str(tiny)!r}, "chat_template": "{{{{ messages }}}}"}}), None)
print(sorted({{"torch", "numba", "gevent"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b"[]"


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (install.platform, "system", "Darwin", "no Triton binary for Darwin"),
        (install.platform, "machine", "riscv64", "no Triton binary for Linux on riscv64"),
        (install, "find_spec", None, "Triton binary is not installed"),
        (libpython, "find_folder", None, "Triton needs libpython3"),
    ],
)
def test_a_platform_without_triton(monkeypatch, owner, name, value, message):
    monkeypatch.setattr(owner, name, lambda *_: value)
    with pytest.raises(ConfigError, match=message):
        install.find_install()


@pytest.mark.parametrize(
    ("command", "body", "message"),
    [
        ("uname", "echo Darwin", "no Triton binary for Darwin"),
        ("getconf", "echo glibc 2.31", "glibc 2.35 or later"),
        ("getconf", "exit 1", "another C library"),
        ("chosen", "exit 1", "Python 3.11 or 3.12 is needed"),
        ("chosen", f'case "$1" in *libpython.py) exit 1;; esac; exec "{sys.executable}" "$@"', "libpython3"),
    ],
)
def test_serve_sh_checks_the_machine_before_it_installs(tmp_path, command, body, message):
    for name in ("scripts", "src"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / command).write_text(f"#!/bin/sh\n{body}\n", encoding="utf-8")
    (tmp_path / command).chmod(0o755)
    python = "chosen" if command == "chosen" else sys.executable
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": python}
    result = subprocess.run(
        [tmp_path / "scripts/serve.sh"], env=environment, capture_output=True, encoding="utf-8"
    )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
    assert not (tmp_path / ".venv").exists()
