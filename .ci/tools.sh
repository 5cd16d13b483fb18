#!/usr/bin/env bash
# Puts the programs without which some tests skip into .tools/bin, unless they are there or on PATH already.
set -euo pipefail
tools=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)/.tools
PATH=$tools/bin:$PATH
mkdir -p "$tools/bin"
cd "$tools"

has() { command -v "$1" >/dev/null; }

need() {
  has "$1" && return
  echo "specserve: the tests need $2; put it on PATH, or install $1, which fetches it" >&2
  exit 1
}

# Unpacked and not installed, which would start a service. conda-forge's Prometheus has no promtool.
# Debian 12 has both programs in one package; later releases have one for each.
for name in prometheus promtool; do
  has "$name" && continue
  if [ ! -e "debian/usr/bin/$name" ]; then
    need apt-get "$name"
    package=$name
    apt-cache show prometheus >/dev/null 2>&1 || apt-get update -qq
    apt-cache show "$package" 2>/dev/null | grep '^Version' >/dev/null || package=prometheus
    apt-get download -qq "$package" || { apt-get update -qq && apt-get download -qq "$package"; }
    dpkg-deb --extract "$package"_*.deb debian
    rm "$package"_*.deb
  fi
  ln -sf "../debian/usr/bin/$name" bin/
done

if ! has nginx; then
  need apt-get nginx
  apt-get download -qq nginx || { apt-get update -qq && apt-get download -qq nginx; }
  dpkg-deb --extract nginx_*.deb debian
  rm nginx_*.deb
  ln -sf ../debian/usr/sbin/nginx bin/
fi

# Debian 12's docker-compose is version 1, which cannot read our file.
if ! has docker-compose; then
  need micromamba docker-compose
  micromamba create --quiet --yes --prefix "$tools/conda" --override-channels --channel conda-forge docker-compose=5
  ln -sf ../conda/bin/docker-compose bin/
fi

for name in prometheus promtool docker-compose; do
  "$name" --version >/dev/null
done
nginx -v 2>/dev/null
