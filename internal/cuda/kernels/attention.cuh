// What the attention kernels share. They compute the scores a tile at a time, and again for the gradients,
// instead of storing them ("FlashAttention-2", Dao, 2023). A block owns some rows of one side, queries or
// keys, and streams the other side past them. Every sum goes in a fixed order, so every run gives the same bits.
//
// Scores are in base 2. The forward pass saves each query's shift and the
// logarithm of its sum; the backward pass adds δ = Σ dOut·out, and then
//
//   p = 2^(score − shift − logSum)    dScore = p·(dOut·v − δ)
#pragma once

#include "dropout.cuh"
#include "pack.cuh"

typedef Compute<Stored> A;

MIRRORED struct ScoreMask {
  const void *data;
  i64 type, perBatch, perHead, perQuery, perKey;
};

// HeadTensor is batch × heads × length × dim, of which only the last axis need be packed.
MIRRORED struct HeadTensor {
  Stored *data;
  i64 perBatch, perHead, perRow, dim;

  INLINE Stored *at(int batch, int head, int row) const { return data + batch * perBatch + head * perHead + row * perRow; }
  // head counts through the batch, each entry of which has so many heads.
  INLINE Stored *rowOf(int head, int heads, int row) const { return at(head / heads, head % heads, row); }
};

struct Pair {
  A first, second;
};

// Offsets is what the backward pass subtracts for two adjacent queries: shift + logSum, and δ.
struct alignas(16) Offsets {
  A shifts[2], deltas[2];
};

// Span is the rows [lo, hi), and may end before it begins.
struct Span {
  int lo, hi;
  INLINE bool has(int row) const { return row >= lo && row < hi; }
  INLINE bool covers(int first, int count) const { return first >= lo && first + count <= hi; }
};

// keptFinite keeps the lowest finite number, which is a common mask, from becoming −Inf in base 2.
INLINE A keptFinite(A score) {
  const A lowest = sizeof(A) == 4 ? -2.3e38 : -1.2e308;
  return score < lowest && !isinf(score) ? lowest : score;
}

INLINE A inBase2(A score) { return keptFinite(score) * A(CUDART_L2E); }

// hidingUpTo gives use the greatest bits that hide, in an unsigned type of the size of a mask's elements.
// By its bits, a float is above 0 if it lies between 0 and the NaNs.
template <class F> INLINE void hidingUpTo(int type, F use) {
  if (type == kernel::Uint8) use((unsigned char)0xff);
  else if (type == kernel::Float32) use(0x7f800000u);
  else if (type == kernel::Float64) use(0x7ff0000000000000ull);
  else use((unsigned short)(type == kernel::Float16 ? 0x7c00 : 0x7f80));
}

// Heads count through the batch, unless a batch is given too.
MIRRORED struct AttentionArgs {
  i64 batch, keyBatch, heads, keyHeads, queries, keys;
  i64 paddedQueries;
  i64 firstHead, headCount; // those whose rows this launch owns
  i64 section;              // how many heads' operands the cache holds
  double scale, cap, scaleOverCap; // the last two are 0 for no cap
  i64 behind, ahead; // query i sees the keys from i + behind to i + ahead
  const int2 *documents;
  i64 documentsPerBatch;
  i64 general; // there is more to a score than a positive scale and bounds
  HeadTensor q, k, v, dOut, out, dq, dk, dv;
  Pair *saved;      // shift and logSum
  Offsets *offsets; // of the padded queries
  A *residues;      // what rounding took from their shift + logSum: beside a mask of −1e9, all of logSum
  A *lse;
  const A *dLSE;
  A *dScores;             // of the launch's heads, for a bias; any cap's slope is then left out of dq too
  char *spoiled;          // for each 16 padded queries, whether tensor cores gave a result that is not finite
  ScoreMask hide, add, bias, sinks;
  Draws dropout;

  INLINE int group() const { return int(heads) / int(keyHeads); }
  INLINE int readers() const { return group() * (int(batch) / int(keyBatch)); }
  // readerOf gives the nth head of queries that reads a head of keys.
  INLINE int readerOf(int keyHead, int n) const { return n / group() * int(heads) + keyHead * group() + n % group(); }
  INLINE int keyHeadOf(int head) const { return head / group() % int(keyBatch * keyHeads); }

  // within narrows a span to a row's document. A batch of −1 stands for any.
  INLINE Span within(Span s, int batch, int row) const {
    if (!documents || batch < 0) return s;
    const int2 document = __ldg(documents + batch * documentsPerBatch + min(row, int(keys) - 1));
    return {max(s.lo, document.x), min(s.hi, document.y)};
  }
  // Neither end of these spans falls as the row rises.
  INLINE Span keysOf(int batch, int query) const { return within({max(query + int(behind), 0), min(query + int(ahead) + 1, int(keys))}, batch, query); }
  INLINE Span queriesOf(int batch, int key) const { return within({max(key - int(ahead), 0), min(key - int(behind) + 1, int(queries))}, batch, key); }

  INLINE i64 maskAt(const ScoreMask &m, int head, int query, int key) const {
    return head / int(heads) * m.perBatch + head % int(heads) * m.perHead + min(query, int(queries) - 1) * m.perQuery + min(key, int(keys) - 1) * m.perKey;
  }
  INLINE bool hides(int head, int query, int key) const { return isAbove(hide.data, hide.type, maskAt(hide, head, query, key)); }
  INLINE A read(const ScoreMask &m, int head, int query, int key) const { return m.data ? either<Stored>(m.data, m.type, maskAt(m, head, query, key)) : 0; }
  INLINE Offsets &offsetsOf(int head, int query) const { return offsets[(head * paddedQueries + query) >> 1]; }
  INLINE A &residueOf(int head, int query) const { return residues[head * paddedQueries + query]; }
  INLINE A deltaOf(int head, int query) const { return offsetsOf(head, query).deltas[query % 2]; }
  INLINE i64 scoreAt(int head, int query, int key) const { return (head * queries + query) * keys + key; }
};

// product rounds, whatever is added next. So a score has the same bits in both passes, even beside a mask of −1e9.
INLINE float product(float x, float y) { return __fmul_rn(x, y); }
INLINE double product(double x, double y) { return __dmul_rn(x, y); }

// closeRow adds any sink to a query's sum of 2^(score − top), and gives the factor of its output.
// A query that saw nothing gets a logSum that makes every p 0.
INLINE A closeRow(const AttentionArgs &a, int head, int query, A top, A sum, bool saves) {
  A decay = 1;
  if (a.sinks.data) {
    const A sink = inBase2(a.read(a.sinks, head, 0, 0));
    if (sink > top) decay = pow2(top - sink), sum = fma(sum, decay, A(1)), top = sink;
    else if (sink != -infinity<A>()) sum += pow2(sink - top);
  }
  if (saves) {
    const i64 row = head * a.queries + query;
    const A logSum = sizeof(Stored) == 2 ? __log2f(sum) : log2(sum);
    a.saved[row] = sum == 0 ? Pair{0, infinity<A>()} : Pair{top, logSum};
    if (a.lse) a.lse[row] = (top + logSum) * A(CUDART_LN2);
  }
  return sum == 0 ? 0 : sizeof(Stored) == 2 ? __fdividef(decay, sum) : decay / sum;
}

// What a kernel computes.
enum Wanted { outputs = 1, queryGrads = 2, keyGrads = 4, valueGrads = 8 };

// Side is what depends on whether a block owns so many Rows of keys, or of queries.
template <bool OfKeys, int Rows> struct Side {
  static INLINE int length(const AttentionArgs &a) { return OfKeys ? a.keys : a.queries; }
  static INLINE int tiles(const AttentionArgs &a) { return ceilDiv(length(a), Rows); }
  static INLINE Span spanOf(const AttentionArgs &a, int batch, int row) { return OfKeys ? a.queriesOf(batch, row) : a.keysOf(batch, row); }

  // seenByAny and seenByAll are of the rows from first on.
  static INLINE Span seenByAny(const AttentionArgs &a, int batch, int first, int rows = Rows) {
    return {spanOf(a, batch, first).lo, spanOf(a, batch, min(first + rows, length(a)) - 1).hi};
  }
  static INLINE Span seenByAll(const AttentionArgs &a, int batch, int first, int rows = Rows) {
    return {spanOf(a, batch, min(first + rows, length(a)) - 1).lo, spanOf(a, batch, first).hi};
  }

  // nth gives the head and the first row of a piece of work. Those that are longest under a causal mask go first, within sections.
  static INLINE int2 nth(const AttentionArgs &a, int n) {
    const int perSection = int(a.section) * tiles(a), base = n / perSection * int(a.section), within = n % perSection;
    const int size = min(int(a.section), int(a.headCount) - base), rank = within / size;
    return {int(a.firstHead) + base + within % size, (OfKeys ? rank : tiles(a) - 1 - rank) * Rows};
  }
};

// Work is a block's rows, and the steps in which it streams the other side: for keys, over each head that reads them.
template <int Wants, int Rows, int Step> struct Work : Side<(Wants & (keyGrads | valueGrads)) != 0, Rows> {
  static constexpr bool ownsKeys = Wants & (keyGrads | valueGrads);
  int head, first;
  int streamedHead, from, stepsPerHead, steps;

  INLINE Work(const AttentionArgs &a, int2 own) : head(own.x), first(own.y) {
    const Span span = this->seenByAny(a, documentsBatch(a), first);
    streamedHead = ownsKeys ? a.readerOf(head, 0) : a.keyHeadOf(head);
    from = span.lo / Step * Step, stepsPerHead = ceilDiv(max(span.hi - from, 0), Step), steps = stepsPerHead * (ownsKeys ? a.readers() : 1);
  }
  INLINE explicit Work(const AttentionArgs &a) : Work(a, Work::nth(a, blockIdx.x)) {}

  // documentsBatch is −1 for keys that the batch shares, whose steps differ in their documents.
  INLINE int documentsBatch(const AttentionArgs &a) const { return !ownsKeys ? head / int(a.heads) : a.keyBatch < a.batch ? -1 : head / int(a.keyHeads); }

  // wholeSpan is what so many of the rows, from some row on, all see in every step.
  INLINE Span wholeSpan(const AttentionArgs &a, int row, int rows) const {
    return documentsBatch(a) >= 0 || !a.documents ? this->seenByAll(a, documentsBatch(a), row, rows) : Span{};
  }

  // at gives a step's head and first row.
  INLINE int2 at(const AttentionArgs &a, int step) const {
    if (!ownsKeys || steps == stepsPerHead) return {streamedHead, from + step * Step};
    return {a.readerOf(head, step / stepsPerHead), from + step % stepsPerHead * Step};
  }
};

// madeFinite stands in for a key in the product with dScore, where a hidden one must count for nothing.
INLINE A madeFinite(A k) {
  const A most = std::is_same_v<Stored, float16> ? 65504 : sizeof(A) == 4 ? 3e38 : 1e308;
  return isnan(k) ? 0 : isinf(k) ? copysign(most, k) : k;
}

template <int N> INLINE Pack<Stored, N> madeFinite(Pack<Stored, N> keys) {
  A values[N];
#pragma unroll
  for (int e = 0; e < N; e++) values[e] = madeFinite(keys.get(e));
  return Pack<Stored, N>::of(values);
}
