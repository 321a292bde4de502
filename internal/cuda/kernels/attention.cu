// Attention without tensor cores, for any type, and the steps that come before any backward pass.
#include "attention.cuh"

constexpr int side = 64, patch = 4, across = side / patch, depth = 64 / sizeof(A), threads = across * across;
constexpr int vector = 16 / sizeof(Stored);

// prepareRows gives eight threads to each padded query.
extern "C" __global__ void prepareRows(const __grid_constant__ AttentionArgs a) {
  i64 head = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 8;
  const i64 padded = head, query = takeRemainder(head, a.paddedQueries), row = head * a.queries + query;
  const bool inside = query < a.queries;
  const Stored *out = a.out + row * a.dim, *dOut = a.dOut + row * a.dim;
  A delta = 0;
  if (inside && a.dim % vector == 0 && (size_t(out) | size_t(dOut)) % 16 == 0) {
    for (int i = threadIdx.x % 8; i < a.dim / vector; i += 8) {
      const Pack<Stored, vector> x = ((const Pack<Stored, vector> *)out)[i], y = ((const Pack<Stored, vector> *)dOut)[i];
#pragma unroll
      for (int e = 0; e < vector; e++) delta += x.get(e) * y.get(e);
    }
  } else if (inside) {
    for (int i = threadIdx.x % 8; i < a.dim; i += 8) delta += A(out[i]) * A(dOut[i]);
  }
  delta = warpReduce(delta, 8, Add());
  if (threadIdx.x % 8 == 0) a.offsets[padded] = {inside ? a.saved[row].first + (a.general ? 0 : a.saved[row].second) : infinity<A>(), delta};
}

// finiteKeys copies k to dk, a vector to a thread.
extern "C" __global__ void finiteKeys(const __grid_constant__ AttentionArgs a) {
  typedef Pack<Stored, vector> Vector;
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= a.batch * a.keyHeads * a.keys * a.dim / vector) return;
  const Vector k = ((const Vector *)a.k)[i];
  A values[vector];
#pragma unroll
  for (int e = 0; e < vector; e++) values[e] = madeFinite(k.get(e));
  ((Vector *)a.dk)[i] = Vector::of(values);
}

// Matrix is one head of a tensor, from some row on.
struct Matrix {
  const Stored *data;
  int rows, dim;
  INLINE Matrix(const Stored *tensor, i64 length, i64 dim, int head, int first) : data(tensor + (head * length + first) * dim), rows(length - first), dim(dim) {}
  INLINE A at(int row, int column) const { return row < rows && column < dim ? A(data[row * dim + column]) : A(0); }
};

typedef A Patch[patch][patch];
typedef A Line[side + patch];

struct Shared {
  alignas(16) Line left[depth], right[depth], weights[side];
};

INLINE void multiplyLines(Patch &sums, const Line *left, const Line *right) {
#pragma unroll
  for (int k = 0; k < depth; k++) {
    const Pack<A, 2> *l = (const Pack<A, 2> *)(left[k] + threadIdx.x / across * patch), *r = (const Pack<A, 2> *)(right[k] + threadIdx.x % across * patch);
#pragma unroll
    for (int e = 0; e < patch * patch; e++) sums[e / patch][e % patch] += l[e / patch / 2].at[e / patch % 2] * r[e % patch / 2].at[e % 2];
  }
}

// dots adds to a thread's patch of own·streamedᵀ.
INLINE void dots(Patch &sums, Shared &s, Matrix own, Matrix streamed) {
  for (int k = 0; k < own.dim; k += depth) {
    __syncthreads();
    for (int e = threadIdx.x; e < side * depth; e += threads)
      s.left[e % depth][e / depth] = own.at(e / depth, k + e % depth), s.right[e % depth][e / depth] = streamed.at(e / depth, k + e % depth);
    __syncthreads();
    multiplyLines(sums, s.left, s.right);
  }
}

// mix adds weights·streamed, in the columns that are this block's.
template <bool OfKeys> INLINE void mix(Patch &sums, Shared &s, const Patch &weights, Matrix streamed) {
#pragma unroll
  for (int e = 0; e < patch * patch; e++) s.weights[threadIdx.x % across * patch + e % patch][threadIdx.x / across * patch + e / patch] = weights[e / patch][e % patch];
  Patch part = {};
#pragma unroll 1
  for (int k = 0; k < side; k += depth) {
    __syncthreads();
    for (int e = threadIdx.x; e < side * depth; e += threads) {
      const A v = streamed.at(k + e / side, blockIdx.y * side + e % side);
      s.right[e / side][e % side] = OfKeys ? madeFinite(v) : v;
    }
    __syncthreads();
    multiplyLines(part, s.weights + k, s.right);
  }
#pragma unroll
  for (int e = 0; e < patch * patch; e++) sums[e / patch][e % patch] += part[e / patch][e % patch];
}

__device__ __noinline__ A scoreOf(const AttentionArgs &a, A dot, int head, int query, int key) {
  if (a.hide.data && a.hides(head, query, key)) return -infinity<A>();
  return inBase2(a.add.data ? fma(dot, A(a.scale), a.added(head, query, key)) : dot * A(a.scale));
}

// A block computes 64 columns of its rows' result, so wider heads repeat the scores.
template <int Wants> INLINE void attend(const AttentionArgs &a) {
  __shared__ Shared s;
  const Work<Wants, side, side> work(a);
  constexpr bool ownsKeys = work.ownsKeys;
  const int row = threadIdx.x / across * patch, column = threadIdx.x % across * patch;
  const A rate = a.scale * CUDART_L2E;
  Patch sums = {};
  A top[patch], total[patch] = {};
#pragma unroll
  for (int i = 0; i < patch; i++) top[i] = -infinity<A>();

  for (int step = 0; step < work.steps; step++) {
    const int2 own = {work.head, work.first}, queries = ownsKeys ? work.at(step) : own, keys = ownsKeys ? own : work.at(step);
    const Matrix q(a.q, a.queries, a.dim, queries.x, queries.y), dOut(a.dOut, a.queries, a.dim, queries.x, queries.y);
    const Matrix k(a.k, a.keys, a.dim, keys.x, keys.y), v(a.v, a.keys, a.dim, keys.x, keys.y);
    Patch p = {}, dP = {};
    dots(p, s, ownsKeys ? k : q, ownsKeys ? q : k);
    if (Wants & (queryGrads | keyGrads)) dots(dP, s, ownsKeys ? v : dOut, ownsKeys ? dOut : v);
#pragma unroll
    for (int e = 0; e < patch * patch; e++) {
      const int i = row + e / patch, j = column + e % patch, query = queries.y + (ownsKeys ? j : i), key = keys.y + (ownsKeys ? i : j);
      A &x = p[e / patch][e % patch];
      const bool seen = a.sees(query, key) && query < a.queries;
      x = !seen ? -infinity<A>() : a.general ? scoreOf(a, x, queries.x, query, key) : sizeof(A) == 4 ? __fmul_rn(x, rate) : __dmul_rn(x, rate);
      if (Wants == outputs) continue;
      const Pair saved = a.saved[queries.x * a.queries + min(query, int(a.queries) - 1)];
      x = seen ? pow2(x - saved.first - saved.second) : 0;
      if (Wants != valueGrads && seen) x *= dP[e / patch][e % patch] - a.offsets[queries.x * a.paddedQueries + query].second;
    }
#pragma unroll
    for (int i = 0; i < patch && Wants == outputs; i++) {
      const A next = fmax(top[i], warpReduce(fmax(fmax(p[i][0], p[i][1]), fmax(p[i][2], p[i][3])), across, Max()));
      const A shift = next == -infinity<A>() ? 0 : next, decay = pow2(top[i] - shift);
      A part = 0;
#pragma unroll
      for (int j = 0; j < patch; j++) part += p[i][j] = pow2(p[i][j] - shift), sums[i][j] *= decay;
      top[i] = next, total[i] = total[i] * decay + part;
    }
    mix<Wants == queryGrads>(sums, s, p, Wants == outputs ? v : Wants == queryGrads ? k : Wants == keyGrads ? q : dOut);
  }

  Stored *result = Wants == outputs ? a.out : Wants == queryGrads ? a.dq : Wants == keyGrads ? a.dk : a.dv;
  const i64 length = ownsKeys ? a.keys : a.queries;
#pragma unroll
  for (int i = 0; i < patch; i++) {
    const A sum = Wants == outputs ? warpReduce(total[i], across, Add()) : 0;
    const A factor = Wants == outputs ? (sum == 0 ? 0 : 1 / sum) : Wants == valueGrads ? 1 : a.scale;
    if (work.first + row + i >= length) continue;
    const i64 at = work.head * length + work.first + row + i;
    if (Wants == outputs && column == 0 && blockIdx.y == 0) a.saved[at] = savedFor(top[i], sum);
#pragma unroll
    for (int j = 0; j < patch; j++)
      if (blockIdx.y * side + column + j < a.dim) result[at * a.dim + blockIdx.y * side + column + j] = Stored(sums[i][j] * factor);
  }
}

#define ATTEND(name, wants) extern "C" __global__ void __launch_bounds__(threads) name(const __grid_constant__ AttentionArgs a) { attend<wants>(a); }

ATTEND(forward, outputs)
ATTEND(queryGrad, queryGrads)
ATTEND(keyGrad, keyGrads)
ATTEND(valueGrad, valueGrads)
