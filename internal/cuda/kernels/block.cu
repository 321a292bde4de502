// The small pieces of a transformer: norms, rotary embedding, and a gradient's length.
#include "pack.cuh"

typedef Compute<Stored> A;

constexpr int vector = 16 / sizeof(Stored);

MIRRORED struct NormArgs {
  i64 rows, width, centred, team, rowsPerPart;
  double epsilon, rescue; // as in kernel.Norm
  const Stored *x, *dy;
  const A *gain, *bias;
  Stored *out;
  A *statistics; // for each row, as Moments
  A *partials;   // parts × width for the gain, and then for the bias
};

// Moments take x to (x·scale − origin − mean)·rate. The origin is the row's first element, so that a large
// mean costs no digits. The scale is 1, unless the squares would overflow or underflow.
struct alignas(4 * sizeof(A)) Moments {
  A origin, mean, rate, scale;
  INLINE A normalised(A x) const { return (fma(x, scale, -origin) - mean) * rate; }
};

template <int N, class T> INLINE Pack<T, N> read(const T *p) { return *(const Pack<T, N> *)p; }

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
  // momentsAt also gives the mean square, plus epsilon.
  INLINE Moments momentsAt(A scale, A epsilon, A &square) const {
    Moments m = {a.centred ? A(a.x[start]) * scale : 0, 0, 1, scale};
    if (a.centred) m.mean = meanOfX([&](A x) { return fma(x, scale, -m.origin); });
    square = meanOfX([&](A x) { return m.normalised(x) * m.normalised(x); }) + epsilon;
    m.rate = 1 / sqrt(square);
    return m;
  }
  // A team's threads have the same bits in square, so they branch together.
  INLINE Moments moments() const {
    A square;
    const Moments plain = momentsAt(1, a.epsilon, square);
    if (isfinite(square) && square * A(a.rescue) >= 1) return plain;
    const double scale = square < 1 ? a.rescue : 1 / a.rescue;
    const Moments scaled = momentsAt(scale, a.epsilon * scale * scale, square);
    // No scale helps a row that holds NaN or an infinity, and a large constant one must not grow.
    return isfinite(square) ? scaled : plain;
  }
};

template <int N> INLINE void normalise(const NormArgs &a) {
  const Row<N> row(a);
  if (row.index >= a.rows) return;
  const Moments m = row.moments();
  row.each([&](i64 j) {
    const auto x = read<N>(a.x + row.start + j);
    const auto gain = read<N>(a.gain + j), bias = a.bias ? read<N>(a.bias + j) : Pack<A, N>();
    A y[N];
#pragma unroll
    for (int e = 0; e < N; e++) y[e] = m.normalised(x.get(e)) * gain.get(e) + bias.get(e);
    *(Pack<Stored, N> *)(a.out + row.start + j) = Pack<Stored, N>::of(y);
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
  const Moments m = row.moments();
  if (row.lane == 0) ((Moments *)a.statistics)[row.index] = m;
  if (!a.out) return;
  const A meanGN = row.mean([&](i64 j) { return terms(j, m, [](int, A g, A n) { return g * n; }); });
  const A rate = m.rate * m.scale;
  row.each([&](i64 j) {
    A dx[N];
    terms(j, m, [&](int e, A g, A n) { return dx[e] = (g - meanG - n * meanGN) * rate; });
    *(Pack<Stored, N> *)(a.out + row.start + j) = Pack<Stored, N>::of(dx);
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

// sumParts adds rows of partials into out, a block to 32 columns.
extern "C" __global__ void sumParts(const __grid_constant__ NormArgs a) {
  __shared__ A all[32][33];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const i64 first = i64(blockIdx.x) * 32;
  A sum = 0;
  for (i64 row = warp; row < a.rows && first + lane < a.width; row += 32) sum += a.partials[row * a.width + first + lane];
  all[warp][lane] = sum;
  __syncthreads();
  sum = warpReduce(all[lane][warp], 32, Add());
  if (lane == 0 && first + warp < a.width) a.out[first + warp] = Stored(sum);
}

#define BOTH_WIDTHS(name, Args)                                                                                        \
  extern "C" __global__ void name##Singly(const __grid_constant__ Args a) { name<1>(a); }                              \
  extern "C" __global__ void name##Vectors(const __grid_constant__ Args a) { name<vector>(a); }

BOTH_WIDTHS(normalise, NormArgs)
BOTH_WIDTHS(normaliseGrad, NormArgs)
BOTH_WIDTHS(normalisePartials, NormArgs)
BOTH_WIDTHS(plainPartials, NormArgs)

// The tables are as in kernel.Rotate.
MIRRORED struct RotateArgs {
  i64 pairs, half, positions, back;
  const Stored *x;
  const A *cosines, *sines;
  Stored *y;
};

template <int N> INLINE void rotate(const RotateArgs &a) {
  i64 row = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * N;
  if (row >= a.pairs) return;
  const i64 j = takeRemainder(row, a.half), at = row * 2 * a.half + j, angle = takeRemainder(row, a.positions) * 2 * a.half + j;
  const auto first = read<N>(a.x + at), second = read<N>(a.x + at + a.half);
  const auto c = read<N>(a.cosines + angle), s = read<N>(a.sines + angle + (a.back ? 0 : a.half));
  A y[2][N];
#pragma unroll
  for (int e = 0; e < N; e++) y[0][e] = first.get(e) * c.get(e) - second.get(e) * s.get(e), y[1][e] = second.get(e) * c.get(e) + first.get(e) * s.get(e);
  *(Pack<Stored, N> *)(a.y + at) = Pack<Stored, N>::of(y[0]), *(Pack<Stored, N> *)(a.y + at + a.half) = Pack<Stored, N>::of(y[1]);
}

BOTH_WIDTHS(rotate, RotateArgs)

MIRRORED constexpr int mostTensors = 60;

MIRRORED struct SquaresArgs {
  i64 count;
  double scale;
  double *partials; // one for each block
  const Stored *tensors[mostTensors];
  i64 lengths[mostTensors];
};

extern "C" __global__ void sumSquares(const __grid_constant__ SquaresArgs a) {
  double sum = 0;
  for (int t = 0; t < a.count; t++) {
#pragma unroll 8
    for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < a.lengths[t]; i += gridDim.x * blockDim.x) {
      const double x = a.scale * A(__ldg(a.tensors[t] + i));
      sum += x * x;
    }
  }
  sum = blockReduce(sum, 0.0, Add());
  if (threadIdx.x == 0) a.partials[blockIdx.x] = sum;
}
