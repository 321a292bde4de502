// What the fastest attention kernels share. They are for compute capability 9.0, heads of up to VARIANT
// elements, and no options but bounds and sinks. As in "FlashAttention-3" (Shah and others, 2024), a block
// stays on its multiprocessor and draws one piece of work after another, and each warp group has one role.
// One thread, the producer, draws the work and loads its tiles; with each step's tiles it sends a Step.
#pragma once

#include "tiles.cuh"

constexpr int width = VARIANT;
constexpr bool narrow = width == 64;

MIRRORED constexpr int pipelineShared = 231424; // bytes

MIRRORED struct PipelineArgs {
  HeadMaps maps;
  AttentionArgs attention;
  float *partialSums; // of dq, 64×64 at a time
  int *turns;         // for each of those, the block of keys that may add to it
};

// Step is a tile of scores, of a head of queries.
struct alignas(16) Step {
  unsigned flags;
  int batch, head, keyHead, query, key; // the head of queries counts through the batch
  INLINE bool is(unsigned flag) const { return flags & flag; }
};

enum StepFlag : unsigned { stop = 1, firstOfWork = 2, lastOfWork = 4, beginsSum = 8, endsSum = 16, allVisible = 32 };

__device__ unsigned drawn;

// draw gives the next of count pieces of work, or at least count. Each block draws until it gets none,
// so the last draw of a launch leaves the counter at 0 for the next.
INLINE int draw(int count) { return atomicInc(&drawn, count + gridDim.x - 1); }

// Ring is the barriers of N buffers that are filled and emptied in turn. Its methods take the number of a use.
template <int N> struct Ring {
  Arrival full[N], empty[N];

  INLINE void open(int fillers, int emptiers) {
    for (int i = 0; i < N; i++) full[i].init(fillers), empty[i].init(emptiers);
  }
  INLINE void awaitFull(unsigned n) { full[n % N].wait(n / N % 2); }
  INLINE Arrival &awaitEmpty(unsigned n) { return empty[n % N].wait(~(n / N) % 2), full[n % N]; }
  // release is for each warp that empties.
  INLINE void release(unsigned n) {
    __syncwarp();
    if (threadIdx.x % 32 == 0) empty[n % N].arrive();
  }
};

// A role takes so many registers for each of its threads.
template <int Registers> INLINE void takeRegisters() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers)); }
template <int Registers> INLINE void keepRegisters() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers)); }

// sharedAs lays out the dynamic shared memory. With none that is static, it is aligned as the swizzle needs.
template <class Layout> INLINE Layout &sharedAs() {
  static_assert(sizeof(Layout) <= pipelineShared);
  extern __shared__ __align__(1024) char dynamicShared[];
  if (sharedAddress(dynamicShared) % 1024 != 0) __trap();
  return *(Layout *)dynamicShared;
}

// Tiles is room for Count of them, which are used in turn.
template <int Count, int Rows, int Columns = width> struct Tiles {
  static constexpr int bytes = Rows * Columns * 2;
  char memory[Count * bytes];
  INLINE SharedTile<Rows, Columns> operator[](unsigned n) const { return {sharedAddress(memory) + n % Count * bytes}; }
};

// prefetch brings a tile, which is one box tall, into the second-level cache.
template <int Rows> INLINE void prefetch(SharedTile<Rows, width>, GlobalTile from) {
#pragma unroll
  for (int j = 0; j < width; j += box)
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1,%2,%3,%4}];" ::"l"(&from.map), "r"(j), "r"(from.first), "r"(from.head), "r"(from.batch));
}

// rowInTile is the upper of a thread's two rows in the products of the first warp groups.
INLINE int rowInTile() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
