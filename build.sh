#!/usr/bin/env bash
# Installs what is missing, and builds into build/.
#
#   ./build.sh        build
#   ./build.sh demo   build, then generate, compile and run a kernel
#   ./build.sh report check and time the attached GPU, and print a report
#   ./build.sh test   build, then run the tests; further arguments go to pytest
set -euo pipefail
cd "$(dirname "$0")"
# shellcheck source=cmake/install.sh
source cmake/install.sh

build() {
  install_build_tools
  cmake -S . -B build ${CI:+-DFLASHKILN_WERROR=ON} --log-level=WARNING >/dev/null
  cmake --build build --parallel "$(nproc)" >build/build.log || { grep -v '^\[' build/build.log; fail "the build failed"; }
  say "built build/bin/flashkiln, build/lib and build/python"
}

demo() {
  local flashkiln=build/bin/flashkiln spec=specs/demo.lua folder=build/demo target=native emulate=${FLASHKILN_EMULATE:-}
  local problem=(--dtype bf16 --head-dim 128 --mask causal)
  if ! $flashkiln explain --target native "${problem[@]}" >/dev/null 2>build/demo.log; then
    say "no GPU will be used: $(sed 's/^flashkiln: //' build/demo.log)"
    emulate=sm_90a target=sm_90a
  fi
  say "the spec is $spec; its kernels are generated as:"
  $flashkiln generate $spec -o $folder --target $target --force
  say "compiling them"
  FLASHKILN_EMULATE='' $flashkiln build $folder -o $folder/demo.fkb
  if [[ -n $emulate ]]; then
    say "running the same source in the CPU emulator"
    FLASHKILN_EMULATE=$emulate $flashkiln bench $folder "${problem[@]}" --batch 1 --heads 2 --q-len 512
  else
    say "running on the GPU"
    $flashkiln bench $folder/demo.fkb "${problem[@]}"
  fi
}

# Runs a command that launches kernels, and ends it if they hang.
limited() {
  local seconds=300 status=0
  timeout --foreground --signal=KILL $seconds "$@" || status=$?
  [[ $status != 137 ]] || say "FAILED: this was ended after $seconds s: $*"
  return $status
}

# Checks each of a bundle's variants whose name matches a pattern, in a process of its own.
check_each() {
  local variant status=0
  for variant in $(build/bin/flashkiln inspect "$1" | grep -oE "^fwd-\S*$2\S*"); do
    limited build/bin/flashkiln check "$1" --variant "$variant" | grep -vE '^(Checking|variants:)' || status=1
  done
  return $status
}

# Times a bundle on some problems of one dtype. Further arguments go to `bench`.
time_each() {
  local bundle=$1 dtype=$2 head_dims=$3 status=0 size=() head_dim mask
  [[ -z ${FLASHKILN_EMULATE:-} ]] || size=(--batch 1 --heads 1 --q-len 256)
  for head_dim in $head_dims; do
    for mask in none causal; do
      limited build/bin/flashkiln bench "$bundle" --dtype "$dtype" --head-dim "$head_dim" --mask $mask "${size[@]}" \
        "${@:4}" || status=1
    done
  done
  return $status
}

report() {
  local flashkiln=build/bin/flashkiln status=0 dtype
  say "$($flashkiln --version) on $(uname -srm)"
  nvidia-smi --query-gpu=name,driver_version,power.limit --format=csv,noheader 2>/dev/null || true
  $flashkiln build specs/hopper.lua --target native -o build/report.fkb
  check_each build/report.fkb . || status=1
  time_each build/report.fkb fp16 "64 128 256" || status=1
  if [[ $($flashkiln inspect build/report.fkb) == *.tcgen05-* ]]; then
    say "the tcgen05 kernels have never run on a GPU before; please send us this report"
    time_each build/report.fkb fp16 "64 128" --variant tcgen05 || status=1
    $flashkiln build specs/blackwell.lua --target native -o build/report-tcgen05.fkb
    check_each build/report-tcgen05.fkb tcgen05 || status=1
    for dtype in bf16 e4m3 mxfp8 nvfp4; do
      time_each build/report-tcgen05.fkb $dtype 128 --variant tcgen05 || status=1
    done
  fi
  say "this report is also in build/report.txt"
  return $status
}

run_tests() {
  (cd build && ctest --output-on-failure --no-tests=error --parallel "$(nproc)")
  install_test_packages
  "$VENV/bin/python" -m pytest -q --dist worksteal --numprocesses "$(($(nproc) < 8 ? $(nproc) : 8))" "$@"
}

case "${1:-build}" in
  build) build ;;
  demo)
    build
    demo
    ;;
  report)
    build
    report 2>&1 | tee build/report.txt
    ;;
  test)
    install_test_tools
    build
    run_tests "${@:2}"
    ;;
  *) echo "usage: ./build.sh [demo | test | report]" >&2 && exit 2 ;;
esac
