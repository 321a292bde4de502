// Norms that hold a row in registers, so that each tensor passes through memory once.
//
// A team of whole warps shares a row, and each of its threads has V vectors of it. In the backward pass a team takes
// many rows, and a thread keeps the same columns, so it sums them as it goes. Every sum has a fixed order.
// The instructions take nearly as long as the memory, so an ordinary row's way has few branches and no division.
#include "norm.cuh"

// The largest blocks, for up to two, for three and for four vectors a thread.
MIRRORED constexpr int threadsHolding2 = 512;
MIRRORED constexpr int threadsHolding3 = 384;
MIRRORED constexpr int threadsHolding4 = 256;

__host__ __device__ constexpr int threadsFor(int vectors) { return vectors <= 2 ? threadsHolding2 : vectors == 3 ? threadsHolding3 : threadsHolding4; }

typedef Pack<Stored, vector> Vector;

constexpr int warpColumns = 32 * vector;

// eachElement calls f(v, e) for element e of each vector v.
template <int V, class F> INLINE void eachElement(F f) {
#pragma unroll
  for (int v = 0; v < V; v++) {
#pragma unroll
    for (int e = 0; e < vector; e++) f(v, e);
  }
}

// Team is a thread's place in its team. A block is one team, or teams of one warp, or, if Named, any teams, each with a barrier of its own.
template <int V, bool Named> struct Team {
  static constexpr int mostWarps = threadsHolding2 / 32, mostSums = 2;
  const int size, index, lane;
  const int column; // of the thread's first vector; a warp's are adjacent
  const int room;   // the columns from there to the end of the row
  const A share;    // of each element in a mean
  A *ofWarps;       // the team's slots: one for each warp, in each of two buffers, for each sum
  int buffer = 0;

  INLINE Team(const NormArgs &a, int index)
      : size(a.team), index(index), lane(threadIdx.x - index * size), column(lane / 32 * V * warpColumns + lane % 32 * vector),
        room(int(a.width) - column), share(a.share) {
    __shared__ Pack<A, 4> memory[mostWarps / 2][2 * mostSums * mostWarps / 4];
    // Slots are read four at a time, so those that no warp writes are 0.
    ofWarps = (A *)memory[size > 32 ? index : 0];
    if (size > 32 && lane >= size / 32 && lane < mostWarps) {
#pragma unroll
      for (int i = 0; i < 2 * mostSums; i++) ofWarps[i * mostWarps + lane] = 0;
    }
  }

  INLINE bool has(int v) const { return v * warpColumns < room; }

  // These take the address of the thread's first vector. What lies past the end of the row reads as 0.
  template <class T> INLINE Pack<T, vector> load(const T *own, int v) const {
    Pack<T, vector> held = {};
    if (has(v)) held = read<vector>(own + v * warpColumns);
    return held;
  }
  template <class T> INLINE void load(Pack<T, vector> (&held)[V], const T *own) const {
#pragma unroll
    for (int v = 0; v < V; v++) held[v] = load(own, v);
  }
  INLINE void store(Stored *own, int v, Vector held) const {
    if (has(v)) write(own + v * warpColumns, held);
  }
  INLINE void prefetch(const Stored *own) const {
#pragma unroll
    for (int v = 0; v < V; v++) {
      if (has(v)) asm volatile("prefetch.global.L2 [%0];" ::"l"(own + v * warpColumns));
    }
  }

  // sum adds term(v, e) over the thread's elements of the row.
  template <class F> INLINE A sum(F term) const {
    A total = 0;
#pragma unroll
    for (int v = 0; v < V; v++) {
      A part = term(v, 0);
#pragma unroll
      for (int e = 1; e < vector; e++) part += term(v, e);
      total += has(v) ? part : 0;
    }
    return total;
  }

  // average turns each thread's sums into the row's means. Calls take the buffers by turns, so that one barrier is enough.
  template <int N> INLINE void average(A (&sums)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) sums[i] = warpReduce(sums[i], 32, Add());
    if (size > 32) {
      buffer ^= mostSums * mostWarps;
      A *const ours = ofWarps + buffer;
#pragma unroll
      for (int i = 0; i < N; i++) {
        if (lane % 32 == 0) ours[i * mostWarps + unsigned(lane) / 32] = sums[i];
      }
      if (Named) asm volatile("bar.sync %0, %1;" ::"r"(index + 1), "r"(size) : "memory");
      else __syncthreads();
      auto four = [&](int i, int first) {
        const auto p = read<4>(ours + i * mostWarps + first);
        return (p.get(0) + p.get(1)) + (p.get(2) + p.get(3));
      };
#pragma unroll
      for (int i = 0; i < N; i++) sums[i] = four(i, 0);
      if (size > 128) {
#pragma unroll
        for (int i = 0; i < N; i++) sums[i] += size > 256 ? four(i, 4) + (four(i, 8) + four(i, 12)) : four(i, 4);
      }
    }
#pragma unroll
    for (int i = 0; i < N; i++) sums[i] *= share;
  }
  template <class F> INLINE A mean(F term) {
    A sums[] = {sum(term)};
    average(sums);
    return sums[0];
  }
};

// HeldRow is a thread's share of a row of x, and the row's first element.
template <int V, bool Named> struct HeldRow {
  Team<V, Named> &team;
  Vector x[V];
  Pack<Stored, 1> head;

  INLINE HeldRow(Team<V, Named> &team, const Stored *own) : team(team), head(read<1>(own - team.column)) { team.load(x, own); }
  INLINE A first() const { return head.get(0); }
  template <class F> INLINE A meanOfX(F f) {
    return team.mean([&](int v, int e) { return f(x[v].get(e)); });
  }
  // normaliseAny is the slower way, for a row that is not ordinary. It returns what x was multiplied by.
  INLINE A normaliseAny(A (&n)[V][vector], const NormArgs &a) {
    const Moments m = momentsOf(*this, a);
    eachElement<V>([&](int v, int e) { n[v][e] = m.normalised(x[v].get(e)); });
    return m.rate * m.scale;
  }
};

// An ordinary row's mean square is so far from the ends of the range that products with its elements need no rescue either.
INLINE bool isOrdinary(A square) { return square >= A(0x1p-30) && square <= A(0x1p30); }

// inverseRoot takes an ordinary square. In float32 it adds a step of Newton's method to the hardware's estimate.
INLINE float inverseRoot(float square) {
  float r;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(square));
  return fmaf(0.5f * r, fmaf(-square * r, r, 1), r);
}
INLINE double inverseRoot(double square) { return 1 / sqrt(square); }

template <int V> INLINE void normalise(const NormArgs &a) {
  const bool ofOneWarp = a.team == 32;
  Team<V, false> team(a, ofOneWarp ? threadIdx.x / 32 : 0);
  const i64 index = i64(blockIdx.x) * (ofOneWarp ? blockDim.x / 32 : 1) + team.index, own = index * a.width + team.column;
  if (index >= a.rows) return;
  HeldRow<V, false> row(team, (a.addends[0] ? a.addends[0] : a.x) + own);
  if (a.addends[0]) {
    const HeldRow<V, false> other(team, a.addends[1] + own);
#pragma unroll
    for (int v = 0; v < V; v++) row.x[v] = added(row.x[v], other.x[v]);
    row.head = added(row.head, other.head);
  }

  A n[V][vector];
  eachElement<V>([&](int v, int e) { n[v][e] = row.x[v].get(e); });
  if (a.centred) {
    eachElement<V>([&](int v, int e) { n[v][e] -= row.first(); });
    const A mean = team.mean([&](int v, int e) { return n[v][e]; });
    eachElement<V>([&](int v, int e) { n[v][e] -= mean; });
  }
  if (a.addends[0]) { // only now has every thread read the addends' first elements, which the sum may replace
#pragma unroll
    for (int v = 0; v < V; v++) team.store(a.x + own, v, row.x[v]);
  }
  const A square = team.mean([&](int v, int e) { return n[v][e] * n[v][e]; }) + A(a.epsilon);
  if (isOrdinary(square)) {
    const A rate = inverseRoot(square);
    eachElement<V>([&](int v, int e) { n[v][e] *= rate; });
  } else {
    team.load(row.x, (const Stored *)a.x + own); // again, so that it need not stay in registers
    row.normaliseAny(n, a);
  }

#pragma unroll
  for (int v = 0; v < V; v++) {
    if (!team.has(v)) break;
    const int column = team.column + v * warpColumns;
    const auto gain = read<vector>(a.gain + column), bias = a.bias ? read<vector>(a.bias + column) : Pack<A, vector>();
#pragma unroll
    for (int e = 0; e < vector; e++) n[v][e] = fma(n[v][e], gain.get(e), bias.get(e));
    team.store(a.out + own, v, Vector::of(n[v]));
  }
}

// storePartials adds up the column sums of a block's teams, as the block's part of one total. ofThreads is shared memory, a vector for each thread.
template <int V> INLINE void storePartials(const NormArgs &a, int total, const A (&sums)[V][vector], A *ofThreads) {
  const unsigned ofTeam = a.team * vector;
  A *const part = a.partials + (i64(total) * gridDim.x + blockIdx.x) * a.width;
#pragma unroll
  for (int v = 0; v < V; v++) {
    __syncthreads();
#pragma unroll
    for (int e = 0; e < vector; e++) ofThreads[threadIdx.x * vector + e] = sums[v][e];
    __syncthreads();
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < ofTeam; i += blockDim.x) {
      A sum = 0;
#pragma unroll 1
      for (unsigned at = i; at < blockDim.x * vector; at += ofTeam) sum += ofThreads[at];
      const int column = (i / warpColumns * V + v) * warpColumns + i % warpColumns;
      if (column < a.width) part[column] = sum;
    }
  }
}

// With g = dy·gain and n the normalised x, dx = (g − mean g − n·mean(g·n))·rate.
template <int V> INLINE void normaliseGrad(const NormArgs &a) {
  // The shuffle tells the compiler that a warp branches as one.
  Team<V, true> team(a, __shfl_sync(~0u, threadIdx.x / unsigned(a.team), 0));
  const i64 teams = blockDim.x / team.size, step = gridDim.x * teams * a.width, end = a.rows * a.width + team.column;
  const A epsilon = a.epsilon;
  A dGain[V][vector] = {}, dBias[V][vector] = {};
  // Registers are too few for the sums of dx, so each thread has them in shared memory, in pieces of 16 bytes.
  constexpr int piece = 16 / sizeof(A), pieces = vector / piece;
  __shared__ Pack<A, piece> shared[V * pieces][threadsFor(V)];
  auto dxSum = [&](int v, int e) -> Pack<A, piece> & { return shared[v * pieces + e / piece][threadIdx.x]; };
  eachElement<V>([&](int v, int e) { dxSum(v, e).at[e % piece] = 0; });

  for (i64 own = (blockIdx.x * teams + team.index) * a.width + team.column; own < end; own += step) {
    const HeldRow<V, true> row(team, a.x + own);
    Vector dy[V];
    Pack<A, vector> gain[V];
    team.load(dy, a.dy + own);
    team.load(gain, a.gain + team.column);
    // Registers are too few to hold the next row as well, so it waits in the cache.
    if (own + step < end) {
      team.prefetch(a.x + own + step);
      team.prefetch(a.dy + own + step);
      if (a.residual) team.prefetch(a.residual + own + step);
    }

    A n[V][vector], g[V][vector], meanG = 0;
    eachElement<V>([&](int v, int e) {
      n[v][e] = row.x[v].get(e);
      g[v][e] = dy[v].get(e) * gain[v].get(e);
      dBias[v][e] += dy[v].get(e);
    });
    if (a.centred) {
      eachElement<V>([&](int v, int e) { n[v][e] -= row.first(); });
      A means[] = {team.sum([&](int v, int e) { return n[v][e]; }), team.sum([&](int v, int e) { return g[v][e]; })};
      team.average(means);
      eachElement<V>([&](int v, int e) { n[v][e] -= means[0]; });
      meanG = means[1];
    }
    A means[] = {team.sum([&](int v, int e) { return n[v][e] * n[v][e]; }), team.sum([&](int v, int e) { return g[v][e] * n[v][e]; })};
    Vector residual[V] = {};
    if (a.residual) team.load(residual, a.residual + own);
    team.average(means);
    const A square = means[0] + epsilon;
    A rate, meanGN;
    if (isOrdinary(square) && isfinite(means[1])) {
      rate = inverseRoot(square);
      meanGN = means[1] * rate;
      eachElement<V>([&](int v, int e) { n[v][e] *= rate; });
    } else {
      rate = HeldRow<V, true>(team, a.x + own).normaliseAny(n, a);
      meanGN = team.mean([&](int v, int e) { return g[v][e] * n[v][e]; });
    }

    Vector dx[V];
#pragma unroll
    for (int v = 0; v < V; v++) {
#pragma unroll
      for (int e = 0; e < vector; e++) {
        dGain[v][e] = fma(dy[v].get(e), n[v][e], dGain[v][e]);
        g[v][e] = fma(-n[v][e], meanGN, g[v][e] - meanG) * rate;
      }
      dx[v] = Vector::of(g[v]);
    }
    if (a.residual) {
#pragma unroll
      for (int v = 0; v < V; v++) dx[v] = added(dx[v], residual[v]);
    }
    if (a.out) {
#pragma unroll
      for (int v = 0; v < V; v++) team.store(a.out + own, v, dx[v]);
    }
    if (!a.sumsDX) continue;
    eachElement<V>([&](int v, int first) {
      if (first % piece != 0) return;
      Pack<A, piece> sums = dxSum(v, first);
#pragma unroll
      for (int e = 0; e < piece; e++) sums.at[e] = addAlone(sums.at[e], dx[v].get(first + e));
      dxSum(v, first) = sums;
    });
  }

  A ofDX[V][vector];
  eachElement<V>([&](int v, int e) { ofDX[v][e] = dxSum(v, e).get(e % piece); });
  storePartials(a, 0, dGain, (A *)shared);
  storePartials(a, 1, dBias, (A *)shared);
  if (a.sumsDX) storePartials(a, 2, ofDX, (A *)shared);
}

#define FORWARD(V)                                                                                                     \
  extern "C" __global__ void __launch_bounds__(threadsFor(V), V < 4 ? 2 : 3) normalise##V(const __grid_constant__ NormArgs a) { normalise<V>(a); }
#define BACKWARD(V)                                                                                                    \
  extern "C" __global__ void __launch_bounds__(threadsFor(V), 1) normaliseGrad##V(const __grid_constant__ NormArgs a) { normaliseGrad<V>(a); }

FORWARD(1)
FORWARD(2)
FORWARD(3)
FORWARD(4)
BACKWARD(1)
BACKWARD(2)
