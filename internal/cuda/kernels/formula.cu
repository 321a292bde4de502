// targets: float32:70 float64:70
// Each elementwise function by itself, for ../formula_library.go to paste into the kernels that it prints.
#include <utility>

#include "functions.cuh"

typedef Stored A;

template <int F> __device__ A unaryTerm(A x, A, A) { return unaryFunction(F, x); }
template <int F> __device__ A binaryTerm(A x, A y, A) { return binaryFunction(F, x, y); }
template <int F> __device__ A activationTerm(A x, A y, A z) { return activation<false>(F, x, y, z); }
template <int F> __device__ A halfActivationTerm(A x, A y, A z) { return activation<sizeof(A) == 4>(F, x, y, z); }

template <int Last> using UpTo = std::make_integer_sequence<int, Last + 1>;

struct Table {
  A (*functions[64])(A, A, A);
};

template <int... U, int... B, int... V>
constexpr Table tableOf(std::integer_sequence<int, U...>, std::integer_sequence<int, B...>, std::integer_sequence<int, V...>) {
  return {unaryTerm<U>..., binaryTerm<B>..., activationTerm<V>..., halfActivationTerm<V>...};
}

// The compiler keeps a function whose address is taken.
__device__ Table everyTerm = tableOf(UpTo<kernel::Softplus>(), UpTo<kernel::Minimum>(), UpTo<kernel::SwiGLUGrad>());
