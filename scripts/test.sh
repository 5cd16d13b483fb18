#!/usr/bin/env bash
# Sets up .venv if need be, then runs the tests. Arguments go to pytest.
#   --quick  only the tests that need no server and no real model
#   --large  also the tests that download gigabytes
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh dev
if [[ " $* " == *" --quick "* ]]; then
  exec .venv/bin/python -m pytest -n 2 --dist loadgroup "$@"
fi
# Tests of tiny models share the cores. A real model needs them all, so those tests go afterwards, one by one.
tiny=0 real=0
.venv/bin/python -m pytest -n 3 --dist loadgroup -m "not real" "$@" || tiny=$?
.venv/bin/python -m pytest -m real "$@" || real=$?
[[ "$tiny $real" =~ ^(0\ [05]|5\ 0)$ ]] # pytest exits with 5 if it has no test to run.
