// Products of one large matrix with several of low rank, as kernel.ThinProducts says. Memory bounds them, so x goes
// straight from there to the tensor cores: a sum does not mind the order of its terms, so any eight columns that lie
// together can serve as a thread's part of a fragment.
//
// A block takes a rectangle of x, each warp some of its columns, and leaves partial sums, which sumPanels adds up in order.
// targets: float16:80 bfloat16:80
#include "ampere.cuh"

MIRRORED constexpr int panelRank = 16;
MIRRORED constexpr int mostPanels = 4;
MIRRORED constexpr int thinWarps = 8;

// Panel is up to panelRank columns of a product. Its strides are along the rank, and along the other axis.
MIRRORED struct Panel {
  const Stored *factor;
  Stored *out;
  float *partials; // [parts][panelRank][length]
  i64 rank, length, parts;
  i64 sharers; // the threads of sumPanels that share the parts of a sum
  i64 factorStrides[2], outStrides[2];
  double scale;
};

MIRRORED struct ThinArgs {
  const Stored *x;
  i64 rows, width, rowsPerBlock;
  Panel panels[mostPanels]; // those along the rows come first
};

constexpr int slabRows = 16, groupColumns = 32;

typedef Pack<Stored, 8> Vector;

INLINE unsigned transposed(unsigned square) {
  asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(square));
  return square;
}

INLINE Vector loadIf(bool inside, const Stored *p) {
  Vector v = {};
  if (inside) *(int4 *)&v = __ldg((const int4 *)p);
  return v;
}

INLINE Vector loadFactor(const Panel &p, int rank, int column, int width) {
  const Stored *first = p.factor + rank * p.factorStrides[0] + column * p.factorStrides[1];
  const bool inside = rank < p.rank && column < width;
  if (!inside || p.factorStrides[1] == 1) return loadIf(inside, first);
  Vector v;
#pragma unroll
  for (int e = 0; e < 8; e += 2) v.setPair(e, first[e * p.factorStrides[1]], first[(e + 1) * p.factorStrides[1]]);
  return v;
}

// A warp has Groups of columns, and keeps Slabs of rows in flight.
template <int Along, int Across, int Groups, int Slabs> INLINE void thinProducts(const ThinArgs &a) {
  constexpr int along = Along ? Along : 1, across = Across ? Across : 1, batchRows = Slabs * slabRows;
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, inQuad = threadIdx.x % 4, width = a.width;
  const int column = (blockIdx.x * thinWarps + warp) * Groups * groupColumns + inQuad * 8;
  const int first = blockIdx.y * a.rowsPerBlock, end = min(a.rows, first + a.rowsPerBlock);

  Vector x[Slabs][2][Groups];
  unsigned tall[Slabs][across][2][2]; // the factors across the rows, by halves of the slab and of the rank
  auto request = [&](int slab, int top) {
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
      const int row = top + lower * 8 + quad;
#pragma unroll
      for (int g = 0; g < Groups; g++) x[slab][lower][g] = loadIf(row < end && column + g * groupColumns < width, a.x + i64(row) * width + column + g * groupColumns);
#pragma unroll
      for (int p = 0; p < Across; p++)
#pragma unroll
        for (int high = 0; high < 2; high++) {
          const Panel &panel = a.panels[Along + p];
          const int rank = high * 8 + inQuad * 2;
          tall[slab][p][lower][high] = row < end && rank < panel.rank ? __ldg((const unsigned *)(panel.factor + row * panel.factorStrides[1] + rank)) : 0;
        }
    }
  };
#pragma unroll
  for (int slab = 0; slab < Slabs; slab++) request(slab, first + slab * slabRows);

  Vector wide[along][2][Groups]; // the factors along the rows, by halves of the rank
#pragma unroll
  for (int p = 0; p < Along; p++)
#pragma unroll
    for (int high = 0; high < 2; high++)
#pragma unroll
      for (int g = 0; g < Groups; g++) wide[p][high][g] = loadFactor(a.panels[p], high * 8 + quad, column + g * groupColumns, width);

  extern __shared__ float ofWarps[]; // [thinWarps][Along · panelRank][pitch]
  constexpr int pitch = batchRows + 4, perWarp = Along * panelRank * pitch;
  float ofColumns[across][Groups][4][4] = {};
  for (int top = first; top < end; top += batchRows) {
#pragma unroll
    for (int slab = 0; slab < Slabs; slab++) {
      float ofRows[along][2][4] = {};
#pragma unroll
      for (int g = 0; g < Groups; g++) {
        const unsigned(&upper)[4] = x[slab][0][g].pairs, (&lower)[4] = x[slab][1][g].pairs;
#pragma unroll
        for (int i = 0; i < 4; i += 2)
#pragma unroll
          for (int p = 0; p < Along; p++)
#pragma unroll
            for (int high = 0; high < 2; high++)
              mma(ofRows[p][high], {upper[i], lower[i], upper[i + 1], lower[i + 1]}, wide[p][high][g].pairs[i], wide[p][high][g].pairs[i + 1]);
#pragma unroll
        for (int i = 0; i < 4; i++)
#pragma unroll
          for (int p = 0; p < Across; p++) {
            const unsigned(&f)[2][2] = tall[slab][p];
            mma(ofColumns[p][g][i], {transposed(f[0][0]), transposed(f[0][1]), transposed(f[1][0]), transposed(f[1][1])}, transposed(upper[i]), transposed(lower[i]));
          }
      }
      request(slab, top + batchRows + slab * slabRows);
#pragma unroll
      for (int p = 0; p < Along; p++)
#pragma unroll
        for (int e = 0; e < 8; e++)
          ofWarps[warp * perWarp + (p * panelRank + e / 4 * 8 + inQuad * 2 + e % 2) * pitch + slab * slabRows + e / 2 % 2 * 8 + quad] = ofRows[p][e / 4][e % 4];
    }
    if constexpr (Along > 0) {
      __syncthreads();
#pragma unroll
      for (int p = 0; p < Along; p++)
#pragma unroll
        for (int slab = 0; slab < Slabs; slab++) {
          const int i = slab * thinWarps * 32 + threadIdx.x, rank = i / batchRows, row = i % batchRows;
          float sum = 0;
#pragma unroll
          for (int w = 0; w < thinWarps; w++) sum += ofWarps[w * perWarp + (p * panelRank + rank) * pitch + row];
          if (top + row < end) a.panels[p].partials[(blockIdx.x * panelRank + rank) * a.rows + top + row] = sum;
        }
      __syncthreads();
    }
  }

#pragma unroll
  for (int p = 0; p < Across; p++)
#pragma unroll
    for (int g = 0; g < Groups; g++)
#pragma unroll
      for (int high = 0; high < 2; high++) {
        const float(&sums)[4][4] = ofColumns[p][g];
        float4 *to = (float4 *)(a.panels[Along + p].partials + (blockIdx.y * panelRank + high * 8 + quad) * a.width + column + g * groupColumns);
        if (column + g * groupColumns >= width) continue;
        to[0] = {sums[0][2 * high], sums[0][2 * high + 1], sums[1][2 * high], sums[1][2 * high + 1]};
        to[1] = {sums[2][2 * high], sums[2][2 * high + 1], sums[3][2 * high], sums[3][2 * high + 1]};
      }
}

// thin.go lists the same.
#define THIN_KERNEL(name, ...)                                                                                         \
  extern "C" __global__ void __launch_bounds__(thinWarps * 32, 1) name(const __grid_constant__ ThinArgs a) { thinProducts<__VA_ARGS__>(a); }

THIN_KERNEL(along1Across0, 1, 0, 4, 2)
THIN_KERNEL(along2Across0, 2, 0, 4, 2)
THIN_KERNEL(along3Across0, 3, 0, 4, 2)
THIN_KERNEL(along0Across1, 0, 1, 2, 4)
THIN_KERNEL(along0Across2, 0, 2, 2, 4)
THIN_KERNEL(along0Across3, 0, 3, 2, 3)
THIN_KERNEL(along1Across1, 1, 1, 2, 4)
THIN_KERNEL(along2Across2, 2, 2, 2, 2)

// In sumPanels, some neighbouring threads share the parts of four sums. Their neighbours take the rest of 16 places, and then the next rank.
extern "C" __global__ void __launch_bounds__(256) sumPanels(const __grid_constant__ ThinArgs a) {
  const Panel &p = a.panels[blockIdx.y];
  const int sharers = p.sharers, thread = blockIdx.x * blockDim.x + threadIdx.x, share = thread & (sharers - 1), unit = thread >> (__ffs(sharers) - 1);
  const int rank = unit / 4 % panelRank, at = unit / (4 * panelRank) * 16 + unit % 4 * 4;
  if (__all_sync(~0u, at >= p.length)) return;
  const bool inside = rank < p.rank && at < p.length;
  float sums[4] = {};
#pragma unroll 8
  for (int part = share; inside && part < p.parts; part += sharers) {
    const float4 v = *(const float4 *)(p.partials + (part * panelRank + rank) * p.length + at);
    sums[0] += v.x, sums[1] += v.y, sums[2] += v.z, sums[3] += v.w;
  }
#pragma unroll
  for (int e = 0; e < 4; e++) {
    const float sum = warpReduce(sums[e], sharers, Add());
    if (inside && e % sharers == share) p.out[rank * p.outStrides[0] + (at + e) * p.outStrides[1]] = Stored(sum * float(p.scale));
  }
}
