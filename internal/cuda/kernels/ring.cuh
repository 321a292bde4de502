// For kernels of compute capability 9.0 whose warp groups have roles: producers fill buffers in turn, and consumers empty them.
#pragma once

#include "hopper.cuh"

// A role takes so many registers for each of its threads, or keeps so many of those that it began with.
template <int Registers> INLINE void takeRegisters() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers)); }
template <int Registers> INLINE void keepRegisters() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers)); }

// Ring is the barriers of N buffers. Its methods take the number of a use, which has buffer n % N.
template <int N, class Full = Barrier> struct Ring {
  Full full[N];
  Barrier empty[N];

  // open is for one thread.
  INLINE void open(int fillers, int emptiers) {
    for (int i = 0; i < N; i++) full[i].init(fillers), empty[i].init(emptiers);
  }
  INLINE void awaitFull(unsigned n) { full[n % N].wait(n / N % 2); }
  INLINE Full &awaitEmpty(unsigned n) { return empty[n % N].wait(~(n / N) % 2), full[n % N]; }

  // release is for each warp that empties. It arrives in all the Blocks of a cluster, which fill each other's buffers.
  template <int Blocks = 1> INLINE void release(unsigned n) {
    const int lane = threadIdx.x % 32;
    __syncwarp();
    if (lane >= Blocks) return;
    if (Blocks == 1) return empty[n % N].arrive();
    asm volatile("{ .reg .b32 remote;\n"
                 "mapa.shared::cluster.u32 remote, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(sharedAddress(empty + n % N)), "r"(lane) : "memory");
  }
};

INLINE void syncCluster() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

// loadBoxForBoth is loadBox to the same place in the two blocks of a cluster.
INLINE void loadBoxForBoth(unsigned to, const TensorMap &map, int3 at, Barrier &full) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1, {%2,%3,%4}], [%5], 3;"
               ::"r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(sharedAddress(&full)) : "memory");
}
