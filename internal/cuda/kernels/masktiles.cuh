// Masks as the kernels of pipeline.cuh read them: in tiles, each in the order in which two warp groups hold its scores.
// So a mask of any type and strides takes a few vector loads, and a tile on which it has no effect takes none.
#pragma once

#include "tiles.cuh"

constexpr int tileThreads = 256;

// A tile has so many rows of the side that a block owns. The columns are keys in the forward pass, and queries in the backward pass.
MIRRORED constexpr int maskTileRows = 128;
MIRRORED constexpr int maskTileKeys = 128;
MIRRORED constexpr int maskTileQueries = 64;

enum TileKind : char { unaffected, affected, allHidden };

// MaskTiles has one entry along each axis that its mask repeats along.
MIRRORED struct MaskTiles {
  void *data; // a Chosen for each thread, or vectors of terms for one thread after another
  TileKind *kinds;
  int *hiddenBefore; // in the backward pass, how many tiles just above each are all hidden
  i64 type;          // of the terms
  i64 batch, heads, rows, columns; // the last two count tiles

  INLINE int at(int entry, int head, int row, int column) const {
    const int first = min(entry, int(batch) - 1) * int(heads) + min(head, int(heads) - 1);
    return (first * int(rows) + min(row, int(rows) - 1)) * int(columns) + min(column, int(columns) - 1);
  }
  INLINE TileKind kindOf(int tile) const { return kinds ? TileKind(__ldg((const char *)kinds + tile)) : unaffected; }
  INLINE Chosen *visible(int tile) const { return (Chosen *)data + i64(tile) * tileThreads; }
  INLINE bool isWide() const { return type == kernel::Float32; }
  INLINE int vectorsEach(int columnsOfTile) const { return columnsOfTile / (isWide() ? 8 : 16); }
  INLINE uint4 *terms(int tile, int columnsOfTile) const { return (uint4 *)data + i64(tile) * vectorsEach(columnsOfTile) * tileThreads; }
};

// Terms is a thread's part of a tile of what is added to the scores. Its first vectors are loaded at once, to arrive during a product.
template <int Columns> struct Terms {
  static constexpr int early = 8;
  uint4 held[early] = {};
  const uint4 *vectors;
  bool wide;

  INLINE Terms(const MaskTiles &tiles, int tile, bool present) : vectors(tiles.terms(tile, Columns) + threadIdx.x), wide(tiles.isWide()) {
    if (!present) return;
#pragma unroll
    for (int i = 0; i < early; i++)
      if (i < Columns / 16 || wide) held[i] = __ldg(vectors + i * tileThreads);
  }

  // score gives scores in base 2, rounded at each step as in all the other kernels.
  INLINE void score(Accumulator<Columns> &scores, const Accumulator<Columns> &dots, float scale) const {
    auto from = [&](auto vector) {
      constexpr int length = 16 / sizeof(vector.stored(0));
#pragma unroll
      for (int e = 0; e < Columns / 2; e++) {
        if (e % length == 0) *(uint4 *)&vector = e / length < early ? held[e / length] : __ldg(vectors + e / length * tileThreads);
        scores[e] = product(product(dots[e], scale) + vector.get(e % length), float(CUDART_L2E));
      }
    };
    if (wide) from(Pack<float, 4>());
    else from(Pack<Stored, 8>());
  }
};
