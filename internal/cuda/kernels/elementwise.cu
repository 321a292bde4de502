// Elementwise kernels. A thread takes several elements, so that enough loads are in flight.
#include "common.cuh"

typedef Compute<Stored> A;

constexpr int perThread = 4;

struct MapArgs {
  i64 n, function;
  const Stored *a, *b;
  i64 aStep, bStep; // 0 repeats one element
  Stored *out;
  double value;
};

template <int Inputs, class F> INLINE void map(const MapArgs &m, F f) {
  const i64 first = i64(blockIdx.x) * blockDim.x * perThread + threadIdx.x;
  A a[perThread] = {}, b[perThread] = {};
#pragma unroll
  for (int k = 0; k < perThread; k++) {
    i64 i = first + k * blockDim.x;
    if (i < m.n && Inputs > 0) a[k] = A(m.a[i * m.aStep]);
    if (i < m.n && Inputs > 1) b[k] = A(m.b[i * m.bStep]);
  }
#pragma unroll
  for (int k = 0; k < perThread; k++) {
    i64 i = first + k * blockDim.x;
    if (i < m.n) m.out[i] = Stored(f(a[k], b[k]));
  }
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
  map<0>(m, [&](A, A) { return A(m.value); });
}

extern "C" __global__ void unary(MapArgs m) {
  map<1>(m, [&](A x, A) { return unaryFunction(m.function, x); });
}

extern "C" __global__ void binary(MapArgs m) {
  map<2>(m, [&](A a, A b) { return binaryFunction(m.function, a, b); });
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
