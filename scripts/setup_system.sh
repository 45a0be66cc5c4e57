#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that the tests and benchmarks need, if any are missing.
set -euo pipefail
if ! command -v apt-get >/dev/null; then
  echo "no apt-get here: install gcc, clang, LLVM, CMake, Ninja, SIMDe, qemu-user and an AArch64 gcc yourself" >&2
  exit 0
fi
packages() {
  echo build-essential cmake ninja-build git python3-venv qemu-user libsimde-dev musl-tools espeak-ng
  echo "clang-$1 llvm-$1 lld-$1 libclang-rt-$1-dev libomp-$1-dev"
  [ "$(uname -m)" = aarch64 ] || echo gcc-aarch64-linux-gnu g++-aarch64-linux-gnu libc6-dev-arm64-cross
}
finish() {
  # Ubuntu 24.04 has SIMDe 0.7.2. Only some tests need a later one, so the setup goes on.
  echo '#include <simde/x86/f16c.h>' | cc -E - >/dev/null 2>&1 ||
    echo "warning: this system's SIMDe lacks x86/f16c.h, so the tests that emulate x86 targets will be skipped.
Put the simde folder of release 0.7.4 or later in /usr/local/include." >&2
  exit 0
}
versions=(22 21 20 19) # the recorded cycle counts come from the first
for version in "${versions[@]}"; do
  # shellcheck disable=SC2046
  dpkg -s $(packages "$version") >/dev/null 2>&1 && finish
done

as_root=(env DEBIAN_FRONTEND=noninteractive)
[ "$(id -u)" = 0 ] || as_root=(sudo "${as_root[@]}")
"${as_root[@]}" apt-get update -qq
for version in "${versions[@]}"; do
  # A dry run of them all: apt may know a clang's name and yet not offer it, or not its runtimes.
  # shellcheck disable=SC2046
  if refusal=$(apt-get install --simulate -qq --no-install-recommends $(packages "$version") 2>&1); then
    # shellcheck disable=SC2046
    "${as_root[@]}" apt-get install -y -qq --no-install-recommends $(packages "$version")
    finish
  fi
done
echo "$refusal
apt cannot install the tests' packages, among them clang ${versions[-1]} or later.
Ubuntu has them from 24.04 on, with 'universe' and the updates enabled. scripts/test.sh --quick needs none." >&2
exit 1
