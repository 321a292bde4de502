// A segment product without tensor cores, which have too few digits for float32.
#pragma once

#include "segments.cuh"

typedef Compute<Stored> A;

// A warp takes every row of a tile, and 32 of its columns. A thread has two runs of each.
constexpr int height = 64, width = 128, depth = 64 / sizeof(A), run = 4, each = 2 * run, threads = height / each * width / each;

// rowAt is the row at a place in shared memory. Where a segment may end within
// the tile, a thread's rows lie 8 apart, so that a short tile spares all threads alike.
template <bool Interleaved> INLINE int rowAt(int place) { return Interleaved ? place / 32 * 32 + place % run * 8 + place / run % 8 : place; }

// Panel is a step of one factor, on its way from memory through registers to shared memory.
template <class T, int Side, bool AlongK, bool Interleaved = false> struct Panel {
  typedef A Shared[depth][Side + run];
  static constexpr int runsInLine = (AlongK ? depth : Side) / run, linesAtOnce = threads / runsInLine, count = Side * depth / run / threads;
  const T *source;
  int size; // what the factor has along i, from this thread's first element on
  Pack<T, run> held[count];

  INLINE static int place() { return threadIdx.x / runsInLine; }
  INLINE static int line() { return rowAt<Interleaved>(place()); }
  INLINE static int along() { return threadIdx.x % runsInLine * run; }

  INLINE void aim(Operand<T> from, int side) { source = from.data + line() * from.stride + along(), size = side - (AlongK ? line() : along()); }

  // fetch reads the next step, with zeros where the factor has no elements. Whole says that every line is of whole runs.
  template <bool Whole> INLINE void fetch(unsigned stride, int steps) {
    const int lines = AlongK ? size : steps - line(), length = AlongK ? steps - along() : size;
#pragma unroll
    for (int v = 0; v < count; v++) {
      const T *from = source + size_t(v * linesAtOnce) * stride;
      const int present = v * linesAtOnce < lines ? length : 0;
      held[v] = {};
      if (Whole) {
        if (present > 0) held[v] = *(const Pack<T, run> *)from;
      } else {
#pragma unroll
        for (int e = 0; e < run; e += 2) held[v].setPair(e, e < present ? from[e] : T(0.0f), e + 1 < present ? from[e + 1] : T(0.0f));
      }
    }
    source += AlongK ? depth : size_t(depth) * stride;
  }

  INLINE void share(Shared &to) const {
#pragma unroll
    for (int v = 0; v < count; v++) {
      Pack<A, run> wide;
#pragma unroll
      for (int e = 0; e < run; e++) {
        wide.at[e] = held[v].get(e);
        if (AlongK) to[along() + e][v * linesAtOnce + place()] = wide.at[e];
      }
      if (!AlongK) *(Pack<A, run> *)&to[v * linesAtOnce + place()][along()] = wide;
    }
  }
};

// These give where a thread's i-th row lies in shared memory, and its j-th column. Shared memory serves
// a warp's vectors twice as fast if every lane wants the same as the one beside it, or as the one beyond that.
INLINE int placeOfRow(int i) { return i / run * 32 + (threadIdx.x % 32 / 8 * 2 + threadIdx.x % 2) * run + i % run; }
INLINE int columnOf(int j) { return threadIdx.x / 32 * 32 + j / run * 16 + threadIdx.x / 2 % 4 * run + j % run; }

typedef A Sums[each * each];

// addProducts takes a thread's first Rows rows, and Depth of a stage from first on.
template <int Rows, int Depth, class Left, class Right> INLINE void addProducts(Sums &sums, const Left &left, const Right &right, int first = 0) {
  typedef const Pack<A, run> Run;
#pragma unroll
  for (int k = first; k < first + Depth; k++) {
    Run x[2] = {*(Run *)&left[k][placeOfRow(0)], *(Run *)&left[k][placeOfRow(run)]};
    Run y[2] = {*(Run *)&right[k][columnOf(0)], *(Run *)&right[k][columnOf(run)]};
#pragma unroll
    for (int e = 0; e < Rows * each; e++) {
      const int i = e / each, j = i % 2 ? each - 1 - e % each : e % each; // back and forth, so that each reuses a register of the last
      sums[i * each + j] += x[i / run].at[i % run] * y[j / run].at[j % run];
    }
  }
}

template <Form form, class Result> INLINE void store(const Sums &sums, const SegmentArgs &a, const Tile &t) {
  Result *c = resultOf<Result>(a, form, t);
  const bool vectors = t.part < 0 && a.n % run == 0 && size_t(a.c) % sizeof(Pack<Result, run>) == 0;
#pragma unroll
  for (int e = 0; e < each * each; e += run) {
    const int i = rowAt<form != weightGrad>(placeOfRow(e / each)), j = columnOf(e % each);
    if (!vectors) {
#pragma unroll
      for (int r = 0; r < run; r++) put<Result>(a, form, t, i, j + r, sums[e + r]);
    } else if (i < t.rows && j < t.columns) {
      *(Pack<Result, run> *)(c + i * a.n + j) = Pack<Result, run>::of({sums[e], sums[e + 1], sums[e + 2], sums[e + 3]});
    }
  }
}

// multiplyPlainly takes weights, and gives their gradient, as Stored. The other matrices are of type Row.
template <Form form, class Row> INLINE void multiplyPlainly(const SegmentArgs &a) {
  typedef std::conditional_t<form == weightGrad, Row, Stored> Factor;
  typedef Panel<Row, height, form != weightGrad, form != weightGrad> Left;
  typedef Panel<Factor, width, form == byColumnMajor> Right;
  __shared__ __align__(32) typename Left::Shared lefts[2];
  __shared__ __align__(32) typename Right::Shared rights[2];
  if (blockIdx.x >= tileCount<height, width>(a, form)) return;
  Tile t = findTile<height, width>(a, form, blockIdx.x);
  if (!t.computed) return;

  Left nextLeft;
  Right nextRight;
  const bool whole = (a.k | a.n) % run == 0 && size_t(a.a) % sizeof(Pack<Row, run>) == 0 && size_t(a.b) % sizeof(Pack<Factor, run>) == 0;
  const unsigned rightStride = form == byColumnMajor ? a.k : a.n;
  auto aim = [&] { nextLeft.aim(leftOf<Row>(a, form, t), t.rows), nextRight.aim(rightOf<Factor>(a, form, t), t.columns); };
  // fetch starts the next step, and returns its depth.
  auto fetch = [&] {
    const int steps = min(t.left, depth);
    if (whole) nextLeft.template fetch<true>(a.k, steps), nextRight.template fetch<true>(rightStride, steps);
    else nextLeft.template fetch<false>(a.k, steps), nextRight.template fetch<false>(rightStride, steps);
    t.left -= depth;
    if (form == weightGrad && !t.more() && t.following >= 0) t.open(a.schedule, t.following), aim();
    return steps;
  };
  // A deep product is summed in slabs, which keeps its error down. There are no registers for the earlier ones.
  constexpr int stepsInSlab = 512 / depth;
  Sums sums = {}, inMemory;
  const int zero = a.form - form; // but the compiler cannot tell
  A *earlier = inMemory + zero;
  const int rows = form == weightGrad ? (t.rows > 32 ? each : run) : ceilDiv(t.rows, 8); // of a thread
  int done = 0;
  auto addEarlier = [&] {
    if (done <= stepsInSlab) return;
#pragma unroll
    for (int e = 0; e < each * each; e++) sums[e] += earlier[e];
  };
  aim();
  for (int steps = fetch(); steps > 0;) {
    auto &left = lefts[done % 2];
    auto &right = rights[done % 2];
    nextLeft.share(left), nextRight.share(right);
    __syncthreads();
    const int upcoming = fetch();
    if (steps < depth) {
#pragma unroll 1
      for (int k = 0; k < steps; k++) addProducts<each, 1>(sums, left, right, k);
    } else if (form != weightGrad && rows <= 2) {
      addProducts<2, depth>(sums, left, right);
    } else if (rows <= 5) {
      addProducts<5, depth>(sums, left, right);
    } else {
      addProducts<each, depth>(sums, left, right);
    }
    steps = upcoming;
    if (++done % stepsInSlab == 0 && steps > 0) {
      addEarlier();
#pragma unroll
      for (int e = 0; e < each * each; e++) earlier[e] = sums[e], sums[e] = 0;
    }
  }
  addEarlier();
  // Stored as they are, the sums would have to lie in the same banks of registers as their factors, which slows each product.
#pragma unroll
  for (int e = 0; e < each * each; e++) sums[e] *= 1 + zero;
  store<form, std::conditional_t<form == weightGrad, Stored, Row>>(sums, a, t);
}
