// AdamW on all of a model's tensors at once (Loshchilov and Hutter, "Decoupled Weight Decay Regularization").
// The tensors are cut into tiles, and each block takes one, so the sums do not depend on the card.
// targets: float32:70 float64:70
#include "pack.cuh"

typedef Stored A;

MIRRORED constexpr int adamWTile = 8192;
MIRRORED constexpr int adamWThreads = 256;

constexpr int width = 16 / sizeof(A), vectorsPerThread = adamWTile / adamWThreads / width;
typedef Pack<A, width> Vector;

MIRRORED struct AdamWTensor {
  i64 firstTile, n, gradientType, halfType;
  double decay, stepSize, rootScale;
  double least, most; // as kernel.AdamW.Range
  A *w;
  const void *g; // of type A, or of a half type if that is float32
  A *m, *v;
  void *half; // optional: receives w, rounded to halfType
};

// AdamWClip is what clipGradients decides for updateWeights.
MIRRORED struct AdamWClip {
  double length, gradScale;
  i64 skips;
};

MIRRORED struct AdamWStepArgs {
  i64 count, tiles;
  double beta1, beta2, epsilon, gradScale, clipNorm;
  const AdamWTensor *tensors;
  double *squares; // for each tile, a plain sum and a shrunk one
  AdamWClip *clip;
  const Fault *fault;
};

// A sum of float64 squares may overflow, so a second is taken of elements that are shrunk by this.
constexpr double shrink = 0x1p-600;

INLINE const AdamWTensor &tensorOfBlock(const AdamWStepArgs &a) {
  int lo = 0, hi = a.count;
  while (hi - lo > 1) {
    const int middle = (lo + hi) / 2;
    if (a.tensors[middle].firstTile <= blockIdx.x) lo = middle;
    else hi = middle;
  }
  return a.tensors[lo];
}

// startOf is the index in its tensor of the thread's k-th vector.
INLINE i64 startOf(const AdamWTensor &t, int k) { return (blockIdx.x - t.firstTile) * adamWTile + (k * adamWThreads + threadIdx.x) * width; }

// withGradient calls f with the gradient as a pointer of its own type.
template <class F> INLINE void withGradient(const AdamWTensor &t, F f) {
  if constexpr (sizeof(A) == 4) {
    if (t.gradientType == kernel::Float16) return f((const float16 *)t.g);
    if (t.gradientType == kernel::BFloat16) return f((const bfloat16 *)t.g);
  }
  f((const A *)t.g);
}

template <class G> INLINE bool isAligned(const G *p) { return size_t(p) % (width * sizeof(G)) == 0; }

template <class G> INLINE Vector readVector(const G *p) {
  if constexpr (sizeof(G) == 2) {
    const uint2 bits = __ldg((const uint2 *)p);
    const Pack<G, width> stored = {{bits.x, bits.y}};
    Vector wide;
#pragma unroll
    for (int e = 0; e < width; e++) wide.at[e] = stored.get(e);
    return wide;
  } else {
    return *(const Vector *)p;
  }
}

extern "C" __global__ void __launch_bounds__(adamWThreads) sumGradientSquares(const __grid_constant__ AdamWStepArgs a) {
  const AdamWTensor t = tensorOfBlock(a);
  Vector g[vectorsPerThread];
  withGradient(t, [&](auto *gradient) {
    if (isAligned(gradient) && (blockIdx.x - t.firstTile + 1) * adamWTile <= t.n) {
#pragma unroll
      for (int k = 0; k < vectorsPerThread; k++) g[k] = readVector(gradient + startOf(t, k));
      return;
    }
#pragma unroll
    for (int k = 0; k < vectorsPerThread; k++) {
#pragma unroll
      for (int e = 0; e < width; e++) g[k].at[e] = startOf(t, k) + e < t.n ? A(gradient[startOf(t, k) + e]) : 0;
    }
  });
  double plain = 0, shrunk = 0;
#pragma unroll
  for (int k = 0; k < vectorsPerThread; k++) {
#pragma unroll
    for (int e = 0; e < width; e++) {
      const double x = g[k].at[e];
      plain = fma(x, x, plain);
      if constexpr (sizeof(A) == 8) shrunk = fma(x * shrink, x * shrink, shrunk);
    }
  }
  plain = blockReduce(plain, 0.0, Add());
  if constexpr (sizeof(A) == 8) shrunk = blockReduce(shrunk, 0.0, Add());
  if (threadIdx.x == 0) ((double2 *)a.squares)[blockIdx.x] = {plain, sizeof(A) == 8 ? shrunk : plain};
}

// clipGradients runs in one block. It calls the step off if the run has faulted, or the length is not finite.
extern "C" __global__ void __launch_bounds__(1024) clipGradients(const __grid_constant__ AdamWStepArgs a) {
  double plain = 0, shrunk = 0;
  for (i64 tile = threadIdx.x; a.clipNorm != 0 && tile < a.tiles; tile += blockDim.x) {
    const double2 sums = ((const double2 *)a.squares)[tile];
    plain += sums.x, shrunk += sums.y;
  }
  plain = blockReduce(plain, 0.0, Add());
  shrunk = blockReduce(shrunk, 0.0, Add());
  if (threadIdx.x != 0) return;
  const double length = isinf(plain) ? sqrt(shrunk) / shrink : sqrt(plain);
  a.clip->length = length;
  a.clip->gradScale = a.clipNorm != 0 ? fmin(a.clipNorm / (length + 1e-6), 1.0) : a.gradScale; // as kernel.ClipFactor
  a.clip->skips = !isfinite(length) || ((const volatile Fault *)a.fault)->call != 0;
}

// Rule is the update of one tensor's elements, in their own type.
struct Rule {
  A beta1, beta2, gain1, gain2, decay, stepSize, rootScale, epsilon, least, most;
  bool gainsFit; // as kernel.AdamW.Gains

  INLINE Rule(const AdamWStepArgs &a, const AdamWTensor &t, double gradScale)
      : beta1(a.beta1), beta2(a.beta2), decay(t.decay), stepSize(t.stepSize), rootScale(t.rootScale), epsilon(a.epsilon), least(t.least), most(t.most) {
    const double second = (1 - a.beta2) * gradScale * gradScale;
    gain1 = (1 - a.beta1) * gradScale, gain2 = second;
    gainsFit = second >= (sizeof(A) == 8 ? 0x1p-1022 : 0x1p-126) && second <= 2 * t.most;
  }

  // advance reports whether the second moment stays in range. If not, the results are of no use.
  INLINE bool advance(A &w, A g, A &m, A &v) const {
    const bool wasInRange = v >= 0;
    m = fma(m, beta1, g * gain1);
    v = fma(v, beta2, g * gain2 * g);
    w = fma(-stepSize, m / fma(sqrt(v), rootScale, epsilon), w * decay);
    return gainsFit && wasInRange && v >= least && v <= most;
  }
};

// updateSingly takes a vector's elements one at a time. Those out of range go slowly, without squaring a gradient.
__device__ __noinline__ void updateSingly(const AdamWStepArgs &a, const AdamWTensor &t, i64 first) {
  const double gradScale = a.clip->gradScale;
  const Rule rule(a, t, gradScale);
#pragma unroll 1
  for (i64 i = first; i < min(first + width, t.n); i++) {
    A w = t.w[i], m = t.m[i], v = t.v[i], unscaled;
    withGradient(t, [&](auto *gradient) { unscaled = A(gradient[i]); });
    if (!rule.advance(w, unscaled, m, v)) {
      const double g = unscaled * gradScale, before = t.v[i];
      const double root = hypot(sqrt(a.beta2) * (before >= 0 ? sqrt(before) : -before), sqrt(1 - a.beta2) * g), square = root * root;
      const double mean = a.beta1 * t.m[i] + (1 - a.beta1) * g;
      m = mean;
      v = square < t.least || square > t.most ? -root : square;
      w = t.decay * t.w[i] - t.stepSize * (mean == 0 ? 0 : mean / (root * t.rootScale + a.epsilon));
    }
    t.w[i] = w, t.m[i] = m, t.v[i] = v;
    if (t.halfType == kernel::Float16) ((float16 *)t.half)[i] = float16(float(w));
    if (t.halfType == kernel::BFloat16) ((bfloat16 *)t.half)[i] = bfloat16(float(w));
  }
}

template <class Half> INLINE void storeHalves(void *half, i64 first, const Vector &w) {
  if constexpr (sizeof(A) == 4) {
    const Pack<Half, width> rounded = Pack<Half, width>::of(w.at);
    __stwb((uint2 *)((Half *)half + first), make_uint2(rounded.pairs[0], rounded.pairs[1])); // or the compiler splits the store
  }
}

extern "C" __global__ void __launch_bounds__(adamWThreads, 4) updateWeights(const __grid_constant__ AdamWStepArgs a) {
  if (a.clip->skips) return;
  const AdamWTensor &entry = tensorOfBlock(a);
  const AdamWTensor t = entry;
  const Rule rule(a, t, a.clip->gradScale);
  bool aligned = isAligned(t.w) && isAligned(t.m) && isAligned(t.v) && isAligned((const float16 *)t.half);
  withGradient(t, [&](auto *gradient) { aligned &= isAligned(gradient); });
  unsigned left = 0; // a bit for each vector that must go singly
#pragma unroll 1
  for (int k = 0; k < vectorsPerThread; k++) {
    const i64 i = startOf(t, k);
    if (!aligned || i + width > t.n) {
      left |= unsigned(i < t.n) << k;
      continue;
    }
    Vector w = *(const Vector *)(t.w + i), m = *(const Vector *)(t.m + i), v = *(const Vector *)(t.v + i);
    Vector g;
    withGradient(t, [&](auto *gradient) { g = readVector(gradient + i); });
    bool inRange = true;
#pragma unroll
    for (int e = 0; e < width; e++) inRange &= rule.advance(w.at[e], g.at[e], m.at[e], v.at[e]);
    if (!inRange) {
      left |= 1u << k;
      continue;
    }
    *(Vector *)(t.w + i) = w, *(Vector *)(t.m + i) = m, *(Vector *)(t.v + i) = v;
    if (t.halfType == kernel::Float16) storeHalves<float16>(t.half, i, w);
    if (t.halfType == kernel::BFloat16) storeHalves<bfloat16>(t.half, i, w);
  }
  for (; left; left &= left - 1) updateSingly(a, entry, startOf(entry, __ffs(left) - 1));
}
