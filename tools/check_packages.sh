#!/usr/bin/env bash
# Installs Plait outside the checkout in the ways that users do, and runs something with each.
#
#   tools/check_packages.sh [cmake] [core] [wheel] [git]
#
# `./dev setup` must have run. `core` and `git` compile everything again, and `git` takes the last
# commit. `wheel` leaves a self-contained wheel in $DIST, by default dist/.
set -euo pipefail
ROOT=$(dirname "$(dirname "$(readlink -f "$0")")")
WORK=$(mktemp -d)
readonly ROOT WORK PYTHON=$ROOT/.venv/bin/python
trap 'rm -rf "$WORK"' EXIT
cd "$WORK"
CMAKE_BUILD_PARALLEL_LEVEL=$(nproc)
export CMAKE_BUILD_PARALLEL_LEVEL PIP_DISABLE_PIP_VERSION_CHECK=1
VERSION=$(sed -n 's/^version = "\(.*\)"/\1/p' "$ROOT/pyproject.toml")

expect() {
  local output
  output=$("${@:2}")
  grep -q -- "$1" <<<"$output" || { echo "expected \"$1\" from ${*:2}, but got: $output" >&2 && exit 1; }
}

# build_project PREFIX EXAMPLE COMPONENT
build_project() {
  mkdir -p "$2"
  cat >"$2/CMakeLists.txt" <<END
cmake_minimum_required(VERSION 3.22)
project(user CXX)
find_package(plait $VERSION EXACT REQUIRED COMPONENTS $3)
add_executable(user "$ROOT/examples/$2.cc")
target_link_libraries(user PRIVATE plait::$3)
END
  rm -rf "$2/build"
  cmake -S "$2" -B "$2/build" -G Ninja -DCMAKE_PREFIX_PATH="$WORK/$1" >/dev/null && cmake --build "$2/build" >/dev/null
}

check_cmake() {
  cmake --install "$ROOT/build/release" --prefix whole >/dev/null
  build_project whole all_reduce core
  expect "mean 1, highest rank 2" whole/bin/plait run -n 3 -- all_reduce/build/user
  build_project whole remote rpc
  expect "CPU:0: 2047" remote/build/user
}

check_core() {
  cmake -S "$ROOT" -B build -G Ninja -DPLAIT_RPC=OFF -DPLAIT_CUDA=OFF >/dev/null
  cmake --build build >/dev/null
  cmake --install build --prefix core >/dev/null
  rm -r build
  build_project core all_reduce core
  expect "mean 1, highest rank 2" "$ROOT/.venv/bin/plait" run -n 3 -- all_reduce/build/user
  ! build_project core remote rpc 2>refusal || exit 1
  expect "has no plait::rpc" cat refusal
}

# use_package ENVIRONMENT REQUIREMENT
use_package() {
  "$PYTHON" -m venv "$1"
  "$1/bin/pip" install -q "$2"
  expect "^plait $VERSION$" "$1/bin/plait" --version
  expect "rank 1. 2.0 $VERSION$" "$1/bin/plait" run -n 2 -- python -c 'import numpy, plait
with plait.init() as world:
    world.all_reduce(x := numpy.ones(1))
    print(x[0], plait.__version__)'
  expect "^6$" "$1/bin/python" -c 'import plait
with plait.local_cluster(worker=2):
    print((plait.tensor(3).to("/task:1") * 2).numpy())'
  expect "tcp link *ok" "$1/bin/plait" doctor
}

check_wheel() {
  "$PYTHON" -m venv tools
  tools/bin/pip install -q auditwheel patchelf
  PATH=$WORK/tools/bin:$PATH auditwheel repair -w repaired "$ROOT"/build/wheel/*.whl 2>repair.log ||
    { cat repair.log >&2 && exit 1; }
  use_package from-wheel repaired/*.whl
  # Of the system's libraries it may use only the C and C++ runtimes, and zlib.
  ldd from-wheel/lib/*/site-packages/plait/{bin/plait,lib/*.so.*,*.so} | grep '=>' | grep -v "=> $WORK\|=> from-wheel" |
    grep -Ev '^\s*lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|atomic|z)\.so' >outside || true
  [[ ! -s outside ]] || { echo "the wheel needs:" >&2 && cat outside >&2 && exit 1; }
  install -D -t "${DIST:-$ROOT/dist}" repaired/*.whl
}

check_git() { use_package from-git "git+file://$ROOT"; }

(($#)) || set -- cmake core wheel git
for way in "$@"; do
  [[ $way =~ ^(cmake|core|wheel|git)$ ]] || { echo "\"$way\" is not one of: cmake core wheel git" >&2 && exit 2; }
done
for way in "$@"; do
  "check_$way"
  echo "$way: ok"
done
