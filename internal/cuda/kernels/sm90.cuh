// The loop of a segment product on compute capability 9.0. Each SM keeps one block, in which a warp group of producers
// feeds a ring of stages, and two of consumers each multiply half of a tile with wgmma. A finished tile is only rounded
// into other registers. Its epilogue is cut into chores, which are done between the steps of the next tile, while the tensor cores work.
#pragma once

#include <initializer_list>

#include "argument.cuh"
#include "hopper.cuh"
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

struct Barriers {
  Barrier full[stages], empty[stages];
};

// Ring is one thread's place in a queue of stages, which producers fill and whole warps release, in each of Blocks blocks.
template <int Blocks = 1> struct Ring {
  Barriers &barriers;
  unsigned memory;
  int stage = 0, parity = 0;

  INLINE unsigned address() const { return memory + stage * stageBytes; }
  INLINE Barrier &full() const { return barriers.full[stage]; }
  INLINE void awaitEmpty() const { barriers.empty[stage].wait(parity ^ 1); }
  INLINE void awaitFull() const { full().wait(parity); }
  INLINE void release(int used) const {
    const int lane = threadIdx.x % 32;
    if (lane >= Blocks) return;
    if (Blocks == 1) return barriers.empty[used].arrive();
    asm volatile("{ .reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\nmbarrier.arrive.shared::cluster.b64 _, [remote]; }"
                 ::"r"(sharedAddress(barriers.empty + used)), "r"(lane) : "memory");
  }
  INLINE void next() {
    if (++stage == stages) stage = 0, parity ^= 1;
  }
  // pass gives up a stage that this warp has read, or has no use for.
  INLINE void pass() {
    __syncwarp();
    release(stage), next();
  }
};

// Job is a tile, with the number of stages that its sum takes. That is −1 when there are no more tiles.
struct Job : Tile {
  int steps;
};

// JobQueue hands each job to every warp of a block. One thread finds them, so that the tensor cores need not wait for that.
template <class Product> struct JobQueue {
  static constexpr int blocks = Product::blocks;
  Ring<> ring;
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
    ring.awaitEmpty();
    jobs[ring.stage] = job;
    ring.full().arrive();
  }

  // pop shuffles each number, which tells the assembler that a warp agrees on it. The descriptors of wgmma need that to be cheap.
  INLINE Job pop() {
    ring.awaitFull();
    Job job = jobs[ring.stage];
    for (int *n : {&job.steps, &job.at, &job.left, &job.following, &job.weight, &job.part, &job.row, &job.rows, &job.column, &job.columns})
      *n = __shfl_sync(~0u, *n, 0);
    job.alone = __shfl_sync(~0u, job.alone, 0);
    ring.pass();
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
  if (Blocks == 1) return loadBox(boxes + j * boxBytes, map, at, full, form != weightGrad && t.alone ? evictFirst : evictNormally);
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2,%3,%4}], [%5], 3;"
               ::"r"(boxes + j * boxBytes), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(sharedAddress(&full)) : "memory");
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

template <class Product> INLINE void sum(Sums &d, int steps, Ring<Product::blocks> &ring, int group, Product &product, Outbox &outbox) {
  constexpr bool leftAlongK = Product::form != weightGrad, rightAlongK = Product::form == byColumnMajor;
  constexpr unsigned period = Product::stepsPerChore;
  int previous = -1;
#pragma unroll 1
  do { // a loop that might not run would make the assembler serialise the products
    const i64 left = describe<leftAlongK>(ring.address() + group * boxBytes, 0), right = describe<rightAlongK>(ring.address() + leftBytes, 0);
    ring.awaitFull();
    beginProducts(d);
#pragma unroll
    for (int k = 0; k < box; k += 16) // a descriptor counts in 16 bytes
      multiplyAsync<leftAlongK, rightAlongK>(d, left + (leftAlongK ? k / 8 : k * 8), right + (rightAlongK ? k / 8 : k * 8));
    commitProducts();
    awaitEarlierProducts();
    if (previous >= 0) ring.release(previous);
    previous = ring.stage, ring.next();
    if (outbox.hasChores() && (steps + group * period / 2) % period == 0) product.doChore(outbox);
  } while (--steps > 0);
  awaitProducts(d);
  ring.release(previous);
}

template <class Product> INLINE void consume(Product &product, Ring<Product::blocks> &ring, JobQueue<Product> &queue) {
  const int warp = warpIndex(), group = warp / 4;
  Outbox outbox{ring.memory + stages * stageBytes + warp * 2 * sliceBytes, warp * sliceRows};
  while (true) {
    const Job job = queue.pop();
    Sums d = {};
    if (job.steps > 0 && group * box < job.rows) {
      sum(d, job.steps, ring, group, product, outbox);
    } else {
      for (int step = 0; step < job.steps; step++) ring.awaitFull(), ring.pass();
    }
    while (outbox.hasChores()) product.doChore(outbox);
    if (job.steps < 0) break;
    product.finish(d, job, outbox);
  }
  awaitStores<0>();
}

template <class Product> INLINE void produce(const Product &product, const SegmentArgs &a, Ring<Product::blocks> &ring, JobQueue<Product> &queue) {
  while (true) {
    if (threadIdx.x == consumers) queue.push(a);
    __syncwarp();
    const Job job = queue.pop();
    if (job.steps < 0) break;
    product.feed(job, ring);
  }
  if (Product::gathers) asm volatile("cp.async.wait_all;" ::: "memory");
}

template <int Blocks> INLINE void syncCluster() {
  if (Blocks > 1) asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// runProduct is a whole kernel. A Product has:
//   form, columns          what it multiplies, and the width of a tile of the result
//   blocks                 those of a cluster, 1 or 2. Two share the right factor of a tile of twice the height.
//   gathers                whether every producer copies, by cp.async; otherwise one warp does, by TMA
//   stepsPerChore          if more than 1, the warp groups take turns, so that one of them keeps the tensor cores busy
//   feed(t, ring)          which fills the stages of a tile
//   finish(d, t, outbox)   which puts the sums in the empty outbox
//   doChore(outbox)        which takes them a little further on their way
template <class Product> INLINE void runProduct(Product product, const SegmentArgs &a) {
  constexpr int producers = Product::gathers ? 128 : 32;
  extern __shared__ int4 dynamicShared[];
  __shared__ Barriers ofStages, ofJobs;
  __shared__ Job jobs[stages];
  if (threadIdx.x < stages) {
    ofStages.full[threadIdx.x].init(Product::gathers ? 1 + producers : 1), ofStages.empty[threadIdx.x].init(Product::blocks * consumers / 32);
    ofJobs.full[threadIdx.x].init(1), ofJobs.empty[threadIdx.x].init((consumers + producers) / 32);
  }
  fenceForCopies();
  __syncthreads();
  syncCluster<Product::blocks>();

  Ring<Product::blocks> ring{ofStages, (sharedAddress(dynamicShared) + 1023) & ~1023u}; // as the swizzle needs
  JobQueue<Product> queue{{ofJobs}, jobs};
  if (warpIndex() >= consumers / 32) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    if (warpIndex() < (consumers + producers) / 32) produce(product, a, ring, queue);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    consume(product, ring, queue);
  }
  syncCluster<Product::blocks>(); // a block must outlive the other's arrivals at its barriers
}

// HOPPER_KERNEL gives a Product the kernel's argument twice. The second is for its maps.
#define HOPPER_KERNEL(name, Args, Product, ...)                                                                        \
  extern "C" __global__ void __VA_ARGS__ __launch_bounds__(consumers + 128, 1) name(const __grid_constant__ Args a) {  \
    const Args *maps;                                                                                                  \
    FIND_ARGUMENT(maps, name);                                                                                         \
    runProduct(Product{a, *maps}, a.product);                                                                          \
  }
