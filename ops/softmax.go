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

// SparseMax returns the probabilities that lie nearest to x, along an axis as for [SoftMax]: max(x − τ, 0), for the τ
// that makes their sum 1. Most are exactly 0. Rows with NaN or infinities go as in SoftMax.
func SparseMax(x *Node, axes ...int) (*Node, error) {
	axis, err := axisOrLast(axes)
	if err != nil {
		return nil, invalid(op.SparseMax{}.Name(), err)
	}
	return adapter.ApplyOp(op.SparseMax{Axis: axis}, x)
}

func softMax(o op.SoftMax, x *Node, axes []int) (_ *Node, err error) {
	o.Axis, err = axisOrLast(axes)
	if err != nil {
		return nil, invalid(o.Name(), err)
	}
	return adapter.ApplyOp(o, x)
}

func axisOrLast(axes []int) (int, error) {
	switch len(axes) {
	case 0:
		return -1, nil
	case 1:
		return axes[0], nil
	default:
		return 0, fmt.Errorf("got axes %v; want at most one", axes)
	}
}
