#!/usr/bin/env bash
# What the server's containers run: start.sh FOLDER [--build | --cuda]
# FOLDER/config.yaml is the chosen file, mounted alone. Such a mount keeps the old file when an editor saves a new
# one in its place, so a file from configs/ is read through FOLDER/configs, the mount of that whole folder.
set -euo pipefail
config=$1/config.yaml
chosen=${SPECSERVE_HOST_CONFIG:-}
chosen=${chosen#./}
if [[ $chosen == configs/* && -f $1/$chosen ]]; then
  config=$1/$chosen
elif [ -n "$chosen" ]; then
  echo "specserve: $chosen is not in configs/, so an edit that replaces the file needs a restart" >&2
fi
[ "${2:-}" != --build ] || specserve build --config "$config"
flags=()
# A file that names a GPU keeps that one.
[ "${2:-}" != --cuda ] || grep -Eq "^[^#]*\bdevice[\"']?: *[\"']?cuda" "$config" || flags=(--device cuda)
exec specserve serve --config "$config" --host 0.0.0.0 "${flags[@]}"
