#!/usr/bin/env bash
# Compiles CUDA sources to PTX, once per storage type: those that the arguments name, or else
# all, and of those only what is stale. The committed PTX comes from CUDA 12.0, the oldest
# toolkit that serves, because a driver refuses PTX newer than itself. NVCC names the compiler.
#
# The first line of each PTX file is a hash of the files that it was made from, so the tests
# can tell stale PTX without a compiler.
set -euo pipefail
cd "$(dirname "$0")"
mkdir -p ptx
# Only from compute capability 8.0 does the hardware round to bfloat16.
readonly usual="float32:70 float64:70 float16:70 bfloat16:80"

# with_includes lists a file, and every file of ours that it includes.
with_includes() {
  echo "$1"
  for header in $(sed -n 's|^#include "\(.*\)"|\1|p' "$1"); do with_includes "$header"; done
}

compile() {
  local -r output=$1 hash=$2
  shift 2
  local -r text=$(mktemp)
  trap "rm -f '$text'" EXIT
  "${NVCC:-nvcc}" -ptx -std=c++17 -Werror all-warnings -o "$text" "$@"
  { echo "// sources $hash" && cat "$text"; } | gzip -9n >"$output"
}
export -f compile

(($#)) || set -- *.cu
for source; do
  hash=$(with_includes "$source" | LC_ALL=C sort -u | xargs cat | sha256sum | cut -d' ' -f1)
  targets=$(sed -n 's|^// targets: ||p' "$source")
  variants=$(sed -n 's|^// variants: ||p' "$source")
  for target in ${targets:-$usual}; do
    for variant in ${variants:-""}; do
      output="ptx/${source%.cu}${variant:+-$variant}_${target%:*}.ptx.gz"
      [[ -e $output && $(zcat "$output" | sed -n 1p) == "// sources $hash" ]] ||
        echo "$output" "$hash" "$source" -DSTORED="${target%:*}" -DVARIANT="$variant" -arch="compute_${target#*:}"
    done
  done
done | xargs -r -L1 -P"$(nproc)" bash -euo pipefail -c 'compile "$@"' compile
