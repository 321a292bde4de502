package nn

import (
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/ops"
)

// SegmentLinear multiplies each run of rows by its own matrix: see [ops.SegmentMatMul].
// If x is of a half type, a float32 Weight is cast to that type on the way.
type SegmentLinear struct {
	Weight *Param // [count, in, out]
}

// NewSegmentLinear adds the parameter name.weight, of count matrices drawn as those of [NewLinear] are.
func NewSegmentLinear(params *Params, name string, count, in, out int) (*SegmentLinear, error) {
	weight, err := params.add(name+".weight", uniformFor(in), count, in, out)
	if err != nil {
		return nil, fmt.Errorf("nn.NewSegmentLinear: %w", err)
	}
	return &SegmentLinear{weight}, nil
}

// Over returns the layer for inputs whose rows segments cuts up, which ties it to one graph.
func (l *SegmentLinear) Over(segments *Node, opts ...ops.SegmentOption) Layer {
	return Func(func(x *Node) (*Node, error) {
		weight, err := l.weightFor(x)
		if err != nil {
			return nil, fmt.Errorf("nn.SegmentLinear: %w", err)
		}
		return ops.SegmentMatMul(x, weight, segments, opts...)
	})
}

func (l *SegmentLinear) weightFor(x *Node) (*Node, error) {
	if l == nil || !l.Weight.hasRank(3) {
		return nil, errors.New("its Weight is not a stack of matrices; make the layer with NewSegmentLinear")
	}
	return l.Weight.nodeFor(x)
}

// MultiLoRA is a linear layer with several low-rank adapters, of which each run of rows takes one:
//
//	y = Base(x) + Scale · x·Down[i]·Up[i]
//
// To keep Base frozen, leave its parameters out of gorgonia.Grad.
type MultiLoRA struct {
	Base     *Linear
	Down, Up *SegmentLinear
	Scale    float64
}

// NewMultiLoRA adds the parameters name.down.weight and name.up.weight. Up starts
// at zero, so that the layer starts as base, and Scale at 1.
func NewMultiLoRA(params *Params, name string, base *Linear, adapters, rank int) (*MultiLoRA, error) {
	if base == nil || !base.Weight.hasRank(2) {
		return nil, errors.New("nn.NewMultiLoRA: base has no Weight; make it with NewLinear")
	}
	in, out := base.sizes()
	l := &MultiLoRA{Base: base, Down: new(SegmentLinear), Up: new(SegmentLinear), Scale: 1}
	var err error
	l.Down.Weight, err = params.add(name+".down.weight", uniformFor(in), adapters, in, rank)
	if err == nil {
		l.Up.Weight, err = params.add(name+".up.weight", constantly(0), adapters, rank, out)
	}
	if err != nil {
		return nil, fmt.Errorf("nn.NewMultiLoRA: %w", err)
	}
	return l, nil
}

// Over returns the layer for inputs whose rows segments cuts up, which ties it to
// one graph. ops.WithWeightIndices chooses each run's adapter.
func (l *MultiLoRA) Over(segments *Node, opts ...ops.SegmentOption) Layer {
	return Func(func(x *Node) (*Node, error) {
		if l == nil {
			return nil, errors.New("nn.MultiLoRA: the layer is nil")
		}
		if !(math.Abs(l.Scale) <= math.MaxFloat32) {
			return nil, fmt.Errorf("nn.MultiLoRA: Scale is %v; want a finite number", l.Scale)
		}
		base, err := l.Base.Forward(x)
		if err != nil {
			return nil, err
		}
		update, err := Sequential{l.Down.Over(segments, opts...), l.Up.Over(segments, opts...)}.Forward(x)
		if err != nil {
			return nil, err
		}
		if !slices.Equal(base.Shape(), update.Shape()) {
			return nil, fmt.Errorf("nn.MultiLoRA: Base gives shape %v, and Up %v", []int(base.Shape()), []int(update.Shape()))
		}
		return adapter.ApplyAs("nn.MultiLoRA", op.AddScaled{Factor: l.Scale}, base, update)
	})
}
