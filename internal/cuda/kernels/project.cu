// The products of kernel.Project without tensor cores, and the kernels that finish any.
#include "cache.cuh"
#include "project.cuh"

MIRRORED constexpr int plainRows = 16;

extern "C" __global__ void __launch_bounds__(projectThreads) multiplyPlainly(const __grid_constant__ ProjectArgs a) {
  constexpr int depth = 32, own = plainRows * projectColumns / projectThreads;
  __shared__ A weights[depth][projectColumns + 1], x[depth][plainRows];
  admitNext();
  const Tile tile(a, plainRows);
  const int column = threadIdx.x % projectColumns, firstRow = threadIdx.x / projectColumns * own;
  awaitEarlier();
  A sums[own] = {};
  for (int from = tile.from; from < tile.to; from += depth) {
#pragma unroll
    for (int j = 0; j < depth * projectColumns / projectThreads; j++) {
      const int i = j * projectThreads + threadIdx.x;
      const int k = a.transposed ? i / projectColumns : i % depth, n = a.transposed ? i % projectColumns : i / depth;
      const i64 across = tile.firstColumn + n, at = a.transposed ? (from + k) * tile.of.columns + across : across * a.depth + from + k;
      weights[k][n] = from + k < tile.to && across < tile.of.columns ? A(tile.of.weights[at]) : 0;
    }
    for (int i = threadIdx.x; i < depth * plainRows; i += projectThreads) {
      const int k = from + i % depth, row = tile.firstRow + i / depth;
      x[i % depth][i / depth] = k < tile.to && row < a.rows ? A(a.x[row * a.depth + k]) : 0;
    }
    __syncthreads();
#pragma unroll 8
    for (int k = 0; k < depth; k++)
#pragma unroll
      for (int i = 0; i < own; i++) sums[i] = fma(x[k][firstRow + i], weights[k][column], sums[i]);
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < own; i++) tile.store(a, firstRow + i, column, sums[i]);
  shrink<1>(a, threadIdx.x / 32, projectThreads / 32);
}

MIRRORED constexpr int finishVector = 4;
MIRRORED constexpr int finishThreads = 256;
MIRRORED constexpr int normaliseThreads = 512;

// A block finishes so many columns of one row.
MIRRORED struct FinishArgs {
  ProjectArgs products;
  i64 blockColumns, isWide;
  Stored *out; // of a gate, a norm, or the queries

  i64 centred;
  double epsilon;
  const Stored *residual;
  Stored *sum;
  const A *gain, *bias;

  i64 pairs, interleaved;
  const A *cosines, *sines, *headGains[2];
  CacheArgs attention;
};

extern __shared__ __align__(32) A staged[];

// Finisher gives the finished projections of a block's row, N columns at a time.
template <int N> struct Finisher {
  const ProjectArgs &a;
  int row, from, to;
  i64 slot;

  INLINE Finisher(const FinishArgs &f, int columns) : a(f.products) {
    admitNext();
    const int blocks = ceilDiv(columns, f.blockColumns);
    row = blockIdx.x / blocks;
    from = blockIdx.x % blocks * f.blockColumns;
    to = min(from + int(f.blockColumns), columns);
    slot = a.slotOf(row);
  }

  template <int M> static INLINE void add(Pack<A, M> &sum, const Pack<A, M> &more) {
#pragma unroll
    for (int e = 0; e < M; e++) sum.at[e] += more.at[e];
  }

  // sumOf adds up, in order, count vectors that lie some way apart. It loads a batch of them at once.
  template <int M, int Batch> static INLINE Pack<A, M> sumOf(const A *first, int count, i64 apart) {
    Pack<A, M> sum = read<M>(first);
#pragma unroll 1
    for (int i = 1; i < count; i += Batch) {
      Pack<A, M> more[Batch];
#pragma unroll
      for (int j = 0; j < Batch; j++) more[j] = i + j < count ? read<M>(first += apart) : Pack<A, M>{};
#pragma unroll
      for (int j = 0; j < Batch; j++) add(sum, more[j]);
    }
    return sum;
  }

  // adapterTerm takes a column of all the parts side by side, and the part that it is in.
  // It waits for the earlier kernels itself, once it has asked for its first weights.
  INLINE Pack<A, N> adapterTerm(int part, int column) const {
    constexpr int batch = 16, four = 4; // of the rank, which is a multiple of 8
    const ProjectionArgs &p = a.part[part];
    if (!slot || !p.up) {
      awaitEarlier();
      return {};
    }
    const int rank = a.rank, chunks = a.chunks, pitch = p.columns;
    const Stored *up = p.up + slot * rank * pitch + column - p.firstColumn;
    const A *shrunk = a.shrunk + (row * a.parts + part) * chunks * rank;
    Pack<A, N> sum = {};
#pragma unroll 1
    for (int first = 0; first < rank; first += batch) {
      Pack<Stored, N> weights[batch] = {};
#pragma unroll
      for (int j = 0; j < batch; j++, up += pitch)
        if (first + j / 8 * 8 < rank) weights[j] = read<N>(up);
      awaitEarlier();
#pragma unroll
      for (int j = 0; j < batch; j += four) {
        const auto factors = first + j < rank ? sumOf<four, 3>(shrunk + first + j, chunks, rank) : Pack<A, four>{};
#pragma unroll
        for (int i = 0; i < four; i++)
#pragma unroll
          for (int e = 0; e < N; e++) sum.at[e] = fma(factors.at[i], weights[j + i].get(e), sum.at[e]);
      }
    }
    return sum;
  }

  INLINE Pack<A, N> at(int part, int column, const Pack<A, N> &term) const {
    const ProjectionArgs &p = a.part[part];
    Pack<A, N> sum = sumOf<N, 7>(a.partials + row * a.columns + column, a.splits, a.rows * a.columns);
    if (p.bias) {
      const auto bias = read<N>(p.bias + column - p.firstColumn);
#pragma unroll
      for (int e = 0; e < N; e++) sum.at[e] += bias.get(e);
    }
    add(sum, term);
    return sum;
  }

  INLINE Pack<Stored, N> roundedAt(int part, int column, const Pack<A, N> &term) const { return Pack<Stored, N>::of(at(part, column, term).at); }

  template <class F> INLINE void eachColumn(F work) const {
#pragma unroll 1
    for (int column = from + threadIdx.x * N; column < to; column += blockDim.x * N) work(column);
  }
};

template <int N> INLINE void finish(const FinishArgs &f) {
  const Finisher<N> row(f, f.products.columns);
  row.eachColumn([&](int column) {
    const int part = f.products.partAt(column);
    const ProjectionArgs &p = f.products.part[part];
    const i64 at = row.row * p.columns + column - p.firstColumn;
    const auto sums = row.at(part, column, row.adapterTerm(part, column));
    if (f.isWide) write<N>((A *)p.y + at, sums);
    else write<N>((Stored *)p.y + at, Pack<Stored, N>::of(sums.at));
  });
}

template <int N> INLINE void finishGated(const FinishArgs &f) {
  const i64 width = f.products.part[0].columns;
  const Finisher<N> row(f, width);
  row.eachColumn([&](int column) {
    const auto gateTerm = row.adapterTerm(0, column), upTerm = row.adapterTerm(1, width + column);
    write<N>(f.out + row.row * width + column, swiGLU(row.roundedAt(0, column, gateTerm), row.roundedAt(1, width + column, upTerm)));
  });
}

// finishNormalised has a block for each row. It takes the moments in float64, where no square of a float32 overflows.
template <int N> INLINE void finishNormalised(const FinishArgs &f) {
  const i64 width = f.products.columns;
  const Finisher<N> row(f, width);
  const double share = 1.0 / width;
  A *values = staged, *gains = values + width;
  if (threadIdx.x == 0) prefetch(f.gain, width * sizeof(A));
  double sum = 0, squares = 0;
  row.eachColumn([&](int column) {
    const auto term = row.adapterTerm(0, column);
    const auto residual = f.residual ? read<N>(f.residual + row.row * width + column) : Pack<Stored, N>{};
    const auto gain = read<N>(f.gain + column);
    const auto projected = row.roundedAt(0, column, term);
    A x[N];
#pragma unroll
    for (int e = 0; e < N; e++) x[e] = projected.get(e) + residual.get(e);
    const auto rounded = Pack<Stored, N>::of(x);
    if (f.sum) write<N>(f.sum + row.row * width + column, rounded);
    write<N>(gains + column, gain);
#pragma unroll
    for (int e = 0; e < N; e++) {
      const double value = values[column + e] = rounded.get(e);
      sum += value;
      squares = fma(value, value, squares);
    }
  });
  double mean = 0;
  if (f.centred) {
    mean = blockReduce(sum, 0.0, Add()) * share;
    squares = 0;
    row.eachColumn([&](int column) {
      for (int e = 0; e < N; e++) squares = fma(values[column + e] - mean, values[column + e] - mean, squares);
    });
  }
  const double factor = rsqrt(blockReduce(squares, 0.0, Add()) * share + f.epsilon);
  row.eachColumn([&](int column) {
    A y[N];
#pragma unroll
    for (int e = 0; e < N; e++) y[e] = fma(A((values[column + e] - mean) * factor), gains[column + e], f.bias ? f.bias[column + e] : 0);
    write<N>(f.out + row.row * width + column, Pack<Stored, N>::of(y));
  });
}

// normaliseHead is the RMS norm of the heads that have a gain. Each thread of the block has N elements of one.
template <int N> INLINE void normaliseHead(Pack<A, N> &own, const A *gain, double epsilon, int element, int dim) {
  double *squaresOf = (double *)(staged + blockDim.x * N);
  const auto gains = gain ? read<N>(gain + element) : Pack<A, N>{};
  double squares = 0;
#pragma unroll
  for (int e = 0; e < N; e++) squares = fma(double(own.at[e]), double(own.at[e]), squares);
  squaresOf[threadIdx.x] = squares;
  __syncthreads();
  if (!gain) return;
  squares = 0;
  for (int i = 0; i < dim / N; i++) squares += squaresOf[threadIdx.x - element / N + i];
  const double factor = rsqrt(squares / dim + epsilon);
#pragma unroll
  for (int e = 0; e < N; e++) own.at[e] = A(Stored(A(own.at[e] * factor) * gains.at[e]));
}

// finishHeads has blocks of whole heads, with a thread for each N elements. It normalises and turns the queries and the keys,
// and puts the keys and the values in the cache.
template <int N> INLINE void finishHeads(const FinishArgs &f) {
  enum { queries, keys, values };
  const CacheArgs &c = f.attention;
  const Finisher<N> row(f, f.products.columns);
  const Place place = c.placeOf(row.row);
  const i64 page = place.sequence < 0 ? -1 : c.pageOf(place.sequence, place.position / pageSize);
  const int column = row.from + threadIdx.x * N, part = f.products.partAt(column), dim = c.dim, pairs = f.pairs;
  const int head = (column - int(f.products.part[part].firstColumn)) / dim, element = column % dim;
  const bool present = column < row.to, turns = present && part != values && pairs;
  const i64 to = part == queries ? (row.row * c.heads + head) * dim + element
                 : part == keys  ? c.keyAt(page, place, head, element)
                                 : c.valueAt(page, place, head, element);
  const auto term = present ? row.adapterTerm(part, column) : Pack<A, N>{};
  awaitEarlier();
  if (row.from == 0) c.clearArrivals(row.row);
  Pack<A, N> cosines = {}, sines = {}, own = {};
  if (turns) cosines = read<N>(f.cosines + row.row * dim + element), sines = read<N>(f.sines + row.row * dim + element);
  if (present) {
    const auto projected = row.roundedAt(part, column, term);
#pragma unroll
    for (int e = 0; e < N; e++) own.at[e] = projected.get(e);
  }
  if (f.headGains[queries]) normaliseHead(own, present && part != values ? f.headGains[part] : nullptr, f.epsilon, element, dim);
  if (present) write<N>(staged + threadIdx.x * N, own);
  __syncthreads();
#pragma unroll
  for (int e = 0; e < N; e++) {
    const int i = element + e, partner = f.interleaved ? i ^ 1 : i < pairs ? i + pairs : i - pairs;
    if (turns && i < 2 * pairs) own.at[e] = A(Stored(fma(own.at[e], cosines.at[e], staged[threadIdx.x * N - element + partner] * sines.at[e])));
  }
  if (present && part == queries) write<N>(f.out + to, Pack<Stored, N>::of(own.at));
  else if (present && page >= 0) storeInCache(c, to, part == keys ? pageSize : 1, own);
}

#define FINISH(name, threads)                                                                                          \
  extern "C" __global__ void __launch_bounds__(threads, 1024 / threads) name##Singly(const __grid_constant__ FinishArgs f) { name<1>(f); } \
  extern "C" __global__ void __launch_bounds__(threads, 1024 / threads) name##Vectors(const __grid_constant__ FinishArgs f) { name<finishVector>(f); }
FINISH(finish, finishThreads)
FINISH(finishGated, finishThreads)
FINISH(finishHeads, finishThreads)
FINISH(finishNormalised, normaliseThreads)
