// The length of a gradient.
#include "vectors.cuh"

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
