package dist

import (
	"fmt"
	"log/slog"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/kernel"
	"github.com/fusegrad/fusegrad/internal/option"
	"github.com/fusegrad/fusegrad/ops"
)

// lastAxis lists the mesh axis that cuts the rows, if any.
func (p Partition) lastAxis() []string { return used(p.spec[max(len(p.spec)-1, 0):]) }

func (p Partition) asShard(op string, sameRows *group) option.Shard {
	return option.Shard{Op: op, Whole: p.whole, Start: p.start, Sharding: kernel.Sharding{SameRows: sameRows.orNil()}}
}

const hiddenDimensionWarning = "fusegrad: Sharding the hidden dimension is not supported without communication: " +
	"this softmax is right, but costs three all-reduces of one number a row in each step. Shard the batch, head or query axis instead"

// ScaledSoftMax is [ops.ScaledSoftMax] of the whole tensor of which x is this rank's shard.
// Each axis of a mask may have size 1, the shard's or the whole tensor's.
//
// It sends nothing unless the last axis is cut. Then it exchanges each row's statistics, and logs a warning.
func (p Partition) ScaledSoftMax(x *Node, scale float64, opts ...ops.MaskOption) (*Node, error) {
	const name = "dist.ScaledSoftMax"
	var o option.Mask
	if err := option.Apply(&o, opts); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	g, err := p.open(name, x, p.shard, p.lastAxis(), fmt.Sprint(", scale ", scale, ", causal ", o.Alignment, ", window ", o.Behind, " ", o.Ahead, ", cap ", o.Cap, given(o.HideNode, o.AddNode)))
	if err != nil {
		return nil, err
	}
	shard := p.asShard(name, g)
	if shard.SameRows != nil {
		shard.Collective = p.mesh.collective(adapter.Collective{Backward: true})
		p.mesh.world.warnOnce(hiddenDimensionWarning, slog.String("partition", p.String()))
	}
	return ops.ScaledSoftMax(x, scale, append(slices.Clone(opts), func(o *option.Mask) error { o.Shard = shard; return nil })...)
}

func given(nodes ...*Node) (is []bool) {
	for _, n := range nodes {
		is = append(is, n != nil)
	}
	return is
}

// CrossEntropy is [ops.CrossEntropy] of the whole logits, of which this rank has a shard. A mean
// or a sum is over the rows of all ranks. The backward pass sends nothing.
//
// labels are those of this rank's rows, and count the classes of the whole; probabilities are cut
// like the logits. Class weights are whole, and a precomputed LSE is that of the whole rows.
func (p Partition) CrossEntropy(logits, labels *Node, opts ...ops.LossOption) (*Node, error) {
	const name = "dist.CrossEntropy"
	kind, err := kindOf(name, labels)
	if err == nil {
		opts, err = p.lossOptions(name, logits, p.shard, kind, opts)
	}
	if err != nil {
		return nil, err
	}
	return ops.CrossEntropy(logits, labels, opts...)
}

// kindOf says, for the ranks to compare, whether labels are indices.
func kindOf(op string, labels *Node) (string, error) {
	y, err := adapter.Describe("labels", labels)
	if err != nil {
		return "", fmt.Errorf("%s: %w", op, err)
	}
	return fmt.Sprint(y.IsIndex()), nil
}

// lossOptions checks a loss against the other ranks, and adds the option that shards it.
func (p Partition) lossOptions(op string, x *Node, shape []int, arguments string, opts []ops.LossOption) ([]ops.LossOption, error) {
	var o option.Loss
	if err := option.Apply(&o, opts); err != nil {
		return nil, fmt.Errorf("%s: %w", op, err)
	}
	settings := fmt.Sprint(" ", arguments, " ", o.Scale, o.Cap, o.Smoothing, o.ZLoss, o.Ignore, o.Reduction, given(o.Weights, o.LSE, o.Bias, o.TeacherBias, o.Labels))
	sameRows, err := p.open(op, x, shape, p.lastAxis(), settings)
	if err != nil {
		return nil, err
	}
	shard, joins := p.asShard(op, sameRows), p.lastAxis()
	if o.Reduction != kernel.ReduceNone {
		otherRows, err := p.mesh.along(used(p.spec[:len(p.spec)-1])...)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", op, err)
		}
		shard.OtherRows, joins = otherRows.orNil(), used(p.spec)
	}
	shard.Collective = p.mesh.collective(adapter.Collective{Joins: p.mesh.axes(joins)})
	return append(slices.Clone(opts), func(o *option.Loss) error { o.Shard = shard; return nil }), nil
}
