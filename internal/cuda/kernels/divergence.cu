// Divergences between the softmaxes q and p. The KL divergence is always KL(p ‖ q): the host chooses which is the teacher.
// It takes one read of the logits. A mixture m takes one for the sums, and one for the means.
#include "line_loop.cuh"

typedef Compute<Stored> A;

MIRRORED struct DivergenceArgs {
  Partition partition;
  double scale, factor;
  double qShare, pShare; // of the mixture
  i64 pSide;             // where p is in a pair of statistics
  i64 isShard;           // the rows have more classes elsewhere
  i64 ignore, upstreamStep, firstRow;
  const int *rowIDs;
  Indices labels;
  const Stored *q, *p;
  const A *norm, *upstream;
  A *loss, *peaks, *sums, *means;
  Stored *qGrad, *pGrad;

  INLINE i64 rowOf(i64 line) const { return rowIDs ? rowIDs[line] : firstRow + line; }
  INLINE bool keeps(i64 line) const { return !labels.data || labels[line] != ignore; }
  INLINE A &ofQ(A *pairs, i64 row) const { return pairs[2 * row + 1 - pSide]; }
  INLINE A &ofP(A *pairs, i64 row) const { return pairs[2 * row + pSide]; }
};

constexpr A ln2 = CUDART_LN2;

// Mixed is a class's two probabilities, and the log2 of each over their mixture.
struct Mixed {
  A q, p, qLog, pLog;
};

// logOfMixture is log2 on (0, 1]. The hardware's is off by 2^−22, which no gradient of a half type shows.
INLINE A logOfMixture(A x) {
  if (sizeof(Stored) > 2) return log2(x);
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(float(x)));
  return y;
}

// shareOf is never 0, so that every mixture has a logarithm.
INLINE A shareOf(double share) { return fmax(A(share), A(sizeof(A) == 4 ? 1e-37 : 1e-307)); }

// WholeRow gives the gradients, from the statistics of all of a row's classes.
template <bool Mixes> struct WholeRow {
  A rate, scale, qShare, pShare;
  A qPeak, pPeak, qInverse, pInverse, qMean, pMean, factor;
  A logOdds; // log2 of p/q where both logits are their peaks

  INLINE explicit WholeRow(const DivergenceArgs &a) : rate(rateOf<A>(a.scale)), scale(a.scale), qShare(shareOf(a.qShare)), pShare(shareOf(a.pShare)) {}

  // If either side has no softmax, NaN reaches every result from here.
  INLINE void setSums(A qSum, A pSum) {
    const bool defined = qSum > 0 && pSum > 0;
    qInverse = defined ? 1 / qSum : notANumber<A>();
    pInverse = defined ? 1 / pSum : notANumber<A>();
  }

  INLINE void loadSums(const DivergenceArgs &a, i64 row) {
    qPeak = a.ofQ(a.peaks, row), pPeak = a.ofP(a.peaks, row);
    setSums(a.ofQ(a.sums, row), a.ofP(a.sums, row));
    if (Mixes) logOdds = log2(a.ofQ(a.sums, row) / a.ofP(a.sums, row));
  }

  INLINE void loadFactor(const DivergenceArgs &a, i64 row) {
    factor = A(a.scale * a.factor) * (a.norm ? *a.norm : 1) * (a.upstream ? a.upstream[row * a.upstreamStep] : 1);
  }

  INLINE A qTerm(A x) const { return pow2((x - qPeak) * rate); }
  INLINE A pTerm(A t) const { return pow2((t - pPeak) * rate); }

  // mix finds q, p and their log2 over the mixture m. One logarithm serves both, and needs no division:
  // that of m over the larger, which follows from the ratio of the two, and that from the logits.
  INLINE Mixed mix(A x, A t) const {
    constexpr A beyondAnyRatio = 4096; // it also stands for NaN, where both are ruled out
    const A qShifted = x - qPeak, pShifted = t - pPeak, logRatio = fma(pShifted - qShifted, rate, logOdds);
    const bool pLeads = logRatio > 0;
    const A gap = fmin(fabs(logRatio), beyondAnyRatio), ratio = pow2(-gap);
    const A larger = pow2((pLeads ? pShifted : qShifted) * rate) * (pLeads ? pInverse : qInverse), smaller = larger * ratio;
    const A ofLarger = -logOfMixture(pLeads ? fma(qShare, ratio, pShare) : fma(pShare, ratio, qShare)), ofSmaller = ofLarger - gap;
    return pLeads ? Mixed{smaller, larger, ofSmaller, ofLarger} : Mixed{larger, smaller, ofLarger, ofSmaller};
  }

  template <bool OfP> INLINE A gradient(A x, A t) const {
    if constexpr (Mixes) {
      const Mixed m = mix(x, t);
      return factor * (OfP ? pShare : qShare) * (OfP ? m.p * fma(m.pLog, ln2, -pMean) : m.q * fma(m.qLog, ln2, -qMean));
    } else if constexpr (OfP) {
      const A term = pTerm(t);
      return (term == 0 ? 0 : term * (scale * ((t - pPeak) - (x - qPeak)) - pMean)) * (factor * pInverse);
    } else {
      return qTerm(x) * (factor * qInverse) - pTerm(t) * (factor * pInverse);
    }
  }
};

// DivergenceOp is what the passes that gather share. Each can emit one of the gradients.
template <bool Mixes, bool OfP> struct DivergenceOp : LineOp<Stored, 2, true> {
  const DivergenceArgs &a;
  WholeRow<Mixes> whole;
  bool kept;

  INLINE explicit DivergenceOp(const DivergenceArgs &a) : a(a), whole(a) { in[0] = a.q, in[1] = a.p, out = OfP ? a.pGrad : a.qGrad; }
  INLINE bool begin(const Place &place) { return kept = place.active && a.keeps(place.line); }
  INLINE A pad(int) const { return -infinity<A>(); }
  INLINE bool emitReads() const { return kept; }
  INLINE A emit(A x, A t, int) const { return kept ? whole.template gradient<OfP>(x, t) : 0; }

  INLINE void setLoss(const Place &place, A loss) const {
    if (a.loss && place.leads()) a.loss[a.rowOf(place.line)] = kept ? loss : 0;
  }
};

// Sums finds the peaks and the sums, and with them the KL divergence.
template <bool OfP> struct Sums : DivergenceOp<false, OfP> {
  static constexpr bool shifts = true;
  using DivergenceOp<false, OfP>::a, DivergenceOp<false, OfP>::whole;
  // gap sums p's terms times the difference between the shifted logits.
  struct State {
    Online<A> q, p;
    A gap = 0;

    INLINE void raise(A qTop, A pTop, A rate) {
      const A qShift = q.shift(), pShift = p.shift(), shrink = pTop > p.max ? pow2((p.max - pTop) * rate) : 1;
      q.raise(qTop, rate), p.raise(pTop, rate);
      gap = p.sum == 0 ? 0 : gap * shrink + p.sum * ((pShift - p.shift()) - (qShift - q.shift()));
    }
  } state;

  INLINE explicit Sums(const DivergenceArgs &a) : DivergenceOp<false, OfP>(a) {}

  template <class B> INLINE void gather(B &batch) {
    A qTop = state.q.max, pTop = state.p.max, qSum = 0, pSum = 0, gap = 0;
#pragma unroll
    for (int i = 0; i < B::size; i++) qTop = fmax(qTop, batch.at[0][i]), pTop = fmax(pTop, batch.at[1][i]);
    if (qTop > state.q.max || pTop > state.p.max) state.raise(qTop, pTop, whole.rate);
    const A qShift = state.q.shift(), pShift = state.p.shift();
#pragma unroll
    for (int i = 0; i < B::size; i++) {
      const A x = batch.at[0][i] - qShift, t = batch.at[1][i] - pShift, term = pow2(t * whole.rate);
      qSum += pow2(x * whole.rate), pSum += term;
      if (term != 0) gap += term * (t - x);
    }
    state.q.sum += qSum, state.p.sum += pSum, state.gap += gap;
  }

  INLINE void merge(State other) {
    state.raise(other.q.max, other.p.max, whole.rate), other.raise(state.q.max, state.p.max, whole.rate);
    state.q.sum += other.q.sum, state.p.sum += other.p.sum, state.gap += other.gap;
  }

  INLINE void restart(const Place &) { state.q.sum = state.p.sum = state.gap = 0; }

  template <class Layout> INLINE void reduce(const Layout &place) {
    const A qTop = place.reduce(state.q.max, -infinity<A>(), Max()), pTop = place.reduce(state.p.max, -infinity<A>(), Max());
    state.raise(qTop, pTop, whole.rate);
    state.q.sum = place.reduce(state.q.sum, A(0), Add()), state.p.sum = place.reduce(state.p.sum, A(0), Add());
    state.gap = place.reduce(state.gap, A(0), Add());
  }

  // sumOf is 0 for a shard whose classes are all ruled out.
  static INLINE A sumOf(Online<A> side) { return side.max == infinity<A>() ? notANumber<A>() : side.sum; }

  INLINE void finish(const Place &place) {
    const i64 row = a.rowOf(place.line);
    const A qSum = sumOf(state.q), pSum = sumOf(state.p);
    whole.qPeak = state.q.max, whole.pPeak = state.p.max;
    whole.setSums(qSum, pSum);
    whole.pMean = pSum == 0 ? 0 : whole.scale * (state.gap / pSum);
    if (!a.isShard) whole.pMean += 0 * whole.pInverse; // which passes on NaN
    whole.loadFactor(a, row);
    if (!place.leads()) return;
    this->setLoss(place, whole.pMean + log(qSum / pSum));
    if (!a.peaks || !this->kept) return;
    a.ofQ(a.peaks, row) = whole.qPeak, a.ofP(a.peaks, row) = whole.pPeak;
    a.ofQ(a.sums, row) = qSum, a.ofP(a.sums, row) = pSum;
    if (a.means) a.ofQ(a.means, row) = 0, a.ofP(a.means, row) = whole.pMean;
  }
};

// Means finds the divergence of each side from the mixture.
template <bool OfP> struct Means : DivergenceOp<true, OfP> {
  using DivergenceOp<true, OfP>::a, DivergenceOp<true, OfP>::whole;
  struct State {
    A q = 0, p = 0;
  } state;

  INLINE explicit Means(const DivergenceArgs &a) : DivergenceOp<true, OfP>(a) {}

  INLINE bool begin(const Place &place) {
    if (DivergenceOp<true, OfP>::begin(place)) whole.loadSums(a, a.rowOf(place.line));
    return this->kept;
  }

  template <class B> INLINE void gather(B &batch) {
    State part;
#pragma unroll
    for (int i = 0; i < B::size; i++) {
      const Mixed m = whole.mix(batch.at[0][i], batch.at[1][i]);
      part.q += m.q * m.qLog, part.p += m.p * m.pLog;
    }
    merge(part);
  }

  INLINE void merge(State other) { state.q += other.q, state.p += other.p; }

  template <class Layout> INLINE void reduce(const Layout &place) {
    state.q = place.reduce(state.q, A(0), Add()), state.p = place.reduce(state.p, A(0), Add());
  }

  INLINE void finish(const Place &place) {
    const i64 row = a.rowOf(place.line);
    whole.qMean = state.q * ln2, whole.pMean = state.p * ln2;
    whole.loadFactor(a, row);
    this->setLoss(place, whole.qShare * whole.qMean + whole.pShare * whole.pMean);
    if (place.leads() && this->kept) a.ofQ(a.means, row) = whole.qMean, a.ofP(a.means, row) = whole.pMean;
  }
};

// writeGradients takes the statistics from memory. It can write both gradients over their logits, which the line loop cannot.
template <bool Mixes> INLINE void writeGradients(const DivergenceArgs &a) {
  typedef Rows<Stored>::Vector Vector;
  constexpr int width = Rows<Stored>::width;
  const Rows<Stored> place(a.partition);
  if (!place.active) return;
  const i64 row = a.rowOf(place.line);
  const bool kept = a.keeps(place.line);
  WholeRow<Mixes> whole(a);
  whole.loadSums(a, row);
  whole.loadFactor(a, row);
  whole.qMean = a.ofQ(a.means, row), whole.pMean = a.ofP(a.means, row);
  for (int index = place.lane * width; index < place.end; index += place.team * width) {
    const Vector x = place.load(a.q, index, Stored(A(0)), true), t = place.load(a.p, index, Stored(A(0)), true);
    auto write = [&](Stored *grad, auto ofP) {
      A results[width];
#pragma unroll
      for (int e = 0; e < width; e++) results[e] = kept ? whole.template gradient<decltype(ofP)::value>(x.get(e), t.get(e)) : 0;
      place.store(grad, index, Vector::of(results));
    };
    if (a.qGrad) write(a.qGrad, std::false_type());
    if (a.pGrad) write(a.pGrad, std::true_type());
  }
}

#if __CUDA_ARCH__ >= 800
MIRRORED constexpr int rollingThreads = 512;
MIRRORED constexpr int rollingBatches = 7;
MIRRORED constexpr int rollingDepth = 2;

template <int Batches> INLINE void awaitBatch(int later) {
  if (later == Batches) awaitCopies<Batches>();
  else if constexpr (Batches > 0) awaitBatch<Batches - 1>(later);
}

// rollingLoop is the line loop for rows of whole vectors that fill an SM's shared memory, where no second block can load
// while the first computes. So each block takes many rows, and as it emits a batch it starts to load the next row's in that place.
// A longer row is cut among the blocks of a cluster.
template <class Op> INLINE void rollingLoop(const DivergenceArgs &a) {
  typedef Rows<Stored>::Vector Vector;
  constexpr int width = Rows<Stored>::width;
  extern __shared__ int4 dynamicShared[];
  typedef decltype(Op::state) State;
  __shared__ A ofWarps[2][rollingThreads / 32 * sizeof(State) / sizeof(A)];
  int parity = 0;
  Rows<Stored> place(a.partition);
  const int vectors = place.hi / width, parts = a.partition.parts, linesAtOnce = gridDim.x / parts;
  const i64 pitch = a.partition.pitch;
  const Stored *const q = a.q + place.origin, *const p = a.p + place.origin;
  Vector *const qHeld = (Vector *)dynamicShared, *const pHeld = qHeld + vectors;
  auto vectorOf = [&](int batch, int d) { return (batch * rollingDepth + d) * blockDim.x + threadIdx.x; };
  auto copy = [](Vector *to, const Stored *from) { copyAsync(sharedAddress(to), from); };
  auto startBatch = [&](i64 line, int batch, bool wanted) {
#pragma unroll
    for (int d = 0; d < rollingDepth; d++) {
      const int v = vectorOf(batch, d);
      if (wanted && v < vectors) copy(qHeld + v, q + line * pitch + v * width), copy(pHeld + v, p + line * pitch + v * width);
    }
    commitCopies();
  };

  for (int batch = 0; batch < rollingBatches; batch++) startBatch(place.line, batch, a.keeps(place.line));
  for (; place.line < a.partition.lines; place.line += linesAtOnce) {
    if (parts > 1) joinCluster();
    Op op(a);
    const i64 next = place.line + linesAtOnce;
    const bool reads = op.begin(place), readsNext = next < a.partition.lines && a.keeps(next);
#pragma unroll
    for (int batch = 0; batch < rollingBatches; batch++) {
      awaitBatch<rollingBatches - 1>(rollingBatches - 1 - batch);
      if (!reads || vectorOf(batch, 0) >= vectors) continue;
      Batch<A, 2, width, rollingDepth> values;
#pragma unroll
      for (int d = 0; d < rollingDepth; d++) {
        const int v = vectorOf(batch, d);
        Vector x, t;
#pragma unroll
        for (int e = 0; e < width; e += 2) x.setPair(e, op.pad(0), op.pad(0)), t.setPair(e, op.pad(1), op.pad(1));
        if (v < vectors) x = qHeld[v], t = pHeld[v];
#pragma unroll
        for (int e = 0; e < width; e++) values.at[0][d * width + e] = x.get(e), values.at[1][d * width + e] = t.get(e);
      }
      op.gather(values);
    }
    // One barrier serves: the next row uses the other half of ofWarps.
    op.reduce(OneWarp());
    State *const states = (State *)ofWarps[parity ^= 1];
    if (threadIdx.x % 32 == 0) states[threadIdx.x / 32] = op.state;
    __syncthreads();
    op.state = threadIdx.x % 32 < blockDim.x / 32 ? states[threadIdx.x % 32] : State();
    op.reduce(OneWarp());
    if (parts > 1) {
      op.state = shareInCluster(op.state, place.part, parts);
      op.reduce(OneWarp());
    }
    op.finish(place);
    for (int batch = 0; batch < rollingBatches; batch++) {
#pragma unroll
      for (int d = 0; d < rollingDepth; d++) {
        const int v = vectorOf(batch, d);
        if (v >= vectors) break;
        A results[width] = {};
        if (reads) {
          const Vector x = qHeld[v], t = pHeld[v];
#pragma unroll
          for (int e = 0; e < width; e++) results[e] = op.emit(x.get(e), t.get(e), 0);
        }
        const Vector packed = Vector::of(results);
        __stcs((int4 *)(op.out + place.line * pitch + place.origin) + v, *(const int4 *)&packed);
      }
      startBatch(next, batch, readsNext);
    }
  }
}

extern "C" __global__ void __launch_bounds__(rollingThreads, 1) sumsOfQRolling(const __grid_constant__ DivergenceArgs a) { rollingLoop<Sums<false>>(a); }
extern "C" __global__ void __launch_bounds__(rollingThreads, 1) sumsOfPRolling(const __grid_constant__ DivergenceArgs a) { rollingLoop<Sums<true>>(a); }
extern "C" __global__ void __launch_bounds__(rollingThreads, 1) meansOfQRolling(const __grid_constant__ DivergenceArgs a) { rollingLoop<Means<false>>(a); }
#endif

LINE_LOOP_KERNEL(sumsOfQRows, ShallowRows, DivergenceArgs, Sums<false>)
LINE_LOOP_KERNEL(sumsOfPRows, ShallowRows, DivergenceArgs, Sums<true>)
LINE_LOOP_KERNEL(meansOfQRows, ShallowRows, DivergenceArgs, Means<false>)
LINE_LOOP_KERNEL(meansOfPRows, ShallowRows, DivergenceArgs, Means<true>)
extern "C" __global__ void __launch_bounds__(1024) klGradientsRows(const __grid_constant__ DivergenceArgs a) { writeGradients<false>(a); }
extern "C" __global__ void __launch_bounds__(1024) mixtureGradientsRows(const __grid_constant__ DivergenceArgs a) { writeGradients<true>(a); }

// The rest merge the statistics of shards, as kernel.DivergenceShards says.

MIRRORED struct DivergenceShardsArgs {
  DivergenceArgs whole;
  i64 rows, mixes;
  A *ownPeaks;
};

extern "C" __global__ void rebaseShards(const __grid_constant__ DivergenceShardsArgs s) {
  const DivergenceArgs &a = s.whole;
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= s.rows || !a.keeps(row)) return;
  for (i64 i = 2 * row; i < 2 * row + 2; i++) a.sums[i] = rebased(a.sums[i], s.ownPeaks[i], a.peaks[i], a.scale);
  if (s.mixes) return;
  auto shift = [](A peak) { return peak == -infinity<A>() ? 0.0 : double(peak); };
  const double offset = (shift(a.ofP(s.ownPeaks, row)) - shift(a.ofP(a.peaks, row))) - (shift(a.ofQ(s.ownPeaks, row)) - shift(a.ofQ(a.peaks, row)));
  const A sum = a.ofP(a.sums, row);
  a.ofP(a.means, row) = sum == 0 ? 0 : sum * (a.ofP(a.means, row) + a.scale * offset);
}

extern "C" __global__ void completeShards(const __grid_constant__ DivergenceShardsArgs s) {
  const DivergenceArgs &a = s.whole;
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= s.rows || !a.keeps(row)) return;
  if (s.mixes) {
    a.loss[row] = a.qShare * a.ofQ(a.means, row) + a.pShare * a.ofP(a.means, row);
    return;
  }
  const double qSum = a.ofQ(a.sums, row), pSum = a.ofP(a.sums, row);
  a.ofP(a.means, row) /= pSum;
  a.loss[row] = qSum > 0 && pSum > 0 ? a.ofP(a.means, row) + log(qSum / pSum) : CUDART_NAN;
}
