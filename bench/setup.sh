#!/usr/bin/env bash
# Makes the benchmark's environments under .peers/, each again only when its pins change.
set -euo pipefail
cd "$(dirname "$0")/.."

# once NAME INSTALLER FILE...: the stamp is a copy of the files, written last.
once() {
    local home=.peers/$1 installer=$2
    shift 2
    cat "$@" | cmp -s - "$home/stamp" && return
    echo "Installing $home" >&2
    "$installer" "$home" "$1"
    cat "$@" >"$home/stamp"
}

peers() {
    "${PYTHON:-python3}" -m venv "$1"
    "$1/bin/python" -m pip install --quiet --disable-pip-version-check -r "$2" "${@:3}"
}

peers_and_aifei() { peers "$1" "$2" -e ".[all]"; }

node_peers() {
    mkdir -p "$1"
    grep -v '^#' "$2" | xargs npm install --prefix "$1" --silent --no-audit --no-fund --no-package-lock --ignore-scripts
}

once bench peers_and_aifei requirements/bench.txt pyproject.toml
once bench-proxy peers requirements/bench-proxy.txt
once bench-tasks peers requirements/bench-tasks.txt
if command -v npm >/dev/null; then
    once bench-node node_peers requirements/bench-node.txt
fi
