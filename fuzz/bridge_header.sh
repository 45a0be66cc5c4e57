#!/usr/bin/env bash
# Fuzzes the bridge's header parser under ASan and UBSan. It needs clang with its sanitizer runtimes.
#   bridge_header.sh [SECONDS]
# Add each finding to tests/bridge/test_headers.py.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=${LAYOUTC_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/layoutc-dev}/fuzz/bridge_header
bridge=$root/runtime/bridge/c
mkdir -p "$work/corpus" && cd "$work"
"${CC:-$(command -v clang-22 || command -v clang)}" -g -O1 -fsanitize=fuzzer,address,undefined \
  -fno-sanitize-recover=all -I"$bridge" "$bridge/model/header.c" "$root/fuzz/bridge_header.c" -o fuzzer
for seed in "$root"/tests/data/*.layoutc.gguf; do
  head -c 20000 "$seed" >"corpus/$(basename "$seed")"
done
./fuzzer corpus -max_len=20000 -timeout=5 -malloc_limit_mb=64 -max_total_time="${1:-60}"
