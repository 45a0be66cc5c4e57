#!/usr/bin/env bash
# Sets up all that the tests need, keeping builds and models in a cache, and runs them.
#   test.sh [--quick] [PYTEST OPTION]...
# --quick sets up only .venv, and runs the fast tests that need just Python and this machine's C compiler.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ " $* " = *" --quick "* ]]; then
  scripts/setup_python.sh test
  # A cache of its own, with no llama.cpp or model in it.
  export LAYOUTC_DEV_CACHE=${LAYOUTC_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/layoutc-dev}/quick
  exec .venv/bin/pytest -n auto --dist worksteal "$@"
fi
scripts/setup_system.sh
scripts/setup_python.sh dev,zig
scripts/setup_llama_cpp.sh
PYTHON=.venv/bin/python scripts/setup_arm64_python.sh
.venv/bin/python scripts/make_model.py gpt2 tiny-moe smollm2-135m
.venv/bin/python scripts/make_model.py minilm minilm-reranker --quant F16
exec .venv/bin/pytest -n auto --dist worksteal "$@"
