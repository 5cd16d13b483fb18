#!/usr/bin/env bash
# Makes .venv and installs specserve into it, unless that is done already. With `dev`, the test tools too.
#   PYTHON           the interpreter to use (default: the first of python3, python3.12, python3.11 that fits)
#   SPECSERVE_TORCH  cpu or cuda (default: cuda where nvidia-smi finds a GPU)
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv
extra=${1:-}

fail() {
  echo "specserve: $*" >&2
  exit 1
}

check_platform() {
  case "$(uname -s) $(uname -m)" in
    "Linux x86_64" | "Linux aarch64") ;;
    *) fail "there is no Triton binary for $(uname -s) on $(uname -m); run \`docker compose up\` instead" ;;
  esac
  [ -z "$(LC_ALL=C tr -d ' -~' <<<"$root")" ] || fail "Triton cannot import from $root, as the path is not ASCII; move the checkout"
  local libc
  libc=$(getconf GNU_LIBC_VERSION 2>/dev/null) || fail "Triton needs glibc 2.35 or later; this system has another C library. Try \`docker compose up\`"
  printf '%s\n' "glibc 2.35" "$libc" | sort --version-sort --check=quiet ||
    fail "Triton needs glibc 2.35 or later (Ubuntu 22.04, Debian 12); this system has $libc. Try \`docker compose up\`"
}

# The pinned transformers needs 3.11, and Triton's binary needs numpy 1, which has no wheels after 3.12.
find_python() {
  local name names=(python3 python3.12 python3.11)
  [ -z "${PYTHON:-}" ] || names=("$PYTHON")
  for name in "${names[@]}"; do
    if "$name" -c 'import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])' 2>/dev/null; then
      echo "$name"
      return
    fi
  done
  fail "Python 3.11 or 3.12 is needed (tried ${names[*]}); install one, set PYTHON to its path, or run \`docker compose up\`"
}

check_python() {
  local version
  version=$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
  "$1" "$root/src/specserve/triton/libpython.py" ||
    fail "Triton needs libpython$version.so.1.0, which $1 lacks; on Debian or Ubuntu, install libpython$version"
  "$1" -c 'import ensurepip' 2>/dev/null ||
    fail "$1 cannot make a virtual environment; on Debian or Ubuntu, install python$version-venv"
}

pip_install() {
  "$venv/bin/python" -m pip install --disable-pip-version-check --constraint "$root/constraints.txt" "$@" >&2
}

# The default index's torch brings gigabytes of CUDA, so without a GPU try PyTorch's own CPU build first.
install_cpu_torch() {
  echo "Installing PyTorch's CPU build." >&2
  "$venv/bin/python" -m pip install --disable-pip-version-check --no-deps --retries 1 --timeout 15 \
    --index-url https://download.pytorch.org/whl/cpu "$(grep '^torch==' "$root/constraints.txt")" >&2 2>/dev/null ||
    echo "PyTorch's own index cannot be reached, so torch will come from the default one." >&2
}

# A choice that is spelt out must not be ignored for the sake of an earlier install.
if [ -e "$venv/torch-build" ] && [ "${SPECSERVE_TORCH:-$(<"$venv/torch-build")}" != "$(<"$venv/torch-build")" ]; then
  fail "$venv has the $(<"$venv/torch-build") build of torch; delete it to change that"
fi

inputs=$(cat "$root/pyproject.toml" "$root/constraints.txt" - <<<"$root" | cksum)
installed=$(cat "$venv/installed" 2>/dev/null || true)
if [[ $installed == "$inputs dev" || $installed == "$inputs $extra" ]] && "$venv/bin/python" -c '' 2>/dev/null; then
  exit 0
fi

torch=${SPECSERVE_TORCH:-$(nvidia-smi --list-gpus >/dev/null 2>&1 && echo cuda || echo cpu)}
[[ $torch == cpu || $torch == cuda ]] || fail "SPECSERVE_TORCH should be cpu or cuda, not $torch"
check_platform
if [ ! -e "$venv" ]; then
  python=$(find_python)
  check_python "$python"
  "$python" -m venv "$venv"
elif ! (PYTHON=$venv/bin/python find_python && "$venv/bin/python" -m pip --version) >/dev/null 2>&1; then
  fail "$venv has no pip, or another Python than 3.11 or 3.12; delete it"
fi
[[ $torch == cuda ]] || install_cpu_torch
pip_install --editable "$root${extra:+[$extra]}"
echo "$torch" >"$venv/torch-build"
echo "$inputs $extra" >"$venv/installed"
