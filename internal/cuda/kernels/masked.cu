// Scaled softmax under masks. Here t is the scaled x, over the gain, or −Inf where it is hidden.
#include "cap.cuh"
#include "line_loop.cuh"

typedef Compute<Stored> A;

MIRRORED constexpr int maxMaskAxes = 6;

// Mask is a kernel.Mask.
MIRRORED struct Mask {
  const void *data;
  i64 type, step, axes, start;
  i64 sizes[maxMaskAxes], strides[maxMaskAxes];

  INLINE i64 offset(i64 row) const {
    i64 at = start;
    for (int axis = 0; axis < axes; axis++) at += takeRemainder(row, sizes[axis]) * strides[axis];
    return at;
  }
};

MIRRORED struct MaskedArgs {
  Partition partition;
  double scale, cap;
  i64 queries, diagonal, windowQueries, windowDiagonal; // of kernel.Causal and kernel.Window
  const int2 *spans;
  i64 rowsEach; // of a sequence of spans
  const Stored *x, *y;
  Stored *out;
  A *from, *peak, *sum; // of shards of rows; for the gradient, sum is Σ y·dy
  A *sinkShares;
  Mask hide, add, bias, sinks;

  INLINE bool adds() const { return add.data || bias.data; }
  INLINE int2 document(i64 row) const {
    row = min(row, partition.lines - 1);
    i64 inSequence = takeRemainder(row, rowsEach);
    return spans[row * partition.length + takeRemainder(inSequence, partition.length)];
  }
  INLINE i64 causalEnd(i64 row) const { return queries ? takeRemainder(row, queries) + diagonal + 1 : partition.length; }
  // A row sees the columns [start, end).
  INLINE i64 end(i64 row) const { return spans ? min(causalEnd(row), i64(document(row).y)) : causalEnd(row); }
  INLINE i64 start(i64 row) const {
    const i64 ofDocument = spans ? document(row).x : 0;
    return windowQueries ? max(takeRemainder(row, windowQueries) + windowDiagonal, ofDocument) : ofDocument;
  }
};

// hiddenBits has bit e set, for e in [from, to), if element at + e·step of a mask is above 0.
__device__ __noinline__ unsigned hiddenBits(const void *mask, int type, i64 at, int step, int from, int to) {
  unsigned bits = 0;
  if (type == kernel::Uint8 && step == 1 && from == 0 && to % 4 == 0 && at % 4 == 0) {
    for (int e = 0; e < to; e += 4) {
      unsigned bytes = __vcmpne4(__ldg((const unsigned *)((const char *)mask + at + e)), 0) & 0x08040201;
      bits |= bytes * 0x01010101 >> 24 << e;
    }
    return bits;
  }
  for (int e = from; e < to; e++) bits |= unsigned(isAbove(mask, type, at + e * step)) << e;
  return bits;
}

// floatAt reads a row's one element of a mask. Half sinks go with float32 rows where a logarithm is taken.
INLINE double floatAt(const Mask &m, i64 row) {
  const i64 at = m.offset(row);
  return m.type == kernel::Float64 ? ((const double *)m.data)[at] : m.type == kernel::BFloat16 ? either<bfloat16>(m.data, m.type, at) : either<float16>(m.data, m.type, at);
}

// withSink takes the sum of a row's exp(score − peak). It gives the factor that makes probabilities of those, and the sink's probability.
__device__ __noinline__ double2 withSink(double sum, double peak, double sink) {
  if (sink == -infinity<double>()) return {1 / sum, 0};
  if (sum == 0) return {0, 1};
  const double ofSink = exp(sink - peak);
  return {1 / (sum + ofSink), 1 / (1 + sum / ofSink)};
}

// Without Masks there is only the causal limit.
template <bool Masks> struct MaskedSoftMax : OnlineOp<Stored> {
  static constexpr bool trims = true;
  const MaskedArgs &a;
  i64 hideAt, addAt, biasAt;
  int lo;
  A norm;

  // gain is as in kernel.MaskedSoftMax, but keeps its sign.
  static INLINE double gain(const MaskedArgs &a) { return !Masks ? a.scale : a.adds() ? 1 : a.cap != 0 ? a.cap : a.scale; }

  INLINE explicit MaskedSoftMax(const MaskedArgs &a) : OnlineOp(a.x, gain(a)), a(a) { out = a.out; }
  INLINE i64 visible(i64 row) const { return Masks ? a.end(row) : a.causalEnd(row); }

  INLINE bool begin(const Place &place) {
    if (Masks) {
      hideAt = a.hide.offset(place.line) + place.origin * a.hide.step;
      addAt = a.add.offset(place.line) + place.origin * a.add.step;
      biasAt = a.bias.offset(place.line) + place.origin * a.bias.step;
      lo = min(max(a.start(place.line) - place.origin, i64(place.lo)), i64(place.hi));
    }
    return true;
  }

  template <int N> INLINE void prepare(A (&t)[N], const Place &place, int index) const {
    if (!Masks) return OnlineOp::prepare(t, place, index);
    const int from = min(max(lo - index, 0), N), to = min(max(place.hi - index, 0), N);
    unsigned hidden = ~((1u << to) - 1) | ((1u << from) - 1);
    if (a.hide.data) hidden |= hiddenBits(a.hide.data, a.hide.type, hideAt + index * a.hide.step, a.hide.step, from, to);
    if (a.cap != 0) {
#pragma unroll
      for (int e = 0; e < N; e++) t[e] = tanhOf(t[e] * A(a.scale / a.cap));
    }
    const A factor = !a.adds() ? sign : a.cap != 0 ? a.cap : a.scale;
#pragma unroll
    for (int e = 0; e < N; e++) {
      if (hidden >> e & 1) t[e] = -infinity<A>();
      else t[e] = fma(t[e], factor, a.add.data ? either<Stored>(a.add.data, a.add.type, addAt + (index + e) * a.add.step) : A(0));
    }
    if (a.bias.data) {
#pragma unroll
      for (int e = 0; e < N; e++)
        if (!(hidden >> e & 1)) t[e] += either<Stored>(a.bias.data, a.bias.type, biasAt + (index + e) * a.bias.step);
    }
  }

  INLINE void finish(const Place &place) {
    norm = 1 / state.total();
    if (!Masks || !a.sinks.data) return;
    const A sum = state.max == infinity<A>() ? notANumber<A>() : state.sum;
    const double2 shares = withSink(sum, fabs(gain(a)) * state.max, floatAt(a.sinks, place.line));
    norm = shares.x;
    if (place.leads()) a.sinkShares[place.line] = shares.y;
  }
  INLINE A emit(A t, A, int) const { return t == -infinity<A>() ? 0 : pow2((t - state.max) * rate) * norm; }
};

struct ShardStats : MaskedSoftMax<true> {
  using MaskedSoftMax::MaskedSoftMax;
  INLINE void finish(const Place &place) {
    if (place.leads()) a.peak[place.line] = state.max, a.sum[place.line] = state.sum;
  }
};

struct ShardSoftMax : MaskedSoftMax<true> {
  static constexpr bool gathers = false;
  using MaskedSoftMax::MaskedSoftMax;
  INLINE void finish(const Place &place) {
    state.max = a.peak[place.line], state.sum = a.sum[place.line];
    MaskedSoftMax::finish(place);
  }
};

// Here scale is the gain.
extern "C" __global__ void rebase(const __grid_constant__ MaskedArgs a) {
  const i64 row = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (row < a.partition.lines) a.sum[row] = rebased(a.sum[row], a.from[row], a.peak[row], a.scale);
}

// x is the upstream gradient and y the forward output.
struct MaskedSoftMaxGrad : SummingOp<Stored, 2> {
  static constexpr bool trims = true;
  const MaskedArgs &a;
  A scale;

  INLINE explicit MaskedSoftMaxGrad(const MaskedArgs &a) : a(a), scale(a.scale) { in[0] = a.x, in[1] = a.y, out = a.out; }
  INLINE i64 visible(i64 row) const { return a.end(row); }

  template <class B> INLINE void gather(B &batch) {
    A part = 0;
#pragma unroll
    for (int i = 0; i < B::size; i++)
      if (batch.at[1][i] != 0) part += batch.at[0][i] * batch.at[1][i];
    state += part;
  }
  INLINE void finish(const Place &place) {
    if (!out && place.leads()) a.sum[place.line] = state;
  }
  INLINE A emit(A dy, A y, int) const { return y == 0 ? 0 : scale * y * (dy - state); }
};

struct ShardGrad : MaskedSoftMaxGrad {
  static constexpr bool gathers = false;
  using MaskedSoftMaxGrad::MaskedSoftMaxGrad;
  INLINE void finish(const Place &place) { state = a.sum[place.line]; }
};

LINE_LOOP_KERNEL(shardStatsRows, Rows, MaskedArgs, ShardStats)
LINE_LOOP_KERNEL(shardRows, Rows, MaskedArgs, ShardSoftMax)
LINE_LOOP_KERNEL(shardGradRows, Rows, MaskedArgs, ShardGrad)
LINE_LOOP_KERNEL(causalRows, Rows, MaskedArgs, MaskedSoftMax<false>)
LINE_LOOP_KERNEL(causalBriefRows, BriefRows, MaskedArgs, MaskedSoftMax<false>)
LINE_LOOP_KERNEL(maskedRows, Rows, MaskedArgs, MaskedSoftMax<true>)
LINE_LOOP_KERNEL(maskedGradRows, Rows, MaskedArgs, MaskedSoftMaxGrad)
LINE_LOOP_KERNEL(maskedGradBriefRows, BriefRows, MaskedArgs, MaskedSoftMaxGrad)
