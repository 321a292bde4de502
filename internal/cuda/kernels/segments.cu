// The schedule of a segment GEMM, and the product itself without tensor cores.
#include "plain.cuh"

MIRRORED struct ScheduleArgs {
  Schedule schedule;
  Indices bounds, indices;
  i64 offsets, rows, tileRows, lists;
  Fault *fault;
  i64 lengthCall, coverCall, indexCall;

  INLINE i64 length(i64 i) const { return offsets ? bounds[i + 1] - bounds[i] : bounds[i]; }
  INLINE i64 weight(i64 i) const { return indices.data ? indices[i] : i; }
};

INLINE bool checkSegments(const ScheduleArgs &a) {
  const i64 n = a.schedule.segments, from = a.offsets ? a.bounds[0] : 0;
  i64 badLength = n, badIndex = n, to = threadIdx.x == 0 ? from : 0;
  for (i64 i = threadIdx.x; i < n; i += blockDim.x) {
    const i64 length = a.length(i), weight = a.weight(i);
    if (length < 0 || length > a.rows) badLength = min(badLength, i);
    if (weight < 0 || weight >= a.schedule.weights) badIndex = min(badIndex, i);
    to += length;
  }
  to = blockReduce(to, i64(0), Add());
  if (!__syncthreads_or(badLength < n || badIndex < n || from != 0 || to != a.rows)) return true;
  badLength = blockReduce(badLength, n, Min()), badIndex = blockReduce(badIndex, n, Min());
  if (badLength < n) report(a.fault, a.lengthCall, badLength, a.length(badLength));
  else if (badIndex < n) report(a.fault, a.indexCall, badIndex, a.weight(badIndex));
  else report(a.fault, a.coverCall, from, to);
  return false;
}

// linkLists goes from the last segment to the first, a warp at a time.
INLINE void linkLists(const Schedule &s) {
  const int lane = threadIdx.x;
  volatile int *first = s.first + s.parts;
  for (int base = (s.segments - 1) / 32 * 32; base >= 0; base -= 32) {
    const int i = base + lane, weight = i < s.segments && s.length[i] > 0 ? s.weight[i] : -1;
    const unsigned same = __match_any_sync(~0u, weight), later = same & ~((2u << lane) - 1);
    if (weight >= 0) s.next[i] = later ? base + __ffs(later) - 1 : first[weight];
    __syncwarp();
    if (weight >= 0 && lane == __ffs(same) - 1) first[weight] = i;
    __syncwarp();
  }
}

INLINE void splitLongest(const Schedule &s, int longest, i64 rows) {
  const int length = s.length[longest], weight = s.weight[longest];
  constexpr int step = 64, shortest = 1024;
  if (length < shortest || length < rows / 4) return;
  const int each = ceilDiv(length, s.parts * step) * step;
  s.length[longest] = each, s.first[0] = s.first[s.parts + weight];
  s.first[s.parts + weight] = notComputed, *s.splitWeight = weight;
  for (int part = 1; part < s.parts; part++) {
    const int i = s.segments + part;
    s.start[i] = s.start[longest] + part * each, s.length[i] = min(each, length - part * each), s.next[i] = endOfList;
    s.first[part] = s.length[i] > 0 ? i : endOfList;
  }
}

// schedule runs in one block. If the segments are bad, it makes them all empty.
extern "C" __global__ void schedule(const __grid_constant__ ScheduleArgs a) {
  const Schedule &s = a.schedule;
  const bool valid = checkSegments(a);
  i64 before = 0, longest = 0; // each holds two 32-bit numbers
  for (i64 base = 0; base < s.segments; base += blockDim.x) {
    const i64 i = base + threadIdx.x, length = valid && i < s.segments ? a.length(i) : 0;
    const i64 own = length << 32 | ceilDiv(length, a.tileRows), at = blockScan(own, before);
    if (i >= s.segments) continue;
    s.start[i] = at >> 32, s.length[i] = length, s.weight[i] = valid ? a.weight(i) : 0, s.tilesBefore[i] = int(at);
    longest = min(longest, -(length << 32 | i));
  }
  if (threadIdx.x == 0) s.tilesBefore[s.segments] = int(before), *s.splitWeight = -1, *s.tilesTaken = 0;
  if (!a.lists) return;
  for (i64 i = threadIdx.x; i < s.parts + s.weights; i += blockDim.x) s.first[i] = i < s.parts ? notComputed : endOfList;
  longest = blockReduce(longest, i64(0), Min());
  if (threadIdx.x < 32) linkLists(s);
  if (threadIdx.x == 0 && s.parts > 0) splitLongest(s, int(-longest), a.rows);
}

extern "C" __global__ void sumPartials(const __grid_constant__ SegmentArgs a) {
  const i64 size = a.k * a.n, weight = *a.schedule.splitWeight;
  for (i64 i = i64(blockIdx.x) * blockDim.x + threadIdx.x; weight >= 0 && i < size; i += gridDim.x * blockDim.x) {
    A sum = 0;
    for (int part = 0; part < a.schedule.parts; part++) sum += a.partials[part * size + i];
    a.c[weight * size + i] = Stored(sum);
  }
}

template <Form form> INLINE void multiply(const SegmentArgs &a) { multiplyPlainly<form, Stored>(a); }

PRODUCT_KERNELS(SegmentArgs, threads, sizeof(A) == 4 ? 3 : 2)
