#!/usr/bin/env bash
# Sets up .venv if need be, then runs every test. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh dev
exec .venv/bin/python -m pytest "$@"
