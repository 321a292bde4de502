package ops

import (
	"errors"
	"slices"

	"gorgonia.org/tensor"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/value"
)

// LinearCrossEntropy is the [CrossEntropy] of the logits x·weightᵀ, where x is
// [..., H] and weight is [V, H]. It never holds all the logits, but works through
// them in tiles, under [WithScratchLimit]. Ignored rows cost no product.
//
// labels are class indices. Every option of CrossEntropy applies, apart from WithInPlaceBackward and
// WithTargetGradient. A float32 x may go with a weight of a half type. A half x may go with a float32 master weight,
// which is cast for the products, and whose gradient is summed in place and never rounded to the half type.
//
// The logits are rounded to the type of x, as a linear layer's would be; the gradients of x, weight and
// any bias are each rounded once. One that is not asked for costs no product.
func LinearCrossEntropy(x, weight, labels *Node, opts ...LossOption) (*Node, error) {
	results, err := linearCrossEntropy(x, weight, labels, opts, false)
	if err != nil {
		return nil, err
	}
	return results[0], nil
}

// LinearCrossEntropyParts is [LinearCrossEntropy] with the further results of [CrossEntropyParts].
func LinearCrossEntropyParts(x, weight, labels *Node, opts ...LossOption) (LossParts, error) {
	results, err := linearCrossEntropy(x, weight, labels, opts, true)
	if err != nil {
		return LossParts{}, err
	}
	return partsOf(results)
}

func linearCrossEntropy(x, weight, labels *Node, opts []LossOption, parts bool) ([]*Node, error) {
	o, attributes, err := crossEntropyOptions(opts, parts)
	loss := op.LinearCrossEntropy{Loss: attributes, Bias: o.Bias != nil, ColumnWeights: o.ColumnWeights, ScratchLimit: o.ScratchLimit}
	switch {
	case err != nil:
	case o.InPlace:
		err = errors.New("WithInPlaceBackward does not apply, since the logits are never held")
	case o.TargetGradient:
		err = errors.New("WithTargetGradient does not apply, since probabilities would be as large as the logits")
	}
	if err != nil {
		return nil, invalid(loss.Name(), err)
	}
	classWeights, err := widened(o.Weights, x)
	if err != nil {
		return nil, err
	}
	weights := []*Node{weight}
	if loss.Master = isMasterOf(weight, x); loss.Master {
		narrow, err := Cast(weight, x.Dtype())
		if err != nil {
			return nil, err
		}
		weights = append(weights, narrow)
	}
	return adapter.ApplyAll(loss.Name(), loss, slices.Concat([]*Node{x, labels}, given(classWeights, o.LSE), weights, given(o.Bias))...)
}

// isMasterOf reports whether weight is float32 beside an x of a half type. The op reports what else is wrong with them.
func isMasterOf(weight, x *Node) bool {
	w, wErr := adapter.DescribeFloat("weight", weight)
	in, xErr := adapter.DescribeFloat("x", x)
	return wErr == nil && xErr == nil && w.Dtype == tensor.Float32 && value.TypeOf(in.Dtype).IsHalf()
}
