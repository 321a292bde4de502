// Segment GEMM on the tensor cores of compute capability 8. A block takes one tile after another, and cp.async
// runs some stages ahead of mma.sync, from the end of one tile into the next.
// targets: float16:80 bfloat16:80
#include "ampere.cuh"
#include "copies.cuh"
#include "segments.cuh"

constexpr int height = 128, width = 128, depth = 64, stages = 3;
constexpr int vector = 8, warpSide = 64, threads = height / warpSide * width / warpSide * 32;
constexpr int leftBytes = height * depth * 2, stageBytes = (height + width) * depth * 2;

// placeOf is where a vector of a line lies, in bytes. It is swizzled, so that ldmatrix meets no bank twice.
template <int Vectors> INLINE unsigned placeOf(int line, int v) { return (line * Vectors + (v ^ line % 8)) * 16; }

// pinned keeps a number in a register. The assembler would compute it again in each step.
INLINE unsigned pinned(unsigned n) { return __shfl_sync(~0u, n, threadIdx.x); }

// Panel is a thread's share of one factor, of which a stage holds Side × depth elements.
template <int Side, bool AlongK> struct Panel {
  static constexpr int vectors = (AlongK ? depth : Side) / vector, linesAtOnce = threads / vectors;
  const Stored *source;
  int size; // what the factor has along i, from this thread's first element on
  unsigned place = pinned(placeOf<vectors>(line(), along() / vector));

  INLINE static int line() { return threadIdx.x / vectors; }
  INLINE static int along() { return threadIdx.x % vectors * vector; }

  INLINE void aim(Operand<Stored> from, int side) { source = from.data + line() * from.stride + along(), size = side - (AlongK ? line() : along()); }

  // load starts the next step, with zeros where the factor has no elements. Whole says that every line is of whole vectors.
  template <bool Whole> INLINE void load(unsigned stage, int stride, int steps) {
    const int lines = AlongK ? size : steps - line(), length = AlongK ? steps - along() : size;
#pragma unroll
    for (int i = 0; i < (AlongK ? Side : depth); i += linesAtOnce) {
      const unsigned to = stage + place + i * vectors * 16;
      const Stored *from = source + size_t(unsigned(i)) * unsigned(stride);
      const int present = i < lines ? length : 0;
      if (Whole || (stride % vector == 0 && size_t(from) % 16 == 0)) {
        copyAsync<128>(to, from, present > 0);
      } else {
        Pack<Stored, vector> elements;
#pragma unroll
        for (int e = 0; e < vector; e += 2) elements.setPair(e, e < present ? from[e] : Stored(0.0f), e + 1 < present ? from[e + 1] : Stored(0.0f));
        *(Pack<Stored, vector> *)__cvta_shared_to_generic(to) = elements;
      }
    }
    source += AlongK ? depth : size_t(unsigned(depth)) * unsigned(stride);
  }

  // corner is where a lane points ldmatrix for the four 8×8 squares at (i, 0), going first along i or first along k.
  template <bool IFirst> INLINE static unsigned corner(int i) {
    const int lane = threadIdx.x % 32, low = lane / 8 % 2 * 8, high = lane / 16 * 8, k = IFirst ? high : low;
    i += IFirst ? low : high;
    return pinned(AlongK ? placeOf<vectors>(i + lane % 8, k / vector) : placeOf<vectors>(k + lane % 8, i / vector));
  }

  // read takes the squares that lie at (i, k) from a corner.
  INLINE static void read(unsigned (&r)[4], unsigned corner, int i, int k) {
    loadSquares<!AlongK>(r, (corner ^ (AlongK ? k : i) * 2) + (AlongK ? i : k) * vectors * 16);
  }
};

// Step is what the loads of a stage tell its products, in stepBits bits.
enum Step : unsigned { hasTile = 1, endsTile = 2, hasLowerRows = 4, isDeep = 8 };
constexpr int stepBits = 4;

// A block finds several of its tiles at once, a thread to each, which takes no longer than
// finding one. The list holds those and the ones before, which may still be in the stages.
constexpr int tilesAtOnce = 8;
typedef Tile TileList[2 * tilesAtOnce];
static_assert(stages <= tilesAtOnce);

// Loader walks through the steps of all this block's tiles.
template <Form form> struct Loader {
  typedef Panel<height, form != weightGrad> Left;
  typedef Panel<width, form == byColumnMajor> Right;
  const SegmentArgs &a;
  TileList &tiles;
  unsigned taken = 0;
  Tile t;
  Left left;
  Right right;

  INLINE void aim() { left.aim(leftOf<Stored>(a, form, t), t.rows), right.aim(rightOf<Stored>(a, form, t), t.columns); }

  // findTiles marks the end with a tile that is not computed. Any such before the end becomes one without elements.
  INLINE void findTiles() {
    if (threadIdx.x < tilesAtOnce) {
      const i64 index = blockIdx.x + i64(taken + threadIdx.x) * gridDim.x;
      Tile found{};
      if (index < tileCount<height, width>(a, form)) {
        found = findTile<height, width>(a, form, index);
        if (!found.computed) found.computed = true, found.rows = 0;
      }
      tiles[(taken + threadIdx.x) % (2 * tilesAtOnce)] = found;
    }
    __syncthreads();
  }

  INLINE void takeTile() {
    if (taken % tilesAtOnce == 0) findTiles();
    t = tiles[taken++ % (2 * tilesAtOnce)];
    aim();
  }

  template <bool Whole> INLINE void load(unsigned stage) {
    left.template load<Whole>(stage, a.k, t.left);
    right.template load<Whole>(stage + leftBytes, form == byColumnMajor ? a.k : a.n, t.left);
    commitCopies();
  }

  // advance moves on from the step that was loaded, and describes that.
  INLINE unsigned advance() {
    unsigned step = hasTile | (t.rows > warpSide ? hasLowerRows : 0);
    if (t.left > depth) return t.left -= depth, step | isDeep;
    if (!t.computed) return 0;
    if (t.left > depth - 16) step |= isDeep;
    t.advance(a.schedule, depth);
    if (t.more()) return aim(), step;
    takeTile();
    return step | endsTile;
  }
};

INLINE int warpRow() { return warpIndex() / (width / warpSide) * warpSide; }
INLINE int warpColumn() { return warpIndex() % (width / warpSide) * warpSide; }

typedef float Sums[warpSide / 16][warpSide / 8][4];

// Fragments are a warp's factors, for 16 of the depth.
template <Form form> struct Fragments {
  unsigned left[warpSide / 16][4], right[warpSide / 16][4];

  INLINE void read(uint2 corners, unsigned stage, int k) {
#pragma unroll
    for (int i = 0; i < warpSide / 16; i++) {
      Loader<form>::Left::read(left[i], stage + corners.x, i * 16, k);
      Loader<form>::Right::read(right[i], stage + corners.y, i * 16, k);
    }
  }

  INLINE void addTo(Sums &sums) const {
#pragma unroll
    for (int i = 0; i < warpSide / 16; i++)
#pragma unroll
      for (int j = 0; j < warpSide / 8; j++) mma(sums[i][j], left[i], right[j / 2][j % 2 * 2], right[j / 2][j % 2 * 2 + 1]);
  }
};

// store sends a warp's sums out 16 rows at a time, through a stage that is free, which turns the fragments into rows.
template <Form form, bool Whole> INLINE void store(const Sums &sums, const SegmentArgs &a, const Tile &t, char *stage) {
  constexpr int vectors = warpSide / vector;
  const int lane = threadIdx.x % 32, top = warpRow(), left = warpColumn();
  if (!Whole || (form == weightGrad && t.part >= 0)) {
#pragma unroll
    for (int e = 0; e < warpSide * warpSide / 32; e++) {
      const int i = e / 4 / vectors, j = e / 4 % vectors;
      put<Stored>(a, form, t, top + i * 16 + e / 2 % 2 * 8 + lane / 4, left + j * 8 + lane % 4 * 2 + e % 2, sums[i][j][e % 4]);
    }
    return;
  }
  char *own = stage + threadIdx.x / 32 * 16 * warpSide * 2;
  const int row = top + lane / vectors, column = left + lane % vectors * vector;
  const int rows = column < t.columns ? t.rows - row : 0;
  Stored *c = resultOf<Stored>(a, form, t) + row * a.n + column;
#pragma unroll
  for (int i = 0; i < warpSide / 16; i++) {
#pragma unroll
    for (int e = 0; e < 2 * vectors; e++) {
      const float *pair = sums[i][e / 2] + e % 2 * 2;
      *(Pack<Stored, 2> *)(own + placeOf<vectors>(e % 2 * 8 + lane / 4, e / 2) + lane % 4 * 4) = Pack<Stored, 2>::of({pair[0], pair[1]});
    }
    __syncwarp();
#pragma unroll
    for (int y = 0; y < 16; y += 32 / vectors) {
      const int4 elements = *(int4 *)(own + placeOf<vectors>(y + lane / vectors, lane % vectors));
      if (i * 16 + y < rows) *(int4 *)(c + (i * 16 + y) * a.n) = elements;
    }
    __syncwarp();
  }
}

// awaitStage returns when the oldest stage has arrived, and every warp has read the one before it.
INLINE void awaitStage() {
  awaitCopies<stages - 2>();
  __syncthreads();
}

template <Form form, bool Whole = true> INLINE void multiply(const SegmentArgs &a) {
  extern __shared__ __align__(128) int4 dynamicShared[];
  __shared__ TileList tiles;
  const auto address = [](int stage) { return sharedAddress(dynamicShared) + stage * stageBytes; };
  Loader<form> loader{a, tiles};
  loader.takeTile();
  unsigned steps = 0; // those that are in the stages, the oldest in the lowest bits
#pragma unroll 1
  for (int stage = 0; stage < stages - 1; stage++) {
    loader.template load<Whole>(address(stage));
    steps |= loader.advance() << stepBits * stage;
  }
  awaitStage();

  const uint2 corners = {Loader<form>::Left::template corner<true>(warpRow()), leftBytes + Loader<form>::Right::template corner<false>(warpColumn())};
  const unsigned withRows = warpRow() == 0 ? hasTile : hasLowerRows;
  Sums sums = {};
  Fragments<form> even, odd;
  even.read(corners, address(0), 0);
  for (int stage = 0, vacant = stages - 1, finished = 0; steps & hasTile; steps >>= stepBits) {
    const bool hasRows = steps & withRows;
    if (hasRows) { // in one branch, so that the assembler puts the loads among the products
      odd.read(corners, address(stage), 16);
      loader.template load<Whole>(address(vacant));
      even.addTo(sums);
#pragma unroll
      for (int k = 32; k < depth; k += 32) {
        even.read(corners, address(stage), k);
        odd.addTo(sums);
        odd.read(corners, address(stage), k + 16);
        even.addTo(sums);
      }
    } else {
      loader.template load<Whole>(address(vacant));
    }
    steps |= loader.advance() << stepBits * (stages - 1);
    awaitStage();
    vacant = stage, stage = stage == stages - 1 ? 0 : stage + 1;
    even.read(corners, address(stage), 0);
    if (hasRows && (steps & isDeep)) odd.addTo(sums);
    if (steps & endsTile) {
      if (hasRows) store<form, Whole>(sums, a, Tile(tiles[finished]), (char *)dynamicShared + vacant * stageBytes);
#pragma unroll
      for (int e = 0; e < warpSide * warpSide / 32; e++) (&sums[0][0][0])[e] = 0;
      finished = (finished + 1) % (2 * tilesAtOnce);
      __syncthreads();
    }
  }
  awaitAllCopies();
}

PRODUCT_KERNELS(SegmentArgs, threads, 2)

// These take matrices whose rows do not begin on vectors.
#define UNALIGNED_KERNEL(form)                                                                                         \
  extern "C" __global__ void __launch_bounds__(threads, 2) form##ProductUnaligned(const __grid_constant__ SegmentArgs a) { multiply<form, false>(a); }
UNALIGNED_KERNEL(byRowMajor)
UNALIGNED_KERNEL(byColumnMajor)
UNALIGNED_KERNEL(weightGrad)
