#!/usr/bin/env bash
# Throughput with and without speculation at 1 to 16 users, on model-written story and copy prompts.
#   benchmarks/load.sh OUT [FLAGS OF specserve loadtest]    against a running server with a draft model
# The server needs `enable_prefix_caching: false`.
# The arm `five` has no gate only while the server's disable_by_batch_size is 16 or more.
set -euo pipefail
out=$1
shift
mkdir -p "$out"
for task in story copy; do
  specserve loadtest --prompts "$(dirname "${BASH_SOURCE[0]}")/$task.txt" --temperatures 0 --no-prefix \
    --max-tokens 48 --users 1,2,4,8,16 --requests 2,1,1,1,1 --ttft 600s --tpot 60s --timeout 600 \
    --json "$out/$task.json" --html "$out/$task.html" "$@" || echo "loadtest exited with $?"
done
