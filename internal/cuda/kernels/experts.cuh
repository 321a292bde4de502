// What the kernels of gated experts share.
#pragma once

#include "functions.cuh"
#include "pack.cuh"

// Gated is one hidden unit, silu(gate)·up, with its derivatives.
struct Gated {
  typedef Compute<Stored> A;
  A value, byGate, byUp;

  INLINE Gated(A gate, A up) {
    A sigmoid, rest;
    if constexpr (sizeof(Stored) == 2) { // the tensor cores wait for this, and its result is rounded to a half type
      sigmoid = roughInverse(1 + pow2(gate * float(-CUDART_L2E))), rest = 1 - sigmoid;
    } else {
      const Logistic<A> s(gate);
      sigmoid = s.value, rest = s.rest;
    }
    byUp = clampedBelow(gate) * sigmoid;
    value = byUp * up;
    byGate = sigmoid * (1 + clamped(gate) * rest) * up;
  }
};
