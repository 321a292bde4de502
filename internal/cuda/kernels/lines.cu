// The softmax family, and sums and maxima along an axis.
#include "line_loop.cuh"

MIRRORED struct LinesArgs {
  Partition partition;
  double scale;
  i64 takesMax, wideResult; // of a reduction
  const void *x, *y;
  void *out;
  void *max, *sum; // per line, as are the rest
  void *result;
  const void *dMax, *dSum;
};

template <class T, bool Log> struct SoftMax : OnlineOp<T> {
  typedef Compute<T> A;
  A gain, norm;
  INLINE explicit SoftMax(const LinesArgs &a) : OnlineOp<T>(a.x, a.scale), gain(fabs(a.scale)) { this->out = (T *)a.out; }
  INLINE void finish(const Place &) { norm = Log ? -log(this->state.total()) : 1 / this->state.total(); }
  INLINE A emit(A t, A, int) const {
    A shifted = t - this->state.max;
    return Log ? shifted * gain + norm : pow2(shifted * this->rate) * norm;
  }
};

// A log-softmax's gradient cancels against Σdy, which grows with the line, so float32 sums that in float64.
template <class T, bool Log> using GradSum = std::conditional_t<Log && sizeof(T) == 4, double, Compute<T>>;

// x is the upstream gradient and y the forward output.
template <class T, bool Log> struct SoftMaxGrad : SummingOp<T, 2, GradSum<T, Log>> {
  typedef Compute<T> A;
  A scale, sum;
  INLINE explicit SoftMaxGrad(const LinesArgs &a) : scale(a.scale) {
    this->in[0] = (const T *)a.x, this->in[1] = (const T *)a.y, this->out = (T *)a.out;
  }
  template <class B> INLINE void gather(B &batch) {
    GradSum<T, Log> part = 0;
#pragma unroll
    for (int i = 0; i < B::size; i++) part += Log ? batch.at[0][i] : batch.at[0][i] * batch.at[1][i];
    this->state += part;
  }
  INLINE void finish(const Place &) { sum = this->state; }
  INLINE A emit(A dy, A y, int) const { return scale * (Log ? dy - pow2(y * A(CUDART_L2E)) * sum : y * (dy - sum)); }
};

// Stats also gives the log-sum-exp, if there is a result to put it in.
template <class T> struct Stats : OnlineOp<T> {
  typedef Compute<T> A;
  static constexpr bool emits = false;
  A *max, *sum, *result;
  INLINE explicit Stats(const LinesArgs &a) : OnlineOp<T>(a.x, a.scale), max((A *)a.max), sum((A *)a.sum), result((A *)a.result) {}
  INLINE void finish(const Place &place) {
    if (!place.leads()) return;
    A m = isnan(this->state.sum) ? this->state.sum : this->state.max;
    max[place.line] = m;
    sum[place.line] = this->state.total();
    if (result) result[place.line] = isinf(m) ? m : m + log(this->state.sum);
  }
};

// The state counts the ties for the maximum.
template <class T> struct StatsGrad : SummingOp<T, 1> {
  typedef Compute<T> A;
  const LinesArgs &a;
  A max = 0, dSum, perTie;
  INLINE explicit StatsGrad(const LinesArgs &a) : a(a) { this->in[0] = (const T *)a.x, this->out = (T *)a.out; }
  INLINE bool begin(const Place &place) {
    if (place.active) max = ((const A *)a.max)[place.line];
    return true;
  }
  INLINE A pad(int) const { return notANumber<A>(); }
  template <class B> INLINE void gather(B &batch) {
#pragma unroll
    for (int i = 0; i < B::size; i++) this->state += batch.at[0][i] == max;
  }
  INLINE void finish(const Place &place) {
    dSum = ((const A *)a.dSum)[place.line];
    perTie = (((const A *)a.dMax)[place.line] - dSum * ((const A *)a.sum)[place.line]) / this->state;
  }
  INLINE A emit(A x, A, int) const { return pow2((x - max) * A(CUDART_L2E)) * dSum + (x == max ? perTie : 0); }
};

// dSum is the upstream gradient.
template <class T> struct LogSumExpGrad : LineOp<T, 1, false> {
  typedef Compute<T> A;
  const LinesArgs &a;
  A max, factor;
  INLINE explicit LogSumExpGrad(const LinesArgs &a) : a(a) { this->in[0] = (const T *)a.x, this->out = (T *)a.out; }
  INLINE void finish(const Place &place) {
    const A dy = ((const A *)a.dSum)[place.line];
    max = ((const A *)a.max)[place.line];
    factor = dy / ((const A *)a.sum)[place.line];
    if (dy == 0 && max == -infinity<A>()) max = factor = 0;
  }
  INLINE A emit(A x, A, int) const { return pow2((x - max) * A(CUDART_L2E)) * factor; }
};

template <class T> struct Reduce : LineOp<T, 1, true> {
  typedef Compute<T> A;
  static constexpr bool emits = false;
  struct State {
    A sum = 0, max = -infinity<A>();
  } state;
  bool wantsMax, wide;
  void *result;
  INLINE explicit Reduce(const LinesArgs &a) : wantsMax(a.takesMax), wide(a.wideResult), result(a.result) { this->in[0] = (const T *)a.x; }
  INLINE A pad(int) const { return wantsMax ? -infinity<A>() : 0; }
  // For a maximum, the sum only collects NaN.
  template <class B> INLINE void gather(B &batch) {
    State part;
#pragma unroll
    for (int i = 0; i < B::size; i++) {
      A x = batch.at[0][i];
      part.sum += !wantsMax || isnan(x) ? x : 0, part.max = fmax(part.max, x);
    }
    merge(part);
  }
  INLINE void merge(State other) { state.sum += other.sum, state.max = fmax(state.max, other.max); }
  template <class Layout> INLINE void reduce(const Layout &place) {
    state.sum = place.reduce(state.sum, A(0), Add());
    if (wantsMax) state.max = place.reduce(state.max, -infinity<A>(), Max());
  }
  INLINE void finish(const Place &place) {
    if (!place.leads()) return;
    const A total = wantsMax ? state.max + state.sum : state.sum;
    if (wide) ((A *)result)[place.line] = total;
    else ((T *)result)[place.line] = T(total);
  }
};

#define BOTH_LAYOUTS(name, ...)                                                                                        \
  LINE_LOOP_KERNEL(name##Rows, Rows, LinesArgs, __VA_ARGS__)                                                               \
  LINE_LOOP_KERNEL(name##Columns, Columns, LinesArgs, __VA_ARGS__)

#define ALL_LAYOUTS(name, ...) BOTH_LAYOUTS(name, __VA_ARGS__) TINY_KERNELS(name, LinesArgs, __VA_ARGS__)

ALL_LAYOUTS(softMax, SoftMax<Stored, false>)
ALL_LAYOUTS(logSoftMax, SoftMax<Stored, true>)
ALL_LAYOUTS(softMaxGrad, SoftMaxGrad<Stored, false>)
ALL_LAYOUTS(logSoftMaxGrad, SoftMaxGrad<Stored, true>)
BOTH_LAYOUTS(stats, Stats<Stored>)
BOTH_LAYOUTS(statsGrad, StatsGrad<Stored>)
BOTH_LAYOUTS(logSumExpGrad, LogSumExpGrad<Stored>)
BOTH_LAYOUTS(reduce, Reduce<Stored>)
