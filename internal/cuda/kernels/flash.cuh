// Attention on tensor cores, for heads of up to VARIANT elements, a multiple of 8.
// Each warp group owns 64 rows. Nothing makes the groups keep step, so one's exponentials overlap
// another's products, as in "FlashAttention-3" (Shah and others, 2024). There is no producer warp:
// the last warp to leave a stage refills it.
#include "tiles.cuh"

constexpr int width = VARIANT;

MIRRORED struct FlashArgs {
  TensorMap q, k, v, dOut;
  AttentionArgs attention;
};

// Block is what both passes do alike. It holds q or k, and for a gradient dOut or v, and streams the other two.
template <int Wants, int Groups, int Step, int Stages> struct Block : Work<Wants, 64 * Groups, Step> {
  typedef Work<Wants, 64 * Groups, Step> Base;
  using Base::ownsKeys, Base::head, Base::first, Base::steps;
  static constexpr int rows = 64 * Groups, owned = Wants == outputs ? 1 : 2, ownBytes = rows * width * 2, stepBytes = Step * width * 2;
  static constexpr int offsetBytes = ownsKeys ? Step * sizeof(Pair) : 0;
  struct Signals {
    Arrival own, full[Stages];
    unsigned left[Stages];
    int batch; // kept here, since the loop has no register to spare
  };
  const FlashArgs &f;
  const AttentionArgs &a;
  Signals &signals;
  char *memory;
  int groupFirst, row; // the warp group's first row, and the thread's

  INLINE SharedTile<rows, width> ownTile(int which) const { return {sharedAddress(memory) + which * ownBytes}; }
  INLINE SharedTile<Step, width> stepTile(int step, int which) const { return {ownTile(owned).address + (step % Stages * 2 + which) * stepBytes}; }
  INLINE char *stepOffsets(int step) const { return memory + owned * ownBytes + Stages * 2 * stepBytes + step % Stages * offsetBytes; }
  INLINE int headsOf(bool ofKeys) const { return ofKeys ? a.keyHeads : a.heads; }
  INLINE GlobalTile source(bool ofKeys, int which, int batch, int2 at) const {
    const int headInBatch = at.x - batch * headsOf(ofKeys);
    if (ofKeys) return {which ? f.v : f.k, which ? a.v : a.k, int(a.keys), int(a.dim), batch, headInBatch, at.y};
    return {which ? f.dOut : f.q, which ? a.dOut : a.q, int(a.queries), int(a.dim), batch, headInBatch, at.y};
  }

  INLINE Block(const FlashArgs &f, Signals &signals) : Base(f.attention), f(f), a(f.attention), signals(signals) {
    extern __shared__ int4 dynamicShared[];
    memory = (char *)dynamicShared + (-sharedAddress(dynamicShared) & 1023); // as the swizzle needs
    groupFirst = first + __shfl_sync(~0u, threadIdx.x / 128, 0) * 64, row = first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
    if (threadIdx.x < Stages) signals.full[threadIdx.x].open(), signals.left[threadIdx.x] = 0;
    if (threadIdx.x == 0) signals.own.open(), signals.batch = head / headsOf(ownsKeys);
    __syncthreads();
    if (threadIdx.x < 32) {
      signals.own.expect(owned * ownBytes);
#pragma unroll
      for (int i = 0; i < owned; i++) signals.own.template load<64>(ownTile(i), source(ownsKeys, i, signals.batch, {head, first}));
      signals.own.sent();
#pragma unroll 1
      for (int step = 0; step < min(steps, Stages); step++) fetch(step);
    }
  }

  // A box is a whole step tall, since the warp that issues the loads holds up its group's next product.
  INLINE void fetch(int step) {
    Arrival &full = signals.full[step % Stages];
    const int2 at = this->at(step);
    const int batch = signals.batch;
    full.expect(2 * stepBytes + offsetBytes);
#pragma unroll
    for (int i = 0; i < 2; i++) full.load<Step>(stepTile(step, i), source(!ownsKeys, i, batch, at));
    if (ownsKeys) full.loadBytes(sharedAddress(stepOffsets(step)), a.offsets + at.x * a.paddedQueries + at.y, offsetBytes);
    full.sent();
  }

  // stream calls visit on each step that this warp group sees any of.
  template <class F> INLINE void stream(F visit) {
    signals.own.wait(0);
    for (int step = 0; step < steps; step++) {
      const int2 at = this->at(step);
      signals.full[step % Stages].wait(step / Stages % 2);
      if (ownsKeys ? a.sees(at.y + Step - 1, groupFirst) : groupFirst < int(a.queries) && a.sees(groupFirst + 63, at.y)) visit(step, at);
      if (step + Stages >= steps) continue;
      __syncwarp();
      const bool last = threadIdx.x % 32 == 0 && atomicInc(&signals.left[step % Stages], 4 * Groups - 1) == 4 * Groups - 1;
      if (__any_sync(~0u, last)) fetch(step + Stages);
    }
  }

  // positionOf gives the query and the key of element e.
  INLINE int2 positionOf(int e, int2 at) const {
    const int own = row + e / 2 % 2 * 8, other = at.y + threadIdx.x % 4 * 2 + e / 4 * 8 + e % 2;
    return ownsKeys ? int2{other, own} : int2{own, other};
  }

  // mask hides scores. Under general it also scales them, and for a gradient subtracts all that is saved.
  template <bool General> INLINE void mask(Accumulator<Step> &s, int2 at) const {
    if constexpr (General) {
      const int queryHead = ownsKeys ? at.x : head;
      unsigned long long hidden = 0;
#pragma unroll 4
      for (int e = 0; a.hide.data && e < Step / 2; e++) hidden |= (unsigned long long)a.hides(queryHead, positionOf(e, at).x, positionOf(e, at).y) << e;
#pragma unroll
      for (int e = 0; e < Step / 2; e++) {
        const int2 p = positionOf(e, at);
        s[e] = hidden >> e & 1 ? -infinity<A>() : inBase2(fmaf(s[e], a.scale, a.add.data ? a.added(queryHead, p.x, p.y) : 0));
        if (Wants == outputs) continue;
        const Pair saved = a.saved[queryHead * a.queries + min(p.x, int(a.queries) - 1)];
        s[e] = p.x < int(a.queries) ? __fsub_rn(s[e], saved.first) - saved.second : -infinity<A>();
      }
    }
    if (ownsKeys ? a.sees(at.y, groupFirst + 63) : a.sees(groupFirst, at.y + Step - 1)) return;
    // Own rows past the end are never stored, so only streamed ones need hiding.
    const int other = at.y + threadIdx.x % 4 * 2;
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
      const int own = row + lower * 8, limit = (ownsKeys ? own - int(a.diagonal) : min(own + int(a.diagonal), int(a.keys) - 1)) - other;
#pragma unroll
      for (int j = 0; j < Step / 4; j++)
        if (const int at = j / 2 * 8 + j % 2; ownsKeys ? at < limit || at >= int(a.queries) - other : at > limit)
          s[j / 2 * 4 + lower * 2 + j % 2] = -infinity<A>();
    }
  }

  // store goes through the warp's rows of an own tile, which turns fragments into whole vectors.
  INLINE void store(const HeadTensor &tensor, const Accumulator<width> &sums, float upper, float lower, int which) {
    const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * 16, length = ownsKeys ? a.keys : a.queries;
    char *tile = memory + which * ownBytes;
    asm volatile("bar.sync %0, 128;" ::"r"(threadIdx.x / 128 + 1) : "memory");
#pragma unroll
    for (int e = 0; e < width / 2; e += 2) {
      const float factor = e / 2 % 2 ? lower : upper;
      *(Pack<Stored, 2> *)(tile + placeOf<rows>(row - first + e / 2 % 2 * 8, e / 4) + lane % 4 * 4) = Pack<Stored, 2>::of({sums[e] * factor, sums[e + 1] * factor});
    }
    __syncwarp();
    Stored *firstRow = tensor.at(signals.batch, head - signals.batch * headsOf(ownsKeys), first);
#pragma unroll 4
    for (int e = lane; e < 16 * width / 8; e += 32) {
      const int i = top + e / (width / 8), vector = e % (width / 8);
      if (first + i < length && vector * 8 < int(a.dim)) *(int4 *)(firstRow + i * tensor.perRow + vector * 8) = *(int4 *)(tile + placeOf<rows>(i, vector));
    }
  }
};

// The forward pass keeps each row's running maximum and sum, and rescales its output when the maximum
// rises ("Online normalizer calculation for softmax", Milakov and Gimelshein, 2018).
template <bool General, int Wants, int Groups, int Step, int Stages> INLINE std::enable_if_t<Wants == outputs> attend(const FlashArgs &f) {
  typedef Block<outputs, Groups, Step, Stages> B;
  __shared__ typename B::Signals signals;
  B b(f, signals);
  const float rate = General ? 1 : b.a.scale * CUDART_L2E;
  Accumulator<width> out = {};
  float top[2] = {-infinity<A>(), -infinity<A>()}, total[2] = {};
  b.stream([&](int step, int2 at) {
    Accumulator<Step> s;
    mmaQK(s, b.ownTile(0), b.stepTile(step, 0));
    await<0>(s);
    b.template mask<General>(s, at);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      float peaks[2] = {s[2 * i], s[2 * i + 1]}, parts[2] = {};
#pragma unroll
      for (int j = 2; j < Step / 4; j++) peaks[j % 2] = fmaxf(peaks[j % 2], s[j / 2 * 4 + 2 * i + j % 2]);
      const float next = fmaxf(top[i], __fmul_rn(warpReduce(fmaxf(peaks[0], peaks[1]), 4, Max()), rate));
      const float shift = next == -infinity<A>() ? 0 : next, decay = pow2(top[i] - shift);
#pragma unroll
      for (int j = 0; j < Step / 4; j++) {
        float &x = s[j / 2 * 4 + 2 * i + j % 2];
        parts[j % 2] += x = pow2(fmaf(x, rate, -shift));
      }
      top[i] = next, total[i] = total[i] * decay + (parts[0] + parts[1]);
#pragma unroll
      for (int j = 0; j < width / 4; j++) out[j / 2 * 4 + 2 * i + j % 2] *= decay;
    }
    LeftFragment<Step> p(s);
    mmaPV(out, p, b.stepTile(step, 1));
    await<0>(out);
  });
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const float sum = warpReduce(total[i], 4, Add());
    if (threadIdx.x % 4 == 0 && b.row + 8 * i < b.a.queries) b.a.saved[b.head * b.a.queries + b.row + 8 * i] = savedFor(top[i], sum);
    total[i] = sum == 0 ? 0 : 1 / sum;
  }
  b.store(b.a.out, out, total[0], total[1], 0);
}

// The backward pass computes the probabilities again from what was saved (algorithm 2 of "FlashAttention-2").
template <bool General, int Wants, int Groups, int Step, int Stages> INLINE std::enable_if_t<Wants != outputs> attend(const FlashArgs &f) {
  typedef Block<Wants, Groups, Step, Stages> B;
  constexpr bool ofScores = Wants != valueGrads, ofValues = Wants & valueGrads;
  __shared__ typename B::Signals signals;
  B b(f, signals);
  const float rate = b.a.scale * CUDART_L2E, scale = b.a.scale;
  Accumulator<width> dOwn = {}, dValues = {};
  Pair ownOffsets[2];
#pragma unroll
  for (int i = 0; i < 2 && !B::ownsKeys; i++) ownOffsets[i] = b.a.offsets[b.head * b.a.paddedQueries + min(b.row + 8 * i, int(b.a.queries) - 1)];
  b.stream([&](int step, int2 at) {
    auto offsets = [&](int e) { return B::ownsKeys ? ((const Pack<float, 4> *)b.stepOffsets(step))[e / 4 * 4 + threadIdx.x % 4] : Pack<float, 4>(); };
    auto offset = [&](int e) { return B::ownsKeys ? Pair{offsets(e).at[e % 2 * 2], offsets(e).at[e % 2 * 2 + 1]} : ownOffsets[e / 2 % 2]; };
    Accumulator<Step> s, dP;
    mmaQK(s, b.ownTile(0), b.stepTile(step, 0));
    if (ofScores) mmaQK(dP, b.ownTile(1), b.stepTile(step, 1));
    await<ofScores>(s);
    b.template mask<General>(s, at);
#pragma unroll
    for (int e = 0; e < Step / 2; e++) s[e] = pow2(General ? s[e] : fmaf(s[e], rate, -offset(e).first));
    if constexpr (ofScores) {
      await<0>(dP);
#pragma unroll
      for (int e = 0; e < Step / 2; e++) dP[e] = s[e] * (dP[e] - offset(e).second);
    }
    LeftFragment<Step> p(s), dScores(ofScores ? dP : s);
    if (ofValues) mmaPV(dValues, p, b.stepTile(step, 1));
    if (ofScores) mmaPV(dOwn, dScores, b.stepTile(step, 0));
    if (ofValues) await<0>(dValues);
    if (ofScores) await<0>(dOwn);
  });
  if (ofScores) b.store(B::ownsKeys ? b.a.dk : b.a.dq, dOwn, scale, scale, 0);
  if (ofValues) b.store(b.a.dv, dValues, 1, 1, 1);
}

// FLASH defines a kernel, and its form for masks. flash.go lists the same shapes.
#define FLASH_FORM(name, general, wants, groups, step, stages, blocks)                                                 \
  extern "C" __global__ void __launch_bounds__(128 * groups, blocks) name(const __grid_constant__ FlashArgs f) {       \
    attend<general, wants, groups, step, stages>(f);                                                                   \
  }
#define FLASH(name, wants, groups, step, stages, blocks)                                                               \
  FLASH_FORM(name, false, wants, groups, step, stages, blocks)                                                         \
  FLASH_FORM(name##General, true, wants, groups, 64, stages, 1)
