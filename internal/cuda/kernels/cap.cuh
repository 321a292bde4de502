// The soft cap of scores.
#pragma once

#include "functions.cuh"

// tanhOf is for code that would otherwise hold many copies of tanh.
template <class A> __device__ __noinline__ A tanhOf(A x) { return tanh(x); }

// Cap turns a dot product d into tanh(d·squeeze)/squeeze, to which the scale then applies as it does to d.
// The hardware's tanh is good to only 11 bits, and an exact one takes two slow instructions. So where
// a warp's arguments are all small, as under a cap of 50 they mostly are, a polynomial serves alone.
struct Cap {
  static constexpr float small = 0.6f;
  float squeeze; // 0 for no cap

  // ratio is tanh(x)/x for a small x, good to 1e-7.
  static INLINE float ratio(float x) {
    const float u = x * x;
    return fmaf(fmaf(fmaf(fmaf(0.015612148f, u, -0.0522115143f), u, 0.133131114f), u, -0.333325973f), u, 1);
  }

  template <int N> INLINE void apply(float (&dots)[N]) const {
    if (squeeze == 0) return;
    float peaks[4] = {};
#pragma unroll
    for (int e = 0; e < N; e++) peaks[e % 4] = fmaxf(peaks[e % 4], fabsf(dots[e]));
    if (!__any_sync(~0u, fmaxf(fmaxf(peaks[0], peaks[1]), fmaxf(peaks[2], peaks[3])) * fabsf(squeeze) > small)) {
#pragma unroll
      for (float &dot : dots) dot *= ratio(dot * squeeze);
      return;
    }
    const float limit = __frcp_rn(squeeze);
#pragma unroll
    for (float &dot : dots) {
      const float x = dot * squeeze, far = fmaf(roughInverse(pow2(x * float(2 * CUDART_L2E)) + 1), -2 * limit, limit), near = dot * ratio(x);
      dot = fabsf(x) > small ? far : near;
    }
  }

  // slopeAt takes what apply gave. It is 0 for what is not finite.
  INLINE float slopeAt(float capped) const { return __saturatef(fmaf(-capped * squeeze, capped * squeeze, 1)); }
};
