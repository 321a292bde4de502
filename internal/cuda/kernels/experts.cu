// The steps of gated experts between their products, as kernel.GatedExperts describes them.
#include "experts.cuh"
#include "vectors.cuh"

MIRRORED struct ExpertArgs {
  i64 tokens, topK, width, hidden;
  const int *slot, *token;
  const Compute<Stored> *weights; // for each pair; combine may have none
  Stored *byToken, *bySlot;       // rows of width
  Stored *saved, *dSaved, *units; // for each slot
  Compute<Stored> *slotWeights, *dots, *dWeights;
  i64 dotsPerSlot;
};

// Place is the N elements of a thread, in a grid that has one for each of some rows.
template <int N> struct Place {
  i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x, column;
  INLINE explicit Place(i64 length) { column = takeRemainder(row, length / N) * N; }
};

template <int N> INLINE void spread(const ExpertArgs &a) {
  const Place<N> at(a.width);
  if (at.row >= a.tokens * a.topK) return;
  write(a.bySlot + at.row * a.width + at.column, read<N>(a.byToken + a.token[at.row] * a.width + at.column));
}

// combine adds up each token's slots, in the order of its pairs.
template <int N> INLINE void combine(const ExpertArgs &a) {
  const Place<N> at(a.width);
  if (at.row >= a.tokens) return;
  A sums[N] = {};
#pragma unroll 4
  for (i64 pair = at.row * a.topK; pair < (at.row + 1) * a.topK; pair++) {
    const Pack<Stored, N> terms = read<N>(a.bySlot + a.slot[pair] * a.width + at.column);
    const A weight = a.weights ? a.weights[pair] : 1;
#pragma unroll
    for (int e = 0; e < N; e++) sums[e] = fma(weight, terms.get(e), sums[e]);
  }
  write(a.byToken + at.row * a.width + at.column, Pack<Stored, N>::of(sums));
}

template <int N> INLINE void swiGLU(const ExpertArgs &a) {
  const Place<N> at(a.hidden);
  if (at.row >= a.tokens * a.topK) return;
  const Stored *saved = a.saved + at.row * 2 * a.hidden + at.column;
  const Pack<Stored, N> gate = read<N>(saved), up = read<N>(saved + a.hidden);
  A units[N];
#pragma unroll
  for (int e = 0; e < N; e++) units[e] = Gated(gate.get(e), up.get(e)).value;
  write(a.units + at.row * a.hidden + at.column, Pack<Stored, N>::of(units));
}

// swiGLUGrad gives a warp to each pair. It finds dy·Down in units, and leaves the weighted units there.
template <int N> INLINE void swiGLUGrad(const ExpertArgs &a) {
  const i64 pair = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (pair >= a.tokens * a.topK) return;
  const i64 first = a.slot[pair] * a.hidden;
  const A weight = a.weights[pair];
  A dot = 0;
  for (i64 j = threadIdx.x % 32 * N; j < a.hidden; j += 32 * N) {
    const i64 at = 2 * first + j;
    const Pack<Stored, N> gate = read<N>(a.saved + at), up = read<N>(a.saved + at + a.hidden), upstream = read<N>(a.units + first + j);
    A dGate[N], dUp[N], units[N];
#pragma unroll
    for (int e = 0; e < N; e++) {
      const Gated unit(gate.get(e), up.get(e));
      const A weighted = upstream.get(e) * weight;
      dot += upstream.get(e) * unit.value;
      dGate[e] = weighted * unit.byGate, dUp[e] = weighted * unit.byUp, units[e] = weight * unit.value;
    }
    write(a.dSaved + at, Pack<Stored, N>::of(dGate)), write(a.dSaved + at + a.hidden, Pack<Stored, N>::of(dUp));
    write(a.units + first + j, Pack<Stored, N>::of(units));
  }
  dot = warpReduce(dot, 32, Add());
  if (a.dWeights && threadIdx.x % 32 == 0) a.dWeights[pair] = dot;
}

BOTH_WIDTHS(spread, ExpertArgs)
BOTH_WIDTHS(combine, ExpertArgs)
BOTH_WIDTHS(swiGLU, ExpertArgs)
BOTH_WIDTHS(swiGLUGrad, ExpertArgs)

// The two kernels below give a thread to each pair, before and after hiddenGrad of experts90.cu, which knows only slots.

extern "C" __global__ void spreadWeights(const __grid_constant__ ExpertArgs a) {
  const i64 pair = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (pair < a.tokens * a.topK) a.slotWeights[a.slot[pair]] = a.weights[pair];
}

extern "C" __global__ void sumDots(const __grid_constant__ ExpertArgs a) {
  const i64 pair = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (pair >= a.tokens * a.topK) return;
  A sum = 0;
  for (int i = 0; i < a.dotsPerSlot; i++) sum += a.dots[a.slot[pair] * a.dotsPerSlot + i];
  a.dWeights[pair] = sum;
}
