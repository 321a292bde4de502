// The small pieces of a transformer: rotary embedding, and a gradient's length.
#include "vectors.cuh"

// The tables are as in kernel.Rotate.
MIRRORED struct RotateArgs {
  i64 pairs, half, positions, back;
  const Stored *x;
  const A *cosines, *sines;
  Stored *y;
};

template <int N> INLINE void rotate(const RotateArgs &a) {
  i64 row = (i64(blockIdx.x) * blockDim.x + threadIdx.x) * N;
  if (row >= a.pairs) return;
  const i64 j = takeRemainder(row, a.half), at = row * 2 * a.half + j, angle = takeRemainder(row, a.positions) * 2 * a.half + j;
  const auto first = read<N>(a.x + at), second = read<N>(a.x + at + a.half);
  const auto c = read<N>(a.cosines + angle), s = read<N>(a.sines + angle + (a.back ? 0 : a.half));
  A y[2][N];
#pragma unroll
  for (int e = 0; e < N; e++) y[0][e] = first.get(e) * c.get(e) - second.get(e) * s.get(e), y[1][e] = second.get(e) * c.get(e) + first.get(e) * s.get(e);
  *(Pack<Stored, N> *)(a.y + at) = Pack<Stored, N>::of(y[0]), *(Pack<Stored, N> *)(a.y + at + a.half) = Pack<Stored, N>::of(y[1]);
}

BOTH_WIDTHS(rotate, RotateArgs)

MIRRORED constexpr int mostTensors = 60;

MIRRORED struct SquaresArgs {
  i64 count;
  double scale;
  double *partials; // one for each block
  const Stored *tensors[mostTensors];
  i64 lengths[mostTensors];
};

extern "C" __global__ void sumSquares(const __grid_constant__ SquaresArgs a) {
  double sum = 0;
  for (int t = 0; t < a.count; t++) {
#pragma unroll 8
    for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; i < a.lengths[t]; i += gridDim.x * blockDim.x) {
      const double x = a.scale * A(__ldg(a.tensors[t] + i));
      sum += x * x;
    }
  }
  sum = blockReduce(sum, 0.0, Add());
  if (threadIdx.x == 0) a.partials[blockIdx.x] = sum;
}
