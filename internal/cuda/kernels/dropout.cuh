// The draws of kernel.Dropout.
#pragma once

#include "common.cuh"

// splitMix64 is kernel.SplitMix64.
INLINE size_t splitMix64(size_t x) {
  x *= 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Without a seed, nothing is dropped and the factor is 1.
MIRRORED struct Draws {
  Indices seed;
  i64 stream, least;
  double factor; // of what is kept

  INLINE size_t origin() const { return splitMix64(splitMix64(seed[0]) + stream); }
  INLINE bool keeps(size_t origin, size_t element) const { return (splitMix64(origin + element / 2) >> element % 2 * 32 & 0xffffff) >= unsigned(least); }
};
