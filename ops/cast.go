package ops

import (
	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Cast returns x in another floating-point type: float32, float64, or one of
// package half. Each element is rounded once, to nearest even, and one that is
// too large becomes an infinity. The gradient is cast back. If x has that type
// already, Cast returns x itself.
func Cast(x *Node, to tensor.Dtype) (*Node, error) {
	if in, err := adapter.DescribeFloat("x", x); err == nil && in.Dtype == to {
		return x, nil
	}
	return adapter.ApplyOp(op.Cast{To: to}, x)
}
