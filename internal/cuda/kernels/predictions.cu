// The likeliest class and the entropy of each row's softmax, as kernel.Predictions says.
#include "line_loop.cuh"

typedef Compute<Stored> A;

MIRRORED struct PredictionsArgs {
  Partition partition;
  double scale, cap, gain;
  i64 ignore, firstRow;
  const int *rowIDs;
  Indices labels; // or none, under probabilities
  const Stored *logits;
  A *likeliest, *entropy;
};

constexpr i64 noClass = 0x7fffffffffffffff;

// Here t is the logit with the sign of the scale, or under a soft cap its tanh.
struct Predictions : LineOp<Stored, 1, true> {
  static constexpr bool emits = false, shifts = true;
  struct State {
    Online<A> terms;
    A moment = 0; // the sum of the terms times t − shift
    // The logits themselves are compared, since a soft cap rounds unequal ones to one value.
    A best = -infinity<A>();
    i64 bestClass = noClass;

    INLINE void raise(A to, A rate) {
      if (!(to > terms.max)) return;
      const A shift = terms.shift(), shrink = pow2((terms.max - to) * rate);
      terms.raise(to, rate);
      moment = terms.sum == 0 ? 0 : moment * shrink + terms.sum * (shift - terms.shift());
    }

    INLINE void consider(A logit, i64 c) {
      if (logit > best || logit == best && c < bestClass) best = logit, bestClass = c;
    }
  } state;
  const PredictionsArgs &a;
  A sign, rate, squeeze;
  i64 row, origin;
  int lo, hi;
  bool kept = false;

  INLINE explicit Predictions(const PredictionsArgs &a)
      : a(a), sign(a.scale < 0 ? -1 : 1), rate(rateOf<A>(a.gain)), squeeze(a.cap != 0 ? fabs(a.scale) / a.cap : 0) {
    in[0] = a.logits;
  }

  INLINE bool begin(const Place &place) {
    origin = place.origin, lo = place.lo, hi = place.hi;
    if (!place.active) return false;
    row = a.rowIDs ? a.rowIDs[place.line] : a.firstRow + place.line;
    return kept = !a.labels.data || a.labels[row] != a.ignore;
  }

  template <class B> INLINE void gather(B &batch) {
    A(&t)[B::size] = batch.at[0];
    A top = -infinity<A>(), best = -infinity<A>(), sum = 0, moment = 0;
    int bestIndex = -1;
#pragma unroll
    for (int i = B::size - 1; i >= 0; i--) {
      const bool inside = batch.index(i) >= lo && batch.index(i) < hi;
      t[i] *= sign;
      if (inside && t[i] >= best) best = t[i], bestIndex = batch.index(i);
      if (a.cap != 0) t[i] = tanh(t[i] * squeeze);
      if (!inside) t[i] = -infinity<A>();
      top = fmax(top, t[i]);
    }
    if (bestIndex >= 0) state.consider(best, origin + bestIndex);
    state.raise(top, rate);
    const A shift = state.terms.shift();
#pragma unroll
    for (int i = 0; i < B::size; i++) {
      const A shifted = t[i] - shift, term = pow2(shifted * rate);
      sum += term;
      if (term != 0) moment += term * shifted;
    }
    state.terms.sum += sum, state.moment += moment;
  }

  INLINE void merge(State other) {
    state.raise(other.terms.max, rate), other.raise(state.terms.max, rate);
    state.terms.sum += other.terms.sum, state.moment += other.moment;
    state.consider(other.best, other.bestClass);
  }

  INLINE void restart(const Place &) { state.terms.sum = state.moment = 0; }

  template <class Layout> INLINE void reduce(const Layout &place) {
    state.raise(place.reduce(state.terms.max, -infinity<A>(), Max()), rate);
    state.terms.sum = place.reduce(state.terms.sum, A(0), Add());
    state.moment = place.reduce(state.moment, A(0), Add());
    const A best = place.reduce(state.best, -infinity<A>(), Max());
    state.bestClass = place.reduce(state.best == best ? state.bestClass : noClass, noClass, Min());
    state.best = best;
  }

  INLINE void finish(const Place &place) {
    if (!place.leads() || !kept) return;
    const A sum = state.terms.total();
    if (a.entropy) a.entropy[row] = log(sum) - A(fabs(a.gain)) * (state.moment / sum);
    if (a.likeliest) a.likeliest[row] = isnan(sum) ? 0 : a.scale == 0 ? 1 : state.bestClass + 1;
  }
};

LINE_LOOP_KERNEL(predictionsRows, Rows, PredictionsArgs, Predictions)

MIRRORED struct PredictedClassesArgs {
  i64 rows;
  const A *likeliest;
  int *classes;
};

extern "C" __global__ void predictedClasses(PredictedClassesArgs a) {
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row < a.rows) a.classes[row] = int(a.likeliest[row]) - 1;
}
