// Sums of products on compute capability 9.0, with an addition, SwiGLU or its gradient applied on the way out.
//
// A cluster of two blocks takes tiles of 256×256 in turn. Each block has half of the rows, and loads half of the right
// factor for both. One thread feeds a ring of stages through TMA, and two warp groups multiply. They round a finished
// tile into spare registers, and write it piece by piece during the next, so that the tensor cores do not wait for that.
// targets: float16:90a bfloat16:90a
#include "argument.cuh"
#include "copies.cuh"
#include "functions.cuh"
#include "ring.cuh"

MIRRORED constexpr int sumTileSide = 256;
MIRRORED constexpr int mostSumTerms = 6;
MIRRORED constexpr int mostSumMaps = 12;
MIRRORED constexpr int briefDepth = 16;
MIRRORED constexpr int sumThreads = 384;
MIRRORED constexpr int sumSharedBytes = 230400;

constexpr int halfSide = sumTileSide / 2, halfBytes = 2 * boxBytes, stageBytes = 3 * halfBytes, stages = 4;
constexpr int briefBytes = halfSide * briefDepth * 2;
constexpr int groups = 2, consumers = groups * 128, vector = 8;
constexpr int inputSlots = 8; // in shared memory, of a vector for each thread
static_assert(sumSharedBytes == 1024 + stages * stageBytes + inputSlots * consumers * 16);

// A term's factors are indices of maps. It has a right factor for each half of a tile's columns, of which −1 is zeros.
MIRRORED struct TermOfSum {
  i64 depth, left;
  i64 right[2];
};

MIRRORED struct ProductSumArgs {
  TensorMap maps[mostSumMaps];
  TermOfSum terms[mostSumTerms];
  i64 mapCount, termCount, m, n;
  i64 steps, wholeSteps; // of a tile; the rest come last, and are terms of at most briefDepth
  const Stored *biases[2]; // for each half
  i64 pitch; // of the inputs and the outputs
  const Stored *in[2];
  Stored *out[3];
};

enum Epilogue {
  plain,     // out[0] is the sum
  adding,    // out[0] is the sum, rounded, plus in[0]
  gated,     // the halves are the same columns of two sums, out[0] and out[1], and out[2] is their SwiGLU
  gatedGrad, // the sum is the upstream gradient, in[0] and in[1] are the gate and up, and out[0] and out[1] their gradients
};

template <Epilogue epilogue> struct Tiles {
  static constexpr int width = epilogue == gated ? halfSide : sumTileSide;
  int down, across, index, rank;

  INLINE explicit Tiles(const ProductSumArgs &a) : down(ceilDiv(a.m, sumTileSide)), across(ceilDiv(a.n, width)), index(blockIdx.x / 2), rank(blockIdx.x % 2) {}
  INLINE bool more() const { return index < down * across; }
  INLINE void next() { index += gridDim.x / 2; }

  // corner is this block's first column and row. Tiles go down a band first, so that those that run together share both factors in the cache.
  INLINE int2 corner() const {
    constexpr int band = 8;
    const int first = index / (band * across) * band, inBand = index - first * across, height = min(band, down - first);
    return {inBand / height * width, (first + inBand % height) * sumTileSide + rank * halfSide};
  }
};

// feed relies on TMA to read zeros outside a matrix.
template <Epilogue epilogue, bool AlongK> INLINE void feed(const ProductSumArgs &a, const TensorMap *maps, Ring<stages> &ring, unsigned memory) {
  unsigned use = 0;
  for (Tiles<epilogue> tiles(a); tiles.more(); tiles.next()) {
    const int2 corner = tiles.corner();
    for (int i = 0, step = 0; i < a.termCount; i++) {
      const TermOfSum &term = a.terms[i];
      const bool zeros = term.right[tiles.rank] < 0;
      const TensorMap &left = maps[term.left], &right = maps[term.right[zeros ? 1 - tiles.rank : tiles.rank]];
      const int column = zeros ? a.n : corner.x + (epilogue == gated ? 0 : tiles.rank * halfSide);
      for (int k = 0; k < term.depth; k += box, use++) {
        const int bytes = step++ < a.wholeSteps ? halfBytes : briefBytes; // of the left factor, and of each half of the right
        const unsigned stage = memory + use % stages * stageBytes, own = stage + halfBytes + tiles.rank * bytes;
        Barrier &full = ring.awaitEmpty(use);
        full.arriveExpecting(3 * bytes);
        loadBox(stage, left, {k, corner.y, 0}, full);
        if (AlongK) loadBoxForBoth(own, right, {k, column, 0}, full);
        else loadBoxForBoth(own, right, {column, k, 0}, full), loadBoxForBoth(own + bytes / 2, right, {column + box, k, 0}, full);
      }
    }
  }
}

typedef Pack<Stored, vector> Vector;

// transposeInQuad trades pairs among four lanes. Before, each has a pair from each of four vectors, and afterwards one whole vector.
INLINE Vector transposeInQuad(const unsigned *pairs) {
  Vector v;
  auto trade = [](unsigned &low, unsigned &high, int distance) {
    const bool isHigh = threadIdx.x & distance;
    const unsigned received = __shfl_xor_sync(~0u, isHigh ? low : high, distance);
    low = isHigh ? received : low, high = isHigh ? high : received;
  };
#pragma unroll
  for (int i = 0; i < 4; i++) v.pairs[i] = pairs[i];
  trade(v.pairs[0], v.pairs[1], 1), trade(v.pairs[2], v.pairs[3], 1);
  trade(v.pairs[0], v.pairs[2], 2), trade(v.pairs[1], v.pairs[3], 2);
  return v;
}

// Gate is SwiGLU with the limits that activation has, but only as exact as a half type needs, and in fewer instructions.
struct Gate {
  float sigmoid, silu;
  INLINE explicit Gate(float x) : sigmoid(roughInverse(1 + pow2(x * float(-CUDART_L2E)))), silu(clampedBelow(x) * sigmoid) {}
  INLINE float slope() const { return fmaf(fminf(silu, 1024), 1 - sigmoid, sigmoid); }
};

// Outgoing is a thread's part of a finished tile. A piece is a vector for each thread: 32 columns of 8 rows for a warp.
// Pieces are always named by constants, since registers have no index.
template <Epilogue epilogue> struct Outgoing {
  static constexpr int across = Tiles<epilogue>::width / 32, pieces = 2 * across;
  static constexpr int inputCount = epilogue == gatedGrad ? 2 : epilogue == adding, ahead = inputCount ? inputSlots / inputCount : 1;
  unsigned held[2][sumTileSide / vector];
  i64 start = 0;                     // of the first piece, in any matrix
  int rowsLeft = 0, columnsLeft = 0; // from there
  unsigned inputs;                   // this thread's slots in shared memory

  INLINE bool has(int p) const { return p < pieces && p / across * 8 < rowsLeft && p % across * 32 < columnsLeft; }
  INLINE i64 place(const ProductSumArgs &a, int p) const { return start + p / across * 8 * a.pitch + p % across * 32; }
  INLINE unsigned slot(int p, int input) const { return inputs + (p % ahead * inputCount + input) * consumers * 16; }

  INLINE void requestInputs(const ProductSumArgs &a, int p) const {
#pragma unroll
    for (int i = 0; i < inputCount; i++)
      if (has(p)) copyAsync<128>(slot(p, i), a.in[i] + place(a, p));
    commitCopies();
  }

  INLINE Vector input(int p, int i) const {
    Vector v;
    asm volatile("ld.shared.v4.b32 {%0,%1,%2,%3}, [%4];" : "=r"(v.pairs[0]), "=r"(v.pairs[1]), "=r"(v.pairs[2]), "=r"(v.pairs[3]) : "r"(slot(p, i)) : "memory");
    return v;
  }

  // aim is for the tile that take will be given.
  INLINE void aim(const ProductSumArgs &a, int2 corner) {
    const int row = corner.y + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, column = corner.x + threadIdx.x % 4 * vector;
    start = row * a.pitch + column, rowsLeft = a.m - row, columnsLeft = a.n - column;
#pragma unroll
    for (int p = 0; p < ahead - 1; p++) requestInputs(a, p);
  }

  // biasOf is for this thread's pair in one of the tile's vectors of columns.
  INLINE Pack<Stored, 2> biasOf(const ProductSumArgs &a, int tileColumn, int v) const {
    const Stored *bias = a.biases[v * vector / halfSide];
    const int j = tileColumn + v * vector % Tiles<epilogue>::width + threadIdx.x % 4 * 2;
    return {bias && j < a.n ? *(const unsigned *)(bias + j) : 0};
  }

  template <bool Biased> INLINE void take(const ProductSumArgs &a, const Sums &d, int tileColumn) {
#pragma unroll
    for (int v = 0; v < sumTileSide / vector; v++) {
      const Pack<Stored, 2> bias = Biased ? biasOf(a, tileColumn, v) : Pack<Stored, 2>{};
#pragma unroll
      for (int lower = 0; lower < 2; lower++) {
        float pair[2] = {d[4 * v + 2 * lower], d[4 * v + 2 * lower + 1]};
        if (Biased) pair[0] += bias.get(0), pair[1] += bias.get(1);
        held[lower][v] = Pack<Stored, 2>::of(pair).pairs[0];
      }
    }
  }

  INLINE void writePiece(const ProductSumArgs &a, int p) {
    auto write = [&](int output, Vector v) {
      if (has(p) && (epilogue != gated || a.out[output]))
        asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(a.out[output] + place(a, p)), "r"(v.pairs[0]), "r"(v.pairs[1]), "r"(v.pairs[2]), "r"(v.pairs[3]));
    };
    const unsigned *pairs = held[p / across] + p % across * 4;
    const Vector sum = transposeInQuad(pairs);
    float first[vector], second[vector];
    if constexpr (inputCount > 0) {
      requestInputs(a, p + ahead - 1);
      awaitCopies<ahead - 1>();
    }
    if constexpr (epilogue == plain) {
      write(0, sum);
    } else if constexpr (epilogue == adding) {
      const Vector addend = input(p, 0);
#pragma unroll
      for (int e = 0; e < vector; e++) first[e] = sum.get(e) + addend.get(e);
      write(0, Vector::of(first));
    } else if constexpr (epilogue == gated) {
      const Vector up = transposeInQuad(pairs + halfSide / vector);
#pragma unroll
      for (int e = 0; e < vector; e++) first[e] = Gate(sum.get(e)).silu * up.get(e);
      write(0, sum), write(1, up), write(2, Vector::of(first));
    } else {
      const Vector gate = input(p, 0), up = input(p, 1);
#pragma unroll
      for (int e = 0; e < vector; e++) {
        const Gate g(gate.get(e));
        first[e] = g.slope() * up.get(e) * sum.get(e), second[e] = g.silu * sum.get(e);
      }
      write(0, Vector::of(first)), write(1, Vector::of(second));
    }
  }
};

// describeBrief is describe for rows of briefDepth, which are 32 bytes.
INLINE i64 describeBrief(unsigned address) {
  constexpr i64 swizzle32 = 3, eightRows = 8 * 32;
  return swizzle32 << 62 | eightRows >> 4 << 32 | 1 << 16 | address >> 4;
}

// multiplyOrStart is multiplyAsync, but sets d unless it adds.
template <bool AlongK> INLINE void multiplyOrStart(Sums &d, i64 a, i64 b, bool adds) {
#define MULTIPLY(type)                                                                                                                 \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %130, 0;\n"                                                                       \
               "wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" SUM_NAMES "}, %128, %129, adds, 1, 1, 0, %131; }"    \
               : SUMS : "l"(a), "l"(b), "r"(int(adds)), "n"(int(!AlongK)))
  if constexpr (std::is_same_v<Stored, bfloat16>) MULTIPLY("bf16");
  else MULTIPLY("f16");
}

template <Epilogue epilogue, bool AlongK> INLINE void consume(const ProductSumArgs &a, Ring<stages> &ring, unsigned memory, int group) {
  unsigned use = 0;
  Outgoing<epilogue> outgoing = {};
  outgoing.inputs = memory + stages * stageBytes + threadIdx.x * 16;
  const unsigned first = (memory & 0x3ffff) / 16; // as a descriptor has an address
  Sums d;
  for (Tiles<epilogue> tiles(a); tiles.more(); tiles.next()) {
    int step = 0;
    auto multiply = [&](bool brief) {
      const unsigned stage = first + use % stages * (stageBytes / 16);
      ring.awaitFull(use);
      beginProducts(d);
      if (brief)
        multiplyOrStart<AlongK>(d, describeBrief(group * briefBytes / 2) + stage, (AlongK ? describeBrief(halfBytes) : describe<false, briefBytes / 2>(halfBytes, 0)) + stage, true);
#pragma unroll
      for (int part = 0; !brief && part < box / briefDepth; part++)
        multiplyOrStart<AlongK>(d, describe<true>(group * boxBytes, part) + stage, describe<AlongK>(halfBytes, part) + stage, part > 0 || step > 0);
      commitProducts();
      awaitEarlierProducts();
      if (step++ > 0) ring.release<2>(use - 1);
      use++;
    };
    auto multiplyUntil = [&](int end) {
#pragma unroll 1
      while (step < end) multiply(false);
    };
    multiply(false);
    // The groups write by turns, so that one keeps the tensor cores busy.
#pragma unroll
    for (int p = 0; p < outgoing.pieces; p++) {
      multiplyUntil((2 * p + group + 1) * int(a.wholeSteps - 1) / (2 * outgoing.pieces));
      outgoing.writePiece(a, p);
    }
    multiplyUntil(a.wholeSteps);
    const int2 corner = tiles.corner();
    outgoing.aim(a, corner);
#pragma unroll 1
    while (step < int(a.steps)) multiply(true);
    awaitProducts(d);
    ring.release<2>(use - 1);
    if (epilogue != gatedGrad && (a.biases[0] || a.biases[1])) outgoing.template take<true>(a, d, corner.x);
    else outgoing.template take<false>(a, d, corner.x);
  }
#pragma unroll
  for (int p = 0; p < outgoing.pieces; p++) outgoing.writePiece(a, p);
}

template <Epilogue epilogue, bool AlongK> INLINE void productSum(const ProductSumArgs &a, const TensorMap *maps) {
  extern __shared__ int4 dynamicShared[];
  __shared__ Ring<stages> ring;
  const unsigned memory = (sharedAddress(dynamicShared) + 1023) & ~1023u; // as the swizzle needs
  const int group = __shfl_sync(~0u, threadIdx.x / 128, 0);
  if (threadIdx.x - consumers < a.mapCount) asm volatile("prefetch.tensormap [%0];" ::"l"(maps + threadIdx.x - consumers));
  if (threadIdx.x == 0) ring.open(1, 2 * consumers / 32);
  fenceForCopies();
  syncCluster();
  // Neither block may end while the other can still signal to it.
  if (group == groups) {
    keepRegisters<40>();
    if (threadIdx.x == consumers) feed<epilogue, AlongK>(a, maps, ring, memory);
    __syncwarp();
    syncCluster();
  } else {
    takeRegisters<232>();
    consume<epilogue, AlongK>(a, ring, memory, group);
    syncCluster();
  }
}

#define SUM_KERNEL(name, ...)                                                                                          \
  extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(sumThreads, 1) name(const __grid_constant__ ProductSumArgs a) { \
    const TensorMap *maps;                                                                                             \
    FIND_ARGUMENT(maps, name);                                                                                         \
    productSum<__VA_ARGS__>(a, maps);                                                                                  \
  }
#define SUM_KERNELS(epilogue) SUM_KERNEL(epilogue##Sum, epilogue, false) SUM_KERNEL(epilogue##SumTransposed, epilogue, true)

SUM_KERNELS(plain)
SUM_KERNELS(adding)
SUM_KERNELS(gated)
SUM_KERNELS(gatedGrad)
