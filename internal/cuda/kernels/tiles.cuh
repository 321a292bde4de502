// Tiles of half elements in shared memory: how they get there, and their products.
// Compute capability 9.0 uses TMA and wgmma; 8.0 does the same with cp.async and mma.sync.
// The layouts are those of NVIDIA's "Parallel Thread Execution ISA", under its matrix fragments.
#pragma once

#include "argument.cuh"
#include "attention.cuh"

// Half is the type that tensor cores multiply. They take float32 as split.cuh describes.
typedef std::conditional_t<sizeof(Stored) == 2, Stored, bfloat16> Half;

// SharedTile is cut into strips of 64 columns, each Rows × 128 bytes and swizzled.
template <int Rows, int Columns> struct SharedTile {
  unsigned address;
};

// placeOf is where in a SharedTile one of a row's vectors of 8 elements lies, in bytes.
template <int Rows> INLINE unsigned placeOf(int row, int vector) { return vector / 8 * Rows * 128 + row * 128 + (vector % 8 ^ row % 8) * 16; }

// HeadMaps must begin a kernel's argument. Only the kernels for 9.0 read them.
MIRRORED struct alignas(64) HeadMaps {
  TensorMap q, k, v, dOut;
};

// MAPS_OF gives a kernel's HeadMaps.
#define MAPS_OF(kernel)                                                                                                \
  [] {                                                                                                                 \
    const HeadMaps *maps;                                                                                              \
    FIND_ARGUMENT(maps, kernel);                                                                                       \
    return maps;                                                                                                       \
  }()[0]

// GlobalTile is a head's rows from first on. Rows and columns past its end are loaded as zeros.
struct GlobalTile {
  const TensorMap &map;
  const HeadTensor &tensor;
  int length, batch, head, first;
};

// Accumulator is a thread's fragment of a product, of which a warp holds 16 rows. Element e
// is in row lane/4 + 8·(e/2%2) and column 8·(e/4) + 2·(lane%4) + e%2.
template <int Columns> using Accumulator = float[Columns / 2];

// LeftFragment is an Accumulator rounded to half elements, as the left factor of another product.
template <int Columns> struct LeftFragment {
  unsigned pairs[Columns / 16][4];
  LeftFragment() = default;
  INLINE explicit LeftFragment(const Accumulator<Columns> &values) {
#pragma unroll
    for (int e = 0; e < Columns / 2; e += 2) setPair(e, values[e], values[e + 1]);
  }
  INLINE void setPair(int e, float first, float second) { pairs[e / 8][e / 2 % 4] = Pack<Half, 2>::of({first, second}).pairs[0]; }
  INLINE float get(int e) const { return Pack<Half, 2>{{pairs[e / 8][e / 2 % 4]}}.get(e % 2); }
};

INLINE int warpGroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// rowInTile is the upper of a thread's two rows in the products of the first warp groups.
INLINE int rowInTile() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

// Chosen has a bit for each element of an Accumulator of up to 128 columns.
struct alignas(8) Chosen {
  unsigned upper, lower;

  // before has the bits of the thread's columns that come before some column.
  static INLINE unsigned before(int column) {
    const int own = max(column - int(threadIdx.x % 4) * 2, 0);
    return __funnelshift_lc(~0u, 0, own / 8 * 2 + min(own % 8, 2));
  }
  // of takes the spans of the thread's two rows, and the tile's first column.
  static INLINE Chosen of(Span upper, Span lower, int first) {
    return {before(upper.hi - first) & ~before(upper.lo - first), before(lower.hi - first) & ~before(lower.lo - first)};
  }
  static INLINE unsigned bit(int e) { return 1u << (e / 4 * 2 + e % 2); }
  INLINE bool has(int e) const { return (e / 2 % 2 ? lower : upper) & bit(e); }
  INLINE Chosen operator&(Chosen other) const { return {upper & other.upper, lower & other.lower}; }
  INLINE void remove(int e) { upper &= e / 2 % 2 ? ~0u : ~bit(e), lower &= e / 2 % 2 ? ~bit(e) : ~0u; }

  template <int N> INLINE void fillOthers(float (&d)[N], float value) const {
#pragma unroll
    for (int e = 0; e < N; e++) d[e] = has(e) ? d[e] : value;
  }
};

// storeVector is one store, which nvcc 12.0 would otherwise split.
INLINE void storeVector(Half *to, const unsigned (&pairs)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1,%2,%3,%4};" ::"l"(to), "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
}

// storeRows rounds a thread's two rows of sums, each times its factor, to a tensor of which rows are left from the upper one on.
// The four threads of a row swap their pairs, so that each has whole vectors.
template <int N> INLINE void storeRows(Half *upper, i64 pitch, int rows, int columns, const float (&sums)[N], float2 factors) {
  const int lane = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const float factor = i ? factors.y : factors.x;
#pragma unroll
    for (int first = 0; first < 2 * N; first += 32) {
      unsigned pairs[4];
#pragma unroll
      for (int j = 0; j < 4; j++) pairs[j] = Pack<Half, 2>::of({sums[first / 2 + 4 * j + 2 * i] * factor, sums[first / 2 + 4 * j + 2 * i + 1] * factor}).pairs[0];
#pragma unroll
      for (int swap = 0; swap < 4; swap++) {
        const int apart = 1 << swap / 2, low = swap < 2 ? 2 * swap : swap - 2;
        const unsigned got = __shfl_xor_sync(~0u, lane & apart ? pairs[low] : pairs[low + apart], apart);
        pairs[low] = lane & apart ? got : pairs[low], pairs[low + apart] = lane & apart ? pairs[low + apart] : got;
      }
      if (8 * i < rows && first + 8 * lane < columns) storeVector(upper + 8 * i * pitch + first + 8 * lane, pairs);
    }
  }
}

template <int N> INLINE void storeRows(float *upper, i64 pitch, int rows, int columns, const float (&sums)[N], float2 factors) {
#pragma unroll
  for (int e = 0; e < N; e += 2) {
    const int row = e / 2 % 2 * 8, column = e / 4 * 8 + threadIdx.x % 4 * 2;
    const float factor = row ? factors.y : factors.x;
    if (row < rows && column < columns) *(float2 *)(upper + row * pitch + column) = {sums[e] * factor, sums[e + 1] * factor};
  }
}

// storeOutput ends the forward pass of a thread's two queries, of which it has a quarter of each sum.
template <int N> INLINE void storeOutput(const AttentionArgs &a, int batch, int head, int query, const float (&out)[N], const float (&top)[2], const float (&total)[2]) {
  float factors[2];
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const bool saves = threadIdx.x % 4 == 0 && query + 8 * i < int(a.queries);
    factors[i] = closeRow(a, head, query + 8 * i, top[i], warpReduce(total[i], 4, Add()), saves) * float(a.dropout.factor);
  }
  // What is not finite in v reaches all rows alike, so the upper ones tell. Split factors also turn a score of −Inf into NaN.
  float zeros[2] = {};
#pragma unroll
  for (int e = 0; e < N; e += sizeof(Stored) == 2 ? 4 : 2) zeros[0] = fmaf(out[e], 0, zeros[0]), zeros[1] = fmaf(out[e + 1], 0, zeros[1]);
  const bool spoiled = __any_sync(~0u, isnan(zeros[0] + zeros[1]));
  if (threadIdx.x % 32 == 0 && query < int(a.paddedQueries)) a.spoiled[(head * a.paddedQueries + query) >> 4] = spoiled;
  storeRows(a.out.at(batch, head - batch * int(a.heads), query), a.out.perRow, int(a.queries) - query, a.out.dim, out, make_float2(factors[0], factors[1]));
}

#if __CUDA_ARCH__ >= 900
#include "hopper.cuh"

// Arrival is a barrier for the loads that one whole warp makes between expect and sent.
struct Arrival : Barrier {
  INLINE void open() { init(1), fenceForCopies(); }
  INLINE void expect(int bytes) {
    if (threadIdx.x % 32 == 0) arriveExpecting(bytes);
  }
  // BoxRows is the height of the map's box.
  template <int BoxRows, int Rows, int Columns> INLINE void load(SharedTile<Rows, Columns> tile, GlobalTile from) {
    if (threadIdx.x % 32 != 0) return;
#pragma unroll
    for (int j = 0; j < Columns; j += box)
#pragma unroll
      for (int i = 0; i < Rows; i += BoxRows)
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2,%3,%4,%5}], [%6];"
                     ::"r"(tile.address + placeOf<Rows>(i, j / 8)), "l"(&from.map), "r"(j), "r"(from.first + i), "r"(from.head), "r"(from.batch),
                       "r"(sharedAddress(this)) : "memory");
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

template <int Columns> INLINE void pin(LeftFragment<Columns> &left) {
#pragma unroll
  for (int e = 0; e < Columns / 4; e++) asm volatile("" : "+r"(left.pairs[e / 4][e % 4])::"memory");
}

INLINE void fenceProducts() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// await returns when all but the last Pending products, d among them, are done.
template <int Pending, int N> INLINE void await(float (&d)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
  pin(d);
}

// A product that begins a sum must not seem to read it, or its registers would stay taken all through a loop.
#define FRESH_8(i) "=f"(d[i]), "=f"(d[i + 1]), "=f"(d[i + 2]), "=f"(d[i + 3]), "=f"(d[i + 4]), "=f"(d[i + 5]), "=f"(d[i + 6]), "=f"(d[i + 7])
#define FRESH_32(i) FRESH_8(i), FRESH_8(i + 8), FRESH_8(i + 16), FRESH_8(i + 24)

// Descriptor is as describe gives it, in the half that differs between tiles. Moving it takes no 64-bit sums.
template <bool AlongK, int Apart = boxBytes> struct Descriptor {
  unsigned low;
  INLINE explicit Descriptor(unsigned address) : low(address / 16 + unsigned(describe<AlongK, Apart>(0, 0))) {}
  INLINE i64 at(int bytes) const {
    i64 whole;
    asm("mov.b64 %0, {%1, %2};" : "=l"(whole) : "r"(low + bytes / 16), "r"(unsigned(describe<AlongK, Apart>(0, 0) >> 32)));
    return whole;
  }
};

// mmaQK starts d = left·rightᵀ, for a warp group's 64 rows of left: Q·Kᵀ, dOut·Vᵀ or their transposes.
template <int LeftRows, int Depth, int Columns>
INLINE void mmaQK(Accumulator<Columns> &d, SharedTile<LeftRows, Depth> left, int group, SharedTile<Columns, Depth> right) {
  const Descriptor<true> a(left.address + group * boxBytes), b(right.address);
  fenceProducts();
#pragma unroll
  for (int k = 0; k < Depth / 16; k++) {
    const i64 ak = a.at(k / 4 * LeftRows * 128 + k % 4 * 32), bk = b.at(k / 4 * Columns * 128 + k % 4 * 32);
    if constexpr (Columns == 64) {
      if (k == 0) { WGMMA(64, "{" NAMES_32 "}, %32, %33, 0, 1, 1, 0, 0", FRESH_32(0) : "l"(ak), "l"(bk)); }
      else { WGMMA(64, "{" NAMES_32 "}, %32, %33, 1, 1, 1, 0, 0", THIRTY_TWO(0) : "l"(ak), "l"(bk)); }
    } else {
      if (k == 0) { WGMMA(128, "{" NAMES_64 "}, %64, %65, 0, 1, 1, 0, 0", FRESH_32(0), FRESH_32(32) : "l"(ak), "l"(bk)); }
      else { WGMMA(128, "{" NAMES_64 "}, %64, %65, 1, 1, 1, 0, 0", THIRTY_TWO(0), THIRTY_TWO(32) : "l"(ak), "l"(bk)); }
    }
  }
  commitProducts();
}

// mmaPV starts d += left·right: P·V, or the like product that gives a gradient.
template <int Depth, int Columns> INLINE void mmaPV(Accumulator<Columns> &d, LeftFragment<Depth> &left, SharedTile<Depth, Columns> right) {
  const Descriptor<false, Depth * 128> b(right.address);
  pin(left), pin(d), fenceProducts();
#pragma unroll
  for (int k = 0; k < Depth / 16; k++) {
#define OPERANDS "r"(left.pairs[k][0]), "r"(left.pairs[k][1]), "r"(left.pairs[k][2]), "r"(left.pairs[k][3]), "l"(b.at(k * 16 * 128))
    if constexpr (Columns == 64) { WGMMA(64, "{" NAMES_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1", THIRTY_TWO(0) : OPERANDS); }
    else if constexpr (Columns == 128) { WGMMA(128, "{" NAMES_64 "}, {%64,%65,%66,%67}, %68, 1, 1, 1, 1", THIRTY_TWO(0), THIRTY_TWO(32) : OPERANDS); }
    else { WGMMA(256, "{" SUM_NAMES "}, {%128,%129,%130,%131}, %132, 1, 1, 1, 1", SUMS : OPERANDS); }
  }
  commitProducts();
}

#else
#include "ampere.cuh"
#include "copies.cuh"

struct Arrival {
  i64 word;
  INLINE void open() { asm volatile("mbarrier.init.shared.b64 [%0], 32;" ::"r"(sharedAddress(this))); }
  INLINE void expect(int) {}
  template <int, int Rows, int Columns> INLINE void load(SharedTile<Rows, Columns> tile, GlobalTile from) {
    const Stored *head = from.tensor.at(from.batch, from.head, 0);
#pragma unroll 4
    for (int e = threadIdx.x % 32; e < Rows * Columns / 8; e += 32) {
      const int row = e / (Columns / 8), vector = e % (Columns / 8);
      const bool inside = from.first + row < from.length && vector * 8 < from.tensor.dim;
      copyAsync(tile.address + placeOf<Rows>(row, vector), head + (inside ? (from.first + row) * from.tensor.perRow + vector * 8 : 0), inside);
    }
  }
  INLINE void loadBytes(unsigned to, const void *from, int bytes) {
    for (int at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16) copyAsync(to + at, (const char *)from + at);
  }
  INLINE void sent() { arriveAfterCopies(this); }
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

template <int LeftRows, int Depth, int Columns>
INLINE void mmaQK(Accumulator<Columns> &d, SharedTile<LeftRows, Depth> left, int group, SharedTile<Columns, Depth> right) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int e = 0; e < Columns / 2; e++) d[e] = 0;
#pragma unroll 2
  for (int k = 0; k < Depth / 16; k++) {
    unsigned a[4], b[4];
    loadSquares<false>(a, left.address + placeOf<LeftRows>(group * 64 + threadIdx.x / 32 % 4 * 16 + lane % 16, 2 * k + lane / 16));
#pragma unroll
    for (int j = 0; j < Columns / 16; j++) {
      loadSquares<false>(b, right.address + j * 16 * 128 + placeOf<Columns>(lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
      mmaPair(d, j, a, b);
    }
  }
}

template <int Depth, int Columns> INLINE void mmaPV(Accumulator<Columns> &d, LeftFragment<Depth> &left, SharedTile<Depth, Columns> right) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < Depth / 16; k++)
#pragma unroll
    for (int j = 0; j < Columns / 16; j++) {
      unsigned b[4];
      loadSquares<true>(b, right.address + k * 16 * 128 + j / 4 * Depth * 128 + placeOf<Depth>(lane % 16, j % 4 * 2 + lane / 16));
      mmaPair(d, j, left.pairs[k], b);
    }
}
#endif
