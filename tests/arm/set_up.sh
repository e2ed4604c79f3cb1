#!/usr/bin/env bash
# Fills a folder with QEMU, an arm64 Python and its packages. It needs Debian or Ubuntu, but not root.
# Usage: set_up.sh FOLDER PYTHON. Then FOLDER/usr/bin/python runs on the CPU that QEMU_CPU names.
set -euo pipefail
mkdir -p "$1"
root=$(realpath "$1") host_python=$2

# unpack ARCHITECTURE PACKAGE...: with their dependencies, apart from the system's own packages.
unpack() {
  local state=$root/apt/$1
  local options=(-qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o Debug::NoLocking=1
    -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state")
  shift
  mkdir -p "$state"/{lists,archives}/partial
  touch "$state/status"
  apt-get "${options[@]}" update
  apt-get "${options[@]}" install --download-only --no-install-recommends "$@"
  find "$state/archives" -name '*.deb' -exec dpkg-deb --extract {} "$root" \;
  rm -r "$state"
}
unpack "$(dpkg --print-architecture)" qemu-user-static
unpack arm64 python3 libstdc++6

install=("$host_python" -m pip install --quiet --upgrade --only-binary :all:
  --target "$root/usr/lib/python3/dist-packages" --python-version "$(readlink "$root/usr/bin/python3" | cut -c7-)"
  --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64)
# pip would take the dependencies that torch has on this machine, which are CUDA's.
"${install[@]}" --no-deps torch==2.10.0
"${install[@]}" filelock fsspec jinja2 networkx sympy typing-extensions \
  llvmlite numpy platformdirs psutil rich scipy expecttest hypothesis pytest pytest-xdist

# Its own name is `sys.executable`, so that child processes are emulated too.
cat > "$root/usr/bin/python" <<END
#!/bin/sh
exec "$root/usr/bin/qemu-aarch64-static" -L "$root" -0 "\$0" "$root/usr/bin/python3" "\$@"
END
chmod +x "$root/usr/bin/python"
