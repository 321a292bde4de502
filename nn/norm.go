package nn

import (
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/fusegrad/fusegrad/internal/adapter"
	"github.com/fusegrad/fusegrad/internal/op"
	"github.com/fusegrad/fusegrad/internal/value"
	"github.com/fusegrad/fusegrad/ops"
)

const defaultEpsilon = 1e-5

func constantly(v float64) func(*rand.Rand) float64 { return func(*rand.Rand) float64 { return v } }

// RMSNorm is [ops.RMSNorm] with its gain.
type RMSNorm struct {
	Weight  *Param // [width]
	Epsilon float64
	// Offset is added to Weight to give the gain, in float32 if Weight is of a half type.
	// Gemma's is 1, and its Weight starts at 0.
	Offset float64
}

// NewRMSNorm adds the parameter name.weight, all ones. Epsilon is 1e-5.
func NewRMSNorm(params *Params, name string, width int) (*RMSNorm, error) {
	weight, err := params.add(name+".weight", constantly(1), width)
	if err != nil {
		return nil, fmt.Errorf("nn.NewRMSNorm: %w", err)
	}
	return &RMSNorm{Weight: weight, Epsilon: defaultEpsilon}, nil
}

// Forward implements [Layer].
func (l *RMSNorm) Forward(x *Node) (*Node, error) {
	if l == nil {
		l = new(RMSNorm)
	}
	gain, err := l.Weight.vectorBeside(x)
	if err == nil && l.Offset != 0 {
		gain, err = offsetGain(gain, l.Offset)
	}
	if err != nil {
		return nil, fmt.Errorf("nn.RMSNorm: %w", err)
	}
	return ops.RMSNorm(x, gain, l.Epsilon)
}

// offsetGain widens the weight first, since 1 + weight in a half type would lose most of a small weight's digits.
func offsetGain(weight *Node, offset float64) (*Node, error) {
	wide, err := ops.Cast(weight, value.Compute(weight.Dtype()))
	if err != nil {
		return nil, err
	}
	return adapter.ApplyAs("its Offset", op.Shift{By: offset}, wide)
}

// LayerNorm is [ops.LayerNorm] with its gain and bias.
type LayerNorm struct {
	Weight  *Param // [width]
	Bias    *Param // [width], or nil for none
	Epsilon float64
}

// NewLayerNorm adds the parameters name.weight, all ones, and name.bias, all zeros. Epsilon is 1e-5.
func NewLayerNorm(params *Params, name string, width int) (*LayerNorm, error) {
	l := LayerNorm{Epsilon: defaultEpsilon}
	var err error
	if l.Weight, err = params.add(name+".weight", constantly(1), width); err == nil {
		l.Bias, err = params.add(name+".bias", constantly(0), width)
	}
	if err != nil {
		return nil, fmt.Errorf("nn.NewLayerNorm: %w", err)
	}
	return &l, nil
}

// Forward implements [Layer].
func (l *LayerNorm) Forward(x *Node) (*Node, error) {
	if l == nil {
		l = new(LayerNorm)
	}
	var bias *Node
	gain, err := l.Weight.vectorBeside(x)
	if err == nil && l.Bias != nil {
		bias, err = l.Bias.vectorBeside(x)
	}
	if err != nil {
		return nil, fmt.Errorf("nn.LayerNorm: %w", err)
	}
	return ops.LayerNorm(x, gain, bias, l.Epsilon)
}

// vectorBeside is the node of a gain or a bias. One of another half type than x is cast to the type that x is computed in.
func (p *Param) vectorBeside(x *Node) (*Node, error) {
	if !p.hasRank(1) {
		return nil, errors.New("a parameter is not a vector; make the layer with its New function")
	}
	in, err := adapter.Describe("x", x)
	if err != nil {
		return nil, err
	}
	n, err := p.Node(x.Graph())
	if err != nil || !in.IsFloat() || in.GoesWith(n.Dtype()) || !value.TypeOf(n.Dtype()).IsHalf() {
		return n, err
	}
	return ops.Cast(n, in.Wide())
}
