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
# So run this again after adding or removing a file.
.venv/bin/pip install -q -e ".${1:+[$1]}" --config-settings editable_mode=strict
