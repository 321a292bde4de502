// Cuts masks into the tiles of masktiles.cuh, with a block for each.
// targets: float16:90a bfloat16:90a
#include "masktiles.cuh"

MIRRORED struct MaskTilesArgs {
  AttentionArgs attention;
  MaskTiles tiles;
};

// Tile is a block's part of the scores.
template <bool OfKeys> struct Tile {
  static constexpr int columns = OfKeys ? maskTileQueries : maskTileKeys;
  const AttentionArgs &a;
  int head, row, column;
  bool outOfBounds;

  INLINE explicit Tile(const MaskTilesArgs &args) : a(args.attention) {
    const MaskTiles &tiles = args.tiles;
    i64 rest = blockIdx.x;
    column = takeRemainder(rest, tiles.columns) * columns;
    row = takeRemainder(rest, tiles.rows) * maskTileRows;
    head = takeRemainder(rest, tiles.heads);
    head += rest * a.heads;
    // With one tile along an axis, the mask may stand for others too.
    const Span seen = Side<OfKeys, maskTileRows>::seenByAny(a, -1, row);
    outOfBounds = tiles.rows > 1 && tiles.columns > 1 && (column >= seen.hi || column + columns <= seen.lo);
  }

  // read gives use each of the thread's elements of a mask. Those past the edge repeat the last.
  template <class T, class F> INLINE void read(const ScoreMask &m, F use) const {
    const T *first = (const T *)m.data + a.maskAt(m, head, 0, 0);
    const int lastRow = Side<OfKeys, 1>::length(a) - 1, lastColumn = Side<!OfKeys, 1>::length(a) - 1;
    const i64 perRow = OfKeys ? m.perKey : m.perQuery, perColumn = OfKeys ? m.perQuery : m.perKey;
#pragma unroll
    for (int e = 0; e < columns / 2; e++) {
      const int i = min(row + rowInTile() + e / 2 % 2 * 8, lastRow), j = min(column + int(threadIdx.x % 4) * 2 + e / 4 * 8 + e % 2, lastColumn);
      use(e, __ldg(first + i * perRow + j * perColumn));
    }
  }
};

template <bool OfKeys> INLINE TileKind tileVisible(const Tile<OfKeys> &tile, const MaskTiles &tiles) {
  constexpr unsigned all = ~0u >> (32 - tile.columns / 4);
  Chosen seen = {all, all};
  hidingUpTo(tile.a.hide.type, [&](auto most) {
    tile.template read<decltype(most)>(tile.a.hide, [&](int e, auto bits) {
      if (bits != 0 && bits <= most) seen.remove(e);
    });
  });
  tiles.visible(blockIdx.x)[threadIdx.x] = seen;
  if (!__syncthreads_or(seen.upper | seen.lower)) return allHidden;
  return __syncthreads_or((seen.upper & seen.lower) != all) ? affected : unaffected;
}

template <class T, int N> INLINE void storeTerms(uint4 *to, const float (&terms)[N]) {
  constexpr int vector = 16 / sizeof(T);
#pragma unroll
  for (int i = 0; i < N / vector; i++) {
    const auto packed = Pack<T, vector>::of(*(const float(*)[vector])(terms + i * vector));
    to[i * tileThreads + threadIdx.x] = *(const uint4 *)&packed;
  }
}

template <bool OfKeys> INLINE TileKind tileTerms(const Tile<OfKeys> &tile, const MaskTiles &tiles) {
  Accumulator<Tile<OfKeys>::columns> terms = {};
#pragma unroll 1
  for (int i = 0; i < 2; i++) {
    const ScoreMask m = i ? tile.a.bias : tile.a.add;
    if (m.data && m.type == kernel::Float32) tile.template read<float>(m, [&](int e, float x) { terms[e] += x; });
    else if (m.data) tile.template read<Stored>(m, [&](int e, Stored x) { terms[e] += float(x); });
  }
  bool any = false;
#pragma unroll
  for (float &term : terms) any |= term != 0, term = keptFinite(term);
  if (!__syncthreads_or(any)) return unaffected;
  if (tiles.isWide()) storeTerms<float>(tiles.terms(blockIdx.x, tile.columns), terms);
  else storeTerms<Stored>(tiles.terms(blockIdx.x, tile.columns), terms);
  return affected;
}

#define TILE(name, function, ofKeys)                                                                                   \
  extern "C" __global__ void __launch_bounds__(tileThreads) name(const __grid_constant__ MaskTilesArgs args) {         \
    const Tile<ofKeys> tile(args);                                                                                     \
    const TileKind kind = tile.outOfBounds ? unaffected : function(tile, args.tiles);                                  \
    if (threadIdx.x == 0) args.tiles.kinds[blockIdx.x] = kind;                                                         \
  }
TILE(visibleForward, tileVisible, false)
TILE(visibleBackward, tileVisible, true)
TILE(termsForward, tileTerms, false)
TILE(termsBackward, tileTerms, true)

// countHidden has a thread for each column of tiles.
extern "C" __global__ void countHidden(const __grid_constant__ MaskTiles tiles) {
  i64 head = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  const int column = takeRemainder(head, tiles.columns);
  if (head >= tiles.batch * tiles.heads) return;
  int hidden = 0;
#pragma unroll 8
  for (int row = 0; row < tiles.rows; row++) {
    const int tile = (head * tiles.rows + row) * tiles.columns + column;
    tiles.hiddenBefore[tile] = hidden;
    hidden = tiles.kindOf(tile) == allHidden ? hidden + 1 : 0;
  }
}
