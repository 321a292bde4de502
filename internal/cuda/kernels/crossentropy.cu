// Cross-entropy. A row's target puts weight h on its label and q[c] on each
// class c, from smoothing or given probabilities:
//
//   loss = −h·log p[label] − Σ q[c]·log p[c]
//   dz   = (h + Σq)·p − h·[c = label] − q
#include "enums/Plane.cuh"
#include "enums/Total.cuh"
#include "line_loop.cuh"

typedef Compute<Stored> A;

using namespace kernel;

MIRRORED struct LossArgs {
  Partition partition;
  double scale, cap, gain, smoothing, zLoss, constantUpstream;
  i64 ignore, mean, perRowUpstream, sharesRows, sharesClasses;
  i64 rows, classes, firstRow, firstClass; // a launch may cover only a tile of these
  const int *rowIDs;
  const Stored *logits;
  const void *probabilities;
  i64 probabilityType;
  Indices labels;
  const A *weights, *lse, *upstream;
  A *state;
  double *partials; // three for each part of the rows
  i64 parts;
  Stored *dx;
  Fault *fault;
  i64 call;

  INLINE A &at(Plane plane, i64 row) const { return state[plane * rows + row]; }
  INLINE A &at(Total total) const { return state[planes * rows + total]; }
  INLINE i64 rowOf(i64 line) const { return rowIDs ? rowIDs[line] : firstRow + line; }
  INLINE A weight(i64 c) const { return weights ? weights[c] : 1; }
  INLINE bool inRange(i64 label) const { return label >= 0 && label < classes; }
  INLINE double norm(double count) const { return !mean ? 1 : count == 0 ? 0 : 1 / count; }
};

// weighted is w·v, where no weight cancels an infinite v but keeps NaN.
template <class F> INLINE F weighted(F w, F v) { return w == 0 && isinf(v) ? 0 : w * v; }

// halfGap is (a − b)/2, which unlike a − b cannot overflow.
template <class F> INLINE F halfGap(F a, F b) { return a * F(0.5) - b * F(0.5); }

// Many rows are summed in two launches: a block for each part of them, and then one block for the parts.
// sumRows returns true in the launch that has the totals. least is the lowest of its values.
template <class F> INLINE bool sumRows(const LossArgs &a, double &first, double &second, double &least, F addRow) {
  if (gridDim.x == 1 && a.parts > 1) {
    for (i64 i = threadIdx.x; i < a.parts; i += blockDim.x) first += a.partials[3 * i], second += a.partials[3 * i + 1], least = fmin(least, a.partials[3 * i + 2]);
  } else {
#pragma unroll 4
    for (i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x; row < a.rows; row += gridDim.x * blockDim.x) addRow(row);
  }
  first = blockReduce(first, 0.0, Add()), second = blockReduce(second, 0.0, Add()), least = -blockReduce(-least, -CUDART_INF, Max());
  if (gridDim.x == 1) return true;
  double *own = a.partials + 3 * blockIdx.x;
  if (threadIdx.x == 0) own[0] = first, own[1] = second, own[2] = least;
  return false;
}

// lossNorms checks the labels and counts the rows.
extern "C" __global__ void __launch_bounds__(1024) lossNorms(const __grid_constant__ LossArgs a) {
  double kept = 0, weight = 0, bad = a.rows;
  if (!sumRows(a, kept, weight, bad, [&](i64 row) {
        const i64 label = a.probabilities ? 0 : a.labels[row];
        if (a.probabilities) kept++, weight++;
        else if (label != a.ignore && a.inRange(label)) kept++, weight += a.weight(label);
        else if (label != a.ignore) bad = fmin(bad, double(row));
      }))
    return;
  if (bad < a.rows) report(a.fault, a.call, bad, a.labels[i64(bad)]);
  double classWeights = 0;
  for (i64 c = threadIdx.x; a.sharesClasses && c < a.classes; c += blockDim.x) classWeights += a.weight(c);
  classWeights = blockReduce(classWeights, 0.0, Add());
  if (threadIdx.x == 0) {
    a.at(LossNorm) = a.sharesRows ? weight : a.norm(weight);
    a.at(ZLossNorm) = a.sharesRows ? kept : a.norm(kept);
    a.at(SmoothedMass) = a.smoothing * classWeights / a.classes;
  }
}

extern "C" __global__ void lossInvert(LossArgs a) {
  if (threadIdx.x == 0) a.at(LossNorm) = a.norm(a.at(LossNorm)), a.at(ZLossNorm) = a.norm(a.at(ZLossNorm));
}

// WholeRow is what follows from the sums over all of a row's classes. Its t has the sign of the gain.
struct WholeRow {
  A max, own, sum = 1, logSum = 0, miss, lse;

  // given says that max is the log-sum-exp. own is −Inf under probabilities.
  INLINE WholeRow(const LossArgs &a, bool given, A max, A own, A others) : max(max), own(own) {
    if (given) {
      miss = -expm1(own - max);
    } else {
      const A ownExp = own == max ? 1 : pow2((own - max) * rateOf<A>(a.gain));
      sum = ownExp + others, logSum = log1p(ownExp - 1 + others), miss = others / sum;
    }
    lse = A(fabs(a.gain)) * max + logSum;
  }

  INLINE void save(const LossArgs &a, i64 row, A h, bool dense, A mass, A targetZ) const {
    A loss = a.probabilities ? 0 : 2 * weighted(h, logSum * A(0.5) - A(fabs(a.gain)) * halfGap(own, max));
    if (dense) loss += mass * logSum - targetZ;
    a.at(RowLoss, row) = loss;
    a.at(RowZLoss, row) = weighted(A(a.zLoss), lse * lse);
    a.at(RowLSE, row) = lse;
    a.at(RowShift, row) = a.gain < 0 ? -max : max;
    a.at(RowSum, row) = sum;
    a.at(RowMiss, row) = miss;
    a.at(RowMass, row) = mass;
  }
};

extern "C" __global__ void lossRebase(LossArgs a) {
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= a.rows) return;
  const A peak = a.at(ShardPeak, row), whole = a.at(WholePeak, row);
  a.at(ShardOthers, row) = rebased(a.at(ShardOthers, row), peak, whole, fabs(a.gain));
  a.at(ShardTargetZ, row) += 2 * weighted<double>(a.at(ShardMass, row), fabs(a.gain) * halfGap<double>(isinf(peak) ? 0 : peak, whole));
}

extern "C" __global__ void lossMerge(LossArgs a) {
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row >= a.rows) return;
  A own = -infinity<A>(), mass = a.at(ShardOwn, row), h = 0;
  if (!a.probabilities) {
    const i64 label = a.labels[row];
    if (label == a.ignore || !a.inRange(label)) return;
    own = a.at(ShardOwn, row), mass = a.at(SmoothedMass), h = A(1 - a.smoothing) * a.weight(label);
  }
  const A peak = a.at(WholePeak, row);
  WholeRow(a, a.lse, peak, own, isinf(peak) ? notANumber<A>() : a.at(ShardOthers, row))
      .save(a, row, h, a.probabilities || a.smoothing != 0, mass, a.at(ShardTargetZ, row));
}

// lossTotals reduces the rows, and adds each one's z-loss to its loss.
extern "C" __global__ void __launch_bounds__(1024) lossTotals(const __grid_constant__ LossArgs a) {
  const double norm = a.at(LossNorm), zNorm = a.at(ZLossNorm);
  double sum = 0, zSum = 0, unused = 0;
  if (!sumRows(a, sum, zSum, unused, [&](i64 row) {
        const A loss = a.at(RowLoss, row), z = a.at(RowZLoss, row);
        // Each term takes the norm, since a sum may overflow where the mean does not.
        sum += weighted<double>(norm, loss), zSum += zNorm * z;
        if (z != 0) a.at(RowLoss, row) = loss + z;
      }))
    return;
  if (threadIdx.x == 0) {
    a.at(TotalLoss) = sum + zSum;
    a.at(TotalZLoss) = zSum;
  }
}

// LossRow is what both passes share. Without General there is no soft cap, no
// q, no given log-sum-exp and no shard of a row. Here t is the logit or its tanh, with the sign of the gain.
template <bool General, bool Gathers> struct LossRow : LineOp<Stored, 1, Gathers> {
  const LossArgs &a;
  A sign, rate, squeeze, spread;
  bool kept = false;
  int label = -1; // from the place's origin
  int lo, hi;
  A h = 0;
  i64 start; // of the place, in the tensor
  const A *weights;
  A shift, perP, perLoss, labelP, labelRest;

  INLINE explicit LossRow(const LossArgs &a)
      : a(a), sign(a.gain < 0 ? -1 : 1), rate(rateOf<A>(a.gain)), squeeze(capped() ? a.scale / a.cap : 0),
        spread(General ? a.smoothing / a.classes : 0) {
    this->in[0] = a.logits, this->out = a.dx;
  }

  INLINE bool capped() const { return General && a.cap != 0; }
  INLINE bool dense() const { return General && (a.probabilities || a.smoothing != 0); }
  INLINE A pad(int) const { return -sign * infinity<A>(); }
  INLINE A tOf(A x) const { return capped() ? tanh(x * squeeze) : sign * x; }
  INLINE bool inside(int index) const { return index >= lo && index < hi; }

  INLINE A q(int index) const {
    A target = a.probabilities ? A(1 - a.smoothing) * either<Stored>(a.probabilities, a.probabilityType, start + index) + spread : spread;
    return a.weights ? target * weights[index] : target;
  }

  INLINE void open(const Place &place) {
    lo = place.lo, hi = place.hi;
    start = place.line * a.partition.pitch + place.origin;
    weights = a.weights + a.firstClass + place.origin;
    if (!place.active) return;
    kept = true;
    if (General && a.probabilities) return;
    i64 y = a.labels[a.rowOf(place.line)];
    if (!(kept = y != a.ignore && a.inRange(y))) return;
    h = A(1 - a.smoothing) * a.weight(y);
    y -= a.firstClass + place.origin;
    if (y >= lo && y < hi) label = y;
  }

  INLINE void prepareGradient(A upstream, A max, A sum, A miss, A mass, A lse) {
    A outer = upstream * A(a.scale);
    perLoss = outer * a.at(LossNorm);
    A rest = perLoss * mass + outer * a.at(ZLossNorm) * weighted(A(2 * a.zLoss), lse);
    shift = max, perP = (rest + perLoss * h) / sum;
    labelP = rest / sum, labelRest = -perLoss * h * miss;
  }

  INLINE bool emitReads() const { return kept; }

  INLINE A emit(A x, A, int index) const {
    A t = tOf(x), e = pow2((t - shift) * rate);
    A dz = index == label ? e * labelP + labelRest : e * perP;
    if (dense() && inside(index)) dz -= perLoss * q(index);
    if (capped()) dz *= 1 - t * t;
    return kept ? dz : 0;
  }
};

// Targets sums q, and q·(t − shift)/2 about the largest t so far, so that large logits cost no digits.
struct Targets {
  double mass = 0, below = 0;
  A top = -infinity<A>();

  INLINE A shift() const { return isinf(top) ? A(0) : top; }
  INLINE double about(A other) const { return below + mass * halfGap<double>(shift(), other); }
  INLINE void raise(A to) {
    if (to > top) below = about(isinf(to) ? A(0) : to), top = to;
  }
  INLINE void merge(Targets other) {
    raise(other.top), other.raise(top);
    mass += other.mass, below += other.below;
  }
  template <class Layout> INLINE void reduce(const Layout &place) {
    raise(place.reduce(top, -infinity<A>(), Max()));
    mass = place.reduce(mass, 0.0, Add()), below = place.reduce(below, 0.0, Add());
  }
};

template <bool General> struct Loss : LossRow<General, true> {
  static constexpr bool shifts = true;
  struct State {
    Online<A> others; // of every class but the label
    A own = 0;        // the label's t
    Targets targets;
  } state;

  INLINE explicit Loss(const LossArgs &a) : LossRow<General, true>(a) {}

  INLINE bool given() const { return General && this->a.lse; }

  INLINE bool begin(const Place &place) {
    this->open(place);
    if (!this->a.partition.merges) restart(place);
    return this->kept && (!given() || this->dense());
  }

  INLINE void restart(const Place &place) {
    state.others.sum = 0, state.targets.mass = state.targets.below = 0;
    // Through the state, so that it is read before any thread overwrites it.
    state.own = this->label >= 0 && place.lane == 0 ? this->tOf(A(this->a.logits[this->start + this->label])) : 0;
  }

  template <class B> INLINE void gather(B &batch) {
    A(&t)[B::size] = batch.at[0];
#pragma unroll
    for (int i = 0; i < B::size; i++) {
      t[i] = this->tOf(t[i]);
      if (this->capped() && !this->inside(batch.index(i))) t[i] = -infinity<A>();
    }
    if (this->dense()) gatherTargets(batch);
    if (given()) return;
    if (unsigned(this->label - batch.first) <= unsigned(batch.index(B::size - 1) - batch.first)) {
#pragma unroll
      for (int i = 0; i < B::size; i++)
        if (batch.index(i) == this->label) t[i] = -infinity<A>();
    }
    state.others.add(t, this->rate);
  }

  template <class B> INLINE void gatherTargets(const B &batch) {
    A top = -infinity<A>(), mass = 0, below = 0;
#pragma unroll
    for (int i = 0; i < B::size; i++) top = fmax(top, batch.at[0][i]);
    state.targets.raise(top);
    const A shift = state.targets.shift();
#pragma unroll
    for (int i = 0; i < B::size; i++) {
      A q = this->inside(batch.index(i)) ? this->q(batch.index(i)) : 0;
      mass += q, below += q != 0 ? q * halfGap(batch.at[0][i], shift) : 0;
    }
    state.targets.mass += mass, state.targets.below += below;
  }

  INLINE void merge(State other) {
    state.others.merge(other.others, this->rate);
    state.own += other.own;
    if (this->dense()) state.targets.merge(other.targets);
  }

  template <class Layout> INLINE void reduce(const Layout &place) {
    state.others.reduce(place, this->rate);
    state.own = place.reduce(state.own, A(0), Add());
    if (this->dense()) state.targets.reduce(place);
  }

  INLINE void finish(const Place &place) {
    const LossArgs &a = this->a;
    const i64 row = a.rowOf(place.line);
    if (!this->kept) {
      for (int plane = 0; place.leads() && plane < planes; plane++) a.at(Plane(plane), row) = 0;
      return;
    }
    const bool indexed = !(General && a.probabilities), shard = General && a.sharesClasses;
    const bool owns = indexed && (!shard || size_t(a.labels[row] - a.firstClass) < a.partition.length);
    const A own = owns ? state.own : -infinity<A>();
    if (given()) state.others.max = a.lse[row];
    else state.others.raise(own, this->rate);
    const A max = state.others.max, mass = state.targets.mass;
    const A targetZ = this->dense() ? A(2 * fabs(a.gain) * state.targets.about(shard ? state.others.shift() : max)) : 0;
    if (shard) {
      if (!place.leads()) return;
      a.at(ShardPeak, row) = a.at(WholePeak, row) = max;
      a.at(ShardOthers, row) = state.others.sum, a.at(ShardMass, row) = mass, a.at(ShardTargetZ, row) = targetZ;
      a.at(ShardOwn, row) = indexed ? state.own : mass;
      return;
    }
    const WholeRow whole(a, given(), max, own, state.others.total());
    if (a.dx) this->prepareGradient(a.constantUpstream, max, whole.sum, whole.miss, mass, whole.lse);
    if (place.leads()) whole.save(a, row, this->h, this->dense(), mass, targetZ);
  }
};

template <bool General> struct LossGrad : LossRow<General, false> {
  INLINE explicit LossGrad(const LossArgs &a) : LossRow<General, false>(a) {}

  INLINE void finish(const Place &place) {
    const LossArgs &a = this->a;
    const i64 row = a.rowOf(place.line);
    this->open(place);
    this->prepareGradient(a.upstream[a.perRowUpstream ? row : 0], this->sign * a.at(RowShift, row), a.at(RowSum, row),
                          a.at(RowMiss, row), a.at(RowMass, row), a.at(RowLSE, row));
  }
};

LINE_LOOP_KERNEL(plainLossRows, Rows, LossArgs, Loss<false>)
LINE_LOOP_KERNEL(generalLossRows, Rows, LossArgs, Loss<true>)
LINE_LOOP_KERNEL(plainLossGradRows, Rows, LossArgs, LossGrad<false>)
LINE_LOOP_KERNEL(generalLossGradRows, Rows, LossArgs, LossGrad<true>)
LINE_LOOP_KERNEL(plainLossBriefRows, BriefRows, LossArgs, Loss<false>)
LINE_LOOP_KERNEL(plainLossGradBriefRows, BriefRows, LossArgs, LossGrad<false>)
TINY_KERNELS(plainLoss, LossArgs, Loss<false>)
TINY_KERNELS(plainLossGrad, LossArgs, LossGrad<false>)
