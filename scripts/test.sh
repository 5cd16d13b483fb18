#!/usr/bin/env bash
# Sets up .venv if need be, then runs the tests. Arguments go to pytest.
#   --quick  only the tests that need no server and no real model
#   --large  also the tests that download gigabytes
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
scripts/setup.sh dev
# The tests start Python hundreds of times, and each would compile the same source again.
unset PYTHONDONTWRITEBYTECODE
# Server tests wait now and then, so a third process keeps two cores busy.
[[ " $* " == *" --quick "* ]] && processes=2 || processes=3
exec .venv/bin/python -m pytest -n "$processes" --dist loadgroup "$@"
