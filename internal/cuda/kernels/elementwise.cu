// Elementwise kernels. A thread takes several adjacent elements, so that enough bytes are in flight.
#include "pack.cuh"

typedef Compute<Stored> A;

constexpr int perThread = sizeof(Stored) == 2 ? 8 : 4;

struct MapArgs {
  i64 n, function;
  const Stored *a, *b;
  i64 aStep, bStep; // 0 repeats one element
  Stored *out;
  double value, otherValue;
  int *flag;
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

// The cases are in the order of kernel.UnaryFunc.
__device__ __noinline__ A unaryFunction(int function, A x) {
  switch (function) {
  case 0: return fabs(x);
  case 1: return signbit(x) ? -1 : 1; // as Gorgonia has it
  case 2: return ceil(x);
  case 3: return floor(x);
  case 4: return sin(x);
  case 5: return cos(x);
  case 6: return exp(x);
  case 7: return log(x);
  case 8: return log2(x);
  case 9: return -x;
  case 10: return x * x;
  case 11: return sqrt(x);
  case 12: return 1 / x;
  case 13: return 1 / sqrt(x);
  case 14: return x * x * x;
  case 15: return tanh(x);
  case 16: return 1 / (1 + exp(-x));
  case 17: return log1p(x);
  case 18: return expm1(x);
  default: return (x > 0 ? x : 0) + log1p(exp(-fabs(x)));
  }
}

// The cases are in the order of kernel.BinaryFunc.
INLINE A binaryFunction(int function, A a, A b) {
  switch (function) {
  case 0: return a + b;
  case 1: return a - b;
  case 2: return a * b;
  case 3: return a / b;
  case 4: return pow(a, b);
  case 5: return a < b;
  case 6: return a > b;
  case 7: return a <= b;
  case 8: return a >= b;
  case 9: return a == b;
  default: return a != b;
  }
}

extern "C" __global__ void fill(MapArgs m) {
  map<0>(m, [&](A, A) { return narrowed(m.value); });
}

// Here function is the Type of a.
extern "C" __global__ void cast(MapArgs m) {
  switch (m.function) {
  case float32Type: return map<1, float32>(m, [](float x, float) { return A(x); });
  case float64Type: return map<1, float64>(m, [](double x, double) { return narrowed(x); });
  case float16Type: return map<1, float16>(m, [](float x, float) { return A(x); });
  default: return map<1, bfloat16>(m, [](float x, float) { return A(x); });
  }
}

extern "C" __global__ void rescale(MapArgs m) {
  map<1>(m, [&](A x, A) {
    if (!isfinite(x)) *m.flag = 1;
    return x * A(m.value);
  });
}

extern "C" __global__ void unary(MapArgs m) {
  map<1>(m, [&](A x, A) { return unaryFunction(m.function, x); });
}

extern "C" __global__ void binary(MapArgs m) {
  map<2>(m, [&](A a, A b) { return binaryFunction(m.function, a, b); });
}

extern "C" __global__ void blend(MapArgs m) {
  if (m.b) map<2>(m, [&](A a, A b) { return a * A(m.value) + b * A(m.otherValue); });
  else map<1>(m, [&](A a, A) { return a * A(m.value); });
}

extern "C" __global__ void tanhGrad(MapArgs m) {
  map<2>(m, [](A dy, A y) { return dy * (1 - y * y); });
}

struct AdamWArgs {
  i64 n;
  double beta1, beta2, gain1, gain2, decay, stepSize, rootScale, epsilon;
  A *w;
  const A *g;
  A *m, *v;
};

extern "C" __global__ void adamW(AdamWArgs a) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= a.n) return;
  A w = a.w[i], g = a.g[i];
  A m = a.m[i] * A(a.beta1) + g * A(a.gain1);
  A v = a.v[i] * A(a.beta2) + g * A(a.gain2) * g;
  a.m[i] = m, a.v[i] = v;
  a.w[i] = w * A(a.decay) - A(a.stepSize) * (m / (sqrt(v) * A(a.rootScale) + A(a.epsilon)));
}
