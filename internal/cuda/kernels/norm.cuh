// What the kernels of layer norm (Ba and others, 2016) and RMS norm (Zhang and Sennrich, 2019) share.
#pragma once

#include "vectors.cuh"

// The backward pass sums the columns of dy·n for the gain, of dy for the bias, and of dx.
MIRRORED constexpr int columnSums = 3;

// The fields are as in kernel.Norm and kernel.NormGrad. A team is the threads that share a row.
MIRRORED struct NormArgs {
  i64 rows, width, centred, team, rowsPerPart, sumsDX;
  double epsilon, rescue;
  double share; // 1/width
  const Stored *addends[2];
  const Stored *dy, *residual;
  const A *gain, *bias;
  Stored *x, *out;
  A *statistics; // for each row, as Moments
  A *partials;   // parts × width for each column sum
};

// Moments take x to (x·scale − origin − mean)·rate. The origin is the row's first element, so that a large
// mean costs no digits. The scale is 1, unless the squares would overflow or underflow.
struct alignas(4 * sizeof(A)) Moments {
  A origin, mean, rate, scale;
  INLINE A shifted(A x) const { return fma(x, scale, -origin); }
  INLINE A centred(A x) const { return shifted(x) - mean; }
  INLINE A normalised(A x) const { return centred(x) * rate; }
};

// momentsOf tries the scale 1, and where that fails, another. If that fails too it goes back to 1: no scale helps a row
// that holds NaN or an infinity, and a large constant one must not grow. A team has the same bits, so it branches as one.
template <class Row> INLINE Moments momentsOf(Row &row, const NormArgs &a) {
  Moments m = {0, 0, 1, 1};
  A epsilon = a.epsilon;
#pragma unroll 1
  for (int attempt = 0;; attempt++) {
    if (a.centred) {
      m.origin = row.first() * m.scale;
      m.mean = row.meanOfX([&](A x) { return m.shifted(x); });
    }
    const A square = row.meanOfX([&](A x) { return m.centred(x) * m.centred(x); }) + epsilon;
    if (attempt == 2 || (isfinite(square) && (attempt == 1 || square * A(a.rescue) >= 1))) {
      m.rate = 1 / sqrt(square);
      return m;
    }
    const double scale = attempt == 1 ? 1 : square < 1 ? a.rescue : 1 / a.rescue;
    m.scale = scale;
    epsilon = a.epsilon * scale * scale;
  }
}

// These are never contracted with a product, so they round as an add in a kernel of its own would.
INLINE float addAlone(float x, float y) { return __fadd_rn(x, y); }
INLINE double addAlone(double x, double y) { return __dadd_rn(x, y); }

template <int N> INLINE Pack<Stored, N> added(Pack<Stored, N> x, Pack<Stored, N> y) {
  A sum[N];
#pragma unroll
  for (int e = 0; e < N; e++) sum[e] = addAlone(x.get(e), y.get(e));
  return Pack<Stored, N>::of(sum);
}
