package ops

import (
	"cmp"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/value"
)

// RMSNorm returns gain·x/√(mean(x²) + epsilon), along the last axis. gain has one element
// for each of a row, and the type of x, or float32 if that is a half type.
func RMSNorm(x, gain *Node, epsilon float64) (*Node, error) {
	return norm(op.Norm{Epsilon: epsilon}, x, gain, nil)
}

// LayerNorm is [RMSNorm] of x less the mean of its row, plus bias, which is like gain and may be nil.
func LayerNorm(x, gain, bias *Node, epsilon float64) (*Node, error) {
	return norm(op.Norm{Centred: true, Epsilon: epsilon}, x, gain, bias)
}

func norm(o op.Norm, x, gain, bias *Node) (*Node, error) {
	gain, gainErr := widenedIfRow(gain, x)
	bias, biasErr := widenedIfRow(bias, x)
	if err := cmp.Or(gainErr, biasErr); err != nil {
		return nil, invalid(o.Name(), err)
	}
	return adapter.ApplyOp(o, append([]*Node{x, gain}, given(bias)...)...)
}

// widenedIfRow leaves a vector of the wrong shape as it is, so that the error gives the type that the user chose.
func widenedIfRow(vector, x *Node) (*Node, error) {
	if !isHalf(x) || !isHalf(vector) || x.IsScalar() || !value.SameLayout(vector.Shape(), x.Shape()[x.Dims()-1:]) {
		return vector, nil
	}
	return widened(vector, x)
}
