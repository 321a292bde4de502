// Top-k routing, as kernel.Route describes it, and the counts that leave padding out.
// targets: float32:70 float64:70
#include "common.cuh"

MIRRORED struct RouteArgs {
  i64 tokens, experts, k, team;
  const Stored *scores;
  int *expert, *choice, *slot, *token, *load;
  const char *padding;
  Stored *weights;
};

struct Candidate {
  Stored score;
  int index;
  INLINE bool beats(Candidate other) const { return score > other.score || (score == other.score && index < other.index); }
};

INLINE Candidate nobody() { return {-infinity<Stored>(), INT_MAX}; }

INLINE Candidate candidateAt(const Stored *scores, int i) { return {fmax(scores[i], -infinity<Stored>()), i}; }

INLINE Candidate bestOfWarp(Candidate c, int lanes = 32) {
  for (int step = lanes / 2; step > 0; step /= 2) {
    const Candidate other{__shfl_xor_sync(~0u, c.score, step), __shfl_xor_sync(~0u, c.index, step)};
    if (other.beats(c)) c = other;
  }
  return c;
}

INLINE Candidate bestOfBlock(Candidate c) {
  __shared__ Candidate perWarp[32];
  c = bestOfWarp(c);
  __syncthreads();
  if (threadIdx.x % 32 == 0) perWarp[threadIdx.x / 32] = c;
  __syncthreads();
  return bestOfWarp(threadIdx.x % 32 < blockDim.x / 32 ? perWarp[threadIdx.x % 32] : nobody());
}

// bestAfter searches every step-th score from first on, for the best of those that last beats.
INLINE Candidate bestAfter(Candidate last, const Stored *scores, i64 first, i64 step, i64 count) {
  Candidate best = nobody();
#pragma unroll 4
  for (i64 i = first; i < count; i += step) {
    const Candidate c = candidateAt(scores, i);
    if (last.beats(c) && c.beats(best)) best = c;
  }
  return best;
}

INLINE void record(const RouteArgs &a, i64 token, int rank, int expert) {
  a.expert[token * a.k + rank] = expert, a.choice[token * a.k + rank] = token * a.experts + expert;
}

MIRRORED constexpr int scoresPerLane = 8;

// chooseByTeam holds a token's scores in the registers of a part of a warp.
extern "C" __global__ void chooseByTeam(RouteArgs a) {
  const int team = a.team, lane = threadIdx.x & (team - 1);
  const i64 token = (i64(blockIdx.x) * blockDim.x + threadIdx.x) >> (__ffs(team) - 1);
  Candidate held[scoresPerLane];
#pragma unroll
  for (int j = 0; j < scoresPerLane; j++) {
    const int i = j * team + lane;
    held[j] = token < a.tokens && i < a.experts ? candidateAt(a.scores + token * a.experts, i) : nobody();
  }
  for (int rank = 0; rank < a.k; rank++) {
    Candidate best = held[0];
#pragma unroll
    for (int j = 1; j < scoresPerLane; j++) best = held[j].beats(best) ? held[j] : best;
    best = bestOfWarp(best, team);
    if (lane == 0 && token < a.tokens) record(a, token, rank, best.index);
#pragma unroll
    for (int j = 0; j < scoresPerLane; j++) held[j] = held[j].index == best.index ? nobody() : held[j];
  }
}

// chooseByBlock deals a token's scores out to a block. Each thread offers its best. Only
// the scores of the thread whose offer was taken are searched again, by its whole warp.
extern "C" __global__ void __launch_bounds__(1024) chooseByBlock(RouteArgs a) {
  const int threads = blockDim.x, thread = threadIdx.x;
  const Stored *scores = a.scores + blockIdx.x * a.experts;
  Candidate offer = bestAfter({infinity<Stored>(), -1}, scores, thread, threads, a.experts);
  for (int rank = 0; rank < a.k; rank++) {
    const Candidate best = bestOfBlock(offer);
    const int owner = best.index % threads;
    if (thread / 32 != owner / 32) continue;
    const Candidate next = bestOfWarp(bestAfter(best, scores, owner + thread % 32 * threads, 32 * threads, a.experts));
    if (thread == owner) record(a, blockIdx.x, rank, best.index), offer = next;
  }
}

// order gives a block to each expert, and to each of its warps a run of the pairs.
extern "C" __global__ void __launch_bounds__(1024) order(RouteArgs a) {
  constexpr int ahead = 8;
  const int e = blockIdx.x, lane = threadIdx.x % 32;
  const i64 pairs = a.tokens * a.k, each = (pairs + blockDim.x - 1) / blockDim.x * 32;
  const i64 first = threadIdx.x / 32 * each, end = min(first + each, pairs);
  int lower = 0, own = 0;
#pragma unroll ahead
  for (i64 i = first + lane; i < end; i += 32) lower += a.expert[i] < e, own += a.expert[i] == e;
  const i64 start = blockReduce(lower, 0, Add());
  i64 total = start;
  int next = __shfl_sync(~0u, blockScan(own, total), 0);
  if (threadIdx.x == 0) a.load[e] = total - start;
  for (i64 base = first + lane; base - lane < end; base += 32 * ahead) {
    bool mine[ahead]; // loaded together, so that their latencies overlap
#pragma unroll
    for (int j = 0; j < ahead; j++) mine[j] = base + 32 * j < end && a.expert[base + 32 * j] == e;
#pragma unroll
    for (int j = 0; j < ahead; j++) {
      const unsigned all = __ballot_sync(~0u, mine[j]), pair = base + 32 * j;
      if (all == 0) continue;
      const int slot = next + __popc(all & ((1u << lane) - 1));
      if (mine[j]) a.slot[pair] = slot, a.token[slot] = pair / unsigned(a.k);
      next += __popc(all);
    }
  }
}

// expertLoad gives a block to each expert.
extern "C" __global__ void __launch_bounds__(1024) expertLoad(RouteArgs a) {
  int load = 0;
#pragma unroll 8
  for (i64 i = threadIdx.x; i < a.tokens * a.k; i += blockDim.x) load += a.expert[i] == blockIdx.x && !a.padding[unsigned(i) / unsigned(a.k)];
  load = blockReduce(load, 0, Add());
  if (threadIdx.x == 0) a.load[blockIdx.x] = load;
}

// meanWeights runs in one block.
extern "C" __global__ void __launch_bounds__(1024) meanWeights(RouteArgs a) {
  const auto isKept = [&](i64 token) { return !a.padding || !a.padding[token]; };
  i64 kept = 0;
  for (i64 i = threadIdx.x; i < a.tokens; i += blockDim.x) kept += isKept(i);
  kept = blockReduce(kept, i64(0), Add());
  for (i64 i = threadIdx.x; i < a.tokens; i += blockDim.x) a.weights[i] = isKept(i) ? 1 / Stored(kept) : 0;
}
