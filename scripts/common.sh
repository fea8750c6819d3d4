# shellcheck shell=bash
# Set-up shared by the scripts. Sourcing it leaves the working directory as it was.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/halfpipe

# With relative paths in its keys, ccache serves every clone and every build folder.
export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1

say() { printf '==> %s\n' "$*" >&2; }

die() {
  printf '%s: %s\n' "$0" "$*" >&2
  exit 1
}

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \?//p' "$0"; }

# need_packages GROUP...: installs what is missing of those groups of scripts/packages.txt.
need_packages() {
  local group package missing=() as_root=()
  if ! command -v apt-get >/dev/null; then
    say "This is not Debian: assuming that the packages in scripts/packages.txt are installed"
    return
  fi
  while read -r group package; do
    [[ " $* " == *" $group "* ]] || continue
    [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$package" 2>/dev/null) =~ (^|$'\n')installed ]] ||
      missing+=("$package")
  done <"$root/scripts/packages.txt"
  ((${#missing[@]})) || return 0
  say "Installing ${missing[*]}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  "${as_root[@]}" apt-get update -qq >&2
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >&2
}

# use_venv NAME PIP_ARGUMENT...: puts a cached Python environment first on PATH. pip runs only when
# the arguments, or the files that they name, have changed.
use_venv() {
  local name=$1 venv=$cache/venv-$1 argument wanted
  shift
  wanted=$(for argument; do
    if [[ -f $argument ]]; then cat "$argument"; else echo "$argument"; fi
  done)
  mkdir -p "$cache"
  (
    flock 9
    if [[ ! -x $venv/bin/python || $(cat "$venv/installed" 2>/dev/null) != "$wanted" ]]; then
      say "Installing Python packages for $name"
      python3 -m venv "$venv"
      "$venv/bin/python" -m pip install --quiet --no-compile "$@" >&2
      echo "$wanted" >"$venv/installed"
    fi
  ) 9>"$venv.lock"
  export PATH=$venv/bin:$PATH
}

# Lets Python import this checkout's `halfpipe`. A copy in a cached environment would go stale.
use_python_client() { export PYTHONPATH=$root/client/python${PYTHONPATH:+:$PYTHONPATH}; }

# use_conda_program PROGRAM PACKAGE...: puts a program that Debian lacks on PATH, if it can be had.
use_conda_program() {
  local program=$1 prefix=$cache/$1
  command -v "$program" >/dev/null && return
  if [[ ! -x $prefix/bin/$program ]] && command -v micromamba >/dev/null; then
    say "Installing $program"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
      "${@:2}" >&2 || true
  fi
  if [[ -x $prefix/bin/$program ]]; then
    export PATH=$PATH:$prefix/bin
  else
    say "$program is not installed, and micromamba could not provide it: its tests will be skipped"
  fi
}

use_grpcurl() { use_conda_program grpcurl grpcurl; }

# Makes `go` build the Go example from Debian's packages, with no module proxy, and generates its stubs.
use_go() {
  need_packages build go
  export GO111MODULE=off GOPATH=$root/build/go:/usr/share/gocode
  local module=$root/build/go/src/recommender
  mkdir -p "$module"
  protoc -I "$root/proto" --go_out="$module" --go-grpc_out="$module" halfpipe/v1/compute.proto
}

# Without a CUDA toolkit on this machine, installs the parts of one that the build and the tests use.
use_cuda_toolkit() {
  if [[ -n ${CUDAToolkit_ROOT:-} || -d /usr/local/cuda ]] || command -v nvcc >/dev/null; then return; fi
  local platform=linux-64
  [[ $(uname -m) == x86_64 ]] || platform=linux-$(uname -m)
  CUDAToolkit_ROOT=$(conda_prefix cuda cuda-version=13.0 cuda-{cudart,driver,nvrtc}-dev \
    cuda-nvcc-tools "cuda-crt-dev_$platform" libcublas-dev)
  export CUDAToolkit_ROOT
}

# configure PRESET [CMAKE_OPTION...]: prepares build/PRESET, and shows CMake's output only if it fails.
configure() {
  local output
  output=$(cmake -S "$root" --preset "$@" 2>&1) || die "$output"
}

# build PRESET [TARGET...]
build() {
  local preset=$1
  shift
  say "Building ${*:-everything} ($preset)"
  configure "$preset"
  cmake --build "$root/build/$preset" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" \
    --target "${@:-all}" >&2
}

# conda_prefix NAME PACKAGE...: installs packages from conda-forge, once, and prints their prefix.
conda_prefix() {
  local prefix=$cache/conda-$1
  shift
  if [[ $(cat "$prefix/installed" 2>/dev/null) != "$*" ]]; then
    command -v micromamba >/dev/null || die "this needs micromamba, to install $*"
    say "Installing $*"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
      "$@" >&2 || die "could not install $*"
    echo "$*" >"$prefix/installed"
  fi
  echo "$prefix"
}

# start_server LOG COMMAND...: runs a server on a free loopback port, and sets $server to its process
# and $address to where it listens. It may still be loading.
start_server() {
  local log=$1
  shift
  : >"$log"
  "$@" --listen=127.0.0.1:0 >"$log" 2>&1 &
  server=$!
  # shellcheck disable=SC2034  # The caller reads it.
  until address=$(grep -ioP -m1 'listening on \K127\.0\.0\.1:\d+' "$log"); do
    kill -0 "$server" 2>/dev/null || die "the server did not start:"$'\n'"$(<"$log")"
    sleep 0.05
  done
}

# Ends that server, if it runs, and waits for it.
stop_server() {
  if [[ -n ${server:-} ]] && kill "$server" 2>/dev/null; then wait "$server"; fi
}
