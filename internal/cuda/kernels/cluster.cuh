// Lets the blocks of a cluster, on compute capability 9.0, share a line that is too long for one.
// The instructions are comments here, which overlap.go uncovers on a card that has them.
#pragma once

#include "common.cuh"

MIRRORED constexpr int mostInCluster = 8;

// joinCluster tells the other blocks that this one has its shared memory, and is done with any states that they shared before.
INLINE void joinCluster() { asm volatile("// sm_90: barrier.cluster.arrive.relaxed;" ::: "memory"); }

// shareInCluster gives each of the first lanes of every warp the state of one block. Every thread calls it, once after each joinCluster.
template <class State> INLINE State shareInCluster(State own, int rank, int blocks) {
  constexpr int words = sizeof(State) / sizeof(int);
  __shared__ __align__(16) int states[mostInCluster][words];
  asm volatile("// sm_90: barrier.cluster.wait;" ::: "memory");
  if (threadIdx.x < blocks) {
    int bits[words];
    memcpy(bits, &own, sizeof(State));
#pragma unroll
    for (int i = 0; i < words; i++)
      asm volatile("// sm_90: { .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; st.shared::cluster.b32 [remote], %2; }"
                   ::"r"(sharedAddress(&states[rank][i])), "r"(threadIdx.x), "r"(bits[i]) : "memory");
  }
  asm volatile("// sm_90: barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  State other = State();
  if (threadIdx.x % 32 < blocks) memcpy(&other, states[threadIdx.x % 32], sizeof(State));
  return other;
}
