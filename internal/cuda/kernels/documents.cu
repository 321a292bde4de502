// The documents of packed rows, which are runs of equal ids.
// targets: float32:70
#include "common.cuh"

MIRRORED struct DocumentsArgs {
  i64 rows, length;
  Indices ids;
  int *positions; // or else the rest
  int2 *spans;
  int *starts;  // a hash table of 2·length for each row
  i64 *returns; // for each row, where in ids one first comes back, or past the end of all
  Fault *fault;
  i64 call;
};

// mostBefore is the largest value of the threads that rank lower, or least.
INLINE int mostBefore(int value, int rank, int least) {
  __shared__ int most[1024];
  most[rank] = value;
  __syncthreads();
  for (int step = 1; step < blockDim.x; step *= 2) {
    value = max(value, rank >= step ? most[rank - step] : least);
    __syncthreads();
    most[rank] = value;
    __syncthreads();
  }
  value = rank > 0 ? most[rank - 1] : least;
  __syncthreads();
  return value;
}

// Row is a block's row of ids, of which a thread has [lo, hi).
struct Row {
  Indices ids;
  i64 origin;
  int length, lo, hi;

  INLINE explicit Row(const DocumentsArgs &a) : ids(a.ids), origin(blockIdx.x * a.length), length(a.length) {
    const i64 each = (a.length + blockDim.x - 1) / blockDim.x;
    lo = min(threadIdx.x * each, a.length), hi = min(lo + each, a.length);
  }
  INLINE i64 operator[](int i) const { return ids[origin + i]; }
  INLINE bool startsAt(int i) const { return i == 0 || (*this)[i] != (*this)[i - 1]; }

  // earliest enters the run that starts at i in a table, and gives the earliest start of its id that the table had, or i.
  INLINE int earliest(int *table, int i) const {
    const size_t size = 2 * size_t(length);
    for (size_t slot = __umul64hi((*this)[i] * 0x9e3779b97f4a7c15, size);; slot = slot + 1 == size ? 0 : slot + 1) {
      const int held = atomicCAS(table + slot, -1, i);
      if (held < 0) return i;
      if ((*this)[held] == (*this)[i]) return atomicMin(table + slot, i);
    }
  }
};

// firstReturn is where in a row an id first begins a second run, or the row's length.
INLINE i64 firstReturn(const Row &row, int *table) {
  for (i64 slot = threadIdx.x; slot < 2 * i64(row.length); slot += blockDim.x) table[slot] = -1;
  __syncthreads();
  for (int i = row.lo; i < row.hi; i++)
    if (row.startsAt(i)) row.earliest(table, i);
  __syncthreads();
  i64 first = row.length;
  for (int i = row.hi - 1; i >= row.lo; i--)
    if (row.startsAt(i) && row.earliest(table, i) < i) first = i;
  return blockReduce(first, i64(row.length), Min());
}

extern "C" __global__ void __launch_bounds__(1024) findDocuments(const __grid_constant__ DocumentsArgs a) {
  const Row row(a);
  int firstStart = row.length, lastStart = 0;
  bool falls = false;
#pragma unroll 8
  for (int i = row.lo; i < row.hi; i++) {
    const i64 id = row[i], before = row[max(i - 1, 0)];
    if (id != before) firstStart = min(firstStart, i), lastStart = i;
    falls |= id < before;
  }
  int start = mostBefore(lastStart, threadIdx.x, 0);
  for (int i = row.lo; i < row.hi; i++) {
    if (i >= firstStart && row.startsAt(i)) start = i;
    if (a.positions) a.positions[row.origin + i] = i - start;
    else a.spans[row.origin + i].x = start;
  }
  if (a.positions) return;
  int end = -mostBefore(-firstStart, blockDim.x - 1 - threadIdx.x, -row.length);
  for (int i = row.hi - 1; i >= row.lo; i--) {
    a.spans[row.origin + i].y = end;
    if (i >= firstStart && row.startsAt(i)) end = i;
  }
  // Ids that only rise cannot come back.
  const i64 first = __syncthreads_or(falls) ? firstReturn(row, a.starts + 2 * row.origin) : row.length;
  if (threadIdx.x == 0) a.returns[blockIdx.x] = first < row.length ? row.origin + first : a.rows * a.length;
}

extern "C" __global__ void reportReturn(const __grid_constant__ DocumentsArgs a) {
  i64 first = a.rows * a.length;
  for (i64 row = threadIdx.x; row < a.rows; row += blockDim.x) first = min(first, a.returns[row]);
  reportFirst(first, a.rows * a.length, a.ids, a.fault, a.call);
}
