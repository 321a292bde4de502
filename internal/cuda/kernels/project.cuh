// What the kernels of kernel.Project share. One kernel multiplies, and leaves partial sums. Another adds those up,
// with the bias and the adapter's term, and does what follows.
//
// The depth is cut into splits by the weights' sizes alone, and each split is summed in order. So a row's bits depend on no other row.
#pragma once

#include "functions.cuh"
#include "overlap.cuh"

MIRRORED constexpr int mostProjections = 3;
// A block multiplies by so many columns of one matrix.
MIRRORED constexpr int projectColumns = 128;
MIRRORED constexpr int projectThreads = 256;
// A warp multiplies so much of a row by one row of an adapter's first matrix.
MIRRORED constexpr int shrinkDepth = 2048;

MIRRORED struct ProjectionArgs {
  i64 columns, firstColumn, firstTile;
  const Stored *weights, *bias, *down, *up;
  void *y;
};

MIRRORED struct ProjectArgs {
  i64 rows, depth, columns, parts, splits, splitDepth, transposed;
  i64 rank, chunks, slotCount;
  const Stored *x;
  const int *slots;
  A *partials; // splits × rows × columns
  A *shrunk;   // rows × parts × chunks × rank
  ProjectionArgs part[mostProjections];

  // slotOf gives 0 for a row without an adapter.
  INLINE i64 slotOf(int row) const {
    const int slot = slots ? slots[row] : 0;
    return slot > 0 && slot < slotCount ? slot : 0;
  }
  INLINE int partAt(int column) const { return (parts > 1 && column >= part[1].firstColumn) + (parts > 2 && column >= part[2].firstColumn); }
};

// Tile is a block's share of the products. Neighbouring blocks share their weights, if there are many rows.
struct Tile {
  int index, part; // among the tiles of columns
  const ProjectionArgs &of;
  int firstRow, firstColumn, from, to;
  A *partials;

  static INLINE int partOf(const ProjectArgs &a, int tile) {
    return (a.parts > 1 && tile >= a.part[1].firstTile) + (a.parts > 2 && tile >= a.part[2].firstTile);
  }
  INLINE Tile(const ProjectArgs &a, int tileRows) : Tile(a, tileRows, ceilDiv(a.rows, tileRows)) {}
  INLINE Tile(const ProjectArgs &a, int tileRows, int rowTiles) : index(blockIdx.x / rowTiles), part(partOf(a, index)), of(a.part[part]) {
    firstRow = blockIdx.x % rowTiles * tileRows;
    firstColumn = (index - of.firstTile) * projectColumns;
    from = blockIdx.y * a.splitDepth;
    to = min(from + a.splitDepth, a.depth);
    partials = a.partials + blockIdx.y * a.rows * a.columns + of.firstColumn;
  }
  INLINE void store(const ProjectArgs &a, int row, int column, A sum) const {
    if (firstRow + row < a.rows && firstColumn + column < of.columns) partials[(firstRow + row) * a.columns + firstColumn + column] = sum;
  }
};

// dot has a warp multiply some of a row by some weights. It waits for the earlier kernels only once it has asked for the first of those.
template <int N> INLINE A dot(const Stored *x, const Stored *weights, int depth) {
  constexpr int batch = 8; // of vectors that are loaded at once
  A sum = 0;
#pragma unroll 1
  for (int start = 0; start < depth; start += batch * 32 * N) {
    const auto load = [&](const Stored *from, int j) {
      const int k = start + (j * 32 + threadIdx.x % 32) * N;
      return k < depth ? read<N>(from + k) : Pack<Stored, N>{};
    };
    Pack<Stored, N> right[batch];
#pragma unroll
    for (int j = 0; j < batch; j++) right[j] = load(weights, j);
    awaitEarlier();
#pragma unroll
    for (int j = 0; j < batch; j++) {
      const auto left = load(x, j);
#pragma unroll
      for (int e = 0; e < N; e++) sum = fma(left.get(e), right[j].get(e), sum);
    }
  }
  return warpReduce(sum, 32, Add());
}

// shrink multiplies the rows by their adapters' first matrices. So many warps of each block share the work, and this is one of them.
template <int N> INLINE void shrink(const ProjectArgs &a, int warp, int warps) {
  const unsigned blocks = gridDim.x * gridDim.y, rank = a.rank, chunks = a.chunks, parts = a.parts;
  for (unsigned i = (blockIdx.y * gridDim.x + blockIdx.x) * warps + warp; i < a.rows * parts * chunks * rank; i += blocks * warps) {
    const int from = i / rank % chunks * shrinkDepth, row = i / rank / chunks / parts;
    const Stored *down = a.part[i / rank / chunks % parts].down;
    const i64 slot = a.slotOf(row);
    if (!down || !slot) continue;
    const A sum = dot<N>(a.x + row * a.depth + from, down + (slot * rank + i % rank) * a.depth + from, min(shrinkDepth, int(a.depth) - from));
    if (threadIdx.x % 32 == 0) a.shrunk[i] = sum;
  }
}

template <int N> INLINE Pack<Stored, N> swiGLU(Pack<Stored, N> gate, Pack<Stored, N> up) {
  A y[N];
#pragma unroll
  for (int e = 0; e < N; e++) y[e] = activation<sizeof(Stored) == 2>(kernel::SwiGLU, gate.get(e), up.get(e));
  return Pack<Stored, N>::of(y);
}
