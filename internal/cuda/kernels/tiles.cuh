// Tiles of half elements in shared memory: how they get there, and their products.
// Compute capability 9.0 uses TMA and wgmma; 8.0 does the same with cp.async and mma.sync.
//
// A tile of Rows rows is cut into strips of 64 columns, each Rows × 128 bytes and swizzled.
// A warp holds 16 rows of a product: element e of a thread is in row lane/4 + 8·(e/2%2)
// and column 8·(e/4) + 2·(lane%4) + e%2.
#pragma once

#include "pack.cuh"

template <int Rows> INLINE unsigned placeOf(int row, int vector) { return vector / 8 * Rows * 128 + row * 128 + (vector % 8 ^ row % 8) * 16; }

// Source is a tensor of heads × length × dim.
struct Source {
  const TensorMap &map;
  const Stored *data;
  int length, dim;
};

// Weights is the left side of a product, in registers.
template <int N> struct Weights {
  unsigned pairs[N / 16][4];
  INLINE explicit Weights(const float (&values)[N / 2]) {
#pragma unroll
    for (int e = 0; e < N / 2; e += 2) pairs[e / 8][e / 2 % 4] = Pack<Stored, 2>::of({values[e], values[e + 1]}).pairs[0];
  }
};

#if __CUDA_ARCH__ >= 900
#include "hopper.cuh"

// Arrival is a barrier for the loads that one whole warp makes between expect and sent.
struct Arrival : Barrier {
  INLINE void open() { init(1), fenceForCopies(); }
  INLINE void expect(int bytes) {
    if (threadIdx.x % 32 == 0) arriveExpecting(bytes);
  }
  // Rows and columns past the end are zeros.
  template <int Rows, int Columns> INLINE void load(unsigned tile, Source from, int head, int first) {
    if (threadIdx.x % 32 != 0) return;
#pragma unroll
    for (int j = 0; j < Columns; j += box)
#pragma unroll
      for (int i = 0; i < Rows; i += box) loadBox(tile + placeOf<Rows>(i, j / 8), from.map, {j, first + i, head}, *this);
  }
  INLINE void loadBytes(unsigned to, const void *from, int bytes) {
    if (threadIdx.x % 32 == 0)
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                   ::"r"(to), "l"(from), "r"(bytes), "r"(sharedAddress(this)) : "memory");
  }
  INLINE void sent() { __syncwarp(); }
};

// pin keeps the compiler from moving its uses of d across the products' fences.
template <int N> INLINE void pin(float (&d)[N]) {
#pragma unroll
  for (int e = 0; e < N; e++) asm volatile("" : "+f"(d[e])::"memory");
}

INLINE void fenceProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// await returns when all but the last Pending products, d among them, are done.
template <int Pending, int N> INLINE void await(float (&d)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  pin(d);
}

// startDots starts d = left·rightᵀ, for this warp group's 64 rows of left.
template <int LeftRows, int Depth, int N> INLINE void startDots(float (&d)[N], unsigned left, unsigned right) {
  const i64 a = describe<true>(left + __shfl_sync(~0u, threadIdx.x / 128, 0) * boxBytes, 0), b = describe<true>(right, 0);
  fenceProducts();
#pragma unroll
  for (int k = 0; k < Depth / 16; k++) {
    const i64 ak = a + (k / 4 * LeftRows * 128 + k % 4 * 32) / 16, bk = b + (k / 4 * 2 * N * 128 + k % 4 * 32) / 16;
    if constexpr (N == 32) {
      if (k == 0) { WGMMA(64, "{" NAMES_32 "}, %32, %33, 0, 1, 1, 0, 0", THIRTY_TWO(0) : "l"(ak), "l"(bk)); }
      else { WGMMA(64, "{" NAMES_32 "}, %32, %33, 1, 1, 1, 0, 0", THIRTY_TWO(0) : "l"(ak), "l"(bk)); }
    } else {
      if (k == 0) { WGMMA(128, "{" NAMES_64 "}, %64, %65, 0, 1, 1, 0, 0", THIRTY_TWO(0), THIRTY_TWO(32) : "l"(ak), "l"(bk)); }
      else { WGMMA(128, "{" NAMES_64 "}, %64, %65, 1, 1, 1, 0, 0", THIRTY_TWO(0), THIRTY_TWO(32) : "l"(ak), "l"(bk)); }
    }
  }
  commitProducts();
}

// startMix starts d += left·right.
template <int Depth, int N> INLINE void startMix(float (&d)[N], Weights<Depth> &left, unsigned right) {
  const i64 b = describe<false, Depth * 128>(right, 0);
#pragma unroll
  for (int e = 0; e < Depth / 4; e++) asm volatile("" : "+r"(left.pairs[e / 4][e % 4])::"memory");
  pin(d), fenceProducts();
#pragma unroll
  for (int k = 0; k < Depth / 16; k++) {
#define OPERANDS "r"(left.pairs[k][0]), "r"(left.pairs[k][1]), "r"(left.pairs[k][2]), "r"(left.pairs[k][3]), "l"(b + k * 128)
    if constexpr (N == 32) { WGMMA(64, "{" NAMES_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1", THIRTY_TWO(0) : OPERANDS); }
    else if constexpr (N == 64) { WGMMA(128, "{" NAMES_64 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1", THIRTY_TWO(0), THIRTY_TWO(32) : OPERANDS); }
    else { WGMMA(256, "{" SUM_NAMES "}, {%128,%129,%130,%131}, %132, 1, 1, 1, 1", SUMS : OPERANDS); }
  }
  commitProducts();
}

#else
#include "ampere.cuh"

struct Arrival {
  i64 word;
  INLINE void open() { asm volatile("mbarrier.init.shared.b64 [%0], 32;" ::"r"(sharedAddress(this))); }
  INLINE void expect(int) {}
  INLINE void copy(unsigned to, const void *from, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes) : "memory");
  }
  template <int Rows, int Columns> INLINE void load(unsigned tile, Source from, int head, int first) {
#pragma unroll 4
    for (int e = threadIdx.x % 32; e < Rows * Columns / 8; e += 32) {
      const int row = e / (Columns / 8), vector = e % (Columns / 8);
      const bool inside = first + row < from.length && vector * 8 < from.dim;
      copy(tile + placeOf<Rows>(row, vector), from.data + (inside ? (i64(head) * from.length + first + row) * from.dim + vector * 8 : 0), inside ? 16 : 0);
    }
  }
  INLINE void loadBytes(unsigned to, const void *from, int bytes) {
    for (int at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16) copy(to + at, (const char *)from + at, 16);
  }
  INLINE void sent() { asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(sharedAddress(this)) : "memory"); }
  INLINE void wait(int parity) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(sharedAddress(this)), "r"(parity) : "memory");
    __syncwarp();
  }
};

template <int Pending, int N> INLINE void await(float (&)[N]) {}

template <int N> INLINE void mmaPair(float (&d)[N], int j, const unsigned (&a)[4], const unsigned (&b)[4]) {
  mma(*(float(*)[4])(d + 8 * j), a, b[0], b[1]), mma(*(float(*)[4])(d + 8 * j + 4), a, b[2], b[3]);
}

template <int LeftRows, int Depth, int N> INLINE void startDots(float (&d)[N], unsigned left, unsigned right) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int e = 0; e < N; e++) d[e] = 0;
#pragma unroll 2
  for (int k = 0; k < Depth / 16; k++) {
    unsigned a[4], b[4];
    loadSquares<false>(a, left + placeOf<LeftRows>(threadIdx.x / 32 * 16 + lane % 16, 2 * k + lane / 16));
#pragma unroll
    for (int j = 0; j < N / 8; j++) {
      loadSquares<false>(b, right + j * 16 * 128 + placeOf<2 * N>(lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
      mmaPair(d, j, a, b);
    }
  }
}

template <int Depth, int N> INLINE void startMix(float (&d)[N], Weights<Depth> &left, unsigned right) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < Depth / 16; k++)
#pragma unroll
    for (int j = 0; j < N / 8; j++) {
      unsigned b[4];
      loadSquares<true>(b, right + k * 16 * 128 + j / 4 * Depth * 128 + placeOf<Depth>(lane % 16, j % 4 * 2 + lane / 16));
      mmaPair(d, j, left.pairs[k], b);
    }
}
#endif
