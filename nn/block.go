package nn

import (
	"cmp"
	"errors"
	"fmt"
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

// Rotary is [ops.Rotary] as a layer. A Base of 0 stands for 10000.
type Rotary struct {
	Base  float64
	First int
}

// Forward implements [Layer].
func (l Rotary) Forward(x *Node) (*Node, error) { return ops.Rotary(x, cmp.Or(l.Base, 10000), l.First) }

// SplitHeads is [ops.SplitHeads] as a layer.
type SplitHeads struct{ Heads int }

// Forward implements [Layer].
func (l SplitHeads) Forward(x *Node) (*Node, error) { return ops.SplitHeads(x, l.Heads) }

// MergeHeads is [ops.MergeHeads] as a layer.
type MergeHeads struct{}

// Forward implements [Layer].
func (MergeHeads) Forward(x *Node) (*Node, error) { return ops.MergeHeads(x) }

// SwiGLU is a feed-forward block: Down of the [ops.SwiGLU] of Gate and Up.
type SwiGLU struct{ Gate, Up, Down *Linear }

// NewSwiGLU adds the parameters name.gate.weight, name.up.weight and name.down.weight. It has no biases.
func NewSwiGLU(params *Params, name string, width, hidden int) (*SwiGLU, error) {
	var l SwiGLU
	var errs [3]error
	l.Gate, errs[0] = newLinear(params, name+".gate", width, hidden, false)
	l.Up, errs[1] = newLinear(params, name+".up", width, hidden, false)
	l.Down, errs[2] = newLinear(params, name+".down", hidden, width, false)
	if err := cmp.Or(errs[:]...); err != nil {
		return nil, fmt.Errorf("nn.NewSwiGLU: %w", err)
	}
	return &l, nil
}

// Forward implements [Layer].
func (l *SwiGLU) Forward(x *Node) (*Node, error) {
	if l == nil {
		return nil, errors.New("nn.SwiGLU: the layer is nil")
	}
	gate, gateErr := l.Gate.Forward(x)
	up, upErr := l.Up.Forward(x)
	if err := cmp.Or(gateErr, upErr); err != nil {
		return nil, err
	}
	return Sequential{Func(func(gate *Node) (*Node, error) { return ops.SwiGLU(gate, up) }), l.Down}.Forward(gate)
}
