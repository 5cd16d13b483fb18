#!/usr/bin/env bash
# Sets up .venv if need be, then runs `specserve serve` with the flags given.
set -euo pipefail
scripts=$(dirname "${BASH_SOURCE[0]}")
"$scripts/setup.sh"
exec "$scripts/../.venv/bin/specserve" serve "$@"
