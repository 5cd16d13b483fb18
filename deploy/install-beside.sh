#!/usr/bin/env bash
# Installs specserve beside what an image has, and replaces none of it: each of its packages is held at its
# version, so pip adds what is missing or fails. The image has its own Triton, and a GPU needs no numba.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python3 -m pip list --format=freeze >"$scratch/installed.txt"
python3 - "$root/pyproject.toml" >"$scratch/wanted.txt" <<'PYTHON'
import sys, tomllib

with open(sys.argv[1], "rb") as file:
    needs = tomllib.load(file)["project"]["dependencies"]
# Nor torch: asking for it would have pip check the requirements of the image's own build.
print(*(need for need in needs if not need.startswith(("numba", "nvidia-pytriton", "torch"))), sep="\n")
PYTHON
python3 -m pip install --no-cache-dir --constraint "$scratch/installed.txt" --requirement "$scratch/wanted.txt" \
  pytest pytest-timeout scipy "tritonclient[http]"  # for scripts/gpu_check.sh
python3 -m pip install --no-cache-dir --no-deps "$root"
