// The loop of every kernel that works along lines. A team of threads reads a
// line once and gathers a state from it, reduces that state, and then emits the
// line's results. In between, the line waits in registers (its last batch) and
// shared memory (its first batches); only what fits neither is read again.
//
// An op supplies:
//   inputs, in[], out     the tensors that are swept; out is null if nothing is emitted
//   gathers, State state  whether it gathers, and what
//   begin(place)          sets up the line, and says whether gather must read it
//   pad(input)            a value for the places outside the line
//   gather(batch)         adds a batch to the state
//   finish(place)         turns the reduced state into what emit needs
//   emitReads()           false if emit ignores its inputs
//   emit(x, y, index)     one result
#pragma once

#include "common.cuh"

// Sweep is the host's plan. A line may be cut into parts, one per team: then
// one launch saves the parts' states, and a second merges them and emits.
struct Sweep {
  i64 lines, length, inner;
  i64 team;
  i64 parts, partLength;
  i64 stashed; // batches that shared memory holds
  i64 saves, merges;
  char *states;
};

constexpr int stateBytes = 48;

// Place is the part of a line that one team covers. Indices count from origin,
// which lies up to a vector before the part so that vectors are aligned.
struct Place {
  i64 line, part;
  i64 origin; // within the line
  int lo, hi;
  int lane;
  bool active;
  INLINE bool leads() const { return active && part == 0 && lane == 0; }
};

template <class T, int N> struct alignas(sizeof(T) * N) Vector {
  T at[N];
};

// Rows are contiguous lines, read in 16-byte vectors. A team is a whole block or a part of a warp.
template <class T> struct Rows : Place {
  static constexpr int width = 16 / sizeof(T), depth = 4;
  typedef Vector<T, width> Pack;
  i64 offset;
  int team;

  INLINE explicit Rows(const Sweep &s) : team(s.team) {
    i64 unit = blockIdx.x;
    lane = threadIdx.x;
    if (team <= 32) {
      unit = unit * (blockDim.x / team) + threadIdx.x / team;
      lane = threadIdx.x & (team - 1);
    }
    line = unit, part = 0;
    if (s.parts > 1) line = unit / s.parts, part = unit % s.parts;
    active = line < s.lines;
    i64 start = part * s.partLength;
    lo = (line * s.length + start) & (width - 1);
    hi = active ? lo + min(s.partLength, s.length - start) : 0;
    origin = start - lo;
    offset = line * s.length + origin;
  }

  INLINE Pack load(const T *tensor, int index, T pad, bool last) const {
    const T *p = tensor + offset + index;
    Pack v;
    if (index >= lo && index + width <= hi) {
      *(int4 *)&v = last ? __ldcs((const int4 *)p) : __ldcg((const int4 *)p);
    } else {
#pragma unroll
      for (int e = 0; e < width; e++) v.at[e] = index + e >= lo && index + e < hi ? p[e] : pad;
    }
    return v;
  }

  INLINE void store(T *tensor, int index, Pack v) const {
    T *p = tensor + offset + index;
    if (index >= lo && index + width <= hi) {
      __stcs((int4 *)p, *(int4 *)&v);
    } else {
#pragma unroll
      for (int e = 0; e < width; e++)
        if (index + e >= lo && index + e < hi) p[e] = v.at[e];
    }
  }

  template <class A, class F> INLINE A reduce(A v, A neutral, F f) const {
    return team <= 32 ? warpReduce(v, team, f) : blockReduce(v, neutral, f);
  }
};

// Columns are strided lines. Neighbouring threads take neighbouring lines, which coalesces.
template <class T> struct Columns : Place {
  static constexpr int width = 1, depth = 8;
  typedef Vector<T, 1> Pack;
  i64 offset, stride;
  int team;

  INLINE explicit Columns(const Sweep &s) : stride(s.inner), team(s.team) {
    int across = blockDim.x / team;
    lane = threadIdx.x / across;
    part = blockIdx.x % s.parts;
    line = blockIdx.x / s.parts * across + threadIdx.x % across;
    active = line < s.lines;
    origin = part * s.partLength;
    lo = 0;
    hi = active ? min(s.partLength, s.length - origin) : 0;
    offset = (line / s.inner * s.length + origin) * s.inner + line % s.inner;
  }

  INLINE Pack load(const T *tensor, int index, T pad, bool) const {
    return Pack{index < hi ? tensor[offset + index * stride] : pad};
  }

  INLINE void store(T *tensor, int index, Pack v) const { tensor[offset + index * stride] = v.at[0]; }

  template <class A, class F> INLINE A reduce(A v, A, F f) const {
    __shared__ A all[1024];
    int across = blockDim.x / team;
    all[threadIdx.x] = v;
    __syncthreads();
    for (int step = team / 2; step > 0; step /= 2) {
      if (lane < step) all[threadIdx.x] = f(all[threadIdx.x], all[threadIdx.x + step * across]);
      __syncthreads();
    }
    v = all[threadIdx.x % across];
    __syncthreads();
    return v;
  }
};

// Batch is what one thread holds at a time: depth vectors of each input.
template <class A, int Inputs, int Width, int Depth> struct Batch {
  static constexpr int size = Width * Depth;
  A at[Inputs][size];
  int first, step;
  INLINE int index(int i) const { return first + i / Width * step + i % Width; }
};

template <class T, class Layout, class Op> INLINE void sweep(const Sweep &s, Op op) {
  typedef Compute<T> A;
  typedef typename Layout::Pack Pack;
  constexpr int inputs = Op::inputs, width = Layout::width, depth = Layout::depth;
  extern __shared__ int4 dynamicShared[];

  const Layout place(s);
  const int step = place.team * width, span = step * depth;
  const int batches = (place.hi + span - 1) / span;
  const int stashed = s.stashed;
  Pack held[inputs][depth];

  auto fetch = [&](int batch, bool last) {
#pragma unroll
    for (int d = 0; d < depth; d++)
#pragma unroll
      for (int i = 0; i < inputs; i++)
        held[i][d] = place.load(op.in[i], batch * span + d * step + place.lane * width, T(op.pad(i)), last);
  };
  auto stash = [&](int batch, int i, int d) -> Pack & {
    return ((Pack *)dynamicShared)[((batch * inputs + i) * depth + d) * blockDim.x + threadIdx.x];
  };

  const bool reads = op.begin(place) && !s.merges;
  if constexpr (Op::gathers) {
    typedef decltype(op.state) State;
    static_assert(sizeof(State) <= stateBytes);
    for (int b = 0; reads && b < batches; b++) {
      fetch(b, !s.saves && (!op.out || b < stashed || b == batches - 1));
      Batch<A, inputs, width, depth> batch;
      batch.first = b * span + place.lane * width, batch.step = step;
#pragma unroll
      for (int i = 0; i < inputs; i++)
#pragma unroll
        for (int d = 0; d < depth; d++) {
          if (b < stashed) stash(b, i, d) = held[i][d];
#pragma unroll
          for (int e = 0; e < width; e++) batch.at[i][d * width + e] = A(held[i][d].at[e]);
        }
      op.gather(batch);
    }
    if (s.merges) {
      op.state = State();
      for (i64 p = place.lane; place.active && p < s.merges; p += place.team)
        op.merge(*(const State *)(s.states + (place.line * s.merges + p) * stateBytes));
    }
    op.reduce(place);
    if (s.saves) {
      if (place.active && place.lane == 0) *(State *)(s.states + (place.line * s.parts + place.part) * stateBytes) = op.state;
      return;
    }
  }
  if (!place.active) return;
  op.finish(place);
  if (!op.out) return;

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
      int index = b * span + d * step + place.lane * width;
      if (index >= place.hi) break;
      Pack result;
#pragma unroll
      for (int e = 0; e < width; e++)
        result.at[e] = T(op.emit(A(held[0][d].at[e]), A(held[inputs - 1][d].at[e]), index + e));
      place.store(op.out, index, result);
    }
  }
}

// SweepOp holds the defaults of an op.
template <class T, int Inputs, bool Gathers> struct SweepOp {
  typedef Compute<T> A;
  static constexpr int inputs = Inputs;
  static constexpr bool gathers = Gathers;
  const T *in[Inputs];
  T *out = nullptr;
  INLINE bool begin(const Place &) { return true; }
  INLINE A pad(int) const { return 0; }
  INLINE bool emitReads() const { return true; }
  INLINE A emit(A, A, int) const { return 0; }
};

// SummingOp gathers one sum.
template <class T, int Inputs, class Sum = Compute<T>> struct SummingOp : SweepOp<T, Inputs, true> {
  Sum state = 0;
  INLINE void merge(Sum other) { state += other; }
  template <class Layout> INLINE void reduce(const Layout &place) { state = place.reduce(state, Sum(0), Add()); }
};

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

  INLINE void merge(Online other, A rate) {
    raise(other.max, rate);
    other.raise(max, rate);
    sum += other.sum;
  }

  template <class Layout> INLINE void reduce(const Layout &place, A rate) {
    raise(place.reduce(max, -infinity<A>(), Max()), rate);
    sum = place.reduce(sum, A(0), Add());
  }

  // total is the sum, or NaN where the softmax is undefined.
  INLINE A total() const { return isinf(max) ? notANumber<A>() : sum; }
};

// rateOf is the base-2 rate of a softmax of scale·x. It is never 0, which would make NaN of the padding.
template <class A> INLINE A rateOf(double scale) { return fmax(A(fabs(scale) * CUDART_L2E), A(1e-30)); }

#define SWEEP_KERNEL(name, Layout, Args, ...)                                                                          \
  extern "C" __global__ void __launch_bounds__(1024) name(const __grid_constant__ Args a) {                            \
    sweep<Stored, Layout<Stored>>(a.sweep, __VA_ARGS__(a));                                                            \
  }
