#!/usr/bin/env bash
# Runs every architecture and format, real models of experts and of few bits, a projector, a long context, musl,
# ThreadSanitizer, Ollama and whisper.cpp.
#   sweep.sh [PYTEST OPTION]...
set -euo pipefail
cd "$(dirname "$0")"
./setup_system.sh
./setup_python.sh dev,zig
./setup_llama_cpp.sh musl tsan ollama whisper
exec ./test.sh -m "sweep or not sweep" --dist load \
  tests/bridge/test_{architectures,few_bits,formats,granite,graphs,long_context,other_c_libraries,other_programs,projectors}.py "$@"
