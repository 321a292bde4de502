package nn

import (
	"math"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/ops"
)

// Residual applies its layers in order, and adds their input to the result, which must have its shape.
type Residual []Layer

// Forward implements [Layer].
func (r Residual) Forward(x *Node) (*Node, error) {
	y, err := Sequential(r).Forward(x)
	if err != nil {
		return nil, err
	}
	return adapter.ApplyOp(op.AddAlike{}, y, x)
}

// GELU is [ops.GELU] as a layer.
type GELU struct{}

// Forward implements [Layer].
func (GELU) Forward(x *Node) (*Node, error) { return ops.GELU(x) }

// GELUTanh is [ops.GELUTanh] as a layer.
type GELUTanh struct{}

// Forward implements [Layer].
func (GELUTanh) Forward(x *Node) (*Node, error) { return ops.GELUTanh(x) }

// Dropout is [ops.Dropout] as a layer. Its Seed ties it to one graph. With none, as for evaluation, it does nothing.
type Dropout struct {
	Rate float64
	Seed *Node
}

// Forward implements [Layer].
func (l Dropout) Forward(x *Node) (*Node, error) {
	if l.Seed == nil && !math.IsNaN(l.Rate) && !math.IsInf(l.Rate, 0) {
		l.Rate = 0
	}
	return ops.Dropout(x, l.Rate, l.Seed)
}

// SplitHeads is [ops.SplitHeads] as a layer.
type SplitHeads struct{ Heads int }

// Forward implements [Layer].
func (l SplitHeads) Forward(x *Node) (*Node, error) { return ops.SplitHeads(x, l.Heads) }

// MergeHeads is [ops.MergeHeads] as a layer.
type MergeHeads struct{}

// Forward implements [Layer].
func (MergeHeads) Forward(x *Node) (*Node, error) { return ops.MergeHeads(x) }
