// Segment GEMM on the tensor cores of compute capability 8: cp.async fills one
// stage of shared memory while mma.sync works on the other.
// targets: float16:80 bfloat16:80
#include "ampere.cuh"
#include "segments.cuh"

constexpr int side = 128, depth = 64, threads = 256, vector = 8;
constexpr int warpRows = 64, warpColumns = 32;
// Rows are padded by a vector, so that ldmatrix meets no bank twice.
constexpr int panelElements = side * (depth + vector);

template <bool AlongK> INLINE int panelIndex(int i, int k) { return AlongK ? i * (depth + vector) + k : k * (side + vector) + i; }

// loadPanel puts zeros where the operand has no elements.
template <bool AlongK> INLINE void loadPanel(Stored *panel, Operand from, int count, int left) {
  constexpr int vectors = (AlongK ? depth : side) / vector;
  const int lines = AlongK ? count : left, length = AlongK ? left : count;
  const bool aligned = from.stride % vector == 0 && size_t(from.data) % 16 == 0;
#pragma unroll
  for (int v = threadIdx.x; v < side * depth / vector; v += threads) {
    const int line = v / vectors, along = v % vectors * vector;
    Stored *to = panel + (AlongK ? panelIndex<true>(line, along) : panelIndex<false>(along, line));
    const Stored *source = from.data + line * from.stride + along;
    if (line >= lines || along >= length) {
      *(int4 *)to = int4{};
    } else if (aligned) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(sharedAddress(to)), "l"(source));
    } else {
#pragma unroll
      for (int e = 0; e < vector; e++) to[e] = along + e < length ? source[e] : Stored(0.0f);
    }
  }
}

// loadSquares reads the four 8×8 squares at (i, k), going first along i or first along k.
template <bool AlongK, bool IFirst> INLINE void loadSquares(unsigned (&r)[4], const Stored *panel, int i, int k) {
  const int lane = threadIdx.x % 32, low = lane / 8 % 2 * 8, high = lane / 16 * 8;
  i += (IFirst ? low : high) + (AlongK ? lane % 8 : 0), k += (IFirst ? high : low) + (AlongK ? 0 : lane % 8);
  loadSquares<!AlongK>(r, sharedAddress(panel + panelIndex<AlongK>(i, k)));
}

template <Form form> INLINE void multiply(const SegmentArgs &a) {
  constexpr bool leftAlongK = form != weightGrad, rightAlongK = form == byColumnMajor;
  extern __shared__ int4 dynamicShared[];
  auto panel = [](int stage, int which) { return (Stored *)dynamicShared + (stage * 2 + which) * panelElements; };
  if (blockIdx.x >= tileCount<side, side>(a, form)) return;
  Tile t = findTile<side, side>(a, form, blockIdx.x);
  if (!t.computed) return;

  // load starts the next step, and returns its depth.
  auto load = [&](int stage) {
    if (!t.more()) return 0;
    const int steps = min(t.left, depth);
    loadPanel<leftAlongK>(panel(stage, 0), leftOf(a, form, t), t.rows, steps);
    loadPanel<rightAlongK>(panel(stage, 1), rightOf(a, form, t), t.columns, steps);
    t.advance(a.schedule, depth);
    return steps;
  };
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int row = warp / (side / warpColumns) * warpRows, column = warp % (side / warpColumns) * warpColumns;
  float sums[warpRows / 16][warpColumns / 8][4] = {};
  for (int stage = 0, steps = load(0); steps > 0; stage ^= 1) {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
    const int upcoming = load(stage ^ 1);
#pragma unroll
    for (int k = 0; k < depth; k += 16) {
      if (k >= steps || row >= t.rows) break;
      unsigned right[warpColumns / 16][4], left[4];
#pragma unroll
      for (int j = 0; j < warpColumns / 16; j++) loadSquares<rightAlongK, false>(right[j], panel(stage, 1), column + j * 16, k);
#pragma unroll
      for (int i = 0; i < warpRows / 16; i++) {
        loadSquares<leftAlongK, true>(left, panel(stage, 0), row + i * 16, k);
#pragma unroll
        for (int j = 0; j < warpColumns / 8; j++) mma(sums[i][j], left, right[j / 2][j % 2 * 2], right[j / 2][j % 2 * 2 + 1]);
      }
    }
    steps = upcoming;
  }

  // Whole vectors go out through shared memory, which turns the fragments into rows.
  Stored *c = a.c + (form == weightGrad ? t.weight * a.k * a.n : 0) + t.row * a.n + t.column;
  const bool vectors = t.part < 0 && a.n % vector == 0 && size_t(a.c) % 16 == 0;
  __syncthreads();
#pragma unroll
  for (int e = 0; e < warpRows / 16 * warpColumns / 8 * 2; e++) {
    const int i = e / 2 / (warpColumns / 8), j = e / 2 % (warpColumns / 8), lower = e % 2;
    const int y = row + i * 16 + lower * 8 + lane / 4, x = column + j * 8 + lane % 4 * 2;
    const float pair[2] = {sums[i][j][lower * 2], sums[i][j][lower * 2 + 1]};
    if (vectors) *(Pack<Stored, 2> *)(panel(0, 0) + panelIndex<false>(x, y)) = Pack<Stored, 2>::of(pair);
    else put(a, form, t, y, x, pair[0]), put(a, form, t, y, x + 1, pair[1]);
  }
  __syncthreads();
  for (int v = threadIdx.x; vectors && v < t.rows * (side / vector); v += threads) {
    const int y = v / (side / vector), x = v % (side / vector) * vector;
    if (x < t.columns) *(int4 *)(c + y * a.n + x) = *(int4 *)(panel(0, 0) + panelIndex<false>(x, y));
  }
}

PRODUCT_KERNELS(SegmentArgs, threads, 2)
