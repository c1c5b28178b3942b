#!/usr/bin/env bash
# Installs what is missing, and builds into build/.
#
#   ./build.sh        build
#   ./build.sh demo   build, then generate, compile and run a kernel
#   ./build.sh test   build, then run the tests; further arguments go to pytest
set -euo pipefail
cd "$(dirname "$0")"
# shellcheck source=cmake/install.sh
source cmake/install.sh

build() {
  install_build_tools
  cmake -S . -B build ${CI:+-DFLASHKILN_WERROR=ON} --log-level=WARNING >/dev/null
  cmake --build build --parallel "$(nproc)" >build/build.log || { cat build/build.log && exit 1; }
  say "built build/bin/flashkiln, build/lib and build/python"
}

demo() {
  local flashkiln=build/bin/flashkiln spec=specs/demo.lua folder=build/demo
  local problem=(--dtype bf16 --head-dim 128 --mask causal)
  if ! $flashkiln explain --target native "${problem[@]}" >/dev/null 2>build/demo.log; then
    say "no GPU will be used: $(sed 's/^flashkiln: //' build/demo.log)"
    local emulate=sm_90a
  fi
  say "the spec is $spec; its kernels are generated as:"
  $flashkiln generate $spec -o $folder --force
  say "compiling them"
  FLASHKILN_EMULATE='' $flashkiln build $folder -o $folder/demo.fkb
  if [[ -n ${emulate:=${FLASHKILN_EMULATE:-}} ]]; then
    say "running the same source in the CPU emulator"
    FLASHKILN_EMULATE=$emulate $flashkiln bench $folder "${problem[@]}" --batch 1 --heads 2 --q-len 512
  else
    say "running on the GPU"
    $flashkiln bench $folder/demo.fkb "${problem[@]}"
  fi
}

run_tests() {
  (cd build && ctest --output-on-failure --no-tests=error)
  install_python_packages "$TORCH" numpy pytest pytest-xdist
  "$VENV/bin/python" -m pytest -q --numprocesses "$(($(nproc) < 8 ? $(nproc) : 8))" "$@"
}

case "${1:-build}" in
  build) build ;;
  demo)
    build
    demo
    ;;
  test)
    install_test_tools
    build
    run_tests "${@:2}"
    ;;
  *) echo "usage: ./build.sh [demo | test]" >&2 && exit 2 ;;
esac
