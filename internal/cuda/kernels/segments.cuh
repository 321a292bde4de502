// What the segment GEMM kernels share. One small launch checks the segments and
// writes a Schedule; the product's blocks then find their own tiles in it.
#pragma once

#include "pack.cuh"

// warpIndex is shuffled, which tells the assembler that a warp agrees on it, and on what follows from it.
// So the whole warp must call it.
INLINE int warpIndex() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

constexpr int endOfList = -1, notComputed = -2;

// A weight's gradient is summed over a list of segments, in order. If one segment
// is so long that its weight's tiles would leave most of the card idle, it is cut
// up, and parts extra lists go into partial sums in place of that weight's own.
MIRRORED struct Schedule {
  i64 segments, weights, parts;
  int *start, *length, *next; // per segment, and then per part
  int *weight, *tilesBefore;  // per segment; tilesBefore ends with the total
  int *first;                 // per part, and then per weight
  int *splitWeight;           // or −1
  unsigned *tilesTaken;       // by the blocks of sm90.cuh, beyond their first
};

// The three products. Rows of a and c belong to segments in the first two.
MIRRORED enum Form {
  byRowMajor,    // c[r, n] = Σ a[r, k]·b[w, k, n]
  byColumnMajor, // c[r, n] = Σ a[r, k]·b[w, n, k]
  weightGrad,    // c[w, k, n] = Σ a[r, k]·b[r, n]
};

MIRRORED struct SegmentArgs {
  Schedule schedule;
  i64 form, k, n;
  const Stored *a, *b;
  Stored *c;
  Compute<Stored> *partials;
};

// Tile is a block of c. Its sum runs over steps of depth, which advance walks through.
struct Tile {
  bool computed;
  int weight, part; // part is −1 unless the tile goes into the partial sums
  int row, rows, column, columns;
  int at, left;     // at is the next k, or the next row of a and b
  int following;    // the segment to go on with, if it is not negative

  INLINE bool more() const { return left > 0; }

  INLINE void open(const Schedule &s, int segment) {
    following = endOfList, at = left = 0;
    if (segment >= 0) at = s.start[segment], left = s.length[segment], following = s.next[segment];
  }

  INLINE void advance(const Schedule &s, int step) {
    at += step, left -= step;
    if (left <= 0 && following >= 0) open(s, following);
  }
};

template <int Height, int Width> INLINE i64 tileCount(const SegmentArgs &a, int form) {
  const Schedule &s = a.schedule;
  return ceilDiv(a.n, Width) * (form == weightGrad ? (s.parts + s.weights) * ceilDiv(a.k, Height) : s.tilesBefore[s.segments]);
}

template <int Height, int Width> INLINE Tile findTile(const SegmentArgs &a, int form, i64 index) {
  const Schedule &s = a.schedule;
  const int across = ceilDiv(a.n, Width);
  Tile t;
  int top = 0, height = a.k;
  i64 quotient = index;
  if (form == weightGrad) {
    index = takeRemainder(quotient, across * ceilDiv(a.k, Height));
    t.weight = quotient - s.parts, t.part = quotient < s.parts ? quotient : -1;
    t.open(s, s.first[quotient]);
    t.computed = s.first[quotient] != notComputed;
  } else {
    takeRemainder(quotient, across);
    int lo = 0, hi = s.segments;
    // Where segments are short, each has one row of tiles, which spares a chain of loads.
    if (quotient < hi && (s.tilesBefore[quotient] == quotient & s.tilesBefore[quotient + 1] > quotient)) lo = quotient, hi = lo + 1;
    while (hi - lo > 1) (s.tilesBefore[(lo + hi) / 2] <= quotient ? lo : hi) = (lo + hi) / 2;
    index -= i64(s.tilesBefore[lo]) * across;
    top = s.start[lo], height = s.length[lo];
    t.computed = true, t.weight = s.weight[lo], t.part = t.following = -1, t.at = 0, t.left = a.k;
  }
  // Down a band of rows first, so that the blocks that run together share both operands in the cache.
  constexpr int band = 16;
  const int inBand = takeRemainder(index, band * across), first = index * band;
  const int down = min(band, ceilDiv(height, Height) - first), offset = (first + inBand % down) * Height;
  t.row = top + offset, t.rows = min(Height, height - offset);
  t.column = inBand / down * Width, t.columns = min(Width, int(a.n) - t.column);
  return t;
}

// Operand is where a step of a tile finds one of its factors: element (i, k) is at
// i·stride + k if the operand runs along k, and otherwise at k·stride + i.
template <class T> struct Operand {
  const T *data;
  i64 stride;
};

// These take the type of the matrix's elements, which in a mixed product may not be Stored.

template <class T> INLINE Operand<T> leftOf(const SegmentArgs &a, int form, const Tile &t) {
  return {(const T *)a.a + (form == weightGrad ? t.at * a.k + t.row : t.row * a.k + t.at), a.k};
}

template <class T> INLINE Operand<T> rightOf(const SegmentArgs &a, int form, const Tile &t) {
  const T *b = (const T *)a.b + (form == weightGrad ? 0 : t.weight * a.k * a.n);
  if (form == byColumnMajor) return {b + t.column * a.k + t.at, a.k};
  return {b + t.at * a.n + t.column, a.n};
}

template <class T> INLINE T *resultOf(const SegmentArgs &a, int form, const Tile &t) {
  return (T *)a.c + (form == weightGrad ? t.weight * a.k * a.n : 0) + t.row * a.n + t.column;
}

// put stores element (i, j) of a tile, if the tile has one.
template <class T> INLINE void put(const SegmentArgs &a, int form, const Tile &t, int i, int j, Compute<T> v) {
  if (i >= t.rows || j >= t.columns) return;
  if (form == weightGrad && t.part >= 0) a.partials[(t.part * a.k + t.row + i) * a.n + t.column + j] = v;
  else resultOf<T>(a, form, t)[i * a.n + j] = T(v);
}

#define PRODUCT_KERNEL(form, Args, ...)                                                                                \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) form##Product(const __grid_constant__ Args a) { multiply<form>(a); }
#define PRODUCT_KERNELS(...) PRODUCT_KERNEL(byRowMajor, __VA_ARGS__) PRODUCT_KERNEL(byColumnMajor, __VA_ARGS__) PRODUCT_KERNEL(weightGrad, __VA_ARGS__)
