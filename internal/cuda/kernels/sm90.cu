// Segment GEMM on compute capability 9.0, with both factors loaded by TMA.
// targets: float16:90a bfloat16:90a
#include "sm90.cuh"

MIRRORED struct HopperArgs {
  TensorMap a, b, c;
  SegmentArgs product;
};

template <Form F, int Blocks = 1> struct SegmentProduct {
  static constexpr Form form = F;
  static constexpr bool gathers = false;
  static constexpr int blocks = Blocks, columns = width;
  static constexpr int stepsPerChore = form == weightGrad ? 1 : 2; // a weight's gradient often has few steps
  const HopperArgs &h, &maps;

  INLINE void load(const Tile &t, unsigned stage, Barrier &full) const {
    full.arriveExpecting(bytesOfBoxes(t.rows) + bytesOfBoxes(t.columns));
#pragma unroll
    for (int j = 0; j < width / box; j++) loadRight<form, blocks>(stage + leftBytes, j, maps.b, t, full);
#pragma unroll
    for (int i = 0; i < groups; i++) {
      const int3 at = form == weightGrad ? inWindow(t.row + i * box, t.at, min(t.left, box)) : inWindow(t.at, t.row, t.rows, i * box);
      if (i * box < t.rows) loadBox(stage + i * boxBytes, maps.a, at, full);
    }
  }

  INLINE void feed(Tile t, Cursor<blocks> &cursor) const {
    for (; t.more(); t.advance(h.product.schedule, box), cursor.next()) {
      cursor.awaitEmpty();
      if (leadsWarp()) load(t, cursor.address(), cursor.full());
    }
  }

  INLINE void finish(const Sums &d, const Tile &t, Outbox &outbox) const {
    const int lane = threadIdx.x % 32;
    if (form == weightGrad && t.part >= 0) {
#pragma unroll
      for (int e = 0; e < width / 2; e++) put<Stored>(h.product, form, t, outbox.top + lane / 4 + e / 2 % 2 * 8, e / 4 * 8 + lane % 4 * 2 + e % 2, d[e]);
    }
    outbox.hold(d, t, t.part >= 0 ? height : outbox.top);
  }

  INLINE void doChore(Outbox &outbox) const { outbox.sendBox(maps.c, form); }
};

typedef SegmentProduct<weightGrad, 2> PairedWeightGrad;

HOPPER_KERNEL(byRowMajorProduct, HopperArgs, SegmentProduct<byRowMajor>)
HOPPER_KERNEL(byColumnMajorProduct, HopperArgs, SegmentProduct<byColumnMajor>)
HOPPER_KERNEL(weightGradProduct, HopperArgs, SegmentProduct<weightGrad>)
HOPPER_KERNEL(weightGradProductPaired, HopperArgs, PairedWeightGrad, __cluster_dims__(2, 1, 1))
