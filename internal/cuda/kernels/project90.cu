// The products of kernel.Project on compute capability 9.0. Two threads fill a ring of stages by TMA, with weights
// even before the earlier kernels have ended. Two warp groups multiply a box of weights each, as the left factor.
// targets: float16:90a bfloat16:90a
#include "argument.cuh"
#include "hopper.cuh"
#include "project.cuh"

MIRRORED constexpr int mostProjectStages = 16;
// The threads that multiply, and two warps that load. Any more warps work on the adapters.
MIRRORED constexpr int hopperProjectThreads = 320;
MIRRORED constexpr int hopperAdaptedThreads = 512;
// Kernels for more rows than this have no registers for more warps.
MIRRORED constexpr int mostRowsBesideAdapters = 64;

MIRRORED struct alignas(64) ProjectMaps {
  TensorMap x, weights[mostProjections];
};

MIRRORED struct HopperProjectArgs {
  ProjectMaps maps;
  ProjectArgs products;
  i64 stages;
  Stored *gated; // if set, a block has the same columns of both parts, and finishes them
};

constexpr int multipliers = 2 * 128;

template <int Rows, bool Transposed> INLINE void multiplyByRows(float (&d)[Rows / 2], i64 a, i64 b) {
  if constexpr (Rows == 8) {
    WGMMA(8, "{%0,%1,%2,%3}, %4, %5, 1, 1, 1, %6, 0", "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(b), "n"(int(Transposed)));
  } else if constexpr (Rows == 32) {
    WGMMA(32, "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, %16, %17, 1, 1, 1, %18, 0", EIGHT(0), EIGHT(8) : "l"(a), "l"(b), "n"(int(Transposed)));
  } else if constexpr (Rows == 64) {
    WGMMA(64, "{" NAMES_32 "}, %32, %33, 1, 1, 1, %34, 0", THIRTY_TWO(0) : "l"(a), "l"(b), "n"(int(Transposed)));
  } else if constexpr (Rows == 128) {
    WGMMA(128, "{" NAMES_64 "}, %64, %65, 1, 1, 1, %66, 0", THIRTY_TWO(0), THIRTY_TWO(32) : "l"(a), "l"(b), "n"(int(Transposed)));
  } else {
    multiplyAsync<!Transposed, true>(d, a, b);
  }
}

// settle keeps the compiler from moving a use of the sums across a wait for the products.
template <int N> INLINE void settle(float (&sums)[N]) {
#pragma unroll
  for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i])::"memory");
}

INLINE void syncMultipliers() { asm volatile("bar.sync 1, %0;" ::"n"(multipliers) : "memory"); }

// Signals say that a stage's weights or rows have arrived, or that it has been read.
struct Signals {
  Barrier weights[mostProjectStages], rows[mostProjectStages], empty[mostProjectStages];
  volatile bool started; // the earlier kernels have ended
};

__shared__ Signals signals;

// Turn goes round the ring.
struct Turn {
  int stage = 0, parity = 0;
  INLINE void next(int stages) {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
};

template <int Rows, bool Transposed> struct Block {
  static constexpr int stageBytes = 2 * boxBytes + Rows * box * 2;
  const HopperProjectArgs &h;
  const ProjectMaps &maps;
  const ProjectArgs &a;
  const Tile tile;
  const int steps, stages;
  char *ring;

  // These give the part and the first column of either box of weights.
  INLINE int partOf(int side) const { return h.gated ? side : tile.part; }
  INLINE int columnOf(int side) const { return h.gated ? tile.index * box : tile.firstColumn + side * box; }

  INLINE unsigned addressOf(Turn turn) const { return sharedAddress(ring) + turn.stage * stageBytes; }

  // loadWeights keeps only a few stages under way, and fewer while the earlier kernels run. Any more
  // would only lengthen the memory's queues, in which the loads of those wait too.
  INLINE void loadWeights() const {
    constexpr int window = 6, earlyWindow = 2;
    Turn turn, arrived;
    for (int step = 0, underWay = 0; step < steps; step++, underWay++, turn.next(stages)) {
      for (; underWay >= min(signals.started ? window : earlyWindow, stages); underWay--, arrived.next(stages))
        signals.weights[arrived.stage].wait(arrived.parity);
      if (step >= stages) signals.empty[turn.stage].wait(turn.parity ^ 1);
      const int k = tile.from + step * box;
      signals.weights[turn.stage].arriveExpecting(2 * boxBytes);
#pragma unroll
      for (int side = 0; side < 2; side++) {
        const int3 at = Transposed ? make_int3(columnOf(side), k, 0) : make_int3(k, columnOf(side), 0);
        loadBox(addressOf(turn) + side * boxBytes, maps.weights[partOf(side)], at, signals.weights[turn.stage], a.rows > Rows ? evictNormally : evictFirst);
      }
    }
  }

  INLINE void loadRows() const {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.x));
    awaitEarlier();
    signals.started = true;
    Turn turn;
    for (int step = 0; step < steps; step++, turn.next(stages)) {
      if (step >= stages) signals.empty[turn.stage].wait(turn.parity ^ 1);
      signals.rows[turn.stage].arriveExpecting(stageBytes - 2 * boxBytes);
      loadBox(addressOf(turn) + 2 * boxBytes, maps.x, make_int3(tile.from + step * box, tile.firstRow, 0), signals.rows[turn.stage]);
    }
  }

  // multiply needs no wait of its own for the earlier kernels, since the rows arrive only after that.
  INLINE void multiply(int side) const {
    const int lane = threadIdx.x % 32;
    float sums[Rows / 2] = {};
    Turn turn;
#pragma unroll 1
    for (int step = 0, previous = 0; step < steps; step++, previous = turn.stage, turn.next(stages)) {
      // A descriptor counts in 16 bytes, so adding to it steps along the depth.
      constexpr int along = 16 * 2 / 16, across = 16 * box * 2 / 16;
      const i64 weights = describe<!Transposed>(addressOf(turn) + side * boxBytes, 0), rows = describe<true>(addressOf(turn) + 2 * boxBytes, 0);
      signals.weights[turn.stage].wait(turn.parity);
      signals.rows[turn.stage].wait(turn.parity);
      settle(sums);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int k = 0; k < box / 16; k++) multiplyByRows<Rows, Transposed>(sums, weights + k * (Transposed ? across : along), rows + k * along);
      commitProducts();
      awaitEarlierProducts();
      if (step > 0 && lane == 0) signals.empty[previous].arrive();
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    settle(sums);
    const int firstColumn = threadIdx.x / 32 * 16 + lane / 4, firstRow = lane % 4 * 2;
    if (h.gated) return gate(sums, firstRow, firstColumn);
    const int rowsLeft = a.rows - tile.firstRow - firstRow, columnsLeft = tile.of.columns - tile.firstColumn - firstColumn, pitch = a.columns;
    float *to = tile.partials + (tile.firstRow + firstRow) * a.columns + tile.firstColumn + firstColumn;
#pragma unroll
    for (int i = 0; i < Rows / 2; i++) {
      const int row = i / 4 * 8 + i % 2, column = i / 2 % 2 * 8;
      if (row < rowsLeft && column < columnsLeft) to[i64(row) * pitch + column] = sums[i];
    }
  }

  // gate gives the bits of finishGated. The two warp groups meet in the memory of the ring.
  INLINE void gate(const float (&sums)[Rows / 2], int firstRow, int firstColumn) const {
    constexpr int pitch = 2 * box + 8, n = 4;
    Stored *rounded = (Stored *)ring;
    const i64 width = a.part[0].columns;
    syncMultipliers();
#pragma unroll
    for (int i = 0; i < Rows / 2; i++) rounded[(firstRow + i / 4 * 8 + i % 2) * pitch + firstColumn + i / 2 % 2 * 8] = Stored(sums[i]);
    syncMultipliers();
    const int column = threadIdx.x % (box / n) * n, rows = min(Rows, int(a.rows) - tile.firstRow);
    if (columnOf(0) + column >= width) return;
    for (int row = threadIdx.x / (box / n); row < rows; row += multipliers / (box / n)) {
      const Stored *both = rounded + row * pitch + column;
      write<n>(h.gated + (tile.firstRow + row) * width + columnOf(0) + column, swiGLU(read<n>(both), read<n>(both + box)));
    }
  }
};

template <int Rows, bool Transposed> INLINE void multiply(const HopperProjectArgs &h, const ProjectMaps &maps) {
  extern __shared__ char shared[];
  admitNext();
  const ProjectArgs &a = h.products;
  const Tile tile(a, Rows);
  char *ring = shared + -sharedAddress(shared) % 1024;
  const Block<Rows, Transposed> block = {h, maps, a, tile, ceilDiv(tile.to - tile.from, box), int(h.stages), ring};
  if (threadIdx.x < mostProjectStages) {
    signals.weights[threadIdx.x].init(1);
    signals.rows[threadIdx.x].init(1);
    signals.empty[threadIdx.x].init(multipliers / 32);
    if (threadIdx.x == 0) signals.started = false;
    fenceForCopies();
  }
  __syncthreads();
  constexpr int multiplying = multipliers / 32, loading = 2;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), extra = warp - multiplying - loading;
  if (warp < multiplying) {
    block.multiply(warp / 4);
    if (Rows > mostRowsBesideAdapters) shrink<vector>(a, warp, multiplying);
  } else if (extra < 0) {
    if (threadIdx.x == multipliers) block.loadWeights();
    if (threadIdx.x == multipliers + 32) block.loadRows();
  } else if (Rows <= mostRowsBesideAdapters) {
    shrink<vector>(a, extra, blockDim.x / 32 - multiplying - loading);
  }
}

#define MULTIPLY(name, Rows, Transposed)                                                                               \
  extern "C" __global__ void __launch_bounds__(Rows > mostRowsBesideAdapters ? hopperProjectThreads : hopperAdaptedThreads, Rows > 128 ? 1 : 2) \
      name##Rows(const __grid_constant__ HopperProjectArgs h) {                                                        \
    const ProjectMaps *maps;                                                                                            \
    FIND_ARGUMENT(maps, name##Rows);                                                                                   \
    multiply<Rows, Transposed>(h, *maps);                                                                              \
  }
#define BOTH_LAYOUTS(Rows) MULTIPLY(multiply, Rows, false) MULTIPLY(multiplyTransposed, Rows, true)
BOTH_LAYOUTS(8)
BOTH_LAYOUTS(32)
BOTH_LAYOUTS(64)
BOTH_LAYOUTS(128)
BOTH_LAYOUTS(256)
