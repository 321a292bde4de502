// What the segment GEMM kernels share. One small launch checks the segments and
// writes a Schedule; the product's blocks then find their own tiles in it.
#pragma once

#include "pack.cuh"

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
  bool alone; // no other tile of its segment reads the same columns of b
  int weight, part; // part is −1 unless the tile goes into the partial sums
  int row, rows, column, columns;
  int segment, at, left; // at is the next k, or the next row of a and b

  INLINE bool more() const { return left > 0; }

  INLINE void open(const Schedule &s, int first) {
    segment = first, left = 0;
    if (first >= 0) at = s.start[first], left = s.length[first];
  }

  INLINE void advance(const Schedule &s, int step) {
    at += step, left -= step;
    if (left <= 0 && segment >= 0) open(s, s.next[segment]);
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
    t.computed = t.segment != notComputed;
  } else {
    takeRemainder(quotient, across);
    int lo = 0, hi = s.segments;
    while (hi - lo > 1) (s.tilesBefore[(lo + hi) / 2] <= quotient ? lo : hi) = (lo + hi) / 2;
    index -= i64(s.tilesBefore[lo]) * across;
    top = s.start[lo], height = s.length[lo];
    t.computed = true, t.weight = s.weight[lo], t.part = t.segment = -1, t.at = 0, t.left = a.k;
  }
  // Down a band of rows first, so that the blocks that run together share both operands in the cache.
  constexpr int band = 16;
  const int inBand = takeRemainder(index, band * across), first = index * band;
  const int down = min(band, ceilDiv(height, Height) - first), offset = (first + inBand % down) * Height;
  t.alone = height <= Height, t.row = top + offset, t.rows = min(Height, height - offset);
  t.column = inBand / down * Width, t.columns = min(Width, int(a.n) - t.column);
  return t;
}

// Operand is where a step of a tile finds one of its factors: element (i, k) is at
// i·stride + k if the operand runs along k, and otherwise at k·stride + i.
struct Operand {
  const Stored *data;
  i64 stride;
};

INLINE Operand leftOf(const SegmentArgs &a, int form, const Tile &t) {
  return {a.a + (form == weightGrad ? t.at * a.k + t.row : t.row * a.k + t.at), a.k};
}

INLINE Operand rightOf(const SegmentArgs &a, int form, const Tile &t) {
  const Stored *b = form == weightGrad ? a.b : a.b + t.weight * a.k * a.n;
  if (form == byColumnMajor) return {b + t.column * a.k + t.at, a.k};
  return {b + t.at * a.n + t.column, a.n};
}

// put stores element (i, j) of a tile, if the tile has one.
INLINE void put(const SegmentArgs &a, int form, const Tile &t, int i, int j, Compute<Stored> v) {
  if (i >= t.rows || j >= t.columns) return;
  const i64 at = (t.row + i) * a.n + t.column + j;
  if (t.part >= 0) a.partials[t.part * a.k * a.n + at] = v;
  else a.c[(form == weightGrad ? t.weight * a.k * a.n : 0) + at] = Stored(v);
}

#define PRODUCT_KERNEL(form, Args, ...)                                                                                \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) form##Product(const __grid_constant__ Args a) { multiply<form>(a); }
#define PRODUCT_KERNELS(...) PRODUCT_KERNEL(byRowMajor, __VA_ARGS__) PRODUCT_KERNEL(byColumnMajor, __VA_ARGS__) PRODUCT_KERNEL(weightGrad, __VA_ARGS__)
