// What the attention kernels share. They compute the scores a tile at a time, and again for the gradients,
// instead of storing them ("FlashAttention-2", Dao, 2023). A block owns some rows of one side, queries or
// keys, and streams the other side past them. Unlike in the paper, the queries' gradient has a kernel of
// its own, so no sum crosses blocks and every run gives the same bits.
//
// Scores are in base 2. The forward pass saves each query's shift and the
// logarithm of its sum; the backward pass adds δ = Σ dOut·out, and then
//
//   p = 2^(score − shift − logSum)    dScore = p·(dOut·v − δ)
#pragma once

#include "pack.cuh"

typedef Compute<Stored> A;

MIRRORED struct ScoreMask {
  const void *data;
  i64 type, perBatch, perHead, perQuery, perKey;
};

// HeadTensor is batch × heads × length × dim, of which only the last axis need be packed.
MIRRORED struct HeadTensor {
  Stored *data;
  i64 perBatch, perHead, perRow;

  INLINE Stored *at(int batch, int head, int row) const { return data + batch * perBatch + head * perHead + row * perRow; }
  // head counts through the batch, each entry of which has so many heads.
  INLINE Stored *rowOf(int head, int heads, int row) const { return at(head / heads, head % heads, row); }
};

struct alignas(2 * sizeof(A)) Pair {
  A first, second;
};

MIRRORED struct AttentionArgs {
  i64 batch, heads, keyHeads, queries, keys, dim;
  i64 paddedQueries;
  double scale;
  i64 diagonal; // query i sees the keys up to i + diagonal
  i64 general;  // there are masks, or the scale is not positive
  HeadTensor q, k, v, dOut, out, dq, dk, dv;
  Pair *saved;   // shift and logSum
  Pair *offsets; // shift, plus logSum unless general, and δ; padded
  ScoreMask hide, add;

  INLINE int group() const { return int(heads) / int(keyHeads); }
  INLINE bool sees(int query, int key) const { return key <= query + int(diagonal) && key < int(keys); }

  // head counts through the batch.
  INLINE i64 maskAt(const ScoreMask &m, int head, int query, int key) const {
    return head / int(heads) * m.perBatch + head % int(heads) * m.perHead + min(query, int(queries) - 1) * m.perQuery + min(key, int(keys) - 1) * m.perKey;
  }
  INLINE bool hides(int head, int query, int key) const { return isAbove(hide.data, hide.type, maskAt(hide, head, query, key)); }
  INLINE A added(int head, int query, int key) const { return either<Stored>(add.data, add.type, maskAt(add, head, query, key)); }
};

// inBase2 keeps the lowest finite number, which is a common mask, from becoming −Inf.
INLINE A inBase2(A score) {
  const A lowest = sizeof(A) == 4 ? -2.3e38 : -1.2e308;
  return (score < lowest && !isinf(score) ? lowest : score) * A(CUDART_L2E);
}

// What a kernel computes.
enum Wanted { outputs = 1, queryGrads = 2, keyGrads = 4, valueGrads = 8 };

// Work is a block's rows, and the steps in which it streams the other side: for keys, over each head of their group.
template <int Wants, int Rows, int Step> struct Work {
  static constexpr bool ownsKeys = Wants & (keyGrads | valueGrads);
  int head, first;
  int streamedHead, from, stepsPerHead, steps;

  INLINE explicit Work(const AttentionArgs &a) {
    // The longest blocks go first, within sections of heads whose operands stay in the cache.
    constexpr int section = 8;
    const int tiles = ceilDiv(ownsKeys ? a.keys : a.queries, Rows), all = a.batch * (ownsKeys ? a.keyHeads : a.heads);
    const int base = blockIdx.x / (section * tiles) * section, within = blockIdx.x % (section * tiles), size = min(section, all - base);
    head = base + within % size, first = (ownsKeys ? within / size : tiles - 1 - within / size) * Rows;
    streamedHead = ownsKeys ? head * a.group() : head / a.group();
    from = ownsKeys ? max(first - int(a.diagonal), 0) / Step * Step : 0;
    const int to = ownsKeys ? a.queries : min(a.keys, min(i64(first + Rows), a.queries) + a.diagonal);
    stepsPerHead = ceilDiv(max(to - from, 0), Step), steps = stepsPerHead * (ownsKeys ? a.group() : 1);
  }

  // at gives a step's head and first row.
  INLINE int2 at(int step) const {
    if (!ownsKeys || steps == stepsPerHead) return {streamedHead, from + step * Step};
    return {streamedHead + step / stepsPerHead, from + step % stepsPerHead * Step};
  }
};

// savedFor gives a row that saw nothing a logSum that makes every p 0.
INLINE Pair savedFor(A top, A sum) { return sum == 0 ? Pair{0, infinity<A>()} : Pair{top, log2(sum)}; }

// madeFinite stands in for a key in the product with dScore, where a hidden one must count for nothing.
INLINE A madeFinite(A k) {
  const A most = std::is_same_v<Stored, float16> ? 65504 : sizeof(A) == 4 ? 3e38 : 1e308;
  return isnan(k) ? 0 : isinf(k) ? copysign(most, k) : k;
}
