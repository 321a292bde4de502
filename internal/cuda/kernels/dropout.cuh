// The draws of kernel.Dropout.
#pragma once

#include "common.cuh"

constexpr size_t splitMixStep = 0x9e3779b97f4a7c15;

// timesConstant is x·c in three instructions, where the compiler would take four.
INLINE size_t timesConstant(size_t x, size_t c) {
  asm("{ .reg .b32 low, high, first, second; .reg .b64 wide;\n"
      "mov.b64 {low, high}, %0;\n"
      "mul.wide.u32 wide, low, %1;\n"
      "mov.b64 {first, second}, wide;\n"
      "mad.lo.u32 second, low, %2, second;\n"
      "mad.lo.u32 second, high, %1, second;\n"
      "mov.b64 %0, {first, second}; }" : "+l"(x) : "r"(unsigned(c)), "r"(unsigned(c >> 32)));
  return x;
}

INLINE size_t mixed(size_t x) {
  x = timesConstant(x ^ x >> 30, 0xbf58476d1ce4e5b9);
  x = timesConstant(x ^ x >> 27, 0x94d049bb133111eb);
  return x ^ x >> 31;
}

// splitMix64 is kernel.SplitMix64.
INLINE size_t splitMix64(size_t x) { return mixed(x * splitMixStep); }

// Without a seed, nothing is dropped and the factor is 1.
MIRRORED struct Draws {
  Indices seed;
  i64 stream, least;
  double factor; // of what is kept

  INLINE size_t origin() const { return splitMix64(splitMix64(seed[0]) + stream); }
  INLINE bool keeps(size_t origin, size_t element) const { return (splitMix64(origin + element / 2) >> element % 2 * 32 & 0xffffff) >= unsigned(least); }

  // appendKept shifts a bit in from below, which is set if the low 24 bits of draw reach least. That must not be 0.
  INLINE unsigned appendKept(unsigned bits, unsigned draw) const {
    asm("{ .reg .b32 sum; shl.b32 sum, %1, 8; add.cc.u32 sum, sum, %2; addc.u32 %0, %0, %0; }" : "+r"(bits) : "r"(draw), "r"(-unsigned(least) << 8));
    return bits;
  }

  // dropped has a bit for each of 16 or 32 elements from first on, which is set unless it is kept. A whole warp must call it.
  INLINE unsigned dropped(size_t origin, size_t first, int count) const {
    constexpr int together = 8;
    if (least == 0) return 0;
    size_t state = (origin + first / 2 + count / 2) * splitMixStep;
    const unsigned last = __any_sync(~0u, first % 2) ? appendKept(0, mixed(state)) : 0;
    unsigned bits = 0;
#pragma unroll 1
    for (int done = 0; done < count / 2; done += together, state -= together * splitMixStep) {
#pragma unroll
      for (int i = 1; i <= together; i++) {
        const size_t draws = mixed(state - i * splitMixStep);
        bits = appendKept(appendKept(bits, draws >> 32), draws);
      }
    }
    return ~(first % 2 ? bits >> 1 | last << (count - 1) : bits);
  }
};
