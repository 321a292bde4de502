// Rotary embedding: its tables, and the turn itself. The tables are as in kernel.Rotate.
#include "vectors.cuh"

MIRRORED struct RotateArgs {
  i64 rows, width, pairs, interleaved, back;
  i64 rowsEach, positions; // of a sequence, in x and in the tables
  i64 heads, length;
  i64 xStrides[3], yStrides[3]; // as kernel.HeadStrides
  const Stored *x;
  const A *cosines, *sines;
  Stored *y;
};

// A thread takes two runs of N elements, which hold whole pairs or only elements that are kept.
template <int N> INLINE void rotate(const RotateArgs &a) {
  i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 j = takeRemainder(row, (a.width + 2 * N - 1) / (2 * N)) * N;
  if (row >= a.rows) return;
  const bool kept = j >= a.pairs, apart = !kept && !a.interleaved;
  const i64 first = apart ? j : 2 * j, second = apart ? j + a.pairs : min(2 * j + N, a.width - N);
  i64 batch = row;
  const i64 position = takeRemainder(batch, a.length), head = takeRemainder(batch, a.heads);
  const Stored *x = a.x + batch * a.xStrides[0] + head * a.xStrides[1] + position * a.xStrides[2];
  Stored *y = a.y + batch * a.yStrides[0] + head * a.yStrides[1] + position * a.yStrides[2];
  const Pack<Stored, N> runs[2] = {read<N>(x + first), read<N>(x + second)};
  if (kept) return write(y + first, runs[0]), write(y + second, runs[1]);

  i64 inSequence = takeRemainder(row, a.rowsEach);
  const i64 angles = (row * a.positions + takeRemainder(inSequence, a.positions)) * a.width;
  const A sign = a.back ? -1 : 1;
  A turned[2][N];
  if (N == 1 || apart) {
    const auto c = read<N>(a.cosines + angles + first), s = read<N>(a.sines + angles + second);
#pragma unroll
    for (int e = 0; e < N; e++) {
      turned[0][e] = runs[0].get(e) * c.get(e) - runs[1].get(e) * (sign * s.get(e));
      turned[1][e] = runs[1].get(e) * c.get(e) + runs[0].get(e) * (sign * s.get(e));
    }
  } else {
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const auto c = read<N>(a.cosines + angles + first + i * N), s = read<N>(a.sines + angles + first + i * N);
#pragma unroll
      for (int e = 0; e < N; e++) turned[i][e] = runs[i].get(e) * c.get(e) + runs[i].get((e ^ 1) % N) * (sign * s.get(e));
    }
  }
  write(y + first, Pack<Stored, N>::of(turned[0]));
  write(y + second, Pack<Stored, N>::of(turned[1]));
}

BOTH_WIDTHS(rotate, RotateArgs)

MIRRORED struct AnglesArgs {
  i64 rows, width, pairs, interleaved;
  double factor;
  Indices positions;
  const void *frequencies;
  i64 frequencyType;
  A *cosines, *sines;
  Fault *fault;
  i64 call;
};

// angles gives a thread to each pair, and to each element that is kept.
extern "C" __global__ void angles(const __grid_constant__ AnglesArgs a) {
  if (blockIdx.x == 0) {
    i64 negative = a.rows;
#pragma unroll 8
    for (i64 row = threadIdx.x; row < a.rows; row += blockDim.x) negative = a.positions[row] < 0 ? min(negative, row) : negative;
    reportFirst(negative, a.rows, a.positions, a.fault, a.call);
  }
  i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const i64 j = takeRemainder(row, a.width - a.pairs);
  if (row >= a.rows) return;
  A *cosines = a.cosines + row * a.width, *sines = a.sines + row * a.width;
  if (j >= a.pairs) {
    cosines[j + a.pairs] = 1, sines[j + a.pairs] = 0;
    return;
  }
  const double frequency = a.frequencyType == kernel::Float32 ? ((const float *)a.frequencies)[j] : ((const double *)a.frequencies)[j];
  const double position = a.positions[row], angle = __dmul_rn(position, frequency);
  double sine, cosine, lostSine, lostCosine;
  sincos(angle, &sine, &cosine);
  // What the product lost in rounding grows with the position, so turn by that too.
  sincos(fma(position, frequency, -angle), &lostSine, &lostCosine);
  const i64 first = a.interleaved ? 2 * j : j, second = a.interleaved ? 2 * j + 1 : j + a.pairs;
  const A turnedSine = a.factor * (sine * lostCosine + cosine * lostSine);
  cosines[first] = cosines[second] = a.factor * (cosine * lostCosine - sine * lostSine);
  sines[first] = -turnedSine, sines[second] = turnedSine;
}
