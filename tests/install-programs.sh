#!/usr/bin/env bash
# Installs Prometheus and Chromium, which a few tests run, unless they are on the PATH.
set -euo pipefail
mkdir -p "$1"
bin=$(cd "$1" && pwd)
PATH=$bin:$PATH

has() { command -v "$1" > /dev/null; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

missing=()
has prometheus && has promtool || missing+=(prometheus)
has chromium || has chromium-browser || has google-chrome || missing+=(chromium)
[ ${#missing[@]} = 0 ] && exit

if ! has apt-get; then
    echo "The tests need these programs on the PATH: ${missing[*]}" >&2
    exit 1
fi
echo "Installing ${missing[*]} with apt"
as_root apt-get update -qq
for package in "${missing[@]}"; do
    if [ "$package" = chromium ]; then
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends chromium fonts-liberation > /dev/null
    else # only unpacked, since installing it would start a service
        folder=$(mktemp -d)
        (cd "$folder" && apt-get download -qq $(apt-cache search --names-only '^(prometheus|promtool)$' | cut -d' ' -f1) 2> /dev/null)
        for archive in "$folder"/*.deb; do dpkg-deb --extract "$archive" "$folder"; done
        cp "$folder"/usr/bin/{prometheus,promtool} "$bin"
        rm -r "$folder"
    fi
done
