#!/usr/bin/env bash
# For the owner of a GPU: builds the engines, serves them, tests them, times them, and writes gpu-check/report.md.
#   scripts/gpu_check.sh [CONFIG]    default: configs/smollm2-gpu.yaml. configs/vicuna-7b.yaml has every engine.
# Outside NVIDIA's container it starts itself again inside, through docker compose.
set -uo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
config=$(realpath -e "${1:-$root/configs/smollm2-gpu.yaml}") || exit 1
out=$PWD/gpu-check
mkdir -p "$out"

if ! command -v trtllm-build >/dev/null; then
  SPECSERVE_CONFIG=$config exec docker compose --file "$root/docker-compose.yml" run --build --rm \
    --volume "$out:/work/gpu-check" gpu bash /opt/specserve/scripts/gpu_check.sh /etc/specserve/config.yaml
fi

report=$out/report.md
failures=0
printf '# GPU check\n\n%s, specserve %s\n' "$(date -u +%F)" "$(specserve --version)" >"$report"

# Runs a command, and adds its verdict and the end of its output to the report.
step() {
  local name=$1 verdict=passed
  shift
  echo "== $name"
  "$@" 2>&1 | tee "$out/$name.log" || { verdict=FAILED; failures=$((failures + 1)); }
  printf '\n## %s: %s\n\n' "$name" "$verdict" >>"$report"
  tail -n 60 "$out/$name.log" | sed 's/^/    /' >>"$report"
  [ "$verdict" = passed ]
}

wait_until_ready() {
  until grep -q 'specserve is ready' "$out/server.log"; do
    kill -0 "$server" 2>/dev/null || { tail -n 40 "$out/server.log"; return 1; }
    sleep 1
  done
  grep -A 5 'specserve is ready' "$out/server.log"
  nvidia-smi --query-gpu=index,memory.used,memory.total --format=csv
}

run_tests() {
  SPECSERVE_CONFIG=$config SPECSERVE_TEST_SERVER="127.0.0.1:18000 127.0.0.1:18001" \
    python3 -m pytest -q --tb=short -p no:cacheprovider -c "$root/pyproject.toml" "$root/$1"
}

step machine nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv
step configuration cat "$config"
if step build specserve build --config "$config"; then
  : >"$out/server.log"
  specserve serve --config "$config" --verbose --host 127.0.0.1 \
    --http-port 18000 --grpc-port 18001 --metrics-port 18002 >"$out/server.log" 2>&1 &
  server=$!
  trap 'kill "$server" 2>/dev/null; wait' EXIT
  if step serve wait_until_ready; then
    step clients run_tests tests/server/test_any_runtime.py
    step assumptions run_tests tests/gpu/check_first_run.py
    step speed specserve bench --url 127.0.0.1:18001 --repeat "${SPECSERVE_BENCH_REPEAT:-3}" --json "$out/bench.json"
  fi
fi
echo "$failures steps failed. The report is $report"
[ "$failures" -eq 0 ]
