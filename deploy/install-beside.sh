#!/usr/bin/env bash
# Installs specserve beside what an image has, and replaces none of it: each of its packages is held at its
# version, so pip adds what is missing or fails. The image has its own Triton, and a GPU needs no numba.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python3 -m pip list --format=freeze >"$scratch/installed.txt"
python3 - "$root/pyproject.toml" >"$scratch/wanted.txt" <<'PYTHON'
import re, sys, tomllib
from importlib.metadata import distributions

with open(sys.argv[1], "rb") as file:
    needs = tomllib.load(file)["project"]["dependencies"]
# What the image has is not asked for at all, or pip would hold its version against our bounds.
skipped = {"numba", "nvidia-pytriton", *(each.name.lower().replace("_", "-") for each in distributions())}
for need in [*needs, "pytest", "pytest-timeout", "scipy", "geventhttpclient"]:  # for gpu_check.sh
    if re.match(r"[\w-]+", need)[0] not in skipped:
        print(need)
PYTHON
python3 -m pip install --no-cache-dir --constraint "$scratch/installed.txt" --requirement "$scratch/wanted.txt"
python3 -m pip install --no-cache-dir --no-deps "$root"
