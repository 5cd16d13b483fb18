"""deploy/install-beside.sh with real pip and no network, on packages that hold only their metadata."""

import os
import subprocess
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pip
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT

LINES = (ROOT / "tests/standin/image-packages.txt").read_text(encoding="utf-8").splitlines()
IMAGE = dict(line.split("==") for line in LINES if not line.startswith("#"))
# Takes hatchling's place, and builds specserve as an empty wheel.
BACKEND = """
import shutil
def build_wheel(folder, *_):
    return shutil.copy({wheel!r}, folder).rpartition("/")[2]
"""


def describe(name, version, needs=()):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    extras = {need.split("extra == ")[1].split()[0].strip("'\")") for need in needs if "extra == " in need}
    lines += [f"Provides-Extra: {extra}" for extra in extras] + [f"Requires-Dist: {need}" for need in needs]
    return f"{canonicalize_name(name).replace('-', '_')}-{version}", "\n".join(lines) + "\n"


def write_wheel(folder, name, version, needs=(), files=()):
    stem, text = describe(name, version, needs)
    about = {"METADATA": text, "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n", "RECORD": ""}
    with zipfile.ZipFile(path := folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for file, content in [*((f"{stem}.dist-info/{key}", text) for key, text in about.items()), *files]:
            wheel.writestr(file, content)
    return path


def versions(site):
    return {canonicalize_name(each.name): each.version for each in metadata.distributions(path=[str(site)])}


def needs(requirements, extra=""):
    parsed = map(Requirement, requirements)
    return [each for each in parsed if not each.marker or each.marker.evaluate({"extra": extra})]


@pytest.mark.slow
def test_it_installs_on_the_images_packages_and_changes_none(tmp_path):
    venv.create(image := tmp_path / "image", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": image}))
    (site / "pip").symlink_to(Path(pip.__file__).parent)
    for name, version in IMAGE.items():
        stem, text = describe(name, version)
        (site / f"{stem}.dist-info").mkdir()
        (site / f"{stem}.dist-info/METADATA").write_text(text, encoding="utf-8")
    (index := tmp_path / "index").mkdir()  # what this environment has, with its true requirements
    for each in metadata.distributions():
        if each.name not in ("hatchling", "specserve"):
            write_wheel(index, each.name, each.version, each.requires or ())
    backend = BACKEND.format(wheel=str(write_wheel(tmp_path, "specserve", "0.1.0")))
    write_wheel(index, "hatchling", "99", files=[("hatchling/build.py", backend)])

    settings = {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(index)}
    environment = {"PATH": f"{image}/bin:{os.environ['PATH']}", **settings}
    done = subprocess.run(
        ["bash", ROOT / "deploy/install-beside.sh"], env=environment, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stdout + done.stderr

    found = versions(site)
    assert found.items() >= IMAGE.items()
    assert {"specserve", "tritonclient", "pytest"} <= set(found)
    ours = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    unmet = {
        each.name
        for each in needs(ours) + needs(metadata.requires("tritonclient"), "grpc")
        if not each.specifier.contains(found.get(canonicalize_name(each.name), "0"))
    }
    assert unmet == {"numba", "nvidia-pytriton", "protobuf"}
    assert found["protobuf"].startswith("7.")
