# shellcheck shell=bash
# Installs dependencies, for build.sh and .ci/run. Root installs them with apt. Anyone else gets them under
# build/deps: unpacked from apt's packages where there is apt, and else built from their makers' sources.

DEPS=$PWD/build/deps
VENV=$DEPS/venv
export TORCH=torch==2.11.0 # what the tests get if no PyTorch is installed
export PATH=$PATH:$DEPS/usr/bin:$DEPS/wheels/cmake/cmake/data/bin

say() { echo "==> $*"; }
fail() { echo "build.sh: $*" >&2 && exit 1; }
has() { command -v "$1" >/dev/null; }
may_use_apt() { has apt-get && [[ $(id -u) == 0 ]]; }

apt_install() {
  may_use_apt || fail "please install: $*"
  say "installing with apt: $*"
  [[ -n ${apt_is_updated:-} ]] || apt-get update -qq
  apt_is_updated=1
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

apt_unpack() {
  say "unpacking into build/deps: $*"
  local options=(-qq -o "Dir::State::Lists=$DEPS/apt/lists" -o "Dir::Cache=$DEPS/apt") package
  if [[ -n ${ARCHITECTURE:-} ]]; then
    options+=(-o "APT::Architecture=$ARCHITECTURE" -o "APT::Architectures=$ARCHITECTURE" -o Dir::State::Status=/dev/null)
  fi
  if may_use_apt; then options+=(-o APT::Sandbox::User=root); fi
  [[ -d $DEPS/apt/lists ]] || { mkdir -p "$DEPS/apt/lists/partial" && apt-get "${options[@]}" update; }
  (cd "$DEPS/apt" && apt-get "${options[@]}" download "$@")
  for package in "$DEPS"/apt/*.deb; do dpkg -x "$package" "$DEPS" && rm "$package"; done
}

# fetch_source URL SHA256: unpacks an archive into build/deps/source.
fetch_source() {
  say "building into build/deps: $1"
  has curl || fail "curl is needed to fetch $1"
  mkdir -p "$DEPS/source" "$DEPS/usr/include" "$DEPS/usr/lib"
  curl -fsSL "$1" -o "$DEPS/source/archive"
  echo "$2  $DEPS/source/archive" | sha256sum --check --quiet || fail "$1 is not the expected file"
  tar -xf "$DEPS/source/archive" -C "$DEPS/source"
}

build_lua() {
  fetch_source https://www.lua.org/ftp/lua-5.4.4.tar.gz 164c7849653b80ae67bec4b7473b884bf5cc8d2dca05653475ec2ed27b9ebf61
  local source=$DEPS/source/lua-5.4.4/src
  make -s -C "$source" -j "$(nproc)" liblua.a CC=cc MYCFLAGS="-fPIC -DLUA_USE_POSIX"
  cp "$source"/{lua,luaconf,lualib,lauxlib}.h "$DEPS/usr/include"
  cp "$source/liblua.a" "$DEPS/usr/lib/liblua5.4.a"
}

build_xxhash() {
  fetch_source https://github.com/Cyan4973/xxHash/archive/v0.8.1.tar.gz \
    3bb6b7d6f30c591dd65aaaff1c8b7a5b94d81687998ca9400082c739a690436c
  cp "$DEPS/source/xxHash-0.8.1/xxhash.h" "$DEPS/usr/include"
}

build_cmocka() {
  fetch_source https://cmocka.org/files/1.1/cmocka-1.1.5.tar.xz \
    f0ccd8242d55e2fd74b16ba518359151f6f8383ff8aef4976e48393f77bba8b6
  cmake -S "$DEPS/source/cmocka-1.1.5" -B "$DEPS/source/cmocka-build" -DCMAKE_INSTALL_PREFIX="$DEPS/usr" \
    -DCMAKE_INSTALL_LIBDIR=lib -DWITH_EXAMPLES=OFF -DCMAKE_POLICY_VERSION_MINIMUM=3.5 -Wno-dev --no-warn-unused-cli >/dev/null
  cmake --build "$DEPS/source/cmocka-build" --target install >/dev/null
}

# need_library FILE-PATTERN BUILDER PACKAGE...
need_library() {
  local found
  found=$(find /usr/{,local/}{include,lib,lib64} "$DEPS/usr" -maxdepth 3 -name "$1" -print -quit 2>/dev/null || true)
  if [[ -n $found ]]; then
    return
  elif may_use_apt; then
    apt_install "${@:3}"
  elif has apt-get; then
    apt_unpack "${@:3}"
  else
    "$2"
  fi
}

# install_wheel WHEEL FOLDER
install_wheel() {
  python3 -m pip --version >/dev/null 2>&1 || apt_install python3-pip
  say "installing into build/deps: $1"
  python3 -m pip install -q --no-deps --upgrade --target "$DEPS/wheels/$2" "$1" 2>"$DEPS/pip.log" ||
    fail "$(cat "$DEPS/pip.log")"
}

has_nvrtc() {
  local folder folders
  IFS=: read -ra folders <<<"${LD_LIBRARY_PATH:-}:${CUDA_HOME:-}/lib64:/usr/local/cuda/lib64:$DEPS/nvrtc"
  for folder in "${folders[@]}"; do
    if compgen -G "$folder/libnvrtc.so.$1" >/dev/null; then return; fi
  done
  [[ $(PATH=$PATH:/sbin ldconfig -p) == *libnvrtc.so.$1* ]]
}

# install_nvrtc WHEEL ITS-FOLDER
install_nvrtc() {
  install_wheel "$1" "$2"
  mkdir -p "$DEPS/nvrtc"
  (cd "$DEPS/nvrtc" && ln -sf "../wheels/$2/nvidia/$2"/lib/libnvrtc* .)
}

install_build_tools() {
  mkdir -p "$DEPS"
  { has cc && has c++ && has make; } || apt_install build-essential
  if ! has cmake; then
    if may_use_apt; then apt_install cmake; else install_wheel cmake cmake; fi
  fi
  need_library 'liblua5.4.a' build_lua liblua5.4-dev
  need_library xxhash.h build_xxhash libxxhash-dev
  # Only 12 compiles for Volta and Pascal, or for a driver before 580. Only 13 knows the latest GPUs.
  has_nvrtc 12 || install_nvrtc nvidia-cuda-nvrtc-cu12==12.9.86 cuda_nvrtc
  has_nvrtc 13 || install_nvrtc nvidia-cuda-nvrtc==13.0.88 cu13
}

install_test_tools() {
  install_build_tools
  need_library cmocka.h build_cmocka libcmocka-dev libcmocka0
}

# It also sees the system's packages, so that a PyTorch that is there already serves.
create_venv() {
  if [[ ! -x $VENV/bin/pip ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    python3 -m venv --system-site-packages "$VENV"
  fi
}

install_python_packages() {
  create_venv
  local package missing=() find='import importlib.metadata as m, sys; m.version(sys.argv[1])'
  for package in "$@"; do "$VENV/bin/python" -c "$find" "${package%%[=<>]*}" 2>/dev/null || missing+=("$package"); done
  if ((${#missing[@]})); then
    say "installing into build/deps/venv: ${missing[*]}"
    "$VENV/bin/pip" install -q --no-compile "${missing[@]}"
  fi
}

install_test_packages() {
  install_python_packages "$TORCH" numpy pytest pytest-xdist nvidia-cuda-nvdisasm transformers==5.27.1 einops kernels==0.19.3 \
    diffusers==0.44.0
  # Tests start many interpreters, so what they import gets its bytecode, also where Python is told to write none.
  [[ -e $VENV/has_bytecode ]] ||
    PYTHONDONTWRITEBYTECODE='' "$VENV/bin/python" -c 'import pytest, torch._inductor.compile_fx, transformers.modeling_utils, diffusers.models.modeling_utils'
  touch "$VENV/has_bytecode"
  [[ ${FLASHKILN_TEST_LONG:-} != 1 ]] || install_vllm
}

# The long run drives vLLM on the CPU. It gets an environment of its own that also sees the tests' packages, and so
# takes their PyTorch in place of the one that it pins. Its libraries for GPUs are left out.
install_vllm() {
  local folder=$DEPS/vllm version=0.36.0 site
  [[ ! -e $folder/has_$version ]] || return 0
  say "installing into build/deps/vllm: vllm==$version"
  "$VENV/bin/python" -m venv --clear --system-site-packages "$folder"
  site=$(echo "$folder"/lib/python*/site-packages)
  echo "$VENV"/lib/python*/site-packages >"$site/tests.pth"
  "$folder/bin/pip" install -q --no-deps "vllm==$version"
  sed -n 's/^Requires-Dist: //p' "$site/vllm-$version.dist-info/METADATA" |
    grep -viE 'extra ==|^(torch|nv|pynv|flashinfer|apache-tvm|tilelang|quack|tokenspeed|humming|numba|fastsafe|instant)' \
      >"$folder/requirements.txt"
  "$folder/bin/pip" install -q --no-warn-conflicts -r "$folder/requirements.txt"
  touch "$folder/has_$version"
}
