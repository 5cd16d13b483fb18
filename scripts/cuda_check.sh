#!/usr/bin/env bash
# For the owner of a GPU: sets up .venv if need be, then checks and times `device: cuda`. See docs/gpu.md.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
"$root/scripts/setup.sh" dev
exec "$root/.venv/bin/python" "$root/benchmarks/cuda_check.py" "$@"
