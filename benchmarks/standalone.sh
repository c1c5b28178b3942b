#!/usr/bin/env bash
# Builds the kernels of standalone.lua for the attached GPU twice, as a bundle and as a standalone folder, and compares
# their bits and times on the problems of standalone.tsv. It needs a build and nvcc.
#
#   benchmarks/standalone.sh                          the runtime's kernels are compiled by NVRTC, as usual
#   benchmarks/standalone.sh --nvcc                   by nvcc, so that both have the same machine code
#   FLASHKILN_TARGET=sm_80 benchmarks/standalone.sh   both compile another target's source for this GPU
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -r "$work"' EXIT

build/bin/flashkiln generate benchmarks/standalone.lua -o "$work/generated" >/dev/null
build/bin/flashkiln generate "$work/generated" -o "$work/standalone" --standalone >/dev/null
build/bin/flashkiln build "$work/generated" -o "$work/bundle.fkb" "$@" >/dev/null &
flag=$(grep -o -- '-gencode=.*' "$work/standalone/attention.h")
printf '%s\0' "$work"/standalone/*.cu | xargs -0 -P "$(nproc)" -I{} nvcc -O2 "$flag" -Xcompiler=-fPIC -c {} -o {}.o
nvcc -shared "$flag" "$work"/standalone/*.o -o "$work/standalone.so"
wait $!
build/bin/benchmark_standalone "$work/bundle.fkb" "$work/standalone.so" benchmarks/standalone.tsv
