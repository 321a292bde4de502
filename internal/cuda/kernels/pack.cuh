// Pack is N stored elements in registers, which move to and from memory as one.
#pragma once

#include "common.cuh"

template <class T, int N, bool Paired = (sizeof(T) == 2 && N > 1)> struct alignas(sizeof(T) * N) Pack {
  typedef Compute<T> A;
  T at[N];
  INLINE A get(int e) const { return A(at[e]); }
  INLINE T stored(int e) const { return at[e]; }
  INLINE void setPair(int e, T a, T b) { at[e] = a, at[e + 1] = b; }
  static INLINE Pack of(const A (&v)[N]) {
    Pack p;
#pragma unroll
    for (int e = 0; e < N; e++) p.at[e] = T(v[e]);
    return p;
  }
};

// Half types stay two to a register, which the compiler would not see to by itself.
template <class T, int N> struct alignas(2 * N) Pack<T, N, true> {
  static constexpr bool brain = std::is_same_v<T, bfloat16>;
  unsigned pairs[N / 2];

  INLINE float get(int e) const {
    if constexpr (brain) return __uint_as_float(e % 2 ? pairs[e / 2] & 0xffff0000 : pairs[e / 2] << 16);
    else return float(stored(e));
  }
  INLINE T stored(int e) const {
    unsigned short bits = pairs[e / 2] >> e % 2 * 16;
    return *(T *)&bits;
  }
  INLINE void setPair(int e, T a, T b) { pairs[e / 2] = *(unsigned short *)&a | unsigned(*(unsigned short *)&b) << 16; }
  static INLINE Pack of(const float (&v)[N]) {
    Pack p;
#pragma unroll
    for (int e = 0; e < N; e += 2) {
      if constexpr (brain) *(__nv_bfloat162 *)&p.pairs[e / 2] = __floats2bfloat162_rn(v[e], v[e + 1]);
      else *(__half2 *)&p.pairs[e / 2] = __floats2half2_rn(v[e], v[e + 1]);
    }
    return p;
  }
};
