// Norms that hold a row in registers, so that each tensor passes through memory once.
//
// A team of whole warps shares a row, and each of its threads has V vectors of it. In the backward pass a team takes
// many rows, and a thread keeps the same columns, so it sums them as it goes. Every sum has a fixed order.
#include "norm.cuh"

MIRRORED constexpr int mostVectorsHeld = 4;
// A thread with up to this many vectors needs few enough registers for a block of mostNormThreads. Other blocks are half that.
MIRRORED constexpr int fewVectorsHeld = 2;
MIRRORED constexpr int mostNormThreads = 512;

__host__ __device__ constexpr int threadsFor(int vectors) { return vectors <= fewVectorsHeld ? mostNormThreads : mostNormThreads / 2; }

typedef Pack<Stored, vector> Vector;

// Team knows a thread's place. A block is one team, or teams of one warp, or, if Named, any teams, each with a barrier of its own.
template <int V, bool Named> struct Team {
  const int size, index, lane, width;
  int turn = 0;

  INLINE explicit Team(const NormArgs &a) : size(a.team), index(threadIdx.x / size), lane(threadIdx.x % size), width(a.width) {}

  // each calls f(v, column) for those of the thread's vectors that lie within a row.
  template <class F> INLINE void each(F f) const {
#pragma unroll
    for (int v = 0; v < V; v++) {
      const int column = (v * size + lane) * vector;
      if (column < width) f(v, column);
    }
  }
  INLINE void load(Vector (&held)[V], const Stored *row) const {
    each([&](int v, int column) { held[v] = read<vector>(row + column); });
  }

  // average turns each thread's sums into the row's means. Calls take two buffers by turns, so that one barrier is enough.
  template <int N> INLINE void average(A (&sums)[N]) {
    __shared__ A ofWarps[2][mostNormThreads / 32][N];
#pragma unroll
    for (int i = 0; i < N; i++) sums[i] = warpReduce(sums[i], 32, Add());
    if (size > 32) {
      turn ^= 1;
#pragma unroll
      for (int i = 0; i < N; i++) {
        if (lane % 32 == 0) ofWarps[turn][threadIdx.x / 32][i] = sums[i];
      }
      if (Named) asm volatile("bar.sync %0, %1;" ::"r"(index + 1), "r"(size) : "memory");
      else __syncthreads();
      const auto *ours = ofWarps[turn] + index * size / 32;
#pragma unroll
      for (int i = 0; i < N; i++) sums[i] = ours[0][i] + ours[1][i];
#pragma unroll 2
      for (int warp = 2; warp < size / 32; warp++) {
#pragma unroll
        for (int i = 0; i < N; i++) sums[i] += ours[warp][i];
      }
    }
#pragma unroll
    for (int i = 0; i < N; i++) sums[i] /= A(width);
  }
};

// HeldRow is a thread's share of a row of x, and the row's first element.
template <int V, bool Named> struct HeldRow {
  Team<V, Named> &team;
  Vector x[V] = {};
  Pack<Stored, 1> head = {};

  INLINE void load(const Stored *row) {
    team.load(x, row);
    head = read<1>(row);
  }
  INLINE A first() const { return head.get(0); }
  template <class F> INLINE A meanOfX(F f) {
    A sum[1] = {};
    team.each([&](int v, int) {
      A part = f(x[v].get(0));
#pragma unroll
      for (int e = 1; e < vector; e++) part += f(x[v].get(e));
      sum[0] += part;
    });
    team.average(sum);
    return sum[0];
  }
};

template <int V> INLINE void normalise(const NormArgs &a) {
  Team<V, false> team(a);
  const i64 index = i64(blockIdx.x) * (blockDim.x / team.size) + team.index, start = index * a.width;
  if (index >= a.rows) return;
  HeldRow<V, false> row{team}, other{team};
  row.load((a.addends[0] ? a.addends[0] : a.x) + start);
  if (a.addends[0]) {
    other.load(a.addends[1] + start);
    team.each([&](int v, int) { row.x[v] = added(row.x[v], other.x[v]); });
    row.head = added(row.head, other.head);
  }
  const Moments m = momentsOf(row, a);
  team.each([&](int v, int column) {
    // Only now has every thread read the addends' first elements, which the sum may replace.
    if (a.addends[0]) write(a.x + start + column, row.x[v]);
    const auto gain = read<vector>(a.gain + column), bias = a.bias ? read<vector>(a.bias + column) : Pack<A, vector>();
    A y[vector];
#pragma unroll
    for (int e = 0; e < vector; e++) y[e] = fma(m.normalised(row.x[v].get(e)), gain.get(e), bias.get(e));
    write(a.out + start + column, Vector::of(y));
  });
}

// storePartials adds up the column sums of a block's teams, as the block's part of one total.
template <int V> INLINE void storePartials(const NormArgs &a, int total, const A (&sums)[V][vector]) {
  __shared__ A ofThreads[threadsFor(V) * vector];
  const int columns = a.team * vector;
  A *const part = a.partials + (i64(total) * gridDim.x + blockIdx.x) * a.width;
#pragma unroll
  for (int v = 0; v < V; v++) {
    __syncthreads();
#pragma unroll
    for (int e = 0; e < vector; e++) ofThreads[threadIdx.x * vector + e] = sums[v][e];
    __syncthreads();
#pragma unroll 1
    for (int column = threadIdx.x; column < columns && v * columns + column < a.width; column += blockDim.x) {
      A sum = 0;
#pragma unroll 1
      for (int at = column; at < blockDim.x * vector; at += columns) sum += ofThreads[at];
      part[v * columns + column] = sum;
    }
  }
}

INLINE void prefetch(const void *p) { asm volatile("prefetch.global.L2 [%0];" ::"l"(p)); }

// With g = dy·gain and n the normalised x, dx = (g − mean g − n·mean(g·n))·rate.
template <int V, bool Early> INLINE void normaliseGrad(const NormArgs &a) {
  Team<V, true> team(a);
  const i64 teams = blockDim.x / team.size, step = gridDim.x * teams * a.width, end = a.rows * a.width;
  i64 start = (blockIdx.x * teams + team.index) * a.width;
  A dGain[V][vector] = {}, dBias[V][vector] = {}, dxSum[V][vector] = {};
  HeldRow<V, true> next{team};
  Vector nextDY[V] = {};
  auto load = [&](i64 at) {
    next.load(a.x + at);
    team.load(nextDY, a.dy + at);
  };
  if (Early && start < end) load(start);
  for (; start < end; start += step) {
    if (!Early) load(start);
    HeldRow<V, true> row = next;
    Vector dy[V], residual[V] = {};
#pragma unroll
    for (int v = 0; v < V; v++) dy[v] = nextDY[v];
    if (a.residual) team.load(residual, a.residual + start);
    if (Early && start + step < end) load(start + step);
    const i64 later = start + a.ahead * step;
    if (a.ahead && later < end) {
      team.each([&](int, int column) {
        prefetch(a.x + later + column);
        prefetch(a.dy + later + column);
        if (a.residual) prefetch(a.residual + later + column);
      });
    }

    const Moments m = momentsOf(row, a);
    A means[2] = {}; // of g and of g·n
    team.each([&](int v, int column) {
      const auto gain = read<vector>(a.gain + column);
#pragma unroll
      for (int e = 0; e < vector; e++) {
        const A n = m.normalised(row.x[v].get(e)), g = dy[v].get(e) * gain.get(e);
        dGain[v][e] = fma(dy[v].get(e), n, dGain[v][e]);
        dBias[v][e] += dy[v].get(e);
        means[0] += g;
        means[1] = fma(g, n, means[1]);
      }
    });
    if (!a.out) continue;
    team.average(means);
    const A meanG = a.centred ? means[0] : 0, rate = m.rate * m.scale;
    team.each([&](int v, int column) {
      const auto gain = read<vector>(a.gain + column);
      A dx[vector];
#pragma unroll
      for (int e = 0; e < vector; e++) dx[e] = fma(-m.normalised(row.x[v].get(e)), means[1], fma(dy[v].get(e), gain.get(e), -meanG)) * rate;
      Vector rounded = Vector::of(dx);
      if (a.residual) rounded = added(rounded, residual[v]);
      write(a.out + start + column, rounded);
      if (a.sumsDX) {
#pragma unroll
        for (int e = 0; e < vector; e++) dxSum[v][e] = addAlone(dxSum[v][e], rounded.get(e));
      }
    });
  }
  storePartials(a, 0, dGain);
  storePartials(a, 1, dBias);
  if (a.sumsDX) storePartials(a, 2, dxSum);
}

#define HOLDING(V)                                                                                                     \
  extern "C" __global__ void __launch_bounds__(threadsFor(V)) normalise##V(const __grid_constant__ NormArgs a) { normalise<V>(a); } \
  extern "C" __global__ void __launch_bounds__(threadsFor(V), 1) normaliseGrad##V(const __grid_constant__ NormArgs a) { normaliseGrad<V, false>(a); } \
  extern "C" __global__ void __launch_bounds__(threadsFor(V), 1) normaliseGradEarly##V(const __grid_constant__ NormArgs a) { normaliseGrad<V, true>(a); }

HOLDING(1)
HOLDING(2)
HOLDING(3)
HOLDING(4)
static_assert(mostVectorsHeld == 4, "each count needs its kernels");
