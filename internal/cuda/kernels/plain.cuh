// A segment product without tensor cores, which have too few digits for float32.
#pragma once

#include "segments.cuh"

typedef Compute<Stored> A;

// A thread computes 8 adjacent rows of two runs of 4 columns, half a tile apart.
constexpr int height = 64, width = 128, depth = 16, run = 4, each = 2 * run, threads = height / each * width / each;

// Panel is a step of one factor, on its way from memory through registers to shared memory.
template <class T, int Side, bool AlongK> struct Panel {
  typedef A Shared[depth][Side + run];
  static constexpr int runsInLine = (AlongK ? depth : Side) / run, count = Side * depth / run / threads;
  Pack<T, run> held[count];

  INLINE void fetch(Operand<T> from, int size, int left) {
    const int lines = AlongK ? size : left, length = AlongK ? left : size, along = threadIdx.x % runsInLine * run;
    const bool whole = along + run <= length && from.stride % run == 0 && size_t(from.data) % sizeof(held[0]) == 0;
#pragma unroll
    for (int v = 0; v < count; v++) {
      const int line = (v * threads + threadIdx.x) / runsInLine;
      const T *source = from.data + line * from.stride + along;
      held[v] = {};
      if (line >= lines) continue;
      if (whole) {
        held[v] = *(const Pack<T, run> *)source;
      } else {
#pragma unroll
        for (int e = 0; e < run; e += 2) held[v].setPair(e, along + e < length ? source[e] : T(0.0f), along + e + 1 < length ? source[e + 1] : T(0.0f));
      }
    }
  }

  INLINE void share(Shared &to) const {
#pragma unroll
    for (int v = 0; v < count; v++) {
      const int line = (v * threads + threadIdx.x) / runsInLine, along = threadIdx.x % runsInLine * run;
      Pack<A, run> wide;
#pragma unroll
      for (int e = 0; e < run; e++) {
        if (wide.at[e] = held[v].get(e); AlongK) to[along + e][line] = wide.at[e];
      }
      if (!AlongK) *(Pack<A, run> *)&to[line][along] = wide;
    }
  }
};

// multiplyPlainly takes weights, and gives their gradient, as Stored. The other matrices are of type Row.
template <Form form, class Row> INLINE void multiplyPlainly(const SegmentArgs &a) {
  typedef std::conditional_t<form == weightGrad, Row, Stored> Factor;
  typedef std::conditional_t<form == weightGrad, Stored, Row> Result;
  typedef Panel<Row, height, form != weightGrad> Left;
  typedef Panel<Factor, width, form == byColumnMajor> Right;
  __shared__ __align__(32) typename Left::Shared left;
  __shared__ __align__(32) typename Right::Shared right;
  if (blockIdx.x >= tileCount<height, width>(a, form)) return;
  Tile t = findTile<height, width>(a, form, blockIdx.x);
  if (!t.computed) return;

  Left nextLeft;
  Right nextRight;
  // fetch starts the next step, and returns its depth.
  auto fetch = [&] {
    if (!t.more()) return 0;
    const int steps = min(t.left, depth);
    nextLeft.fetch(leftOf<Row>(a, form, t), t.rows, steps), nextRight.fetch(rightOf<Factor>(a, form, t), t.columns, steps);
    t.advance(a.schedule, depth);
    return steps;
  };
  const int row = threadIdx.x / (width / each) * each, column = threadIdx.x % (width / each) * run;
  // A deep product is summed in slabs, which keeps its error down. There are no registers for the earlier ones.
  constexpr int stepsInSlab = 32;
  A sums[each * each] = {};
  A inMemory[each * each], *earlier = inMemory + (a.form - form); // 0, but the compiler cannot tell
  int done = 0;
  for (int steps = fetch(); steps > 0;) {
    nextLeft.share(left), nextRight.share(right);
    __syncthreads();
    const int upcoming = fetch();
#pragma unroll 1
    for (int first = 0; first < steps && row < t.rows; first += run)
#pragma unroll
      for (int k = first; k < first + run; k++) {
        const Pack<A, run> x[2] = {*(const Pack<A, run> *)&left[k][row], *(const Pack<A, run> *)&left[k][row + run]};
        const Pack<A, run> y[2] = {*(const Pack<A, run> *)&right[k][column], *(const Pack<A, run> *)&right[k][column + width / 2]};
#pragma unroll
        for (int e = 0; e < each * each; e++) sums[e] += x[e / each / run].at[e / each % run] * y[e % each / run].at[e % run];
      }
    if (++done % stepsInSlab == 0 && row < t.rows) {
#pragma unroll
      for (int e = 0; e < each * each; e++) earlier[e] = done == stepsInSlab ? sums[e] : earlier[e] + sums[e], sums[e] = 0;
    }
    __syncthreads();
    steps = upcoming;
  }
  if (row >= t.rows) return;
  if (done >= stepsInSlab) {
#pragma unroll
    for (int e = 0; e < each * each; e++) sums[e] += earlier[e];
  }

  Result *c = resultOf<Result>(a, form, t);
  const bool vectors = t.part < 0 && a.n % run == 0 && size_t(a.c) % sizeof(Pack<Result, run>) == 0;
#pragma unroll
  for (int e = 0; e < each * each; e += run) {
    const int i = row + e / each, j = column + e % each / run * width / 2;
    if (!vectors) {
#pragma unroll
      for (int r = 0; r < run; r++) put<Result>(a, form, t, i, j + r, sums[e + r]);
    } else if (i < t.rows && j < t.columns) {
      *(Pack<Result, run> *)(c + i * a.n + j) = Pack<Result, run>::of({sums[e], sums[e + 1], sums[e + 2], sums[e + 3]});
    }
  }
}
