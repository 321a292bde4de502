// Attention on tensor cores, with any option, for heads of up to VARIANT elements, a multiple of 8.
// Each warp group owns 64 rows. Nothing makes the groups keep step, so one's exponentials overlap
// another's products. There is no producer warp: the last warp to leave a stage refills it.
// The queries' gradient has a kernel of its own, so no sum crosses blocks.
#include "cap.cuh"
#include "dropped.cuh"
#include "split.cuh"

constexpr int width = VARIANT, stepRows = 64;

MIRRORED struct FlashArgs {
  HeadMaps maps;
  AttentionArgs attention;
};

// Block is what both passes do alike. It holds q or k, and for a gradient dOut or v, and streams the other two.
template <int Wants, int Groups, int Stages> struct Block : Work<Wants, 64 * Groups, stepRows> {
  typedef Work<Wants, 64 * Groups, stepRows> Base;
  using Base::ownsKeys, Base::head, Base::first, Base::steps;
  static constexpr int rows = 64 * Groups, owned = Wants == outputs ? 1 : 2, ownBytes = rows * parts * width * 2, stepBytes = stepRows * parts * width * 2;
  static constexpr int offsetBytes = ownsKeys ? stepRows / 2 * sizeof(Offsets) : 0;
  struct Signals {
    Arrival own, full[Stages];
    unsigned left[Stages];
    Span any[Groups], all[Groups]; // what each group sees, kept here since the loop has no register to spare
  };
  const HeadMaps &maps;
  const AttentionArgs &a;
  Signals &signals;
  char *memory;
  int group, row; // the thread's warp group, and its upper row

  INLINE Factor<rows, width, ownsKeys> ownTile(int which) const { return {sharedAddress(memory) + which * ownBytes}; }
  INLINE Factor<stepRows, width, !ownsKeys> stepTile(int step, int which) const { return {ownTile(owned).address + (step % Stages * 2 + which) * stepBytes}; }
  INLINE char *stepOffsets(int step) const { return memory + owned * ownBytes + Stages * 2 * stepBytes + step % Stages * offsetBytes; }
  INLINE int headsOf(bool ofKeys) const { return ofKeys ? a.keyHeads : a.heads; }
  INLINE GlobalTile source(bool ofKeys, int which, int2 at) const {
    const int batch = at.x / headsOf(ofKeys), headInBatch = at.x % headsOf(ofKeys);
    if (ofKeys) return {which ? maps.v : maps.k, which ? a.v : a.k, int(a.keys), batch, headInBatch, at.y};
    return {which ? maps.dOut : maps.q, which ? a.dOut : a.q, int(a.queries), batch, headInBatch, at.y};
  }

  INLINE Block(const AttentionArgs &a, const HeadMaps &maps, Signals &signals) : Base(a), maps(maps), a(a), signals(signals) {
    extern __shared__ int4 dynamicShared[];
    memory = (char *)dynamicShared + (-sharedAddress(dynamicShared) & 1023); // as the swizzle needs
    group = warpGroup(), row = first + rowInTile();
    if (threadIdx.x < Stages) signals.full[threadIdx.x].open(), signals.left[threadIdx.x] = 0;
    if (threadIdx.x == 0) signals.own.open();
    if (threadIdx.x % 128 == 0) {
      const int batch = this->documentsBatch(a), groupFirst = first + 64 * group;
      signals.any[group] = groupFirst < this->length(a) ? this->seenByAny(a, batch, groupFirst, 64) : Span{};
      signals.all[group] = this->wholeSpan(a, groupFirst, 64);
    }
    __syncthreads();
    if (threadIdx.x < 32) {
      signals.own.expect(owned * ownBytes);
#pragma unroll
      for (int i = 0; i < owned; i++) signals.own.template load<64>(ownTile(i), source(ownsKeys, i, {head, first}));
      signals.own.sent();
#pragma unroll 1
      for (int step = 0; step < min(steps, Stages); step++) fetch(step);
    }
  }

  INLINE void fetch(int step) {
    Arrival &full = signals.full[step % Stages];
    const int2 at = this->at(a, step);
    full.expect(2 * stepBytes + offsetBytes);
#pragma unroll
    for (int i = 0; i < 2; i++) full.load<stepRows>(stepTile(step, i), source(!ownsKeys, i, at));
    if (ownsKeys) full.loadBytes(sharedAddress(stepOffsets(step)), &a.offsetsOf(at.x, at.y), offsetBytes);
    full.sent();
  }

  // stream calls visit on each step that this warp group sees any of.
  template <class F> INLINE void stream(F visit) {
    signals.own.wait(0);
    for (int step = 0; step < steps; step++) {
      const int2 at = this->at(a, step);
      signals.full[step % Stages].wait(step / Stages % 2);
      const Span any = signals.any[group];
      if (__any_sync(~0u, at.y < any.hi && at.y + stepRows > any.lo)) visit(step, at);
      if (step + Stages >= steps) continue;
      __syncwarp();
      const bool last = threadIdx.x % 32 == 0 && atomicInc(&signals.left[step % Stages], 4 * Groups - 1) == 4 * Groups - 1;
      if (__any_sync(~0u, last)) fetch(step + Stages);
    }
  }

  INLINE int queryHead(int2 at) const { return ownsKeys ? at.x : head; }

  // Own rows past the end are never stored, so only streamed ones need hiding.
  INLINE bool seesAll(int2 at) const { return signals.all[group].covers(at.y, stepRows); }
  INLINE Chosen inBounds(int2 at) const {
    const int batch = queryHead(at) / int(a.heads);
    return Chosen::of(this->spanOf(a, batch, row), this->spanOf(a, batch, row + 8), at.y);
  }

  // Places are where a thread's scores lie in a tensor that is laid over them.
  struct Places {
    i64 upper, toLower, perStreamed;
    INLINE i64 operator[](int e) const { return upper + (e / 2 % 2 ? toLower : 0) + (e / 4 * 8 + e % 2) * perStreamed; }
  };
  INLINE Places placesIn(i64 head, i64 perQuery, i64 perKey, int2 at) const {
    const i64 perOwn = ownsKeys ? perKey : perQuery, perStreamed = ownsKeys ? perQuery : perKey;
    return {head + row * perOwn + (at.y + threadIdx.x % 4 * 2) * perStreamed, 8 * perOwn, perStreamed};
  }
  INLINE Places placesIn(const ScoreMask &m, int2 at) const { return placesIn(a.maskAt(m, queryHead(at), 0, 0), m.perQuery, m.perKey, at); }
  INLINE Places placesInScores(int head, int2 at) const { return placesIn(a.scoreAt(head, 0, 0), a.keys, 1, at); }

  // readMask gives use each element of a mask, of type T, that is seen, and 0 for the others.
  template <class T, class F> INLINE void readMask(const ScoreMask &m, Chosen seen, int2 at, F use) const {
    const Places places = placesIn(m, at);
#pragma unroll
    for (int e = 0; e < stepRows / 2; e++) use(e, seen.has(e) ? __ldg((const T *)m.data + places[e]) : T());
  }

  INLINE Chosen visible(int2 at) const {
    Chosen seen = inBounds(at);
    seen = {row < this->length(a) ? seen.upper : 0, row + 8 < this->length(a) ? seen.lower : 0};
    if (!a.hide.data) return seen;
    hidingUpTo(a.hide.type, [&](auto most) {
      readMask<decltype(most)>(a.hide, seen, at, [&](int e, auto bits) {
        if (bits != 0 && bits <= most) seen.remove(e);
      });
    });
    return seen;
  }

  INLINE Dropped<ownsKeys, stepRows> dropped(int2 at) const {
    Dropped<ownsKeys, stepRows> bits = {};
    if (a.dropout.seed.data) bits.draw(a, a.dropout.origin(), queryHead(at), first + threadIdx.x / 32 * 16, at.y);
    return bits;
  }

  template <class Bits> INLINE void drop(Accumulator<stepRows> &s, Bits bits) const {
    if (!a.dropout.seed.data) return;
#pragma unroll
    for (int e = 0; e < stepRows / 2; e++) s[e] = isDropped(bits, e) ? 0 : s[e];
  }

  // score turns dot products into scores in base 2. It gives the slope of any cap to withSlope.
  template <class F> INLINE void score(Accumulator<stepRows> &s, Chosen seen, int2 at, F withSlope) const {
    if (const Cap cap = {float(a.scaleOverCap)}; cap.squeeze != 0) {
      cap.apply(s);
#pragma unroll
      for (int e = 0; e < stepRows / 2; e++) withSlope(e, cap.slopeAt(s[e]));
    }
#pragma unroll
    for (int e = 0; e < stepRows / 2; e++) s[e] = product(s[e], float(a.scale));
#pragma unroll 1
    for (int i = 0; i < 2; i++) {
      const ScoreMask m = i ? a.bias : a.add;
      if (m.data && m.type == kernel::Float32) readMask<float>(m, seen, at, [&](int e, float x) { s[e] += x; });
      else if (m.data) readMask<unsigned short>(m, seen, at, [&](int e, unsigned x) { s[e] += Pack<Half, 2>{{x}}.get(0); });
    }
#pragma unroll
    for (int e = 0; e < stepRows / 2; e++) s[e] = inBase2(s[e]);
  }

  INLINE float residueOf(int2 at, int e) const {
    const float *first = &a.residueOf(queryHead(at), ownsKeys ? at.y + threadIdx.x % 4 * 2 : min(row + e / 2 % 2 * 8, int(a.queries) - 1));
    return __ldg(first + (ownsKeys ? e / 4 * 8 + e % 2 : 0));
  }

  // differentiate turns dot products into the weights of the values, and the gradient of those into that of the scaled scores.
  template <class F> INLINE void differentiate(Accumulator<stepRows> &s, Accumulator<stepRows> &dP, int2 at, F offsetOf) const {
    const Chosen seen = visible(at);
    auto bits = dropped(at);
    const float factor = a.dropout.factor;
    drop(dP, bits);
#pragma unroll
    for (int e = 0; e < stepRows / 2; e++) dP[e] = fmaf(dP[e], factor, -offsetOf(e).second);
    score(s, seen, at, [&](int e, float slope) { dP[e] *= a.dScores ? 1 : slope; });
#pragma unroll
    for (int e = 0; e < stepRows / 2; e++) {
      s[e] = seen.has(e) ? pow2(__fsub_rn(s[e], offsetOf(e).first) - residueOf(at, e)) : 0;
      dP[e] = s[e] != 0 ? s[e] * dP[e] : 0;
    }
    if (!ownsKeys && a.dScores) {
      const Places places = placesInScores(head - a.firstHead, at);
#pragma unroll
      for (int e = 0; e < stepRows / 2; e++)
        if (seen.has(e)) a.dScores[places[e]] = dP[e];
    }
    if constexpr (ownsKeys) bits.forget(), drop(s, bits);
  }

  INLINE void store(const HeadTensor &tensor, const Accumulator<width> &sums, float factor) const {
    if (tensor.data) storeRows(tensor.rowOf(head, headsOf(ownsKeys), row), tensor.perRow, this->length(a) - row, tensor.dim, sums, {factor, factor});
  }
};

// The forward pass keeps each row's running maximum and sum, and rescales its output when the maximum
// rises ("Online normalizer calculation for softmax", Milakov and Gimelshein, 2018).
template <bool General, int Wants, int Groups, int Stages> INLINE std::enable_if_t<Wants == outputs> attend(const AttentionArgs &a, const HeadMaps &maps) {
  typedef Block<outputs, Groups, Stages> B;
  __shared__ typename B::Signals signals;
  B b(a, maps, signals);
  const float rate = General ? 1 : a.scale * CUDART_L2E;
  Accumulator<width> out = {};
  float top[2] = {-infinity<A>(), -infinity<A>()}, total[2] = {};
  b.stream([&](int step, int2 at) {
    Accumulator<stepRows> s;
    mmaQK(s, b.ownTile(0), b.group, b.stepTile(step, 0));
    await<0>(s);
    if constexpr (General) {
      const Chosen seen = b.visible(at);
      b.score(s, seen, at, [](int, float) {});
      seen.fillOthers(s, -infinity<A>());
    } else if (!b.seesAll(at)) {
      b.inBounds(at).fillOthers(s, -infinity<A>());
    }
#pragma unroll
    for (int i = 0; i < 2; i++) {
      float peaks[2] = {s[2 * i], s[2 * i + 1]}, parts[2] = {};
#pragma unroll
      for (int j = 2; j < stepRows / 4; j++) peaks[j % 2] = fmaxf(peaks[j % 2], s[j / 2 * 4 + 2 * i + j % 2]);
      const float next = fmaxf(top[i], __fmul_rn(warpReduce(fmaxf(peaks[0], peaks[1]), 4, Max()), rate));
      const float shift = next == -infinity<A>() ? 0 : next, decay = pow2(top[i] - shift);
#pragma unroll
      for (int j = 0; j < stepRows / 4; j++) {
        float &x = s[j / 2 * 4 + 2 * i + j % 2];
        parts[j % 2] += x = pow2(fmaf(x, rate, -shift));
      }
      top[i] = next, total[i] = total[i] * decay + (parts[0] + parts[1]);
#pragma unroll
      for (int j = 0; j < width / 4; j++) out[j / 2 * 4 + 2 * i + j % 2] *= decay;
    }
    if (General) b.drop(s, b.dropped(at));
    Weights<stepRows> p(s);
    mmaPV(out, p, b.stepTile(step, 1));
    await<0>(out);
  });
  storeOutput(a, b.head / int(a.heads), b.head, b.row, out, top, total);
}

// The backward pass computes the probabilities again from what was saved (algorithm 2 of "FlashAttention-2").
template <bool General, int Wants, int Groups, int Stages> INLINE std::enable_if_t<Wants != outputs> attend(const AttentionArgs &a, const HeadMaps &maps) {
  typedef Block<Wants, Groups, Stages> B;
  constexpr bool ofScores = Wants != valueGrads, ofValues = Wants & valueGrads;
  __shared__ typename B::Signals signals;
  B b(a, maps, signals);
  const float rate = a.scale * CUDART_L2E, scale = a.scale;
  Accumulator<width> dOwn = {}, dValues = {};
  Pair ownOffsets[2];
#pragma unroll
  for (int i = 0; i < 2 && !B::ownsKeys; i++) {
    const int query = min(b.row + 8 * i, int(a.queries) - 1);
    ownOffsets[i] = {a.offsetsOf(b.head, query).shifts[query % 2], a.deltaOf(b.head, query)};
  }
  b.stream([&](int step, int2 at) {
    const Offsets *streamed = (const Offsets *)b.stepOffsets(step) + threadIdx.x % 4;
    auto offset = [&](int e) { return B::ownsKeys ? Pair{streamed[e / 4 * 4].shifts[e % 2], streamed[e / 4 * 4].deltas[e % 2]} : ownOffsets[e / 2 % 2]; };
    Accumulator<stepRows> s, dP;
    mmaQK(s, b.ownTile(0), b.group, b.stepTile(step, 0));
    if (ofScores) mmaQK(dP, b.ownTile(1), b.group, b.stepTile(step, 1));
    if constexpr (General) {
      await<0>(s);
      if (ofScores) await<0>(dP);
#pragma unroll
      for (int e = 0; !ofScores && e < stepRows / 2; e++) dP[e] = 0;
      b.differentiate(s, dP, at, offset);
    } else {
      await<ofScores>(s);
#pragma unroll
      for (int e = 0; e < stepRows / 2; e++) s[e] = pow2(fmaf(s[e], rate, -offset(e).first) - (parts > 1 ? b.residueOf(at, e) : 0));
      if (!b.seesAll(at)) b.inBounds(at).fillOthers(s, 0);
      if constexpr (ofScores) {
        await<0>(dP);
#pragma unroll
        for (int e = 0; e < stepRows / 2; e++) dP[e] = s[e] != 0 ? s[e] * (dP[e] - offset(e).second) : 0;
      }
    }
    Weights<stepRows> p(s), dScores(ofScores ? dP : s);
    if (ofValues) mmaPV(dValues, p, b.stepTile(step, 1));
    if (ofScores) mmaPV(dOwn, dScores, b.stepTile(step, 0));
    if (ofValues) await<0>(dValues);
    if (ofScores) await<0>(dOwn);
  });
  if (ofScores) b.store(B::ownsKeys ? a.dk : a.dq, dOwn, scale);
  if (ofValues) b.store(a.dv, dValues, a.dropout.factor);
}

// FLASH defines a kernel in its general form, and FLASH_TOO also in one for bounds alone. flash.go lists the same shapes.
#define FLASH_FORM(name, general, wants, groups, stages)                                                         \
  extern "C" __global__ void __launch_bounds__(128 * groups, 1) name(const __grid_constant__ FlashArgs f) {            \
    attend<general, wants, groups, stages>(f.attention, MAPS_OF(name));                                                \
  }
#define FLASH(name, ...) FLASH_FORM(name##General, true, __VA_ARGS__)
#define FLASH_TOO(name, ...) FLASH(name, __VA_ARGS__) FLASH_FORM(name, false, __VA_ARGS__)
