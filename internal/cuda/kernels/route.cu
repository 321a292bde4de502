// Top-k routing, as kernel.Route describes it.
// targets: float32:70 float64:70
#include "common.cuh"

MIRRORED struct RouteArgs {
  i64 tokens, experts, k;
  const Stored *scores;
  int *expert, *choice, *slot, *token, *load;
};

// choose gives a thread to each token.
extern "C" __global__ void choose(RouteArgs a) {
  const i64 token = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (token >= a.tokens) return;
  auto score = [&](int e) { return fmax(a.scores[token * a.experts + e], -infinity<Stored>()); };
  auto beats = [&](int e, int other) { return score(e) > score(other) || (score(e) == score(other) && e < other); };
  for (int j = 0, last = -1; j < a.k; j++) {
    int best = -1;
    for (int e = 0; e < a.experts; e++)
      if ((last < 0 || beats(last, e)) && (best < 0 || beats(e, best))) best = e;
    a.expert[token * a.k + j] = last = best;
    a.choice[token * a.k + j] = token * a.experts + best;
  }
}

// order gives a block to each expert.
extern "C" __global__ void order(RouteArgs a) {
  const i64 pairs = a.tokens * a.k, e = blockIdx.x;
  i64 first = 0;
  for (i64 i = threadIdx.x; i < pairs; i += blockDim.x) first += a.expert[i] < e;
  i64 next = first = blockReduce(first, i64(0), Add());
  for (i64 base = 0; base < pairs; base += blockDim.x) {
    const i64 i = base + threadIdx.x;
    const bool mine = i < pairs && a.expert[i] == e;
    const i64 slot = blockScan(mine, next);
    if (mine) a.slot[i] = slot, a.token[slot] = i / a.k;
  }
  if (threadIdx.x == 0) a.load[e] = next - first;
}
