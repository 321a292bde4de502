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
  i64 rank, chunks, slotCount, fetches;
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

// Shrinkers are the warps that multiply by the adapters' first matrices: so many of each block, of which this is one.
struct Shrinkers {
  int own, warps;

  template <class F> INLINE void eachProduct(const ProjectArgs &a, F work) const {
    const unsigned blocks = gridDim.x * gridDim.y, rank = a.rank, chunks = a.chunks, parts = a.parts;
    for (unsigned i = (blockIdx.y * gridDim.x + blockIdx.x) * warps + own; i < a.rows * parts * chunks * rank; i += blocks * warps) {
      const int from = i / rank % chunks * shrinkDepth, row = i / rank / chunks / parts;
      const Stored *down = a.part[i / rank / chunks % parts].down;
      const i64 slot = a.slotOf(row);
      if (down && slot) work(a.shrunk[i], a.x + row * a.depth + from, down + (slot * rank + i % rank) * a.depth + from, min(shrinkDepth, int(a.depth) - from));
    }
  }

  INLINE void prefetch(const ProjectArgs &a) const {
    if (threadIdx.x % 32 == 0 && a.fetches & 1) eachProduct(a, [](A &, const Stored *, const Stored *down, int depth) { ::prefetch(down, depth * sizeof(Stored)); });
  }

  // shrink waits for the earlier kernels itself, once it has asked for its first weights.
  template <int N> INLINE void shrink(const ProjectArgs &a) const {
    eachProduct(a, [](A &shrunk, const Stored *x, const Stored *down, int depth) {
      constexpr int batch = 8; // of vectors that are loaded at once
      A sum = 0;
#pragma unroll 1
      for (int start = 0; start < depth; start += batch * 32 * N) {
        const int first = start + threadIdx.x % 32 * N;
        Pack<Stored, N> weights[batch] = {};
#pragma unroll
        for (int j = 0; j < batch; j++)
          if (first + j * 32 * N < depth) weights[j] = read<N>(down + first + j * 32 * N);
        awaitEarlier();
#pragma unroll
        for (int j = 0; j < batch; j++) {
          const auto own = first + j * 32 * N < depth ? read<N>(x + first + j * 32 * N) : Pack<Stored, N>{};
#pragma unroll
          for (int e = 0; e < N; e++) sum = fma(own.get(e), weights[j].get(e), sum);
        }
      }
      sum = warpReduce(sum, 32, Add());
      if (threadIdx.x % 32 == 0) shrunk = sum;
    });
  }
};

INLINE Shrinkers allWarps() { return {int(threadIdx.x) / 32, projectThreads / 32}; }

template <int N> INLINE Pack<Stored, N> swiGLU(Pack<Stored, N> gate, Pack<Stored, N> up) {
  A y[N];
#pragma unroll
  for (int e = 0; e < N; e++) y[e] = activation<sizeof(Stored) == 2>(kernel::SwiGLU, gate.get(e), up.get(e));
  return Pack<Stored, N>::of(y);
}
