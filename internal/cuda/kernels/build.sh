#!/usr/bin/env bash
# Compiles each CUDA source to PTX, once per storage type. The committed PTX
# comes from CUDA 12.0, the oldest toolkit that serves, because a driver refuses
# PTX newer than itself. NVCC names the compiler.
set -euo pipefail
cd "$(dirname "$0")"
mkdir -p ptx
for source in *.cu; do
  for type in float32 float64; do
    echo "$source" -DSTORED="$type" -o "ptx/${source%.cu}_$type.ptx"
  done
done | xargs -L1 -P"$(nproc)" "${NVCC:-nvcc}" -ptx -std=c++17 -arch=compute_70 -Werror all-warnings
# The tests compare this with the sources, to catch stale PTX without a compiler.
sha256sum -- *.cu *.cuh >ptx/sources.sha256
