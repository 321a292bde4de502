// The backward pass of pipeline.cuh, in five products. A piece of work is 128 keys, and its steps are 64 queries of
// each head that reads them, from the last to the first. The roles are:
//
//   two warp groups  own 64 keys each, sum their gradients, and leave dScoreᵀ in shared memory
//   a third          multiplies dScore by the keys, which is this block's part of dq
//   three writers    add those parts to the sums in global memory
//
// The blocks of keys add to a sum in their order, each waiting for its turn, so every run gives the same bits.
// They are drawn in that order too, so a wait is always for work that is under way. The first to add to a sum
// stores it, and the last reads it and writes dq, so nothing is cleared beforehand or rounded afterwards.
// targets: float16:90a bfloat16:90a
// variants: 64 128
#include "ampere.cuh"
#include "pipeline.cuh"

constexpr int keyRows = maskTileRows, stepRows = maskTileQueries, strips = width / 64, writers = 3;

// Part is 64×64 of dq, in the order in which a warp group holds it.
struct Part {
  float4 vectors[4][8][32];
  INLINE float4 &own(int i) { return vectors[threadIdx.x / 32 % 4][i][threadIdx.x % 32]; }
};

// Errand is a Part for a writer to add.
struct Errand {
  int part, turn, nextTurn;
  unsigned flags;
};

INLINE void awaitTurn(const int *at, int turn) {
  for (int now = -1; now != turn;) asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(now) : "l"(at) : "memory");
}

INLINE void fenceGlobalCopies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// mmaQK is as in tiles.cuh, for a left factor in registers.
template <int Depth> INLINE void mmaQK(Accumulator<64> &d, const unsigned (&left)[Depth / 16][4], SharedTile<64, Depth> right) {
  const Descriptor<true> b(right.address);
  fenceProducts();
#pragma unroll
  for (int k = 0; k < Depth / 16; k++) {
#define LEFT_AND_RIGHT "r"(left[k][0]), "r"(left[k][1]), "r"(left[k][2]), "r"(left[k][3]), "l"(b.at(k / 4 * boxBytes + k % 4 * 32))
    if (k == 0) { WGMMA(64, "{" NAMES_32 "}, {%32,%33,%34,%35}, %36, 0, 1, 1, 0", FRESH_32(0) : LEFT_AND_RIGHT); }
    else { WGMMA(64, "{" NAMES_32 "}, {%32,%33,%34,%35}, %36, 1, 1, 1, 0", THIRTY_TWO(0) : LEFT_AND_RIGHT); }
  }
  commitProducts();
}

// mmaAcross starts d += leftᵀ·right, of two strips of keyRows.
INLINE void mmaAcross(Accumulator<64> &d, unsigned left, unsigned right) {
  const Descriptor<false> a(left), b(right);
  pin(d), fenceProducts();
#pragma unroll
  for (int k = 0; k < keyRows / 16; k++) { WGMMA(64, "{" NAMES_32 "}, %32, %33, 1, 1, 1, 1, 1", THIRTY_TWO(0) : "l"(a.at(k * 16 * 128)), "l"(b.at(k * 16 * 128))); }
  commitProducts();
}

// fragmentAt is the address that a thread gives to move the kth 16 columns of its warp's rows.
template <int Columns> INLINE unsigned fragmentAt(SharedTile<keyRows, Columns> tile, int k) {
  return (tile.address + placeOf<keyRows>(threadIdx.x / 32 * 16 + threadIdx.x % 16, threadIdx.x % 32 / 16) ^ k % 4 * 32) + k / 4 * keyRows * 128;
}

// makeFinite changes the warp's own keys, if it must, so that a hidden one adds nothing to dq.
INLINE void makeFinite(SharedTile<keyRows, width> keys) {
  constexpr unsigned exponents = std::is_same_v<Stored, bfloat16> ? 0x7f807f80 : 0x7c007c00, lowestBits = exponents & ~(exponents << 1);
  unsigned carries = 0; // out of an exponent that is all ones
#pragma unroll
  for (int k = 0; k < width / 16; k++) {
    unsigned pairs[4];
    loadSquares<false>(pairs, fragmentAt(keys, k));
#pragma unroll
    for (int i = 0; i < 4; i++) carries |= (pairs[i] & exponents) + lowestBits;
  }
  if (__any_sync(~0u, carries & 0x80008000)) {
#pragma unroll 1
    for (int k = 0; k < width / 16; k++) {
      Pack<Stored, 8> fragment;
      loadSquares<false>(fragment.pairs, fragmentAt(keys, k));
      storeSquares(fragmentAt(keys, k), madeFinite(fragment).pairs);
    }
    fenceForCopies();
  }
  syncWarpGroup(warpGroup());
}

// Narrow heads leave room to hold the keys and values in registers, and to load the next ones early.
// Wide ones have registers for only one tile of scores, so their dScore comes from the rounded probabilities.
template <unsigned Options> struct Backward {
  typedef Side<true, keyRows> Keys;
  static constexpr int owns = narrow ? 2 : 1, stages = narrow ? 4 : 2;
  static constexpr int remembered = 8; // more steps than the roles can be apart
  static constexpr bool early = narrow && !(Options & adding); // dP starts with the scores, unless terms take its registers
  Tiles<owns, keyRows> k, v;
  Tiles<stages, stepRows> q, dOut;
  Tiles<2, keyRows, stepRows> dScores;
  Part slots[writers];
  Offsets offsets[stages][stepRows / 2];
  float2 residues[stages][stepRows / 2];
  Chosen visible[stages][tileThreads];
  Step steps[remembered];
  size_t origin;            // of dropout's draws
  Barrier told[remembered]; // of a Step, before its tiles arrive
  Ring<owns, Arrival> ownRing;
  Ring<stages, Arrival> stepRing;
  Ring<2> scoreRing;
  Barrier slotEmpty[writers], errandReady[writers];
  Errand errands[writers];

  // stepsOf gives the steps of queries that some keys take. Together the blocks take all, and each takes one.
  static INLINE Span stepsOf(const AttentionArgs &a, int batch, int key) {
    const int all = a.paddedQueries / stepRows;
    if (key < 0 || key >= int(a.keys)) return {all, 0};
    const Span seen = Keys::seenByAny(a, batch, key);
    const int from = key == 0 ? 0 : min(seen.lo / stepRows, all - 1);
    return {from, key + keyRows >= int(a.keys) ? all : max(ceilDiv(seen.hi, stepRows), from + 1)};
  }

  // turnOf passes over the blocks just before this one that skip a step. As in produce, none skips its last step or the start of a sum.
  static INLINE int turnOf(const PipelineArgs &f, int batch, int block, int tile, const MaskStep &masks) {
    const AttentionArgs &a = f.attention;
    if (!(Options & hiding) || !f.visible.kinds) return block;
    const int hidden = f.visible.rows > 1 ? __ldg(f.visible.hiddenBefore + masks.visibleTile) : masks.visible == allHidden ? block : 0;
    if (hidden == 0 || tile == stepsOf(a, batch, (block - 1) * keyRows).lo) return block;
    int turn = max(block - hidden, 1);
    while (turn < block && tile >= stepsOf(a, batch, (turn - 1) * keyRows).hi) turn++;
    return turn;
  }

  INLINE Arrival &tell(unsigned n, Step step) {
    Arrival &full = stepRing.awaitEmpty(n);
    steps[n % remembered] = step;
    told[n % remembered].arrive();
    return full;
  }

  INLINE void produce(const PipelineArgs &f, const HeadMaps &maps) {
    const AttentionArgs &a = f.attention;
    const int count = a.headCount * Keys::tiles(a);
    unsigned n = 0;
    for (unsigned work = 0;; work++) {
      const int number = draw(count);
      if (number >= count) break;
      const int2 own = Keys::nth(a, number);
      const int key = own.y, batch = own.x / int(a.keyHeads), keyHead = own.x % int(a.keyHeads), group = a.group();
      if (!narrow) prefetch(k[0], GlobalTile{maps.k, a.k, 0, batch, keyHead, key}), prefetch(v[0], GlobalTile{maps.v, a.v, 0, batch, keyHead, key});
      const Span taken = stepsOf(a, batch, key), ownOnly = {stepsOf(a, batch, key - keyRows).hi, stepsOf(a, batch, key + keyRows).lo};
      const Span whole = key + keyRows <= int(a.keys) ? Keys::seenByAll(a, batch, key) : Span{};
      // The heads go by turns, so that every block of a head's keys moves along the queries at one pace.
      unsigned first = firstOfWork;
      for (int tile = taken.hi - 1; tile >= taken.lo; tile--) {
        for (int head = keyHead * group; head < (keyHead + 1) * group; head++) {
          const int query = tile * stepRows, throughBatch = batch * int(a.heads) + head;
          unsigned flags = first | (tile == taken.lo && head + 1 == (keyHead + 1) * group ? lastOfWork : 0);
          flags |= (tile >= ownOnly.lo ? beginsSum : 0) | (tile < ownOnly.hi ? endsSum : 0);
          const MaskStep masks = MaskStep::of<Options>(f, batch, head, key / keyRows, tile);
          if (masks.visible == allHidden && tile > taken.lo && !(flags & (beginsSum | endsSum))) continue;
          flags |= masks.flags() | (whole.covers(query, stepRows) && masks.visible == unaffected ? allVisible : 0);
          Arrival &full = tell(n, {flags, batch, throughBatch, keyHead, query, key, masks.termsTile, turnOf(f, batch, key / keyRows, tile, masks)});
          full.arriveExpecting(q.bytes + dOut.bytes + sizeof offsets[0] + masks.bytes() + (flags & addsTerms ? sizeof residues[0] : 0));
          full.load<stepRows>(q[n], GlobalTile{maps.q, a.q, 0, batch, head, query});
          full.load<stepRows>(dOut[n], GlobalTile{maps.dOut, a.dOut, 0, batch, head, query});
          full.loadBytes(sharedAddress(offsets[n % stages]), &a.offsetsOf(throughBatch, query), sizeof offsets[0]);
          masks.load(f, stepRows, full, visible[n % stages]);
          if (flags & addsTerms) full.loadBytes(sharedAddress(residues[n % stages]), &a.residueOf(throughBatch, query), sizeof residues[0]);
          n++;
          if (!first) continue;
          first = 0;
          Arrival &ownFull = ownRing.awaitEmpty(work);
          ownFull.arriveExpecting(k.bytes + v.bytes);
          ownFull.load<keyRows>(k[work], GlobalTile{maps.k, a.k, 0, batch, keyHead, key});
          ownFull.load<keyRows>(v[work], GlobalTile{maps.v, a.v, 0, batch, keyHead, key});
        }
      }
    }
    tell(n, {stop}).arrive();
  }

  INLINE void sumKeyGrads(const PipelineArgs &f, int group) {
    const AttentionArgs &a = f.attention;
    const float scale = a.scale, rate = a.scale * CUDART_L2E, factor = Options & dropping ? a.dropout.factor : 1;
    const Cap cap = {float(a.scaleOverCap)};
    for (unsigned n = 0, work = 0;; work++) {
      stepRing.awaitFull(n);
      if (__any_sync(~0u, steps[n % remembered].is(stop))) return;
      ownRing.awaitFull(work);
      makeFinite(k[work]);
      unsigned keys[width / 16][4], values[width / 16][4];
#pragma unroll
      for (int i = 0; narrow && i < width / 16; i++) loadSquares<false>(keys[i], fragmentAt(k[work], i)), loadSquares<false>(values[i], fragmentAt(v[work], i));
      Accumulator<width> dk = {}, dv = {};
      for (;; n++, stepRing.awaitFull(n)) {
        const Step &step = steps[n % remembered];
        const Offsets *own = offsets[n % stages] + threadIdx.x % 4;
        Accumulator<stepRows> s, dP;
        auto startDP = [&] {
          if constexpr (narrow) mmaQK(dP, values, dOut[n]);
          else mmaQK(dP, v[work], group, dOut[n]);
        };
        if constexpr (narrow) mmaQK(s, keys, q[n]);
        else mmaQK(s, k[work], group, q[n]);
        if (early) startDP();
        const unsigned flags = __shfl_sync(~0u, step.flags, 0);
        const bool adds = Options & adding && flags & addsTerms;
        Dropped<true, stepRows> dropped = {};
        if (Options & dropping && a.dropout.seed.data) dropped.draw(a, origin, step.head, step.key + threadIdx.x / 32 * 16, step.query);
        Chosen seen;
        if (!(flags & allVisible)) {
          const int batch = step.batch, key = step.key + rowInTile();
          seen = Chosen::of(key < int(a.keys) ? a.queriesOf(batch, key) : Span{}, key + 8 < int(a.keys) ? a.queriesOf(batch, key + 8) : Span{}, step.query);
          if (Options & hiding && flags & hidesSome) seen = seen & visible[n % stages][threadIdx.x];
        }
        const Terms<stepRows> terms(f.terms, step.terms, adds);
        await<early>(s);
        if (Options & capping) cap.apply(s);
        // p weighs dOut, and the weights are what dScore has of p: before dropout, and with the cap's slope.
        LeftFragment<stepRows> p, weights;
        auto exponentiate = [&](auto exponentOf) {
#pragma unroll
          for (int pair = 0; pair < stepRows / 2; pair += 2) {
            float probabilities[2];
#pragma unroll
            for (int e = pair; e < pair + 2; e++) {
              probabilities[e % 2] = pow2(exponentOf(e));
              s[e] = probabilities[e % 2] * (Options & capping ? cap.slopeAt(s[e]) : 1);
            }
            p.setPair(pair, probabilities[0], probabilities[1]), weights.setPair(pair, s[pair], s[pair + 1]);
          }
        };
        auto shifted = [&](int e) { return fmaf(s[e], rate, -own[e / 4 * 4].shifts[e % 2]); };
        if (adds) {
          const float2 *residue = residues[n % stages] + threadIdx.x % 4;
          Accumulator<stepRows> exponents;
          terms.score(exponents, s, scale);
#pragma unroll
          for (int e = 0; e < stepRows / 2; e++) exponents[e] = exponents[e] - own[e / 4 * 4].shifts[e % 2] - (e % 2 ? residue[e / 4 * 4].y : residue[e / 4 * 4].x);
          if (!(flags & allVisible)) seen.fillOthers(exponents, -infinity<A>());
          exponentiate([&](int e) { return exponents[e]; });
        } else if (flags & allVisible) {
          exponentiate(shifted);
        } else {
          exponentiate([&](int e) {
            const float exponent = shifted(e);
            return seen.has(e) ? exponent : -infinity<A>();
          });
        }
        if (Options & dropping) drop(p, dropped);
        if (!early) startDP();
        mmaPV(dv, p, dOut[n]);
        await<1>(dP);
        LeftFragment<stepRows> dScore;
        // Where a weight may be 0, it keeps out what is not finite in v.
        auto differentiate = [&](bool guards) {
          if (!narrow) pin(weights);
#pragma unroll
          for (int e = 0; e < stepRows / 2; e++) {
            const float weight = narrow ? s[e] : weights.get(e);
            dP[e] = weight * fmaf(isDropped(dropped, e) ? 0 : dP[e], factor, -own[e / 4 * 4].deltas[e % 2]);
            if (guards && weight == 0) dP[e] = 0;
          }
          dScore = LeftFragment<stepRows>(dP);
        };
        if (flags & allVisible && !adds) differentiate(false);
        else differentiate(true);
        Barrier &scoresFull = scoreRing.awaitEmpty(n);
#pragma unroll
        for (int i = 0; i < stepRows / 16; i++) storeSquares(fragmentAt(dScores[n], i), dScore.pairs[i]);
        mmaPV(dk, dScore, q[n]);
        fenceForCopies(), __syncwarp();
        if (threadIdx.x % 32 == 0) scoresFull.arrive();
        await<0>(dv), pin(dk);
        if (flags & lastOfWork) break;
        stepRing.release(n);
      }
      const Step last = steps[n % remembered];
      stepRing.release(n++);
      const int key = last.key + rowInTile();
      if (a.dv.data) storeRows(a.dv.at(last.batch, last.keyHead, key), a.dv.perRow, int(a.keys) - key, a.dv.dim, dv, {factor, factor});
      if (a.dk.data) storeRows(a.dk.at(last.batch, last.keyHead, key), a.dk.perRow, int(a.keys) - key, a.dk.dim, dk, {scale, scale});
    }
  }

  // handOver gives the nth errand to its writer, with what fill puts in its slot.
  template <class F> INLINE void handOver(unsigned n, Errand errand, F fill) {
    slotEmpty[n % writers].wait(~(n / writers) % 2);
    fill(slots[n % writers]);
    if (threadIdx.x % 128 == 0) errands[n % writers] = errand;
    fenceForCopies(), __syncwarp();
    if (threadIdx.x % 32 == 0) errandReady[n % writers].arrive();
  }

  // addScores adds a step's dScore to global memory, for the gradient of a bias. Each warp of the group takes 16 queries.
  // No other thread of the launch adds to the same place, so the order is fixed.
  static INLINE void addScores(const AttentionArgs &a, const Step &step, SharedTile<keyRows, stepRows> tile) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4, query = step.query + 16 * warp + lane % 4 * 2, key = step.key + lane / 4;
    float *own = a.dScores + a.scoreAt(step.head - int(a.firstHead) * a.group(), query, key);
#pragma unroll 1
    for (int first = 0; first < keyRows; first += 16) {
      Pack<Stored, 8> squares;
      loadSquares<false>(squares.pairs, tile.address + placeOf<keyRows>(first + lane % 16, 2 * warp + lane / 16));
#pragma unroll
      for (int e = 0; e < 8; e++) {
        const int row = e / 4 * 8 + e % 2, column = first + e / 2 % 2 * 8;
        if (query + row < int(a.queries) && key + column < int(a.keys)) atomicAdd(own + row * a.keys + column, squares.get(e));
      }
    }
  }

  INLINE void multiplyKeys(const PipelineArgs &f) {
    const AttentionArgs &a = f.attention;
    unsigned errand = 0;
    for (unsigned n = 0, work = 0;; n++) {
      told[n % remembered].wait(n / remembered % 2);
      const Step &step = steps[n % remembered];
      const unsigned flags = __shfl_sync(~0u, step.flags, 0);
      if (flags & stop) break;
#pragma unroll 1
      for (int strip = 0; strip < strips; strip++) {
        const int part = (step.head * int(a.paddedQueries / stepRows) + step.query / stepRows) * strips + strip;
        const bool resumes = a.dq.data && (flags & (beginsSum | endsSum)) == endsSum;
        Accumulator<64> dq = {};
        if (resumes) {
          awaitTurn(f.turns + part, step.turn);
#pragma unroll
          for (int i = 0; i < 8; i++) {
            const float4 sums = __ldcg(&((Part *)f.partialSums)[part].own(i));
            dq[4 * i] = sums.x, dq[4 * i + 1] = sums.y, dq[4 * i + 2] = sums.z, dq[4 * i + 3] = sums.w;
          }
        }
        scoreRing.awaitFull(n);
        mmaAcross(dq, dScores[n].address, k[work].address + strip * keyRows * 128);
        if (Options & adding && strip == 0 && a.dScores) addScores(a, step, dScores[n]);
        await<0>(dq);
        if (strip == strips - 1) {
          scoreRing.release(n);
          if (flags & lastOfWork) ownRing.release(work++);
        }
        if (!a.dq.data) continue;
        if (flags & endsSum) {
          const int query = step.query + rowInTile() % 64;
          const float scale = a.scale;
          storeRows(a.dq.at(step.batch, step.head - step.batch * int(a.heads), query) + 64 * strip, a.dq.perRow, int(a.queries) - query, int(a.dq.dim) - 64 * strip, dq, {scale, scale});
          continue;
        }
        handOver(errand++, {part, step.turn, step.key / keyRows + 1, flags}, [&](Part &slot) {
#pragma unroll
          for (int i = 0; i < 8; i++) slot.own(i) = {dq[4 * i], dq[4 * i + 1], dq[4 * i + 2], dq[4 * i + 3]};
        });
      }
    }
    for (int i = 0; i < writers; i++) handOver(errand++, {0, 0, 0, stop}, [](Part &) {});
  }

  INLINE void write(const PipelineArgs &f, int writer) {
    for (unsigned n = writer;; n += writers) {
      errandReady[writer].wait(n / writers % 2);
      const Errand errand = errands[writer];
      if (errand.flags & stop) return slotEmpty[n % writers].arrive();
      const Part *sum = (Part *)f.partialSums + errand.part;
      const unsigned slot = sharedAddress(&slots[n % writers]);
      if (errand.flags & beginsSum) {
        asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(sum), "r"(slot), "n"(sizeof(Part)) : "memory");
      } else {
        awaitTurn(f.turns + errand.part, errand.turn), fenceGlobalCopies();
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(sum), "r"(slot), "n"(sizeof(Part)) : "memory");
      }
      asm volatile("cp.async.bulk.commit_group;" ::: "memory");
      awaitStores<0>();
      slotEmpty[n % writers].arrive();
      asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
      fenceGlobalCopies();
      asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(f.turns + errand.part), "r"(errand.nextTurn) : "memory");
    }
  }

  INLINE void run(const PipelineArgs &f, const HeadMaps &maps) {
    if (threadIdx.x == 0) {
      ownRing.open(1, 4), stepRing.open(1, 8), scoreRing.open(8, 4);
      for (Barrier &b : told) b.init(1);
      for (Barrier &b : slotEmpty) b.init(1);
      for (Barrier &b : errandReady) b.init(4);
      if (Options & dropping && f.attention.dropout.seed.data) origin = f.attention.dropout.origin();
      fenceForCopies();
    }
    __syncthreads();
    if (const int group = warpGroup(); group < 2) {
      takeRegisters<narrow ? 200 : 208>();
      sumKeyGrads(f, group);
    } else if (group == 2) {
      keepRegisters<narrow ? 72 : 64>();
      multiplyKeys(f);
    } else {
      keepRegisters<narrow ? 40 : 32>();
      const int warp = threadIdx.x / 32 % 4;
      if (threadIdx.x % 32 == 0) warp < writers ? write(f, warp) : produce(f, maps);
    }
  }
};

#define BACKWARD(name, options)                                                                                        \
  extern "C" __global__ void __launch_bounds__(512, 1) name(const __grid_constant__ PipelineArgs f) {                  \
    sharedAs<Backward<options>>().run(f, MAPS_OF(name));                                                               \
  }
EACH_FORM(BACKWARD, backward)
