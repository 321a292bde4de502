// Attention without tensor cores, for any type, and the steps that come before any backward pass.
#include "attention.cuh"

constexpr int vector = 16 / sizeof(Stored);

// prepareRows gives eight threads to each padded query.
extern "C" __global__ void prepareRows(const __grid_constant__ AttentionArgs a) {
  i64 head = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 8;
  const i64 padded = head, query = takeRemainder(head, a.paddedQueries), row = head * a.queries + query;
  const bool inside = query < a.queries;
  const Stored *out = a.out.rowOf(head, a.heads, query), *dOut = a.dOut.rowOf(head, a.heads, query);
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

// finiteKeys copies k to dk, which is packed, a vector to a thread.
extern "C" __global__ void finiteKeys(const __grid_constant__ AttentionArgs a) {
  typedef Pack<Stored, vector> Vector;
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= a.batch * a.keyHeads * a.keys * a.dim / vector) return;
  i64 rest = i;
  const int column = takeRemainder(rest, a.dim / vector), key = takeRemainder(rest, a.keys), head = takeRemainder(rest, a.keyHeads);
  const Vector k = ((const Vector *)a.k.at(rest, head, key))[column];
  A values[vector];
#pragma unroll
  for (int e = 0; e < vector; e++) values[e] = madeFinite(k.get(e));
  ((Vector *)a.dk.data)[i] = Vector::of(values);
}

// A block owns side rows, and takes their columns in slices of width. A thread has some adjacent rows:
// of their scores, every across-th, and of a slice, one run.
constexpr int side = 64, rows = 8, across = 16, run = 16 / sizeof(A), width = across * run, threads = side / rows * across;

typedef Pack<A, run> Run;
typedef A Line[width + run];

INLINE const Run &runAt(const A *p) { return *(const Run *)p; }

// Matrix is one head of a tensor, from some row on.
struct Matrix {
  const Stored *data;
  i64 pitch;
  int length, dim;
  INLINE Matrix(const HeadTensor &tensor, int heads, int length, int dim, int2 at)
      : data(tensor.rowOf(at.x, heads, at.y)), pitch(tensor.perRow), length(length - at.y), dim(dim) {}

  // copyTo pads with zeros. It returns whether this thread met a number that is not finite.
  template <int Count> INLINE bool copyTo(Line (&tile)[Count], int slice, bool makeFinite = false) const {
    typedef Pack<Stored, run> Vector;
    constexpr int apart = threads / across;
    const int first = threadIdx.x / across, column = slice * width + threadIdx.x % across * run;
    bool infinite = false;
    if (makeFinite || (dim | int(pitch)) % run != 0 || size_t(data) % sizeof(Vector) != 0) {
#pragma unroll 1
      for (int e = 0; e < Count / apart * run; e++) {
        const int row = first + e / run * apart, j = column + e % run;
        const A v = row < length && j < dim ? A(data[row * pitch + j]) : A(0);
        tile[row][j - slice * width] = makeFinite ? madeFinite(v) : v, infinite |= !isfinite(v);
      }
      return infinite;
    }
    Vector held[Count / apart] = {};
#pragma unroll
    for (int i = 0; i < Count / apart; i++)
      if (first + i * apart < length && column < dim) held[i] = *(const Vector *)(data + (first + i * apart) * pitch + column);
#pragma unroll
    for (int i = 0; i < Count / apart; i++) {
      Run wide;
#pragma unroll
      for (int e = 0; e < run; e++) wide.at[e] = held[i].get(e), infinite |= !isfinite(wide.at[e]);
      *(Run *)&tile[first + i * apart][column - slice * width] = wide;
    }
    return infinite;
  }
};

// attention.go knows the size of this. The forward pass does without the last own tile.
template <int Step> struct alignas(16) Shared {
  A weights[side][Step + run];
  Line streamed[2][Step], own[2][side];
};

// addQK adds a slice's part of own·streamedᵀ.
template <int N> INLINE void addQK(A (&sums)[rows][N], const Line *own, const Line *streamed, int columns) {
  own += threadIdx.x / across * rows, streamed += threadIdx.x % across;
#pragma unroll 2
  for (int k = 0; k < columns; k += run) {
    Run y[N];
#pragma unroll
    for (int j = 0; j < N; j++) y[j] = runAt(streamed[j * across] + k);
#pragma unroll
    for (int i = 0; i < rows; i++) {
      const Run x = runAt(own[i] + k);
#pragma unroll
      for (int e = 0; e < run * N; e++) sums[i][e % N] += x.at[e / N] * y[e % N].at[e / N];
    }
  }
}

// addPV adds weights·streamed. The weights of a row pass between the threads of one warp only.
template <int N, int Pitch> INLINE void addPV(A (&sums)[rows][run], const A (&own)[rows][N], A (*weights)[Pitch], const Line *streamed) {
  const int lane = threadIdx.x % across;
  __syncwarp();
#pragma unroll
  for (int e = 0; e < rows * N; e++) weights[e / N][lane + e % N * across] = own[e / N][e % N];
  __syncwarp();
  A part[rows][run] = {}; // summed apart, which keeps the error of a long sequence down
#pragma unroll 2
  for (int k = 0; k < N * across; k += run) {
    Run y[run];
#pragma unroll
    for (int e = 0; e < run; e++) y[e] = runAt(streamed[k + e] + lane * run);
#pragma unroll
    for (int i = 0; i < rows; i++) {
      const Run x = runAt(weights[i] + k);
#pragma unroll
      for (int e = 0; e < run * run; e++) part[i][e % run] += x.at[e / run] * y[e / run].at[e % run];
    }
  }
#pragma unroll
  for (int e = 0; e < rows * run; e++) sums[e / run][e % run] += part[e / run][e % run];
}

INLINE A scoreOf(const AttentionArgs &a, A dot, int head, int2 at) {
  if (a.hide.data && a.hides(head, at.x, at.y)) return -infinity<A>();
  return inBase2(a.add.data ? fma(dot, A(a.scale), a.added(head, at.x, at.y)) : dot * A(a.scale));
}

// A block computes one slice of its rows' result, so wider heads repeat the scores.
template <int Wants, int Step> INLINE void attend(const AttentionArgs &a) {
  extern __shared__ int4 dynamicShared[];
  Shared<Step> &s = *(Shared<Step> *)dynamicShared;
  const Work<Wants, side, Step> work(a);
  constexpr bool ownsKeys = work.ownsKeys, forward = Wants == outputs;
  constexpr int columns = Step / across;
  const int row = threadIdx.x / across * rows, lane = threadIdx.x % across, slices = gridDim.y;
  const A rate = a.scale * CUDART_L2E;
  auto matrix = [&](bool ofKeys, int which, int2 at) {
    return ofKeys ? Matrix(which ? a.v : a.k, a.keyHeads, a.keys, a.dim, at) : Matrix(which ? a.dOut : a.q, a.heads, a.queries, a.dim, at);
  };
  A sums[rows][run] = {}, dValues[rows][run] = {}, top[rows], total[rows] = {};
#pragma unroll
  for (int i = 0; i < rows; i++) top[i] = -infinity<A>();

  for (int step = 0; step < work.steps; step++) {
    const int2 at = work.at(step);
    const int queryHead = ownsKeys ? at.x : work.head;
    auto positionOf = [&](int e) { // the query and the key
      const int own = work.first + row + e / columns, other = at.y + lane + e % columns * across;
      return ownsKeys ? int2{other, own} : int2{own, other};
    };
    A p[rows][columns] = {}, dP[rows][columns] = {};
    bool infinite = false;
    // The block's own slice comes last, so that it is there for addPV.
    for (int left = slices - 1; left >= 0; left--) {
      const int slice = (blockIdx.y + left) % slices, depth = min(width, int(a.dim) - slice * width);
      __syncthreads();
      for (int which = 0; which < (forward ? 1 : 2) && (step == 0 || slices > 1); which++) matrix(ownsKeys, which, {work.head, work.first}).copyTo(s.own[which], slice);
      infinite = matrix(!ownsKeys, 0, at).copyTo(s.streamed[0], slice);
      if (!forward || left == 0) matrix(!ownsKeys, 1, at).copyTo(s.streamed[1], slice);
      infinite = __syncthreads_or(Wants == queryGrads && infinite);
      addQK(p, s.own[0], s.streamed[0], depth);
      if (!forward) addQK(dP, s.own[1], s.streamed[1], depth);
    }
    if (Wants == queryGrads && infinite) {
      __syncthreads();
      matrix(true, 0, at).copyTo(s.streamed[0], blockIdx.y, true);
      __syncthreads();
    }

    if (a.general) { // through memory, so that there is one copy of the masks' code
      auto parked = [&](int e) -> A & { return s.weights[row + e / columns][lane + e % columns * across]; };
#pragma unroll
      for (int e = 0; e < rows * columns; e++) parked(e) = p[e / columns][e % columns];
#pragma unroll 1
      for (int e = 0; e < rows * columns; e++) parked(e) = scoreOf(a, parked(e), queryHead, positionOf(e));
#pragma unroll
      for (int e = 0; e < rows * columns; e++) p[e / columns][e % columns] = parked(e);
    }
    const A factor = a.general ? 1 : rate;
#pragma unroll
    for (int e = 0; e < rows * columns; e++) {
      const int query = positionOf(e).x, clamped = min(query, int(a.queries) - 1);
      const bool seen = a.sees(query, positionOf(e).y) && query == clamped;
      A &x = p[e / columns][e % columns], &dScore = dP[e / columns][e % columns];
      x = !seen ? -infinity<A>() : sizeof(A) == 4 ? __fmul_rn(x, factor) : __dmul_rn(x, factor);
      if (forward) continue;
      const Pair saved = a.saved[queryHead * a.queries + clamped];
      const A delta = a.offsets[queryHead * a.paddedQueries + clamped].second, term = pow2(x - saved.first - saved.second);
      x = seen ? term : 0, dScore = seen ? term * (dScore - delta) : 0;
    }
#pragma unroll
    for (int i = 0; i < rows && forward; i++) {
      A next = top[i], part = 0;
#pragma unroll
      for (int j = 0; j < columns; j++) next = fmax(next, p[i][j]);
      next = warpReduce(next, across, Max());
      const A shift = next == -infinity<A>() ? 0 : next, decay = pow2(top[i] - shift);
#pragma unroll
      for (int j = 0; j < columns; j++) part += p[i][j] = pow2(p[i][j] - shift);
#pragma unroll
      for (int j = 0; j < run; j++) sums[i][j] *= decay;
      top[i] = next, total[i] = total[i] * decay + part;
    }
    if (Wants != queryGrads) addPV(forward ? sums : dValues, p, s.weights + row, s.streamed[1]);
    if (!forward) addPV(sums, dP, s.weights + row, s.streamed[0]);
  }

  const HeadTensor &result = forward ? a.out : ownsKeys ? a.dk : a.dq;
  const int heads = ownsKeys ? a.keyHeads : a.heads;
  const i64 length = ownsKeys ? a.keys : a.queries;
#pragma unroll
  for (int i = 0; i < rows; i++) {
    const A sum = forward ? warpReduce(total[i], across, Add()) : 0, factor = !forward ? A(a.scale) : sum == 0 ? 0 : 1 / sum;
    if (work.first + row + i >= length) continue;
    const i64 line = work.head * length + work.first + row + i;
    if (forward && lane == 0 && blockIdx.y == 0) a.saved[line] = savedFor(top[i], sum);
    Stored *resultRow = result.rowOf(work.head, heads, work.first + row + i), *valueRow = a.dv.rowOf(work.head, heads, work.first + row + i);
#pragma unroll
    for (int j = 0; j < run; j++) {
      const int column = blockIdx.y * width + lane * run + j;
      if (column < a.dim && result.data) resultRow[column] = Stored(sums[i][j] * factor);
      if (column < a.dim && ownsKeys && a.dv.data) valueRow[column] = Stored(dValues[i][j]);
    }
  }
}

// The short steps are for cards with little shared memory.
#define ATTEND(name, wants)                                                                                            \
  extern "C" __global__ void __launch_bounds__(threads, 2) name(const __grid_constant__ AttentionArgs a) { attend<wants, width>(a); } \
  extern "C" __global__ void __launch_bounds__(threads, 2) name##InShortSteps(const __grid_constant__ AttentionArgs a) { attend<wants, width / 2>(a); }

ATTEND(forward, outputs)
ATTEND(queryGrad, queryGrads)
ATTEND(keyValueGrad, keyGrads | valueGrads)
