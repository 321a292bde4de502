package ops

import (
	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// LogSumExp returns log Σ exp(x) along axis, which is dropped from the shape.
// A row of −Inf gives −Inf, and one that holds +Inf gives +Inf. The result is
// float32 if x is of a half type.
func LogSumExp(x *Node, axis int) (*Node, error) {
	return adapter.ApplyOp(op.LogSumExp{Axis: axis}, x)
}
