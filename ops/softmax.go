package ops

import (
	"fmt"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// SoftMax returns exp(x) / Σ exp(x) along one axis: the last by default, and
// counted from the end if negative. It replaces gorgonia.SoftMax.
//
// A row that holds NaN or +Inf, or only −Inf, becomes NaN and affects no other.
// For its logarithm use [LogSoftMax] or [Log]: on Gorgonia's machines, gorgonia.Log of it can be −Inf.
func SoftMax(x *Node, axes ...int) (*Node, error) {
	return softMax(op.SoftMax{}, x, axes)
}

// LogSoftMax returns the logarithm of [SoftMax], which stays finite where the
// softmax itself underflows.
func LogSoftMax(x *Node, axes ...int) (*Node, error) {
	return softMax(op.SoftMax{Log: true}, x, axes)
}

// SoftMin returns the [SoftMax] of −x.
func SoftMin(x *Node, axes ...int) (*Node, error) {
	return softMax(op.SoftMax{Min: true}, x, axes)
}

func softMax(o op.SoftMax, x *Node, axes []int) (*Node, error) {
	switch len(axes) {
	case 0:
		o.Axis = -1
	case 1:
		o.Axis = axes[0]
	default:
		return nil, invalid(o.Name(), fmt.Errorf("got axes %v; want at most one", axes))
	}
	return adapter.ApplyOp(o, x)
}
