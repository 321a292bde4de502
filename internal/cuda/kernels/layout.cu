// Kernels that move elements: strided copies, and the rows of an embedding.
#include "common.cuh"

MIRRORED constexpr int maxAxes = 8;

MIRRORED constexpr int copiesPerThread = 2;

MIRRORED struct StridedArgs {
  i64 n, axes, elementBytes;
  i64 shape[maxAxes], srcStrides[maxAxes], dstStrides[maxAxes];
  i64 multipliers[maxAxes], shifts[maxAxes]; // which divide by the shape
  const void *src;
  void *dst;
};

// copyElements loads all of a thread's elements before it stores any.
template <class T> INLINE void copyElements(const StridedArgs &a) {
  const i64 first = i64(blockIdx.x) * blockDim.x * copiesPerThread + threadIdx.x;
  i64 to[copiesPerThread];
  T held[copiesPerThread];
#pragma unroll
  for (int e = 0; e < copiesPerThread; e++) {
    i64 i = min(first + e * blockDim.x, a.n - 1), from = to[e] = 0;
#pragma unroll 1
    for (int axis = a.axes - 1; axis > 0; axis--) {
      const i64 quotient = __umul64hi(i, a.multipliers[axis]) >> a.shifts[axis], at = i - quotient * a.shape[axis];
      from += at * a.srcStrides[axis], to[e] += at * a.dstStrides[axis], i = quotient;
    }
    held[e] = ((const T *)a.src)[from + i * a.srcStrides[0]], to[e] += i * a.dstStrides[0];
  }
#pragma unroll
  for (int e = 0; e < copiesPerThread; e++)
    if (first + e * blockDim.x < a.n) ((T *)a.dst)[to[e]] = held[e];
}

extern "C" __global__ void stridedCopy(const __grid_constant__ StridedArgs a) {
  if (a.elementBytes == 16) copyElements<int4>(a);
  else if (a.elementBytes == 8) copyElements<i64>(a);
  else if (a.elementBytes == 4) copyElements<int>(a);
  else if (a.elementBytes == 2) copyElements<short>(a);
  else copyElements<char>(a);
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

// copyInWarp copies n elements, or writes zeros if there is no source.
template <class T> INLINE void copyInWarp(T *__restrict__ to, const T *__restrict__ from, i64 n) {
#pragma unroll 4
  for (i64 j = threadIdx.x % 32; j < n; j += 32) to[j] = from ? from[j] : T{};
}

INLINE void copyRow(Stored *to, const Stored *from, i64 width) {
  const i64 bytes = width * sizeof(Stored);
  if ((size_t(to) | size_t(from) | bytes) % sizeof(int4) == 0) copyInWarp((int4 *)to, (const int4 *)from, bytes / sizeof(int4));
  else copyInWarp(to, from, width);
}

// gather gives a warp to each row.
extern "C" __global__ void gather(GatherArgs a) {
  const i64 row = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (row >= a.count) return;
  const i64 id = a.ids[row];
  copyRow(a.rows + row * a.width, id >= 0 && id < a.choices ? a.table + id * a.width : nullptr, a.width);
}

// scatter gives a warp to each row.
extern "C" __global__ void scatter(GatherArgs a) {
  const i64 row = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  if (row < a.count) copyRow(a.table + a.ids[row] * a.width, a.rows + row * a.width, a.width);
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
