// Attention in float32 on compute capability 9.0, of copies of its operands in the parts of split.cuh.
// targets: float32:90a
// variants: 64 128
#include "flash.cuh"

#if VARIANT == 64
FLASH_TOO(forward, outputs, 2, 3)
FLASH_TOO(queryGrad, queryGrads, 2, 2)
FLASH_TOO(keyValueGrad, keyGrads | valueGrads, 2, 2)
#else
FLASH_TOO(forward, outputs, 2, 1)
FLASH_TOO(queryGrad, queryGrads, 1, 1)
FLASH_TOO(keyValueGrad, keyGrads | valueGrads, 1, 1)
#endif

MIRRORED struct SplitArgs {
  HeadTensor from;
  bfloat16 *to;
  i64 batch, heads, length;
  i64 finite; // these are keys for the backward pass, in which a hidden one must count for nothing
};

// split packs the parts of a tensor's rows, and pads them with zeros. A thread takes eight elements.
extern "C" __global__ void split(const __grid_constant__ SplitArgs a) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x, row = i / (width / 8);
  if (row >= a.batch * a.heads * a.length) return;
  i64 batch = row;
  const int column = i % (width / 8) * 8, position = takeRemainder(batch, a.length), head = takeRemainder(batch, a.heads);
  Pack<float, 4> vectors[2] = {};
#pragma unroll
  for (int j = 0; j < 2; j++)
    if (column < a.from.dim) vectors[j] = ((const Pack<float, 4> *)(a.from.at(batch, head, position) + column))[j];
  unsigned pairs[4][splitParts];
#pragma unroll
  for (int e = 0; e < 4; e++) {
    const Pack<float, 4> &v = vectors[e / 2];
    const float first = v.at[e % 2 * 2], second = v.at[e % 2 * 2 + 1];
    // Above 3e38, the first part might round to Inf.
    auto finite = [&](float x) { return a.finite ? fminf(fmaxf(madeFinite(x), -3e38f), 3e38f) : x; };
    splitPair(pairs[e], finite(first), finite(second));
  }
#pragma unroll
  for (int j = 0; j < splitParts; j++) storeVector(a.to + (row * splitParts + j) * width + column, {pairs[0][j], pairs[1][j], pairs[2][j], pairs[3][j]});
}
