// The instructions of compute capability 9.0.
#pragma once

#include "pack.cuh"

// A box is 64×64 elements, in rows of 128 bytes, swizzled.
constexpr int box = 64, boxBytes = box * box * 2;

struct Barrier {
  i64 word;
  INLINE void init(int arrivals) { asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(sharedAddress(this)), "r"(arrivals)); }
  INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(sharedAddress(this)) : "memory"); }
  INLINE void arriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(sharedAddress(this)), "r"(bytes) : "memory");
  }
  INLINE void wait(int parity) {
    asm volatile("{ .reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
                 "@!done bra again; }" ::"r"(sharedAddress(this)), "r"(parity) : "memory");
  }
};

// The L2 cache's policies, as createpolicy encodes them.
constexpr i64 evictNormally = 0x1000000000000000, evictFirst = 0x12f0000000000000;

INLINE void loadBox(unsigned to, const TensorMap &map, int3 at, Barrier &full, i64 policy = evictNormally) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {%2,%3,%4}], [%5], %6;"
               ::"r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(sharedAddress(&full)), "l"(policy) : "memory");
}

INLINE void storeBox(const TensorMap &map, int3 at, unsigned from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1,%2,%3}], [%4];\n"
               "cp.async.bulk.commit_group;" ::"l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(from) : "memory");
}

// awaitStores returns when all but the last Pending stores have read their boxes.
template <int Pending> INLINE void awaitStores() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory"); }

INLINE void fenceForCopies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void syncWarpGroup(int group) { asm volatile("bar.sync %0, 128;" ::"r"(group + 1) : "memory"); }

INLINE void storeSquares(unsigned to, const unsigned (&r)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
               ::"r"(to), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// describe gives wgmma the step-th 16 of the depth of adjacent boxes, whose rows run along k or across it.
template <bool AlongK, int Apart = boxBytes> INLINE i64 describe(unsigned boxes, int step) {
  constexpr i64 swizzle128 = 1, eightRows = 8 * 128, nextBox = AlongK ? 16 : Apart;
  const unsigned address = boxes + (AlongK ? step / 4 * Apart + step % 4 * 32 : step * 16 * 128);
  return swizzle128 << 62 | eightRows >> 4 << 32 | nextBox >> 4 << 16 | (address & 0x3ffff) >> 4;
}

typedef float Sums[128];

#define EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define THIRTY_TWO(i) EIGHT(i), EIGHT(i + 8), EIGHT(i + 16), EIGHT(i + 24)
#define SUMS THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), THIRTY_TWO(96)
#define NAMES_32 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
  "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_64 NAMES_32 "," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
  "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SUM_NAMES NAMES_64 "," \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79," \
  "%80,%81,%82,%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95," \
  "%96,%97,%98,%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111," \
  "%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127"

// WGMMA starts a product of 64×16 by 16×n.
#define WGMMA_OF(type, n, operands, ...) asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " " operands ";" : __VA_ARGS__)
#define WGMMA(...)                                                                                                     \
  if constexpr (std::is_same_v<Stored, bfloat16>) WGMMA_OF("bf16", __VA_ARGS__);                                       \
  else WGMMA_OF("f16", __VA_ARGS__)

// multiplyAsync starts d += a·b, which is 64×16 by 16×256.
template <bool AAlongK, bool BAlongK> INLINE void multiplyAsync(Sums &d, i64 a, i64 b) {
  WGMMA(256, "{" SUM_NAMES "}, %128, %129, 1, 1, 1, %130, %131", SUMS : "l"(a), "l"(b), "n"(int(!AAlongK)), "n"(int(!BAlongK)));
}

INLINE void beginProducts(Sums &d) { asm volatile("wgmma.fence.sync.aligned;" : SUMS::"memory"); }
INLINE void commitProducts() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
INLINE void awaitEarlierProducts() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }
INLINE void awaitProducts(Sums &d) { asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS::"memory"); }
