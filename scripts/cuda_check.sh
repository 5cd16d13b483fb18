#!/usr/bin/env bash
# For the owner of a GPU: sets up .venv if need be, then checks and times `device: cuda`. See docs/gpu.md.
#   scripts/cuda_check.sh [--device cuda:1] [--shape 8b|1b|tiny]    writes cuda-check/report.md
set -uo pipefail
out=$PWD/cuda-check failures=0
cd "$(dirname "${BASH_SOURCE[0]}")/.." && scripts/setup.sh dev || exit
export HF_HUB_OFFLINE=1
timing=(benchmarks/cuda_speed.py "$@")
machine=$(timeout 30 .venv/bin/python "${timing[@]}" machine) && mkdir -p "$out" || exit
[[ $machine == usage:* ]] && exec echo "$machine"
trap 'kill $!; exit 130' INT TERM
printf '# CUDA check\n\n%s: %s\n' "$(date -u +%F)" "$machine" >"$out/report.md"

# The limits, in seconds, add up to under eight minutes. `timeout` signals the whole group, so no server is left.
part() {
  local verdict=passed log=$out/$1.log started=$SECONDS
  timeout --kill-after=2 "$2" .venv/bin/python "${@:4}" >"$log" 2>&1 &
  wait $! || verdict=FAILED failures=$((failures + 1))
  printf '\n## %s: %s, in %s s of at most %s\n\n' "$3" "$verdict" $((SECONDS - started)) "$2" | tee -a "$out/report.md"
  tail -n 40 "$log" | sed 's/^/    /' >>"$out/report.md"
}

[[ $machine == "a CPU"* ]] && chosen="test_kernels and noise" || chosen="(cuda or test_kernels) and not real"
part tests 140 "The backend's tests" -m pytest -q -n4 tests/engine/test_{device,kernels,backends,cuda}.py -k "$chosen"
part passes 100 "Passes and steps, on random weights" "${timing[@]}" passes
part baseline 120 '`off` against the baseline, on random weights' "${timing[@]}" baseline
part served 70 "SmolLM2-135M and its heads, through Triton" "${timing[@]}" served
echo "$failures parts failed. The report is $out/report.md"
[ "$failures" -eq 0 ]
