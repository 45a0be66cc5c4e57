#!/usr/bin/env bash
# Unpacks Debian's or Ubuntu's arm64 Python, with the wheels that layoutc.runtime needs, to run cffi under qemu.
# Nothing is installed: apt keeps its lists in a scratch folder, and dpkg never learns of the architecture.
# On Ubuntu, UBUNTU_PORTS may name a mirror of the ports archive.
#   -> $cache/arm64-python/{usr/bin/python3,site}
set -euo pipefail
cache=${LAYOUTC_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/layoutc-dev}
root=$cache/arm64-python
python=${PYTHON:-python3} # only its pip is used

# An AArch64 host's own Python serves.
if [ "$(uname -m)" = aarch64 ] || [ -e "$root/ready" ]; then exit 0; fi

mkdir -p "$cache"
scratch=$(mktemp -d -p "$(realpath "$cache")")
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$scratch"/{lists/partial,archives/partial,root/usr/lib}
touch "$scratch/status"
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
  -o Dir::State::Lists="$scratch/lists" -o Dir::State::status="$scratch/status" -o Dir::Cache="$scratch"
  -o Dir::Cache::archives="$scratch/archives" -o Debug::NoLocking=1)
download() {
  local names
  # Not `install --download-only`, which leaves the packages of a file: mirror where they are.
  # shellcheck disable=SC2086
  "${apt[@]}" "$@" update &&
    names=$("${apt[@]}" "$@" install --simulate --no-install-recommends python3-minimal libpython3-stdlib libstdc++6 |
      awk '$1 == "Inst" { print $2 }') &&
    (cd "$scratch/archives" && "${apt[@]}" "$@" download $names)
}

ubuntu=$(. /etc/os-release && echo "${UBUNTU_CODENAME:-}")
if [ -z "$ubuntu" ]; then
  download
elif ! download 2>/dev/null; then # the mirrors of an x86 Ubuntu seldom hold arm64
  ports=${UBUNTU_PORTS:-http://ports.ubuntu.com/ubuntu-ports}
  for suite in "$ubuntu" "$ubuntu-updates"; do
    echo "deb [signed-by=/usr/share/keyrings/ubuntu-archive-keyring.gpg] $ports $suite main"
  done >"$scratch/ports.list"
  download -o Dir::Etc::SourceList="$scratch/ports.list" -o Dir::Etc::SourceParts=-
fi

ln -s usr/lib "$scratch/root/lib" # packages use either, and the loader must be found under both
for package in "$scratch"/archives/*.deb; do
  dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$scratch/root"
done

version=$(readlink "$scratch/root/usr/bin/python3")
"$python" -m pip install -q --disable-pip-version-check --root-user-action ignore --no-compile \
  --target "$scratch/root/site" --python-version "${version#python}" --only-binary :all: \
  --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 cffi filelock lark numpy platformdirs

rm -rf "$root"
mv "$scratch/root" "$root"
touch "$root/ready"
