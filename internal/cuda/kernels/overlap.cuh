// Lets a kernel start while the one before it still runs, on compute capability 9.0, and so fetch what does not
// depend on that one. The instructions are comments here, which overlap.go uncovers on a card that has them.
//
// At least one block of such a kernel must call awaitEarlier, so that its end implies the end of all before it.
#pragma once

#include "vectors.cuh"

// admitNext lets the next kernel start, once every block has called it or ended.
INLINE void admitNext() { asm volatile("// sm_90: griddepcontrol.launch_dependents;"); }

// awaitEarlier returns when the kernels before this one have ended. Until then, nothing may be written.
INLINE void awaitEarlier() { asm volatile("// sm_90: griddepcontrol.wait;" ::: "memory"); }

// prefetch starts to bring the whole vectors among some bytes into the second-level cache.
INLINE void prefetch(const void *from, int bytes) {
  const int skipped = -(size_t)from % 16, whole = (bytes - skipped) / 16 * 16;
  if (whole > 0) asm volatile("// sm_90: cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"((const char *)from + skipped), "r"(whole));
}

#if __CUDA_ARCH__ >= 800
// copyAsync starts to copy 16 bytes to shared memory. Unless they are present, it reads nothing and writes zeros.
INLINE void copyAsync(unsigned to, const void *from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

// streamAsync is copyAsync for what is read once, and so should leave the second-level cache first.
INLINE void streamAsync(unsigned to, const void *from, bool present) {
  asm volatile("{ .reg .b64 policy;\n"
               "createpolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
               "cp.async.cg.shared.global.L2::cache_hint.L2::256B [%0], [%1], 16, %2, policy; }"
               ::"r"(to), "l"(from), "r"(present ? 16 : 0) : "memory");
}

INLINE void commitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// awaitCopies returns when all but the thread's last Pending groups have arrived.
template <int Pending> INLINE void awaitCopies() { asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory"); }

// swizzled is where a vector of a row lies in a tile of shared memory, such that ldmatrix meets no conflict.
template <int RowVectors> INLINE unsigned swizzled(int row, int vector) { return (row * RowVectors + (vector ^ row % 8)) * 16; }
#endif

// anyFloat reads an array of any floating-point type.
template <class T> INLINE T anyFloat(const void *data, int type, i64 i) {
  return type == kernel::Float32   ? T(((const float *)data)[i])
         : type == kernel::Float64 ? T(((const double *)data)[i])
         : type == kernel::Float16 ? T(float(((const float16 *)data)[i]))
                                   : T(float(((const bfloat16 *)data)[i]));
}
