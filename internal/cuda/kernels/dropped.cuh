// Dropout of the scores that tensor cores hold. One number of the generator serves two adjacent
// keys, so each thread draws for runs of keys, and the warp then deals the bits out.
#pragma once

#include "tiles.cuh"

// Dropped has a bit for each element of an Accumulator, whose rows are queries or keys. draw takes the warp's first row and column.
template <bool OfKeys, int Columns> struct Dropped;

// Each of a row's four threads draws for a quarter of it.
template <int Columns> struct alignas(8) Dropped<false, Columns> {
  static constexpr int run = Columns / 4;
  unsigned upper, lower;

  INLINE void draw(const AttentionArgs &a, size_t origin, int head, int query, int key) {
    const int lane = threadIdx.x % 4;
    size_t element = a.scoreAt(head, query + threadIdx.x % 32 / 4, key + run * lane);
    lower = 0;
#pragma unroll 1
    for (int i = 0; i < 2; i++, element += 8 * a.keys) {
      const unsigned own = a.dropout.dropped(origin, element, run);
      upper = lower, lower = 0;
#pragma unroll
      for (int j = 0; j < 4; j++) lower += (__shfl_sync(~0u, own, j, 4) >> 2 * lane & 0x03030303) << 2 * j;
    }
  }
  INLINE unsigned wordOf(int e) const { return e / 2 % 2 ? lower : upper; }
  static INLINE int bitOf(int e) { return e / 4 * 8 % run + e / 4 * 8 / run * 2 + e % 2; }
};

// Each thread draws for two queries, and the warp's 16 keys.
template <> struct Dropped<true, 64> {
  unsigned bits;

  INLINE void draw(const AttentionArgs &a, size_t origin, int head, int key, int query) {
    const int lane = threadIdx.x % 32;
    size_t element = a.scoreAt(head, query + 2 * lane, key);
    unsigned own = bits = 0;
#pragma unroll 1
    for (int i = 0; i < 2; i++, element += a.keys) own = __funnelshift_r(own, a.dropout.dropped(origin, element, 16), 16);
#pragma unroll
    for (int j = 0; j < 8; j++) bits += (__shfl_sync(~0u, own, 4 * j + lane % 4) >> lane / 4 & 0x01010101) << j;
  }
  INLINE unsigned wordOf(int) const { return bits; }
  static INLINE int bitOf(int e) { return e / 4 + e / 2 % 2 * 8 + e % 2 * 16; }

  // forget keeps the compiler from holding what isDropped gave for each element, in a register of its own, until it is asked again.
  INLINE void forget() { asm volatile("" : "+r"(bits)); }
};

template <class Bits> INLINE bool isDropped(Bits bits, int e) { return bits.wordOf(e) & 1u << bits.bitOf(e); }

// drop clears two elements at a time. It moves the bit of each to the top of its byte, which prmt spreads over the element.
template <class Bits, int Columns> INLINE void drop(LeftFragment<Columns> &left, Bits bits) {
#pragma unroll
  for (int e = 0; e < Columns / 2; e += 2) {
    const int first = bits.bitOf(e), second = bits.bitOf(e + 1), selectors = (8 + first / 8) * 0x11 + (12 + second / 8) * 0x1100;
    unsigned mask;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(mask) : "r"(bits.wordOf(e) << (7 - first % 8)), "r"(bits.wordOf(e) << (7 - second % 8)), "r"(selectors));
    left.pairs[e / 8][e / 2 % 4] &= ~mask;
  }
}
