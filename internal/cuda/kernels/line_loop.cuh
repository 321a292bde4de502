// The loop of every kernel that works along lines. A team of threads reads a
// line once and gathers a state from it, reduces that state, and then emits the
// line's results. In between, the line waits in registers (its last batch) and
// shared memory (its first batches); only what fits neither is read again.
// Where a card has clusters, the blocks of one can each hold a part of the line.
//
// An op supplies:
//   inputs, in[], out     the tensors that it goes along; out is null if nothing is emitted
//   gathers, State state  whether it gathers, and what
//   emits                 false if out is always null
//   trims, visible(line)  whether a line's end is hidden: neither read nor emitted, but set to 0
//   begin(place)          sets up the line, and says whether gather must read it
//   pad(input)            a value for the places outside the line
//   prepare(x, place, i)  changes a vector of the first input, before gather and before emit
//   gather(batch)         adds a batch to the state
//   restart(place)        clears all of the reduced state but its maximum
//   finish(place)         turns the reduced state into what emit needs
//   emitReads()           false if emit ignores its inputs
//   emit(x, y, index)     one result
#pragma once

#include "cluster.cuh"
#include "places.cuh"

MIRRORED constexpr int stateBytes = 48;

// Batch is what one thread gathers at a time: depth vectors of each input.
template <class A, int Inputs, int Width, int Depth> struct Batch {
  static constexpr int size = Width * Depth;
  A at[Inputs][size];
  int first, step;
  INLINE int index(int i) const { return first + i / Width * step + i % Width; }
};

template <class T, class Layout, class Op> INLINE void lineLoop(const Partition &s, Op op) {
  typedef Compute<T> A;
  typedef typename Layout::Vector Vector;
  constexpr int inputs = Op::inputs, width = Layout::width, depth = Layout::depth;
  extern __shared__ int4 dynamicShared[];

  Layout place(s);
  if constexpr (Op::trims) place.readOnly(op.visible(place.line));
  const int step = place.team * width, span = step * depth;
  const bool merges = !Layout::brief && s.merges, saves = !Layout::brief && s.saved;
  const int rounds = Layout::brief ? 1 : s.rounds;
  const int batches = Layout::brief || place.hi <= span ? place.hi > 0 : (place.hi + span - 1) / span;
  const int stashed = Layout::stashes ? max(min(int(s.stashed), batches - 1), 0) : 0;
  Vector held[inputs][depth];

  auto indexOf = [&](int batch, int d) { return batch * span + d * step + place.lane * width; };
  auto stash = [&](int batch, int i, int d) -> Vector & {
    return ((Vector *)dynamicShared)[((batch * inputs + i) * depth + d) * blockDim.x + threadIdx.x];
  };
  auto fetch = [&](int batch, bool last) {
#pragma unroll
    for (int d = 0; d < depth; d++)
#pragma unroll
      for (int i = 0; i < inputs; i++) held[i][d] = place.load(op.in[i], indexOf(batch, d), T(op.pad(i)), last);
  };
  auto unpack = [&](A(&values)[width], Vector v, int input, int index) {
#pragma unroll
    for (int e = 0; e < width; e++) values[e] = v.get(e);
    if (input == 0) op.prepare(values, place, index);
  };

  const bool reads = op.begin(place) && (!merges || rounds > 1);
  if constexpr (Op::gathers) {
    typedef decltype(op.state) State;
    static_assert(sizeof(State) <= stateBytes);
    const bool clustered = Layout::stashes && Op::emits && s.clustered;
    if (clustered) joinCluster();
    auto gather = [&](int batch, auto vectorAt) {
      constexpr int taken = width * depth > 16 ? 16 / width / inputs : depth; // at a time, to stay within the registers
#pragma unroll
      for (int first = 0; first < depth; first += taken) {
        Batch<A, inputs, width, taken> values;
        values.first = indexOf(batch, first), values.step = step;
        if (Op::trims && values.first >= place.hi) break;
#pragma unroll
        for (int i = 0; i < inputs; i++)
#pragma unroll
          for (int d = 0; d < taken; d++)
            unpack(*(A(*)[width])(values.at[i] + d * width), vectorAt(i, first + d), i, indexOf(batch, first + d));
        op.gather(values);
      }
    };
    for (int round = 0;; round++) {
      if ((place.merging = round == 0 && merges)) {
        op.state = State();
        for (i64 p = place.lane; place.active && p < s.merges; p += place.team)
          op.merge(*(const State *)(s.merged + (place.line * s.merges + p) * stateBytes));
      } else if (reads) {
        if constexpr (Layout::stashes) {
          for (int b = 0; b < stashed; b++)
#pragma unroll
            for (int d = 0; d < depth; d++)
#pragma unroll
              for (int i = 0; i < inputs; i++) place.stash(stash(b, i, d), op.in[i], indexOf(b, d), T(op.pad(i)));
        }
        for (int b = stashed; b < batches; b++) {
          fetch(b, !saves && rounds == 1 && (!op.out || b == batches - 1));
          gather(b, [&](int i, int d) { return held[i][d]; });
        }
        if constexpr (Layout::stashes) {
          place.awaitStash();
          for (int b = 0; b < stashed; b++) gather(b, [&](int i, int d) { return stash(b, i, d); });
        }
      }
      op.reduce(place);
      if (!Op::shifts || round == rounds - 1) break;
      op.restart(place);
    }
    if (clustered) {
      op.state = shareInCluster(op.state, place.part, s.parts);
      op.reduce(OneWarp{true});
    }
    if (saves) {
      if (place.active && place.lane == 0) *(State *)(s.saved + (place.line * s.parts + place.part) * stateBytes) = op.state;
      return;
    }
  }
  if (!place.active) return;
  op.finish(place);
  if (!op.out) return;

  if constexpr (Op::trims) {
    const A zeros[width] = {};
    for (int index = indexOf(batches, 0); index < place.end; index += step) place.store(op.out, index, Vector::of(zeros));
  }
  // Backwards, since the latest batches are the likeliest to be in cache.
  const bool gathered = Op::gathers && reads;
  for (int b = batches - 1; b >= 0; b--) {
    if (gathered && b < stashed) {
#pragma unroll
      for (int i = 0; i < inputs; i++)
#pragma unroll
        for (int d = 0; d < depth; d++) held[i][d] = stash(b, i, d);
    } else if (!(gathered && b == batches - 1) && op.emitReads()) {
      fetch(b, true);
    }
#pragma unroll
    for (int d = 0; d < depth; d++) {
      const int index = indexOf(b, d);
      if (index >= place.end) break;
      A values[inputs][width], results[width] = {};
      if (!Op::trims || index < place.hi) {
#pragma unroll
        for (int i = 0; i < inputs; i++) unpack(values[i], held[i][d], i, index);
#pragma unroll
        for (int e = 0; e < width; e++) results[e] = op.emit(values[0][e], values[inputs - 1][e], index + e);
      }
      place.store(op.out, index, Vector::of(results));
    }
  }
}

// LineOp holds the defaults of an op.
template <class T, int Inputs, bool Gathers> struct LineOp {
  typedef Compute<T> A;
  static constexpr int inputs = Inputs;
  static constexpr bool gathers = Gathers, emits = true, shifts = false, trims = false;
  const T *in[Inputs];
  T *out = nullptr;
  INLINE bool begin(const Place &) { return true; }
  INLINE A pad(int) const { return 0; }
  template <int N> INLINE void prepare(A (&)[N], const Place &, int) const {}
  INLINE void restart(const Place &) {}
  INLINE bool emitReads() const { return true; }
  INLINE A emit(A, A, int) const { return 0; }
};

// SummingOp gathers one sum.
template <class T, int Inputs, class Sum = Compute<T>> struct SummingOp : LineOp<T, Inputs, true> {
  Sum state = 0;
  INLINE void merge(Sum other) { state += other; }
  template <class Layout> INLINE void reduce(const Layout &place) { state = place.reduce(state, Sum(0), Add()); }
};

__device__ __noinline__ double rescaled(double sum, double power) { return sum * exp2(power); }

// rebased is as kernel.Rebase.
template <class A> INLINE A rebased(A sum, A from, A to, double gain) {
  return isinf(from) ? sum : A(rescaled(sum, (double(from) - to) * gain * CUDART_L2E));
}

// Online is a running maximum with the sum of 2^(rate·(t − max)). While the
// maximum is infinite the shift is 0, so that the sum is NaN only if a t was.
template <class A> struct Online {
  A max = -infinity<A>(), sum = 0;

  INLINE A shift() const { return isinf(max) ? A(0) : max; }

  INLINE void raise(A to, A rate) {
    if (to > max) {
      sum *= pow2((max - to) * rate);
      max = to;
    }
  }

  template <int N> INLINE void add(const A (&t)[N], A rate) {
    A top = t[0], part = 0;
#pragma unroll
    for (int i = 1; i < N; i++) top = fmax(top, t[i]);
    raise(top, rate);
    A by = shift();
#pragma unroll
    for (int i = 0; i < N; i++) part += pow2((t[i] - by) * rate);
    sum += part;
  }

  // raiseExactly is for the sums of whole parts, whose errors would not average out.
  INLINE void raiseExactly(A to, A rate) {
    if (to > max) {
      if (sum != 0) sum = rescaled(sum, (double(max) - to) * rate);
      max = to;
    }
  }

  INLINE void merge(Online other, A rate) {
    raiseExactly(other.max, rate);
    other.raiseExactly(max, rate);
    sum += other.sum;
  }

  template <class Layout> INLINE void reduce(const Layout &place, A rate) {
    const A top = place.reduce(max, -infinity<A>(), Max());
    if (place.merging) raiseExactly(top, rate);
    else raise(top, rate);
    sum = place.reduce(sum, A(0), Add());
  }

  // total is the sum, or NaN where the softmax is undefined.
  INLINE A total() const { return isinf(max) ? notANumber<A>() : sum; }
};

// rateOf is the base-2 rate of a softmax of scale·x. It is never 0, which would make NaN of the padding.
template <class A> INLINE A rateOf(double scale) { return fmax(A(fabs(scale) * CUDART_L2E), A(1e-30)); }

// OnlineOp gathers the statistics of a softmax of scale·x. Its t is x with the sign of the scale.
template <class T> struct OnlineOp : LineOp<T, 1, true> {
  typedef Compute<T> A;
  static constexpr bool shifts = true;
  Online<A> state;
  A sign, rate;
  INLINE OnlineOp(const void *x, double scale) : sign(scale < 0 ? -1 : 1), rate(rateOf<A>(scale)) { this->in[0] = (const T *)x; }
  INLINE A pad(int) const { return -sign * infinity<A>(); }
  template <int N> INLINE void prepare(A (&x)[N], const Place &, int) const {
#pragma unroll
    for (int e = 0; e < N; e++) x[e] *= sign;
  }
  template <class B> INLINE void gather(B &batch) { state.add(batch.at[0], rate); }
  INLINE void merge(Online<A> other) { state.merge(other, rate); }
  INLINE void restart(const Place &) { state.sum = 0; }
  template <class Layout> INLINE void reduce(const Layout &place) { state.reduce(place, rate); }
};

#define LINE_LOOP_KERNEL(name, Layout, Args, ...)                                                                          \
  extern "C" __global__ void __launch_bounds__(Layout<Stored>::maxThreads, Layout<Stored>::minBlocks)                  \
      name(const __grid_constant__ Args a) {                                                                           \
    lineLoop<Stored, Layout<Stored>>(a.partition, __VA_ARGS__(a));                                                            \
  }

#define TINY_KERNELS(name, ...)                                                                                        \
  LINE_LOOP_KERNEL(name##BlockRows, BlockRows, __VA_ARGS__)                                                                \
  LINE_LOOP_KERNEL(name##OneVector, OneVector, __VA_ARGS__)                                                                \
  LINE_LOOP_KERNEL(name##TwoVectors, TwoVectors, __VA_ARGS__)                                                              \
  LINE_LOOP_KERNEL(name##TwoElements, TwoElements, __VA_ARGS__)                                                            \
  LINE_LOOP_KERNEL(name##FourElements, FourElements, __VA_ARGS__)                                                          \
  LINE_LOOP_KERNEL(name##EightElements, EightElements, __VA_ARGS__)
