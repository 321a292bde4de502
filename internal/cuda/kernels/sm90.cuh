// The loop of a segment product on compute capability 9.0. Each SM keeps one block, in which a warp group of producers
// feeds a ring of stages, and two of consumers each multiply half of a tile with wgmma. A finished tile is only rounded
// into other registers. Its epilogue is cut into chores, which are done between the steps of the next tile, while the tensor cores work.
#pragma once

#include <initializer_list>

#include "argument.cuh"
#include "copies.cuh"
#include "ring.cuh"
#include "segments.cuh"

constexpr int height = 2 * box, width = 4 * box, stages = 4, groups = height / box, consumers = groups * 128;
constexpr int leftBytes = groups * boxBytes, stageBytes = (height + width) / box * boxBytes;

// A slice is the rows of a box that one warp holds. A thread has slicePairs pairs of its elements.
MIRRORED constexpr int sliceRows = 16;
constexpr int sliceBytes = sliceRows * box * 2, slicePairs = sliceRows * box / 2 / 32;

// leadsWarp is true in one lane, always the same. The whole warp must call it. Under any other
// condition, the assembler would put each TMA instruction in a loop over the lanes.
INLINE bool leadsWarp() {
  unsigned leads;
  asm volatile("{ .reg .pred p;\nelect.sync _|p, -1;\nselp.u32 %0, 1, 0, p; }" : "=r"(leads));
  return leads;
}

// placeInSlice is where a lane points ldmatrix and stmatrix, for the part-th 16 columns.
INLINE unsigned placeInSlice(int part) {
  const int lane = threadIdx.x % 32, row = lane % 16, vector = part * 2 + lane / 16;
  return row * 128 + (vector ^ row % 8) * 16;
}

// The map of a matrix with segments has an axis for a window of height rows, and
// one for where the window ends. Starting within the window makes TMA itself
// read zeros, and write nothing, past the end of a segment.
INLINE int3 inWindow(int column, int row, int rows, int skipped = 0) { return {column, height - rows + skipped, row + rows}; }

// Cursor is one thread's place in a ring of stages, which producers fill and whole warps release, in each of Blocks blocks.
template <int Blocks = 1> struct Cursor {
  Ring<stages> &ring;
  unsigned memory, use = 0;

  INLINE int stage() const { return use % stages; }
  INLINE unsigned address() const { return memory + stage() * stageBytes; }
  INLINE Barrier &full() const { return ring.full[stage()]; }
  INLINE void awaitEmpty() const { ring.awaitEmpty(use); }
  INLINE void awaitFull() const { ring.awaitFull(use); }
  INLINE void next() { use++; }
  INLINE void releasePrevious() const { ring.release<Blocks>(use - 1); }
  // pass gives up a stage that this warp has read, or has no use for.
  INLINE void pass() { next(), releasePrevious(); }
};

// Job is a tile, with the number of stages that its sum takes. That is −1 when there are no more tiles.
struct Job : Tile {
  int steps;
};

// JobQueue hands each job to every warp of a block. One thread finds them, so that the tensor cores need not wait for that.
template <class Product> struct JobQueue {
  static constexpr int blocks = Product::blocks;
  Cursor<> cursor;
  Job *jobs;
  unsigned upcoming = blockIdx.x / blocks;

  INLINE void push(const SegmentArgs &a) {
    const unsigned count = tileCount<blocks * height, Product::columns>(a, Product::form);
    Job job;
    for (job.computed = false; !job.computed && upcoming < count;) {
      (Tile &)job = findTile<blocks * height, Product::columns>(a, Product::form, upcoming);
      // A block takes whichever tile is next, but those of a cluster must agree. The counter ends at 0, ready for another product.
      upcoming = gridDim.x / blocks + (blocks > 1 ? upcoming : atomicInc(a.schedule.tilesTaken, count - 1));
    }
    if (blocks > 1) {
      const int upper = min(job.rows, height), rank = blockIdx.x % blocks;
      job.row += rank * upper, job.rows = rank ? job.rows - upper : upper;
    }
    job.steps = job.computed ? 0 : -1;
    for (Tile run = job; job.computed && run.more(); run.advance(a.schedule, run.left)) job.steps += ceilDiv(run.left, box);
    cursor.awaitEmpty();
    jobs[cursor.stage()] = job;
    cursor.full().arrive();
  }

  // pop shuffles each number, which tells the assembler that a warp agrees on it. The descriptors of wgmma need that to be cheap.
  INLINE Job pop() {
    cursor.awaitFull();
    Job job = jobs[cursor.stage()];
    for (int *n : {&job.steps, &job.at, &job.left, &job.following, &job.weight, &job.part, &job.row, &job.rows, &job.column, &job.columns})
      *n = __shfl_sync(~0u, *n, 0);
    cursor.pass();
    return job;
  }
};

// loadRight starts the load of the right factor's j-th box, if the tile has one. The blocks of a cluster each load half for both.
template <Form form, int Blocks = 1> INLINE void loadRight(unsigned boxes, int j, const TensorMap &map, const Tile &t, Barrier &full) {
  if (j * box >= t.columns || j % Blocks != blockIdx.x % Blocks) return;
  const int column = t.column + j * box;
  const int3 at = form == weightGrad   ? inWindow(column, t.at, min(t.left, box))
                  : form == byRowMajor ? int3{column, t.at, t.weight}
                                       : int3{t.at, column, t.weight};
  if (Blocks == 1) return loadBox(boxes + j * boxBytes, map, at, full);
  loadBoxForBoth(boxes + j * boxBytes, map, at, full);
}

INLINE int bytesOfBoxes(int side) { return ceilDiv(side, box) * boxBytes; }

// Outbox is a warp's rows of a finished tile, and the two slices of shared memory through which they leave.
struct Outbox {
  unsigned memory;
  int top; // of the warp's rows, within a tile
  Tile t;  // what is left of it
  unsigned held[width / box * slicePairs];
  int sent = 0, phase = 0; // the boxes that have gone, and the chores that the next has had
  int turn = 0;            // the slice that was used last

  INLINE bool hasChores() const { return t.columns > 0; }

  // hold keeps nothing if the tile ends above the row first.
  INLINE void hold(const Sums &d, const Tile &finished, int first) {
    t = finished, sent = 0;
    if (first >= t.rows) t.columns = 0;
#pragma unroll
    for (int i = 0; i < width / 4; i++) held[i] = Pack<Stored, 2>::of({d[2 * i], d[2 * i + 1]}).pairs[0];
  }

  INLINE void nextBox() { t.column += box, t.columns -= box, sent++, phase = 0; }

  // heldAt is held[first + index·Stride], for an index below Count. Registers can only be indexed by constants.
  template <int Stride, int Count> INLINE unsigned heldAt(int first, int index) const {
    unsigned pair = held[first];
#pragma unroll
    for (int i = 1; i < Count; i++) pair = index == i ? held[first + i * Stride] : pair;
    return pair;
  }

  INLINE unsigned pairOfSlice(int i) const { return heldAt<slicePairs, width / box>(i, sent); }

  // sliceAt is where the first slice lies in the result of a product.
  INLINE int3 sliceAt(Form form) const { return form == weightGrad ? int3{t.column, t.row + top, t.weight} : inWindow(t.column, t.row, t.rows, top); }

  // send takes a function that gives each of a thread's pairs.
  template <class F> INLINE void send(F pair, const TensorMap &map, int3 at) {
    turn ^= 1;
    const unsigned slice = memory + turn * sliceBytes;
    awaitStores<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < slicePairs; i += 4) storeSquares(slice + placeInSlice(i / 4), {pair(i), pair(i + 1), pair(i + 2), pair(i + 3)});
    fenceForCopies();
    __syncwarp();
    if (leadsWarp()) storeBox(map, at, slice);
  }

  INLINE void sendBox(const TensorMap &map, Form form) {
    send([&](int i) { return pairOfSlice(i); }, map, sliceAt(form));
    nextBox();
  }
};

template <class Product> INLINE void sum(Sums &d, int steps, Cursor<Product::blocks> &cursor, int group, Product &product, Outbox &outbox) {
  constexpr bool leftAlongK = Product::form != weightGrad, rightAlongK = Product::form == byColumnMajor;
  constexpr unsigned period = Product::stepsPerChore;
  bool first = true;
#pragma unroll 1
  do { // a loop that might not run would make the assembler serialise the products
    const i64 left = describe<leftAlongK>(cursor.address() + group * boxBytes, 0), right = describe<rightAlongK>(cursor.address() + leftBytes, 0);
    cursor.awaitFull();
    beginProducts(d);
#pragma unroll
    for (int k = 0; k < box; k += 16) // a descriptor counts in 16 bytes
      multiplyAsync<leftAlongK, rightAlongK>(d, left + (leftAlongK ? k / 8 : k * 8), right + (rightAlongK ? k / 8 : k * 8));
    commitProducts();
    awaitEarlierProducts();
    if (!first) cursor.releasePrevious();
    first = false, cursor.next();
    if (outbox.hasChores() && (steps + group * period / 2) % period == 0) product.doChore(outbox);
  } while (--steps > 0);
  awaitProducts(d);
  cursor.releasePrevious();
}

template <class Product> INLINE void consume(Product &product, Cursor<Product::blocks> &cursor, JobQueue<Product> &queue) {
  const int warp = warpIndex(), group = warp / 4;
  Outbox outbox{cursor.memory + stages * stageBytes + warp * 2 * sliceBytes, warp * sliceRows};
  while (true) {
    const Job job = queue.pop();
    Sums d = {};
    if (job.steps > 0 && group * box < job.rows) {
      sum(d, job.steps, cursor, group, product, outbox);
    } else {
      for (int step = 0; step < job.steps; step++) cursor.awaitFull(), cursor.pass();
    }
    while (outbox.hasChores()) product.doChore(outbox);
    if (job.steps < 0) break;
    product.finish(d, job, outbox);
  }
  awaitStores<0>();
}

template <class Product> INLINE void produce(const Product &product, const SegmentArgs &a, Cursor<Product::blocks> &cursor, JobQueue<Product> &queue) {
  while (true) {
    if (threadIdx.x == consumers) queue.push(a);
    __syncwarp();
    const Job job = queue.pop();
    if (job.steps < 0) break;
    product.feed(job, cursor);
  }
  if (Product::gathers) awaitAllCopies();
}

// runProduct is a whole kernel. A Product has:
//   form, columns          what it multiplies, and the width of a tile of the result
//   blocks                 those of a cluster, 1 or 2. Two share the right factor of a tile of twice the height.
//   gathers                whether every producer copies, by cp.async; otherwise one warp does, by TMA
//   stepsPerChore          if more than 1, the warp groups take turns, so that one of them keeps the tensor cores busy
//   feed(t, cursor)          which fills the stages of a tile
//   finish(d, t, outbox)   which puts the sums in the empty outbox
//   doChore(outbox)        which takes them a little further on their way
template <class Product> INLINE void runProduct(Product product, const SegmentArgs &a) {
  constexpr int producers = Product::gathers ? 128 : 32;
  extern __shared__ int4 dynamicShared[];
  __shared__ Ring<stages> ofStages, ofJobs;
  __shared__ Job jobs[stages];
  if (threadIdx.x == 0) {
    ofStages.open(Product::gathers ? 1 + producers : 1, Product::blocks * consumers / 32);
    ofJobs.open(1, (consumers + producers) / 32);
  }
  fenceForCopies();
  __syncthreads();
  if (Product::blocks > 1) syncCluster();

  Cursor<Product::blocks> cursor{ofStages, (sharedAddress(dynamicShared) + 1023) & ~1023u}; // as the swizzle needs
  JobQueue<Product> queue{{ofJobs}, jobs};
  if (warpIndex() >= consumers / 32) {
    keepRegisters<56>();
    if (warpIndex() < (consumers + producers) / 32) produce(product, a, cursor, queue);
  } else {
    takeRegisters<224>();
    consume(product, cursor, queue);
  }
  if (Product::blocks > 1) syncCluster(); // a block must outlive the other's arrivals at its barriers
}

// HOPPER_KERNEL gives a Product the kernel's argument twice. The second is for its maps.
#define HOPPER_KERNEL(name, Args, Product, ...)                                                                        \
  extern "C" __global__ void __VA_ARGS__ __launch_bounds__(consumers + 128, 1) name(const __grid_constant__ Args a) {  \
    const Args *maps;                                                                                                  \
    FIND_ARGUMENT(maps, name);                                                                                         \
    runProduct(Product{a, *maps}, a.product);                                                                          \
  }
