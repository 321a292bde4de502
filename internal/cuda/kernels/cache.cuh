// What the kernels of kernel.CachedAttention share.
//
// What a token sees is cut into spans, at places that depend only on its position. Each of four warps takes
// a fixed part of a span, from nothing. The warps are merged in order, and then the spans. So it
// changes no bit which block takes a span, or with what other tokens.
#pragma once

#include "overlap.cuh"

// Spans are longer for a token that sees more, so that it has few. They are the same for tokens in one page.
MIRRORED constexpr int shortestSpan = 512;
MIRRORED constexpr int longestSpan = 2048;
MIRRORED constexpr int usualSpans = 32;
MIRRORED constexpr int spanWarps = 4;
// A record of a query's attention is its sums, and then the peak and the total, with padding.
MIRRORED constexpr int recordExtra = 8;

constexpr int pageSize = 64;

// Place is where a token belongs. The sequence is negative for padding, and for a place that is out of range.
struct Place {
  int sequence, position;
};

MIRRORED struct CacheArgs {
  i64 tokens, length, heads, keyHeads, dim, window;
  i64 sequenceCount, positionCount, pagesEach, cachePages, cacheType, sinksType;
  Indices positions, sequences, pages;
  double scale, cap;
  const Stored *q, *k, *v;
  void *cache;
  const void *sinks;
  Stored *out;
  i64 tokenBlocks; // that the tokens are dealt out to, on tensor cores
  i64 recordsEach; // for each token and head
  A *records;
  int *arrivals; // for each token and head, how many blocks have left their records
  Fault *fault;
  i64 badSequence, badPosition, badPage;

  INLINE i64 sequenceOf(int token) const { return sequences.data ? sequences[token] : token / int(length); }
  INLINE Place placeOf(int token) const {
    const i64 sequence = sequenceOf(token), position = positions[token];
    const bool valid = sequence >= 0 && sequence < sequenceCount && position >= 0 && position < positionCount;
    return valid ? Place{int(sequence), int(position)} : Place{-1, 0};
  }
  INLINE int firstVisible(int position) const { return window && position >= window ? position + 1 - int(window) : 0; }
  INLINE i64 pageAt(i64 entry) const { return pages.data ? pages[entry] : entry; }
  INLINE bool isPage(i64 page) const { return page >= 0 && page < cachePages; }
  // pageOf gives −1 for a page that is out of range.
  INLINE i64 pageOf(int sequence, int entry) const {
    const i64 page = pageAt(sequence * pagesEach + entry);
    return isPage(page) ? page : -1;
  }
  INLINE i64 valuesStart(i64 page, int head) const { return (page * keyHeads + head) * 2 * pageSize * dim; }
  INLINE i64 valueAt(i64 page, Place at, int head, int element) const { return valuesStart(page, head) + at.position % pageSize * dim + element; }
  INLINE i64 keyAt(i64 page, Place at, int head, int element) const { return valuesStart(page, head) + (dim + element) * pageSize + at.position % pageSize; }
  INLINE i64 headStart(int token, int head, i64 of) const {
    return ((token / int(length) * of + head) * length + token % int(length)) * dim;
  }
  INLINE void clearArrivals(int token) const {
    for (int head = threadIdx.x; head < heads; head += blockDim.x) arrivals[token * heads + head] = 0;
  }
};

template <int N> INLINE void storeInCache(const CacheArgs &a, i64 at, int apart, Pack<A, N> values) {
  const auto into = [&](auto *elements) {
#pragma unroll
    for (int e = 0; e < N; e++) elements[at + e * apart] = values.at[e];
  };
  if (sizeof(A) == 8 || a.cacheType == kernel::Float32) into((A *)a.cache);
  else if (a.cacheType == kernel::Float16) into((float16 *)a.cache);
  else into((bfloat16 *)a.cache);
}

// badEntry finds an entry of the table that a token sees, and that is no page. It gives −1 if there is none.
INLINE i64 badEntry(const CacheArgs &a, int token, Place at) {
  const Place before = token ? a.placeOf(token - 1) : Place{-1, 0};
  const bool follows = before.sequence == at.sequence && before.position + 1 == at.position;
  const int last = at.position / pageSize, first = follows ? last : a.firstVisible(at.position) / pageSize;
  i64 bad = -1;
#pragma unroll 8
  for (int entry = last; entry >= first; entry--)
    if (a.pageOf(at.sequence, entry) < 0) bad = at.sequence * a.pagesEach + entry;
  return bad;
}

// checkPlaces is the work of one block. The others only keep within bounds.
INLINE void checkPlaces(const CacheArgs &a) {
  i64 bad = a.tokens;
  for (int token = threadIdx.x; token < bad; token += blockDim.x) {
    const Place at = a.placeOf(token);
    if (at.sequence < 0 ? a.sequenceOf(token) >= 0 : badEntry(a, token, at) >= 0) bad = token;
  }
  bad = blockReduce(bad, a.tokens, Min());
  awaitEarlier();
  if (bad == a.tokens) return;
  const Place at = a.placeOf(bad);
  if (a.sequenceOf(bad) >= a.sequenceCount) return report(a.fault, a.badSequence, bad, a.sequenceOf(bad));
  if (at.sequence < 0) return report(a.fault, a.badPosition, bad, a.positions[bad]);
  const i64 entry = badEntry(a, bad, at);
  report(a.fault, a.badPage, entry, a.pageAt(entry));
}

// Run is a block's queries: some heads of tokens that are consecutive both in the call and in one sequence.
struct Run {
  Place place; // of the first token
  int token, tokens, head, heads;
  int spanLength = shortestSpan, firstSpan, spans;

  INLINE Run(const CacheArgs &a, Place place, int token, int tokens, int head, int heads)
      : place(place), token(token), tokens(tokens), head(head), heads(heads) {
    while (spanLength < longestSpan && place.position >= usualSpans * spanLength && (!a.window || a.window > usualSpans * spanLength)) spanLength *= 2;
    firstSpan = a.firstVisible(place.position) / spanLength;
    spans = lastPosition() / spanLength + 1 - firstSpan;
  }
  INLINE int lastPosition() const { return place.position + tokens - 1; }
  INLINE int rows() const { return tokens * heads; }
  INLINE int tokenOf(int row) const { return token + row / heads; }
  INLINE int headOf(int row) const { return head + row % heads; }
};

INLINE void clearOutput(const CacheArgs &a, int token, int head, int heads) {
  for (int i = threadIdx.x; i < heads * a.dim; i += blockDim.x) a.out[a.headStart(token, head + i / a.dim, a.heads) + i % a.dim] = Stored(A(0));
}

// Scoring scales and caps a dot product, and gives it in powers of two.
struct Scoring {
  A gain, cap;
  INLINE explicit Scoring(const CacheArgs &a) : gain(a.cap == 0 ? a.scale * CUDART_L2E : a.scale / a.cap), cap(a.cap * CUDART_L2E) {}
  INLINE A operator()(A dot) const { return cap == 0 ? dot * gain : tanh(dot * gain) * cap; }
};

// shiftFor is what scores are lessened by, given their peak.
INLINE A shiftFor(A peak) { return peak == -infinity<A>() ? 0 : peak; }

// Attended is N elements of a query's attention on some keys, not yet divided by the total.
template <int N> struct Attended {
  A peak = -infinity<A>(), total = 0;
  Pack<A, N> sums = {};

  static INLINE Attended load(const A *record, int dim, int element) {
    const auto statistics = read<2>(record + (dim + 1) / 2 * 2);
    return {statistics.at[0], statistics.at[1], read<N>(record + element)};
  }
  INLINE void save(A *record, int dim, int element) const {
    write<N>(record + element, sums);
    if (element == 0) write<2>(record + (dim + 1) / 2 * 2, Pack<A, 2>{{peak, total}});
  }
  // merge changes no bit if either side has seen no key.
  INLINE void merge(const Attended &later) {
    const A highest = fmax(peak, later.peak), own = pow2(peak - shiftFor(highest)), other = pow2(later.peak - shiftFor(highest));
    peak = highest;
    total = fma(total, own, later.total * other);
#pragma unroll
    for (int e = 0; e < N; e++) sums.at[e] = fma(sums.at[e], own, later.sums.at[e] * other);
  }
};

INLINE int recordLength(int dim) { return (dim + 1) / 2 * 2 + recordExtra; }

template <int N> INLINE void emit(const CacheArgs &a, const Run &run, int row, int element, Attended<N> all) {
  if (a.sinks) all.merge({anyFloat<A>(a.sinks, a.sinksType, run.headOf(row)) * A(CUDART_L2E), 1});
  A out[N];
#pragma unroll
  for (int e = 0; e < N; e++) out[e] = all.total == 0 ? 0 : all.sums.at[e] / all.total;
  write<N>(a.out + a.headStart(run.tokenOf(row), run.headOf(row), a.heads) + element, Pack<Stored, N>::of(out));
}

INLINE A *recordOf(const CacheArgs &a, const Run &run, int row, int which) {
  return a.records + ((run.tokenOf(row) * a.heads + run.headOf(row)) * a.recordsEach + which) * recordLength(a.dim);
}

// finishSpan merges the warps' records of the span-th span of a run, which lie in shared memory by row and then by warp.
// A block that has all the spans carries their merged records along, in two places by turns.
template <int N> INLINE void finishSpan(const CacheArgs &a, const Run &run, int span, const A *ofWarps) {
  const int dim = a.dim, length = recordLength(dim);
  const bool alone = gridDim.y == 1 || run.spans == 1;
  __syncthreads();
  for (int i = threadIdx.x * N; i < run.rows() * dim; i += blockDim.x * N) {
    const int row = i / dim, element = i % dim;
    Attended<N> own, all;
#pragma unroll
    for (int warp = 0; warp < spanWarps; warp++) own.merge(Attended<N>::load(ofWarps + (warp * run.rows() + row) * length, dim, element));
    if (!alone) {
      own.save(recordOf(a, run, row, span), dim, element);
      continue;
    }
    if (span > 0) all = Attended<N>::load(recordOf(a, run, row, (span - 1) % 2), dim, element);
    all.merge(own);
    if (span == run.spans - 1) emit(a, run, row, element, all);
    else all.save(recordOf(a, run, row, span % 2), dim, element);
  }
  __syncthreads();
}

// mergesRun reports whether this block is the last of several that share a run, and so must merge all its spans.
INLINE bool mergesRun(const CacheArgs &a, const Run &run) {
  const int blocks = min(int(gridDim.y), run.spans);
  if (blocks == 1) return false;
  bool isLast = false;
  if (threadIdx.x == 0) {
    int earlier;
    asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(earlier) : "l"(a.arrivals + run.token * a.heads + run.head) : "memory");
    isLast = earlier == blocks - 1;
  }
  return __syncthreads_or(isLast);
}
