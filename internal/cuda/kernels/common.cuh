// What every kernel shares. Each kernel takes one struct of 8-byte fields.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math_constants.h>
#include <type_traits>

#include "enums/Type.cuh"

// MIRRORED marks a struct, an enum or a constant that ../mirror declares in Go too.
#define MIRRORED

typedef long long i64;

// Compute<T> is the type that elements stored as T are computed in.
template <class T> using Compute = std::conditional_t<sizeof(T) == 2, float, T>;

#define INLINE __device__ __forceinline__

// Each source is compiled once per storage type, Stored, so that the driver
// compiles only the types that a program uses.
typedef float float32;
typedef double float64;
typedef __half float16;
typedef __nv_bfloat16 bfloat16;
typedef STORED Stored;

// either reads an array whose type is T or Compute<T>.
template <class T> INLINE Compute<T> either(const void *data, int type, i64 i) {
  return sizeof(T) == 2 && type == kernel::Float32 ? ((const Compute<T> *)data)[i] : Compute<T>(((const T *)data)[i]);
}

// isAbove reports whether an element of a mask, of any type but an index, is above 0.
INLINE bool isAbove(const void *mask, int type, i64 i) {
  return type == kernel::Uint8     ? ((const unsigned char *)mask)[i] > 0
         : type == kernel::Float32 ? ((const float *)mask)[i] > 0
         : type == kernel::Float64 ? ((const double *)mask)[i] > 0
         : type == kernel::Float16 ? float(((const float16 *)mask)[i]) > 0
                               : float(((const bfloat16 *)mask)[i]) > 0;
}

INLINE int ceilDiv(int a, int b) { return (a + b - 1) / b; }

INLINE unsigned sharedAddress(const void *p) { return __cvta_generic_to_shared(p); }

// takeRemainder divides n by d, in 32 bits where it can, which is several times faster.
INLINE i64 takeRemainder(i64 &n, i64 d) {
  const i64 quotient = (n | d) >> 32 ? n / d : unsigned(n) / unsigned(d), remainder = n - quotient * d;
  n = quotient;
  return remainder;
}

template <class A> INLINE A infinity() { return A(CUDART_INF_F); }
template <class A> INLINE A notANumber() { return A(CUDART_NAN_F); }

// pow2 is 2^x: in float32 the hardware's, good to two units in the last place.
INLINE float pow2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}
INLINE double pow2(double x) { return exp2(x); }

// Indices are labels or ids, of four or eight bytes each.
MIRRORED struct Indices {
  const void *data;
  i64 bytes;
  INLINE i64 operator[](i64 i) const { return bytes == 4 ? ((const int *)data)[i] : ((const i64 *)data)[i]; }
};

// Fault lies in host memory, and records the first bad index since the last sync.
MIRRORED struct Fault {
  i64 call, row, value;
};

struct Add {
  template <class A> INLINE A operator()(A a, A b) const { return a + b; }
};
struct Max { // drops NaN
  template <class A> INLINE A operator()(A a, A b) const { return fmax(a, b); }
};
struct Min {
  INLINE i64 operator()(i64 a, i64 b) const { return a < b ? a : b; }
};

// Reductions go in a fixed order and leave the same bits in every thread.

template <class A, class F> INLINE A warpReduce(A v, int width, F f) {
  for (int step = width / 2; step > 0; step /= 2) v = f(v, __shfl_xor_sync(~0u, v, step));
  return v;
}

template <class A, class F> INLINE A blockReduce(A v, A neutral, F f) {
  __shared__ A perWarp[32];
  int lane = threadIdx.x % 32;
  v = warpReduce(v, 32, f);
  if (lane == 0) perWarp[threadIdx.x / 32] = v;
  __syncthreads();
  v = lane < blockDim.x / 32 ? perWarp[lane] : neutral;
  __syncthreads();
  return warpReduce(v, 32, f);
}

// blockScan returns total plus the sum of v over the earlier threads, and adds that over all threads to total.
INLINE i64 blockScan(i64 v, i64 &total) {
  __shared__ i64 perWarp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  i64 through = v;
  for (int step = 1; step < 32; step *= 2) {
    const i64 earlier = __shfl_up_sync(~0u, through, step);
    if (lane >= step) through += earlier;
  }
  if (lane == 31) perWarp[warp] = through;
  __syncthreads();
  const i64 ofWarp = lane < blockDim.x / 32 ? perWarp[lane] : 0;
  const i64 before = total + warpReduce(lane < warp ? ofWarp : 0, 32, Add()) + through - v;
  total += warpReduce(ofWarp, 32, Add());
  __syncthreads();
  return before;
}

// report is for a grid of one block.
INLINE void report(volatile Fault *fault, i64 call, i64 row, i64 value) {
  if (threadIdx.x == 0 && fault->call == 0) fault->row = row, fault->value = value, fault->call = call;
}

// reportFirst is for a grid of one block, whose threads each give their lowest bad row, or rows.
INLINE void reportFirst(i64 bad, i64 rows, Indices indices, Fault *fault, i64 call) {
  bad = blockReduce(bad, rows, Min());
  if (bad < rows) report(fault, call, bad, indices[bad]);
}

// TensorMap is the driver's description of a tensor for TMA.
MIRRORED struct alignas(64) TensorMap {
  i64 opaque[16];
};
