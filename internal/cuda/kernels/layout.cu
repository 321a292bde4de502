// Kernels that move elements: strided copies, and the rows of an embedding.
#include "common.cuh"

MIRRORED constexpr int maxAxes = 8;

MIRRORED struct StridedArgs {
  i64 n, axes, elementBytes;
  i64 shape[maxAxes], srcStrides[maxAxes], dstStrides[maxAxes];
  const void *src;
  void *dst;
};

template <class Index> INLINE void copyElement(const StridedArgs &a, Index i) {
  i64 from = 0, to = 0;
  for (int axis = a.axes - 1; axis > 0; axis--) {
    Index size = a.shape[axis], at = i % size;
    from += at * a.srcStrides[axis], to += at * a.dstStrides[axis], i /= size;
  }
  from += i * a.srcStrides[0], to += i * a.dstStrides[0];
  switch (a.elementBytes) {
  case 1: ((char *)a.dst)[to] = ((const char *)a.src)[from]; break;
  case 2: ((short *)a.dst)[to] = ((const short *)a.src)[from]; break;
  case 4: ((int *)a.dst)[to] = ((const int *)a.src)[from]; break;
  case 8: ((i64 *)a.dst)[to] = ((const i64 *)a.src)[from]; break;
  default: ((int4 *)a.dst)[to] = ((const int4 *)a.src)[from];
  }
}

extern "C" __global__ void stridedCopy(const __grid_constant__ StridedArgs a) {
  const i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i >= a.n) return;
  if (a.n >> 32) copyElement<i64>(a, i);
  else copyElement<unsigned>(a, i); // divides several times faster
}

MIRRORED struct GatherArgs {
  i64 count, choices, width;
  Indices ids;
  Stored *table, *rows;
  Fault *fault;
  i64 call;
};

// checkIDs runs in one block.
extern "C" __global__ void checkIDs(GatherArgs a) {
  i64 bad = a.count;
  for (i64 row = threadIdx.x; row < a.count; row += blockDim.x)
    if (a.ids[row] < 0 || a.ids[row] >= a.choices) bad = min(bad, row);
  reportFirst(bad, a.count, a.ids, a.fault, a.call);
}

// gather gives a warp to each row.
extern "C" __global__ void gather(GatherArgs a) {
  const i64 row = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (row >= a.count) return;
  const i64 id = a.ids[row];
  const bool valid = id >= 0 && id < a.choices;
#pragma unroll 4
  for (i64 j = threadIdx.x % 32; j < a.width; j += 32)
    a.rows[row * a.width + j] = valid ? a.table[id * a.width + j] : Stored(0.0f);
}

// scatter gives a warp to each row.
extern "C" __global__ void scatter(GatherArgs a) {
  const i64 row = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (row >= a.count) return;
  const i64 id = a.ids[row];
#pragma unroll 4
  for (i64 j = threadIdx.x % 32; j < a.width; j += 32) a.table[id * a.width + j] = a.rows[row * a.width + j];
}

MIRRORED constexpr int gatherGradColumns = 256;

// gatherGrad adds rows into a cleared table of Compute<Stored>. Each warp owns the ids that equal
// its number modulo the number of warps, a power of two, and gatherGradColumns columns. It adds
// in the order of the rows, so there are no atomics and the sums are repeatable.
extern "C" __global__ void gatherGrad(GatherArgs a) {
  typedef Compute<Stored> A;
  constexpr int perLane = gatherGradColumns / 32, ahead = 8;
  const int lane = threadIdx.x % 32;
  const i64 warps = gridDim.y * blockDim.x / 32, warp = (blockIdx.y * blockDim.x + threadIdx.x) / 32;
  const i64 column = i64(blockIdx.x) * gatherGradColumns + lane;
  const auto addRow = [&](i64 row, i64 id) {
    A *sums = (A *)a.table + id * a.width + column;
    const Stored *terms = a.rows + row * a.width + column;
    A added[perLane];
#pragma unroll
    for (int j = 0; j < perLane; j++) added[j] = column + 32 * j < a.width ? sums[32 * j] + A(terms[32 * j]) : 0;
#pragma unroll
    for (int j = 0; j < perLane; j++)
      if (column + 32 * j < a.width) sums[32 * j] = added[j];
  };
  for (i64 first = 0; first < a.count; first += 32 * ahead) {
    i64 candidates[ahead]; // loaded together, so that their latencies overlap
#pragma unroll
    for (int k = 0; k < ahead; k++) candidates[k] = first + 32 * k + lane < a.count ? a.ids[first + 32 * k + lane] : -1;
#pragma unroll
    for (int k = 0; k < ahead; k++) {
      const i64 id = candidates[k];
      for (unsigned mine = __ballot_sync(~0u, id >= 0 && id < a.choices && (id & (warps - 1)) == warp); mine; mine &= mine - 1) {
        const int owner = __ffs(mine) - 1;
        addRow(first + 32 * k + owner, __shfl_sync(~0u, id, owner));
      }
    }
  }
}
