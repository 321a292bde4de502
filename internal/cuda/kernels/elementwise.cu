// Elementwise kernels. A thread takes several adjacent elements, so that enough bytes are in flight.
#include "dropout.cuh"
#include "pack.cuh"

typedef Compute<Stored> A;

constexpr int perThread = sizeof(Stored) == 2 ? 8 : 4;

MIRRORED struct MapArgs {
  i64 n, function;
  const Stored *a, *b;
  i64 aStep, bStep; // 0 repeats one element
  Stored *out;
  double value, otherValue;
  int *flag;
  Draws draws;
};

// read takes a thread's elements, in one load if they are whole and aligned.
template <class T> INLINE void read(Compute<T> (&values)[perThread], const T *p, i64 first, i64 step, i64 n) {
  typedef Pack<T, perThread> Vector;
  if (step && first + perThread <= n && size_t(p) % sizeof(Vector) == 0) {
    const Vector v = *(const Vector *)(p + first);
#pragma unroll
    for (int k = 0; k < perThread; k++) values[k] = v.get(k);
  } else {
#pragma unroll
    for (int k = 0; k < perThread; k++) values[k] = first + k < n ? Compute<T>(p[(first + k) * step]) : 0;
  }
}

template <int Inputs, class T = Stored, class F> INLINE void map(const MapArgs &m, F f) {
  typedef Pack<Stored, perThread> Vector;
  const i64 first = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * perThread;
  Compute<T> a[perThread] = {}, b[perThread] = {};
  if (Inputs > 0) read(a, (const T *)m.a, first, m.aStep, m.n);
  if (Inputs > 1) read(b, (const T *)m.b, first, m.bStep, m.n);
  A results[perThread];
#pragma unroll
  for (int k = 0; k < perThread; k++) results[k] = f(a[k], b[k]);
  const Vector v = Vector::of(results);
  if (first + perThread <= m.n && size_t(m.out) % sizeof(Vector) == 0) {
    *(Vector *)(m.out + first) = v;
  } else {
#pragma unroll
    for (int k = 0; k < perThread; k++)
      if (first + k < m.n) m.out[first + k] = v.stored(k);
  }
}

// narrowed is v as an A that rounds to Stored as v itself would. For a half type
// that means rounding to odd, since the nearest float may be a tie where v is none.
INLINE A narrowed(double v) {
  if (sizeof(Stored) > 2) return A(v);
  const float truncated = __double2float_rz(v);
  return __uint_as_float(__float_as_uint(truncated) | (truncated != v));
}

extern "C" __global__ void fill(MapArgs m) {
  map<0>(m, [&](A, A) { return narrowed(m.value); });
}

// Here function is the Type of a.
extern "C" __global__ void cast(MapArgs m) {
  switch (m.function) {
  case kernel::Float32: return map<1, float32>(m, [](float x, float) { return A(x); });
  case kernel::Float64: return map<1, float64>(m, [](double x, double) { return narrowed(x); });
  case kernel::Float16: return map<1, float16>(m, [](float x, float) { return A(x); });
  case kernel::BFloat16: return map<1, bfloat16>(m, [](float x, float) { return A(x); });
  }
}

extern "C" __global__ void rescale(MapArgs m) {
  map<1>(m, [&](A x, A) {
    if (!isfinite(x)) *m.flag = 1;
    return x * A(m.value);
  });
}

extern "C" __global__ void axpby(MapArgs m) {
  if (m.b) map<2>(m, [&](A a, A b) { return a * A(m.value) + b * A(m.otherValue); });
  else map<1>(m, [&](A a, A) { return a * A(m.value); });
}

extern "C" __global__ void dropout(MapArgs m) {
  const size_t origin = m.draws.origin() + (size_t(blockIdx.x) * blockDim.x + threadIdx.x) * perThread / 2;
  int k = 0;
  map<1>(m, [&](A x, A) { return m.draws.keeps(origin, k++) ? x * A(m.draws.factor) : 0; });
}
