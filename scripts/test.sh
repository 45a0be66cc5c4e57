#!/usr/bin/env bash
# Sets up all that the tests need, keeping builds and models in a cache, and runs them.     test.sh [PYTEST OPTION]...
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup_system.sh
scripts/setup_python.sh dev,zig
scripts/setup_llama_cpp.sh
PYTHON=.venv/bin/python scripts/setup_arm64_python.sh
.venv/bin/python scripts/make_model.py gpt2 tiny-moe smollm2-135m
exec .venv/bin/pytest -n auto --dist worksteal "$@"
