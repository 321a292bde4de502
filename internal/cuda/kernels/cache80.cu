// Attention on a cache of a half type, on tensor cores. A block streams the pages of a span through shared memory.
// Each four warps have 16 rows of queries, and each of those warps takes a quarter of every page.
// targets: float16:80 bfloat16:80
#include "ampere.cuh"
#include "cache.cuh"

constexpr int warpRows = 16, warpKeys = pageSize / spanWarps;

// continuesRun reports whether a token is in the run of the one before it. Runs are as long as a block has rows for, and within a span.
INLINE bool continuesRun(const CacheArgs &a, int token) {
  const int longest = blockDim.x / (32 * spanWarps) * warpRows / (int(a.heads) / int(a.keyHeads));
  if (token == 0 || token >= a.tokens) return false;
  const Place before = a.placeOf(token - 1), own = a.placeOf(token);
  return own.sequence >= 0 && own.sequence == before.sequence && own.position == before.position + 1 && own.position % shortestSpan % longest != 0;
}

INLINE Run runFrom(const CacheArgs &a, int token, int keyHead) {
  const int group = int(a.heads) / int(a.keyHeads);
  const Place place = a.placeOf(token);
  return Run(a, place, token, __ffs(~__ballot_sync(~0u, continuesRun(a, token + 1 + threadIdx.x % 32))), keyHead * group, group);
}

// Queries is a warp's 16 rows, for heads of up to D. A thread has a part of two rows.
template <int D> struct Queries {
  unsigned q[D / 16][4];
  float sums[D / 8][4], peak[2], total[2];
  int firstRow, position[2], firstVisible[2]; // a position is −1 beyond the run
  int earliest, latest;                       // of the warp's positions
  Scoring scoring;

  INLINE int rowOf(int half) const { return firstRow + threadIdx.x % 32 / 4 + 8 * half; }

  INLINE Queries(const CacheArgs &a, const Run &run) : firstRow(threadIdx.x / (32 * spanWarps) * warpRows), scoring(a) {
    earliest = run.place.position + firstRow / run.heads;
    latest = run.place.position + min((firstRow + warpRows - 1) / run.heads, run.tokens - 1);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      position[half] = rowOf(half) < run.rows() ? run.place.position + rowOf(half) / run.heads : -1;
      firstVisible[half] = a.firstVisible(position[half]);
    }
  }

  INLINE void load(const CacheArgs &a, const Run &run) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const int row = rowOf(half);
      const bool present = position[half] >= 0;
      const Stored *query = a.q + a.headStart(run.tokenOf(row), run.headOf(row), a.heads) + threadIdx.x % 4 * 2;
#pragma unroll
      for (int j = 0; j < D / 8; j++) q[j / 2][j % 2 * 2 + half] = present && 8 * j < a.dim ? *(const unsigned *)(query + 8 * j) : 0;
    }
  }

  INLINE void clear() {
#pragma unroll
    for (int j = 0; j < D / 8; j++) sums[j][0] = sums[j][1] = sums[j][2] = sums[j][3] = 0;
    peak[0] = peak[1] = -infinity<float>();
    total[0] = total[1] = 0;
  }

  // weigh gives the weights of the warp's keys, the first of which has some position, and rescales the sums for them.
  INLINE void weigh(unsigned keys, int start, unsigned (&weights)[4]) {
    const int lane = threadIdx.x % 32, quarter = threadIdx.x / 32 % spanWarps;
    float dots[2][4] = {};
#pragma unroll
    for (int j = 0; j < D / 16; j++) {
      unsigned b[4];
      loadSquares<true>(b, keys + swizzled<pageSize / 8>(16 * j + lane % 16, 2 * quarter + lane / 16));
      mma(dots[0], q[j], b[0], b[1]);
      mma(dots[1], q[j], b[2], b[3]);
    }
    if (scoring.cap == 0) { // apart, so that it is straight code
#pragma unroll
      for (int e = 0; e < 8; e++) dots[e / 4][e % 4] *= scoring.gain;
    } else {
#pragma unroll
      for (int e = 0; e < 8; e++) dots[e / 4][e % 4] = scoring(dots[e / 4][e % 4]);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float scores[4], highest = peak[half];
#pragma unroll
      for (int e = 0; e < 4; e++) {
        const int key = start + e / 2 * 8 + lane % 4 * 2 + e % 2;
        scores[e] = key >= firstVisible[half] && key <= position[half] ? dots[e / 2][2 * half + e % 2] : -infinity<float>();
        highest = fmaxf(highest, scores[e]);
      }
      highest = warpReduce(highest, 4, Max());
      const float shift = shiftFor(highest), rescale = pow2(peak[half] - shift);
#pragma unroll
      for (int e = 0; e < 4; e++) scores[e] = pow2(__fsub_rn(scores[e], shift));
      peak[half] = highest;
      total[half] = fmaf(total[half], rescale, (scores[0] + scores[1]) + (scores[2] + scores[3]));
      const auto rounded = Pack<Stored, 4>::of(scores);
      weights[half] = rounded.pairs[0];
      weights[2 + half] = rounded.pairs[1];
#pragma unroll
      for (int j = 0; j < D / 8; j++) sums[j][2 * half] *= rescale, sums[j][2 * half + 1] *= rescale;
    }
  }

  static INLINE void loadValues(unsigned (&b)[4], unsigned values, int j) {
    const int lane = threadIdx.x % 32, quarter = threadIdx.x / 32 % spanWarps;
    loadSquares<true>(b, values + swizzled<D / 8>(warpKeys * quarter + lane % 16, 2 * j + lane / 16));
  }

  // addFor adds to the rows of one position the values that they see. What they do not see may be NaN, which a weight of 0 would let through.
  INLINE void addFor(const CacheArgs &a, int own, unsigned values, int start, const unsigned (&weights)[4]) {
    const auto sees = [&](int key) { return key >= a.firstVisible(own) && key <= own; };
    const int key = start + threadIdx.x % 4 * 2;
    const unsigned masks[2] = {sees(key) * 0xffffu | sees(key + 1) * 0xffff0000u, sees(key + 8) * 0xffffu | sees(key + 9) * 0xffff0000u};
#pragma unroll
    for (int j = 0; j < D / 16; j++) {
      unsigned b[4];
      loadValues(b, values, j);
#pragma unroll
      for (int side = 0; side < 2; side++) {
        float(&kept)[4] = sums[2 * j + side];
        float added[4] = {kept[0], kept[1], kept[2], kept[3]};
        mma(added, weights, b[2 * side] & masks[0], b[2 * side + 1] & masks[1]);
#pragma unroll
        for (int e = 0; e < 4; e++) kept[e] = position[e / 2] == own ? added[e] : kept[e];
      }
    }
  }

  // attend takes the warp's quarter of a page, which begins at some position.
  INLINE void attend(const CacheArgs &a, unsigned page, int pageStart) {
    const int start = pageStart + threadIdx.x / 32 % spanWarps * warpKeys, last = start + warpKeys - 1;
    if (earliest > latest || start > latest || last < a.firstVisible(earliest)) return;
    unsigned weights[4];
    weigh(page + pageSize * D * 2, start, weights);
    if (last <= earliest && start >= a.firstVisible(latest)) {
#pragma unroll
      for (int j = 0; j < D / 16; j++) {
        unsigned b[4];
        loadValues(b, page, j);
        mma(sums[2 * j], weights, b[0], b[1]);
        mma(sums[2 * j + 1], weights, b[2], b[3]);
      }
      return;
    }
    for (int own = max(earliest, start); own <= latest && a.firstVisible(own) <= last; own++) addFor(a, own, page, start, weights);
  }

  INLINE void save(const CacheArgs &a, const Run &run, float *records) {
    const int dim = a.dim, quarter = threadIdx.x / 32 % spanWarps;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const float all = warpReduce(total[half], 4, Add());
      if (position[half] < 0) continue;
      float *record = records + (quarter * run.rows() + rowOf(half)) * recordLength(dim);
#pragma unroll
      for (int j = 0; j < D / 8; j++)
        if (8 * j < dim) Attended<2>{peak[half], all, {{sums[j][2 * half], sums[j][2 * half + 1]}}}.save(record, dim, 8 * j + threadIdx.x % 4 * 2);
    }
  }
};

// loadPage starts to copy one head's values and keys, and widens them to D with zeros. The block's first four warps do that.
template <int D> INLINE void loadPage(const CacheArgs &a, unsigned to, i64 page, int keyHead) {
  constexpr int threads = 32 * spanWarps, vectors = pageSize * D / 8, keysAtOnce = threads / (D / 8);
  if (threadIdx.x >= threads) return;
  const int dim = a.dim, key = threadIdx.x / (D / 8), element = threadIdx.x % (D / 8) * 8;
  const Stored *start = (const Stored *)a.cache + a.valuesStart(max(page, 0ll), keyHead);
  const Stored *values = start + key * dim + element, *keys = start + pageSize * dim + 8 * threadIdx.x;
#pragma unroll
  for (int j = 0; j < vectors / threads; j++) {
    const int later = j * keysAtOnce, row = j * threads / 8;
    copyAsync<256>(to + later / 8 * 8 * D * 2 + swizzled<D / 8>(key + later % 8, element / 8), values + later * dim, element < dim);
    copyAsync<256>(to + (vectors + row * 8) * 16 + swizzled<8>(threadIdx.x / 8, threadIdx.x % 8), keys + row * pageSize, row + threadIdx.x / 8 < dim);
  }
}

// SpanPages is the pages of a span that a run sees. Each of a warp's first lanes holds the number of one.
struct SpanPages {
  int first, count;
  i64 held;

  INLINE SpanPages(const CacheArgs &a, const Run &run, int span) {
    const int spanPages = run.spanLength / pageSize, start = (run.firstSpan + span) * spanPages, lane = threadIdx.x % 32;
    first = max(start, a.firstVisible(run.place.position) / pageSize);
    count = min(start + spanPages, run.lastPosition() / pageSize + 1) - first;
    held = lane < count && run.place.sequence >= 0 ? a.pageOf(run.place.sequence, first + lane) : -1;
  }
  INLINE i64 operator[](int i) const { return __shfl_sync(~0u, held, i); }
  INLINE void prefetchFirst(const CacheArgs &a, int keyHead, int most) const {
    if (threadIdx.x < most && held >= 0) prefetch((const Stored *)a.cache + a.valuesStart(held, keyHead), 2 * pageSize * a.dim * sizeof(Stored));
  }
};

// mergeSpans brings as many records as fit into shared memory at once, since the whole card waits for this one block.
INLINE void mergeSpans(const CacheArgs &a, const Run &run, float *room, int floats) {
  const int dim = a.dim, length = recordLength(dim), row = threadIdx.x / (dim / 4), element = threadIdx.x % (dim / 4) * 4;
  const int mostRows = min(int(blockDim.x) / (dim / 4), run.rows()), mostSpans = floats / (mostRows * length);
  for (int firstRow = 0; firstRow < run.rows(); firstRow += mostRows) {
    const int rows = min(mostRows, run.rows() - firstRow);
    Attended<4> all;
    for (int first = 0; first < run.spans; first += mostSpans) {
      const int each = min(mostSpans, run.spans - first) * length;
#pragma unroll 1
      for (int r = threadIdx.x / 32; r < rows; r += blockDim.x / 32) {
        const float *records = recordOf(a, run, firstRow + r, first);
#pragma unroll 4
        for (int i = threadIdx.x % 32 * 4; i < each; i += 32 * 4) copyAsync(sharedAddress(room + r * each + i), records + i);
      }
      awaitAllCopies();
      __syncthreads();
      if (row < rows) {
#pragma unroll 8
        for (int i = 0; i < each; i += length) all.merge(Attended<4>::load(room + row * each + i, dim, element));
      }
      __syncthreads();
    }
    if (row < rows) emit(a, run, firstRow + row, element, all);
  }
}

template <int D, int Stages> INLINE void attendRun(const CacheArgs &a, const Run &run, int keyHead) {
  constexpr int pageBytes = 2 * pageSize * D * 2;
  extern __shared__ __align__(128) float shared[];
  SpanPages pages(a, run, blockIdx.y);
  pages.prefetchFirst(a, keyHead, run.spans == 1 ? pages.count : Stages - 1);
  Queries<D> queries(a, run);
  awaitEarlier();
  if (run.place.sequence < 0) return clearOutput(a, run.token, run.head, run.heads);

  for (int span = blockIdx.y; span < run.spans; span += gridDim.y) {
    const auto stageOf = [&](int i) { return sharedAddress(shared) + i % Stages * pageBytes; };
    const auto load = [&](int i) {
      if (i < pages.count) loadPage<D>(a, stageOf(i), pages[i], keyHead);
      commitCopies();
    };
#pragma unroll 1
    for (int i = 0; i < Stages - 1; i++) load(i);
    if (span == blockIdx.y) queries.load(a, run); // only now, so as not to hold up the first pages
    queries.clear();
    const SpanPages next(a, run, span + gridDim.y);
    for (int i = 0; i < pages.count; i++) {
      awaitCopies<Stages - 2>();
      __syncthreads();
      load(i + Stages - 1);
      if (i + Stages - 1 == pages.count) next.prefetchFirst(a, keyHead, Stages - 1);
      queries.attend(a, stageOf(i), (pages.first + i) * pageSize);
    }
    pages = next;
    __syncthreads();
    queries.save(a, run, shared);
    finishSpan<4>(a, run, span, shared);
  }
  if (mergesRun(a, run)) mergeSpans(a, run, shared, Stages * pageBytes / sizeof(float));
}

// attend has blocks for each head of keys, which take the runs that begin at up to 32 tokens each, and one more for the check.
template <int D, int Stages> INLINE void attend(const CacheArgs &a) {
  admitNext();
  if (blockIdx.x == gridDim.x - 1) {
    if (blockIdx.y == 0) checkPlaces(a);
    return;
  }
  const int keyHead = blockIdx.x % int(a.keyHeads), first = blockIdx.x / int(a.keyHeads), apart = a.tokenBlocks;
  const int candidate = first + threadIdx.x % 32 * apart;
  for (unsigned begins = __ballot_sync(~0u, candidate < a.tokens && !continuesRun(a, candidate)); begins; begins &= begins - 1) {
    const Run run = runFrom(a, first + (__ffs(begins) - 1) * apart, keyHead);
    if (blockIdx.y < run.spans) attendRun<D, Stages>(a, run, keyHead);
  }
}

MIRRORED constexpr int cacheStages64 = 4;
MIRRORED constexpr int cacheStages128 = 3;
MIRRORED constexpr int cacheStages256 = 2;

#define ATTEND(D) \
  extern "C" __global__ void __launch_bounds__(2 * 32 * spanWarps, D == 64 ? 2 : 1) attend##D(const __grid_constant__ CacheArgs a) { \
    attend<D, cacheStages##D>(a); \
  }
ATTEND(64)
ATTEND(128)
ATTEND(256)
