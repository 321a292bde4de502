// Attention without tensor cores, for any type.
#include "attention.cuh"
#include "cap.cuh"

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
  INLINE Matrix(const HeadTensor &tensor, int heads, int length, int2 at)
      : data(tensor.rowOf(at.x, heads, at.y)), pitch(tensor.perRow), length(length - at.y), dim(tensor.dim) {}

  // copyTo pads with zeros. It returns whether this thread met a number that is not finite.
  template <int Count> INLINE bool copyTo(Line (&tile)[Count], int slice) const {
    typedef Pack<Stored, run> Vector;
    constexpr int apart = threads / across;
    const int first = threadIdx.x / across, column = slice * width + threadIdx.x % across * run;
    bool infinite = false;
    if ((dim | int(pitch)) % run != 0 || size_t(data) % sizeof(Vector) != 0) {
#pragma unroll 1
      for (int e = 0; e < Count / apart * run; e++) {
        const int row = first + e / run * apart, j = column + e % run;
        const A v = row < length && j < dim ? A(data[row * pitch + j]) : A(0);
        tile[row][j - slice * width] = v, infinite |= !isfinite(v);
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
  Pair saved[side]; // of the step's queries, for a gradient
  A deltas[side];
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
// If streamed has a number that is not finite, a weight of 0 keeps it out.
template <int N, int Pitch> INLINE void addPV(A (&sums)[rows][run], const A (&own)[rows][N], A (*weights)[Pitch], const Line *streamed, bool infinite) {
  const int lane = threadIdx.x % across;
  __syncwarp();
#pragma unroll
  for (int e = 0; e < rows * N; e++) weights[e / N][lane + e % N * across] = own[e / N][e % N];
  __syncwarp();
  A part[rows][run] = {}; // summed apart, which keeps the error of a long sequence down
  if (infinite) {
#pragma unroll 1
    for (int k = 0; k < N * across; k++) {
      const Run y = runAt(streamed[k] + lane * run);
#pragma unroll
      for (int e = 0; e < rows * run; e++)
        if (weights[e / run][k] != 0) part[e / run][e % run] += weights[e / run][k] * y.at[e % run];
    }
  } else {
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
  }
#pragma unroll
  for (int e = 0; e < rows * run; e++) sums[e / run][e % run] += part[e / run][e % run];
}

// scoreOf applies everything but what hides, and is in base 2.
INLINE A scoreOf(const AttentionArgs &a, A dot, int head, int2 place) {
  const A score = a.cap == 0 ? product(dot, A(a.scale)) : product(tanhOf(dot * A(a.scaleOverCap)), A(a.cap));
  return inBase2(score + a.read(a.add, head, place.x, place.y) + a.read(a.bias, head, place.x, place.y));
}

// A block computes one slice of its rows' result, so wider heads repeat the scores.
template <int Wants, int Step> INLINE void attend(const AttentionArgs &a, const Work<Wants, side, Step> work) {
  extern __shared__ int4 dynamicShared[];
  Shared<Step> &s = *(Shared<Step> *)dynamicShared;
  constexpr bool ownsKeys = Work<Wants, side, Step>::ownsKeys, forward = Wants == outputs;
  constexpr int columns = Step / across;
  const int row = threadIdx.x / across * rows, lane = threadIdx.x % across, slices = gridDim.y;
  const A rate = a.scale * CUDART_L2E;
  auto matrix = [&](bool ofKeys, int which, int2 at) {
    return ofKeys ? Matrix(which ? a.v : a.k, a.keyHeads, a.keys, at) : Matrix(which ? a.dOut : a.q, a.heads, a.queries, at);
  };
  A sums[rows][run] = {}, dValues[rows][run] = {}, top[rows], total[rows] = {};
#pragma unroll
  for (int i = 0; i < rows; i++) top[i] = -infinity<A>();
  const Span whole = work.first + side <= work.length(a) ? work.wholeSpan(a, work.first, side) : Span{};

  for (int step = 0; step < work.steps; step++) {
    const int2 at = work.at(a, step);
    const int queryHead = ownsKeys ? at.x : work.head;
    auto positionOf = [&](int e) { // the query and the key
      const int own = work.first + row + e / columns, other = at.y + lane + e % columns * across;
      return ownsKeys ? int2{other, own} : int2{own, other};
    };
    A p[rows][columns] = {}, dP[rows][columns] = {};
    bool infinite = false;
    // The block's own slice comes last, so that it is there for addPV.
    for (int left = slices - 1; left >= 0; left--) {
      const int slice = (blockIdx.y + left) % slices, depth = max(a.q.dim, a.v.dim) - slice * width;
      __syncthreads();
      for (int which = 0; which < (forward ? 1 : 2) && (step == 0 || slices > 1); which++) matrix(ownsKeys, which, {work.head, work.first}).copyTo(s.own[which], slice);
      if (!forward && (ownsKeys || step == 0) && threadIdx.x < side) {
        const int query = min((ownsKeys ? at.y : work.first) + int(threadIdx.x), int(a.queries) - 1);
        s.saved[threadIdx.x] = a.saved[queryHead * a.queries + query], s.deltas[threadIdx.x] = a.deltaOf(queryHead, query);
      }
      const bool infiniteKey = matrix(!ownsKeys, 0, at).copyTo(s.streamed[0], slice);
      const bool infiniteValue = (!forward || left == 0) && matrix(!ownsKeys, 1, at).copyTo(s.streamed[1], slice);
      infinite = __syncthreads_or(forward ? infiniteValue : !ownsKeys && infiniteKey);
      addQK(p, s.own[0], s.streamed[0], min(depth, width));
      if (!forward) addQK(dP, s.own[1], s.streamed[1], min(depth, width));
    }

    unsigned seen = ~0u, dropped = 0;
    if (!whole.covers(at.y, Step)) {
#pragma unroll 1
      for (int e = 0; e < rows * columns; e += columns) {
        const int own = work.first + row + e / columns;
        const Span span = own < work.length(a) ? work.spanOf(a, queryHead / int(a.heads), own) : Span{};
#pragma unroll
        for (int j = 0; j < columns; j++) seen &= ~(unsigned(!span.has(at.y + lane + j * across)) << (e + j));
      }
    }
    A *scores = p[0], *dScores = dP[0];
    // The general way goes through memory, so that there is one copy of the masks' code.
    auto parked = [&](int e) -> A & { return s.weights[row + e / columns][lane + e % columns * across]; };
    auto kept = [&](int e, A x) { return dropped >> e & 1 ? 0 : x * A(a.dropout.factor); };
    if (a.dropout.seed.data) {
      const size_t origin = a.dropout.origin();
#pragma unroll 1
      for (int e = 0; e < rows * columns; e++) dropped |= unsigned(!a.dropout.keeps(origin, a.scoreAt(queryHead, positionOf(e).x, positionOf(e).y))) << e;
#pragma unroll
      for (int e = 0; e < rows * columns && !forward; e++) dScores[e] = kept(e, dScores[e]);
    }
    auto queryOf = [&](int e) { return ownsKeys ? lane + e % columns * across : row + e / columns; };
#pragma unroll
    for (int e = 0; e < rows * columns && !forward; e++) dScores[e] -= s.deltas[queryOf(e)];
    if (!forward && a.cap != 0 && !a.dScores) {
#pragma unroll
      for (int e = 0; e < rows * columns; e++) {
        const A t = tanhOf(scores[e] * A(a.scaleOverCap));
        dScores[e] *= 1 - t * t;
      }
    }
    if (a.general) {
#pragma unroll
      for (int e = 0; e < rows * columns; e++) parked(e) = scores[e];
#pragma unroll 1
      for (int e = 0; e < rows * columns; e++) {
        if (a.hide.data && a.hides(queryHead, positionOf(e).x, positionOf(e).y)) seen &= ~(1u << e);
        parked(e) = scoreOf(a, parked(e), queryHead, positionOf(e));
      }
#pragma unroll
      for (int e = 0; e < rows * columns; e++) scores[e] = parked(e);
    }
    const A factor = a.general ? 1 : rate;
#pragma unroll
    for (int e = 0; e < rows * columns; e++) {
      scores[e] = seen >> e & 1 ? product(scores[e], factor) : -infinity<A>();
      if (forward) continue;
      const Pair saved = s.saved[queryOf(e)];
      scores[e] = seen >> e & 1 ? pow2(scores[e] - saved.first - saved.second) : 0;
      dScores[e] = scores[e] != 0 ? scores[e] * dScores[e] : 0;
    }
    if (Wants == queryGrads && a.dScores && blockIdx.y == 0) {
#pragma unroll
      for (int e = 0; e < rows * columns; e++)
        if (seen >> e & 1) a.dScores[a.scoreAt(queryHead - a.firstHead, positionOf(e).x, positionOf(e).y)] = dScores[e];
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
    if (Wants != queryGrads && a.dropout.seed.data) {
#pragma unroll
      for (int e = 0; e < rows * columns; e++) scores[e] = kept(e, scores[e]);
    }
    if (Wants != queryGrads) addPV(forward ? sums : dValues, p, s.weights + row, s.streamed[1], forward && infinite);
    if (!forward) addPV(sums, dP, s.weights + row, s.streamed[0], !ownsKeys && infinite);
  }

  const HeadTensor &result = forward ? a.out : ownsKeys ? a.dk : a.dq;
  const int heads = ownsKeys ? a.keyHeads : a.heads;
#pragma unroll
  for (int i = 0; i < rows; i++) {
    const int own = work.first + row + i;
    const A sum = forward ? warpReduce(total[i], across, Add()) : 0;
    if (own >= work.length(a)) continue;
    const A factor = forward ? closeRow(a, work.head, own, top[i], sum, lane == 0 && blockIdx.y == 0) : A(a.scale);
    Stored *resultRow = result.rowOf(work.head, heads, own), *valueRow = a.dv.rowOf(work.head, heads, own);
#pragma unroll
    for (int j = 0; j < run; j++) {
      const int column = blockIdx.y * width + lane * run + j;
      if (column < result.dim && result.data) resultRow[column] = Stored(sums[i][j] * factor);
      if (column < a.dv.dim && ownsKeys && a.dv.data) valueRow[column] = Stored(dValues[i][j]);
    }
  }
}

// The short steps are for cards with little shared memory.
#define ATTEND_IN(name, wants, step)                                                                                   \
  extern "C" __global__ void __launch_bounds__(threads, 2) name(const __grid_constant__ AttentionArgs a) { attend(a, Work<wants, side, step>(a)); }
#define ATTEND(name, wants) ATTEND_IN(name, wants, width) ATTEND_IN(name##InShortSteps, wants, width / 2)

ATTEND(forward, outputs)
ATTEND(queryGrad, queryGrads)
ATTEND(keyValueGrad, keyGrads | valueGrads)

// forwardAgain follows the tensor cores, to which a hidden NaN in v is 0·NaN. It redoes the tiles that they spoiled.
extern "C" __global__ void __launch_bounds__(threads, 2) forwardAgain(const __grid_constant__ AttentionArgs a) {
  if constexpr (sizeof(Stored) < 8) {
    const int tiles = a.paddedQueries / side;
    const i64 all = a.headCount * tiles;
    const unsigned *spoiled = (const unsigned *)a.spoiled;
    bool any = false;
    for (i64 tile = blockIdx.x + threadIdx.x * gridDim.x; tile < all; tile += threads * gridDim.x) any |= spoiled[tile] != 0;
    if (!__syncthreads_or(any)) return;
    for (i64 tile = blockIdx.x; tile < all; tile += gridDim.x)
      if (spoiled[tile]) attend(a, Work<outputs, side, width / 2>(a, {int(tile / tiles), int(tile % tiles) * side}));
  }
}
