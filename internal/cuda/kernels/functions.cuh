// The elementwise functions, in float or double.
#pragma once

#include "common.cuh"
#include "enums/Activation.cuh"
#include "enums/BinaryFunc.cuh"
#include "enums/UnaryFunc.cuh"

template <class A> INLINE A unaryFunction(int function, A x) {
  switch (function) {
  case kernel::Abs: return fabs(x);
  case kernel::Sign: return signbit(x) ? -1 : 1; // as Gorgonia has it
  case kernel::Ceil: return ceil(x);
  case kernel::Floor: return floor(x);
  case kernel::Sin: return sin(x);
  case kernel::Cos: return cos(x);
  case kernel::Exp: return exp(x);
  case kernel::Log: return log(x);
  case kernel::Log2: return log2(x);
  case kernel::Neg: return -x;
  case kernel::Square: return x * x;
  case kernel::Sqrt: return sqrt(x);
  case kernel::Inverse: return 1 / x;
  case kernel::InverseSqrt: return 1 / sqrt(x);
  case kernel::Cube: return x * x * x;
  case kernel::Tanh: return tanh(x);
  case kernel::Sigmoid: {
    const A e = exp(-fabs(x));
    return (x > 0 ? 1 : e) / (1 + e);
  }
  case kernel::Log1p: return log1p(x);
  case kernel::Expm1: return expm1(x);
  case kernel::Softplus:
  default: return (x > 0 ? x : 0) + log1p(exp(-fabs(x)));
  }
}

template <class A> INLINE A binaryFunction(int function, A a, A b) {
  switch (function) {
  case kernel::Add: return a + b;
  case kernel::Sub: return a - b;
  case kernel::Mul: return a * b;
  case kernel::Div: return a / b;
  case kernel::Pow: return pow(a, b);
  case kernel::Less: return a < b;
  case kernel::Greater: return a > b;
  case kernel::LessEqual: return a <= b;
  case kernel::GreaterEqual: return a >= b;
  case kernel::Equal: return a == b;
  case kernel::NotEqual: return a != b;
  case kernel::Maximum: return isnan(a) || isnan(b) ? notANumber<A>() : fmax(a, b);
  case kernel::Minimum:
  default: return isnan(a) || isnan(b) ? notANumber<A>() : fmin(a, b);
  }
}

// roughInverse is the hardware's 1/x, good to one unit in the last place, for x ≥ 1.
INLINE float roughInverse(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Normal is the standard normal distribution at x. For a half type, a short fit of its tail serves, good to 1e-5.
template <class A, bool ForHalf> struct Normal {
  A below, density;
  INLINE explicit Normal(A x) {
    const A e = pow2(x * x * A(-0.5 * CUDART_L2E));
    density = e * A(0.3989422804014327);
    if constexpr (ForHalf) {
      const float t = roughInverse(fmaf(fabsf(x), 0.3f, 1));
      const float tail = e * t * (0.119982973f + t * (0.115103901f + t * (0.136272664f + t * (0.00604858254f + t * (0.180824741f + t * (-0.049998294f + t * (-0.00823554591f)))))));
      below = x > 0 ? 1 - tail : tail;
    } else {
      below = normcdf(x);
    }
  }
};

// Logistic is σ(x), with 1 − σ(x) apart, since that would cancel.
template <class A> struct Logistic {
  A value, rest;
  INLINE explicit Logistic(A x) {
    const A e = pow2(fabs(x) * A(-CUDART_L2E)), r = 1 / (1 + e);
    value = x > 0 ? r : e * r, rest = x > 0 ? e * r : r;
  }
};

// These stop x where the tails have long been 0, so that no infinity multiplies them. The tails pass on NaN.
template <class A> INLINE A clampedBelow(A x) { return fmax(x, A(-1024)); }
template <class A> INLINE A clamped(A x) { return fmin(clampedBelow(x), A(1024)); }

// activation ignores the arguments that a function does not take. ForHalf says that its result will be rounded to a half type.
template <bool ForHalf, class A> INLINE A activation(int function, A x, A y = 0, A z = 0) {
  if (function == kernel::GELU || function == kernel::GELUGrad) {
    const Normal<A, ForHalf> n(x);
    return function == kernel::GELU ? clampedBelow(x) * n.below : y * (n.below + clamped(x) * n.density);
  }
  const Logistic<A> s(x);
  return function == kernel::SwiGLU ? clampedBelow(x) * s.value * y : s.value * (1 + clamped(x) * s.rest) * y * z;
}
