// Sparsemax, and its gradient.
#include "line_loop.cuh"

typedef Compute<Stored> A;

MIRRORED struct SparseMaxArgs {
  Partition partition;
  const Stored *x, *y; // in the backward pass, x is the upstream gradient
  Stored *out;
};

// sparseMax needs no sort. By Michelot's method (1986), it takes the threshold that would be right if all the elements
// above the last one stayed, until none drops out. A team has a whole line, whose first batch stays in registers.
template <class Layout> INLINE void sparseMax(const SparseMaxArgs &a) {
  typedef typename Layout::Vector Vector;
  constexpr int width = Layout::width, depth = Layout::depth;
  const Layout place(a.partition);
  const int first = place.lane * width, step = place.team * width;
  const Stored pad = Stored(-infinity<A>());
  Vector held[depth];
#pragma unroll
  for (int d = 0; d < depth; d++) held[d] = place.load(a.x, first + d * step, pad, false);
  auto forVectors = [&](auto visit) {
#pragma unroll
    for (int d = 0; d < depth; d++)
      if (first + d * step < place.hi) visit(held[d], first + d * step);
    for (int index = first + depth * step; index < place.hi; index += step) visit(place.load(a.x, index, pad, false), index);
  };

  A top = -infinity<A>();
  forVectors([&](Vector v, int) {
#pragma unroll
    for (int e = 0; e < width; e++) top = fmax(top, v.get(e));
  });
  top = place.reduce(top, -infinity<A>(), Max());

  // A NaN is never below the threshold, so it reaches the sum, and from there the whole line.
  A threshold = -1;
  int before = 0x7fffffff;
  for (bool dropped = true; __syncthreads_or(dropped);) {
    double sum = 0;
    int count = 0;
    forVectors([&](Vector v, int) {
      A part = 0;
#pragma unroll
      for (int e = 0; e < width; e++) {
        const A shifted = v.get(e) - top;
        if (!(shifted < threshold)) part += shifted, count++;
      }
      sum += part;
    });
    sum = place.reduce(sum, 0.0, Add());
    count = place.reduce(count, 0, Add());
    dropped = count < before;
    if (dropped) before = count, threshold = (sum - 1) / count;
  }

  forVectors([&](Vector v, int index) {
    A results[width];
#pragma unroll
    for (int e = 0; e < width; e++) {
      const A excess = (v.get(e) - top) - threshold;
      results[e] = excess < 0 ? 0 : excess;
    }
    place.store(a.out, index, Vector::of(results));
  });
}

extern "C" __global__ void __launch_bounds__(1024) sparseMaxRows(const __grid_constant__ SparseMaxArgs a) { sparseMax<Rows<Stored>>(a); }
extern "C" __global__ void __launch_bounds__(1024) sparseMaxColumns(const __grid_constant__ SparseMaxArgs a) { sparseMax<Columns<Stored>>(a); }

// SparseMaxGrad takes from dy its mean over the places where y is not 0.
struct SparseMaxGrad : LineOp<Stored, 2, true> {
  struct State {
    A sum = 0;
    i64 count = 0;
  } state;
  A mean;

  INLINE explicit SparseMaxGrad(const SparseMaxArgs &a) { in[0] = a.x, in[1] = a.y, out = a.out; }

  // kept is NaN where y is.
  static INLINE A kept(A v, A y) { return y == 0 ? 0 : v + 0 * y; }

  template <class B> INLINE void gather(B &batch) {
    A sum = 0;
    int count = 0;
#pragma unroll
    for (int i = 0; i < B::size; i++) sum += kept(batch.at[0][i], batch.at[1][i]), count += batch.at[1][i] != 0;
    merge({sum, count});
  }

  INLINE void merge(State other) { state.sum += other.sum, state.count += other.count; }

  template <class Layout> INLINE void reduce(const Layout &place) {
    state.sum = place.reduce(state.sum, A(0), Add());
    state.count = place.reduce(state.count, i64(0), Add());
  }

  INLINE void finish(const Place &) { mean = state.sum / state.count; }
  INLINE A emit(A dy, A y, int) const { return kept(dy - mean, y); }
};

LINE_LOOP_KERNEL(sparseMaxGradRows, Rows, SparseMaxArgs, SparseMaxGrad)
LINE_LOOP_KERNEL(sparseMaxGradColumns, Columns, SparseMaxArgs, SparseMaxGrad)
