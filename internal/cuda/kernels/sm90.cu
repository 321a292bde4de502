// Segment GEMM on compute capability 9.0. Each SM keeps one block, in which one
// thread feeds a ring of stages through TMA, and two warp groups each multiply
// half of a tile with wgmma.
// targets: float16:90a bfloat16:90a
#include "hopper.cuh"
#include "segments.cuh"

constexpr int height = 2 * box, width = 4 * box, mostStages = 4, groups = height / box;
constexpr int stageBytes = (height + width) / box * boxBytes;

// A weight's gradient is often shallow, and its time then goes to writing. So it
// trades a stage for room to hold a whole tile while that is on its way out.
template <Form form> constexpr int stages = form == weightGrad ? 3 : mostStages;
template <Form form> constexpr int outgoingBoxes = form == weightGrad ? 4 : 2; // of each warp group

MIRRORED struct HopperArgs {
  TensorMap a, b, c;
  SegmentArgs product;
};

// The map of a matrix with segments has an axis for a window of height rows, and
// one for where the window ends. Starting within the window makes TMA itself
// read zeros, and write nothing, past the end of a segment.
INLINE int3 inWindow(int column, int row, int rows, int skipped = 0) { return {column, height - rows + skipped, row + rows}; }

template <Form form> struct Ring {
  int stage = 0, parity = 0;
  INLINE void next() {
    if (++stage == stages<form>) stage = 0, parity ^= 1;
  }
};

struct Shared {
  Barrier full[mostStages], empty[mostStages];
};

template <Form form> INLINE void feed(const HopperArgs &h, Tile t, Shared &s, unsigned memory, Ring<form> &ring) {
  const int down = ceilDiv(t.rows, box), across = ceilDiv(t.columns, box);
  for (; t.more(); t.advance(h.product.schedule, box), ring.next()) {
    const unsigned left = memory + ring.stage * stageBytes, right = left + groups * boxBytes;
    const int depth = min(t.left, box);
    Barrier &full = s.full[ring.stage];
    s.empty[ring.stage].wait(ring.parity ^ 1);
    full.arriveExpecting((down + across) * boxBytes);
    for (int j = 0; j < across; j++) {
      const int column = t.column + j * box;
      loadBox(right + j * boxBytes, h.b,
              form == weightGrad   ? inWindow(column, t.at, depth)
              : form == byRowMajor ? int3{column, t.at, t.weight}
                                   : int3{t.at, column, t.weight},
              full, form != weightGrad && t.alone ? evictFirst : evictNormally);
    }
    for (int i = 0; i < down; i++)
      loadBox(left + i * boxBytes, h.a, form == weightGrad ? inWindow(t.row + i * box, t.at, depth) : inWindow(t.at, t.row, t.rows, i * box), full);
  }
}

template <Form form> INLINE void sum(Sums &d, const Schedule &schedule, Tile t, Shared &s, unsigned memory, Ring<form> &ring, int group) {
  constexpr bool leftAlongK = form != weightGrad, rightAlongK = form == byColumnMajor;
  const bool signals = threadIdx.x % 32 == 0;
  int previous = -1;
  do { // a loop that might not run would make the assembler serialise the products
    const unsigned stage = memory + ring.stage * stageBytes;
    s.full[ring.stage].wait(ring.parity);
    beginProducts(d);
#pragma unroll
    for (int step = 0; step < box / 16; step++)
      multiplyAsync<leftAlongK, rightAlongK>(d, describe<leftAlongK>(stage + group * boxBytes, step), describe<rightAlongK>(stage + groups * boxBytes, step));
    commitProducts();
    awaitEarlierProducts();
    if (signals && previous >= 0) s.empty[previous].arrive();
    previous = ring.stage;
    t.advance(schedule, box), ring.next();
  } while (t.more());
  awaitProducts(d);
  if (signals) s.empty[previous].arrive();
}

// idle passes on the stages of a tile that has no rows for this warp group.
template <Form form> INLINE void idle(const Schedule &schedule, Tile t, Shared &s, Ring<form> &ring) {
  for (; t.more(); t.advance(schedule, box), ring.next()) {
    s.full[ring.stage].wait(ring.parity);
    __syncwarp();
    if (threadIdx.x % 32 == 0) s.empty[ring.stage].arrive();
  }
}

// store writes the sums a box at a time, through its boxes of shared memory by turns.
template <Form form> INLINE void store(const Sums &d, const HopperArgs &h, const Tile &t, unsigned boxes, int &turn, int group) {
  const int thread = threadIdx.x % 128, lane = thread % 32, top = thread / 32 * 16;
  if (form == weightGrad && t.part >= 0) {
#pragma unroll
    for (int e = 0; e < width / 2; e++)
      put(h.product, form, t, group * box + top + lane / 4 + e / 2 % 2 * 8, e / 4 * 8 + lane % 4 * 2 + e % 2, d[e]);
    return;
  }
#pragma unroll
  for (int j = 0; j < width / box; j++) {
    if (j * box >= t.columns) break;
    const unsigned staging = boxes + (turn = (turn + 1) % outgoingBoxes<form>) * boxBytes;
    if (thread == 0) awaitStores<outgoingBoxes<form> - 1>();
    syncWarpGroup(group);
#pragma unroll
    for (int pair = 0; pair < box / 16; pair++) {
      const int row = top + lane % 16, vector = pair * 2 + lane / 16;
      storeSquares(staging + row * 128 + (vector ^ row % 8) * 16, Pack<Stored, 8>::of(*(const float(*)[8])(d + j * box / 2 + pair * 8)).pairs);
    }
    fenceForCopies();
    syncWarpGroup(group);
    const int column = t.column + j * box;
    if (thread == 0)
      storeBox(h.c, form == weightGrad ? int3{column, t.row + group * box, t.weight} : inWindow(column, t.row, t.rows, group * box), staging);
  }
}

template <Form form> INLINE void multiply(const HopperArgs &h) {
  extern __shared__ int4 dynamicShared[];
  __shared__ Shared s;
  const unsigned memory = (sharedAddress(dynamicShared) + 1023) & ~1023u; // as the swizzle needs
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (threadIdx.x < mostStages) s.full[threadIdx.x].init(1), s.empty[threadIdx.x].init(groups * 4);
  fenceForCopies();
  __syncthreads();

  const SegmentArgs &a = h.product;
  const i64 tiles = tileCount<height, width>(a, form);
  Ring<form> ring;
  if (group == groups) {
    for (i64 i = blockIdx.x; threadIdx.x % 32 == 0 && i < tiles; i += gridDim.x)
      feed<form>(h, findTile<height, width>(a, form, i), s, memory, ring);
    return;
  }
  int turn = 0;
  for (i64 i = blockIdx.x; i < tiles; i += gridDim.x) {
    const Tile t = findTile<height, width>(a, form, i);
    if (!t.computed || group * box >= t.rows) {
      idle(a.schedule, t, s, ring);
      continue;
    }
    Sums d = {};
    if (form != weightGrad || t.more()) sum<form>(d, a.schedule, t, s, memory, ring, group);
    store<form>(d, h, t, memory + stages<form> * stageBytes + group * outgoingBoxes<form> * boxBytes, turn, group);
  }
  awaitStores<0>();
}

PRODUCT_KERNELS(HopperArgs, groups * 128 + 32, 1)
