// Segment GEMM of float32 rows and weights of a half type.
// targets: float16:70 bfloat16:80
#include "plain.cuh"

template <Form form> INLINE void multiply(const SegmentArgs &a) { multiplyPlainly<form, float>(a); }

PRODUCT_KERNELS(SegmentArgs, threads, 3)
