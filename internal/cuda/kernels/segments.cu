// The schedule of a segment GEMM, and the product itself without tensor cores,
// which have too few digits for float32.
#include "segments.cuh"

typedef Compute<Stored> A;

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
  if (threadIdx.x == 0) s.tilesBefore[s.segments] = int(before), *s.splitWeight = -1;
  if (!a.lists) return;
  for (i64 i = threadIdx.x; i < s.parts + s.weights; i += blockDim.x) s.first[i] = i < s.parts ? notComputed : endOfList;
  longest = blockReduce(longest, i64(0), Min());
  if (threadIdx.x < 32) linkLists(s);
  if (threadIdx.x == 0 && s.parts > 0) splitLongest(s, int(-longest), a.rows);
}

extern "C" __global__ void sumPartials(const __grid_constant__ SegmentArgs a) {
  const i64 size = a.k * a.n, i = i64(blockIdx.x) * blockDim.x + threadIdx.x, weight = *a.schedule.splitWeight;
  if (weight < 0 || i >= size) return;
  A sum = 0;
  for (int part = 0; part < a.schedule.parts; part++) sum += a.partials[part * size + i];
  a.c[weight * size + i] = Stored(sum);
}

// A thread computes 8 adjacent rows of two runs of 4 columns, half a tile apart.
constexpr int height = 64, width = 128, depth = 16, run = 4, each = 2 * run, threads = height / each * width / each;

// Panel is a step of one factor, on its way from memory through registers to shared memory.
template <int Side, bool AlongK> struct Panel {
  typedef A Shared[depth][Side + run];
  static constexpr int runsInLine = (AlongK ? depth : Side) / run, count = Side * depth / run / threads;
  Pack<Stored, run> held[count];

  INLINE void fetch(Operand from, int size, int left) {
    const int lines = AlongK ? size : left, length = AlongK ? left : size, along = threadIdx.x % runsInLine * run;
    const bool whole = along + run <= length && from.stride % run == 0 && size_t(from.data) % sizeof(held[0]) == 0;
#pragma unroll
    for (int v = 0; v < count; v++) {
      const int line = (v * threads + threadIdx.x) / runsInLine;
      const Stored *source = from.data + line * from.stride + along;
      held[v] = {};
      if (line >= lines) continue;
      if (whole) {
        held[v] = *(const Pack<Stored, run> *)source;
      } else {
#pragma unroll
        for (int e = 0; e < run; e += 2) held[v].setPair(e, along + e < length ? source[e] : Stored(0.0f), along + e + 1 < length ? source[e + 1] : Stored(0.0f));
      }
    }
  }

  INLINE void share(Shared &to) const {
#pragma unroll
    for (int v = 0; v < count; v++) {
      const int line = (v * threads + threadIdx.x) / runsInLine, along = threadIdx.x % runsInLine * run;
      Pack<A, run> wide;
#pragma unroll
      for (int e = 0; e < run; e++) {
        if (wide.at[e] = held[v].get(e); AlongK) to[along + e][line] = wide.at[e];
      }
      if (!AlongK) *(Pack<A, run> *)&to[line][along] = wide;
    }
  }
};

template <Form form> INLINE void multiply(const SegmentArgs &a) {
  typedef Panel<height, form != weightGrad> Left;
  typedef Panel<width, form == byColumnMajor> Right;
  __shared__ __align__(32) typename Left::Shared left;
  __shared__ __align__(32) typename Right::Shared right;
  if (blockIdx.x >= tileCount<height, width>(a, form)) return;
  Tile t = findTile<height, width>(a, form, blockIdx.x);
  if (!t.computed) return;

  Left nextLeft;
  Right nextRight;
  // fetch starts the next step, and returns its depth.
  auto fetch = [&] {
    if (!t.more()) return 0;
    const int steps = min(t.left, depth);
    nextLeft.fetch(leftOf(a, form, t), t.rows, steps), nextRight.fetch(rightOf(a, form, t), t.columns, steps);
    t.advance(a.schedule, depth);
    return steps;
  };
  const int row = threadIdx.x / (width / each) * each, column = threadIdx.x % (width / each) * run;
  // A deep product is summed in slabs, which keeps its error down. There are no registers for the earlier ones.
  constexpr int stepsInSlab = 32;
  A sums[each * each] = {};
  A inMemory[each * each], *earlier = inMemory + (a.form - form); // 0, but the compiler cannot tell
  int done = 0;
  for (int steps = fetch(); steps > 0;) {
    nextLeft.share(left), nextRight.share(right);
    __syncthreads();
    const int upcoming = fetch();
#pragma unroll 1
    for (int first = 0; first < steps && row < t.rows; first += run)
#pragma unroll
      for (int k = first; k < first + run; k++) {
        const Pack<A, run> x[2] = {*(const Pack<A, run> *)&left[k][row], *(const Pack<A, run> *)&left[k][row + run]};
        const Pack<A, run> y[2] = {*(const Pack<A, run> *)&right[k][column], *(const Pack<A, run> *)&right[k][column + width / 2]};
#pragma unroll
        for (int e = 0; e < each * each; e++) sums[e] += x[e / each / run].at[e / each % run] * y[e % each / run].at[e % run];
      }
    if (++done % stepsInSlab == 0 && row < t.rows) {
#pragma unroll
      for (int e = 0; e < each * each; e++) earlier[e] = done == stepsInSlab ? sums[e] : earlier[e] + sums[e], sums[e] = 0;
    }
    __syncthreads();
    steps = upcoming;
  }
  if (row >= t.rows) return;
  if (done >= stepsInSlab) {
#pragma unroll
    for (int e = 0; e < each * each; e++) sums[e] += earlier[e];
  }

  Stored *c = a.c + (form == weightGrad ? t.weight * a.k * a.n : 0) + t.row * a.n + t.column;
  const bool vectors = t.part < 0 && a.n % run == 0 && size_t(a.c) % sizeof(Pack<Stored, run>) == 0;
#pragma unroll
  for (int e = 0; e < each * each; e += run) {
    const int i = row + e / each, j = column + e % each / run * width / 2;
    if (!vectors) {
#pragma unroll
      for (int r = 0; r < run; r++) put(a, form, t, i, j + r, sums[e + r]);
    } else if (i < t.rows && j < t.columns) {
      *(Pack<Stored, run> *)(c + i * a.n + j) = Pack<Stored, run>::of({sums[e], sums[e + 1], sums[e + 2], sums[e + 3]});
    }
  }
}

PRODUCT_KERNELS(SegmentArgs, threads, sizeof(A) == 4 ? 3 : 2)
