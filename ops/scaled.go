package ops

import (
	"errors"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/option"
)

// ScaledSoftMax returns the softmax of scale·x along the last axis, without the
// places that the options hide. For attention, x is [..., queries, keys].
//
// A hidden place has probability and gradient exactly 0, whatever it held and
// whatever its upstream gradient is. A row with nothing visible, or with only
// −Inf, is all zeros.
func ScaledSoftMax(x *Node, scale float64, opts ...MaskOption) (*Node, error) {
	var m option.Mask
	err := option.Apply(&m, opts)
	softMax := op.ScaledSoftMax{Scale: scale, Masking: m.Masking()}
	if m.Scale != nil {
		err = errors.Join(err, errors.New("WithScale applies only to Attention; the scale is an argument here"))
	}
	if m.SeedNode != nil && m.Shard.Whole != nil {
		err = errors.Join(err, errors.New("WithDropout cannot be sharded"))
	}
	if err != nil {
		return nil, invalid(softMax.Name(), err)
	}
	masks, err := maskInputs(softMax.Name(), m)
	if err != nil {
		return nil, err
	}
	inputs := append([]*Node{x}, masks...)
	if m.Shard.SameRows != nil {
		stats, err := adapter.ApplyOp(op.RowStats(softMax), inputs...)
		if err != nil {
			return nil, err
		}
		inputs = append(inputs, stats)
	}
	y, err := adapter.ApplyOp(softMax, inputs...)
	if err != nil {
		return nil, err
	}
	if y, err = Dropout(y, m.Rate, m.SeedNode); err != nil {
		return nil, invalid(softMax.Name(), err)
	}
	return y, nil
}
