// Products of float32 on tensor cores. A float32 is the sum of three bfloat16 parts, each 2⁸ times smaller than the last. Of the
// nine products of two numbers' parts, six reach its last bit ("Leveraging the bfloat16 Artificial Intelligence Datatype
// For Higher-Precision Computations", Henry and others, 2019). The types and functions here stand in for those of tiles.cuh.
#pragma once

#include "tiles.cuh"

MIRRORED constexpr int splitParts = 3;

constexpr int parts = sizeof(Stored) == 2 ? 1 : splitParts;

// splitPair gives the parts of two numbers, the largest first.
INLINE void splitPair(unsigned (&pairs)[splitParts], float first, float second) {
#pragma unroll
  for (unsigned &pair : pairs) {
    const auto part = Pack<bfloat16, 2>::of({first, second});
    pair = part.pairs[0], first -= part.get(0), second -= part.get(1);
  }
}

// SplitTile has the parts of its rows side by side. OfKeys tells keys and values from queries and their like.
template <int Rows, int Columns, bool OfKeys> struct SplitTile : SharedTile<Rows, splitParts * Columns> {};

// UnsplitWeights is split only when it is multiplied, since its parts take more registers.
template <int Columns> struct UnsplitWeights {
  const Accumulator<Columns> &values;
  INLINE explicit UnsplitWeights(const Accumulator<Columns> &values) : values(values) {}
};

// Factor and Weights are the operands of products of any type.
template <int Rows, int Columns, bool OfKeys> using Factor = std::conditional_t<parts == 1, SharedTile<Rows, Columns>, SplitTile<Rows, Columns, OfKeys>>;
template <int Columns> using Weights = std::conditional_t<parts == 1, LeftFragment<Columns>, UnsplitWeights<Columns>>;

#if __CUDA_ARCH__ >= 900
// Tensor cores round their sums towards 0. So the small products go first, and no sum on them is longer than a tile.
constexpr int splitProducts = 6;
INLINE constexpr int partIn(int product, bool ofKeys) { return (ofKeys ? 0x001102 : 0x010120) >> 4 * product & 0xf; }

template <int LeftRows, int Depth, bool OfKeys>
INLINE void mmaQK(Accumulator<64> &d, SplitTile<LeftRows, Depth, OfKeys> left, int group, SplitTile<64, Depth, !OfKeys> right) {
  constexpr int steps = Depth / 16;
  const Descriptor<true> a(left.address + group * boxBytes), b(right.address);
  fenceProducts();
#pragma unroll
  for (int n = 0; n < splitProducts * steps; n++) {
    const int i = partIn(n / steps, OfKeys) * steps + n % steps, j = partIn(n / steps, !OfKeys) * steps + n % steps;
    const i64 ak = a.at(i / 4 * LeftRows * 128 + i % 4 * 32), bk = b.at(j / 4 * boxBytes + j % 4 * 32);
    if (n == 0) WGMMA_OF("bf16", 64, "{" NAMES_32 "}, %32, %33, 0, 1, 1, 0, 0", FRESH_32(0) : "l"(ak), "l"(bk));
    else WGMMA_OF("bf16", 64, "{" NAMES_32 "}, %32, %33, 1, 1, 1, 0, 0", THIRTY_TWO(0) : "l"(ak), "l"(bk));
  }
  commitProducts();
}

// This mmaPV also waits for the product.
template <int Columns, bool OfKeys> INLINE void mmaPV(Accumulator<Columns> &sums, UnsplitWeights<64> left, SplitTile<64, Columns, OfKeys> right) {
  constexpr int steps = 4;
  unsigned pairs[4 * steps][splitParts];
#pragma unroll
  for (int e = 0; e < 4 * steps; e++) {
    splitPair(pairs[e], left.values[2 * e], left.values[2 * e + 1]);
    asm volatile("" : "+r"(pairs[e][0]), "+r"(pairs[e][1]), "+r"(pairs[e][2])::"memory");
  }
  const Descriptor<false> b(right.address);
#pragma unroll
  for (int strip = 0; strip < Columns / 64; strip++) {
    Accumulator<64> d;
    fenceProducts();
#pragma unroll
    for (int n = 0; n < splitProducts * steps; n++) {
      const int i = partIn(n / steps, false), j = partIn(n / steps, true), k = n % steps;
#define PARTS "r"(pairs[4 * k][i]), "r"(pairs[4 * k + 1][i]), "r"(pairs[4 * k + 2][i]), "r"(pairs[4 * k + 3][i]), "l"(b.at((j * Columns / 64 + strip) * boxBytes + k * 16 * 128))
      if (n == 0) WGMMA_OF("bf16", 64, "{" NAMES_32 "}, {%32,%33,%34,%35}, %36, 0, 1, 1, 1", FRESH_32(0) : PARTS);
      else WGMMA_OF("bf16", 64, "{" NAMES_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1", THIRTY_TWO(0) : PARTS);
    }
    commitProducts();
    await<0>(d);
#pragma unroll
    for (int e = 0; e < 32; e++) sums[32 * strip + e] += d[e];
  }
}
#endif
