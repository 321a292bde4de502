// The small steps around the backward pass of attention.
#include "attention.cuh"

constexpr int vector = 16 / sizeof(Stored);
typedef Pack<Stored, vector> Vector;

MIRRORED struct PrepareArgs {
  AttentionArgs attention;
  int *turns; // optional: so many to clear for each 64 queries
  i64 turnsEach;
};

// prepareRows gives eight threads to each two padded queries, which lie 32 apart.
extern "C" __global__ void __launch_bounds__(256) prepareRows(const __grid_constant__ PrepareArgs args) {
  const AttentionArgs &a = args.attention;
  const int tiles = a.paddedQueries / 64, head = blockIdx.x / tiles, first = blockIdx.x % tiles * 64 + threadIdx.x / 8, lane = threadIdx.x % 8;
  const int dim = a.out.dim, last = a.queries - 1;
  if (threadIdx.x < args.turnsEach) args.turns[blockIdx.x * args.turnsEach + threadIdx.x] = 0;
  const Stored *out[2], *dOut[2];
#pragma unroll
  for (int i = 0; i < 2; i++) out[i] = a.out.rowOf(head, a.heads, min(first + 32 * i, last)), dOut[i] = a.dOut.rowOf(head, a.heads, min(first + 32 * i, last));
  const int query = first + lane % 2 * 32;
  const i64 row = head * a.queries + min(query, last);
  const Pair saved = a.saved[row];
  A deltas[2] = {};
  if (dim % vector == 0 && (size_t(out[0]) | size_t(dOut[0]) | size_t(out[1]) | size_t(dOut[1])) % 16 == 0) {
    for (int j = lane; j < dim / vector; j += 8) {
      const Vector x[2] = {((const Vector *)out[0])[j], ((const Vector *)out[1])[j]}, y[2] = {((const Vector *)dOut[0])[j], ((const Vector *)dOut[1])[j]};
#pragma unroll
      for (int e = 0; e < 2 * vector; e++) deltas[e % 2] += x[e % 2].get(e / 2) * y[e % 2].get(e / 2);
    }
  } else {
    for (int j = lane; j < dim; j += 8) deltas[0] += A(out[0][j]) * A(dOut[0][j]), deltas[1] += A(out[1][j]) * A(dOut[1][j]);
  }
  deltas[0] = warpReduce(deltas[0], 8, Add()), deltas[1] = warpReduce(deltas[1], 8, Add());
  if (lane >= 2) return;
  Offsets &offsets = a.offsetsOf(head, query);
  const A shift = query <= last ? saved.first + saved.second : infinity<A>();
  offsets.shifts[query % 2] = shift;
  a.residueOf(head, query) = isinf(shift) ? 0 : saved.second - (shift - saved.first);
  offsets.deltas[query % 2] = query <= last ? (lane ? deltas[1] : deltas[0]) - (a.dLSE ? a.dLSE[row] : 0) : 0;
}

// finiteKeys copies k to dk, which is packed, a vector to a thread.
extern "C" __global__ void finiteKeys(const __grid_constant__ AttentionArgs a) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= a.keyBatch * a.keyHeads * a.keys * a.k.dim / vector) return;
  i64 rest = i;
  const int column = takeRemainder(rest, a.k.dim / vector), key = takeRemainder(rest, a.keys), head = takeRemainder(rest, a.keyHeads);
  ((Vector *)a.dk.data)[i] = madeFinite(((const Vector *)a.k.at(rest, head, key))[column]);
}

// ParameterGradArgs is for the gradient of the sinks, or of the bias.
MIRRORED struct ParameterGradArgs {
  AttentionArgs attention;
  A *grad;
  const A *terms; // for a bias, so many for each of the launch's heads
  i64 termsEach;
};

// sinkGrad gives a block to each sink, and sums −δ times its probability.
extern "C" __global__ void sinkGrad(const __grid_constant__ ParameterGradArgs args) {
  const AttentionArgs &a = args.attention;
  const A sink = inBase2(a.read(a.sinks, blockIdx.x, 0, 0));
  double sum = 0;
  for (i64 i = threadIdx.x; i < a.batch * a.queries; i += blockDim.x) {
    i64 batch = i;
    const i64 query = takeRemainder(batch, a.queries), head = batch * a.heads + blockIdx.x;
    const Pair saved = a.saved[head * a.queries + query];
    sum -= a.deltaOf(head, query) * pow2((sink == saved.first ? 0 : sink - saved.first) - saved.second);
  }
  sum = blockReduce(sum, 0.0, Add());
  if (threadIdx.x == 0) args.grad[blockIdx.x] = sum;
}

// addToBiasGrad gives a thread to each of a head's terms, which it adds for one head after another. Those of hidden scores are 0.
extern "C" __global__ void addToBiasGrad(const __grid_constant__ ParameterGradArgs args) {
  const AttentionArgs &a = args.attention;
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= args.termsEach) return;
  constexpr int batch = 4;
  for (int first = 0; first < a.headCount; first += batch) {
    A terms[batch];
#pragma unroll
    for (int n = 0; n < batch; n++) terms[n] = first + n < a.headCount ? args.terms[(first + n) * args.termsEach + i] : 0;
#pragma unroll
    for (int n = 0; n < batch; n++)
      if (terms[n] != 0) args.grad[a.maskAt(a.bias, a.firstHead + first + n, 0, 0) + i] += terms[n];
  }
}
