// Norms of rows of any length and alignment, and sums of columns. Most models' rows go to normregisters.cu instead.
#include "norm.cuh"

// Row is read N elements at a time by a team: a warp, or the block. Later passes find it in the cache.
template <int N> struct Row {
  const NormArgs &a;
  int lane;
  i64 index, start;

  INLINE explicit Row(const NormArgs &a) : a(a), lane(threadIdx.x & (a.team - 1)) {
    index = a.team == 32 ? i64(blockIdx.x) * (blockDim.x / 32) + threadIdx.x / 32 : blockIdx.x, start = index * a.width;
  }
  template <class F> INLINE void each(F f) const {
#pragma unroll 4
    for (i64 j = lane * N; j < a.width; j += a.team * N) f(j);
  }
  // mean adds in float64 from vector to vector only where a row may be long.
  template <class F> INLINE A mean(F part) const {
    if (a.team == 32) {
      A sum = 0;
      each([&](i64 j) { sum += part(j); });
      return warpReduce(sum, 32, Add()) / a.width;
    }
    double sum = 0;
    each([&](i64 j) { sum += part(j); });
    return blockReduce(sum, 0.0, Add()) / a.width;
  }
  template <class F> INLINE A meanOfX(F f) const {
    return mean([&](i64 j) {
      const auto x = read<N>(a.x + start + j);
      A sum = 0;
#pragma unroll
      for (int e = 0; e < N; e++) sum += f(x.get(e));
      return sum;
    });
  }
  INLINE A first() const { return a.x[start]; }
};

template <int N> INLINE void normalise(const NormArgs &a) {
  const Row<N> row(a);
  if (row.index >= a.rows) return;
  if (a.addends[0]) {
    row.each([&](i64 j) { write(a.x + row.start + j, added(read<N>(a.addends[0] + row.start + j), read<N>(a.addends[1] + row.start + j))); });
    a.team == 32 ? __syncwarp() : __syncthreads(); // all read the first element
  }
  const Moments m = momentsOf(row, a);
  row.each([&](i64 j) {
    const auto x = read<N>(a.x + row.start + j);
    const auto gain = read<N>(a.gain + j), bias = a.bias ? read<N>(a.bias + j) : Pack<A, N>();
    A y[N];
#pragma unroll
    for (int e = 0; e < N; e++) y[e] = m.normalised(x.get(e)) * gain.get(e) + bias.get(e);
    write(a.out + row.start + j, Pack<Stored, N>::of(y));
  });
}

// With g = dy·gain and n the normalised x, dx = (g − mean g − n·mean(g·n))·rate.
template <int N> INLINE void normaliseGrad(const NormArgs &a) {
  const Row<N> row(a);
  if (row.index >= a.rows) return;
  auto terms = [&](i64 j, const Moments &m, auto f) {
    const auto x = read<N>(a.x + row.start + j), dy = read<N>(a.dy + row.start + j);
    const auto gain = read<N>(a.gain + j);
    A sum = 0;
#pragma unroll
    for (int e = 0; e < N; e++) sum += f(e, dy.get(e) * gain.get(e), m.normalised(x.get(e)));
    return sum;
  };
  const A meanG = a.centred && a.out ? row.mean([&](i64 j) { return terms(j, {}, [](int, A g, A) { return g; }); }) : 0;
  const Moments m = momentsOf(row, a);
  if (row.lane == 0) ((Moments *)a.statistics)[row.index] = m;
  if (!a.out) return;
  const A meanGN = row.mean([&](i64 j) { return terms(j, m, [](int, A g, A n) { return g * n; }); });
  const A rate = m.rate * m.scale;
  row.each([&](i64 j) {
    A dx[N];
    terms(j, m, [&](int e, A g, A n) { return dx[e] = (g - meanG - n * meanGN) * rate; });
    const auto rounded = Pack<Stored, N>::of(dx);
    write(a.out + row.start + j, a.residual ? added(rounded, read<N>(a.residual + row.start + j)) : rounded);
  });
}

// sumColumns gives a block 32 vectors of columns, and one part of the rows. For a norm it sums dy·n, and then dy.
template <int N, bool OfNorm> INLINE void sumColumns(const NormArgs &a) {
  constexpr int count = OfNorm ? 2 * N : N;
  __shared__ A all[count][8][32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const i64 j = (i64(blockIdx.x) * 32 + lane) * N, end = min(a.rows, (blockIdx.y + 1) * a.rowsPerPart);
  A sums[count] = {};
#pragma unroll 4
  for (i64 row = blockIdx.y * a.rowsPerPart + warp; row < end && j < a.width; row += 8) {
    const auto dy = read<N>(a.dy + row * a.width + j);
#pragma unroll
    for (int e = 0; e < N; e++) sums[count - N + e] += dy.get(e);
    if constexpr (OfNorm) {
      const Moments m = ((const Moments *)a.statistics)[row];
      const auto x = read<N>(a.x + row * a.width + j);
#pragma unroll
      for (int e = 0; e < N; e++) sums[e] += dy.get(e) * m.normalised(x.get(e));
    }
  }
#pragma unroll
  for (int e = 0; e < count; e++) all[e][warp][lane] = sums[e];
  __syncthreads();
  for (int e = warp; e < count && j < a.width; e += 8) {
    A sum = 0;
    for (int i = 0; i < 8; i++) sum += all[e][i][lane];
    a.partials[(e / N * gridDim.y + blockIdx.y) * a.width + j + e % N] = sum;
  }
}

template <int N> INLINE void normalisePartials(const NormArgs &a) { sumColumns<N, true>(a); }
template <int N> INLINE void plainPartials(const NormArgs &a) { sumColumns<N, false>(a); }

BOTH_WIDTHS(normalise, NormArgs)
BOTH_WIDTHS(normaliseGrad, NormArgs)
BOTH_WIDTHS(normalisePartials, NormArgs)
BOTH_WIDTHS(plainPartials, NormArgs)

MIRRORED struct SumPartsArgs {
  i64 parts, width;
  const A *partials;        // parts × width for each total
  void *totals[columnSums]; // null where one is not wanted
  i64 isWide[columnSums];   // the total is of type A, not Stored
};

// sumParts gives a block 32 columns of one total.
extern "C" __global__ void sumParts(const __grid_constant__ SumPartsArgs a) {
  __shared__ A all[32][33];
  void *const total = a.totals[blockIdx.y];
  if (!total) return;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const i64 first = i64(blockIdx.x) * 32;
  const A *const partials = a.partials + blockIdx.y * a.parts * a.width;
  A sum = 0;
  if (first + lane < a.width) {
#pragma unroll 4
    for (i64 part = warp; part < a.parts; part += 32) sum += partials[part * a.width + first + lane];
  }
  all[warp][lane] = sum;
  __syncthreads();
  sum = warpReduce(all[lane][warp], 32, Add());
  if (lane != 0 || first + warp >= a.width) return;
  if (a.isWide[blockIdx.y]) ((A *)total)[first + warp] = sum;
  else ((Stored *)total)[first + warp] = Stored(sum);
}
