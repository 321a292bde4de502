// What the fastest attention kernels share. They are for compute capability 9.0, heads of up to VARIANT
// elements, and a positive scale. As in "FlashAttention-3" (Shah and others, 2024), a block
// stays on its multiprocessor and draws one piece of work after another, and each warp group has one role.
// One thread, the producer, draws the work and loads its tiles; with each step's tiles it sends a Step.
#pragma once

#include "cap.cuh"
#include "dropped.cuh"
#include "masktiles.cuh"
#include "ring.cuh"

constexpr int width = VARIANT;
constexpr bool narrow = width == 64;

MIRRORED constexpr int pipelineShared = 231424; // bytes

MIRRORED struct PipelineArgs {
  HeadMaps maps;
  AttentionArgs attention;
  MaskTiles visible, terms;
  float *partialSums; // of dq, 64×64 at a time
  int *turns;         // for each of those, the block of keys that may add to it
};

// A kernel is compiled for a set of these, since each takes registers even in a call that does without it.
enum Option : unsigned { hiding = 1, adding = 2, capping = 4, dropping = 8 };

// EACH_FORM gives define the name and the options of each form of a kernel. pipeline.go lists the same.
#define EACH_FORM(define, name)                                                                                        \
  define(name, 0) define(name##Masked, hiding) define(name##Added, hiding | adding) define(name##Capped, hiding | capping) \
  define(name##Dropped, hiding | dropping) define(name##General, hiding | adding | capping | dropping)

// Step is a tile of scores, of a head of queries.
struct alignas(16) Step {
  unsigned flags;
  int batch, head, keyHead, query, key; // the head of queries counts through the batch
  int terms;                            // their tile, if it adds any
  int turn;                             // in the backward pass, what the sums of dq must have reached
  INLINE bool is(unsigned flag) const { return flags & flag; }
};

enum StepFlag : unsigned { stop = 1, firstOfWork = 2, lastOfWork = 4, beginsSum = 8, endsSum = 16, allVisible = 32, hidesSome = 64, addsTerms = 128 };

__device__ unsigned drawn;

// draw gives the next of count pieces of work, or at least count. Each block draws until it gets none,
// so the last draw of a launch leaves the counter at 0 for the next.
INLINE int draw(int count) { return atomicInc(&drawn, count + gridDim.x - 1); }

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

// MaskStep is what the masks do to a step, as the producer finds it.
struct MaskStep {
  int visibleTile = 0, termsTile = 0;
  TileKind visible = unaffected, terms = unaffected;

  // The head is within the batch's entry, and the row and the column count tiles.
  template <unsigned Options> static INLINE MaskStep of(const PipelineArgs &f, int batch, int head, int row, int column) {
    MaskStep m;
    if (Options & hiding) m.visibleTile = f.visible.at(batch, head, row, column), m.visible = f.visible.kindOf(m.visibleTile);
    if (Options & adding) m.termsTile = f.terms.at(batch, head, row, column), m.terms = f.terms.kindOf(m.termsTile);
    return m;
  }
  INLINE unsigned flags() const { return (visible != unaffected ? hidesSome : 0u) | (terms != unaffected ? addsTerms : 0u); }
  INLINE int bytes() const { return visible != unaffected ? sizeof(Chosen[tileThreads]) : 0; }

  // load sends what is visible with a step's tiles, and the terms to the second-level cache.
  INLINE void load(const PipelineArgs &f, int columns, Arrival &full, Chosen *to) const {
    if (visible != unaffected) full.loadBytes(sharedAddress(to), f.visible.visible(visibleTile), bytes());
    if (terms != unaffected)
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(f.terms.terms(termsTile, columns)), "r"(f.terms.vectorsEach(columns) * tileThreads * 16));
  }
};
