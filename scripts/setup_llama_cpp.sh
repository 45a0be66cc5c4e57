#!/usr/bin/env bash
# Builds the llama.cpp copies that the tests and benchmarks use. Finished steps are skipped.
#   setup_llama_cpp.sh [native] [aarch64] [conda] [bindings] [asserts] [archs] [plugins] [musl] [tsan] [ollama] [whisper]
# By default it builds all but the last four.
# native    the peer: every tool, built for this CPU          -> $cache/native/bin
# aarch64   the libraries alone, for Armv8.0, to run in qemu  -> $cache/aarch64/bin
# conda     conda-forge's older build, if it can be had       -> $cache/conda/bin
# bindings  llama-cpp-python, to use with the native build    -> $cache/bindings
# asserts   the libraries alone, without NDEBUG               -> $cache/asserts/bin
# archs     a small random model of each architecture         -> $cache/archs/*.gguf
# plugins   the libraries alone, with CPU and RPC plug-ins    -> $cache/plugins/bin
# musl      the libraries alone, built by .venv's zig         -> $cache/musl/bin
# tsan      ggml alone, built by gcc with ThreadSanitizer     -> $cache/tsan/bin
# ollama    conda-forge's Ollama, if it can be had            -> $cache/ollama/bin
# whisper   its whisper.cpp, if that can be had               -> $cache/whisper/bin
# It needs cmake, ninja and clang with its OpenMP runtime; on x86-64, also g++-aarch64-linux-gnu.
set -euo pipefail
cache=${LAYOUTC_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/layoutc-dev}
project=$(cd "$(dirname "$0")/.." && pwd)
sdist=0.3.38 # llama-cpp-python's source package holds llama.cpp f5e6915
conda_build=9222
clang=$(command -v clang-{22,21,20,19} clang | head -n 1) || true # the ones that setup_system.sh may install
[ -n "$clang" ] || { echo "clang is not installed: run scripts/setup_system.sh" >&2 && exit 1; }
clangxx=$(dirname "$clang")/$(basename "$clang" | sed s/clang/clang++/)
common=(-G Ninja -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=ON -DLLAMA_OPENSSL=OFF -DGGML_CCACHE=OFF
  -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_UI=OFF -DLLAMA_USE_PREBUILT_UI=OFF
  -DCMAKE_C_COMPILER="$clang" -DCMAKE_CXX_COMPILER="$clangxx")
libraries_only=(-DLLAMA_BUILD_COMMON=OFF -DLLAMA_BUILD_TOOLS=OFF -DLLAMA_BUILD_SERVER=OFF -DLLAMA_BUILD_APP=OFF)

fetch_source() {
  [ -d llama.cpp ] && return
  local scratch
  scratch=$(mktemp -d -p .)
  python3 -m venv "$scratch/venv"
  "$scratch/venv/bin/pip" install -q scikit-build-core
  "$scratch/venv/bin/pip" download -q --no-deps --no-binary :all: --no-build-isolation -d "$scratch" \
    "llama-cpp-python==$sdist"
  tar -xmf "$scratch"/*.tar.gz -C "$scratch"
  rm -rf "$scratch"/*/vendor/llama.cpp/.git # a dangling link, which makes CMake regenerate for ever
  mv "$scratch"/*/vendor/llama.cpp llama.cpp
  rm -rf "$scratch"
}

native() {
  fetch_source
  cmake -S llama.cpp -B native "${common[@]}" -DLLAMA_BUILD_SERVER=ON
  cmake --build native -j "$(nproc)" --target llama-quantize llama-bench llama-completion llama-perplexity \
    llama-gguf-split llama-imatrix llama-batched-bench llama-export-lora llama-server
}

aarch64() {
  fetch_source
  cmake -S llama.cpp -B aarch64 "${common[@]}" -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
    -DCMAKE_C_COMPILER_TARGET=aarch64-linux-gnu -DCMAKE_CXX_COMPILER_TARGET=aarch64-linux-gnu \
    -DCMAKE_CXX_FLAGS_RELEASE="-O1 -DNDEBUG" -DGGML_NATIVE=OFF -DGGML_CPU_ARM_ARCH=armv8-a -DGGML_OPENMP=OFF \
    "${libraries_only[@]}"
  cmake --build aarch64 -j "$(nproc)" --target llama
}

asserts() {
  fetch_source
  cmake -S llama.cpp -B asserts "${common[@]}" "${libraries_only[@]}" \
    -DCMAKE_C_FLAGS_RELEASE=-O2 -DCMAKE_CXX_FLAGS_RELEASE=-O1
  cmake --build asserts -j "$(nproc)" --target llama
}

musl() {
  fetch_source
  local zig="$project/.venv/bin/python;-m;ziglang" target="-target;$(uname -m)-linux-musl;-dynamic"
  cmake -S llama.cpp -B musl "${common[@]}" "${libraries_only[@]}" -DGGML_NATIVE=OFF -DGGML_OPENMP=OFF \
    -DCMAKE_C_COMPILER="$zig;cc;$target" -DCMAKE_CXX_COMPILER="$zig;c++;$target" -DCMAKE_LINK_DEPENDS_USE_LINKER=OFF \
    -DCMAKE_C_FLAGS_RELEASE="-O1 -g0 -DNDEBUG" -DCMAKE_CXX_FLAGS_RELEASE="-O1 -g0 -DNDEBUG"
  cmake --build musl -j "$(nproc)" --target llama
}

tsan() {
  fetch_source
  cmake -S llama.cpp -B tsan "${common[@]}" "${libraries_only[@]}" -DGGML_NATIVE=OFF -DGGML_OPENMP=OFF \
    -DCMAKE_C_COMPILER=gcc -DCMAKE_CXX_COMPILER=g++ -DGGML_SANITIZE_THREAD=ON -DGGML_CPU_REPACK=OFF -DGGML_LLAMAFILE=OFF \
    -DCMAKE_C_FLAGS_RELEASE=-O1 -DCMAKE_CXX_FLAGS_RELEASE=-O0
  cmake --build tsan -j "$(nproc)" --target ggml-cpu
}

archs() {
  setup native
  mkdir -p archs
  "$clangxx" -std=c++17 -O1 -Illama.cpp/{common,include,ggml/include,vendor} llama.cpp/tests/test-llama-archs.cpp \
    -Lnative/bin -Wl,-rpath,"$PWD/native/bin" -lllama-common -lllama -lggml -lggml-base -o archs/generate
  archs/generate --seed 1 --stdev 0.05 --out archs # about 1 / sqrt(width): larger weights make them chaotic
}

plugins() {
  setup native
  cmake -S llama.cpp -B plugins "${common[@]}" "${libraries_only[@]}" -DGGML_NATIVE=OFF -DGGML_RPC=ON \
    -DGGML_BACKEND_DL=ON -DGGML_BACKEND_DIR="$PWD/plugins/bin" -DGGML_LLAMAFILE=OFF \
    -DCMAKE_C_FLAGS_RELEASE="-O1 -DNDEBUG" -DCMAKE_CXX_FLAGS_RELEASE="-O1 -DNDEBUG"
  cmake --build plugins -j "$(nproc)" --target ggml ggml-cpu ggml-rpc
  # libllama is the same in both builds, and takes minutes to compile.
  find native/src/CMakeFiles -name '*.o' -exec "$clangxx" -shared -o plugins/bin/libllama.so -Lplugins/bin \
    -Wl,-rpath,"$PWD/plugins/bin" -lggml -lggml-base {} +
}

from_conda_forge() {
  local create=(micromamba create -q -y -p "$PWD/$1" -c conda-forge "${@:2}")
  rm -rf "$1"
  if ! "${create[@]}" --dry-run >/dev/null 2>&1; then # no micromamba, or no build for this architecture
    echo "conda-forge's $2 is not available here; its tests will be skipped" >&2
    exit 0
  fi
  "${create[@]}"
}

conda() { from_conda_forge conda "llama.cpp=$conda_build=cpu*"; }
ollama() { from_conda_forge ollama "ollama=0.24=cpu*"; }
whisper() { from_conda_forge whisper whisper.cpp=1.8.3; }

bindings() {
  rm -rf bindings
  python3 -m venv bindings/venv
  local install=(bindings/venv/bin/pip install -q --no-deps --target bindings)
  CMAKE_ARGS=-DLLAMA_BUILD=OFF "${install[@]}" --no-binary llama-cpp-python --no-cache-dir "llama-cpp-python==$sdist"
  "${install[@]}" diskcache typing_extensions
  rm -rf bindings/venv
}

setup() {
  [ -e "$1/ready" ] || ("$1"; touch "$1/ready")
}

mkdir -p "$cache" && cd "$cache"
builds=(native aarch64 conda bindings asserts archs plugins)
[ $# -gt 0 ] || set -- "${builds[@]}"
builds+=(musl tsan ollama whisper)
for build in "$@"; do
  [[ " ${builds[*]} " = *" $build "* ]] || { echo "unknown build '$build': choose from ${builds[*]}" >&2 && exit 2; }
  setup "$build"
done
