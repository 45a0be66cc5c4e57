#!/usr/bin/env bash
# Sets layoutc up and rewrites a model; given none, it makes a small sample.     try.sh [MODEL [OPTION]...]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
has_compiler() { command -v "${CC:-cc}" || command -v clang || command -v gcc; } >/dev/null
"$root/scripts/setup_python.sh" "$(has_compiler || echo zig)"
if [ $# = 0 ]; then
  [ -e sample.gguf ] || "$root/.venv/bin/python" -m layoutc.rewriter.sample sample.gguf
  set -- sample.gguf --force
fi
"$root/.venv/bin/layoutc" rewrite "$@"
echo "To put layoutc on your PATH: source $root/.venv/bin/activate" >&2
