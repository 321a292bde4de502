// Storing keys and values, and attention on them for any types and sizes.
#include "cache.cuh"

// storeTokens has a block for each token. Of two tokens in one place, the later stays.
extern "C" __global__ void storeTokens(const __grid_constant__ CacheArgs a) {
  awaitEarlier();
  admitNext(); // only now, since the next kernel reads the places at once
  const int token = blockIdx.x, dim = a.dim;
  const Place at = a.placeOf(token);
  const i64 page = at.sequence < 0 ? -1 : a.pageOf(at.sequence, at.position / pageSize);
  bool replaced = false;
  for (int later = token + 1 + threadIdx.x; later < a.tokens; later += blockDim.x) {
    const Place other = a.placeOf(later);
    replaced |= other.sequence >= 0 && (other.position - at.position) % pageSize == 0 && a.pageOf(other.sequence, other.position / pageSize) == page;
  }
  a.clearArrivals(token);
  if (__syncthreads_or(replaced) || page < 0) return;
  for (int i = threadIdx.x; i < a.keyHeads * dim; i += blockDim.x) {
    const i64 from = a.headStart(token, i / dim, a.keyHeads) + i % dim;
    const A key = A(a.k[from]), value = A(a.v[from]);
    storeInCache<1>(a, a.keyAt(page, at, i / dim, i % dim), 0, {{key}});
    storeInCache<1>(a, a.valueAt(page, at, i / dim, i % dim), 0, {{value}});
  }
}

constexpr int largestHead = 256;

// attendPage has a warp add the positions [from, to) of a page to its record.
template <class Cached> INLINE void attendPage(const CacheArgs &a, const Cached *values, int from, int to, const A *query, A *record, A *weights) {
  const int lane = threadIdx.x % 32, dim = a.dim;
  const Cached *keys = values + pageSize * dim;
  const Scoring scoring(a);
  A scores[2] = {};
#pragma unroll 8
  for (int d = 0; d < dim; d++)
    for (int half = 0; half < 2; half++) scores[half] = fma(query[d], A(Compute<Cached>(keys[d * pageSize + 32 * half + lane])), scores[half]);
  for (int half = 0; half < 2; half++) {
    const int key = 32 * half + lane;
    scores[half] = key >= from && key < to ? scoring(scores[half]) : -infinity<A>();
  }
  const auto before = Attended<1>::load(record, dim, 0);
  const A peak = fmax(before.peak, warpReduce(fmax(scores[0], scores[1]), 32, Max())), rescale = pow2(before.peak - shiftFor(peak));
  __syncwarp();
  for (int half = 0; half < 2; half++) weights[32 * half + lane] = pow2(scores[half] - shiftFor(peak));
  const A total = fma(before.total, rescale, warpReduce(weights[lane] + weights[32 + lane], 32, Add()));
  __syncwarp();
  for (int d = lane; d < dim; d += 32) {
    A sum = record[d] * rescale;
#pragma unroll 8
    for (int key = from; key < to; key++) sum = fma(weights[key], A(Compute<Cached>(values[key * dim + d])), sum);
    Attended<1>{peak, total, {{sum}}}.save(record, dim, d);
  }
  __syncwarp();
}

// attendSingly has blocks for each token and head, and one more for the check. The warps take a span's pages by turns.
extern "C" __global__ void __launch_bounds__(32 * spanWarps) attendSingly(const __grid_constant__ CacheArgs a) {
  __shared__ alignas(16) A records[spanWarps * (largestHead + recordExtra)], query[largestHead], weights[spanWarps][pageSize];
  admitNext();
  if (blockIdx.x == gridDim.x - 1) {
    if (blockIdx.y == 0) checkPlaces(a);
    return;
  }
  const int token = blockIdx.x / a.heads, head = blockIdx.x % a.heads, keyHead = head / (a.heads / a.keyHeads);
  const int warp = threadIdx.x / 32, dim = a.dim;
  const Run run(a, a.placeOf(token), token, 1, head, 1);
  if (blockIdx.y >= run.spans) return;
  awaitEarlier();
  if (run.place.sequence < 0) return clearOutput(a, token, head, 1);
  for (int d = threadIdx.x; d < dim; d += blockDim.x) query[d] = A(a.q[a.headStart(token, head, a.heads) + d]);
  A *record = records + warp * recordLength(dim);
  for (int span = blockIdx.y; span < run.spans; span += gridDim.y) {
    for (int d = threadIdx.x % 32; d < dim; d += 32) Attended<1>().save(record, dim, d);
    __syncthreads();
    for (int within = warp * pageSize; within < run.spanLength; within += spanWarps * pageSize) {
      const int start = (run.firstSpan + span) * run.spanLength + within;
      const int from = max(a.firstVisible(run.place.position) - start, 0), to = min(run.place.position + 1 - start, pageSize);
      const i64 page = from < to ? a.pageOf(run.place.sequence, start / pageSize) : -1;
      if (page < 0) continue;
      const auto attend = [&](const auto *cache) { attendPage(a, cache + a.valuesStart(page, keyHead), from, to, query, record, weights[warp]); };
      if constexpr (sizeof(A) == 8) attend((const A *)a.cache);
      else if (a.cacheType == kernel::Float32) attend((const float *)a.cache);
      else if (a.cacheType == kernel::Float16) attend((const float16 *)a.cache);
      else attend((const bfloat16 *)a.cache);
    }
    finishSpan<1>(a, run, span, records);
  }
  if (!mergesRun(a, run)) return;
  const A *ofSpans = recordOf(a, run, 0, 0);
  for (int d = threadIdx.x; d < dim; d += blockDim.x) {
    Attended<1> all;
#pragma unroll 8
    for (int span = 0; span < run.spans; span++) all.merge(Attended<1>::load(ofSpans + span * recordLength(dim), dim, d));
    emit(a, run, 0, d, all);
  }
}
