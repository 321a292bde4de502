// Asynchronous copies to shared memory, of 16 bytes for each thread. They need compute capability 8.0.
#pragma once

#include "common.cuh"

#if __CUDA_ARCH__ >= 800
// COPY_ASYNC may ask the second-level cache to fetch the 128 or 256 bytes around the source.
#define COPY_ASYNC(operands, ...)                                                                                      \
  static_assert(Fetched == 0 || Fetched == 128 || Fetched == 256);                                                     \
  if (Fetched == 0) asm volatile("cp.async.cg.shared.global " operands ::__VA_ARGS__ : "memory");                      \
  if (Fetched == 128) asm volatile("cp.async.cg.shared.global.L2::128B " operands ::__VA_ARGS__ : "memory");           \
  if (Fetched == 256) asm volatile("cp.async.cg.shared.global.L2::256B " operands ::__VA_ARGS__ : "memory")

template <int Fetched = 0> INLINE void copyAsync(unsigned to, const void *from) { COPY_ASYNC("[%0], [%1], 16;", "r"(to), "l"(from)); }

// Unless the bytes are present, this copyAsync reads nothing and writes zeros.
template <int Fetched = 0> INLINE void copyAsync(unsigned to, const void *from, bool present) {
  COPY_ASYNC("[%0], [%1], 16, %2;", "r"(to), "l"(from), "r"(present ? 16 : 0));
}

// streamAsync is copyAsync for what is read once, and so should leave the second-level cache first.
INLINE void streamAsync(unsigned to, const void *from, bool present) {
  asm volatile("{ .reg .b64 policy;\n"
               "createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
               "cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, policy; }"
               ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// commitCopies makes a group of the copies that the thread has started since its last.
INLINE void commitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// awaitCopies returns when all but the thread's last Pending groups have arrived.
template <int Pending> INLINE void awaitCopies() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

// awaitAllCopies waits also for those in no group.
INLINE void awaitAllCopies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// arriveAfterCopies arrives at a barrier once the thread's copies have.
INLINE void arriveAfterCopies(const void *barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(sharedAddress(barrier)) : "memory");
}
#endif
