#!/usr/bin/env bash
# Sets up .venv if need be, then runs the tests in two processes. Arguments go to pytest.
#   --quick  only those that need no server and no real model
#   --large  also those that download gigabytes
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh dev
exec .venv/bin/python -m pytest -n 2 --dist loadgroup "$@"
