// The products of kernel.Project on tensor cores. The weights are the left factor of mma, so that 8 rows fill the right one.
// targets: float16:80 bfloat16:80
#include "ampere.cuh"
#include "project.cuh"

// A stage of the pipeline holds so much of the depth.
MIRRORED constexpr int stageDepth = 64;

constexpr int weightBytes = projectColumns * stageDepth * 2, stageVectors = stageDepth / 8;

template <bool Transposed> INLINE void loadWeights(const ProjectArgs &a, const Tile &tile, unsigned to, int from, bool readOnce) {
  constexpr int rowVectors = Transposed ? projectColumns / 8 : stageVectors;
#pragma unroll
  for (int j = 0; j < weightBytes / 16 / projectThreads; j++) {
    const int i = j * projectThreads + threadIdx.x, row = i / rowVectors, along = i % rowVectors * 8;
    const int column = tile.firstColumn + (Transposed ? along : row), k = from + (Transposed ? row : along);
    const bool present = column < tile.of.columns && k < tile.to;
    const Stored *source = tile.of.weights + (!present ? 0 : Transposed ? k * tile.of.columns + column : column * a.depth + k);
    if (readOnce) streamAsync(to + swizzled<rowVectors>(row, along / 8), source, present);
    else copyAsync(to + swizzled<rowVectors>(row, along / 8), source, present);
  }
}

template <int Rows> INLINE void loadRows(const ProjectArgs &a, const Tile &tile, unsigned to, int from) {
#pragma unroll
  for (int j = 0; j < ceilDiv(Rows * stageVectors, projectThreads); j++) {
    const int i = j * projectThreads + threadIdx.x, row = i / stageVectors, k = from + i % stageVectors * 8;
    const bool present = tile.firstRow + row < a.rows && k < tile.to;
    if (row < Rows) copyAsync(to + swizzled<stageVectors>(row, i % stageVectors), a.x + (present ? (tile.firstRow + row) * a.depth + k : 0), present);
  }
}

template <int Rows, int Stages, bool Transposed> INLINE void multiply(const ProjectArgs &a) {
  // A warp has some 16s of columns and some 8s of rows.
  constexpr int sixteens = Rows < 64 ? 1 : 2, eights = Rows / 8 / sixteens, stageBytes = weightBytes + Rows * stageDepth * 2;
  extern __shared__ __align__(128) char shared[];
  admitNext();
  const Tile tile(a, Rows);
  const int steps = ceilDiv(tile.to - tile.from, stageDepth), lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int firstColumn = warp / sixteens * sixteens * 16, firstRow = warp % sixteens * eights * 8;
  const auto stageOf = [&](int step) { return sharedAddress(shared) + step % Stages * stageBytes; };
  const auto startWeights = [&](int step) {
    if (step < steps) loadWeights<Transposed>(a, tile, stageOf(step), tile.from + step * stageDepth, Rows < 128);
  };
  const auto startRows = [&](int step) {
    if (step < steps) loadRows<Rows>(a, tile, stageOf(step) + weightBytes, tile.from + step * stageDepth);
    commitCopies();
  };
  for (int step = 0; step < Stages - 1; step++) startWeights(step);
  awaitEarlier();
  for (int step = 0; step < Stages - 1; step++) startRows(step);
  shrink<vector>(a, warp, projectThreads / 32);

  float sums[sixteens][eights][4] = {};
  for (int step = 0; step < steps; step++) {
    awaitCopies<Stages - 2>();
    __syncthreads();
    startWeights(step + Stages - 1);
    startRows(step + Stages - 1);
#pragma unroll
    for (int k = 0; k < stageVectors; k += 4) {
      unsigned left[sixteens][2][4];
#pragma unroll
      for (int i = 0; i < sixteens; i++)
#pragma unroll
        for (int half = 0; half < 2; half++) {
          const int column = firstColumn + 16 * i, deep = k + 2 * half + lane / 16;
          const unsigned at = Transposed ? swizzled<projectColumns / 8>(8 * deep + lane % 8, column / 8 + lane / 8 % 2)
                                         : swizzled<stageVectors>(column + lane % 16, deep);
          loadSquares<Transposed>(left[i][half], stageOf(step) + at);
        }
#pragma unroll
      for (int j = 0; j < eights; j++) {
        unsigned right[4];
        loadSquares<false>(right, stageOf(step) + weightBytes + swizzled<stageVectors>(firstRow + 8 * j + lane % 8, k + lane / 8));
#pragma unroll
        for (int half = 0; half < 2; half++)
#pragma unroll
          for (int i = 0; i < sixteens; i++) mma(sums[i][j], left[i][half], right[2 * half], right[2 * half + 1]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < sixteens; i++)
#pragma unroll
    for (int j = 0; j < eights; j++)
#pragma unroll
      for (int e = 0; e < 4; e++) tile.store(a, firstRow + 8 * j + lane % 4 * 2 + e % 2, firstColumn + 16 * i + e / 2 * 8 + lane / 4, sums[i][j][e]);
}

// The stages fill at most 96 KiB, which every card has, and which leaves room on Hopper for the next kernel's weights.
MIRRORED constexpr int projectShared = 98304;

#define MULTIPLY(name, Rows, Transposed)                                                                               \
  extern "C" __global__ void __launch_bounds__(projectThreads, 2) name##Rows(const __grid_constant__ ProjectArgs a) {  \
    multiply<Rows, projectShared / (weightBytes + Rows * stageDepth * 2), Transposed>(a);                              \
  }
#define BOTH_LAYOUTS(Rows) MULTIPLY(multiply, Rows, false) MULTIPLY(multiplyTransposed, Rows, true)
BOTH_LAYOUTS(8)
BOTH_LAYOUTS(32)
BOTH_LAYOUTS(64)
BOTH_LAYOUTS(128)
