package ops

import (
	"errors"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
)

// LinearCrossEntropy is the [CrossEntropy] of the logits x·weightᵀ, where x is
// [..., H] and weight is [V, H]. It never holds all the logits, but works through
// them in tiles, under [WithScratchLimit]. Ignored rows cost no product.
//
// labels are class indices. Every option of CrossEntropy applies, apart from
// WithInPlaceBackward. The logits are rounded to the type of x, as a linear layer's
// would be; the gradients of x, weight and any bias are each rounded once.
func LinearCrossEntropy(x, weight, labels *Node, opts ...LossOption) (*Node, error) {
	o, err := newLossOptions(opts)
	loss := op.LinearCrossEntropy{Loss: o.Attributes(), Bias: o.Bias != nil, ColumnWeights: o.ColumnWeights, ScratchLimit: o.ScratchLimit}
	if err == nil && o.InPlace {
		err = errors.New("WithInPlaceBackward does not apply, since the logits are never held")
	}
	if err != nil {
		return nil, invalid(loss.Name(), err)
	}
	classWeights, err := widened(o.Weights, x)
	if err != nil {
		return nil, err
	}
	return adapter.ApplyOp(loss, slices.Concat([]*Node{x, labels}, given(classWeights, o.LSE), []*Node{weight}, given(o.Bias))...)
}
