#!/usr/bin/env bash
# Installs layoutc from this checkout into .venv.     setup_python.sh [EXTRA]
set -euo pipefail
cd "$(dirname "$0")/.."
if [ ! -x .venv/bin/pip ]; then
  "${PYTHON:-python3}" -m venv .venv || {
    echo "could not make a virtual environment: layoutc needs Python 3.11 or later with venv (python3-venv)" >&2
    exit 1
  }
fi
# Strict mode makes a tree of links, in build/, with the shape of the installed package: mypy needs that.
# So run this again after adding or removing a file, or for `layoutc --version` to name a later commit.
.venv/bin/pip install -q -e ".${1:+[$1]}" --config-settings editable_mode=strict
# Each version gets a tree of its own. A running program may still use the last one.
find build -maxdepth 1 -name '__editable__.*' -mtime +0 -exec rm -rf {} +
