package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// SoftMaxStats returns the maximum of x along axis, and Σ exp(x − max). Both
// keep the axis, with size 1, and both are differentiable: tied maxima share
// their gradient equally. Where the maximum is not finite, the sum is NaN.
// Both are float32 if x is of a half type.
func SoftMaxStats(x *Node, axis int) (max, sum *Node, err error) {
	stats := op.SoftMaxStats{Axis: axis}
	results, err := adapter.ApplyAll(stats.Name(), stats, x)
	if err != nil {
		return nil, nil, err
	}
	return results[0], results[1], nil
}
