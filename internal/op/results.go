package op

import "github.com/fusegrad/fusegrad/internal/adapter"

// result is what the caller of an op is after.
func result(offset int, shape []int) adapter.Result {
	return adapter.Result{Offset: offset, Shape: shape, Factor: 1, Differentiable: true}
}

// statistic is a further result, which has no gradient and may be left unused.
func statistic(offset int, shape []int) adapter.Result {
	return adapter.Result{Offset: offset, Shape: shape, Factor: 1, Optional: true}
}
