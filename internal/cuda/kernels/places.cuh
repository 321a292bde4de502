// How the threads of a launch lie over the lines of a tensor.
#pragma once

#include "copies.cuh"
#include "pack.cuh"

#if __CUDA_ARCH__ >= 800
INLINE bool hasAsyncCopies() { return true; }
#else
// What is compiled for older cards has these as comments, which overlap.go uncovers from compute capability 9.0 on.
INLINE bool hasAsyncCopies() {
  int has;
  asm("mov.b32 %0, 0;\n// sm_90: mov.b32 %0, 1;" : "=r"(has));
  return has;
}

INLINE void copyAsync(unsigned to, const void *from) { asm volatile("// sm_90: cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory"); }
INLINE void awaitAllCopies() { asm volatile("// sm_90: cp.async.wait_all;" ::: "memory"); }
#endif

// Partition is the host's plan. A line may be cut into parts, one per team: then
// one launch saves the parts' states, and a later one merges them and emits, unless the parts are the blocks of a cluster.
MIRRORED struct Partition {
  i64 lines, length, inner, pitch;
  i64 team;
  i64 parts, partLength;
  i64 clustered;
  i64 stashed; // batches that shared memory holds
  i64 rounds;  // 2 to find the maximum first, and then gather again under it
  i64 merges;  // states per line in merged, which stand for the first round
  const char *merged;
  char *saved;
};

// Place is the part of a line that one team covers. Indices count from origin,
// which lies up to a vector before the part so that vectors are aligned.
struct Place {
  i64 line, part;
  i64 origin;      // within the line
  int lo, hi, end; // [lo, hi) is read, and [lo, end) is written
  int lane;
  bool active, merging = false;
  static constexpr bool brief = false;
  static constexpr int maxThreads = 1024, minBlocks = 1;
  INLINE bool leads() const { return active && part == 0 && lane == 0; }
  INLINE bool reads(int index) const { return index >= lo && index < hi; }
  INLINE void readOnly(i64 visible) { hi = max(min(i64(hi), visible - origin), i64(0)); }
};

// Rows are contiguous lines, read in 16-byte vectors. A team is a whole block or a part of a warp.
template <class T, int Depth = 4> struct Rows : Place {
  static constexpr int width = 16 / sizeof(T), depth = Depth;
  static constexpr bool stashes = true;
  typedef Pack<T, width> Vector;
  i64 offset;
  int team;

  INLINE explicit Rows(const Partition &s, bool brief = false) : team(s.team) {
    i64 unit = blockIdx.x;
    lane = threadIdx.x;
    if (brief || team <= 32) {
      int shift = __ffs(team) - 1;
      unit = unit * (blockDim.x >> shift) + (threadIdx.x >> shift);
      lane = threadIdx.x & (team - 1);
    }
    line = unit, part = 0;
    if (!brief && s.parts > 1) line = unit / s.parts, part = unit % s.parts;
    active = line < s.lines;
    i64 start = part * s.partLength;
    lo = (line * s.pitch + start) & (width - 1);
    hi = end = active ? lo + min(s.partLength, s.length - start) : 0;
    origin = start - lo;
    offset = line * s.pitch + origin;
  }

  INLINE bool whole(int index) const { return index >= lo && index + width <= hi; }

  INLINE Vector load(const T *tensor, int index, T pad, bool last) const {
    const T *p = tensor + offset + index;
    Vector v;
    if (whole(index)) {
      *(int4 *)&v = last ? __ldcs((const int4 *)p) : __ldcg((const int4 *)p);
    } else if (index >= hi) {
#pragma unroll
      for (int e = 0; e < width; e += 2) v.setPair(e, pad, pad);
    } else {
#pragma unroll
      for (int e = 0; e < width; e += 2) v.setPair(e, reads(index + e) ? p[e] : pad, reads(index + e + 1) ? p[e + 1] : pad);
    }
    return v;
  }

  // stash starts a copy to shared memory, which awaitStash waits for.
  INLINE void stash(Vector &to, const T *tensor, int index, T pad) const {
    if (hasAsyncCopies() && whole(index)) copyAsync(sharedAddress(&to), tensor + offset + index);
    else to = load(tensor, index, pad, true);
  }

  INLINE void awaitStash() const { awaitAllCopies(); }

  INLINE void store(T *tensor, int index, Vector v) const {
    T *p = tensor + offset + index;
    if (index >= lo && index + width <= end) {
      __stcs((int4 *)p, *(int4 *)&v);
    } else {
#pragma unroll
      for (int e = 0; e < width; e++)
        if (index + e >= lo && index + e < end) p[e] = v.stored(e);
    }
  }

  template <class A, class F> INLINE A reduce(A v, A neutral, F f) const {
    return team <= 32 ? warpReduce(v, team, f) : blockReduce(v, neutral, f);
  }
};

// ShallowRows are for an op that has no registers for more of two inputs.
template <class T> using ShallowRows = Rows<T, 2>;

// BriefRows are rows that a warp, or a part of one, takes in one batch and one round.
// Knowing that saves registers, so that more rows are in flight.
template <class T> struct BriefRows : Rows<T> {
  static constexpr bool brief = true, stashes = false;
  static constexpr int maxThreads = 128, minBlocks = 1;
  INLINE explicit BriefRows(const Partition &s) : Rows<T>(s, true) {}
  template <class A, class F> INLINE A reduce(A v, A, F f) const { return warpReduce(v, this->team, f); }
};

// TinyRows fill no more than Depth loads of Width elements for each thread of a team, and begin at
// a whole load. Rows would spend most of its instructions on their padding.
template <class T, int Width, int Depth> struct TinyRows : Place {
  static constexpr int width = Width, depth = Depth, maxThreads = 256;
  static constexpr bool brief = true, stashes = false;
  typedef Pack<T, width> Vector;
  i64 offset;
  int team;

  INLINE explicit TinyRows(const Partition &s) : team(s.team) {
    line = (i64(blockIdx.x) * blockDim.x + threadIdx.x) >> (__ffs(team) - 1), lane = threadIdx.x & (team - 1);
    active = line < s.lines, part = origin = lo = 0, hi = end = active ? s.length : 0, offset = line * s.length;
  }

  INLINE Vector load(const T *tensor, int index, T pad, bool) const {
    Compute<T> pads[width];
#pragma unroll
    for (int e = 0; e < width; e++) pads[e] = pad;
    Vector v = Vector::of(pads);
    if (index < hi) v = *(const Vector *)(tensor + offset + index);
    return v;
  }

  INLINE void store(T *tensor, int index, Vector v) const { *(Vector *)(tensor + offset + index) = v; }
  template <class A, class F> INLINE A reduce(A v, A, F f) const { return warpReduce(v, team, f); }
};

// plan.go lists the same.
template <class T> using OneVector = TinyRows<T, 16 / sizeof(T), 1>;
template <class T> using TwoVectors = TinyRows<T, 16 / sizeof(T), 2>;
template <class T> using TwoElements = TinyRows<T, 1, 2>;
template <class T> using FourElements = TinyRows<T, 1, 4>;
template <class T> using EightElements = TinyRows<T, 1, 8>;

// BlockRows is TinyRows for a team of a whole block.
template <class T> struct BlockRows : TinyRows<T, 16 / sizeof(T), 4> {
  static constexpr int maxThreads = 1024;
  INLINE explicit BlockRows(const Partition &s) : BlockRows::TinyRows(s) {
    this->line = blockIdx.x, this->lane = threadIdx.x, this->active = true;
    this->hi = this->end = s.length, this->offset = this->line * s.length;
  }
  template <class A, class F> INLINE A reduce(A v, A neutral, F f) const { return blockReduce(v, neutral, f); }
};

// OneWarp reduces the states that its lanes hold.
struct OneWarp {
  bool merging = false;
  template <class A, class F> INLINE A reduce(A v, A, F f) const { return warpReduce(v, 32, f); }
};

// Columns are strided lines. Neighbouring threads take neighbouring lines, which coalesces.
template <class T> struct Columns : Place {
  static constexpr int width = 1, depth = 8;
  static constexpr bool stashes = false;
  typedef Pack<T, 1> Vector;
  i64 offset, stride;
  int team;

  INLINE explicit Columns(const Partition &s) : stride(s.inner), team(s.team) {
    int across = blockDim.x / team;
    lane = threadIdx.x / across;
    part = blockIdx.x % s.parts;
    line = blockIdx.x / s.parts * across + threadIdx.x % across;
    active = line < s.lines;
    origin = part * s.partLength;
    lo = 0;
    hi = end = active ? min(s.partLength, s.length - origin) : 0;
    offset = (line / s.inner * s.length + origin) * s.inner + line % s.inner;
  }

  INLINE Vector load(const T *tensor, int index, T pad, bool) const {
    return Vector{index < hi ? tensor[offset + index * stride] : pad};
  }

  INLINE void store(T *tensor, int index, Vector v) const { tensor[offset + index * stride] = v.at[0]; }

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
