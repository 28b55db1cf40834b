#!/usr/bin/env bash
# Installs the programs that a few tests run, unless they are on the PATH: Helm, llama.cpp, Prometheus, Chromium,
# Firefox with geckodriver, and iproute2.
set -euo pipefail
mkdir -p "$1"
bin=$(cd "$1" && pwd)
PATH=$bin:$PATH:/usr/sbin:/sbin

has() { command -v "$1" > /dev/null; }

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_install() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" > /dev/null
}

# Debian has none of these. Each gets a folder of its own beside the programs, for its libraries.
conda_install() {
    has "$1" && return
    if ! has micromamba; then
        echo "The tests need $1 on the PATH, or micromamba to fetch it from conda-forge." >&2
        exit 1
    fi
    echo "Installing $2 with micromamba"
    micromamba create --quiet --yes --prefix "$bin/../opt/$2" --override-channels -c conda-forge "$2"
    ln -sf "../opt/$2/bin/$1" "$bin"
}

conda_install helm kubernetes-helm
conda_install llama-server llama.cpp
conda_install geckodriver geckodriver

missing=()
[ "$(uname)" != Linux ] || { has ip && has tc; } || missing+=(iproute2)
has prometheus && has promtool || missing+=(prometheus)
has chromium || has chromium-browser || has google-chrome || missing+=(chromium)
has firefox-esr || has firefox || missing+=(firefox-esr)
[ ${#missing[@]} = 0 ] && exit

if ! has apt-get; then
    echo "The tests need these programs on the PATH: ${missing[*]}" >&2
    exit 1
fi
echo "Installing ${missing[*]} with apt"
as_root apt-get update -qq
for package in "${missing[@]}"; do
    if [ "$package" = chromium ] || [ "$package" = firefox-esr ]; then
        apt_install "$package" fonts-liberation
    elif [ "$package" = iproute2 ]; then
        apt_install iproute2
    else # only unpacked, since installing it would start a service
        folder=$(mktemp -d)
        (cd "$folder" && apt-get download -qq $(apt-cache search --names-only '^(prometheus|promtool)$' | cut -d' ' -f1) 2> /dev/null)
        for archive in "$folder"/*.deb; do dpkg-deb --extract "$archive" "$folder"; done
        cp "$folder"/usr/bin/{prometheus,promtool} "$bin"
        rm -r "$folder"
    fi
done
