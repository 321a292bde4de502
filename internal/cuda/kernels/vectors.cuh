// For kernels that go along rows in 16-byte vectors, where the rows' length and alignment allow it.
#pragma once

#include "pack.cuh"

typedef Compute<Stored> A;

constexpr int vector = 16 / sizeof(Stored);

template <int N, class T> INLINE Pack<T, N> read(const T *p) { return *(const Pack<T, N> *)p; }
template <int N, class T> INLINE void write(T *p, Pack<T, N> v) { *(Pack<T, N> *)p = v; }

#define BOTH_WIDTHS(name, Args)                                                                                        \
  extern "C" __global__ void name##Singly(const __grid_constant__ Args a) { name<1>(a); }                              \
  extern "C" __global__ void name##Vectors(const __grid_constant__ Args a) { name<vector>(a); }
