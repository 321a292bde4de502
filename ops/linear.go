package ops

import (
	"cmp"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// Linear returns x·weightᵀ + bias, of shape [..., out], where x is [..., in], weight is [out, in] and bias is [out] or nil.
// The three have one type, except that a float32 weight or bias is cast to that of a half x, and that a float32 x
// takes a weight of a half type, with a bias of either. Such a weight is widened as it is read, and never copied whole;
// the result is float32. A GPU has no tensor cores for that product, so there a half x is far faster.
func Linear(x, weight, bias *Node) (*Node, error) {
	linear := op.Linear{}
	weight, weightErr := narrowed(weight, x)
	bias, biasErr := narrowed(bias, x)
	if err := cmp.Or(weightErr, biasErr); err != nil {
		return nil, invalid(linear.Name(), err)
	}
	return adapter.ApplyOp(linear, append([]*Node{x, weight}, given(bias)...)...)
}

// narrowed casts a float32 parameter to the type of a half x. Any other node is left for the op to check.
func narrowed(parameter, x *Node) (*Node, error) {
	if p, err := adapter.Describe("", parameter); err == nil && p.Dtype == tensor.Float32 && isHalf(x) {
		return Cast(parameter, x.Dtype())
	}
	return parameter, nil
}
