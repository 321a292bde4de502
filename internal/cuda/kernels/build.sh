#!/usr/bin/env bash
# Compiles each CUDA source to PTX, once per storage type. The committed PTX
# comes from CUDA 12.0, the oldest toolkit that serves, because a driver refuses
# PTX newer than itself. NVCC names the compiler; arguments name the sources.
set -euo pipefail
cd "$(dirname "$0")"
mkdir -p ptx
# Only from compute capability 8.0 does the hardware round to bfloat16.
readonly usual="float32:70 float64:70 float16:70 bfloat16:80"
(($#)) || set -- *.cu
for source; do
  targets=$(sed -n 's|^// targets: ||p' "$source")
  variants=$(sed -n 's|^// variants: ||p' "$source")
  for target in ${targets:-$usual}; do
    for variant in ${variants:-""}; do
      echo "$source" -DSTORED="${target%:*}" -DVARIANT="$variant" -arch="compute_${target#*:}" -o "ptx/${source%.cu}${variant:+-$variant}_${target%:*}.ptx"
    done
  done
done | xargs -L1 -P"$(nproc)" "${NVCC:-nvcc}" -ptx -std=c++17 -Werror all-warnings
# The tests compare this with the sources, to catch stale PTX without a compiler.
sha256sum -- *.cu *.cuh >ptx/sources.sha256
