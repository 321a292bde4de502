// Lets a kernel start while the one before it still runs, on compute capability 9.0, and so fetch what does not
// depend on that one. The instructions are comments here, which overlap.go uncovers on a card that has them.
//
// At least one block of such a kernel must call awaitEarlier, so that its end implies the end of all before it.
#pragma once

#include "copies.cuh"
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
