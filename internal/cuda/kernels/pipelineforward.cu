// The forward pass of pipeline.cuh. Two warp groups own 64 queries each. A group starts a step's scores before the
// last step's product with v, also from one piece of work to the next, so that its softmax overlaps that product.
// With wide heads the products take longest, and the groups take turns at them. With narrow ones the softmax does.
// targets: float16:90a bfloat16:90a
// variants: 64 128
#include "pipeline.cuh"

constexpr int groups = 2, stepRows = maskTileKeys, stages = narrow ? 4 : 2;

// RunningSoftMax is a thread's part of two rows ("Online normalizer calculation for softmax", Milakov and Gimelshein, 2018).
// As in FlashAttention-4, a row's shift follows its maximum only in large rises, so the output is seldom rescaled.
struct RunningSoftMax {
  static constexpr float slack = 8;
  float top[2] = {-CUDART_INF_F, -CUDART_INF_F}, total[2] = {};

  // rise takes dot products, and gives what the earlier terms are to be multiplied by.
  INLINE float2 rise(const Accumulator<stepRows> &s, float rate) {
    float peaks[8], decays[2];
#pragma unroll
    for (int e = 0; e < stepRows / 2; e++) peaks[e % 8] = e < 8 ? s[e] : fmaxf(peaks[e % 8], s[e]);
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const float own = fmaxf(fmaxf(peaks[2 * i], peaks[2 * i + 1]), fmaxf(peaks[2 * i + 4], peaks[2 * i + 5]));
      const float peak = __fmul_rn(warpReduce(own, 4, Max()), rate);
      const bool rises = peak - top[i] > slack;
      decays[i] = rises ? pow2(top[i] - peak) : 1, top[i] = rises ? peak : top[i], total[i] *= decays[i];
    }
    return {decays[0], decays[1]};
  }

  // add turns the dot products into terms. For narrow heads each eight seem to depend on the sums of earlier ones,
  // or the assembler would put all the exponentials in a row, with nothing to fill the time that each takes.
  INLINE void add(Accumulator<stepRows> &s, float rate) {
    constexpr int lag = 2;
    float shifts[stepRows / 16 + lag][2], parts[2] = {};
#pragma unroll
    for (int e = 0; e < 2 * lag; e++) shifts[e / 2][e % 2] = top[e % 2] == -infinity<A>() ? 0 : -top[e % 2];
#pragma unroll
    for (int e = 0; e < stepRows / 2; e++) {
      const int i = e / 2 % 2;
      s[e] = pow2(fmaf(s[e], rate, shifts[e / 8][i]));
      parts[i] += s[e];
      if (e % 8 == 5 || e % 8 == 7) shifts[e / 8 + lag][i] = narrow ? fmaf(parts[i], 0, shifts[0][i]) : shifts[0][i];
    }
    total[0] += parts[0], total[1] += parts[1];
  }
};

template <unsigned Options> struct Forward {
  static constexpr int rows = 64 * groups;
  typedef Side<false, rows> Queries;
  Tiles<2, rows> q;
  Tiles<stages, stepRows> k, v;
  Chosen visible[stages][tileThreads];
  Step steps[stages];
  size_t origin; // of dropout's draws
  Ring<2, Arrival> qRing;
  Ring<stages, Arrival> kRing, vRing;

  INLINE void produce(const PipelineArgs &f, const HeadMaps &maps) {
    const AttentionArgs &a = f.attention;
    const int count = a.headCount * Queries::tiles(a);
    unsigned n = 0;
    for (unsigned work = 0;; work++) {
      const int number = draw(count);
      if (number >= count) break;
      const int2 own = Queries::nth(a, number);
      const int batch = own.x / int(a.heads), head = own.x % int(a.heads), keyBatch = a.keyBatch > 1 ? batch : 0, keyHead = head / a.group();
      Arrival &qFull = qRing.awaitEmpty(work);
      qFull.arriveExpecting(q.bytes);
      qFull.load<64>(q[work], GlobalTile{maps.q, a.q, 0, batch, head, own.y});
      // Queries that see nothing take a step too, which gives them zeros.
      Span seen = Queries::seenByAny(a, batch, own.y);
      auto masksAt = [&](int key) { return MaskStep::of<Options>(f, batch, head, own.y / rows, key / stepRows); };
      if (Options && (f.visible.kinds || f.terms.kinds)) {
        seen.lo -= seen.lo % stepRows;
        while (seen.hi > seen.lo + stepRows && masksAt(seen.hi - 1).visible == allHidden) seen.hi = (seen.hi - 1) / stepRows * stepRows;
      }
      unsigned first = firstOfWork;
      for (int key = seen.lo; key == seen.lo || key < seen.hi; key += stepRows) {
        const bool last = key + stepRows >= seen.hi;
        const MaskStep masks = masksAt(key);
        if (masks.visible == allHidden && !last) continue;
        Arrival &kFull = kRing.awaitEmpty(n);
        steps[n % stages] = {first | (last ? lastOfWork : 0u) | masks.flags(), batch, own.x, keyHead, own.y, key, masks.termsTile};
        kFull.arriveExpecting(k.bytes + masks.bytes());
        masks.load(f, stepRows, kFull, visible[n % stages]);
        kFull.load<stepRows>(k[n], GlobalTile{maps.k, a.k, 0, keyBatch, keyHead, key});
        Arrival &vFull = vRing.awaitEmpty(n);
        vFull.arriveExpecting(v.bytes);
        vFull.load<stepRows>(v[n], GlobalTile{maps.v, a.v, 0, keyBatch, keyHead, key});
        n++, first = 0;
      }
    }
    Arrival &kFull = kRing.awaitEmpty(n);
    steps[n % stages].flags = stop;
    kFull.arrive();
  }

  // Rows is what a thread knows of its two queries.
  struct Rows {
    int batch, head, query;
    RunningSoftMax softMax;
  };

  INLINE void consume(const PipelineArgs &f) {
    const AttentionArgs &a = f.attention;
    const int group = warpGroup();
    const float scale = a.scale, rateOfDots = a.scale * CUDART_L2E;
    const Cap cap = {float(a.scaleOverCap)};
    float rate = rateOfDots;
    Dropped<false, stepRows> dropped = {};
    auto awaitTurn = [&] { if (!narrow) asm volatile("bar.sync %0, 256;" ::"r"(group + 1) : "memory"); };
    auto passTurn = [&] { if (!narrow) asm volatile("bar.arrive %0, 256;" ::"r"(2 - group) : "memory"); };
    unsigned n = 0, work = ~0u;
    Step step;
    Rows own, done;
    Span spans[2];
    Accumulator<stepRows> s;
    Accumulator<width> out = {};

    auto next = [&] {
      kRing.awaitFull(n);
      step = steps[n % stages];
      step.flags = __shfl_sync(~0u, step.flags, 0);
      if (step.is(firstOfWork)) {
        done = own, own = {step.batch, step.head, step.query + rowInTile()};
        spans[0] = a.keysOf(step.batch, own.query), spans[1] = a.keysOf(step.batch, own.query + 8);
        qRing.awaitFull(++work);
      }
      return !step.is(stop);
    };
    auto weigh = [&](auto awaitDots) {
      if (Options & dropping && a.dropout.seed.data) dropped.draw(a, origin, own.head, step.query + threadIdx.x / 32 * 16, step.key);
      const bool hides = Options & hiding && step.is(hidesSome), adds = Options & adding && step.is(addsTerms);
      const Chosen unmasked = hides ? visible[n % stages][threadIdx.x] : Chosen{~0u, ~0u};
      const Terms<stepRows> terms(f.terms, step.terms, adds);
      awaitDots();
      kRing.release(n);
      if (step.is(lastOfWork)) qRing.release(work);
      if (Options & capping) cap.apply(s);
      if (adds) terms.score(s, s, scale);
      rate = adds ? 1 : rateOfDots;
      if (__any_sync(~0u, hides || !Span{spans[1].lo, spans[0].hi}.covers(step.key, stepRows)))
        (Chosen::of(spans[0], spans[1], step.key) & unmasked).fillOthers(s, -infinity<A>());
      return own.softMax.rise(s, rate);
    };

    if (!next()) return;
    if (group == groups - 1) passTurn();
    awaitTurn();
    mmaQK(s, q[work], group, k[n]);
    passTurn();
    weigh([&] { await<0>(s); });
    own.softMax.add(s, rate);
    LeftFragment<stepRows> p(s);
    if (Options & dropping) drop(p, dropped);
    vRing.awaitFull(0);
    for (n = 1; next(); n++) {
      awaitTurn();
      mmaQK(s, q[work], group, k[n]);
      mmaPV(out, p, v[n - 1]);
      passTurn();
      const float2 decays = weigh([&] { await<1>(s); });
      if (!narrow) own.softMax.add(s, rate), pin(s);
      vRing.awaitFull(n); // this loop also keeps the assembler from moving the next wait up before the softmax
      await<0>(out);
      vRing.release(n - 1);
      if (narrow) own.softMax.add(s, rate);
      p = LeftFragment<stepRows>(s);
      if (Options & dropping) drop(p, dropped);
      if (step.is(firstOfWork)) {
        storeOutput(a, done.batch, done.head, done.query, out, done.softMax.top, done.softMax.total);
#pragma unroll
        for (int e = 0; e < width / 2; e++) out[e] = 0;
      } else if (__any_sync(~0u, decays.x != 1 || decays.y != 1)) {
#pragma unroll
        for (int e = 0; e < width / 2; e++) out[e] *= e / 2 % 2 ? decays.y : decays.x;
      }
    }
    mmaPV(out, p, v[n - 1]);
    await<0>(out);
    storeOutput(a, own.batch, own.head, own.query, out, own.softMax.top, own.softMax.total);
  }

  INLINE void run(const PipelineArgs &f, const HeadMaps &maps) {
    if (threadIdx.x == 0) {
      qRing.open(1, 4 * groups), kRing.open(1, 4 * groups), vRing.open(1, 4 * groups);
      if (Options & dropping && f.attention.dropout.seed.data) origin = f.attention.dropout.origin();
      fenceForCopies();
    }
    __syncthreads();
    if (warpGroup() == groups) {
      keepRegisters<40>();
      if (threadIdx.x % 128 == 0) produce(f, maps);
    } else {
      takeRegisters<232>();
      consume(f);
    }
  }
};

#define FORWARD(name, options)                                                                                         \
  extern "C" __global__ void __launch_bounds__(128 * (groups + 1), 1) name(const __grid_constant__ PipelineArgs f) {   \
    sharedAs<Forward<options>>().run(f, MAPS_OF(name));                                                                \
  }
EACH_FORM(FORWARD, forward)
