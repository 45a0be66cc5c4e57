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
.venv/bin/pip install -q -e ".${1:+[$1]}"
