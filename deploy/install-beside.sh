#!/usr/bin/env bash
# Installs specserve beside what an image has, and replaces none of it: each of its packages is held at its
# version, so pip adds what is missing or fails. The image has its own Triton, and a GPU needs no numba.
# It is tested against the versions in tests/standin/image-packages.txt, and has not run in the image itself.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python3 -m pip list --format=freeze >"$scratch/installed.txt"
python3 - "$root" "$scratch" <<'PYTHON'
import re, sys, tomllib
from pathlib import Path

root, scratch = map(Path, sys.argv[1:])


def name(requirement):
    return re.sub(r"[._-]+", "-", re.match(r"[\w.-]*", requirement)[0]).lower()


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def write_missing(file, requirements):
    """What the image has is not asked for at all, or pip would hold its version against our bounds."""
    missing = [each + "\n" for each in requirements if name(each) not in installed]
    (scratch / file).write_text("".join(missing), encoding="utf-8")


installed = set(map(name, lines(scratch / "installed.txt")))
ours = tomllib.loads((root / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
ours = [each for each in ours if name(each) not in ("numba", "nvidia-pytriton", "tritonclient")]
# tritonclient asks for a protobuf below 7, but works with the image's. So its needs are given without bounds.
# `pip check` complains of that afterwards.
for_tritonclient = ["grpcio", "packaging", "protobuf", "python-rapidjson", "urllib3"]
for_gpu_check = ["geventhttpclient", "pytest", "pytest-timeout", "scipy"]
write_missing("wanted.txt", [*ours, *for_tritonclient, *for_gpu_check])
write_missing("unbounded.txt", [each for each in lines(root / "constraints.txt") if name(each) == "tritonclient"])
PYTHON
python3 -m pip install --no-cache-dir --constraint "$scratch/installed.txt" --requirement "$scratch/wanted.txt"
python3 -m pip install --no-cache-dir --no-deps --requirement "$scratch/unbounded.txt" "$root"
